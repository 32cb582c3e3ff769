"""A track's tempo, from how its onsets repeat."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d

FRAMES_PER_SECOND = 100
WINDOW = 1024
MELS = 80
HIGHEST_HZ = 8000
LAGS = 400
TREND_FRAMES = 75
CANDIDATES = np.arange(80, 160, 0.25)  # One octave, since listeners too differ on which pulse is the beat.

# A tempo is given only if the onsets repeat this strongly at it, and much less at any that is not near it.
MIN_STRENGTH = 0.12
MAX_RIVAL_SHARE = 0.8
NEAR_OCTAVES = 0.08
MAX_DIFFERING_SHARE = 1 / 3


class _Estimate(NamedTuple):
    bpm: float
    is_clear: bool


def repetition(librosa: Any, samples: np.ndarray, rate: int) -> np.ndarray:
    """[LAGS]: the autocorrelation of the onsets. `rate` must be a multiple of FRAMES_PER_SECOND."""
    hop = rate // FRAMES_PER_SECOND
    mel = librosa.feature.melspectrogram(y=samples, sr=rate, n_fft=WINDOW, hop_length=hop, n_mels=MELS, fmax=HIGHEST_HZ)
    onsets = librosa.onset.onset_strength(S=mel**0.25, lag=3)
    correlation = librosa.autocorrelate(onsets - onsets.mean(), max_size=LAGS)
    return np.pad(correlation / (correlation[0] + 1e-9), (0, LAGS - len(correlation)))


def tempo_of(repetitions: Sequence[np.ndarray], seconds: Sequence[float]) -> int | None:
    """In beats a minute, from each window's `repetition` and length. None where it is in doubt, or changes."""
    overall = _clear_tempo(np.average(repetitions, axis=0, weights=seconds)) if repetitions else None
    if overall is None:
        return None
    tempos = [tempo for tempo in map(_clear_tempo, repetitions) if tempo]
    differing = sum(_octaves_apart(tempo, overall) > NEAR_OCTAVES for tempo in tempos)
    return overall if differing <= MAX_DIFFERING_SHARE * len(tempos) else None


def _clear_tempo(correlation: np.ndarray) -> int | None:
    peaks = correlation - uniform_filter1d(correlation, TREND_FRAMES)

    def at(beats: float) -> np.ndarray:
        return np.interp(beats * 60 / CANDIDATES * FRAMES_PER_SECOND, np.arange(LAGS), peaks)

    subdivided = np.maximum(at(1 / 2), at(1 / 3))
    in_any_metre = _estimate([subdivided, at(1), at(2), at(3), at(4)])
    # Even sixteenths also repeat in threes, so for most rock and dance music only this is clear.
    in_duple_time = _estimate([at(1 / 2), at(1), at(2), at(4)])
    both_agree = _octaves_apart(in_any_metre.bpm, in_duple_time.bpm) < NEAR_OCTAVES
    if in_any_metre.is_clear or (both_agree and in_duple_time.is_clear):
        return round(in_any_metre.bpm)
    return None


def _estimate(repeats: list[np.ndarray]) -> _Estimate:
    strengths = np.mean(repeats, axis=0)
    best = CANDIDATES[strengths.argmax()]
    rival = strengths[_octaves_apart(CANDIDATES, best) > NEAR_OCTAVES].max()
    return _Estimate(float(best), strengths.max() >= MIN_STRENGTH and rival <= MAX_RIVAL_SHARE * strengths.max())


def _octaves_apart(a: np.ndarray | float, b: float) -> np.ndarray:
    """Half and double count as the same."""
    octaves = np.abs(np.log2(a / b))
    return np.minimum(octaves, 1 - octaves)
