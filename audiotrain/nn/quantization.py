"""Generating with smaller weights. A decoding step reads every weight once, so their size sets its speed."""

import torch
from torch import Tensor, nn

from audiotrain.nn.kernels.linear import dequantise, int8_linear
from audiotrain.nn.lm import LanguageModel
from audiotrain.utils.errors import UserError

PRECISIONS = ("float32", "bfloat16", "int8")
INT8_MAX = 127


class Int8Linear(nn.Module):
    """Weights rounded to 8 bits, with a scale for each output. Inputs are not quantised, since theirs have outliers."""

    rounded: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        scales = (weight.abs().amax(1) / INT8_MAX).clamp(min=1e-12).bfloat16()
        rounded = (weight / scales[:, None]).round().clamp(-INT8_MAX, INT8_MAX)
        self.register_buffer("scales", scales)
        self.register_buffer("rounded", rounded.to(torch.int8))

    @property
    def weight(self) -> Tensor:
        return dequantise(self.rounded, self.scales)

    def forward(self, x: Tensor) -> Tensor:
        return int8_linear(x, self.rounded, self.scales)


def set_precision(lm: LanguageModel, precision: str) -> None:
    """Convert a float32 model in place."""
    if precision not in PRECISIONS:
        raise UserError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision}.")
    if precision == "bfloat16":
        lm.to(torch.bfloat16)
    elif precision == "int8":
        _quantise(lm)


def _quantise(lm: LanguageModel) -> None:
    if not lm.embedding.weight.is_cpu:
        raise UserError("int8 is for generating on a CPU. On a GPU use bfloat16, or add --device cpu.")
    for name, layer in list(lm.named_modules()):
        if isinstance(layer, nn.Linear) and layer.bias is None:
            lm.set_submodule(name, Int8Linear(layer.weight.detach()))
