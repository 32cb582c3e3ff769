"""One pass over a track, a window at a time, for its key, tempo, loudness and voice."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyloudnorm
import soxr
import torch
from torch.nn.functional import normalize

from audiotrain import audio
from audiotrain.corpus.clip import CAPTION_TAGS, Clip
from audiotrain.labelling import key_and_tempo, vad
from audiotrain.labelling.base import Row, identity_of_model, model_labelled, once_each
from audiotrain.labelling.scorer import CLAP_SECONDS, Scorer
from audiotrain.text.captions import caption
from audiotrain.utils import console
from audiotrain.utils.errors import UserError
from audiotrain.utils.pretrained import public_name

RATE = 24000
WINDOW_SECONDS = 30
MIN_SECONDS = 3  # Less has neither a key nor a tempo.
MIN_METERED_SECONDS = 0.5
MAX_METERED_CHANNELS = 5
VOICE_PROBABILITY = 0.6


class Measures(NamedTuple):
    key: str
    bpm: int | None
    lufs: float | None
    voice_seconds: float


def measure(track: Clip, advance: Callable[[float], None]) -> Measures:
    librosa = import_librosa()
    pitch_classes = np.zeros((key_and_tempo.TUNINGS, len(key_and_tempo.NOTES)))
    repetitions = []
    lengths = []
    energy = 0.0
    audible_seconds = 0.0
    voice_seconds = 0.0
    with audio.decode(track.ref) as source, warnings.catch_warnings(action="ignore"):  # librosa's, of short windows.
        for window in audio.in_pieces(source.blocks, WINDOW_SECONDS * source.rate):
            seconds = len(window) / source.rate
            advance(seconds)
            lufs = _loudness(window, source.rate)
            if not math.isfinite(lufs):
                continue
            audible_seconds += seconds
            energy += seconds * 10 ** (lufs / 10)
            mono = soxr.resample(audio.to_mono(window, track.channel), source.rate, RATE)
            voice_seconds += _voice_seconds(mono)
            if seconds >= MIN_SECONDS:
                pitch_classes += key_and_tempo.pitch_classes(librosa, mono, RATE)
                repetitions.append(key_and_tempo.repetition(librosa, mono, RATE))
                lengths.append(seconds)

    if not audible_seconds:
        return Measures("", None, None, 0.0)
    lufs = round(10 * math.log10(energy / audible_seconds), 1)
    return Measures(
        key_and_tempo.key_of(pitch_classes), key_and_tempo.tempo_of(repetitions, lengths), lufs, voice_seconds
    )


def import_librosa() -> Any:
    try:
        import librosa
    except ImportError as error:
        raise UserError("Key and tempo need librosa: pip install librosa") from error
    return librosa


def _loudness(window: np.ndarray, rate: int) -> float:
    """By ITU-R BS.1770. Silence has minus infinity."""
    if len(window) < MIN_METERED_SECONDS * rate:
        return -math.inf
    return float(pyloudnorm.Meter(rate).integrated_loudness(window[:, :MAX_METERED_CHANNELS].astype(float)))


def _voice_seconds(mono: np.ndarray) -> float:
    speech = vad.speech_in(vad.framed(soxr.resample(mono, RATE, vad.RATE)))
    return float((speech > VOICE_PROBABILITY).sum() * vad.FRAME_SECONDS)


CLAP_RATE = 48000
EXCERPTS = 6
SHARPNESS = 30  # About the scale that CLAP learns for its cosines.
SINGING = "a song with a person singing"


class Choice(NamedTuple):
    description: str  # Of a value, which takes the place of the braces.
    values: tuple[str, ...]
    min_probability: float = 0.5


CHOICES = {
    "genre": Choice("{} music", (
        "ambient", "blues", "classical", "country", "electronic", "folk", "funk", "hip hop", "jazz", "latin", "metal",
        "pop", "reggae", "rock", "soul",
    )),
    "instrument": Choice("music played on {}", (
        "accordion", "acoustic guitar", "brass", "drums", "electric guitar", "flute", "orchestra", "organ", "piano",
        "saxophone", "synthesizer", "violin",
    )),
    "moods": Choice("{} music", ("aggressive", "calm", "dark", "dreamy", "energetic", "epic", "happy", "sad")),
    "voice": Choice("{}", (SINGING, "instrumental music"), min_probability=0.9),
}  # fmt: skip


class Tagger:
    def __init__(self, name: str, device: torch.device) -> None:
        self.name = name
        self._scorer = Scorer(name, device, advice="Give --clap a CLAP by hub name or folder, or none.")
        if not self._scorer.embeds_text:
            raise UserError(f"{name} is a {self._scorer.kind} model, which reads no text. Give --clap a CLAP, or none.")
        self._texts = {
            field: normalize(self._scorer.text([choice.description.format(value) for value in choice.values]))
            for field, choice in CHOICES.items()
        }

    def __call__(self, track: Clip) -> dict[str, str]:
        """Only the fields that are not in doubt."""
        count = int(np.clip(track.duration // CLAP_SECONDS, 1, EXCERPTS))
        starts = (np.arange(count) + 0.5) / count * max(track.duration - CLAP_SECONDS, 0)
        with audio.reading_forward():
            excerpts = [track.read(CLAP_RATE, start, CLAP_SECONDS * CLAP_RATE) for start in starts]
        heard = normalize(normalize(self._scorer.audio(excerpts, CLAP_RATE)).mean(0), dim=0)

        tags = {}
        for field, choice in CHOICES.items():
            probabilities = (SHARPNESS * self._texts[field] @ heard).softmax(0)
            if probabilities.max() >= choice.min_probability:
                tags[field] = choice.values[int(probabilities.argmax())]
        return tags


DEFAULT_CLAP = "laion/clap-htsat-unfused"
ESTIMATORS = "audiotrain's signal analysis and Silero VAD"
LOUD_LUFS = -12
QUIET_LUFS = -24
# A track has vocals if a voice is heard for this long, or in this share of a short one.
VOCAL_SECONDS = 3.0
VOCAL_SHARE = 0.15
VOCALS = "vocals"


def label_music(tracks: Sequence[Clip], clap: str | None, device: torch.device, cache: Path) -> list[Row]:
    import_librosa()  # Before any model is downloaded.
    tagger = _tagger(clap, device)
    all_tags = _tags_of(tracks, tagger, cache) if tagger else [{} for _ in tracks]
    maker = f"{ESTIMATORS}, and {public_name(tagger.name)}" if tagger else ESTIMATORS
    rows = [
        Row(track, _fields(track, measures, tags) | model_labelled(maker))
        for track, measures, tags in zip(tracks, _measures_of(tracks, cache), all_tags, strict=True)
    ]

    for name, noun in (("key", "key"), ("bpm", "tempo")):
        in_doubt = sum(not row.fields[name] for row in rows)
        if in_doubt:
            console.info(
                f"The {noun} is in doubt, and left out, for {in_doubt:,} of {console.count(len(rows), 'track')}."
            )
    fullest = max((caption(row.fields["text"], row.fields) for row in rows), key=len)
    console.info(f"The columns make captions such as: {fullest}")
    return rows


def _tagger(name: str | None, device: torch.device) -> Tagger | None:
    if name == "none":
        return None
    try:
        return Tagger(name or DEFAULT_CLAP, device)
    except UserError as error:
        if name:
            raise
        console.warn(f"genre, instrument and mood come only from the files' own tags. {error}")
        return None


def _measures_of(tracks: Sequence[Clip], cache: Path) -> list[Measures]:
    def work(missing: list[Clip]) -> Iterator[list[Any]]:
        with console.progress("Measuring", sum(track.duration for track in missing)) as advance:
            for track in missing:
                yield [measure(track, advance)]

    return [Measures(*fields) for fields in once_each(tracks, lambda track: ("measures", track.recording), work, cache)]


def _tags_of(tracks: Sequence[Clip], tagger: Tagger, cache: Path) -> list[dict[str, str]]:
    def work(missing: list[Clip]) -> Iterator[list[Any]]:
        with console.progress("Tagging", len(missing)) as advance:
            for track in missing:
                yield [tagger(track)]
                advance(1)

    model = identity_of_model(tagger.name)
    return once_each(tracks, lambda track: ("tags", model, track.recording), work, cache)


def _fields(track: Clip, measures: Measures, heard: dict[str, str]) -> dict[str, str]:
    found = heard | {"key": measures.key, "bpm": str(measures.bpm or "")}
    fields = {"text": track.text} | {name: track.tags.get(name) or found.get(name, "") for name in CAPTION_TAGS}
    fields["keywords"] = ", ".join(filter(None, [fields["keywords"], _loudness_in_words(measures.lufs)]))
    has_vocals = measures.voice_seconds >= min(VOCAL_SECONDS, VOCAL_SHARE * track.duration)
    fields["flag"] = VOCALS if has_vocals or heard.get("voice") == SINGING else ""
    fields["lufs"] = "" if measures.lufs is None else str(measures.lufs)
    fields["split"] = track.split if track.split != "train" else ""
    return fields | {name: value for name, value in track.tags.items() if name not in fields}


def _loudness_in_words(lufs: float | None) -> str:
    if lufs is None:
        return ""
    if lufs >= LOUD_LUFS:
        return "loud"
    return "quiet" if lufs <= QUIET_LUFS else "medium volume"
