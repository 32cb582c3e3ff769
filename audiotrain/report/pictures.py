"""Images for TensorBoard, the report and notebooks, as [height, width, 3] uint8 arrays."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from audiotrain.codec.dsp import mel_filters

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
    panels = [_mel_decibels(sound, rate) for sound in sounds]
    loudest = max(float(panel.max()) for panel in panels)
    levels = [1 + (panel - loudest) / DECIBELS for panel in panels]
    with_dividers = [pad(panel, (0, DIVIDER_WIDTH), value=1) for panel in levels[:-1]]
    return _coloured(torch.cat([*with_dividers, levels[-1]], dim=1))


def attention(weights: Tensor) -> np.ndarray:
    """An image of [symbols, frames] attention weights, with the text running upward. Good alignment is a diagonal."""
    return _coloured(weights.float().cpu() / weights.max().item())


def _mel_decibels(sound: np.ndarray, rate: int) -> Tensor:
    """[MELS, frames]"""
    window = 2 ** round(np.log2(rate * WINDOW_SECONDS))
    spectrum = torch.stft(
        torch.tensor(sound),
        n_fft=window,
        hop_length=rate // FRAMES_PER_SECOND,
        window=torch.hann_window(window),
        pad_mode="constant",
        return_complex=True,
    )
    magnitudes = mel_filters(rate, window, MELS).T @ spectrum.abs()
    return 20 * magnitudes.clamp(min=1e-6).log10()


def _coloured(levels: Tensor) -> np.ndarray:
    """Levels from 0 to 1 as colours, with the first row at the bottom."""
    width = max(levels.shape[1], MIN_WIDTH)
    resized = interpolate(levels.flip(0)[None, None], (HEIGHT, width))[0, 0].numpy()
    stops = np.linspace(0, 1, len(COLOURS))
    channels = [np.interp(resized, stops, channel) for channel in COLOURS.T]
    return np.stack(channels, axis=-1).astype(np.uint8)
