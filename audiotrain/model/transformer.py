"""MusicGen's transformer.

- Sinusoidal positions, cosines first, added to the input.
- Pre-norm blocks: self-attention, cross-attention, then a feed-forward layer with exact GELU.
- LayerNorms have a bias and linear layers have none, so attending to zero states adds exactly nothing.
- Attention is PyTorch's fused kernel; causal self-attention needs no mask.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@dataclass(frozen=True)
class TransformerConfig:
    dim: int
    num_layers: int
    num_heads: int
    hidden_scale: int = 4
    dropout: float = 0.0


class Context(NamedTuple):
    """What cross-attention reads. Every row of `mask` has at least one True."""

    states: Tensor  # [B, S, D]
    mask: Tensor  # [B, S]


class LayerCache:
    """One layer's keys and values while decoding, allocated once for `capacity` steps."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.past: Tensor | None = None
        self.context: Tensor | None = None

    def extend(self, keys_values: Tensor) -> Tensor:
        """Append [2, B, heads, T, head width] and return all so far."""
        *lead, steps, width = keys_values.shape
        if self.past is None:
            self.past = keys_values.new_empty(*lead, self.capacity, width)
        self.past[..., self.length : self.length + steps, :] = keys_values
        self.length += steps
        return self.past[..., : self.length, :]


def sinusoids(start: int, steps: int, dim: int, device: torch.device) -> Tensor:
    half = dim // 2
    frequencies = torch.exp(torch.arange(half, device=device) * (-math.log(10000) / (half - 1)))
    angles = torch.arange(start, start + steps, device=device)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], -1)


def split_heads(x: Tensor, parts: int, heads: int) -> Tensor:
    """[B, T, parts * D] to [parts, B, heads, T, D / heads]."""
    return x.unflatten(-1, (parts, heads, -1)).permute(2, 0, 3, 1, 4)


class SelfAttention(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.out = nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor, mask: Tensor | None, cache: LayerCache | None) -> Tensor:
        """Causal, unless `mask` ([B, T]) says which steps everything may see."""
        qkv = split_heads(self.qkv(x), 3, self.heads)
        q, k, v = qkv.unbind()
        if cache is not None:
            if cache.length and x.shape[1] > 1:
                raise ValueError("A cache that has begun takes one step at a time.")
            k, v = cache.extend(qkv[1:]).unbind()
        if mask is None:
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=x.shape[1] > 1)
        else:
            attended = F.scaled_dot_product_attention(q, k, v, mask[:, None, None])
        return self.out(attended.transpose(1, 2).flatten(2))


class CrossAttention(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q = nn.Linear(dim, dim, bias=False)
        self.kv = nn.Linear(dim, 2 * dim, bias=False)
        self.out = nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor, context: Context, cache: LayerCache | None) -> Tensor:
        kv = cache.context if cache is not None else None
        if kv is None:
            kv = split_heads(self.kv(context.states), 2, self.heads)
            if cache is not None:
                cache.context = kv
        q = self.q(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        k, v = kv.unbind()
        attended = F.scaled_dot_product_attention(q, k, v, context.mask[:, None, None])
        return self.out(attended.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, config: TransformerConfig, cross_attention: bool) -> None:
        super().__init__()
        dim = config.dim
        self.self_norm = nn.LayerNorm(dim)
        self.self_attention = SelfAttention(dim, config.num_heads)
        if cross_attention:
            self.cross_norm = nn.LayerNorm(dim)
            self.cross_attention = CrossAttention(dim, config.num_heads)
        self.feed_norm = nn.LayerNorm(dim)
        self.up = nn.Linear(dim, config.hidden_scale * dim, bias=False)
        self.down = nn.Linear(config.hidden_scale * dim, dim, bias=False)
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, context: Context | None, mask: Tensor | None, cache: LayerCache | None) -> Tensor:
        x = x + self.drop(self.self_attention(self.self_norm(x), mask, cache))
        if context is not None:
            x = x + self.drop(self.cross_attention(self.cross_norm(x), context, cache))
        return x + self.drop(self.down(F.gelu(self.up(self.feed_norm(x)))))


class Transformer(nn.Module):
    def __init__(self, config: TransformerConfig, cross_attention: bool) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(config, cross_attention) for _ in range(config.num_layers))
        self.norm = nn.LayerNorm(config.dim)
        for depth, block in enumerate(self.blocks, 1):
            for layer in block.modules():
                if isinstance(layer, nn.Linear):  # Deeper layers start smaller, to keep the stream's size level.
                    nn.init.normal_(layer.weight, std=(2 * depth * layer.in_features) ** -0.5)

    def new_cache(self, capacity: int) -> list[LayerCache]:
        return [LayerCache(capacity) for _ in self.blocks]

    def forward(
        self,
        x: Tensor,
        context: Context | None = None,
        mask: Tensor | None = None,
        cache: list[LayerCache] | None = None,
    ) -> Tensor:
        """[B, T, D] to [B, T, D]. With a cache, `x` holds only the steps that follow the cached ones."""
        x = x + sinusoids(cache[0].length if cache else 0, x.shape[1], x.shape[2], x.device).to(x.dtype)
        for layer, block in enumerate(self.blocks):
            x = block(x, context, mask, cache[layer] if cache else None)
        return self.norm(x)
