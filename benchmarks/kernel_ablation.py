"""How much longer a training step takes on a CPU with torch's own operation in place of each hand-written kernel.

    python benchmarks/kernel_ablation.py OVERRIDE ...

The overrides are a training command's. Every variant makes a forward and a backward pass on each batch of that run.
"""

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch import Callback, Trainer

import audiotrain
from audiotrain.nn import attention, kernels, lm
from audiotrain.training.host import keep_freed_memory
from audiotrain.utils import console

# Each kernel's function, and the module that calls it.
CALLERS = {"cross_attention": attention, "code_cross_entropy": lm}


def seconds_of_pass(solver: audiotrain.Solver, batch: Any) -> float:
    began = time.perf_counter()
    loss = sum(solver.compute_losses(batch).values())
    torch.autograd.grad(loss, list(solver.trainable().values()), allow_unused=True)
    return time.perf_counter() - began


class Ablation(Callback):
    def __init__(self) -> None:
        self.lost_seconds: dict[str, list[float]] = defaultdict(list)

    def on_train_batch_end(self, trainer: Trainer, solver: audiotrain.Solver, _: Any, batch: Any, index: int) -> None:
        for name, caller in CALLERS.items():
            with_kernel = seconds_of_pass(solver, batch)
            with patch.object(caller, name, kernels.plain_kernels()(getattr(kernels, name))):
                self.lost_seconds[name].append(seconds_of_pass(solver, batch) - with_kernel)


def main(*overrides: str) -> None:
    keep_freed_memory()
    ablation = Ablation()
    quiet = ["logging.every_steps=1", "valid.every_steps=0", "generate.every_steps=0", "checkpoint.check_disk=false"]
    with tempfile.TemporaryDirectory() as folder, console.muted():
        run = audiotrain.train(overrides=[*overrides, *quiet, f"run_dir={folder}"], callbacks=[ablation])
        parts = ("time/forward", "time/backward", "time/optimizer")
        step = statistics.median(sum(record[part] for part in parts) for record in run.metrics)
    print(f"a step takes {step:.3f} s")
    for name, lost in ablation.lost_seconds.items():
        print(f"without {name}: {statistics.median(lost) / step:+.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
