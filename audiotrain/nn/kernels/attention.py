"""Attention: PyTorch's fused kernel, or a way with less arithmetic where arithmetic is the limit."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

QUERY_BLOCK = 64  # Queries at once.
# Up to here torch's fused kernel computes the masked half too. Beyond, the weights that are kept grow large.
MAX_BLOCKWISE_STEPS = 512


def causal_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """On [B, heads, T, head width]. There is a query for every key, or else one query, for the last."""
    steps = queries.shape[2]
    if is_cpu_training(queries) and steps == keys.shape[2] and steps <= MAX_BLOCKWISE_STEPS:
        return BlockwiseCausalAttention.apply(queries, keys, values)
    if steps == 1:  # A branch, because under torch.compile the comparison is no bool that could be passed on.
        return F.scaled_dot_product_attention(queries, keys, values)
    return F.scaled_dot_product_attention(queries, keys, values, is_causal=True)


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
    is_linear = position_queries is None and type(to_queries) is nn.Linear
    if is_cpu_training(x) and is_short and is_linear:
        return folded_cross_attention(x, keys, values, mask, to_queries.weight, to_output.weight)  # type: ignore[arg-type]

    queries = to_queries(x).unflatten(-1, (heads, width)).transpose(1, 2)
    if position_queries is not None:
        queries = position_queries(queries)
    attended = F.scaled_dot_product_attention(queries, keys, values, mask[:, None, None])
    return to_output(attended.transpose(1, 2).flatten(2))


def is_cpu_training(x: Tensor) -> bool:
    """Whether this is uncompiled training in float32 on a CPU, where arithmetic is the limit."""
    if not x.is_cpu or not torch.is_grad_enabled():
        return False
    return x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu") and not torch.compiler.is_compiling()


class BlockwiseCausalAttention(torch.autograd.Function):
    """Each block of queries meets only the keys up to its end, and keeps its weights for the backward pass."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows, heads, steps, width = q.shape
        q = q.reshape(rows * heads, steps, width)
        k = k.reshape(q.shape)
        v = v.reshape(q.shape)
        future = q.new_full((steps, steps), -math.inf).triu_(1)
        # Laid out so that merging the heads needs no copy.
        attended = q.new_empty(rows, steps, heads, width).transpose(1, 2)
        block_weights = []
        for block, visible in _blocks(steps):
            scores = torch.baddbmm(future[block, visible], q[:, block], k[:, visible].mT, alpha=width**-0.5)
            weights = scores.softmax(-1)
            attended[:, :, block] = (weights @ v[:, visible]).unflatten(0, (rows, heads))
            block_weights.append(weights)
        ctx.save_for_backward(q, k, v, attended, *block_weights)
        return attended

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, ...]:
        q, k, v, attended, *block_weights = ctx.saved_tensors
        _, steps, width = q.shape
        scale = width**-0.5
        grad_attended = grad_output.reshape(q.shape)
        # The softmax's gradient is each weight's, less their weighted mean.
        mean_grad_weights = (grad_output * attended).sum(-1, keepdim=True).flatten(0, 1)
        grad_q = q.new_empty(q.shape)
        grad_k = q.new_zeros(q.shape)
        grad_v = q.new_zeros(q.shape)
        for (block, visible), weights in zip(_blocks(steps), block_weights, strict=True):
            grad_v[:, visible] += weights.mT @ grad_attended[:, block]
            grad_weights = grad_attended[:, block] @ v[:, visible].mT
            grad_scores = grad_weights.sub_(mean_grad_weights[:, block]).mul_(weights)
            torch.mul(grad_scores @ k[:, visible], scale, out=grad_q[:, block])
            grad_k[:, visible].add_(grad_scores.mT @ q[:, block], alpha=scale)
        return tuple(grad.view(grad_output.shape) for grad in (grad_q, grad_k, grad_v))


def _blocks(steps: int) -> list[tuple[slice, slice]]:
    """Each block of queries, and the keys that it can see."""
    starts = range(0, steps, QUERY_BLOCK)
    return [(slice(start, start + QUERY_BLOCK), slice(start + QUERY_BLOCK)) for start in starts]


def folded_cross_attention(
    x: Tensor, k: Tensor, v: Tensor, mask: Tensor, to_queries: Tensor, to_output: Tensor
) -> Tensor:
    """Cross-attention with both [D, D] projections moved onto the text, which is far shorter than [B, T, D]."""
    _, heads, text_length, _ = k.shape
    keys, values = fold_projections(k, v, to_queries, to_output)
    scores = (keys @ x.mT).unflatten(1, (heads, text_length))
    weights = scores.masked_fill(~mask[:, None, :, None], -math.inf).softmax(2)
    return weights.flatten(1, 2).mT @ values


def fold_projections(k: Tensor, v: Tensor, to_queries: Tensor, to_output: Tensor) -> tuple[Tensor, Tensor]:
    """[B, heads, S, head width] keys and values as [B, heads * S, D], with the query and output matrices taken in."""
    _, heads, _, width = k.shape
    keys = torch.einsum("bhsw,hwd->bhsd", k * width**-0.5, to_queries.unflatten(0, (heads, width)))
    values = torch.einsum("bhsw,dhw->bhsd", v, to_output.unflatten(1, (heads, width)))
    return keys.flatten(1, 2), values.flatten(1, 2)
