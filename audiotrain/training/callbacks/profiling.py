"""A torch profiler trace of a few steps."""

import torch
from lightning.pytorch import LightningModule, Trainer

from audiotrain import console
from audiotrain.files import atomic
from audiotrain.training.callbacks.base import StepCallback

WARM_STEPS = TRACED_STEPS = 3


class Profiling(StepCallback):
    def __init__(self, use: bool = False) -> None:
        self.use = use
        self._profiler: torch.profiler.profile | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first = max(min(trainer.global_step + WARM_STEPS, trainer.max_steps - TRACED_STEPS), trainer.global_step)
        self.after_step(trainer.global_step)

    def after_step(self, step: int) -> None:
        if self.use and step == self._first and self.trainer.is_global_zero:
            self._profiler = torch.profiler.profile(record_shapes=True)
            self._profiler.start()
        elif step == self._first + TRACED_STEPS:
            self._write()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write()

    def _write(self) -> None:
        if self._profiler is None:
            return
        profiler, self._profiler, path = self._profiler, None, self.solver.run.path / "trace.json"
        profiler.stop()
        with atomic(path) as partial:
            profiler.export_chrome_trace(str(partial))
        console.say(f"Wrote the profiler's trace to {path}. Perfetto and chrome://tracing open it.")
