"""The multi-scale STFT discriminator, with its hinge and feature-matching losses and their gradients."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

DILATIONS = (1, 2, 4)  # Over time. Each of these layers also halves the frequency axis.


class DilatedConv(nn.Conv2d):
    """A convolution over [B, C, time, frequency] that is dilated in time, and halves the frequency axis."""

    def __init__(self, filters: int, dilation: int) -> None:
        super().__init__(filters, filters, (3, 9), (1, 2), (dilation, 4), (dilation, 1))

    def forward(self, x: Tensor) -> Tensor:
        """On a CPU the gradients are twice as fast without dilation, so every Nth frame goes into a row of its own."""
        phases, frames = self.dilation[0], x.shape[2]
        if phases == 1 or not x.is_cpu:
            return super().forward(x)
        padded = F.pad(x.movedim(1, 3), (0, 0, 0, 0, 0, -frames % phases))  # The channels stay last in memory.
        rows = padded.unflatten(1, (-1, phases)).transpose(1, 2).flatten(0, 1)
        rows = F.conv2d(rows.movedim(3, 1), self.weight, self.bias, self.stride, (1, 4)).movedim(1, 3)
        return rows.unflatten(0, (-1, phases)).transpose(1, 2).flatten(1, 2)[:, :frames].contiguous().movedim(3, 1)


class StftDiscriminator(nn.Module):
    """Scores patches of a complex spectrogram: above 0 for real audio, and below 0 for a decoder's."""

    taper: Tensor

    def __init__(self, window: int, hop: int, filters: int, negative_slope: float) -> None:
        super().__init__()
        self.hop = hop
        self.negative_slope = negative_slope
        taper = torch.hann_window(window)
        self.register_buffer("taper", taper / taper.norm(), persistent=False)
        strided = [DilatedConv(filters, dilation) for dilation in DILATIONS]
        normed = map(weight_norm, [*strided, nn.Conv2d(filters, filters, 3, padding=1)])
        self.layers = nn.ModuleList([nn.Conv2d(2, filters, (3, 9), padding=(1, 4)), *normed])
        self.scores = weight_norm(nn.Conv2d(filters, 1, 3, padding=1))

    def forward(self, audio: Tensor) -> tuple[Tensor, list[Tensor]]:
        """[B, samples] to [B, 1, time, frequency] scores, and the output of each layer before them."""
        spectra = torch.stft(audio, len(self.taper), self.hop, window=self.taper, center=False, return_complex=True)
        # The real and imaginary parts lie side by side in memory. That is channels-last, which convolves fastest.
        x = torch.view_as_real(spectra.mT).movedim(3, 1)
        features = []
        for layer in self.layers:
            x = F.leaky_relu_(layer(x), self.negative_slope)
            features.append(x)
        return self.scores(x), features


class Judgement(NamedTuple):
    """The mean losses `adv` and `feat`, which the decoder lowers, and `discriminator`."""

    losses: dict[str, Tensor]
    audio_gradients: dict[str, Tensor]  # Of the decoder's losses, at its [B, samples] output.
    weight_gradients: list[Tensor]  # Of the discriminator's loss, in the order of its `parameters()`.


class MultiScaleDiscriminator(nn.Module):
    def __init__(self, windows: Sequence[int], hops: Sequence[int], filters: int, negative_slope: float) -> None:
        super().__init__()
        sizes = zip(windows, hops, strict=True)
        self.scales = nn.ModuleList(StftDiscriminator(*size, filters, negative_slope) for size in sizes)

    def forward(self, estimate: Tensor, target: Tensor, for_decoder: Sequence[str], learns: bool) -> Judgement:
        """The losses named in `for_decoder`, and the discriminator's own if it `learns`.

        One forward pass serves both players, so each is updated against the other's weights from before the step.
        Each scale's gradients are taken at once, so that only one scale's activations are ever in memory.
        """
        estimate = estimate.detach().requires_grad_(bool(for_decoder))
        totals: dict[str, Tensor] = {}
        audio_gradients = {name: torch.zeros_like(estimate) for name in for_decoder}
        weight_gradients: list[Tensor] = []
        for scale in self.scales:
            losses = self._losses_of(scale, estimate, target, learns)
            for name in for_decoder:
                audio_gradients[name] += torch.autograd.grad(losses[name], estimate, retain_graph=True)[0]
            if learns:
                weight_gradients += torch.autograd.grad(losses["discriminator"], list(scale.parameters()))
            losses = {name: loss.detach() for name, loss in losses.items()}  # This frees the activations.
            totals = {name: loss + totals.get(name, 0) for name, loss in losses.items()}
        return Judgement(totals, audio_gradients, weight_gradients)

    def _losses_of(self, scale: nn.Module, estimate: Tensor, target: Tensor, learns: bool) -> dict[str, Tensor]:
        fake_scores, fake_features = scale(estimate)
        with torch.set_grad_enabled(learns):
            real_scores, real_features = scale(target)
        pairs = zip(fake_features, real_features, strict=True)
        losses = {
            "adv": -fake_scores.mean(),
            "feat": torch.stack([F.l1_loss(fake, real.detach()) for fake, real in pairs]).mean(),
            "discriminator": F.relu(1 - real_scores).mean() + F.relu(1 + fake_scores).mean(),
        }
        return {name: loss / len(self.scales) for name, loss in losses.items()}
