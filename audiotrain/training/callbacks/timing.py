"""Where a step's time goes."""

import itertools
import statistics
import time
from collections import defaultdict, deque
from functools import cache
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from audiotrain.config.values import NonNegativeInt
from audiotrain.data.batches import Batch
from audiotrain.training.callbacks.base import StepCallback
from audiotrain.utils import console

# A run is starved if it waits for data for over this share of a step, in most of this many steps.
STARVED_SHARE = 0.2
STARVED_STEPS = 20
DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


@cache
def matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """The FLOP/s of a large matrix product: the best of a few tries."""
    size = 4096 if device.type == "cuda" else 768
    repeats = 8 if device.type == "cuda" else 1
    matrix = torch.randn(size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    seconds: list[float] = []
    for _ in range(4):
        began = time.perf_counter()
        for _ in range(repeats):
            product = matrix @ matrix
        product[0, 0].item()  # Waits for the GPU.
        seconds.append((time.perf_counter() - began) / repeats)
        if sum(seconds) > 1 and len(seconds) > 1:
            break
    return 2 * size**3 / min(seconds)


class Stopwatch:
    """Times phases that follow each other. On a GPU it uses events, which are only waited for when they are read."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[tuple[str | None, Any]] = []

    def begin(self, phase: str | None) -> None:
        """End the current phase. None is not timed."""
        if self._on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._marks.append((phase, event))
        else:
            self._marks.append((phase, time.perf_counter()))

    def seconds(self) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for (phase, start), (_, end) in itertools.pairwise(self._marks):
            if phase is not None:
                totals[phase] += self._between(start, end)
        return totals

    def _between(self, start: Any, end: Any) -> float:
        if not self._on_gpu:
            return end - start
        end.synchronize()
        return start.elapsed_time(end) / 1000


class Timing(StepCallback):
    """`time/step` runs from asking for data to the end of the update, without validating, saving or sampling."""

    def __init__(self, every_steps: NonNegativeInt = 1) -> None:
        self.every_steps = every_steps

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._peak = matmul_peak(pl_module.device, DTYPES.get(trainer.precision, torch.float32))
        weights = list(self.solver.model.lm.parameters())
        trainable = sum(weight.numel() for weight in weights if weight.requires_grad)
        # The backward pass is one product for the inputs, and one more for a weight that trains.
        self._passes = 2 + trainable / sum(weight.numel() for weight in weights)
        self._waiting_shares: deque[float] = deque(maxlen=STARVED_STEPS)
        self._warned = False
        self._begin_step()
        self.solver.idle_since = time.perf_counter()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int) -> None:
        self._waiting_seconds += time.perf_counter() - self.solver.idle_since
        self._stopwatch.begin("time/forward")
        model = self.solver.model
        rows, codebooks, frames = batch.tokens.shape
        conditioned_rows, text_length = batch.conditions.text.shape if model.conditioner.active else (0, 0)
        self._flops += self._passes * model.lm.forward_flops(rows, frames, conditioned_rows, text_length)
        self._audio_seconds = batch.scored / codebooks / model.codec.frame_rate

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        self._stopwatch.begin("time/backward")

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stopwatch.begin("time/optimizer")

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._stopwatch.begin(None)
        self._step_seconds += time.perf_counter() - self.solver.idle_since
        super().on_train_batch_end(trainer, *args, **kwargs)

    def after_update(self, step: int) -> None:
        if self.due(self.every_steps):
            self.solver.log_metrics(self._timings())
        self._warn_if_starved()
        self._begin_step()

    def _begin_step(self) -> None:
        self._step_seconds = 0.0
        self._waiting_seconds = 0.0
        self._flops = 0.0
        self._stopwatch = Stopwatch(self.solver.device)

    def _timings(self) -> dict[str, float]:
        phases = self._stopwatch.seconds()
        seconds = max(self._step_seconds, sum(phases.values()))  # A GPU may still be at work when the CPU is done.
        return {
            "time/step": seconds,
            "time/data_wait": self._waiting_seconds,
            **phases,
            "audio_seconds_per_second": self._audio_seconds / seconds,
            "utilisation": self._flops / seconds / self._peak,
            "flops": self._flops,
        }

    def _warn_if_starved(self) -> None:
        self._waiting_shares.append(self._waiting_seconds / self._step_seconds)
        if self._warned or len(self._waiting_shares) < STARVED_STEPS:
            return
        share = statistics.median_high(self._waiting_shares)  # Not the mean: starting workers makes the first wait.
        if share <= STARVED_SHARE:
            return
        data = self.solver.data
        if data.batches.source.tokens is None:
            remedy = "Set cache.use=true, so that audio is read and encoded once and not in every step."
        else:
            remedy = f"Raise dataset.num_workers from {data.workers}, and keep cache.path on a local disk."
        console.warn(f"{share:.0%} of each step is spent waiting for data. {remedy}")
        self._warned = True
