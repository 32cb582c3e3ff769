"""Callbacks that count optimizer updates, where Lightning counts micro-batches."""

from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from audiotrain.training.solver import Solver


class StepCallback(Callback):
    solver: Solver
    trainer: Trainer

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.trainer, self.solver = trainer, cast(Solver, pl_module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            self.after_step(trainer.global_step)

    def after_step(self, step: int) -> None:
        """Called on every rank once `step` updates are done."""

    def due(self, every: int) -> bool:
        """Every so many steps and at the last, or never for 0."""
        step = self.trainer.global_step
        return every > 0 and (step % every == 0 or step == self.trainer.max_steps)
