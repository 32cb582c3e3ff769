"""Clipping gradients, and skipping updates that are not finite."""

import math
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.nn.functional import pad
from torch.optim import Optimizer

from audiotrain import console
from audiotrain.errors import UserError, listing
from audiotrain.training.callbacks.base import StepCallback
from audiotrain.training.sharding import ShardedStrategy, local


class Clipping(StepCallback):
    """Gradients are already averaged when this runs, so all ranks see one norm and decide alike."""

    def __init__(self, max_norm: float | None = 1.0, max_skipped: int = 10) -> None:
        self.max_norm, self.max_skipped = max_norm, max_skipped
        self.skipped = self.in_a_row = 0

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        gradients = [local(weight.grad) for weight in weights if weight.grad is not None]
        squared = torch.stack(torch._foreach_norm(gradients)).square().sum()
        if trainer.is_global_zero or isinstance(trainer.strategy, ShardedStrategy):
            own = torch.cat([self.solver.step_losses, squared[None]])
        else:  # Under DDP every rank holds the whole gradient.
            own = pad(self.solver.step_losses, (0, 1))
        loss, ctc, total = self.solver.sum_over_ranks(own)  # The one place where a step waits for the GPU.
        norm = math.sqrt(total)
        if self.max_norm and self.max_norm < norm < math.inf:
            torch._foreach_mul_(gradients, self.max_norm / norm)
        self.solver.metrics |= {"train/ce": loss, "grad_norm": norm} | ({"train/ctc": ctc} if ctc else {})
        if math.isfinite(norm) and math.isfinite(loss):
            self.in_a_row = 0
            return
        optimizer.zero_grad(set_to_none=True)
        self.skipped += 1
        self.solver.metrics["skipped"] = self.skipped
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if scaler and math.isfinite(loss) and scaler.get_scale() > 1:
            return  # float16 finds its loss scale by overflowing.
        self.in_a_row += 1
        segments = self.solver.data.batches.segments(trainer.global_step)
        clips = listing(dict.fromkeys(segment.take.clip.path for segment in segments), 64)
        console.note(f"step {trainer.global_step + 1} is skipped: its loss or gradient is not finite. Clips: {clips}")
        if self.in_a_row >= self.max_skipped:
            raise UserError(
                f"{self.in_a_row} steps in a row were not finite, so training has stopped. The checkpoints are "
                "intact: run again with a lower optim.lr, or with autocast=false."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"skipped": self.skipped}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.skipped = state_dict["skipped"]
