"""Pictures for TensorBoard, the report and notebooks, as [height, width, 3] bytes."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from audiotrain.codec.spectral import mel_filters

COLOURS = np.array([(0, 0, 4), (81, 18, 124), (183, 55, 121), (252, 137, 97), (252, 253, 191)])
DECIBELS = 70


def spectrograms(sounds: list[np.ndarray], rate: int) -> np.ndarray:
    """Mel spectrograms side by side, on one scale of time and loudness, with low notes at the bottom."""
    window = 1 << round(np.log2(rate * 0.032))
    panels = []
    for sound in sounds:
        taper = torch.hann_window(window)
        spectrum = torch.stft(
            torch.tensor(sound), window, rate // 100, window=taper, pad_mode="constant", return_complex=True
        )
        panels.append(20 * (mel_filters(rate, window, 80).T @ spectrum.abs()).clamp(min=1e-6).log10())
    loudest = max(float(panel.max()) for panel in panels)
    levels = torch.cat([pad(1 + (panel - loudest) / DECIBELS, (0, 3), value=1) for panel in panels], 1)[:, :-3]
    return _coloured(levels, 240)


def attention(weights: Tensor) -> np.ndarray:
    """[symbols, frames], with the text running upward. Clear speech shows a diagonal."""
    return _coloured(weights.float().cpu() / weights.max().item(), 240)


def _coloured(levels: Tensor, height: int) -> np.ndarray:
    sized = interpolate(levels.flip(0)[None, None], (height, max(levels.shape[1], 2 * height)))[0, 0].numpy()
    stops = np.linspace(0, 1, len(COLOURS))
    return np.stack([np.interp(sized, stops, channel) for channel in COLOURS.T], -1).astype(np.uint8)
