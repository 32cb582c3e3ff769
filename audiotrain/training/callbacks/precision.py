"""Mixed precision."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision

from audiotrain import console
from audiotrain.errors import UserError

LIGHTNING_NAMES = {"float32": "32-true", "bfloat16": "bf16-mixed", "float16": "16-mixed"}


class Precision(Callback):
    """Autocast for the forward pass, with loss scaling under float16. Weights stay float32."""

    def __init__(self, autocast: bool = True, dtype: str = "auto") -> None:
        self.dtype = dtype if autocast else "float32"

    def choose(self, device: torch.device, trainer_precision: str | int | None = None) -> None:
        """Settle on what the device can do."""
        gpu = device.type == "cuda"
        bfloat16 = gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        if trainer_precision is not None:
            names = {name: dtype for dtype, full in LIGHTNING_NAMES.items() for name in (full, full.split("-")[0])}
            asked = names.get(str(trainer_precision))
            if asked is None or self.dtype not in ("auto", asked):
                raise UserError(
                    f"trainer.precision={trainer_precision} conflicts with autocast and autocast_dtype, "
                    f"which give {self.dtype}. Set only those two."
                )
            self.dtype = asked
        if self.dtype == "auto":
            self.dtype = "bfloat16" if bfloat16 else "float16" if gpu else "float32"
        elif self.dtype == "float16" and not gpu:
            console.note("autocast_dtype=float16 needs a GPU, so training is in float32.")
            self.dtype = "float32"
        elif self.dtype == "bfloat16" and gpu and not bfloat16:
            console.note("this GPU has no bfloat16, so training is in float16.")
            self.dtype = "float16"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.dtype in ("bfloat16", "float16"):
            name = LIGHTNING_NAMES[self.dtype]
            trainer.strategy.precision_plugin = MixedPrecision(name, trainer.strategy.root_device.type)  # type: ignore[arg-type]
