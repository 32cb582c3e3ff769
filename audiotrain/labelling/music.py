"""Labelling music: key, tempo, loudness and vocals by signal analysis, and genre, instrument and mood by CLAP.

A file's own tags take precedence over all of these.
"""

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
from audiotrain.labelling.base import Row, cached_map, model_key, model_labelled
from audiotrain.labelling.scorer import CLAP_SECONDS, Scorer
from audiotrain.text.captions import caption
from audiotrain.utils import console
from audiotrain.utils.errors import UserError
from audiotrain.utils.hub import public_name

RATE = 24000
WINDOW_SECONDS = 30
MIN_SECONDS = 3  # Shorter windows are not used for key and tempo.
MIN_METERED_SECONDS = 0.5
MAX_METERED_CHANNELS = 5
VOICE_PROBABILITY = 0.6


class Measures(NamedTuple):
    """The cache holds these as lists."""

    key: str
    bpm: int | None
    lufs: float | None
    voice_seconds: float


def measure(track: Clip, advance: Callable[[float], None]) -> Measures:
    """Measure a track in one pass, a window at a time. `advance` is called with the seconds just processed."""
    librosa = import_librosa()
    pitch_classes = np.zeros((key_and_tempo.TUNINGS, len(key_and_tempo.NOTES)))
    autocorrelations = []
    lengths = []
    energy = 0.0
    audible_seconds = 0.0
    voice_seconds = 0.0
    with audio.decode(track.ref) as source, warnings.catch_warnings(action="ignore"):  # librosa warns of short windows.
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
                autocorrelations.append(key_and_tempo.onset_autocorrelation(librosa, mono, RATE))
                lengths.append(seconds)

    if not audible_seconds:
        return Measures("", None, None, 0.0)
    lufs = round(10 * math.log10(energy / audible_seconds), 1)
    return Measures(
        key_and_tempo.estimate_key(pitch_classes),
        key_and_tempo.estimate_tempo(autocorrelations, lengths),
        lufs,
        voice_seconds,
    )


def import_librosa() -> Any:
    try:
        import librosa
    except ImportError as error:
        raise UserError("Key and tempo need librosa: pip install librosa") from error
    return librosa


def _loudness(window: np.ndarray, rate: int) -> float:
    """Integrated loudness in LUFS, by ITU-R BS.1770. Silence gives minus infinity."""
    if len(window) < MIN_METERED_SECONDS * rate:
        return -math.inf
    return float(pyloudnorm.Meter(rate).integrated_loudness(window[:, :MAX_METERED_CHANNELS].astype(float)))


def _voice_seconds(mono: np.ndarray) -> float:
    speech = vad.speech_probabilities(vad.framed(soxr.resample(mono, RATE, vad.RATE)))
    return float((speech > VOICE_PROBABILITY).sum() * vad.FRAME_SECONDS)


CLAP_RATE = 48000
EXCERPTS = 6
SHARPNESS = 30  # The softmax scale, which is about the logit scale that CLAP learns.
SINGING = "a song with a person singing"


class TagChoices(NamedTuple):
    description: str  # A caption template, into which each value is formatted.
    values: tuple[str, ...]
    min_probability: float = 0.5


CHOICES = {
    "genre": TagChoices("{} music", (
        "ambient", "blues", "classical", "country", "electronic", "folk", "funk", "hip hop", "jazz", "latin", "metal",
        "pop", "reggae", "rock", "soul",
    )),
    "instrument": TagChoices("music played on {}", (
        "accordion", "acoustic guitar", "brass", "drums", "electric guitar", "flute", "orchestra", "organ", "piano",
        "saxophone", "synthesizer", "violin",
    )),
    "moods": TagChoices("{} music", ("aggressive", "calm", "dark", "dreamy", "energetic", "epic", "happy", "sad")),
    "voice": TagChoices("{}", (SINGING, "instrumental music"), min_probability=0.9),
}  # fmt: skip


class Tagger:
    """Zero-shot tagging: for each field, the value whose caption is clearly nearest to the audio's embedding."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name = name
        self._scorer = Scorer(name, device, advice="Give --clap a CLAP by hub name or folder, or none.")
        if not self._scorer.embeds_text:
            raise UserError(f"{name} is a {self._scorer.kind} model, which reads no text. Give --clap a CLAP, or none.")
        self._texts = {
            field: normalize(self._scorer.text([choices.description.format(value) for value in choices.values]))
            for field, choices in CHOICES.items()
        }

    def __call__(self, track: Clip) -> dict[str, str]:
        """The tags that CLAP is confident of."""
        count = int(np.clip(track.duration // CLAP_SECONDS, 1, EXCERPTS))
        starts = (np.arange(count) + 0.5) / count * max(track.duration - CLAP_SECONDS, 0)
        with audio.reading_forward():
            excerpts = [track.read(CLAP_RATE, start, CLAP_SECONDS * CLAP_RATE) for start in starts]
        embedding = normalize(normalize(self._scorer.audio(excerpts, CLAP_RATE)).mean(0), dim=0)

        tags = {}
        for field, choices in CHOICES.items():
            probabilities = (SHARPNESS * self._texts[field] @ embedding).softmax(0)
            if probabilities.max() >= choices.min_probability:
                tags[field] = choices.values[int(probabilities.argmax())]
        return tags


DEFAULT_CLAP = "laion/clap-htsat-unfused"
ESTIMATORS = "audiotrain's signal analysis and Silero VAD"
LOUD_LUFS = -12
QUIET_LUFS = -24
# A track has vocals if a voice is detected for this long, or for this share of a short track.
VOCAL_SECONDS = 3.0
VOCAL_SHARE = 0.15
VOCALS = "vocals"


def label_music(tracks: Sequence[Clip], clap: str | None, device: torch.device, cache: Path) -> list[Row]:
    import_librosa()  # Fail before any model is downloaded.
    tagger = _load_tagger(clap, device)
    all_tags = _tags_of(tracks, tagger, cache) if tagger else [{} for _ in tracks]
    maker = f"{ESTIMATORS}, and {public_name(tagger.name)}" if tagger else ESTIMATORS
    rows = [
        Row(track, _fields(track, measures, tags) | model_labelled(maker))
        for track, measures, tags in zip(tracks, _measures_of(tracks, cache), all_tags, strict=True)
    ]

    for name, noun in (("key", "key"), ("bpm", "tempo")):
        uncertain = sum(not row.fields[name] for row in rows)
        if uncertain:
            console.info(
                f"The {noun} is in doubt, and left out, for {uncertain:,} of {console.count(len(rows), 'track')}."
            )
    longest = max((caption(row.fields["text"], row.fields) for row in rows), key=len)
    console.info(f"The columns make captions such as: {longest}")
    return rows


def _load_tagger(name: str | None, device: torch.device) -> Tagger | None:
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
    def compute(missing: list[Clip]) -> Iterator[Measures]:
        with console.progress("Measuring", sum(track.duration for track in missing)) as advance:
            for track in missing:
                yield measure(track, advance)

    results = cached_map(tracks, lambda track: ("measures", track.recording), compute, cache)
    return [Measures(*fields) for fields in results]


def _tags_of(tracks: Sequence[Clip], tagger: Tagger, cache: Path) -> list[dict[str, str]]:
    def compute(missing: list[Clip]) -> Iterator[dict[str, str]]:
        with console.progress("Tagging", len(missing)) as advance:
            for track in missing:
                yield tagger(track)
                advance(1)

    model = model_key(tagger.name)
    return cached_map(tracks, lambda track: ("tags", model, track.recording), compute, cache)


def _fields(track: Clip, measures: Measures, clap_tags: dict[str, str]) -> dict[str, str]:
    found = clap_tags | {"key": measures.key, "bpm": str(measures.bpm or "")}
    fields = {"text": track.text} | {name: track.tags.get(name) or found.get(name, "") for name in CAPTION_TAGS}
    fields["keywords"] = ", ".join(filter(None, [fields["keywords"], _loudness_in_words(measures.lufs)]))
    has_vocals = measures.voice_seconds >= min(VOCAL_SECONDS, VOCAL_SHARE * track.duration)
    fields["flag"] = VOCALS if has_vocals or clap_tags.get("voice") == SINGING else ""
    fields["lufs"] = "" if measures.lufs is None else str(measures.lufs)
    fields["split"] = track.split if track.split != "train" else ""
    return fields | {name: value for name, value in track.tags.items() if name not in fields}


def _loudness_in_words(lufs: float | None) -> str:
    if lufs is None:
        return ""
    if lufs >= LOUD_LUFS:
        return "loud"
    return "quiet" if lufs <= QUIET_LUFS else "medium volume"
