"""Cross-entropy straight from the final states."""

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
        rows = max(256, (1 << 20) // size)
        for some, wanted, to_some in zip(states.split(rows), targets.split(rows), to_states.split(rows), strict=True):
            for head, to_head, ids in zip(heads.split(size), to_heads.split(size), wanted.split(1, 1), strict=True):
                scored, ids = ids != UNSCORED, ids.clamp(min=0)
                logits = some @ head.T
                errors = logits.softmax(1)
                best = logits.amax(1, keepdim=True)
                # The largest chance never underflows, so the normaliser is read from it.
                loss += ((best - errors.amax(1, keepdim=True).log() - logits.gather(1, ids)) * scored).sum()
                errors.scatter_add_(1, ids, -scored.to(errors.dtype))
                to_some.addcmul_(errors @ head, scored)
                if ctx.needs_input_grad[1]:
                    to_head.addmm_(errors.T, some * scored)
        ctx.save_for_backward(to_states, to_heads)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, Tensor | None, None]:
        to_states, to_heads = ctx.saved_tensors
        return to_states * scale, to_heads * scale if ctx.needs_input_grad[1] else None, None
