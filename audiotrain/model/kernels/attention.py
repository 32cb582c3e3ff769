"""Attention with less arithmetic, for training in float32 on a CPU, where arithmetic is the limit."""

import math
from typing import Any

import torch
from torch import Tensor

BLOCK = 64  # Queries at once.
LONGEST = 512  # Up to here torch's fused kernel computes the masked half too. Beyond, kept weights grow large.


def suits(x: Tensor) -> bool:
    plain = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu") and not torch.compiler.is_compiling()
    return x.is_cpu and torch.is_grad_enabled() and plain


class Causal(torch.autograd.Function):
    """On [B, heads, T, width]. Each block of queries meets only the keys up to its end, and keeps its weights."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows, heads, steps, width = q.shape
        q, k, v = (x.reshape(rows * heads, steps, width) for x in (q, k, v))
        future = q.new_full((steps, steps), -math.inf).triu_(1)
        attended, weights = q.new_empty(rows, steps, heads, width).transpose(1, 2), []
        for start in range(0, steps, BLOCK):
            own, seen = slice(start, start + BLOCK), slice(start + BLOCK)
            scores = torch.baddbmm(future[own, seen], q[:, own], k[:, seen].mT, alpha=width**-0.5)
            weights.append(scores.softmax(-1))
            attended[:, :, own] = (weights[-1] @ v[:, seen]).unflatten(0, (rows, heads))
        ctx.save_for_backward(q, k, v, attended, *weights)
        return attended

    @staticmethod
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor, ...]:
        q, k, v, attended, *blocks = ctx.saved_tensors
        flat, scale = given.reshape(q.shape), q.shape[2] ** -0.5
        shared = (given * attended).sum(-1, keepdim=True).flatten(0, 1)  # The softmax's gradient loses this.
        to_q, to_k, to_v = q.new_empty(q.shape), q.new_zeros(q.shape), q.new_zeros(q.shape)
        for start, weights in zip(range(0, q.shape[1], BLOCK), blocks, strict=True):
            own, seen = slice(start, start + BLOCK), slice(start + BLOCK)
            to_v[:, seen] += weights.mT @ flat[:, own]
            to_scores = (flat[:, own] @ v[:, seen].mT).sub_(shared[:, own]).mul_(weights)
            torch.mul(to_scores @ k[:, seen], scale, out=to_q[:, own])
            to_k[:, seen].add_(to_scores.mT @ q[:, own], alpha=scale)
        return tuple(x.view(given.shape) for x in (to_q, to_k, to_v))


def folded(k: Tensor, v: Tensor, to_queries: Tensor, to_output: Tensor) -> tuple[Tensor, Tensor]:
    """[B, heads, S, width] keys and values as [B, heads * S, D], with the query and output matrices taken in."""
    _, heads, _, width = k.shape
    keys = torch.einsum("bhsw,hwd->bhsd", k * width**-0.5, to_queries.unflatten(0, (heads, width)))
    values = torch.einsum("bhsw,dhw->bhsd", v, to_output.unflatten(1, (heads, width)))
    return keys.flatten(1, 2), values.flatten(1, 2)


def across_short_text(x: Tensor, k: Tensor, v: Tensor, mask: Tensor, to_queries: Tensor, to_output: Tensor) -> Tensor:
    """Cross-attention with both [D, D] projections moved onto the text, which is far shorter than [B, T, D]."""
    keys, values = folded(k, v, to_queries, to_output)
    scores = (keys @ x.mT).unflatten(1, k.shape[1:3]).masked_fill(~mask[:, None, :, None], -math.inf)
    return scores.softmax(2).flatten(1, 2).mT @ values
