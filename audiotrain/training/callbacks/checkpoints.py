"""Saving by steps, by the clock, at the end, and when a signal asks the run to stop."""

import signal
import time
from types import FrameType

import torch
from lightning.pytorch import LightningModule, Trainer

from audiotrain.training.callbacks.base import StepCallback
from audiotrain.training.datamodule import STOP_SIGNALS


class Checkpoints(StepCallback):
    def __init__(self, every_steps: int, every_minutes: float = 0, keep_last: int | None = None) -> None:
        self.every_steps, self.every_minutes, self.keep_last = every_steps, every_minutes, keep_last
        self.stopped_by = 0  # The signal, once all ranks know of it.
        self._received = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        # These replace Lightning's handlers, which save nothing and hang when only one rank is signalled.
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == self._received == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait for the step to end.
        self._received = number

    def after_step(self, step: int) -> None:
        late = 0 < self.every_minutes * 60 <= time.monotonic() - self._saved_at
        flags = [self._received, int(late)]
        if self.trainer.world_size > 1:
            agreed = torch.tensor(flags, device=self.solver.device)
            torch.distributed.all_reduce(agreed, torch.distributed.ReduceOp.MAX)
            flags = agreed.tolist()
        self.stopped_by = flags[0]
        self.trainer.should_stop |= bool(self.stopped_by)
        if any(flags) or self.due(self.every_steps) or step == self.trainer.max_steps:
            self._save(step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step != self._saved_step:  # Something else stopped the run, such as trainer.max_time.
            self._save(trainer.global_step)

    def _save(self, step: int) -> None:
        self.trainer.save_checkpoint(self.solver.run.checkpoint(step), weights_only=False)
        if self.keep_last and self.trainer.is_global_zero:
            self.solver.run.prune(self.keep_last)
        self._saved_step, self._saved_at = step, time.monotonic()
