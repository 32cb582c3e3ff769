"""AdamW, D-Adaptation and Muon."""

import contextlib
import io
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from dadaptation import DAdaptAdam
from torch import Tensor, nn

from audiotrain.training.sharding import spread_like, whole

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Keller Jordan's coefficients.


@dataclass(frozen=True)
class OptimizerConfig:
    name: str = "adamw"
    lr: float = 1e-4
    betas: Sequence[float] = (0.9, 0.95)
    eps: float = 1e-8
    weight_decay: float = 0.1

    def __call__(self, weights: dict[str, nn.Parameter], fused: bool) -> torch.optim.Optimizer:
        """Gains and biases are not decayed."""
        shared: dict[str, Any] = {"lr": self.lr, "betas": tuple(self.betas), "eps": self.eps}
        matrices = {name: weight for name, weight in weights.items() if weight.ndim > 1}
        vectors = {"params": [weight for weight in weights.values() if weight.ndim <= 1], "weight_decay": 0.0}
        decayed = {"params": list(matrices.values()), "weight_decay": self.weight_decay}
        if self.name == "dadam":
            with contextlib.redirect_stdout(io.StringIO()):  # It announces its options.
                return DAdaptAdam([decayed, vectors], decouple=True, **shared)
        if self.name == "muon":
            hidden = [weight for name, weight in matrices.items() if ".blocks." in name]
            tables = [weight for name, weight in matrices.items() if ".blocks." not in name]
            groups = [decayed | {"params": hidden, "momentum": 0.95}, decayed | {"params": tables}, vectors]
            return Muon([group for group in groups if group["params"]], fused=fused, **shared)
        return torch.optim.AdamW([group for group in (decayed, vectors) if group["params"]], fused=fused, **shared)


class Muon(torch.optim.AdamW):
    """Muon for the groups that have a `momentum`, and AdamW for the rest, at one learning rate.

    `torch.optim.Muon` takes only matrices and forces bfloat16, which is very slow on most CPUs.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            if "momentum" in group:
                self._step_matrices(group)
        super().step()
        return loss

    @torch.no_grad()
    def _step_matrices(self, group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
        for shape, weights in by_shape.items():
            for start in range(0, len(weights), 8):  # Together for speed, but few at once for memory.
                some = weights[start : start + 8]
                updates = orthogonalise(torch.stack([whole(self._nesterov(w, group["momentum"])) for w in some]))
                for weight, update in zip(some, updates, strict=True):
                    # Scaled to the usual size of an AdamW update.
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.add_(spread_like(update, weight), alpha=-group["lr"] * 0.2 * max(shape) ** 0.5)
                    weight.grad = None  # So that AdamW passes it by.

    def _nesterov(self, weight: Tensor, momentum: float) -> Tensor:
        assert weight.grad is not None
        if not self.state[weight]:
            self.state[weight] = {"velocity": torch.zeros_like(weight), "step": torch.zeros(())}  # AdamW needs a step.
        return weight.grad.lerp(self.state[weight]["velocity"].lerp_(weight.grad, 1 - momentum), momentum)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of [N, rows, columns] near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    a, b, c = NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).to(matrices.dtype)
