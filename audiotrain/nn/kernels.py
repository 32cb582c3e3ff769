"""Faster ways to compute attention and the loss when training on a CPU.

Each sits behind one function, which chooses between it and PyTorch's plain operation. Tests hold the two equal.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional as F

QUERY_BLOCK = 64  # Queries at once.
# Up to here torch's fused kernel computes the masked half too. Beyond, the weights that are kept grow large.
MAX_BLOCKWISE_STEPS = 512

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


def causal_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """On [B, heads, T, head width] tensors. There is a query for every key, or one query for the last key."""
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
        for block, visible in _query_blocks(steps):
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
        # A score's gradient is its weight times that weight's gradient, less the weighted mean of those gradients.
        mean_grad_weights = (grad_output * attended).sum(-1, keepdim=True).flatten(0, 1)
        grad_q = q.new_empty(q.shape)
        grad_k = q.new_zeros(q.shape)
        grad_v = q.new_zeros(q.shape)
        for (block, visible), weights in zip(_query_blocks(steps), block_weights, strict=True):
            grad_v[:, visible] += weights.mT @ grad_attended[:, block]
            grad_weights = grad_attended[:, block] @ v[:, visible].mT
            grad_scores = grad_weights.sub_(mean_grad_weights[:, block]).mul_(weights)
            torch.mul(grad_scores @ k[:, visible], scale, out=grad_q[:, block])
            grad_k[:, visible].add_(grad_scores.mT @ q[:, block], alpha=scale)
        return tuple(grad.view(grad_output.shape) for grad in (grad_q, grad_k, grad_v))


def _query_blocks(steps: int) -> list[tuple[slice, slice]]:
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


UNSCORED = -100
LOGITS_PER_CHUNK = 1 << 21  # What stays in the CPU's cache.
MIN_CHUNK_ROWS = 256


def cross_entropy(states: Tensor, heads: Tensor, targets: Tensor) -> Tensor:
    """The sum over [N, K] targets, from [N, D] states and [K * size, D] heads."""
    if not _is_plain and states.is_cpu and torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu"):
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
        return grad_states * grad_loss, grad_heads * grad_loss if ctx.needs_input_grad[1] else None, None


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


LOWEST_LOGIT = -60.0  # In base 2, below the highest. Any lower adds nothing, and makes slow denormal numbers.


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
