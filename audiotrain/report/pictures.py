"""Images for TensorBoard, the report and notebooks, as [height, width, 3] uint8 arrays."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from audiotrain.codec.spectral import mel_filters, stft

COLOURS = np.array([(0, 0, 4), (81, 18, 124), (183, 55, 121), (252, 137, 97), (252, 253, 191)])  # From low to high.
HEIGHT = 240
MIN_WIDTH = 2 * HEIGHT
DIVIDER_WIDTH = 3

DECIBELS = 70  # The dynamic range shown, below the loudest point.
MELS = 80
WINDOW_SECONDS = 0.032
FRAMES_PER_SECOND = 100


def spectrograms(sounds: list[np.ndarray], rate: int) -> np.ndarray:
    """Mel spectrograms of 1-D clips side by side, on shared time and level scales."""
    window = 2 ** round(np.log2(rate * WINDOW_SECONDS))
    filters = mel_filters(rate, window, MELS).T
    spectra = (stft(torch.tensor(sound), torch.hann_window(window), rate // FRAMES_PER_SECOND) for sound in sounds)
    panels = [20 * (filters @ spectrum.T.abs()).clamp(min=1e-6).log10() for spectrum in spectra]  # [MELS, frames]
    loudest = max(float(panel.max()) for panel in panels)
    levels = [1 + (panel - loudest) / DECIBELS for panel in panels]
    with_dividers = [pad(panel, (0, DIVIDER_WIDTH), value=1) for panel in levels[:-1]]
    return _coloured(torch.cat([*with_dividers, levels[-1]], dim=1))


def attention(weights: Tensor) -> np.ndarray:
    """An image of [symbols, frames] attention weights, with the text running upward. Good alignment is a diagonal."""
    return _coloured(weights.float().cpu() / weights.max().item())


def _coloured(levels: Tensor) -> np.ndarray:
    """Levels from 0 to 1 as colours, with the first row at the bottom."""
    width = max(levels.shape[1], MIN_WIDTH)
    resized = interpolate(levels.flip(0)[None, None], (HEIGHT, width))[0, 0].numpy()
    stops = np.linspace(0, 1, len(COLOURS))
    channels = [np.interp(resized, stops, channel) for channel in COLOURS.T]
    return np.stack(channels, axis=-1).astype(np.uint8)
