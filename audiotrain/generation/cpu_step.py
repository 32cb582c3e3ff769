"""A music model's decoding step again, in few operations, for a CPU. Tests hold it equal to the modules'."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain.model.kernels.attention import folded
from audiotrain.model.kv_cache import LayerCache
from audiotrain.model.lm import LanguageModel
from audiotrain.model.transformer import Block, Context, rotate, sinusoids, turns_at

FEW_ROWS = 8


def few_rows_product(layer: nn.Module) -> Callable[[Tensor], Tensor]:
    """A layer without a bias, on [B, D].

    For a few rows, `F.linear` leaves threads idle and takes up to three times as long as reading the weights does.
    """
    if not isinstance(layer, nn.Linear) or layer.weight.dtype != torch.float32:
        return layer.forward
    strips = layer.weight.detach().unflatten(0, (math.gcd(layer.out_features, 16), -1))

    def product(x: Tensor) -> Tensor:
        if (rows := x.shape[0]) > FEW_ROWS:
            return layer.forward(x)
        return torch.bmm(strips, x.T.expand(strips.shape[0], -1, -1)).view(-1, rows).T.contiguous()

    return product


class LeanBlock:
    def __init__(self, block: Block, context: Context | None, cache: LayerCache) -> None:
        assert cache.past is not None
        self._past = torch.stack(cache.past, 1)  # [B, 2, heads, capacity, head width]
        cache.past = self._keys, self._values = self._past[:, 0], self._past[:, 1]
        self._rows, _, self._heads, _, width = self._past.shape
        self._norms = [((self._heads * width,), n.weight, n.bias) for n in (block.self_norm, block.feed_norm)]
        attention = block.self_attention
        layers = attention.qkv, attention.out, block.up, block.down
        self._qkv, self._out, self._up, self._down = map(few_rows_product, layers)
        self._told = 0 if context is None else len(context.states)
        if context is not None and cache.context is not None:
            # The text is fixed, so the query and output matrices fold into its keys and values, which are smaller.
            cross, dtype = block.cross_attention, self._past.dtype
            keys, self._text_values = folded(*cache.context, cross.q.weight.to(dtype), cross.out.weight.to(dtype))
            self._text_keys = keys.mT
            self._hidden = torch.where(context.mask, 0.0, -math.inf).to(dtype).repeat(1, self._heads)[:, None]
            self._norms.append(((self._heads * width,), block.cross_norm.weight, block.cross_norm.bias))

    def __call__(self, x: Tensor, step: int, turns: Tensor | None) -> None:
        """Update [B, D] in place."""
        qkv = self._qkv(torch.layer_norm(x, *self._norms[0])).view(self._rows, 3, self._heads, 1, -1)
        if turns is not None:
            qkv[:, :2] = rotate(qkv[:, :2], turns)
        self._past.narrow(3, step, 1).copy_(qkv.narrow(1, 1, 2))
        past = self._keys.narrow(2, 0, step + 1), self._values.narrow(2, 0, step + 1)
        x += self._out(F.scaled_dot_product_attention(qkv.select(1, 0), *past).reshape(self._rows, -1))
        if self._told:
            told = x.narrow(0, 0, self._told).unsqueeze(1)
            scores = torch.baddbmm(self._hidden, torch.layer_norm(told, *self._norms[2]), self._text_keys)
            told.baddbmm_(scores.view(self._told, self._heads, -1).softmax(2).view_as(scores), self._text_values)
        x += self._down(F.gelu(self._up(torch.layer_norm(x, *self._norms[1]))))


class LeanStep:
    """Takes over from a cache that has begun."""

    def __init__(self, lm: LanguageModel, context: Context | None, cache: list[LayerCache]) -> None:
        self._lm, self._step = lm, cache[0].length
        self._blocks = [LeanBlock(block, context, own) for block, own in zip(lm.transformer.blocks, cache, strict=True)]  # type: ignore[arg-type]
        self._table = lm.embedding.weight
        size, steps = lm.config, torch.arange(cache[0].capacity)
        self._positions = turns_at(steps, size.dim // size.num_heads) if size.rotary else sinusoids(steps, size.dim)
        self._offsets = torch.arange(lm.codebooks)[:, None] * (lm.codebook_size + 1)

    @staticmethod
    def suits(lm: LanguageModel, context: Context | None) -> bool:
        """Many long prompts would make the folded matrices larger than those that they replace."""
        size = lm.config
        few = context is None or (context.bias is None and context.mask.numel() * size.num_heads <= 2 * size.dim)
        return few and not size.progress

    @torch.inference_mode()
    def __call__(self, tokens: Tensor) -> Tensor:
        position, rotary = self._positions[self._step], self._lm.config.rotary
        x = F.embedding(tokens + self._offsets, self._table).sum((1, 2))
        if not rotary:
            x += position.to(x.dtype)
        for block in self._blocks:
            block(x, self._step, position if rotary else None)
        self._step += 1
        return self._lm.transformer.norm(x)
