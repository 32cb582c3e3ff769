"""Where a step's time goes."""

import itertools
import time
from collections import Counter, deque
from functools import cache
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from audiotrain import console
from audiotrain.data.batches import Batch
from audiotrain.model.flops import forward_flops
from audiotrain.training.callbacks.base import StepCallback

STARVED_SHARE, STARVED_STEPS = 0.2, 20
DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


@cache
def matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """The FLOP/s of a large matrix product: the best of a few."""
    size = 4096 if device.type == "cuda" else 768
    matrix = torch.randn(size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    repeats, seconds = 8 if device.type == "cuda" else 1, []
    for _ in range(4):
        began = time.perf_counter()
        float([matrix @ matrix for _ in range(repeats)][-1][0, 0])
        seconds.append((time.perf_counter() - began) / repeats)
        if sum(seconds) > 1 and len(seconds) > 1:
            break
    return 2 * size**3 / min(seconds)


class Timing(StepCallback):
    """`time/step` runs from asking for data to the end of the update, without validating, saving or sampling.

    On a GPU the parts are timed by events, which are only waited for at steps that are logged.
    """

    def __init__(self, every_steps: int = 1) -> None:
        self.every_steps = every_steps

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._peak = matmul_peak(pl_module.device, DTYPES.get(trainer.precision, torch.float32))
        weights = list(self.solver.model.lm.parameters())
        # The backward pass is one product for the inputs, and one more for a weight that trains.
        self._passes = 2 + sum(w.numel() for w in weights if w.requires_grad) / sum(w.numel() for w in weights)
        self._recent: deque[tuple[float, float]] | None = deque(maxlen=STARVED_STEPS)
        self._begin_step()
        self.solver.idle_since = time.perf_counter()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int) -> None:
        self._waited += time.perf_counter() - self.solver.idle_since
        self._mark("time/forward")
        model, (rows, books, frames) = self.solver.model, batch.tokens.shape
        told, text = batch.conditions.text.shape if model.conditioner.active else (0, 0)
        self._flops += self._passes * forward_flops(model.lm, rows, frames, told, text)
        self._audio = batch.scored / books / model.codec.frame_rate

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        self._mark("time/backward")

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._mark("time/optimizer")

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._mark("")
        self._busy += time.perf_counter() - self.solver.idle_since
        super().on_train_batch_end(trainer, *args, **kwargs)

    def after_step(self, step: int) -> None:
        if self.due(self.every_steps):
            parts: Counter[str] = Counter()
            for (name, start), (_, end) in itertools.pairwise(self._marks):
                if not isinstance(end, float):
                    end.synchronize()
                parts[name] += end - start if isinstance(end, float) else start.elapsed_time(end) / 1000
            del parts[""]
            busy = max(self._busy, sum(parts.values()))
            speeds = {"audio_seconds_per_second": self._audio / busy, "utilisation": self._flops / busy / self._peak}
            self.solver.metrics |= {
                "time/step": busy,
                "time/data_wait": self._waited,
                **parts,
                **speeds,
                "flops": self._flops,
            }
        self._warn_if_starved()
        self._begin_step()

    def _begin_step(self) -> None:
        self._busy = self._waited = self._flops = 0.0
        self._marks: list[tuple[str, Any]] = []

    def _mark(self, starting: str) -> None:
        if self.solver.device.type != "cuda":
            self._marks.append((starting, time.perf_counter()))
            return
        self._marks.append((starting, event := torch.cuda.Event(enable_timing=True)))
        event.record()

    def _warn_if_starved(self) -> None:
        if self._recent is None:
            return
        self._recent.append((self._waited, self._busy))
        shares = sorted(waited / busy for waited, busy in self._recent)
        # The median, since starting the workers makes the first step wait.
        if len(shares) == STARVED_STEPS and (share := shares[STARVED_STEPS // 2]) > STARVED_SHARE:
            data, self._recent = self.solver.data, None
            remedy = f"Raise dataset.num_workers from {data.workers}, and keep cache.path on a local disk."
            if data.batches.source.tokens is None:
                remedy = "Set cache.use=true, so that audio is read and encoded once and not in every step."
            console.note(f"{share:.0%} of each step is spent waiting for data. {remedy}")
