"""Faster ways to compute cross-attention and the voice model's loss when training on a CPU.

Each sits behind one function, which chooses between it and PyTorch's plain operation. Tests hold the two equal.
A kernel stays only if `benchmarks/kernel_ablation.py` shows that it saves 5% of a step.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional as F

UNSCORED = -100
LOWEST_LOGIT = -60.0  # In base 2, below the highest. Any lower adds nothing, and makes slow denormal numbers.

_is_plain = False


@contextmanager
def plain_kernels() -> Iterator[None]:
    """Train with PyTorch's own operations during the block. `doctor` compares the kernels here with those."""
    global _is_plain
    _is_plain = True
    try:
        yield
    finally:
        _is_plain = False


def cross_attention(
    x: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    to_queries: nn.Module,
    to_output: nn.Module,
    position_queries: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """[B, T, D] attends to [B, heads, S, head width] keys and values, where the [B, S] `mask` is True.

    `to_queries` and `to_output` are the layers before and after. `position_queries` is applied to the queries.
    """
    _, heads, text_length, width = keys.shape
    # A longer text saves nothing by folding, and rotations and LoRA come between the matrices.
    is_short = text_length <= min(width / 2, x.shape[1] / 4)
    may_fold = is_cpu_training(x) and is_short and position_queries is None
    if may_fold and is_plain_linear(to_queries) and is_plain_linear(to_output):
        return folded_cross_attention(x, keys, values, mask, to_queries.weight, to_output.weight)

    queries = to_queries(x).unflatten(-1, (heads, width)).transpose(1, 2)
    if position_queries is not None:
        queries = position_queries(queries)
    attended = F.scaled_dot_product_attention(queries, keys, values, mask[:, None, None])
    return to_output(attended.transpose(1, 2).flatten(2))


def is_plain_linear(layer: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether a layer does nothing but multiply by its `weight`."""
    return type(layer) is nn.Linear and layer.bias is None


def is_cpu_training(x: Tensor) -> bool:
    """Whether this is uncompiled training in float32 on a CPU, where arithmetic is the limit."""
    if _is_plain or not x.is_cpu or not torch.is_grad_enabled():
        return False
    return x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu") and not torch.compiler.is_compiling()


def folded_cross_attention(
    x: Tensor, k: Tensor, v: Tensor, mask: Tensor, to_queries: Tensor, to_output: Tensor
) -> Tensor:
    """Cross-attention with both [D, D] projections moved onto the text, which is far shorter than [B, T, D]."""
    _, heads, text_length, width = k.shape
    keys = torch.einsum("bhsw,hwd->bhsd", k * width**-0.5, to_queries.unflatten(0, (heads, width))).flatten(1, 2)
    values = torch.einsum("bhsw,dhw->bhsd", v, to_output.unflatten(1, (heads, width))).flatten(1, 2)
    scores = (keys @ x.mT).unflatten(1, (heads, text_length))
    weights = scores.masked_fill(~mask[:, None, :, None], -math.inf).softmax(2)
    return weights.flatten(1, 2).mT @ values


def code_cross_entropy(queries: Tensor, keys: Tensor, targets: Tensor) -> Tensor:
    """The sum over [K, N] targets, from [K, N, D] queries and [K, size, D] keys, which get no gradient."""
    if not _is_plain and queries.is_cpu and torch.is_grad_enabled():
        return _CodebookAtATime.apply(queries, keys, targets)
    logits = (queries @ keys.mT).flatten(0, 1)
    return F.cross_entropy(logits, targets.flatten(), ignore_index=UNSCORED, reduction="sum")


class _CodebookAtATime(torch.autograd.Function):
    """A query's gradient is the expected key less the target's, so no logits are kept, and each stays in the cache."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, targets: Tensor) -> Tensor:
        is_scored = (targets != UNSCORED)[..., None]
        target_keys = keys.gather(1, targets.clamp(min=0)[..., None].expand_as(queries))
        expected_keys = torch.empty_like(target_keys)
        log_totals = queries.new_empty(*targets.shape, 1)
        buffer = queries.new_empty(queries.shape[1], keys.shape[1])
        for codebook, codebook_keys in enumerate(keys):
            # In base 2, because exp2 is faster than exp.
            logits = buffer.addmm_(queries[codebook], codebook_keys.T, beta=0, alpha=math.log2(math.e))
            highest = logits.amax(1, keepdim=True)
            exponentials = logits.sub_(highest).clamp_(min=LOWEST_LOGIT).exp2_()
            totals = exponentials.sum(1, keepdim=True)
            expected_keys[codebook] = exponentials @ codebook_keys / totals
            log_totals[codebook] = (totals.log2() + highest) * math.log(2)
        ctx.save_for_backward((expected_keys - target_keys) * is_scored)
        target_logits = (queries * target_keys).sum(2, keepdim=True)
        return ((log_totals - target_logits) * is_scored).sum()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * grad_loss, None, None
