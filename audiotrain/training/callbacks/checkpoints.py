"""Saving by steps, by the clock, at the end, and when a signal asks the run to stop."""

import signal
import threading
import time
from types import FrameType

import torch
from lightning.pytorch import LightningModule, Trainer

from audiotrain.checkpoints import history
from audiotrain.config.values import NonNegative, NonNegativeInt, PositiveInt
from audiotrain.training.callbacks.base import StepCallback
from audiotrain.training.host import STOP_SIGNALS


class Checkpoints(StepCallback):
    """Each step with a new lowest validation loss is saved too. The last `keep_last` and the best are kept."""

    def __init__(
        self, every_steps: NonNegativeInt, every_minutes: NonNegative = 0, keep_last: PositiveInt | None = None
    ) -> None:
        self.every_steps = every_steps
        self.every_minutes = every_minutes
        self.keep_last = keep_last
        self.stopped_by = 0  # The signal, once all ranks know of it.
        self._received_signal = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._received_signal = 0
        self._mark_saved(trainer.global_step)
        if threading.current_thread() is threading.main_thread():  # No other may handle signals.
            # Lightning's handlers save nothing, and hang when only one rank is signalled. It puts back the caller's.
            for number in STOP_SIGNALS:
                signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self._received_signal == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait for the step to end.
        self._received_signal = number

    def after_step(self, step: int) -> None:
        wants_to_save = self._is_overdue() or self._is_new_best()
        self.stopped_by, wants_to_save = self._agree(self._received_signal, wants_to_save)
        if self.stopped_by:
            self.trainer.should_stop = True
        if self.stopped_by or wants_to_save or self.due(self.every_steps) or step == self.last_step:
            self._save(step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step != self._saved_step:  # Something else stopped the run, such as trainer.max_time.
            self._save(trainer.global_step)

    def _is_overdue(self) -> bool:
        return self.every_minutes > 0 and time.monotonic() - self._saved_at >= 60 * self.every_minutes

    def _is_new_best(self) -> bool:
        """Only the first rank writes the metrics, so only it can tell."""
        if not (self.trainer.validating and self.trainer.is_global_zero):
            return False
        losses = self.solver.run.validation_losses()
        return history.best_step(losses, among=losses) == self.trainer.global_step

    def _agree(self, received_signal: int, wants_to_save: bool) -> tuple[int, bool]:
        """What any rank has seen, since all must save together."""
        if self.trainer.world_size == 1:
            return received_signal, wants_to_save
        flags = torch.tensor([received_signal, int(wants_to_save)], device=self.solver.device)
        torch.distributed.all_reduce(flags, torch.distributed.ReduceOp.MAX)
        any_signal, any_wants_to_save = flags.tolist()
        return any_signal, bool(any_wants_to_save)

    def _save(self, step: int) -> None:
        self.trainer.save_checkpoint(self.solver.run.checkpoint(step), weights_only=False)
        if self.keep_last and self.trainer.is_global_zero:
            self.solver.run.prune(self.keep_last)
        self._mark_saved(step)

    def _mark_saved(self, step: int) -> None:
        self._saved_step = step
        self._saved_at = time.monotonic()
