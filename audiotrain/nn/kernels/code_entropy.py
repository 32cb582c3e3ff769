"""Cross-entropy where the logits are products of narrow queries with fixed keys."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from audiotrain.nn.kernels.cross_entropy import UNSCORED

LOWEST_LOGIT = -60.0  # In base 2, below the highest. Any lower adds nothing, and makes slow denormal numbers.


def code_cross_entropy(queries: Tensor, keys: Tensor, targets: Tensor) -> Tensor:
    """The sum over [K, N] targets, from [K, N, D] queries and [K, size, D] keys, which get no gradient."""
    if queries.is_cpu and torch.is_grad_enabled():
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
