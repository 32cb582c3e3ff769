"""Measuring loudness as ITU-R BS.1770 defines it.

The meter needs only NumPy. pyloudnorm, to which the tests hold it, would delay the first sound by a second.
"""

import math
from functools import lru_cache

import numpy as np

SHELF_HZ, SHELF_DB = 1500.0, 4.0
HIGH_PASS_HZ = 38.0
HOP_SECONDS = 0.1
HOPS_PER_WINDOW = 4
CHANNEL_WEIGHTS = np.array([1.0, 1.0, 1.0, 1.41, 1.41])  # The last two are the surround channels.
OFFSET_DB = -0.691  # Cancels the filter's gain at 1 kHz.
ABSOLUTE_GATE_LUFS = -70.0
RELATIVE_GATE = 0.1  # As a share of the mean power.


def integrated_loudness(samples: np.ndarray, rate: int) -> float:
    """The LUFS of [channels, samples] or mono audio, by its first five channels. Silence gives minus infinity."""
    channels = np.atleast_2d(samples)[: len(CHANNEL_WEIGHTS)]
    hop = round(HOP_SECONDS * rate)
    if channels.shape[1] < HOPS_PER_WINDOW * hop:  # Repeated to fill a window.
        channels = np.resize(channels.T, ((HOPS_PER_WINDOW + 1) * hop, len(channels))).T
    hops = round(channels.shape[1] / hop)

    size = 1 << (channels.shape[1] + hop).bit_length()  # With room for the filter to ring out.
    spectra = np.fft.rfft(channels, size) * _k_weighting(size, rate)
    weighted = np.fft.irfft(spectra, size)[:, : hops * hop].reshape(len(channels), hops, hop)
    hop_powers = CHANNEL_WEIGHTS[: len(channels)] @ np.square(weighted).mean(2)
    powers = np.convolve(hop_powers, np.ones(HOPS_PER_WINDOW) / HOPS_PER_WINDOW, "valid")

    audible = powers[powers > 10 ** ((ABSOLUTE_GATE_LUFS - OFFSET_DB) / 10)]
    if not len(audible):
        return -math.inf
    return OFFSET_DB + 10 * math.log10(audible[audible > RELATIVE_GATE * audible.mean()].mean())


@lru_cache(4)
def _k_weighting(size: int, rate: int) -> np.ndarray:
    """The spectrum of a high shelf and a high-pass filter, both of second order, for an FFT of this size."""
    warped = 1j * np.tan(np.pi * np.fft.rfftfreq(size))  # The bilinear transform.
    s = warped / math.tan(math.pi * SHELF_HZ / rate)
    gain = 10 ** (SHELF_DB / 40)
    damping = math.sqrt(2 * gain) * s
    shelf = gain * (gain * s * s + damping + 1) / (s * s + damping + gain)
    s = warped / math.tan(math.pi * HIGH_PASS_HZ / rate)
    return shelf * np.square(s / (s + 1))
