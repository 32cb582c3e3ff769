"""LoRA: frozen matrices, each with a trained low-rank update beside it."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class LoraLinear(nn.Module):
    """Takes over a linear layer's `weight` and `bias` under the same names, so that stored models keep their names."""

    def __init__(self, layer: nn.Linear, rank: int, alpha: float) -> None:
        super().__init__()
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self.weight = layer.weight
        self.bias = layer.bias
        self.scale = alpha / rank
        default_std = (3 * layer.in_features) ** -0.5  # That of a new `nn.Linear`.
        self.lora_in = nn.Parameter(layer.weight.new_empty(rank, layer.in_features).normal_(std=default_std))
        self.lora_out = nn.Parameter(layer.weight.new_zeros(layer.out_features, rank))  # Training starts from the base.

    def forward(self, x: Tensor) -> Tensor:
        is_narrowed = self.weight.dtype != self.lora_in.dtype
        base = _NarrowProduct.apply(x, self.weight) if is_narrowed else F.linear(x, self.weight)
        low_rank = F.linear(x, self.lora_in) * self.scale
        return base + F.linear(low_rank, self.lora_out, self.bias)

    @torch.no_grad()
    def merged(self) -> nn.Linear:
        """A plain layer that computes the same."""
        layer = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        base = self.weight.to(self.lora_in.dtype)
        layer.weight = nn.Parameter(base.addmm(self.lora_out, self.lora_in, alpha=self.scale))
        if self.bias is not None:
            layer.bias = nn.Parameter(self.bias)
        return layer


class _NarrowProduct(torch.autograd.Function):
    """`F.linear` with a frozen bfloat16 weight. Autograd would keep a float32 copy of it until the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        is_autocast = torch.is_autocast_enabled(x.device.type)
        return F.linear(x, weight if is_autocast else weight.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        (weight,) = ctx.saved_tensors
        return grad_output @ weight.to(grad_output.dtype), None


def add_lora(model: nn.Module, frozen: Container[str], rank: int, alpha: float) -> None:
    """Adapt each plain linear layer in the language model's blocks whose weight is named in `frozen`.

    So a layer that is new in a fine-tune trains in full. The caller freezes the base weights.
    """
    for name, layer in list(model.named_modules()):
        if name.startswith("lm.transformer.blocks.") and type(layer) is nn.Linear and f"{name}.weight" in frozen:
            model.set_submodule(name, LoraLinear(layer, rank, alpha))


def narrow_lora_base(model: nn.Module) -> None:
    """Hold the frozen matrices in bfloat16, to which autocast would round them in every step anyway."""
    for layer in model.modules():
        if isinstance(layer, LoraLinear):
            layer.weight.data = layer.weight.data.bfloat16()


def merge_lora(model: nn.Module) -> None:
    """Replace every `LoraLinear` by a plain layer."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, LoraLinear):
            model.set_submodule(name, layer.merged())
