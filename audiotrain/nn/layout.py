"""Where the steps of one pass lie in their sequence, and which steps each can see."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from audiotrain.nn.context import Context
from audiotrain.nn.kv_cache import LayerCache


class StepLayout(NamedTuple):
    """A sequence is a prefix, which may be empty, and then the frames' steps."""

    steps: Tensor  # [T], counted from the first frame, so negative within the prefix.
    positions: Tensor  # [T]. With a prefix [B, T], counted from its start and skipping its padding.
    mask: Tensor | None  # For self-attention. None where it is plainly causal.


def lay_out(x: Tensor, context: Context | None, cache: LayerCache | None) -> StepLayout:
    """The layout of [B, T, D] inputs that follow what is cached."""
    mask = None
    if cache is not None and cache.position is not None:
        # Attention reads the cache's whole buffers, and must not see what is yet to be written.
        slots = cache.position
        key_count = cache.capacity
        mask = (torch.arange(key_count, device=x.device) <= slots)[None]
    else:
        start = 0 if cache is None else cache.length
        key_count = start + x.shape[1]
        slots = torch.arange(start, key_count, device=x.device)

    if context is None or context.prefix_mask is None:
        return StepLayout(slots, slots, mask)
    return _after_prefix(slots, key_count, pad_rows(context.prefix_mask, len(x)))


def pad_rows(tensor: Tensor, rows: int) -> Tensor:
    """Append zeros for the rows that a context does not cover."""
    other_axes = (0, 0) * (tensor.ndim - 1)
    return F.pad(tensor, (*other_axes, 0, rows - len(tensor)))


def _after_prefix(slots: Tensor, key_count: int, prefix_mask: Tensor) -> StepLayout:
    """Padding takes no position and is not seen, so a row gives the same result in any batch."""
    prefix_length = prefix_mask.shape[1]
    is_real = F.pad(prefix_mask, (0, key_count - prefix_length), value=True)
    positions = is_real.cumsum(1).index_select(1, slots) - 1

    keys = torch.arange(key_count, device=slots.device)
    is_earlier = keys < slots[:, None]
    is_itself = keys == slots[:, None]  # Even padding sees itself: some kernels give NaN where nothing is seen.
    mask = (is_real[:, None] & is_earlier) | is_itself
    return StepLayout(slots - prefix_length, positions, mask)
