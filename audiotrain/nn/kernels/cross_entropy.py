"""Cross-entropy straight from the final states."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

UNSCORED = -100
LOGITS_PER_CHUNK = 1 << 21  # What stays in the CPU's cache.
MIN_CHUNK_ROWS = 256


def cross_entropy(states: Tensor, heads: Tensor, targets: Tensor) -> Tensor:
    """The sum over [N, K] targets, from [N, D] states and [K * size, D] heads."""
    if states.is_cpu and torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu"):
        return _ChunkedCrossEntropy.apply(states, heads, targets)
    logits = F.linear(states, heads).view(targets.numel(), -1).float()
    return F.cross_entropy(logits, targets.flatten(), ignore_index=UNSCORED, reduction="sum")


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Makes the gradients while each chunk of one codebook's logits is in the CPU's cache, and keeps no logits."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, heads: Tensor, targets: Tensor) -> Tensor:
        codebooks = targets.shape[1]
        size = len(heads) // codebooks
        chunk_rows = max(MIN_CHUNK_ROWS, LOGITS_PER_CHUNK // size)
        loss = states.new_zeros(())
        grad_states = torch.zeros_like(states)
        grad_heads = torch.zeros_like(heads)
        buffer = states.new_empty(min(chunk_rows, len(states)), size)

        for start in range(0, len(states), chunk_rows):
            rows = slice(start, start + chunk_rows)
            chunk = states[rows]
            for codebook in range(codebooks):
                head = slice(codebook * size, (codebook + 1) * size)
                chunk_loss, errors, scale = _score(chunk, heads[head], targets[rows, codebook, None], buffer)
                loss += chunk_loss
                grad_states[rows].addcmul_(errors @ heads[head], scale)
                if ctx.needs_input_grad[1]:
                    grad_heads[head].addmm_(errors.T, chunk * scale)

        ctx.save_for_backward(grad_states, grad_heads)
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor, Tensor | None, None]:
        grad_states, grad_heads = ctx.saved_tensors
        if not ctx.needs_input_grad[1]:
            return grad_states * grad_loss, None, None
        return grad_states * grad_loss, grad_heads * grad_loss, None


def _score(states: Tensor, head: Tensor, targets: Tensor, buffer: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The loss for [N, 1] targets, and the logits' gradient as [N, size] errors times an [N, 1] scale.

    The errors live in `buffer`. The scale is left to the caller, whose matrices are narrower.
    """
    is_scored = targets != UNSCORED
    targets = targets.clamp(min=0)
    # In base 2, because exp2 is faster than exp.
    logits = buffer[: len(states)].addmm_(states, head.T, beta=0, alpha=math.log2(math.e))
    logits.sub_(logits.amax(1, keepdim=True))
    target_logits = logits.gather(1, targets)
    exponentials = logits.exp2_()
    totals = exponentials.sum(1, keepdim=True)
    loss = ((totals.log2() - target_logits) * is_scored).sum() * math.log(2)
    errors = exponentials.scatter_add_(1, targets, -totals)
    return loss, errors, is_scored / totals
