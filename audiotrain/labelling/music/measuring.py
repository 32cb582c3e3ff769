"""One pass over a track, a window at a time, for its key, tempo, loudness and voice."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyloudnorm
import soxr

from audiotrain import audio
from audiotrain.corpus.clip import Clip
from audiotrain.labelling.music import keys, tempo
from audiotrain.labelling.speech import activity
from audiotrain.utils.errors import UserError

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
    pitch_classes = np.zeros((keys.TUNINGS, len(keys.NOTES)))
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
                pitch_classes += keys.pitch_classes(librosa, mono, RATE)
                repetitions.append(tempo.repetition(librosa, mono, RATE))
                lengths.append(seconds)

    if not audible_seconds:
        return Measures("", None, None, 0.0)
    lufs = round(10 * math.log10(energy / audible_seconds), 1)
    return Measures(keys.key_of(pitch_classes), tempo.tempo_of(repetitions, lengths), lufs, voice_seconds)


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
    speech = activity.speech_in(activity.framed(soxr.resample(mono, RATE, activity.RATE)))
    return float((speech > VOICE_PROBABILITY).sum() * activity.FRAME_SECONDS)
