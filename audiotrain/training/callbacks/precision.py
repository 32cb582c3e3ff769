"""Mixed precision."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision

from audiotrain.config.values import AutocastDtype, Flag
from audiotrain.utils import console
from audiotrain.utils.errors import UserError

LIGHTNING_NAMES = {"float32": "32-true", "bfloat16": "bf16-mixed", "float16": "16-mixed"}


class Precision(Callback):
    """Autocast for the forward pass, with loss scaling under float16. Weights stay float32."""

    def __init__(self, autocast: Flag = True, dtype: AutocastDtype = "auto") -> None:
        self.dtype: str = dtype if autocast else "float32"
        self._wanted: str = self.dtype
        self._chosen_for: torch.device | None = None

    def choose(self, device: torch.device, trainer_precision: str | int | None = None) -> None:
        """Settle `dtype` on what the device can do."""
        if trainer_precision is not None:
            self._wanted = self._agreeing_with(trainer_precision)
        self.dtype = _possible_dtype(self._wanted, device)
        self._chosen_for = device

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.precision != LIGHTNING_NAMES["float32"]:
            return  # A Trainer of the user's own has chosen.
        device = trainer.strategy.root_device
        if device != self._chosen_for:
            self.choose(device)
        if self.dtype != "float32":
            trainer.strategy.precision_plugin = MixedPrecision(LIGHTNING_NAMES[self.dtype], device.type)  # type: ignore[arg-type]

    def _agreeing_with(self, trainer_precision: str | int) -> str:
        for dtype, name in LIGHTNING_NAMES.items():
            short_name = name.partition("-")[0]
            if str(trainer_precision) in (name, short_name) and self._wanted in ("auto", dtype):
                return dtype
        raise UserError(
            f"trainer.precision={trainer_precision} conflicts with autocast and autocast_dtype, "
            f"which give {self._wanted}. Set only those two."
        )


def _possible_dtype(wanted: str, device: torch.device) -> str:
    if device.type != "cuda":
        if wanted == "float16":
            console.warn("autocast_dtype=float16 needs a GPU, so training is in float32.")
        return "bfloat16" if wanted == "bfloat16" else "float32"
    if wanted in ("float32", "float16"):
        return wanted
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return "bfloat16"
    if wanted == "bfloat16":
        console.warn("this GPU has no bfloat16, so training is in float16.")
    return "float16"
