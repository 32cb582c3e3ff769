"""Measuring the noise and the reverberation in a recording of speech, from the recording alone.

One small network reads the power in 64 bands every 10 ms. It gives the share of each band that is the speaker's
direct sound, and the recording's SNR and C50. egs/cleaner trains the network, which runs here in NumPy.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file

WEIGHTS = Path(__file__).parents[1] / "weights/cleaner.safetensors"
FRAME_RATE = 100
OVERLAP = 3  # Hops in a window.
BINS = 241  # Those up to 8 kHz, which are all that the network hears.
BANDS = 64
WARP_BINS = 30  # Bands are one bin wide at the bottom, and grow as the mel scale does above this bin.
TOP_BANDS = 6  # Those from about 6.5 kHz up.
FLOOR_DB = -90  # Below the mean power of a frame.
DB_IN_A_UNIT = 20  # Scales the network's inputs and measurements.
NEARBY_FRAMES = (-2, -1, 1, 2, 4, 8)
DILATIONS = (1, 3, 9, 27, 2, 5)
MAX_GAIN = 1.4  # A reflection can also cancel the direct sound.
# Long audio is heard in pieces, each with some context on both sides.
PIECE_FRAMES = 500
CONTEXT_FRAMES = 50

HIGHEST_SNR = 50.0
HIGHEST_C50 = 35.0
NOISY_SNR = 35.0
REVERBERANT_C50 = 19.0


class Room(NamedTuple):
    """How far speech stands above the noise and above its own reverberation, in dB."""

    snr: float = HIGHEST_SNR
    c50: float = HIGHEST_C50  # Clarity: the sound that arrives within 50 ms, over the sound that arrives later.
    seconds: float = 0.0  # How much audio was measured.

    @property
    def is_noisy(self) -> bool:
        return self.snr < NOISY_SNR

    @property
    def is_reverberant(self) -> bool:
        return self.c50 < REVERBERANT_C50


def measure_room(samples: np.ndarray, rate: int) -> Room:
    """The noise and reverberation of mono speech. Three seconds are enough for a verdict."""
    if not samples.any():
        return Room()
    return analyse(spectra_of(samples, rate))[1]._replace(seconds=len(samples) / rate)


def pooled(rooms: Iterable[Room]) -> Room:
    """The measurement of many clips together. Each counts by its length."""
    snr, c50, seconds = np.array([Room(), *rooms]).T
    if not seconds.any():
        return Room()
    return Room(float(np.average(snr, weights=seconds)), float(np.average(c50, weights=seconds)), float(seconds.sum()))


def analyse(spectra: np.ndarray) -> tuple[np.ndarray, Room]:
    """The [frames, BANDS] gains that would leave only the direct sound, and the measurement."""
    powers = band_powers(spectra)
    pieces = math.ceil(len(powers) / PIECE_FRAMES)
    gains, rooms = [], []
    for frames in np.array_split(np.arange(len(powers)), pieces):
        first = max(frames[0] - CONTEXT_FRAMES, 0)
        logits, measured = network(_weights(), features_of(powers[None, first : frames[-1] + CONTEXT_FRAMES + 1]))
        gains.append(MAX_GAIN * (1 + np.tanh(logits[0, frames - first] / 2)) / 2)  # A sigmoid that cannot overflow.
        snr, c50 = np.minimum(DB_IN_A_UNIT * measured[0], [HIGHEST_SNR, HIGHEST_C50])
        rooms.append(Room(snr, c50, len(frames) / FRAME_RATE))
    return np.concatenate(gains), pooled(rooms)


def spectra_of(samples: np.ndarray, rate: int) -> np.ndarray:
    """[frames, bins]. A bin has the same frequency at every rate, so a higher rate only adds bins."""
    hop = round(rate / FRAME_RATE)
    margin = (OVERLAP - 1) * hop
    padded = np.pad(samples.astype(np.float32), (margin, margin + -len(samples) % hop))
    return np.fft.rfft(sliding_window_view(padded, OVERLAP * hop)[::hop] * _window(hop))


def samples_of(spectra: np.ndarray, rate: int, length: int) -> np.ndarray:
    """The inverse of `spectra_of`."""
    hop = round(rate / FRAME_RATE)
    window = _window(hop)
    frames = (np.fft.irfft(spectra, len(window)) * window * (hop / (window @ window))).reshape(-1, OVERLAP, hop)
    return np.sum([np.roll(frames[:, part], part, 0) for part in range(OVERLAP)], 0)[OVERLAP - 1 :].ravel()[:length]


def _window(hop: int) -> np.ndarray:
    return np.hanning(OVERLAP * hop + 1)[:-1].astype(np.float32)


@functools.cache
def band_weights(bins: int) -> np.ndarray:
    """[bins, BANDS] triangles, which sum to 1 in each bin. Bins above 8 kHz follow the mean of the top bands."""
    positions = np.log1p(np.arange(bins) / WARP_BINS) / np.log1p((BINS - 1) / WARP_BINS) * (BANDS - 1)
    weights = np.maximum(1 - np.abs(positions[:, None] - np.arange(BANDS)), 0).astype(np.float32)
    weights[BINS:] = (np.arange(BANDS) >= BANDS - TOP_BANDS) / TOP_BANDS
    return weights


def band_powers(spectra: np.ndarray) -> np.ndarray:
    heard = spectra[:, :BINS]
    return (heard.real**2 + heard.imag**2) @ band_weights(heard.shape[1])


def features_of(powers: np.ndarray) -> np.ndarray:
    """[clips, frames, BANDS] powers to [clips, frames, BANDS, features], which do not depend on a clip's level."""
    loudness = powers.sum(2, keepdims=True).mean(1, keepdims=True) + 1e-20
    levels = 10 * np.log10(powers / loudness + 10 ** (FLOOR_DB / 10)) / DB_IN_A_UNIT
    ordered = np.sort(levels, 1)
    floor, middle, top = (ordered[:, None, int(share * len(ordered[0]))] for share in (0.1, 0.4, 0.95))
    nearby = [np.roll(levels, frames, 1) for frames in NEARBY_FRAMES] + [np.roll(levels, up, 2) for up in (-1, 1)]
    return np.stack([levels + 1.5, *(levels - other for other in (floor, middle, top, *nearby))], -1)


def network(weights: Mapping[str, Any], features: Any, xp: ModuleType = np) -> tuple[Any, Any]:
    """The [clips, frames, BANDS] logits of the gains, and [clips, 2] measurements. In training, `xp` is torch.

    Dilated convolutions over time see all the bands, and each block adds its mean over the clip, where the room shows.
    A last layer, which all bands share, combines their result with each band's own features.
    """

    def linear(name: str, values: Any) -> Any:
        return values @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    relu = getattr(xp, "relu", functools.partial(np.maximum, 0))
    clips, frames = features.shape[:2]
    states = linear("input", features[..., :2].reshape(clips, frames, -1))
    for number, dilation in enumerate(DILATIONS):
        around = xp.concatenate([xp.roll(states, dilation, 1), states, xp.roll(states, -dilation, 1)], -1)
        hidden = relu(linear(f"blocks.{number}.in", around))
        summary = hidden.mean(1)
        states = states + linear(f"blocks.{number}.out", hidden) + linear(f"summaries.{number}", summary)[:, None]
    by_band = linear("bands", states).reshape(clips, frames, BANDS, -1)
    hidden = relu(linear("band.own", features) + by_band @ weights["band.shared.weight"])
    logits = linear("logits", states) + linear("band.out", hidden)[..., 0]
    return logits, linear("room.out", relu(linear("room.in", xp.concatenate([summary, states.mean(1)], -1))))


@functools.cache
def _weights() -> dict[str, np.ndarray]:
    return {name: values.astype(np.float32) for name, values in load_file(WEIGHTS).items()}
