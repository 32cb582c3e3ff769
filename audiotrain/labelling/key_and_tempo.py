"""Estimating a track's key from its pitch classes, and its tempo from the autocorrelation of its onsets.

Both return nothing when the evidence is weak, since a wrong label does more harm than a missing one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.ndimage import uniform_filter1d

from audiotrain.audio.beats import import_librosa

NOTES = ("C", "C#", "D", "Eb", "E", "F", "F#", "G", "Ab", "A", "Bb", "B")
KEY_NAMES = [f"{note} major".replace("C#", "Db") for note in NOTES]
KEY_NAMES += [f"{note} minor".replace("Ab", "G#") for note in NOTES]
# How well each pitch class fits C major, and C minor. Temperley's (1999) are best at the scale, but take music in the
# natural minor for its relative major. Krumhansl and Kessler's (1982) are best at the tonic.
TEMPERLEY = (
    (5.0, 2.0, 3.5, 2.0, 4.5, 4.0, 2.0, 4.5, 2.0, 3.5, 1.5, 4.0),
    (5.0, 2.0, 3.5, 4.5, 2.0, 4.0, 2.0, 4.5, 3.5, 2.0, 1.5, 4.0),
)
WITH_NATURAL_MINOR = (TEMPERLEY[0], (5.0, 2.0, 3.5, 4.5, 2.0, 4.0, 2.0, 4.5, 3.0, 2.0, 3.5, 2.5))
KRUMHANSL = (
    (6.35, 2.23, 3.48, 2.33, 4.38, 4.09, 2.52, 5.19, 2.39, 3.66, 2.29, 2.88),
    (6.33, 2.68, 3.52, 5.38, 2.60, 3.53, 2.54, 4.75, 3.98, 2.69, 3.34, 3.17),
)
TO_RELATIVE_MAJOR = 3  # Semitones.
LOWEST_HZ = 65.41  # C2.
OCTAVES = 5
TUNINGS = 3  # Flat, true and sharp, a third of a semitone apart.
HOP = 2048

# A key needs this correlation with its profile, and this lead over the second-best key.
MIN_FIT = 0.55
MIN_LEAD = 0.08
MIN_LEAD_OF_NATURAL_MINOR = 0.15
# Noise has all pitch classes equally, and a drone has too few. The shares are relative to the strongest class.
MAX_WEAKEST_SHARE = 0.75
MIN_NOTE_SHARE = 0.2
MIN_NOTES = 4


def pitch_classes(samples: np.ndarray, rate: int) -> np.ndarray:
    """[TUNINGS, 12]: each pitch class's power, normalised in each frame and summed over the frames."""
    librosa = import_librosa()
    bins = len(NOTES) * TUNINGS
    lowest = LOWEST_HZ * 2 ** (-1 / bins)
    spectrum = librosa.cqt(samples, sr=rate, hop_length=HOP, fmin=lowest, n_bins=OCTAVES * bins, bins_per_octave=bins)
    power = (np.abs(spectrum) ** 2).reshape(OCTAVES, len(NOTES), TUNINGS, -1).sum(0)
    return (power / (power.max((0, 1)) + 1e-9)).sum(2).T


def estimate_key(strengths: np.ndarray) -> str:
    """A key such as "D major" from the sum of `pitch_classes` over a track, or "" if it is uncertain."""
    in_tune = np.sqrt(strengths[strengths.sum(1).argmax()])
    shares = in_tune / (in_tune.max() or 1)
    if shares.min() > MAX_WEAKEST_SHARE or np.count_nonzero(shares > MIN_NOTE_SHARE) < MIN_NOTES:
        return ""
    by_scale = _fits(in_tune, TEMPERLEY)
    by_tonic = (_fits(in_tune, WITH_NATURAL_MINOR) + _fits(in_tune, KRUMHANSL)) / 2
    key = int(by_tonic.argmax())
    is_minor, tonic = divmod(key, len(NOTES))
    relative_major = (tonic + TO_RELATIVE_MAJOR) % len(NOTES)

    both_agree = by_scale.argmax() == key and _lead(by_scale) >= MIN_LEAD
    fits_minor_scale = is_minor and by_scale.argmax() in (key, relative_major)
    is_clearly_minor = fits_minor_scale and _lead(by_tonic) >= MIN_LEAD_OF_NATURAL_MINOR
    return KEY_NAMES[key] if by_tonic[key] >= MIN_FIT and (both_agree or is_clearly_minor) else ""


def _fits(strengths: np.ndarray, profiles: Sequence[Sequence[float]]) -> np.ndarray:
    """The correlation with each of KEY_NAMES."""
    shifted = [np.roll(profile, tonic) for profile in profiles for tonic in range(len(NOTES))]
    return np.corrcoef(strengths, shifted)[0, 1:]


def _lead(fits: np.ndarray) -> float:
    second, best = np.sort(fits)[-2:]
    return best - second


FRAMES_PER_SECOND = 100
LAGS = 400
TREND_FRAMES = 75
CANDIDATES = np.arange(80, 160, 0.25)  # One octave, since half and double tempo are ambiguous even to listeners.

# A tempo needs this autocorrelation, and every unrelated tempo must have clearly less.
MIN_STRENGTH = 0.12
MAX_RIVAL_SHARE = 0.8
NEAR_OCTAVES = 0.08
MAX_DIFFERING_SHARE = 1 / 3


def onset_autocorrelation(samples: np.ndarray, rate: int, lags: int | None = None, **mel_options: Any) -> np.ndarray:
    """[lags]: the autocorrelation of the onset strength, at about FRAMES_PER_SECOND."""
    librosa = import_librosa()
    mel = librosa.feature.melspectrogram(y=samples, sr=rate, hop_length=rate // FRAMES_PER_SECOND, **mel_options)
    onsets = librosa.onset.onset_strength(S=mel**0.25, lag=3)
    return librosa.autocorrelate(onsets - onsets.mean(), max_size=lags)


def pulse_of(samples: np.ndarray, rate: int) -> np.ndarray:
    """[LAGS]: the normalised `onset_autocorrelation`. `rate` must be a multiple of FRAMES_PER_SECOND."""
    correlation = onset_autocorrelation(samples, rate, LAGS, n_fft=1024, n_mels=80, fmax=8000)
    return np.pad(correlation / (correlation[0] + 1e-9), (0, LAGS - len(correlation)))


def estimate_tempo(autocorrelations: Sequence[np.ndarray], seconds: Sequence[float]) -> int | None:
    """BPM from each window's `pulse_of` and length. None if the tempo is uncertain or changes."""
    overall = _clear_tempo(np.average(autocorrelations, axis=0, weights=seconds)) if autocorrelations else None
    if overall is None:
        return None
    tempos = [tempo for tempo in map(_clear_tempo, autocorrelations) if tempo]
    differing = sum(_octaves_apart(tempo, overall) > NEAR_OCTAVES for tempo in tempos)
    return overall if differing <= MAX_DIFFERING_SHARE * len(tempos) else None


def _clear_tempo(correlation: np.ndarray) -> int | None:
    peaks = correlation - uniform_filter1d(correlation, TREND_FRAMES)

    def at(beats: float) -> np.ndarray:
        return np.interp(beats * 60 / CANDIDATES * FRAMES_PER_SECOND, np.arange(LAGS), peaks)

    def best(*repeats: np.ndarray) -> tuple[float, bool]:
        """The strongest tempo, and whether it is clear."""
        strengths = np.mean(repeats, axis=0)
        bpm = float(CANDIDATES[strengths.argmax()])
        rival = strengths[_octaves_apart(CANDIDATES, bpm) > NEAR_OCTAVES].max()
        return bpm, strengths.max() >= MIN_STRENGTH and rival <= MAX_RIVAL_SHARE * strengths.max()

    bpm, is_clear = best(np.maximum(at(1 / 2), at(1 / 3)), at(1), at(2), at(3), at(4))
    # Even sixteenths also repeat in threes, so for most rock and dance music only duple time is clear.
    duple_bpm, duple_is_clear = best(at(1 / 2), at(1), at(2), at(4))
    return round(bpm) if is_clear or (duple_is_clear and _octaves_apart(bpm, duple_bpm) < NEAR_OCTAVES) else None


def _octaves_apart(a: np.ndarray | float, b: float) -> np.ndarray:
    """The distance between tempos in octaves, where half and double tempo count as equal."""
    octaves = np.abs(np.log2(a / b))
    return np.minimum(octaves, 1 - octaves)
