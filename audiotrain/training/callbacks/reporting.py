"""The progress bar, `metrics.jsonl` and TensorBoard's curves."""

import math
from contextlib import ExitStack

from lightning.pytorch import LightningModule, Trainer

from audiotrain import console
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
        self.solver.latest = {name: metrics[name] for name in ("train/ce", "valid/ce") if name in metrics}
        if "valid/ce" in metrics:
            console.say(f"Step {step:,}: validation loss {metrics['valid/ce']:.3f}")
        if not self.trainer.is_global_zero:
            return
        if self.due(self.every_steps) or "valid/ce" in metrics or "skipped" in metrics:
            self.solver.record(step, metrics)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._bar.close()
