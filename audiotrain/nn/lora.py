"""LoRA: frozen matrices, each with a trained change of low rank beside it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class LoraLinear(nn.Module):
    """Takes over a bias-free layer's `weight` under the same name, so stored models keep their names."""

    def __init__(self, weight: nn.Parameter, rank: int, alpha: float) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        self.weight = weight
        self.scale = alpha / rank
        default_std = (3 * inputs) ** -0.5  # That of a new `nn.Linear`.
        self.lora_in = nn.Parameter(weight.new_empty(rank, inputs).normal_(std=default_std))
        self.lora_out = nn.Parameter(weight.new_zeros(outputs, rank))  # So that training starts from the base.

    def forward(self, x: Tensor) -> Tensor:
        is_narrowed = self.weight.dtype != self.lora_in.dtype
        base = _NarrowProduct.apply(x, self.weight) if is_narrowed else F.linear(x, self.weight)
        low_rank = F.linear(x, self.lora_in) * self.scale
        return base + F.linear(low_rank, self.lora_out)

    @torch.no_grad()
    def merged(self) -> nn.Linear:
        """A plain layer that computes the same."""
        outputs, inputs = self.weight.shape
        layer = nn.Linear(inputs, outputs, bias=False, device="meta")
        base = self.weight.to(self.lora_in.dtype)
        layer.weight = nn.Parameter(base.addmm(self.lora_out, self.lora_in, alpha=self.scale))
        return layer


class _NarrowProduct(torch.autograd.Function):
    """`F.linear` with a frozen bfloat16 weight. Autograd would keep its wider copy until the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        is_autocast = torch.is_autocast_enabled(x.device.type)
        return F.linear(x, weight if is_autocast else weight.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        (weight,) = ctx.saved_tensors
        return grad_output @ weight.to(grad_output.dtype), None


def add_lora(blocks: nn.Module, rank: int, alpha: float) -> None:
    """Replace every linear layer by a `LoraLinear`. The caller freezes the base."""
    for name, layer in list(blocks.named_modules()):
        if isinstance(layer, nn.Linear):
            blocks.set_submodule(name, LoraLinear(layer.weight, rank, alpha))  # type: ignore[arg-type]


def narrow_lora_base(model: nn.Module) -> None:
    """Hold the frozen matrices in bfloat16, as autocast would round them in every step."""
    for layer in model.modules():
        if isinstance(layer, LoraLinear):
            layer.weight.data = layer.weight.data.bfloat16()


def merge_lora(model: nn.Module) -> None:
    """Replace every `LoraLinear` by a plain layer."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, LoraLinear):
            model.set_submodule(name, layer.merged())
