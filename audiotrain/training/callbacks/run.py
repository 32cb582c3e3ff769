"""Callbacks that keep a run: its folder, when it validates, its log, early stopping and its checkpoints."""

import math
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor

from audiotrain.checkpoints import history
from audiotrain.checkpoints.folder import RunCodec, RunFolder
from audiotrain.checkpoints.native import write_tensors
from audiotrain.config.values import NonNegative, NonNegativeInt, PositiveInt
from audiotrain.training.callbacks.base import StepCallback, ends_an_update
from audiotrain.training.host import STOP_SIGNALS
from audiotrain.utils import console
from audiotrain.utils.errors import UserError


@dataclass(eq=False)
class RunStart(StepCallback):
    """Locks the run folder, and writes the files that a run begins with.

    It is a callback so that the folder is complete and locked under a user's own Trainer too.
    """

    run: RunFolder
    step: int  # Where the job continues from.
    saved_steps: list[int]  # The folder's checkpoints when the job was built.
    config: str  # As YAML.
    data_report: dict[str, Any]
    clip_list: tuple[str, bytes]  # The data's digest, and the file's content.
    restarts_validation: bool  # Whether the validation losses so far were measured on other audio.

    def __post_init__(self) -> None:
        self._lock = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit" or not trainer.is_global_zero:
            return
        self._lock.enter_context(self.run.locked())
        if self.run.steps() != self.saved_steps:
            raise UserError(
                f"Another job has trained in {self.run.path} since this one was built. Build or run this one again."
            )
        # Checkpoints leave out a LoRA's frozen weights. They are written now, since they may be sharded next.
        model = self.solver.language_model
        if model and model.adapter and not (self.step and self.run.base.exists()):
            state = model.state_dict()
            write_tensors(self.run.base, {name: state[name] for name in model.adapter["frozen"]})

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Not `on_fit_start`, because a sharded run reads its checkpoint only after that."""
        if trainer.global_step < self.step:
            raise UserError(
                f"The run {self.run.path} is at step {self.step:,}, and this Trainer would start it again. "
                "To continue it, give `fit` ckpt_path=job.checkpoint. To start a new run, set another run_dir."
            )
        if trainer.is_global_zero:
            self.run.rewind(trainer.global_step)
            frozen = self.solver.token_codec
            fingerprint = frozen.fingerprint() if frozen else ""
            self.run.write_codec(RunCodec(is_trained=self.solver.trained_codec is not None, fingerprint=fingerprint))
            self.run.write_config(self.config)
            self.run.write_data_report(self.data_report)
            self.run.write_clip_list(*self.clip_list)
            if self.restarts_validation:
                self.run.restart_validation(trainer.global_step)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The same Trainer may fit again.
        self.step = trainer.global_step
        self.saved_steps = self.run.steps()
        self.restarts_validation = False
        self._lock.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._lock.close()


class Validation(StepCallback):
    """Makes Lightning validate every so many updates and after the last, unless the Trainer has its own interval.

    `val_check_interval` cannot do this: it counts micro-batches since the last resume, and misses the last step.
    So Lightning is told to validate after every batch, and validation is switched off for all the other batches.
    """

    def __init__(self, every_steps: NonNegativeInt) -> None:
        self.every_steps = every_steps
        self._active = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        interval = trainer.val_check_interval  # The default is the float 1.0. The integer 1 means every batch.
        is_default = isinstance(interval, float) and interval == 1.0 and trainer.check_val_every_n_epoch == 1
        self._active = stage == "fit" and is_default
        if self._active:
            self._limit = trainer.limit_val_batches
            trainer.val_check_interval = 1
            trainer.check_val_every_n_epoch = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.solver.data.validation is not None:
            return
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            monitor = str(getattr(callback, "monitor", ""))
            if monitor.startswith("valid/"):
                console.warn(f"{type(callback).__name__} has no effect: it monitors {monitor}, and validation is off.")

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        """Decided before the batch, so that every callback knows at its end whether a validation follows."""
        if self._active:
            step = trainer.global_step + 1
            is_due = self.every_steps and (step % self.every_steps == 0 or step == self.last_step)
            trainer.limit_val_batches = self._limit if is_due and ends_an_update(trainer, batch_idx) else 0

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._active:
            trainer.limit_val_batches = self._limit
            trainer.val_check_interval = 1.0
            trainer.check_val_every_n_epoch = 1


class Reporting(StepCallback):
    """The progress bar, `metrics.jsonl` and the loggers' curves.

    It writes a row every so many steps, and for each step that validates, is skipped or stops the run. A row holds
    everything that went through `self.log` in its step, from the solver and from any callback.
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
        others = {name: value for name, value in self._newly_logged().items() if name not in metrics}
        row = metrics | others
        if self._advance:
            loss = next((value for name, value in row.items() if name.startswith("train/")), math.nan)
            self._advance(1, f"step {step:,}/{self.last_step:,}  loss {row.get('train/loss', loss):.3f}")
        if not self.trainer.is_global_zero:
            return
        monitored = next((name for name in history.MONITORED if name in row), None)
        if monitored:
            figure = "error" if monitored == history.VALIDATION_ERROR else "loss"
            console.info(f"Step {step:,}: validation {figure} {row[monitored]:#.4g}")
        if self.due(self.every_steps) or self.trainer.validating or "skipped" in metrics or self.trainer.should_stop:
            self.solver.record(step, metrics, {name: float(value) for name, value in others.items()})

    def _newly_logged(self) -> dict[str, Tensor]:
        """Lightning keeps a metric's last value for good. A value that is logged again is in new memory."""
        current = dict(self.trainer.callback_metrics)
        old_addresses = {value.data_ptr() for value in self._seen.values()}
        self._seen = current  # Holding the tensors keeps their addresses from being used again.
        return {name: value for name, value in current.items() if value.data_ptr() not in old_addresses}

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.close()
        self._advance = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)


class Patience(StepCallback):
    """Early stopping, after `validations` in a row without a new lowest loss. None never stops.

    It counts in metrics.jsonl and keeps no state, so a resumed run stops where an uninterrupted run would.
    """

    def __init__(self, validations: NonNegativeInt | None = None) -> None:
        self.validations = validations

    def stopped_at(self, run: RunFolder, step: int) -> bool:
        """Whether the run last validated at this step, and its patience had run out."""
        if self.validations is None or max(run.validation_losses(), default=None) != step:
            return False
        return run.validations_since_best() >= self.validations

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.validations and self.solver.data.validation is None:
            console.warn("optim.patience has no effect, because validation is off.")

    def after_step(self, step: int) -> None:
        if not self.validations or not self.trainer.validating:
            return
        has_run_out = self.trainer.is_global_zero and self.stopped_at(self.solver.run, step)
        if self.trainer.strategy.broadcast(has_run_out):
            self.trainer.should_stop = True
            validations = console.count(self.validations, "validation")
            console.info(f"Step {step:,}: stopping, after {validations} without a new best (optim.patience).")


class Checkpoints(StepCallback):
    """Saves by steps, by the clock, at each new lowest validation loss, at the end, and when a signal stops the run.

    The last `keep_last` checkpoints and the best are kept.
    """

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
        self._saved_step = trainer.global_step
        self._saved_at = time.monotonic()
        if threading.current_thread() is threading.main_thread():  # No other thread may handle signals.
            # Lightning's handlers save nothing, and hang when only one rank is signalled. It restores the caller's.
            for number in STOP_SIGNALS:
                signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self._received_signal == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait for the step to end.
        self._received_signal = number

    def after_step(self, step: int) -> None:
        is_overdue = 0 < 60 * self.every_minutes <= time.monotonic() - self._saved_at
        flags = [self._received_signal, int(is_overdue or self._is_new_best())]
        if self.trainer.world_size > 1:  # All ranks must save together, whichever of them has a reason to.
            of_any_rank = torch.tensor(flags, device=self.solver.device)
            torch.distributed.all_reduce(of_any_rank, torch.distributed.ReduceOp.MAX)
            flags = of_any_rank.tolist()
        self.stopped_by = flags[0]
        if self.stopped_by:
            self.trainer.should_stop = True
        if any(flags) or self.due(self.every_steps) or step == self.last_step:
            self._save(step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step != self._saved_step:  # Something else stopped the run, such as trainer.max_time.
            self._save(trainer.global_step)

    def _is_new_best(self) -> bool:
        """Only rank 0 writes the metrics, so only rank 0 can tell."""
        if not (self.trainer.validating and self.trainer.is_global_zero):
            return False
        losses = self.solver.run.validation_losses()
        return history.best_step(losses, among=losses) == self.trainer.global_step

    def _save(self, step: int) -> None:
        self.trainer.save_checkpoint(self.solver.run.checkpoint(step), weights_only=False)
        if self.keep_last and self.trainer.is_global_zero:
            self.solver.run.prune(self.keep_last)
        self._saved_step = step
        self._saved_at = time.monotonic()


def in_running_order(callbacks: Sequence[Callback]) -> list[Callback]:
    """The given order, except for plain Lightning callbacks, which move to where Lightning would run them.

    They go before `Reporting` and `Checkpoints`, so that what they log is in the step's row and their state is in its
    checkpoint. Lightning's own checkpoint callbacks go last.
    """
    ordered: list[Callback] = []
    for callback in callbacks:
        recorders = [index for index, other in enumerate(ordered) if isinstance(other, Reporting | Checkpoints)]
        ordered.insert(recorders[0] if recorders and not isinstance(callback, StepCallback) else len(ordered), callback)
    return sorted(ordered, key=lambda callback: isinstance(callback, Checkpoint))
