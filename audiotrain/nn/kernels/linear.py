"""Linear layers on the few rows of a decoding step, where the time goes to reading the weights."""

import math
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

MAX_STRIPS = 16
MAX_STRIP_ROWS = 8
MAX_INT8_ROWS = 16
INT8_ALIGNMENT = 32


@cache
def is_amd() -> bool:
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def small_batch_linear(layer: nn.Module) -> Callable[[Tensor], Tensor]:
    """A layer without a bias, as a function on [B, D] that bypasses its hooks and gives it no gradient.

    For a few rows on an AMD processor, `F.linear` leaves threads idle and takes up to three times as long as reading
    the weights does. So there the matrix is cut into strips, which are multiplied as a batch. On Intel's it is the
    other way round. The maker decides and not a timing, so that a machine always rounds alike.
    """
    if not isinstance(layer, nn.Linear) or not layer.weight.is_cpu or layer.weight.dtype != torch.float32:
        return layer.forward
    if not is_amd():
        return partial(torch.mm, mat2=layer.weight.detach().T)
    strip_count = math.gcd(layer.out_features, MAX_STRIPS)
    strips = layer.weight.detach().unflatten(0, (strip_count, -1))

    def linear(x: Tensor) -> Tensor:
        rows = x.shape[0]
        if rows > MAX_STRIP_ROWS:
            return layer.forward(x)
        products = torch.bmm(strips, x.T.expand(strip_count, -1, -1))
        return products.view(-1, rows).T.contiguous()

    return linear


def int8_linear(x: Tensor, rounded: Tensor, scales: Tensor) -> Tensor:
    """`F.linear` with [outputs, D] int8 weights, and a bfloat16 scale for each output."""
    width = x.shape[-1]
    # The kernel is for a few rows of aligned width.
    if x.numel() > MAX_INT8_ROWS * width or width % INT8_ALIGNMENT:
        return F.linear(x, dequantise(rounded, scales))
    rows = x.reshape(-1, width).to(torch.bfloat16, memory_format=torch.contiguous_format)
    products = torch._weight_int8pack_mm(rows, rounded, scales)
    return products.float().view(*x.shape[:-1], -1)


def dequantise(rounded: Tensor, scales: Tensor) -> Tensor:
    return rounded * scales[:, None].float()
