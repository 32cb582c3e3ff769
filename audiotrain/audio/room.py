"""Measuring the noise and the reverberation in a recording of speech, from the recording alone."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import soxr

RATE = 16000
WINDOW = 512
HOP = 160
BAND_EDGES = (8, 24, 64, 128)  # FFT bins.
DECAY_FRAMES = 6
NOISY_SNR = 30.0
REVERBERANT_DRR = 9.0
HIGHEST_DB = 60.0


class Room(NamedTuple):
    """How far speech stands above the noise and above its own reverberation, in dB."""

    snr: float = HIGHEST_DB
    drr: float = HIGHEST_DB  # The direct-to-reverberant ratio.
    seconds: float = 0.0  # How much audio was measured.

    @property
    def is_noisy(self) -> bool:
        return self.snr < NOISY_SNR

    @property
    def is_reverberant(self) -> bool:
        return self.drr < REVERBERANT_DRR


def measure_room(samples: np.ndarray, rate: int) -> Room:
    """The noise and reverberation of mono speech. Three seconds are enough for a verdict."""
    padded = np.pad(soxr.resample(samples, rate, RATE), (0, WINDOW + DECAY_FRAMES * HOP), "wrap")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW))) ** 2 + 1e-12
    total = power[:, 2:].sum(1)
    snr = 10 * np.log10(total.mean() / np.percentile(total, 3))
    bands = 10 * np.log10(np.add.reduceat(power, BAND_EDGES, 1)[:, :-1])
    steepest_fall = np.percentile(bands[:-DECAY_FRAMES] - bands[DECAY_FRAMES:], 98, axis=0).mean()
    return Room(min(float(snr), HIGHEST_DB), float(steepest_fall) - 8, len(samples) / rate)


def pooled(rooms: Iterable[Room]) -> Room:
    """The measurement of many clips together. Each counts by its length."""
    snr, drr, seconds = np.array([Room(), *rooms]).T
    if not seconds.any():
        return Room()
    return Room(float(np.average(snr, weights=seconds)), float(np.average(drr, weights=seconds)), float(seconds.sum()))
