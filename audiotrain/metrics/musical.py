"""Whether audio has the key and tempo that its caption states, and keeps to its beat grid.

Unlike those in `labelling.key_and_tempo`, these estimators always give an answer, even for a few seconds of audio.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import soxr

from audiotrain.audio import beats as tracking
from audiotrain.audio.beats import import_librosa
from audiotrain.labelling.key_and_tempo import (
    FRAMES_PER_SECOND,
    TO_RELATIVE_MAJOR,
    onset_autocorrelation,
    pulse_of,
)
from audiotrain.models.beat_grid import beats_of_samples
from audiotrain.text.captions import keys_in, tempo_in_caption
from audiotrain.text.chords import NOTES, OCTAVE

SHORTEST_SECONDS = 2

# The notes of a major scale, with its tonic chord counting for more.
SCALE = np.array([1.4, 0, 1, 0, 1.2, 1, 0, 1.3, 0, 1, 0, 0.9])
LOWEST_HZ = 200
HIGHEST_HZ = 2000

TEMPO_TOLERANCE = 0.04
CANDIDATE_TEMPOS = np.arange(80, 160.5, 0.5)  # One octave. `same_tempo` also accepts half and double.
REPEAT_BEATS = np.array([0.5, 1, 2, 4])
HIGHEST_ONSET_HZ = 4000

BEAT_TOLERANCE = 0.07  # In seconds, as is usual in scoring beat trackers.
MIN_BEATS_MET = 0.75


def scale_in_caption(caption: str) -> int | None:
    """The pitch class of the major key with the caption's key signature. A minor key counts as its relative major."""
    key = next(keys_in(caption), None)
    if not key:
        return None
    tonic = NOTES[key["note"]] + bool(key["sharp"]) - bool(key["flat"])
    return (tonic + (0 if key["major"] else TO_RELATIVE_MAJOR)) % OCTAVE


def estimate_scale(samples: np.ndarray, rate: int) -> int:
    """The tonic (0 is C) of the major scale that best fits the chroma from 200 to 2,000 Hz."""
    librosa = import_librosa()
    window = 2 ** round(np.log2(rate / 8))
    spectrum = librosa.stft(np.pad(samples, (0, window)), n_fft=window, hop_length=window // 4)
    power = np.abs(spectrum) ** 2

    hertz = librosa.fft_frequencies(sr=rate, n_fft=window)
    in_band = (hertz > LOWEST_HZ) & (hertz < HIGHEST_HZ)
    # Tilted toward the low end, where the fundamentals are.
    gains = in_band / np.maximum(hertz, LOWEST_HZ) ** 2 * LOWEST_HZ**2
    power *= gains[:, None]

    chroma = librosa.feature.chroma_stft(S=power, sr=rate, n_fft=window, tuning=0)
    pitch_strengths = np.sqrt((chroma**4).sum(1))
    fits = [pitch_strengths @ np.roll(SCALE, tonic) for tonic in range(OCTAVE)]
    return int(np.argmax(fits))


def estimate_tempo(samples: np.ndarray, rate: int) -> float:
    """The BPM at which onsets repeat best after a half, one, two and four beats. This suits duple time."""
    window = 2 ** round(np.log2(rate / 16))
    autocorrelation = onset_autocorrelation(np.pad(samples, (0, window)), rate, n_fft=window, fmax=HIGHEST_ONSET_HZ)
    frames_per_beat = 60 / CANDIDATE_TEMPOS * rate / (rate // FRAMES_PER_SECOND)
    lags = frames_per_beat[:, None] * REPEAT_BEATS
    fits = np.interp(lags, np.arange(len(autocorrelation)), autocorrelation).sum(1)
    return float(CANDIDATE_TEMPOS[fits.argmax()])


def same_tempo(stated: float, estimated: float) -> bool:
    """Half and double count too, since listeners also differ on which pulse is the beat."""
    return any(abs(estimated * factor / stated - 1) <= TEMPO_TOLERANCE for factor in (0.5, 1, 2))


def matches(captions: Sequence[str], sounds: Sequence[np.ndarray], rate: int) -> dict[str, float]:
    """The share of clips in the right `key` and at the right `tempo`, among those whose caption states one."""
    outcomes: dict[str, list[bool]] = defaultdict(list)
    for caption, sound in zip(captions, sounds, strict=True):
        if len(sound) < SHORTEST_SECONDS * rate:
            continue
        if (scale := scale_in_caption(caption)) is not None:
            outcomes["key"].append(estimate_scale(sound, rate) == scale)
        if tempo := tempo_in_caption(caption):
            outcomes["tempo"].append(same_tempo(tempo, estimate_tempo(sound, rate)))
    return {measure: float(np.mean(correct)) for measure, correct in outcomes.items()}


def is_on_the_beat(samples: np.ndarray, rate: int, beats: np.ndarray) -> bool:
    """Whether the beats that are tracked in the audio, with no hint, fall at these times. Half or double may."""
    tracked = beats_of_samples(samples, rate)
    if not len(tracked) or not same_tempo(1 / np.median(np.diff(beats)), 1 / np.median(tracked["period"])):
        return False
    every = max(round(np.median(tracked["period"]) / np.median(np.diff(beats))), 1)
    is_met = np.abs(beats[:, None] - tracked["time"]).min(1) <= BEAT_TOLERANCE
    return bool(is_met.mean() * every >= MIN_BEATS_MET)


def pulse_at(samples: np.ndarray, rate: int, period: float) -> float:
    """The autocorrelation of the onsets after one beat of `period` seconds, from 0 for no pulse to nearly 1."""
    correlation = pulse_of(soxr.resample(samples, rate, tracking.RATE), tracking.RATE)
    lag = period * FRAMES_PER_SECOND
    return float(correlation[math.floor(lag) : math.ceil(lag) + 1].max())


def keeps_time(
    grids: Sequence[np.ndarray], frame_rate: float, sounds: Sequence[np.ndarray], rate: int
) -> dict[str, float]:
    """The share of clips on the `beat` of their grid, and their mean `pulse`, among those with a grid throughout."""
    outcomes: dict[str, list[float]] = defaultdict(list)
    for grid, sound in zip(grids, sounds, strict=True):
        places, _, tempos = grid[: round(len(sound) / rate * frame_rate)].T
        if len(sound) < SHORTEST_SECONDS * rate or not tempos.all():
            continue
        frames = np.flatnonzero(np.diff(places % 1) < 0) + 1  # The first of each beat.
        beats = frames / frame_rate - places[frames] % 1 * 60 / tempos[frames]
        if len(beats) > 1:
            outcomes["beat"].append(is_on_the_beat(sound, rate, beats))
            outcomes["pulse"].append(pulse_at(sound, rate, 60 / float(np.median(tempos))))
    return {measure: float(np.mean(values)) for measure, values in outcomes.items()}
