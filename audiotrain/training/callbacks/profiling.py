"""A torch profiler trace of a few steps."""

import torch
from lightning.pytorch import LightningModule, Trainer

from audiotrain.config.values import Flag
from audiotrain.training.callbacks.base import StepCallback
from audiotrain.utils import console
from audiotrain.utils.files import atomic

WARM_STEPS = 3
TRACED_STEPS = 3


class Profiling(StepCallback):
    def __init__(self, use: Flag = False) -> None:
        self.use = use
        self._profiler: torch.profiler.profile | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps_left = self.last_step - trainer.global_step
        warm_steps = max(0, min(WARM_STEPS, steps_left - TRACED_STEPS))
        self._starts_after = trainer.global_step + warm_steps
        self.after_step(trainer.global_step)

    def after_step(self, step: int) -> None:
        if self.use and step == self._starts_after and self.trainer.is_global_zero:
            self._profiler = torch.profiler.profile(record_shapes=True)
            self._profiler.start()
        elif step == self._starts_after + TRACED_STEPS:
            self._write()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop()

    def _stop(self) -> torch.profiler.profile | None:
        profiler = self._profiler
        self._profiler = None
        if profiler:
            profiler.stop()
        return profiler

    def _write(self) -> None:
        profiler = self._stop()
        if profiler is None:
            return
        path = self.solver.run.trace
        with atomic(path) as partial:
            profiler.export_chrome_trace(str(partial))
        console.info(f"Wrote the profiler's trace to {path}. Perfetto and chrome://tracing open it.")
