"""The progress bar, `metrics.jsonl` and the loggers' curves."""

import math
from collections.abc import Callable
from contextlib import ExitStack

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from audiotrain.config.values import NonNegativeInt
from audiotrain.training.callbacks.base import StepCallback
from audiotrain.utils import console


class Reporting(StepCallback):
    """Writes a row every so many steps, and at each step that validates, is skipped or is stopped at by a callback.

    A row has all that went through `self.log` in its step, from our callbacks and from any others.
    """

    def __init__(self, every_steps: NonNegativeInt) -> None:
        self.every_steps = every_steps
        self._bar = ExitStack()
        self._advance: Callable[..., None] | None = None
        self._seen: dict[str, Tensor] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning would count steps from 0, miss the last one, and end the run if a logger failed.
        self.solver.writes_to_loggers = True
        if trainer.progress_bar_callback is None:
            self._advance = self._bar.enter_context(console.progress("Training", self.last_step, trainer.global_step))

    def after_step(self, step: int) -> None:
        metrics = self.solver.metrics
        self.solver.metrics = {}
        logged = self._newly_logged()
        if self._advance:
            self._advance(1, f"step {step:,}/{self.last_step:,}  loss {metrics.get('train/ce', math.nan):.3f}")
        if not self.trainer.is_global_zero:
            return
        if "valid/error" in metrics:
            console.info(f"Step {step:,}: validation error {metrics['valid/error']:.3f}")
        elif "valid/ce" in metrics:
            console.info(f"Step {step:,}: validation loss {metrics['valid/ce']:.3f}")
        is_eventful = "valid/ce" in metrics or "skipped" in metrics or self.trainer.should_stop
        if self.due(self.every_steps) or is_eventful:
            foreign = {name: float(value) for name, value in logged.items() if name not in metrics}
            self.solver.record(step, metrics, foreign)

    def _newly_logged(self) -> dict[str, Tensor]:
        """Lightning keeps a metric's last value for good. Each time that it is logged, it is in new memory."""
        current = dict(self.trainer.callback_metrics)
        old_addresses = {value.data_ptr() for value in self._seen.values()}
        self._seen = current  # Holding the tensors keeps their addresses from being used again.
        return {name: value for name, value in current.items() if value.data_ptr() not in old_addresses}

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._finish()

    def _finish(self) -> None:
        self._bar.close()
        self._advance = None
