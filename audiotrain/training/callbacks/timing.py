"""Where a step's time goes."""

import time
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from audiotrain.training.callbacks.base import StepCallback


class Timing(StepCallback):
    """`time/step` runs from asking for data to the end of the update, without validating, saving or sampling."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._busy = self._waited = 0.0
        self.solver.idle_since = time.perf_counter()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._waited += time.perf_counter() - self.solver.idle_since

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._busy += time.perf_counter() - self.solver.idle_since
        super().on_train_batch_end(trainer, *args, **kwargs)

    def after_step(self, step: int) -> None:
        self.solver.metrics |= {"time/step": self._busy, "time/data_wait": self._waited}
        self._busy = self._waited = 0.0
