"""Callbacks and loggers that tests name by `_target_`."""

import math
import os
from pathlib import Path

import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger

from audiotrain.training.callbacks.optimization import Precision
from audiotrain.utils.errors import UserError


class Poison(Callback):
    def __init__(self, steps):
        self.steps = steps

    def on_after_backward(self, trainer, module):
        if trainer.global_step + 1 in self.steps:
            module.model.lm.heads.weight.grad[0, 0] = math.nan


class BreaksSongs(Callback):
    def on_fit_start(self, *_):
        for path in Path("songs").glob("*.wav"):
            path.write_text("not audio")


class Greedy(Callback):
    def on_train_batch_start(self, *_):
        torch.empty(1 << 50)


class Float16OnCpu(Precision):
    def choose(self, device, trainer_precision=None):
        self.dtype = "float16"


class BrokenLogger(CSVLogger):
    def log_metrics(self, metrics, step=None):
        raise ConnectionError("the server is away")


class RefusesSecondRank(Callback):
    def __init__(self):
        if os.environ.get("LOCAL_RANK") == "1":
            raise UserError("This fails on only the second rank.")


class SmallMemory(Callback):
    """A device that holds only so many segments. With several ranks, only the last has such a device."""

    def __init__(self, rows):
        self.rows = rows

    def setup(self, trainer, module, stage):
        if trainer.global_rank == trainer.world_size - 1:
            module.model.lm.transformer.register_forward_pre_hook(self.allocate)

    def allocate(self, module, arguments):
        if len(arguments[0]) > self.rows:
            raise torch.OutOfMemoryError("CUDA out of memory.")


class ReportsGathering(Callback):
    def on_train_start(self, trainer, module):
        layer = module.model.lm.transformer.blocks[0].up
        layer.register_forward_pre_hook(lambda layer, _: print(f"gathered in {layer.weight.dtype}", flush=True))


class Forgetful(Callback):
    """It changes the weights by a count that no checkpoint holds."""

    batches = 0

    def on_train_batch_start(self, trainer, module, *_):
        self.batches += 1
        module.model.lm.heads.weight.data *= 1 + self.batches / 10
