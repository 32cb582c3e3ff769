"""MusicGen's delay pattern: codebook k runs k frames late, so one step predicts all K."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def delay(tokens: Tensor, filler: int) -> Tensor:
    """[B, K, T] to [B, K, T + K - 1], with `filler` in the corners."""
    last = tokens.shape[1] - 1
    return torch.stack([pad(row, (k, last - k), value=filler) for k, row in enumerate(tokens.unbind(1))], 1)


def undelay(delayed: Tensor) -> Tensor:
    """[B, K, T + K - 1] back to [B, K, T]."""
    frames = delayed.shape[2] - delayed.shape[1] + 1
    return torch.stack([row[:, k : k + frames] for k, row in enumerate(delayed.unbind(1))], 1)


def inputs_for(delayed: Tensor, filler: int) -> Tensor:
    """What the model reads to predict each step of [B, K, T]: the step before it."""
    return pad(delayed[..., :-1], (1, 0), value=filler)
