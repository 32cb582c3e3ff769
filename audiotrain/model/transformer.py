"""MusicGen's transformer.

- Sinusoidal positions, cosines first, added to the input.
- Pre-norm blocks: self-attention, cross-attention, then a feed-forward layer with exact GELU.
- LayerNorms have a bias and linear layers have none, so attending to zero states adds exactly nothing.
- Attention is PyTorch's fused kernel, except in short CPU training; causal self-attention needs no mask.

Speech turns on two switches. `rotary` replaces the sinusoids. `progress` gives frame t of T the rotary position
t / T times the text's length in cross-attention, so each frame starts out looking at its own part of the text.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from audiotrain.model.config import TransformerConfig
from audiotrain.model.context import Context
from audiotrain.model.kernels import attention as cpu_attention
from audiotrain.model.kv_cache import LayerCache


class Turns(NamedTuple):
    """Rotary positions as unit complex numbers, for each place that uses them."""

    steps: Tensor | None = None
    queries: Tensor | None = None
    keys: Tensor | None = None


def sinusoids(steps: Tensor, dim: int) -> Tensor:
    half = dim // 2
    frequencies = torch.exp(torch.arange(half, device=steps.device) * (-math.log(10000) / (half - 1)))
    angles = steps[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], -1)


def turns_at(positions: Tensor, width: int) -> Tensor:
    """[..., T] positions to [..., T, width / 2] rotations."""
    angles = positions[..., None] * 10000 ** -(torch.arange(0, width, 2, device=positions.device) / width)
    return torch.polar(torch.ones_like(angles), angles)


def rotate(x: Tensor, turns: Tensor | None) -> Tensor:
    if turns is None:
        return x
    return torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turns).flatten(-2).to(x.dtype)


def split_heads(x: Tensor, parts: int, heads: int) -> Tensor:
    """[B, T, parts * D] to [parts, B, heads, T, D / heads]."""
    return x.unflatten(-1, (parts, heads, -1)).permute(2, 0, 3, 1, 4)


class SelfAttention(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.out = nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor, mask: Tensor | None, turns: Turns, cache: LayerCache | None) -> Tensor:
        """Causal, unless `mask` ([B, T]) says which steps everything may see."""
        q, k, v = split_heads(self.qkv(x), 3, self.heads).unbind()
        q, k = rotate(q, turns.steps), rotate(k, turns.steps)
        if cache is not None:
            k, v = cache.extend(k, v)
        if mask is None and cache is None and cpu_attention.suits(q) and x.shape[1] <= cpu_attention.LONGEST:
            attended = cpu_attention.Causal.apply(q, k, v)
        elif mask is None:
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=x.shape[1] > 1)
        else:
            attended = F.scaled_dot_product_attention(q, k, v, mask[:, None, None])
        return self.out(attended.transpose(1, 2).flatten(2))


class CrossAttention(nn.Module):
    def __init__(self, dim: int, heads: int, progress: bool) -> None:
        super().__init__()
        self.heads = heads
        # Added to queries and keys alike. Once rotated, its product with itself peaks where their positions meet.
        self.anchor = nn.Parameter(torch.linspace(2, 0.5, heads).repeat_interleave(dim // heads)) if progress else None
        self.q = nn.Linear(dim, dim, bias=False)
        self.kv = nn.Linear(dim, 2 * dim, bias=False)
        self.out = nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor, context: Context, turns: Turns, cache: LayerCache | None) -> Tensor:
        if cache is None and cpu_attention.suits(x) and self._is_plain_and_short(x, context):
            k, v = split_heads(self.kv(context.states), 2, self.heads).unbind()
            return cpu_attention.across_short_text(x, k, v, context.mask, self.q.weight, self.out.weight)
        attended = F.scaled_dot_product_attention(*self._inputs(x, context, turns, cache), context.mask[:, None, None])
        return self.out(attended.transpose(1, 2).flatten(2))

    def weights(self, x: Tensor, context: Context, turns: Turns, cache: LayerCache | None) -> Tensor:
        """[B, heads, T, S]: where `forward` looks, which the fused kernel never shows."""
        q, k, _ = self._inputs(x, context, turns, cache)
        return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~context.mask[:, None, None], -math.inf).softmax(-1)

    def _is_plain_and_short(self, x: Tensor, context: Context) -> bool:
        """Rotations and LoRA come between the matrices, and a longer text saves nothing."""
        length, (steps, dim) = context.states.shape[1], x.shape[1:]
        return self.anchor is None and type(self.q) is nn.Linear and length <= min(dim // self.heads / 2, steps / 4)

    def _inputs(
        self, x: Tensor, context: Context, turns: Turns, cache: LayerCache | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        kv = cache.context if cache is not None else None
        if kv is None:
            k, v = split_heads(self.kv(context.states), 2, self.heads).unbind()
            kv = self._placed(k, turns.keys), v
            if cache is not None:
                cache.context = kv
        return self._placed(self.q(x).unflatten(-1, (self.heads, -1)).transpose(1, 2), turns.queries), *kv

    def _placed(self, x: Tensor, turns: Tensor | None) -> Tensor:
        return x if self.anchor is None else rotate(x + self.anchor.view(self.heads, 1, -1).to(x.dtype), turns)


class Block(nn.Module):
    def __init__(self, config: TransformerConfig, cross_attention: bool) -> None:
        super().__init__()
        dim = config.dim
        self.self_norm = nn.LayerNorm(dim)
        self.self_attention = SelfAttention(dim, config.num_heads)
        if cross_attention:
            self.cross_norm = nn.LayerNorm(dim)
            self.cross_attention = CrossAttention(dim, config.num_heads, config.progress)
        self.feed_norm = nn.LayerNorm(dim)
        self.up = nn.Linear(dim, config.hidden_scale * dim, bias=False)
        self.down = nn.Linear(config.hidden_scale * dim, dim, bias=False)
        self.drop = nn.Dropout(config.dropout)

    def forward(
        self, x: Tensor, context: Context | None, mask: Tensor | None, turns: Turns, cache: LayerCache | None
    ) -> Tensor:
        x = x + self.drop(self.self_attention(self.self_norm(x), mask, turns, cache))
        if context is not None:
            told, *null = x.split([rows, len(x) - rows]) if (rows := len(context.states)) < len(x) else [x]
            told = told + self.drop(self.cross_attention(self.cross_norm(told), context, turns, cache))
            x = torch.cat([told, *null]) if null else told
        return x + self.drop(self.down(F.gelu(self.up(self.feed_norm(x)))))


class Transformer(nn.Module):
    def __init__(self, config: TransformerConfig, cross_attention: bool) -> None:
        super().__init__()
        self.config = config
        self.checkpointing = False  # Keep only each block's input, and compute the rest again for the backward pass.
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
        start, width, turns = cache[0].length if cache else 0, self.config.dim // self.config.num_heads, Turns()
        if cache and (steps := cache[0].position) is not None:
            mask = (torch.arange(cache[0].capacity, device=x.device) <= steps)[None]
        else:
            steps = torch.arange(start, start + x.shape[1], device=x.device)
        if self.config.rotary:
            turns = Turns(turns_at(steps, width))
        else:
            x = x + sinusoids(steps, self.config.dim).to(x.dtype)
        if context is not None and context.bias is not None:
            x = x + F.pad(context.bias, (0, 0, 0, len(x) - len(context.bias)))[:, None]
        if context is not None and self.config.progress:
            assert context.text_per_frame is not None
            middles = torch.arange(context.states.shape[1], device=x.device) + 0.5
            # Speech that runs over its plan stays at the end of the text, where it learnt to stop.
            reached = torch.minimum(context.text_per_frame[:, None] * steps, context.mask.sum(1, keepdim=True))
            turns = Turns(turns.steps, turns_at(reached[:, None], width), turns_at(middles, width))
        for layer, block in enumerate(self.blocks):
            if self.checkpointing and torch.is_grad_enabled():
                x = checkpoint(block, x, context, mask, turns, None, use_reentrant=False)
            else:
                x = block(x, context, mask, turns, cache[layer] if cache else None)
        return self.norm(x)
