"""LoRA: frozen matrices, each with a trained change of low rank beside it."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class LoraLinear(nn.Module):
    """Takes over a bias-free layer's `weight` under the same name, so stored models keep their names."""

    def __init__(self, weight: nn.Parameter, rank: int, alpha: float) -> None:
        super().__init__()
        self.weight, self.scale = weight, alpha / rank
        outputs, inputs = weight.shape
        self.lora_in = nn.Parameter(weight.new_empty(rank, inputs).normal_(std=(3 * inputs) ** -0.5))
        self.lora_out = nn.Parameter(weight.new_zeros(outputs, rank))  # So that training starts from the base.

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight) + F.linear(F.linear(x, self.lora_in) * self.scale, self.lora_out)


def add_lora(blocks: nn.Module, rank: int, alpha: float) -> None:
    for name, layer in list(blocks.named_modules()):
        if isinstance(layer, nn.Linear):
            blocks.set_submodule(name, LoraLinear(layer.weight, rank, alpha))  # type: ignore[arg-type]


@torch.no_grad()
def merge_lora(model: nn.Module) -> None:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, LoraLinear):
            plain = nn.Linear(*layer.weight.shape[::-1], bias=False, device="meta")  # type: ignore[misc]
            plain.weight = nn.Parameter(layer.weight.addmm(layer.lora_out, layer.lora_in, alpha=layer.scale))
            model.set_submodule(name, plain)
