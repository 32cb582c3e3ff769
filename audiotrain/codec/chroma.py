"""Chroma as MusicGen's melody models read it: the strongest of the 12 pitch classes, every 128 ms."""

import functools
from collections.abc import Iterable

import numpy as np
import torch

RATE = 32000
WINDOW = 16384
HOP = 4096
PITCH_CLASSES = 12  # From C.
STEPS_PER_SECOND = RATE / HOP

# The filters of librosa's chroma, with its defaults.
A_HERTZ = 27.5  # Octaves are counted from here.
A_ABOVE_C = 9
CENTRE_OCTAVE = 5
OCTAVE_SPREAD = 2


def chroma_of(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """The pitch class at each step of mono audio at RATE, as transformers finds it, in constant memory."""
    margin = WINDOW // 2
    waiting = np.zeros(0, np.float32)
    found: list[np.ndarray] = []
    for block in blocks:
        waiting = np.concatenate([waiting, block])
        if len(waiting) <= 2 * WINDOW:
            continue
        if not found:
            waiting = np.pad(waiting, (margin, 0), "reflect")
        found.append(_strongest(waiting))
        waiting = waiting[len(found[-1]) * HOP :]

    if not found:
        missing = max(WINDOW - len(waiting), 0)
        waiting = np.pad(waiting, (missing // 2, missing - missing // 2))
        waiting = np.pad(waiting, (margin, 0), "reflect")
    return np.concatenate([*found, _strongest(np.pad(waiting, (0, margin), "reflect"))])


def steps_in(seconds: float) -> int:
    """The number of chroma steps in this much audio."""
    return 1 + round(seconds * RATE) // HOP


def agreement(tune: np.ndarray, heard: np.ndarray) -> float:
    """The share of their common steps at which two chromas have the same pitch class."""
    steps = min(len(tune), len(heard))
    return float((tune[:steps] == heard[:steps]).mean())


def _strongest(samples: np.ndarray) -> np.ndarray:
    """The strongest pitch class in each whole window of the samples."""
    taper = torch.hann_window(WINDOW, device="cpu")
    spectra = torch.stft(torch.from_numpy(samples), WINDOW, HOP, window=taper, center=False, return_complex=True)
    return (_filters() @ spectra.abs().square().numpy()).argmax(0).astype(np.uint8)


@functools.cache
def _filters() -> np.ndarray:
    """[PITCH_CLASSES, bins]: a bell round each pitch class, with the middle octaves counting for most."""
    hertz = np.arange(1, WINDOW // 2 + 2) * RATE / WINDOW
    semitones = PITCH_CLASSES * np.log2(hertz / A_HERTZ)
    semitones = np.concatenate([[semitones[0] - 1.5 * PITCH_CLASSES], semitones])  # 0 Hz has no pitch of its own.
    widths = np.maximum(np.diff(semitones), 1)
    semitones = semitones[:-1]

    half = PITCH_CLASSES / 2
    above_class = semitones + A_ABOVE_C - np.arange(PITCH_CLASSES)[:, None]
    distances = (above_class + half) % PITCH_CLASSES - half
    bells = np.exp(-0.5 * (2 * distances / widths) ** 2)
    bells /= np.linalg.norm(bells, axis=0)
    from_centre = (semitones / PITCH_CLASSES - CENTRE_OCTAVE) / OCTAVE_SPREAD
    return (bells * np.exp(-0.5 * from_centre**2)).astype(np.float32)
