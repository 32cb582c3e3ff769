"""When to validate."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from audiotrain.config.values import NonNegativeInt
from audiotrain.training.callbacks.base import StepCallback, ends_an_update
from audiotrain.utils import console


class Validation(StepCallback):
    """Has Lightning validate every so many updates and after the last, unless its Trainer has a schedule of its own.

    `val_check_interval` cannot do this: it counts micro-batches since the last resume, and misses the last step.
    So Lightning is told to validate after every batch, and validation is switched off for all the other batches.
    """

    def __init__(self, every_steps: NonNegativeInt) -> None:
        self.every_steps = every_steps
        self._in_charge = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._in_charge = stage == "fit" and _validates_once_an_epoch(trainer)
        if self._in_charge:
            self._limit = trainer.limit_val_batches
            trainer.val_check_interval = 1
            trainer.check_val_every_n_epoch = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.solver.data.validation is not None:
            return
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if getattr(callback, "monitor", None) == "valid/ce":
                console.warn(f"{type(callback).__name__} has no effect: it watches valid/ce, and validation is off.")

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._in_charge:
            due = ends_an_update(trainer, batch_idx) and self.due(self.every_steps)
            trainer.limit_val_batches = self._limit if due else 0
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._in_charge:
            trainer.limit_val_batches = self._limit
            trainer.val_check_interval = 1.0
            trainer.check_val_every_n_epoch = 1


def _validates_once_an_epoch(trainer: Trainer) -> bool:
    """Lightning's default. An integer 1 would mean every batch."""
    interval = trainer.val_check_interval
    return isinstance(interval, float) and interval == 1.0 and trainer.check_val_every_n_epoch == 1
