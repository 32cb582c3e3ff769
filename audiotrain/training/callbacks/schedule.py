"""The learning rate, as a pure function of the step."""

import math

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from audiotrain.training.callbacks.base import StepCallback

LARGEST_SECOND_WARMUP = 0.2  # As a share of the steps after `start`.


class CosineSchedule(StepCallback):
    """A linear warm-up, then a cosine down to `lr_min_ratio` of `lr`. With no `scheduler` the rate is constant."""

    def __init__(
        self,
        lr: float,
        steps: int,
        scheduler: str | None = "cosine",
        warmup: int | None = 0,
        lr_min_ratio: float = 0.0,
        cycle_length: float = 1.0,
        start: int = 0,
    ) -> None:
        """The warm-up begins at step `start`, and the cosine ends at step `steps`."""
        self.lr = lr
        self.steps = steps
        self.scheduler = scheduler
        self.start = start
        self.warmup = warmup or 0
        if start:  # A trained model needs little, and the steps that are left may be few.
            self.warmup = min(self.warmup, int((steps - start) * LARGEST_SECOND_WARMUP))
        self.lr_min_ratio = lr_min_ratio
        self.cycle_length = cycle_length

    def rate(self, done: int) -> float:
        """The rate of the update that follows `done` others. Neither the first nor the last is 0."""
        if self.scheduler is None:
            return self.lr
        done = max(done - self.start, 0)
        if done < self.warmup:
            return self.lr * (done + 1) / self.warmup
        # A Trainer of the user's own may go on past the schedule's end. The rate then stays at its last.
        decay_steps = max(self.steps - self.start - self.warmup, 1)
        decayed_for = min(done - self.warmup, decay_steps - 1)
        angle = math.pi * decayed_for / decay_steps / self.cycle_length
        return self.lr * (self.lr_min_ratio + (1 - self.lr_min_ratio) * (1 + math.cos(angle)) / 2)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._set_rate(trainer)  # `LearningRateMonitor` looks before the first batch.

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        # This early because D-Adaptation and its like may read the rate before they run the closure.
        self._set_rate(trainer)

    def _set_rate(self, trainer: Trainer) -> None:
        for group in trainer.optimizers[0].param_groups:
            group["lr"] = self.rate(trainer.global_step)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self.solver.log_metrics({"lr": optimizer.param_groups[0]["lr"]})
