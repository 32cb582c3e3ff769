"""The learning rate of every optimizer: a warm-up and a cosine, or the torch scheduler in `schedule._target_`."""

import functools
import math
import warnings
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from audiotrain.checkpoints.history import MONITORED
from audiotrain.config import targets
from audiotrain.config.keys import TARGET, ConfigData
from audiotrain.config.settings import Config
from audiotrain.config.values import NonNegativeInt, Positive, Probability, Scheduler
from audiotrain.training.callbacks.base import StepCallback
from audiotrain.training.optimizers import Weights, check_storable, trial_optimizer
from audiotrain.utils import console
from audiotrain.utils.errors import UserError, first_line

LARGEST_SECOND_WARMUP = 0.2  # As a fraction of the steps after `start`.


def make_schedule(config: Config) -> Any:
    """The callback that runs in the place of `callbacks.schedule`."""
    if config.schedule.target:
        return TorchSchedule(config.schedule.node(), config.valid.every_steps, config.schedule.cosine.start)
    schedule = targets.build("callbacks.schedule", config.callbacks["schedule"], steps=config.total_steps)
    if isinstance(schedule, CosineSchedule):
        schedule.optim_lr = config.optim.lr
    return schedule


class Schedule(StepCallback):
    """Schedules every optimizer of the Trainer, except those for which the solver gave Lightning a scheduler."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """At this point the optimizers are new, and no checkpoint has replaced their learning rates."""
        self.optimizers: list[Optimizer] = []
        self.peak_rates: list[list[float]] = []  # Of each optimizer's parameter groups.
        scheduled = [config.scheduler.optimizer for config in trainer.lr_scheduler_configs]
        for optimizer in trainer.optimizers:
            if optimizer not in scheduled and optimizer.param_groups[0].get("lr") is not None:
                self.optimizers.append(optimizer)
                self.peak_rates.append([group["lr"] for group in optimizer.param_groups])

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        number = trainer.optimizers.index(optimizer) + 1
        rate = optimizer.param_groups[0].get("lr")
        if rate is not None:
            self.solver.log_metrics({"lr" if number == 1 else f"lr_{number}": float(rate)})


class CosineSchedule(Schedule):
    """A linear warm-up, then a cosine down to `lr_min_ratio` of `lr`. With no `scheduler` the rate is constant.

    The rate is a function of the step alone, so there is no state to save.
    """

    def __init__(
        self,
        lr: Positive,
        steps: int,
        scheduler: Scheduler | None = "cosine",
        warmup: NonNegativeInt | None = 0,
        lr_min_ratio: Probability = 0.0,
        cycle_length: Positive = 1.0,
        start: NonNegativeInt = 0,
    ) -> None:
        """The warm-up begins at step `start`, and the cosine ends at step `steps`."""
        self.lr = lr
        self.optim_lr = lr  # A parameter group that was built with this rate peaks at `lr`, and others in proportion.
        self.steps = steps
        self.scheduler = scheduler
        self.start = start
        self.warmup = warmup or 0
        if start:  # A trained model needs little warm-up, and few steps may be left.
            self.warmup = min(self.warmup, int((steps - start) * LARGEST_SECOND_WARMUP))
        self.lr_min_ratio = lr_min_ratio
        self.cycle_length = cycle_length

    def rate(self, done: int) -> float:
        """The learning rate of the update that follows `done` others. Neither the first nor the last is 0."""
        if self.scheduler is None:
            return self.lr
        done = max(done - self.start, 0)
        if done < self.warmup:
            return self.lr * (done + 1) / self.warmup
        # A Trainer of the user's own may go on past the schedule's end. The rate then keeps its last value.
        decay_steps = max(self.steps - self.start - self.warmup, 1)
        decayed_for = min(done - self.warmup, decay_steps - 1)
        angle = math.pi * decayed_for / decay_steps / self.cycle_length
        return self.lr * (self.lr_min_ratio + (1 - self.lr_min_ratio) * (1 + math.cos(angle)) / 2)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._set_rates(trainer.global_step)  # `LearningRateMonitor` reads them before the first batch.

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        self._set_rates(trainer.global_step)

    def _set_rates(self, done: int) -> None:
        rate = self.rate(done)
        for optimizer, peaks in zip(self.optimizers, self.peak_rates, strict=True):
            peaks += [group["lr"] for group in optimizer.param_groups[len(peaks) :]]  # A callback may add groups.
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = rate * (peak / self.optim_lr)


class TorchSchedule(Schedule):
    """A torch scheduler for each optimizer, stepped after each update. ReduceLROnPlateau is stepped on validation.

    A resumed run loads the schedulers' state. That state would undo any change to the schedule's arguments or to
    optim.lr, so after such a change new schedulers are stepped up to the checkpoint instead.
    """

    def __init__(self, node: ConfigData, validate_every: int, start: int = 0) -> None:
        """`start` is the step at which the run went back to earlier weights and optimizer state, for new data."""
        self.node = node
        self.validate_every = validate_every
        self.start = start
        self.schedulers: list[Any] = []
        self.validation_losses: list[float] = []  # Those that ReduceLROnPlateau has been given.
        self._stored: dict[str, Any] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_unchanged = self._stored.get("built_with") == self._built_with()
        self.schedulers = []
        for number, (optimizer, peaks) in enumerate(zip(self.optimizers, self.peak_rates, strict=True)):
            restored_groups = [dict(group) for group in optimizer.param_groups]
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak
                group.pop("initial_lr", None)
            scheduler = _scheduler("schedule", self.node, optimizer)
            self.schedulers.append(scheduler)
            if is_unchanged:
                scheduler.load_state_dict(self._stored["schedulers"][number])
                for group, restored in zip(optimizer.param_groups, restored_groups, strict=True):
                    group.update(restored)
            else:
                self._catch_up(scheduler, trainer.global_step)
        self._stored = {}
        if self._plateau_schedulers() and self.solver.data.validation is None:
            console.warn("ReduceLROnPlateau has no effect: it watches the validation loss, and validation is off.")

    def _built_with(self) -> list[Any]:
        return [self.node, self.peak_rates, self.start]

    def _catch_up(self, scheduler: Any, steps: int) -> None:
        if isinstance(scheduler, ReduceLROnPlateau):
            for loss in self.validation_losses:
                scheduler.step(loss)
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for step in range(1, steps + 1):
                self._step(scheduler, step)

    def _step(self, scheduler: Any, step: int) -> None:
        try:
            scheduler.step()
        except ValueError as error:
            raise UserError(
                f"schedule._target_={self.node[TARGET]} cannot go on after step {step:,}: {first_line(error)}. "
                "Make it as long as the run, as in schedule.total_steps='${total_steps:}'."
            ) from error

    def _plateau_schedulers(self) -> list[ReduceLROnPlateau]:
        return [scheduler for scheduler in self.schedulers if isinstance(scheduler, ReduceLROnPlateau)]

    def after_update(self, step: int) -> None:
        if not self._plateau_schedulers():
            for scheduler in self.schedulers:
                self._step(scheduler, step)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._plateau_schedulers() or trainer.state.fn != "fit":
            return
        # A run that stops early also validates at its last step. That must not count, or resuming would not be exact.
        if trainer.global_step % self.validate_every:
            return
        metrics = trainer.callback_metrics
        loss = next(float(metrics[name]) for name in MONITORED if name in metrics)
        self.validation_losses.append(loss)
        for scheduler in self.schedulers:
            scheduler.step(loss)

    def state_dict(self) -> dict[str, Any]:
        if not self.schedulers:
            return self._stored
        states = [scheduler.state_dict() for scheduler in self.schedulers]
        return {"built_with": self._built_with(), "schedulers": states, "validation_losses": self.validation_losses}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._stored = state_dict
        self.validation_losses = list(state_dict["validation_losses"])


def _scheduler(key: str, node: ConfigData, optimizer: Optimizer) -> Any:
    """The schedulers within a SequentialLR or a ChainedScheduler are given the optimizer too."""
    if not isinstance(node.get("schedulers"), list):
        return targets.build(key, node, optimizer)
    inner = [_scheduler(f"{key}.schedulers.{index}", item, optimizer) for index, item in enumerate(node["schedulers"])]
    return targets.build(key, node | {"schedulers": inner}, optimizer=optimizer)


def check_schedule_arguments(config: Config) -> None:
    """Check a `schedule._target_` and the names of its arguments, which needs no model."""
    node = config.schedule.node()
    path = node.pop(TARGET)
    if not path:
        return
    target = targets.resolve("schedule", path)
    if "schedulers" not in node:
        targets.check_arguments("schedule", path, functools.partial(target, None), node)
    if isinstance(target, type) and issubclass(target, ReduceLROnPlateau) and not config.valid.every_steps:
        raise UserError(f"{path} watches the validation loss, and valid.every_steps=0 makes none. Set it above 0.")


def check_schedule(config: Config, weights: Weights) -> None:
    """Refuse a `schedule._target_` that does not fit the optimizer of these weights, or that cannot be saved."""
    path = config.schedule.target
    if not path:
        return
    scheduler = _scheduler("schedule", config.schedule.node(), trial_optimizer(config, weights))
    if not all(hasattr(scheduler, method) for method in ("step", "state_dict", "load_state_dict")):
        raise UserError(f"schedule._target_={path} cannot work: it must make a torch.optim.lr_scheduler.LRScheduler.")
    check_storable("schedule", path, scheduler.state_dict())
