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

from audiotrain.training.sharding import full_tensor, shard_like

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Keller Jordan's coefficients.
NEWTON_SCHULZ_STEPS = 5
MUON_MOMENTUM = 0.95
MATRICES_AT_ONCE = 8  # Together for speed, but few for memory.
ADAMW_UPDATE_RMS = 0.2  # Muon's updates are scaled to this, so that one learning rate serves both.


@dataclass(frozen=True)
class OptimizerConfig:
    """Call it with a model's trainable weights, by name, for an optimizer. Gains and biases are not decayed."""

    name: str = "adamw"
    lr: float = 1e-4
    betas: Sequence[float] = (0.9, 0.95)
    eps: float = 1e-8
    weight_decay: float = 0.1

    def __call__(self, weights: dict[str, nn.Parameter], fused: bool) -> torch.optim.Optimizer:
        options: dict[str, Any] = {"lr": self.lr, "betas": tuple(self.betas), "eps": self.eps}
        matrices = {name: weight for name, weight in weights.items() if weight.ndim > 1}
        vectors = [weight for weight in weights.values() if weight.ndim <= 1]
        undecayed = {"params": vectors, "weight_decay": 0.0}

        if self.name == "muon":
            hidden = [weight for name, weight in matrices.items() if ".blocks." in name and weight.ndim == 2]
            tables = [weight for name, weight in matrices.items() if ".blocks." not in name or weight.ndim > 2]
            groups = [self._decayed(hidden) | {"momentum": MUON_MOMENTUM}, self._decayed(tables), undecayed]
            return Muon(_not_empty(groups), fused=fused, **options)

        groups = [self._decayed(list(matrices.values())), undecayed]
        if self.name == "dadam":
            with contextlib.redirect_stdout(io.StringIO()):  # It announces its options.
                return DAdaptAdam(groups, decouple=True, **options)
        return torch.optim.AdamW(_not_empty(groups), fused=fused, **options)

    def _decayed(self, weights: list[nn.Parameter]) -> dict[str, Any]:
        return {"params": weights, "weight_decay": self.weight_decay}


def _not_empty(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [group for group in groups if group["params"]]


class Muon(torch.optim.AdamW):
    """Muon for the groups that have a `momentum`, and AdamW for the rest, at one learning rate.

    `torch.optim.Muon` takes only matrices and forces bfloat16, which is very slow on most CPUs.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            if "momentum" in group:
                self._step_group(group)
        super().step()
        return loss

    def _step_group(self, group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
        for weights in by_shape.values():
            for start in range(0, len(weights), MATRICES_AT_ONCE):
                self._step_matrices(weights[start : start + MATRICES_AT_ONCE], group)

    @torch.no_grad()
    def _step_matrices(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        """Update matrices of one shape."""
        directions = [full_tensor(self._nesterov(weight, group["momentum"])) for weight in weights]
        updates = orthogonalise(torch.stack(directions))
        step_size = group["lr"] * ADAMW_UPDATE_RMS * max(weights[0].shape) ** 0.5
        for weight, update in zip(weights, updates, strict=True):
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.add_(shard_like(update, weight), alpha=-step_size)
            weight.grad = None  # So that AdamW passes it by.

    def _nesterov(self, weight: Tensor, momentum: float) -> Tensor:
        assert weight.grad is not None
        state = self.state[weight]
        if not state:
            state["velocity"] = torch.zeros_like(weight)
            state["step"] = torch.zeros(())  # AdamW needs one to load its state.
        velocity = state["velocity"].lerp_(weight.grad, 1 - momentum)
        return weight.grad.lerp(velocity, momentum)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of [N, rows, columns] near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:  # The Gram matrix of the short side is the cheaper.
        return orthogonalise(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    a, b, c = NEWTON_SCHULZ
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x.to(matrices.dtype)
