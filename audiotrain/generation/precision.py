"""Generating with smaller weights. A decoding step reads every weight once, so their size sets its speed."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain.errors import UserError
from audiotrain.model.lm import LanguageModel

PRECISIONS = ("float32", "bfloat16", "int8")
FEW_ROWS = 16


class Int8Linear(nn.Module):
    """Weights rounded to 8 bits, with a scale for each output. Inputs are not quantised, since theirs have outliers."""

    rounded: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        scales = (weight.abs().amax(1) / 127).clamp(min=1e-12).bfloat16()
        self.register_buffer("scales", scales)
        self.register_buffer("rounded", (weight / scales[:, None]).round().clamp(-127, 127).to(torch.int8))

    @property
    def weight(self) -> Tensor:
        return self.rounded * self.scales[:, None].float()

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() > FEW_ROWS * x.shape[-1] or x.shape[-1] % 32:  # The kernel is for a few rows of aligned width.
            return F.linear(x, self.weight)
        rows = x.reshape(-1, x.shape[-1]).to(torch.bfloat16, memory_format=torch.contiguous_format)
        return torch._weight_int8pack_mm(rows, self.rounded, self.scales).float().view(*x.shape[:-1], -1)


def set_precision(lm: LanguageModel, precision: str) -> None:
    if precision not in PRECISIONS:
        raise UserError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision}.")
    if precision == "bfloat16":
        lm.to(torch.bfloat16)
    if precision == "int8":
        if not lm.embedding.weight.is_cpu:
            raise UserError("int8 is for generating on a CPU. On a GPU use bfloat16, or add --device cpu.")
        for name, layer in list(lm.named_modules()):
            if isinstance(layer, nn.Linear) and layer.bias is None:
                lm.set_submodule(name, Int8Linear(layer.weight.detach()))
