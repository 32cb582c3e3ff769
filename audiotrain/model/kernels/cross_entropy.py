"""Cross-entropy straight from the final states."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

UNSCORED = -100


def cross_entropy(states: Tensor, heads: Tensor, targets: Tensor) -> Tensor:
    """The sum over [N, K] targets, from [N, D] states and [K * size, D] heads."""
    if states.is_cpu and not torch.is_autocast_enabled("cpu") and torch.is_grad_enabled():
        return _OneCodebookAtATime.apply(states, heads, targets)
    logits = F.linear(states, heads).view(targets.numel(), -1).float()
    return F.cross_entropy(logits, targets.flatten(), ignore_index=UNSCORED, reduction="sum")


class _OneCodebookAtATime(torch.autograd.Function):
    """Makes the gradients while each piece of the logits is still in the CPU's cache, and keeps no logits."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, heads: Tensor, targets: Tensor) -> Tensor:
        size = len(heads) // targets.shape[1]
        loss, to_states, to_heads = states.new_zeros(()), torch.zeros_like(states), torch.zeros_like(heads)
        rows = max(256, (1 << 21) // size)
        room = states.new_empty(min(rows, len(states)), size)
        for some, wanted, to_some in zip(states.split(rows), targets.split(rows), to_states.split(rows), strict=True):
            for head, to_head, ids in zip(heads.split(size), to_heads.split(size), wanted.split(1, 1), strict=True):
                scored, ids = ids != UNSCORED, ids.clamp(min=0)
                bits = room[: len(some)].addmm_(some, head.T, beta=0, alpha=math.log2(math.e))  # exp2 is the faster.
                picked = bits.sub_(bits.amax(1, keepdim=True)).gather(1, ids)
                total = bits.exp2_().sum(1, keepdim=True)
                loss += ((total.log2() - picked) * scored).sum() * math.log(2)
                # Dividing by the total is left to the narrow matrices.
                errors, scale = bits.scatter_add_(1, ids, -total), scored / total
                to_some.addcmul_(errors @ head, scale)
                if ctx.needs_input_grad[1]:
                    to_head.addmm_(errors.T, some * scale)
        ctx.save_for_backward(to_states, to_heads)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, Tensor | None, None]:
        to_states, to_heads = ctx.saved_tensors
        return to_states * scale, to_heads * scale if ctx.needs_input_grad[1] else None, None
