"""An exponential moving average of the trainable weights."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from audiotrain import console
from audiotrain.training.callbacks.base import StepCallback
from audiotrain.training.sharding import gathered, joined_like, local, spread_like, unsharded


class EMA(StepCallback):
    """Kept apart from the model's state, so raw and averaged weights cannot be saved in each other's place."""

    def __init__(self, use: bool = True, decay: float | None = 0.99, updates: int = 10, device: str = "auto") -> None:
        self.use, self.decay, self.updates, self.device = use and decay is not None, decay or 0.0, updates, device
        self.average: dict[str, Tensor] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.use:
            return
        if self.device == "cuda" and pl_module.device.type != "cuda":
            console.note("optim.ema.device=cuda needs a GPU, so the average is kept on the CPU.")
        device = "cpu" if self.device == "cpu" else pl_module.device
        self.average = {
            name: local(spread_like(self.average[name], weight) if name in self.average else weight).to(
                device, copy=True
            )
            for name, weight in self.solver.model.trainable().items()
        }

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        if not self.use or (step > self.updates and step % self.updates):
            return
        # The decay warms up from 0, or a short run would be mostly its starting weights.
        earlier = max(step // self.updates - 1, 0)
        decay = min(self.decay, earlier / (earlier + 9))
        averages = list(self.average.values())
        weights = [local(weight).to(averages[0].device) for weight in self.solver.model.trainable().values()]
        torch._foreach_lerp_(averages, weights, 1 - decay)

    @torch.no_grad()
    def swap(self) -> None:
        weights = self.solver.model.trainable()
        for name, average in self.average.items():
            held = local(weights[name]).clone()
            local(weights[name]).copy_(average)
            average.copy_(held)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        weights = self.solver.model.trainable()
        checkpoint["ema"] = {name: gathered(joined_like(part, weights[name])) for name, part in self.average.items()}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.average = checkpoint.get("ema", {}) if self.use else {}


@contextmanager
def evaluating(callback: StepCallback) -> Iterator[None]:
    """The model as it would be exported: averaged weights if there are any, and no dropout or gradients."""
    averages = [other for other in callback.trainer.callbacks if isinstance(other, EMA)]  # type: ignore[attr-defined]
    for ema in averages:
        ema.swap()
    callback.solver.eval()
    try:
        with torch.no_grad(), unsharded(callback.solver), _uncompiled(callback.solver):
            yield
    finally:
        callback.solver.train()
        for ema in averages:
            ema.swap()


def _uncompiled(model: torch.nn.Module) -> AbstractContextManager[Any]:
    """Every length that decoding passes through would be compiled anew."""
    compiled = any(part._compiled_call_impl for part in model.modules())
    return torch.compiler.set_stance("force_eager") if compiled else nullcontext()
