"""Points on the mel scale, at which a spectrum is kept."""

import torch
from torch import Tensor

MEL_BREAK_HZ = 700  # The scale is linear below this, and logarithmic above.
BAND_FFT = 1024
EMPTY_BELOW_PEAK_DB = 72  # Resampling and lossy coding leave less than this, and microphones more.
NARROWEST_HZ = 3000.0


def triangles(points: int, top_hertz: float, fft: int, rate: int) -> Tensor:
    """[points, bins]: weights that interpolate from points, evenly spaced in mels from 0 to `top_hertz`, to bins.

    Bins above the top get the last point's value.
    """
    hertz = torch.fft.rfftfreq(fft, 1 / rate)
    places = (points - 1) * (_mels(hertz) / _mels(torch.tensor(top_hertz))).clamp(max=1)
    return (1 - (places - torch.arange(points)[:, None]).abs()).clamp(min=0)


def averaging(points: int, top_hertz: float, fft: int, rate: int) -> Tensor:
    """[bins, points]: the other way, from the bins below the top to their mean around each point."""
    weights = triangles(points, top_hertz, fft, rate) * (torch.fft.rfftfreq(fft, 1 / rate) <= top_hertz)
    return (weights / weights.sum(1, keepdim=True)).T


def occupied_band(excerpts: list[Tensor], rate: int) -> float:
    """The highest frequency that the recordings really have, in Hz."""
    window = torch.kaiser_window(BAND_FFT, True, 12.0)  # Its leakage is far below what counts as empty.
    power = torch.zeros(BAND_FFT // 2 + 1)
    for excerpt in excerpts:
        spectra = torch.stft(excerpt, BAND_FFT, window=window, pad_mode="constant", return_complex=True)
        # Without the ends, where cutting the excerpt has made a click.
        power += spectra[:, 3:-3].abs().square().sum(1)
    occupied = power >= power.max() * 10 ** (-EMPTY_BELOW_PEAK_DB / 10)
    highest = torch.fft.rfftfreq(BAND_FFT, 1 / rate)[occupied].max()
    return max(float(highest), NARROWEST_HZ)


def _mels(hertz: Tensor) -> Tensor:
    return torch.log1p(hertz / MEL_BREAK_HZ)
