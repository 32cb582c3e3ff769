"""Clipping gradients, and skipping updates that are not finite."""

import math
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from audiotrain.config.values import NonNegative, PositiveInt
from audiotrain.training.callbacks.base import StepCallback
from audiotrain.training.sharding import ShardedStrategy, local_shard
from audiotrain.utils import console
from audiotrain.utils.errors import UserError, listing

MAX_CLIPS_NAMED = 64


class Clipping(StepCallback):
    """Gradients are already averaged when this runs, so all ranks see one norm and decide alike."""

    def __init__(self, max_norm: NonNegative | None = 1.0, max_skipped: PositiveInt = 10) -> None:
        self.max_norm = max_norm
        self.max_skipped = max_skipped
        self.skipped = 0
        self.in_a_row = 0

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        gradients = [local_shard(weight.grad) for weight in weights if weight.grad is not None]
        norm = self._norm(gradients)
        loss = float(trainer.callback_metrics["train/ce"])
        self.solver.log_metrics({"grad_norm": norm})

        if not (math.isfinite(norm) and math.isfinite(loss)):
            self._skip(optimizer, loss)
            return
        self.in_a_row = 0
        if self.max_norm and norm > self.max_norm:
            torch._foreach_mul_(gradients, self.max_norm / norm)

    def _norm(self, gradients: list[Tensor]) -> float:
        squared = torch.stack(torch._foreach_norm(gradients)).square().sum()
        if isinstance(self.trainer.strategy, ShardedStrategy):  # Under DDP, every rank holds the whole gradient.
            # Scalars are not sharded, so only one rank counts them.
            scalars = sum(gradient.square() for gradient in gradients if not gradient.ndim)
            squared -= scalars * (not self.trainer.is_global_zero)
            squared = self.trainer.strategy.reduce(squared, reduce_op="sum")
        return math.sqrt(squared.item())

    def _skip(self, optimizer: Optimizer, loss: float) -> None:
        optimizer.zero_grad(set_to_none=True)
        self.skipped += 1
        self.solver.log_metrics({"skipped": self.skipped})
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        if scaler and math.isfinite(loss) and scaler.get_scale() > 1:
            return  # float16 finds its loss scale by overflowing.

        self.in_a_row += 1
        steps_done = self.trainer.global_step
        paths = dict.fromkeys(segment.audio.clip.path for segment in self.solver.data.batches.segments(steps_done))
        clips = listing(paths, MAX_CLIPS_NAMED)
        console.warn(f"step {steps_done + 1} is skipped: its loss or gradient is not finite. Clips: {clips}")
        if self.in_a_row >= self.max_skipped:
            raise UserError(
                f"{self.in_a_row} steps in a row were not finite, so training has stopped. The checkpoints are "
                "intact: run again with a lower optim.lr, or with autocast=false."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"skipped": self.skipped}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.skipped = state_dict["skipped"]
