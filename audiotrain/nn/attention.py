"""Self-attention and cross-attention."""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain.nn.context import Context
from audiotrain.nn.kernels.attention import causal_attention, cross_attention
from audiotrain.nn.kv_cache import LayerCache
from audiotrain.nn.positions import Rotary, rotate

# The first head starts out the most tied to its place in the text, and the last the least.
FIRST_ANCHOR = 2
LAST_ANCHOR = 0.5


def split_heads(x: Tensor, parts: int, heads: int) -> Tensor:
    """[B, T, parts * D] to [parts, B, heads, T, D / heads]."""
    return x.unflatten(-1, (parts, heads, -1)).permute(2, 0, 3, 1, 4)


class SelfAttention(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.out = nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor, mask: Tensor | None, rotary: Rotary, cache: LayerCache | None) -> Tensor:
        """Causal, unless `mask` says which keys can be seen: [B, keys] by every step, or [B, T, keys] by each."""
        queries, keys, values = split_heads(self.qkv(x), 3, self.heads).unbind()
        queries = rotate(queries, rotary.steps)
        keys = rotate(keys, rotary.steps)
        if cache is not None:
            keys, values = cache.extend(keys, values)

        if mask is None:
            attended = causal_attention(queries, keys, values)
        else:
            mask = mask.view(len(mask), 1, -1, keys.shape[2])
            attended = F.scaled_dot_product_attention(queries, keys, values, mask)
        return self.out(attended.transpose(1, 2).flatten(2))


class CrossAttention(nn.Module):
    def __init__(self, dim: int, heads: int, progress: bool) -> None:
        super().__init__()
        self.heads = heads
        # Added to queries and keys alike. Once rotated, its product with itself peaks where their positions meet.
        self.anchor = _new_anchor(dim, heads) if progress else None
        self.q = nn.Linear(dim, dim, bias=False)
        self.kv = nn.Linear(dim, 2 * dim, bias=False)
        self.out = nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor, context: Context, rotary: Rotary, cache: LayerCache | None) -> Tensor:
        keys, values = self._keys_and_values(context, rotary, cache)
        position_queries = None
        if self.anchor is not None:
            position_queries = partial(self._with_progress, rotations=rotary.queries)
        return cross_attention(x, keys, values, context.mask, self.q, self.out, position_queries)

    def weights(self, x: Tensor, context: Context, rotary: Rotary, cache: LayerCache | None) -> Tensor:
        """[B, heads, T, S]: where `forward` looks, which the fused kernel never shows."""
        keys, _ = self._keys_and_values(context, rotary, cache)
        queries = split_heads(self.q(x), 1, self.heads)[0]
        queries = self._with_progress(queries, rotary.queries)
        scores = queries @ keys.mT / queries.shape[-1] ** 0.5
        return scores.masked_fill(~context.mask[:, None, None], -math.inf).softmax(-1)

    def _keys_and_values(self, context: Context, rotary: Rotary, cache: LayerCache | None) -> tuple[Tensor, Tensor]:
        if cache is not None and cache.context is not None:
            return cache.context
        keys, values = split_heads(self.kv(context.states), 2, self.heads).unbind()
        keys = self._with_progress(keys, rotary.keys)
        if cache is not None:
            cache.context = (keys, values)
        return keys, values

    def _with_progress(self, x: Tensor, rotations: Tensor | None) -> Tensor:
        """Queries or keys with their progress positions, if this layer uses those."""
        if self.anchor is None:
            return x
        anchor = self.anchor.view(self.heads, 1, -1).to(x.dtype)
        return rotate(x + anchor, rotations)


def _new_anchor(dim: int, heads: int) -> nn.Parameter:
    for_each_head = torch.linspace(FIRST_ANCHOR, LAST_ANCHOR, heads)
    return nn.Parameter(for_each_head.repeat_interleave(dim // heads))
