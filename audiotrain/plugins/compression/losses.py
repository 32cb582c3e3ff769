"""Losses between a decoder's audio and the original, and the balancer that gives each its share of the gradient.

A loss is a module that takes the [B, samples] estimate and target, and returns a mean. Each equals AudioCraft's.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain.codec.spectral import MEL_CORNER_HZ
from audiotrain.config.values import Flag, NonNegative, Positive, PositiveInt
from audiotrain.metrics.fidelity import EPSILON, stft_errors


def power_of(spectra: Tensor) -> Tensor:
    return spectra.real.square() + spectra.imag.square()


class MelSpectrogram(nn.Module):
    """Power in triangular bands that peak at 1, with one spectrum for each hop of the audio."""

    taper: Tensor
    filters: Tensor

    def __init__(
        self, rate: int, window: int, hop: int, mels: int, lowest_hz: float, highest_hz: float | None, normalized: bool
    ) -> None:
        super().__init__()
        self.hop = hop
        taper = torch.hann_window(window)
        lowest, highest = (math.log1p(hertz / MEL_CORNER_HZ) for hertz in (lowest_hz, highest_hz or rate // 2))
        edges = MEL_CORNER_HZ * torch.linspace(lowest, highest, mels + 2, dtype=torch.float64).expm1()
        above_edges = torch.linspace(0, rate // 2, window // 2 + 1) - edges[:, None]
        widths = edges.diff()[:, None]
        filters = torch.minimum(above_edges[:-2] / widths[:-1], -above_edges[2:] / widths[1:]).clamp(min=0)
        self.register_buffer("taper", taper / taper.norm() if normalized else taper, persistent=False)
        self.register_buffer("filters", filters.float(), persistent=False)

    def forward(self, audio: Tensor) -> Tensor:
        margin = (len(self.taper) - self.hop) // 2
        padded = F.pad(F.pad(audio, (margin, margin), "reflect"), (0, -audio.shape[1] % self.hop))
        spectra = torch.stft(padded, len(self.taper), self.hop, window=self.taper, center=False, return_complex=True)
        return power_of(spectra).mT @ self.filters.T


class MelLoss(nn.Module):
    """The L1 distance between log-mel spectrograms."""

    def __init__(
        self,
        sample_rate: int,
        n_fft: PositiveInt = 1024,
        hop_length: PositiveInt = 256,
        n_mels: PositiveInt = 64,
        f_min: NonNegative = 64,
        f_max: Positive | None = None,
        normalized: Flag = False,
        floor_level: Positive = 1e-5,
    ) -> None:
        super().__init__()
        self.mel = MelSpectrogram(sample_rate, n_fft, hop_length, n_mels, f_min, f_max, normalized)
        self.floor = floor_level

    def forward(self, estimate: Tensor, target: Tensor) -> Tensor:
        return F.l1_loss((self.mel(estimate) + self.floor).log10(), (self.mel(target) + self.floor).log10())


class MultiScaleMelLoss(nn.Module):
    """L1 on mel power and L2 on its logarithm, for windows from 2 ** `range_start` to below 2 ** `range_end`."""

    def __init__(
        self,
        sample_rate: int,
        range_start: PositiveInt = 6,
        range_end: PositiveInt = 11,
        n_mels: PositiveInt = 64,
        f_min: NonNegative = 64,
        f_max: Positive | None = None,
        normalized: Flag = True,
        alphas: Flag = False,
        floor_level: Positive = 1e-5,
    ) -> None:
        """With `alphas`, the logarithmic term counts for more in longer windows."""
        super().__init__()
        if not 2 <= range_start < range_end <= 16:
            raise ValueError("range_start must be at least 2 and below range_end, which is at most 16")
        windows = [2**exponent for exponent in range(range_start, range_end)]
        self.scales = nn.ModuleList(
            MelSpectrogram(sample_rate, window, window // 4, n_mels, f_min, f_max, normalized) for window in windows
        )
        self.log_weights = [math.sqrt(window - 1) if alphas else 1.0 for window in windows]
        self.divisor = len(windows) + sum(self.log_weights) if normalized else 1.0
        self.floor = floor_level

    def forward(self, estimate: Tensor, target: Tensor) -> Tensor:
        terms = []
        for mel, log_weight in zip(self.scales, self.log_weights, strict=True):
            ours, theirs = mel(estimate), mel(target)
            log_ratio = ((ours + self.floor) / (theirs + self.floor)).log10()
            terms.append(F.l1_loss(ours, theirs) + log_weight * log_ratio.square().mean())
        return torch.stack(terms).sum() / self.divisor


class MultiResolutionStftLoss(nn.Module):
    """Spectral convergence, and the L1 distance between log magnitudes (Yamamoto et al., 2020)."""

    def __init__(self, factor_sc: NonNegative = 0.5, factor_mag: NonNegative = 0.5) -> None:
        super().__init__()
        self.factor_sc = factor_sc
        self.factor_mag = factor_mag

    def forward(self, estimate: Tensor, target: Tensor) -> Tensor:
        convergence, log_distance = stft_errors(estimate, target)
        return self.factor_sc * convergence + self.factor_mag * log_distance


class SiSnrLoss(nn.Module):
    """Minus the scale-invariant signal-to-noise ratio in dB, over half-overlapping spans of `segment` seconds."""

    def __init__(self, sample_rate: int, segment: Positive = 5.0) -> None:
        super().__init__()
        self.span = int(segment * sample_rate)

    def forward(self, estimate: Tensor, target: Tensor) -> Tensor:
        stride, floor = self.span // 2, EPSILON * self.span
        padding = self.span - 1 - (target.shape[1] - 1) % stride
        spans = (F.pad(audio, (0, padding)).unfold(1, self.span, stride) for audio in (estimate, target))
        ours, theirs = (span - span.mean(2, keepdim=True) for span in spans)
        signal = theirs * (ours * theirs).sum(2, keepdim=True) / (theirs.square().sum(2, keepdim=True) + floor)
        ratio = (signal.square().sum(2) + floor) / ((ours - signal).square().sum(2) + floor)
        return -10 * ratio.log10().mean()


class Balancer(nn.Module):
    """Rescales each loss's gradient at the decoder's output, so that a loss's weight is its share of the gradient.

    The gradients' typical norms are moving averages. They include the current step as far as this rank has seen it.
    """

    history: Tensor  # [losses, 2]: a decaying sum of each gradient's mean norm in the steps so far, and of 1.

    def __init__(self, names: Sequence[str], total_norm: float = 1.0, ema_decay: float = 0.999) -> None:
        super().__init__()
        self.names = list(names)
        self.total_norm = total_norm
        self.decay = ema_decay
        self.register_buffer("history", torch.zeros(len(names), 2))
        self._step: Tensor | None = None  # [losses, 2]: the sum of the rows' norms in this step, and the rows.

    def forward(self, gradients: Mapping[str, Tensor], weights: Mapping[str, float], rows: int) -> dict[str, Tensor]:
        """[B, samples] gradients, scaled so that their weighted norms add up to `total_norm`. `rows` of B are real."""
        if self._step is None:
            self._step = torch.zeros_like(self.history)
        for name, gradient in gradients.items():
            self._step[self.names.index(name), 0] += gradient[:rows].norm(dim=1).sum()
            self._step[self.names.index(name), 1] += rows
        norm_sums, steps = self._history_with(self._step).unbind(1)
        scales = self.total_norm / sum(weights[name] for name in gradients) * steps / (norm_sums + 1e-12)
        return {name: scales[self.names.index(name)] * gradient for name, gradient in gradients.items()}

    def end_step(self, sum_over_ranks: Callable[[Tensor], Tensor]) -> None:
        """Add the step to the moving averages. Every rank must call this."""
        if self._step is not None:
            history = self._history_with(sum_over_ranks(self._step))
            self.history.copy_(torch.where(history.isfinite().all(), history, self.history))
        self._step = None

    def _history_with(self, step: Tensor) -> Tensor:
        return self.decay * self.history + step / step[:, 1:].clamp(min=1)
