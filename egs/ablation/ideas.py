"""Two ideas to try against the stock model: a gate on the attention's output, and a loss that looks further ahead."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import audiotrain


class GatedAttention(audiotrain.nn.Attention):
    """Scales the attention's output by a gate that is computed from the layer's input."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.gate = nn.Parameter(torch.zeros(self.dim, self.dim))

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        gate = 2 * torch.sigmoid(F.linear(x, self.gate))  # It starts at 1, so training starts from the stock model.
        return gate * super().forward(x, *args, **kwargs)


class Lookahead(audiotrain.Loss):
    """Predicts the first codebook's token some frames further on, through a head that only training uses."""

    def __init__(self, frames: int = 4) -> None:
        super().__init__()
        self.frames = frames

    def setup(self, model: Any) -> None:
        self.head = nn.Linear(model.lm.config.dim, model.lm.head_size)

    def forward(self, output: Any, batch: Any) -> Tensor:
        logits = self.head(output.states[:, : -self.frames]).float()
        targets = output.targets[:, 0, self.frames :]  # Padding is -100, which is not scored.
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
