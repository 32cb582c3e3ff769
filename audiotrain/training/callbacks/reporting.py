"""The progress bar, `metrics.jsonl` and TensorBoard's curves."""

import math
from contextlib import ExitStack

from lightning.pytorch import LightningModule, Trainer

from audiotrain import console
from audiotrain.errors import first_line
from audiotrain.training.callbacks.base import StepCallback


class Reporting(StepCallback):
    def __init__(self, every_steps: int) -> None:
        self.every_steps = every_steps
        self._bar = ExitStack()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._advance = self._bar.enter_context(console.progress("Training", trainer.max_steps, trainer.global_step))

    def after_step(self, step: int) -> None:
        metrics, self.solver.metrics = self.solver.metrics, {}
        self._advance(1, f"step {step:,}/{self.trainer.max_steps:,}  loss {metrics.get('train/ce', math.nan):.3f}")
        if "valid/ce" in metrics:
            console.say(f"Step {step:,}: validation loss {metrics['valid/ce']:.3f}")
        if not self.trainer.is_global_zero:
            return
        if self.due(self.every_steps) or "valid/ce" in metrics or "skipped" in metrics:
            finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
            try:
                self.solver.run.log({"step": step} | finite)
                for logger in self.trainer.loggers:
                    logger.log_metrics(finite, step)
            except Exception as error:  # A curve is not worth a run.
                console.note(f"step {step} could not be logged, and training goes on: {first_line(error)}.")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._bar.close()
