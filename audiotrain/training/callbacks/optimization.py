"""Callbacks that shape an update: mixed precision, gradient clipping, and the moving average of the weights."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision
from torch import Tensor
from torch.optim import Optimizer

from audiotrain.config.values import AutocastDtype, BelowOne, EmaDevice, Flag, NonNegative, PositiveInt
from audiotrain.training.callbacks.base import StepCallback
from audiotrain.training.sharding import ShardedStrategy, from_local_shard, gathered, local_shard, shard_like
from audiotrain.utils import console
from audiotrain.utils.devices import has_amx
from audiotrain.utils.errors import UserError, listing

LIGHTNING_PRECISIONS = {"float32": "32-true", "bfloat16": "bf16-mixed", "float16": "16-mixed"}
MAX_CLIPS_NAMED = 64
EMA_WARMUP_UPDATES = 9  # The decay reaches 0.5 after this many updates of the average.


class Precision(Callback):
    """Autocast for the forward pass, with loss scaling under float16. Weights stay float32."""

    def __init__(self, autocast: Flag = True, dtype: AutocastDtype = "auto") -> None:
        self.dtype: str = dtype if autocast else "float32"
        self._wanted: str = self.dtype
        self._chosen_for: torch.device | None = None

    def choose(self, device: torch.device, trainer_precision: str | int | None = None) -> None:
        """Set `dtype` to the wanted one, or to the nearest that the device supports."""
        if trainer_precision is not None:
            self._wanted = self._dtype_named_by(trainer_precision)
        self.dtype = _supported_dtype(self._wanted, device)
        self._chosen_for = device

    def prefer_bfloat16(self) -> None:
        """For a CPU that trains this model faster in bfloat16. A dtype that the user chose stays."""
        if self._wanted == "auto":
            self.dtype = "bfloat16"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.precision != LIGHTNING_PRECISIONS["float32"]:
            return  # The user's own Trainer has chosen a precision.
        device = trainer.strategy.root_device
        if device != self._chosen_for:
            self.choose(device)
        if self.dtype != "float32":
            trainer.strategy.precision_plugin = MixedPrecision(LIGHTNING_PRECISIONS[self.dtype], device.type)  # type: ignore[arg-type]

    def _dtype_named_by(self, trainer_precision: str | int) -> str:
        for dtype, name in LIGHTNING_PRECISIONS.items():
            short_name = name.partition("-")[0]
            if str(trainer_precision) in (name, short_name) and self._wanted in ("auto", dtype):
                return dtype
        raise UserError(
            f"trainer.precision={trainer_precision} conflicts with autocast and autocast_dtype, "
            f"which give {self._wanted}. Set only those two."
        )


def _supported_dtype(wanted: str, device: torch.device) -> str:
    if device.type != "cuda":
        if wanted == "float16":
            console.warn("autocast_dtype=float16 needs a GPU, so training is in float32.")
        if wanted == "bfloat16" and device.type == "cpu" and not has_amx():
            console.warn("this CPU has no AMX, so bfloat16 may be many times slower than autocast_dtype=auto.")
        return "bfloat16" if wanted == "bfloat16" else "float32"
    if wanted in ("float32", "float16"):
        return wanted
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return "bfloat16"
    if wanted == "bfloat16":
        console.warn("this GPU has no bfloat16, so training is in float16.")
    return "float16"


class Clipping(StepCallback):
    """Clips each optimizer's gradients, and skips its step if they or the loss are not finite.

    It logs the first optimizer's norm as `grad_norm`, the second's as `grad_norm_2`, and so on. Gradients are already
    averaged over the ranks when this runs, so all ranks see the same norm and make the same decision.
    """

    def __init__(self, max_norm: NonNegative | None = 1.0, max_skipped: PositiveInt = 10) -> None:
        self.max_norm = max_norm
        self.max_skipped = max_skipped
        self.skipped = 0
        self._skipped_in_a_row: Counter[int] = Counter()  # By optimizer.

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        gradients = [local_shard(weight.grad) for weight in weights if weight.grad is not None]
        if not gradients:
            return
        number = trainer.optimizers.index(optimizer) + 1
        norm = self._norm(gradients)
        self.solver.log_metrics({"grad_norm" if number == 1 else f"grad_norm_{number}": norm})

        loss_is_finite = all(map(math.isfinite, self.solver.last_losses.values()))
        if not (math.isfinite(norm) and loss_is_finite):
            self._skip(optimizer, number, loss_is_finite)
            return
        self._skipped_in_a_row[number] = 0
        if self.max_norm and norm > self.max_norm:
            torch._foreach_mul_(gradients, self.max_norm / norm)

    def _norm(self, gradients: list[Tensor]) -> float:
        squared = torch.stack(torch._foreach_norm(gradients)).square().sum()
        if isinstance(self.trainer.strategy, ShardedStrategy):  # Under DDP, every rank holds the whole gradient.
            if not self.trainer.is_global_zero:  # Scalars are not sharded, so only one rank counts them.
                squared -= sum(gradient.square() for gradient in gradients if not gradient.ndim)
            squared = self.trainer.strategy.reduce(squared, reduce_op="sum")
        return math.sqrt(squared.item())

    def _skip(self, optimizer: Optimizer, number: int, loss_is_finite: bool) -> None:
        optimizer.zero_grad(set_to_none=True)
        self.skipped += 1
        self.solver.log_metrics({"skipped": self.skipped})
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        if scaler and loss_is_finite and scaler.get_scale() > 1:
            return  # float16 finds its loss scale by overflowing, so this is expected.

        self._skipped_in_a_row[number] += 1
        steps_done = self.trainer.global_step
        paths = dict.fromkeys(segment.audio.clip.path for segment in self.solver.data.batches.segments(steps_done))
        skipped = "is skipped" if len(self.trainer.optimizers) == 1 else f"is skipped for optimizer {number}"
        clips = listing(paths, MAX_CLIPS_NAMED)
        console.warn(f"step {steps_done + 1} {skipped}: its loss or gradient is not finite. Clips: {clips}")
        if self._skipped_in_a_row[number] >= self.max_skipped:
            raise UserError(
                f"{self.max_skipped} steps in a row were not finite, so training has stopped. The checkpoints are "
                "intact: run again with a lower optim.lr, or with autocast=false."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"skipped": self.skipped}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.skipped = state_dict["skipped"]


class EMA(StepCallback):
    """An exponential moving average of the model's trainable weights, which validation and samples use.

    Buffers, such as BatchNorm's statistics, are not averaged: the averaged model uses their current values.
    A checkpoint holds the average under "ema", apart from the model's own state.
    """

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
        self._at_last_update: dict[str, Tensor] = {}  # The true average, while `average` is caught up. See `_catch_up`.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.use:
            return
        if self.device == "cuda" and pl_module.device.type != "cuda":
            console.warn("optim.ema.device=cuda needs a GPU, so the average is kept on the CPU.")
        device = "cpu" if self.device == "cpu" else pl_module.device
        self._undo_catch_up()
        stored = self.average
        self.average = {}
        for name, weight in self.solver.model.named_parameters():
            if weight.requires_grad:
                start = shard_like(stored[name], weight) if name in stored else weight
                self.average[name] = local_shard(start).to(device, copy=True)

    @torch.no_grad()
    def after_update(self, step: int) -> None:
        self._undo_catch_up()
        if self.average and not self._steps_behind(step):
            torch._foreach_lerp_(list(self.average.values()), self._weights(), 1 - self._decay(step // self.updates))

    def _steps_behind(self, step: int) -> int:
        """Steps since the average was updated. Until its first update is due, it follows the weights at every step."""
        return step % self.updates if step > self.updates else 0

    def _decay(self, update: int) -> float:
        """The decay warms up from 0, or the average of a short run would be mostly its initial weights."""
        earlier_updates = max(update - 1, 0)
        return min(self.decay, earlier_updates / (earlier_updates + EMA_WARMUP_UPDATES))

    def _weights(self) -> list[Tensor]:
        weights = dict(self.solver.model.named_parameters())
        return [local_shard(weights[name]).to(average.device) for name, average in self.average.items()]

    @torch.no_grad()
    def _catch_up(self) -> None:
        """Between updates, make a partial one, so that what is saved or validated includes the latest step.

        The next step undoes this, so the average does not depend on when the run saves or validates.
        """
        step = self.trainer.global_step
        behind = self._steps_behind(step)
        if not behind or not self.average or self._at_last_update:
            return
        decay = self._decay(step // self.updates + 1) ** (behind / self.updates)
        caught_up = torch._foreach_lerp(list(self.average.values()), self._weights(), 1 - decay)
        self._at_last_update = self.average
        self.average = dict(zip(self.average, caught_up, strict=True))

    def _undo_catch_up(self) -> None:
        self.average = self._at_last_update or self.average
        self._at_last_update = {}

    @torch.no_grad()
    def swap(self) -> None:
        """Exchange the model's weights with their average."""
        self._catch_up()
        weights = dict(self.solver.model.named_parameters())
        for name, average in self.average.items():
            weight = local_shard(weights[name])
            raw = weight.clone()
            weight.copy_(average)
            average.copy_(raw)
        self._swapped = not self._swapped

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within the block, the model has the averaged weights."""
        self.swap()
        try:
            yield
        finally:
            self.swap()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.swap()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._swapped:
            self.swap()
        super().on_validation_end(trainer, pl_module)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._swapped:
            self.swap()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._swapped:
            raise RuntimeError("A checkpoint cannot be saved during validation. Save it in on_validation_end.")
        self._catch_up()
        checkpoint["ema"] = self._full_tensors(self.average)
        if self._at_last_update:
            checkpoint["ema_at_last_update"] = self._full_tensors(self._at_last_update)

    def _full_tensors(self, shards: dict[str, Tensor]) -> dict[str, Tensor]:
        weights = dict(self.solver.model.named_parameters())
        return gathered({name: from_local_shard(shard, weights[name]) for name, shard in shards.items()})

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.average = checkpoint.get("ema", {}) if self.use else {}
        self._at_last_update = checkpoint.get("ema_at_last_update", {}) if self.use else {}
