"""Labelling music: key, tempo, loudness and vocals by signal analysis, and genre, instrument and mood by CLAP.

A file's own tags take precedence over all of these.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import soxr
import torch
from torch.nn.functional import normalize

from audiotrain import audio
from audiotrain.audio.loudness import integrated_loudness
from audiotrain.corpus.clip import CAPTION_TAGS, Clip
from audiotrain.labelling import key_and_tempo, vad
from audiotrain.labelling.base import Row, map_recordings, model_key, model_labelled
from audiotrain.labelling.embeddings import CLAP_SECONDS, DEFAULT_CLAP, Scorer
from audiotrain.text.captions import caption
from audiotrain.utils import console
from audiotrain.utils.errors import UserError
from audiotrain.utils.hub import public_name

RATE = 24000
WINDOW_SECONDS = 30
MIN_SECONDS = 3  # Shorter windows are not used for key and tempo.
MIN_METERED_SECONDS = 0.5
VOICE_PROBABILITY = 0.6


def measure(track: Clip, advance: Callable[[float], None]) -> tuple[str, int | None, float | None, float]:
    """A track's key, BPM, loudness in LUFS (ITU-R BS.1770) and seconds of voice, in one pass over its windows."""
    pitch_classes = np.zeros((key_and_tempo.TUNINGS, len(key_and_tempo.NOTES)))
    pulses, lengths = [], []
    energy = audible_seconds = voice_seconds = 0.0
    with audio.decode(track.ref) as source, warnings.catch_warnings(action="ignore"):  # librosa warns of short windows.
        for window in audio.in_pieces(source.blocks, WINDOW_SECONDS * source.rate):
            seconds = len(window) / source.rate
            advance(seconds)
            if seconds < MIN_METERED_SECONDS:
                continue
            lufs = integrated_loudness(window.T, source.rate)
            if not math.isfinite(lufs):  # Silence.
                continue
            audible_seconds += seconds
            energy += seconds * 10 ** (lufs / 10)
            mono = soxr.resample(audio.to_mono(window, track.channel), source.rate, RATE)
            speech = vad.speech_probabilities(vad.framed(soxr.resample(mono, RATE, vad.RATE)))
            voice_seconds += float((speech > VOICE_PROBABILITY).sum() * vad.FRAME_SECONDS)
            if seconds >= MIN_SECONDS:
                pitch_classes += key_and_tempo.pitch_classes(mono, RATE)
                pulses.append(key_and_tempo.pulse_of(mono, RATE))
                lengths.append(seconds)

    if not audible_seconds:
        return "", None, None, 0.0
    lufs = round(10 * math.log10(energy / audible_seconds), 1)
    return key_and_tempo.estimate_key(pitch_classes), key_and_tempo.estimate_tempo(pulses, lengths), lufs, voice_seconds


CLAP_RATE = 48000
EXCERPTS = 6
SHARPNESS = 30  # The softmax scale, which is about the logit scale that CLAP learns.
SINGING = "a song with a person singing"


# For each field: a caption template, the values to format into it, and the probability that the best value needs.
CHOICES = {
    "genre": ("{} music", (
        "ambient", "blues", "classical", "country", "electronic", "folk", "funk", "hip hop", "jazz", "latin", "metal",
        "pop", "reggae", "rock", "soul",
    ), 0.5),
    "instrument": ("music played on {}", (
        "accordion", "acoustic guitar", "brass", "drums", "electric guitar", "flute", "orchestra", "organ", "piano",
        "saxophone", "synthesizer", "violin",
    ), 0.5),
    "moods": ("{} music", ("aggressive", "calm", "dark", "dreamy", "energetic", "epic", "happy", "sad"), 0.5),
    "voice": ("{}", (SINGING, "instrumental music"), 0.9),
}  # fmt: skip


class Tagger:
    """Zero-shot tagging: for each field, the value whose caption is clearly nearest to the audio's embedding."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._scorer = Scorer(name, device, advice="Give --clap a CLAP by hub name or folder, or none.")
        if not self._scorer.embeds_text:
            raise UserError(f"{name} is a {self._scorer.kind} model, which reads no text. Give --clap a CLAP, or none.")
        self._texts = {
            field: normalize(self._scorer.text(list(map(template.format, values))))
            for field, (template, values, _) in CHOICES.items()
        }

    def __call__(self, track: Clip, advance: Callable[[float], None]) -> dict[str, str]:
        """The tags that CLAP is confident of."""
        count = int(np.clip(track.duration // CLAP_SECONDS, 1, EXCERPTS))
        starts = (np.arange(count) + 0.5) / count * max(track.duration - CLAP_SECONDS, 0)
        with audio.reading_forward():
            excerpts = [track.read(CLAP_RATE, start, CLAP_SECONDS * CLAP_RATE) for start in starts]
        embedding = normalize(normalize(self._scorer.audio(excerpts, CLAP_RATE)).mean(0), dim=0)
        advance(track.duration)

        tags = {}
        for field, (_, values, min_probability) in CHOICES.items():
            probabilities = (SHARPNESS * self._texts[field] @ embedding).softmax(0)
            if probabilities.max() >= min_probability:
                tags[field] = values[int(probabilities.argmax())]
        return tags


ESTIMATORS = "audiotrain's signal analysis and Silero VAD"
LOUD_LUFS = -12
QUIET_LUFS = -24
# A track has vocals if a voice is detected for this long, or for this share of a short track.
VOCAL_SECONDS = 3.0
VOCAL_SHARE = 0.15


def label_music(tracks: Sequence[Clip], clap: str | None, device: torch.device, cache: Path) -> list[Row]:
    maker = ESTIMATORS
    all_tags: list[dict[str, str]] = [{} for _ in tracks]
    if clap != "none":
        model = clap or DEFAULT_CLAP
        try:
            tagger = Tagger(model, device)
        except UserError as error:
            if clap:
                raise
            console.warn(f"genre, instrument and mood come only from the files' own tags. {error}")
        else:
            all_tags = map_recordings(tagger, tracks, ("tags", model_key(model)), "Tagging", cache)
            maker += f", and {public_name(model)}"
    all_measures = map_recordings(measure, tracks, ("measures",), "Measuring", cache)
    rows = [
        Row(track, _fields(track, tags, *measures) | model_labelled(maker))
        for track, tags, measures in zip(tracks, all_tags, all_measures, strict=True)
    ]

    for name, noun in (("key", "key"), ("bpm", "tempo")):
        if uncertain := sum(not row.fields[name] for row in rows):
            share = f"{uncertain:,} of {console.count(len(rows), 'track')}"
            console.info(f"The {noun} is in doubt, and left out, for {share}.")
    longest = max((caption(row.fields["text"], row.fields) for row in rows), key=len)
    console.info(f"The columns make captions such as: {longest}")
    return rows


def _fields(
    track: Clip, clap_tags: dict[str, str], key: str, bpm: int | None, lufs: float | None, voice_seconds: float
) -> dict[str, str]:
    found = clap_tags | {"key": key, "bpm": str(bpm or "")}
    fields = {"text": track.text} | {name: track.tags.get(name) or found.get(name, "") for name in CAPTION_TAGS}
    if lufs is not None:
        level = "loud" if lufs >= LOUD_LUFS else "quiet" if lufs <= QUIET_LUFS else "medium volume"
        fields["keywords"] = ", ".join(filter(None, [fields["keywords"], level]))
    has_vocals = voice_seconds >= min(VOCAL_SECONDS, VOCAL_SHARE * track.duration)
    fields["flag"] = "vocals" if has_vocals or clap_tags.get("voice") == SINGING else ""
    fields["lufs"] = "" if lufs is None else str(lufs)
    fields["split"] = track.split if track.split != "train" else ""
    return fields | {name: value for name, value in track.tags.items() if name not in fields}
