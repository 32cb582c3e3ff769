"""Product quantisation: principal components, in groups that each have a codebook."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain.codec.kmeans import kmeans, nearest

MAX_FITTED_POINTS = 20_000
SPREAD = 0.5  # Noise on the points that are fitted, so that the codes also cover other voices.


class ProductQuantiser(nn.Module):
    """No codebook depends on another, so a language model can predict all of a frame's tokens at once."""

    mean: Tensor  # [features]
    basis: Tensor  # [features, components], the principal axes.
    scales: Tensor  # [components], the deviation of each one's group.
    codes: Tensor  # [K, size, widest group], padded with zeros.

    def __init__(self, features: int, widths: Sequence[int], size: int) -> None:
        """`widths` says how many components each codebook holds, from the largest on."""
        super().__init__()
        self.widths = list(widths)
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("basis", torch.zeros(features, sum(widths)))
        self.register_buffer("scales", torch.ones(sum(widths)))
        self.register_buffer("codes", torch.zeros(len(widths), size, max(widths)))

    def fit(self, points: Tensor) -> None:
        self.mean = points.mean(0)
        centred = (points - self.mean).double()
        largest_axes_first = torch.linalg.eigh(centred.T @ centred).eigenvectors.flip(1)
        self.basis = largest_axes_first[:, : sum(self.widths)].float().contiguous()

        generator = torch.Generator().manual_seed(0)
        chosen = torch.randint(len(points), (min(len(points), MAX_FITTED_POINTS),), generator=generator)
        groups = (centred[chosen].float() @ self.basis).split(self.widths, 1)
        for group, scales, codebook in zip(groups, self.scales.split(self.widths), self.codes, strict=True):
            scales.fill_(group.std().clamp(min=1e-6))
            spread_out = group / scales + SPREAD * torch.randn(group.shape, generator=generator)
            codebook[:, : len(scales)] = kmeans(spread_out, len(codebook), generator)

    def encode(self, points: Tensor) -> Tensor:
        """[T, features] to [K, T] tokens."""
        groups = ((points - self.mean) @ self.basis / self.scales).split(self.widths, 1)
        tokens = []
        for group, codebook in zip(groups, self.codes, strict=True):
            tokens.append(nearest(group, codebook[:, : group.shape[1]]))
        return torch.stack(tokens)

    def decode(self, tokens: Tensor) -> Tensor:
        groups = []
        for stream, codebook, width in zip(tokens, self.codes, self.widths, strict=True):
            groups.append(codebook[stream, :width])
        return (torch.cat(groups, 1) * self.scales) @ self.basis.T + self.mean

    def code_vectors(self, width: int) -> Tensor:
        return F.pad(self.codes, (0, width - self.codes.shape[2]))
