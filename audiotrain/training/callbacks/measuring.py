"""How long a step's validating, saving and sampling take."""

import time
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from audiotrain.training.callbacks.base import StepCallback


class Measuring(StepCallback):
    """It must run after the callbacks that save and sample. Each figure is of the latest time that it was done."""

    def __init__(self) -> None:
        self.validating_seconds = 0.0
        self.saving_seconds = 0.0  # With any samples of the same step.
        self._validating_since = 0.0
        self._saving_since: float | None = None

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validating_since = time.perf_counter()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.validating_seconds = time.perf_counter() - self._validating_since

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._saving_since = time.perf_counter()

    def after_step(self, step: int) -> None:
        if self._saving_since is not None:
            self.saving_seconds = time.perf_counter() - self._saving_since
            self._saving_since = None
