"""An exponential moving average of the trainable weights."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from audiotrain.config.values import BelowOne, EmaDevice, Flag, PositiveInt
from audiotrain.training.callbacks.base import StepCallback, find_callback
from audiotrain.training.sharding import ShardedStrategy, from_local_shard, gathered, local_shard, shard_like
from audiotrain.utils import console

WARMUP_UPDATES = 9  # The decay reaches a half after this many updates of the average.


class EMA(StepCallback):
    """Validation runs on the average. It is saved apart from the model's state, so the two are never mixed up."""

    def __init__(
        self, use: Flag = True, decay: BelowOne | None = 0.99, updates: PositiveInt = 10, device: EmaDevice = "auto"
    ) -> None:
        """`updates` is the number of steps between updates of the average."""
        self.use = use and decay is not None
        self.decay = decay or 0.0
        self.updates = updates
        self.device = device
        self.average: dict[str, Tensor] = {}
        self._swapped = False
        self._at_last_update: dict[str, Tensor] = {}  # The average as it was, while it is caught up with later steps.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.use:
            return
        if self.device == "cuda" and pl_module.device.type != "cuda":
            console.warn("optim.ema.device=cuda needs a GPU, so the average is kept on the CPU.")
        device = "cpu" if self.device == "cpu" else pl_module.device
        self._fall_back()
        stored = self.average
        self.average = {}
        for name, weight in self.solver.model.trainable().items():
            start = shard_like(stored[name], weight) if name in stored else weight
            self.average[name] = local_shard(start).to(device, copy=True)

    @torch.no_grad()
    def after_update(self, step: int) -> None:
        self._fall_back()
        if self.use and not self._steps_behind(step):
            averages = list(self.average.values())
            torch._foreach_lerp_(averages, self._weights(), 1 - self._decay_of_update(step // self.updates))

    def _steps_behind(self, step: int) -> int:
        """Until its first update is due, the average follows the weights."""
        return step % self.updates if step > self.updates else 0

    def _decay_of_update(self, number: int) -> float:
        """It warms up from 0, or a short run would be mostly its starting weights."""
        earlier_updates = max(number - 1, 0)
        return min(self.decay, earlier_updates / (earlier_updates + WARMUP_UPDATES))

    def _weights(self) -> list[Tensor]:
        weights = self.solver.model.trainable()
        return [local_shard(weights[name]).to(average.device) for name, average in self.average.items()]

    @torch.no_grad()
    def _catch_up(self) -> None:
        """Whatever is saved or judged between updates includes the latest step. Training goes on without that."""
        step = self.trainer.global_step
        behind = self._steps_behind(step)
        if not behind or not self.average or self._at_last_update:
            return
        decay = self._decay_of_update(step // self.updates + 1) ** (behind / self.updates)
        caught_up = torch._foreach_lerp(list(self.average.values()), self._weights(), 1 - decay)
        self._at_last_update = self.average
        self.average = dict(zip(self.average, caught_up, strict=True))

    def _fall_back(self) -> None:
        self.average = self._at_last_update or self.average
        self._at_last_update = {}

    @torch.no_grad()
    def swap(self) -> None:
        """Exchange the model's weights with their average."""
        self._catch_up()
        weights = self.solver.model.trainable()
        for name, average in self.average.items():
            weight = local_shard(weights[name])
            raw = weight.clone()
            weight.copy_(average)
            average.copy_(raw)
        self._swapped = not self._swapped

    @contextmanager
    def averaged(self) -> Iterator[None]:
        self.swap()
        try:
            yield
        finally:
            self.swap()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.swap()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap_back()
        super().on_validation_end(trainer, pl_module)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._swap_back()

    def _swap_back(self) -> None:
        if self._swapped:
            self.swap()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._swapped:
            raise RuntimeError("A checkpoint cannot be saved during validation. Save it in on_validation_end.")
        self._catch_up()
        checkpoint["ema"] = self._whole(self.average)
        if self._at_last_update:
            checkpoint["ema_at_last_update"] = self._whole(self._at_last_update)

    def _whole(self, shards: dict[str, Tensor]) -> dict[str, Tensor]:
        weights = self.solver.model.trainable()
        return gathered({name: from_local_shard(shard, weights[name]) for name, shard in shards.items()})

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.average = checkpoint.get("ema", {}) if self.use else {}
        self._at_last_update = checkpoint.get("ema_at_last_update", {}) if self.use else {}


def average_of(trainer: Trainer) -> EMA | None:
    """The callback that keeps the Trainer's average, if one is kept."""
    ema = find_callback(trainer.callbacks, EMA)  # type: ignore[attr-defined]
    return ema if ema and ema.use else None


@contextmanager
def evaluating(callback: StepCallback) -> Iterator[None]:
    """The model as it would be exported: averaged weights if there are any, and no dropout or gradients."""
    solver = callback.solver
    ema = average_of(callback.trainer)
    was_training = solver.training
    was_fast = solver.model.lm.fast
    solver.eval()
    solver.model.lm.fast = not isinstance(callback.trainer.strategy, ShardedStrategy)  # FSDP needs its hooks.
    try:
        with ema.averaged() if ema else nullcontext(), torch.no_grad(), solver.running_alone():
            yield
    finally:
        solver.train(was_training)
        solver.model.lm.fast = was_fast
