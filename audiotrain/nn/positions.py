"""Positions: sinusoids that are added to the input, and rotations of queries and keys."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

BASE = 10000  # The lowest frequency is about 1 / BASE radians a step.


class Rotary(NamedTuple):
    """Rotary positions as unit complex numbers, for each place that uses them."""

    steps: Tensor | None = None  # Self-attention's queries and keys.
    queries: Tensor | None = None  # Cross-attention's.
    keys: Tensor | None = None  # Cross-attention's.


def sinusoids(steps: Tensor, dim: int) -> Tensor:
    """[..., T] positions to [..., T, dim], with the cosines first as in MusicGen."""
    half = dim // 2
    log_ratio = -math.log(BASE) / (half - 1)
    frequencies = torch.exp(torch.arange(half, device=steps.device) * log_ratio)
    angles = steps[..., None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], -1)


def rotations_at(positions: Tensor, width: int) -> Tensor:
    """[..., T] positions to [..., T, width / 2] rotations."""
    exponents = torch.arange(0, width, 2, device=positions.device) / width
    angles = positions[..., None] * BASE**-exponents
    return torch.polar(torch.ones_like(angles), angles)


def rotate(x: Tensor, rotations: Tensor | None) -> Tensor:
    """Rotate each neighbouring pair of the last axis."""
    if rotations is None:
        return x
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotations).flatten(-2).to(x.dtype)
