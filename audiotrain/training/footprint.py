"""Estimates of the device memory and the disk that a run takes, from its model's shapes. All are in bytes."""

import json
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch

from audiotrain.checkpoints import history
from audiotrain.checkpoints.folder import RunFolder
from audiotrain.config.settings import Config
from audiotrain.models.description import to_config
from audiotrain.nn.lm import LanguageModel
from audiotrain.nn.lora import LoraLinear
from audiotrain.training.optimizers import ASSUMED_MOMENTS, state_bytes
from audiotrain.training.solver import Solver
from audiotrain.utils import console
from audiotrain.utils.cores import usable_memory
from audiotrain.utils.errors import UserError

FLOAT32 = 4
HALF = 2
LOGIT_COPIES = 3  # The logits, their log-softmax and its gradient.
USABLE_SHARE = {"cpu": 0.6, "gpu": 0.85}  # The rest is for the allocator's slack, and on a CPU for other programs.
CHECKPOINT_METADATA = 70_000  # The config, the defaults and the tensors' names.
SAVING_MEMORY = (
    "Try transformer_lm.checkpointing=true, optim.ema.device=cpu, a shorter dataset.segment_duration or a smaller "
    "model. On several GPUs, try fsdp.use=true."
)


@dataclass(frozen=True)
class Footprint:
    """The sizes of a solver's tensors. Activations are known only for a language model, and otherwise count as 0."""

    solver: Solver
    device: torch.device
    dtype: str = "float32"  # Of the forward pass.
    shards: int = 1

    @property
    def trained(self) -> int:
        return sum(weight.nbytes for weight in self.solver.trainable().values())

    @property
    def frozen(self) -> int:
        return sum(tensor.nbytes for tensor in self.solver.state_dict().values()) - self.trained

    @property
    def lora_base(self) -> int:
        """The frozen weights that a LoRA's run stores once, and not in each checkpoint."""
        model = self.solver.language_model
        return self.frozen if model and model.adapter else 0

    @cached_property
    def optimizer_state(self) -> int:
        if self.solver.overrides("configure_optimizers"):
            return ASSUMED_MOMENTS * self.trained
        return state_bytes(self.solver.config, self.solver.trainable())

    @property
    def average(self) -> int:
        ema = self.solver.config.optim.ema
        return self.trained if ema.use and ema.decay is not None else 0

    def checkpoint(self, between_averages: bool = False) -> int:
        """A checkpoint that is saved between two updates of the moving average holds the average twice."""
        model = self.solver.language_model
        description = len(json.dumps(to_config(model))) if model else 0  # It holds any tokenizer.
        weights = self.frozen - self.lora_base + self.trained + (1 + between_averages) * self.average
        return weights + self.optimizer_state + description + CHECKPOINT_METADATA

    @property
    def training_state(self) -> int:
        """What a device holds beside the weights: the gradients, the optimizer's state and the moving average."""
        average_is_elsewhere = self.solver.config.optim.ema.device == "cpu" and self.device.type != "cpu"
        return (self.trained + self.optimizer_state + (0 if average_is_elsewhere else self.average)) // self.shards

    def on_device(self, rows: int, frames: int) -> int:
        """Everything that a device holds for a micro-batch of `rows` segments."""
        weights = self.trained // self.shards + self.frozen
        model, lora = self.solver.language_model, self.solver.config.lora
        if model and lora.has_narrow_base(self.dtype == "bfloat16"):
            weights -= HALF * sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, LoraLinear))
        elif model and self.dtype != "float32" and self.shards == 1:  # Autocast keeps a half-precision copy.
            weights += HALF * sum(weight.numel() for weight in model.lm.parameters())
        return weights + self.training_state + rows * self.row(frames)

    def row(self, frames: int) -> int:
        """The activations that one segment keeps for the backward pass."""
        model = self.solver.language_model
        if not model:
            return 0
        return activation_bytes(model.lm, frames, FLOAT32 if self.dtype == "float32" else HALF)

    def rows_that_fit(self, frames: int, ranks_on_node: int = 1) -> int:
        """The largest micro-batch for a language model. It goes by total memory, so it is the same at every start."""
        share = USABLE_SHARE["cpu"] / ranks_on_node if self.device.type == "cpu" else USABLE_SHARE["gpu"]
        return max(int((share * memory_of(self.device) - self.on_device(0, frames)) // self.row(frames)), 1)


def activation_bytes(lm: LanguageModel, frames: int, value_bytes: int) -> int:
    """For one row. The residual stream is float32, and the layers between work in values of `value_bytes`."""
    config = lm.config
    residual = FLOAT32 + value_bytes * bool(config.dropout)
    # Each layer keeps its normed input. Attention keeps its queries, keys, values and result.
    self_attention = residual + (5 + 2 * config.rotary) * value_bytes
    cross_attention = lm.conditioned * (residual + 3 * value_bytes)
    feed_forward = residual + (1 + 2 * config.hidden_scale) * value_bytes
    block = config.dim * (self_attention + cross_attention + feed_forward)

    blocks = config.num_layers * block
    if lm.transformer.checkpointing:
        blocks = config.num_layers * config.dim * FLOAT32 + block
    logits = LOGIT_COPIES * FLOAT32 * lm.codebooks * lm.head_size
    return (frames + lm.delay_pattern.max_delay) * (blocks + logits)


def memory_of(device: torch.device) -> int:
    """A GPU's total memory, or as much of the machine's as this process may use."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return usable_memory()


class DiskPlan(NamedTuple):
    """The disk that a run's checkpoints take."""

    folder: Path
    checkpoint: int
    by_steps: int  # The most that they take if neither the clock nor a signal asks for a save.
    at_most: int
    still_needed: int  # Beyond what the run already takes, even if its best checkpoint is always among the last.
    may_be_needed: int
    free: int

    def describe(self) -> str:
        return (
            f"{console.size(self.checkpoint)} a checkpoint, and up to {console.size(self.at_most)} in all; "
            f"{console.size(self.free)} are free"
        )

    def check(self) -> None:
        advice = "Make room, lower checkpoint.keep_last, or set run_dir to a folder on a larger disk."
        if self.still_needed > self.free:
            raise UserError(
                f"The checkpoints in {self.folder} need {console.size(self.still_needed)} more, at "
                f"{console.size(self.checkpoint)} each, and its disk has {console.size(self.free)} free. {advice}",
                "If that disk reports its free space wrongly, add checkpoint.check_disk=false.",
            )
        if self.may_be_needed > self.free:
            console.warn(f"the checkpoints may come to fill the disk of {self.folder}. {advice}")


def plan_disk(
    config: Config, footprint: Footprint, run: RunFolder, steps: range, restarts_validation: bool = False
) -> DiskPlan:
    """For a run that goes from step `steps.start` to `steps.stop`."""
    options = config.checkpoint
    averaged_every = config.optim.ema.updates
    is_always_between = bool(options.every_steps % averaged_every) and steps.stop > averaged_every
    usual = footprint.checkpoint(between_averages=is_always_between)
    largest = footprint.checkpoint(between_averages=averaged_every > 1)  # As the clock or a signal saves it.

    def due(every: int) -> set[int]:
        return {steps.stop, *(range(steps.start - steps.start % every + every, steps.stop, every) if every else ())}

    # Numbers of checkpoints. Any validated step may be a new best.
    kept = [step for step in run.steps() if step <= steps.start and run.checkpoint(step).exists()]
    surely = len(kept) + len(due(options.every_steps))
    by_steps = at_most = len(kept) + len(due(options.every_steps) | due(config.valid.every_steps))
    if options.keep_last:
        # The best checkpoint of each earlier validation set is kept for good.
        records = history.up_to(run.records(), steps.start)
        current_best = None if restarts_validation else history.best_step(history.validation_losses(records), kept)
        earlier_bests = history.best_steps(records, kept) - {None, current_best}
        while_saving = options.keep_last + len(earlier_bests) + 1  # A new one is written before an old one is deleted.
        surely = min(surely, while_saving)
        by_steps = min(by_steps, while_saving + 1)  # The current best may not be among the last.
        at_most = while_saving + 1 if options.every_minutes else by_steps

    base = footprint.lora_base
    taken = sum(path.stat().st_size for path in [*map(run.checkpoint, kept), run.base] if path.exists())
    next_save = usual + (0 if run.base.exists() else base)
    return DiskPlan(
        folder=run.path,
        checkpoint=usual,
        by_steps=base + by_steps * largest,
        at_most=base + at_most * largest,
        still_needed=max(base + surely * usual - taken, next_save),
        may_be_needed=base + at_most * largest - taken,
        free=shutil.disk_usage(nearest_existing(run.checkpoints)).free,
    )


def nearest_existing(path: Path) -> Path:
    path = path.absolute()
    return next(folder for folder in (path, *path.parents) if folder.exists())
