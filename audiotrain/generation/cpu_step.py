"""A decoding step again, in few operations, for a CPU. Tests hold it equal to the modules'."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain.model.block import Block
from audiotrain.model.context import Context
from audiotrain.model.kernels.attention import fold_projections
from audiotrain.model.kernels.linear import small_batch_linear
from audiotrain.model.kv_cache import LayerCache
from audiotrain.model.lm import LanguageModel
from audiotrain.model.positions import rotate, rotations_at, sinusoids


class CpuStep:
    """Takes over from a cache that has begun: [B, K, 1] tokens to their [B, D] states."""

    def __init__(self, lm: LanguageModel, context: Context | None, cache: list[LayerCache]) -> None:
        self._step = cache[0].length
        self._lm = lm
        self._table_offsets = lm.table_offsets(lm.embedding.weight.device)
        self._bias = None if context is None else context.bias
        self._final_norm = lm.transformer.norm
        self._blocks = []
        for block, layer_cache in zip(lm.transformer.blocks, cache, strict=True):
            assert isinstance(block, Block)
            self._blocks.append(CpuBlock(block, context, layer_cache))

        self._is_rotary = lm.config.rotary
        steps = torch.arange(cache[0].capacity)
        if self._is_rotary:
            self._positions = rotations_at(steps, lm.config.head_dim)
        else:
            self._positions = sinusoids(steps, lm.config.dim)

    @staticmethod
    def supports(lm: LanguageModel, context: Context | None) -> bool:
        """It knows neither a prefix nor progress positions."""
        if lm.config.progress:
            return False
        if context is None:
            return True
        if context.prefix is not None:
            return False
        # Many long prompts would make the folded matrices larger than those that they replace.
        return context.mask.numel() * lm.config.num_heads <= 2 * lm.config.dim

    @torch.inference_mode()
    def __call__(self, tokens: Tensor) -> Tensor:
        x = self._embed(tokens)
        if self._bias is not None:
            bias = (
                self._bias if self._bias.ndim == 2 else self._bias.select(1, min(self._step, self._bias.shape[1] - 1))
            )
            x.narrow(0, 0, len(bias)).add_(bias)
        rotations = None
        if self._is_rotary:
            rotations = self._positions[self._step]
        else:
            x += self._positions[self._step].to(x.dtype)
        for block in self._blocks:
            block(x, self._step, rotations)
        self._step += 1
        return self._final_norm(x)

    def _embed(self, tokens: Tensor) -> Tensor:
        if isinstance(self._lm.embedding, nn.Embedding):
            return F.embedding(tokens + self._table_offsets, self._lm.embedding.weight).sum((1, 2))
        return self._lm.embed(tokens)[:, 0]


class CpuBlock:
    """A `Block` for one step."""

    def __init__(self, block: Block, context: Context | None, cache: LayerCache) -> None:
        # Keys and values share a buffer, [B, 2, heads, capacity, head width], so that one copy writes both.
        assert cache.past is not None
        self._past = torch.stack(cache.past, 1)
        self._keys = self._past[:, 0]
        self._values = self._past[:, 1]
        cache.past = (self._keys, self._values)  # Frees the first buffers.
        self._rows = len(self._past)
        self._heads = block.self_attention.heads

        self._self_norm = _as_function(block.self_norm)
        self._qkv = small_batch_linear(block.self_attention.qkv)
        self._out = small_batch_linear(block.self_attention.out)
        self._feed_norm = _as_function(block.feed_norm)
        self._up = small_batch_linear(block.up)
        self._down = small_batch_linear(block.down)
        self._cross_attention = None
        if context is not None and cache.context is not None:
            self._cross_attention = _FoldedCrossAttention(block, context.mask, *cache.context)

    def __call__(self, x: Tensor, step: int, rotations: Tensor | None) -> None:
        """Update [B, D] in place."""
        qkv = self._qkv(self._self_norm(x)).view(self._rows, 3, self._heads, 1, -1)
        if rotations is not None:
            qkv[:, :2] = rotate(qkv[:, :2], rotations)
        # `narrow` and `select` start faster than indexing does.
        self._past.narrow(3, step, 1).copy_(qkv.narrow(1, 1, 2))
        keys = self._keys.narrow(2, 0, step + 1)
        values = self._values.narrow(2, 0, step + 1)
        attended = F.scaled_dot_product_attention(qkv.select(1, 0), keys, values)
        x += self._out(attended.reshape(self._rows, -1))

        if self._cross_attention is not None:
            self._cross_attention.add_to(x)
        hidden = F.gelu(self._up(self._feed_norm(x)))
        x += self._down(hidden)


class _FoldedCrossAttention:
    """The text is fixed, so the query and output matrices fold into its keys and values, which are smaller."""

    def __init__(self, block: Block, mask: Tensor, keys: Tensor, values: Tensor) -> None:
        layer = block.cross_attention
        dtype = keys.dtype
        keys, values = fold_projections(keys, values, layer.q.weight.to(dtype), layer.out.weight.to(dtype))
        self._keys = keys.mT
        self._values = values
        self._rows = len(mask)
        self._heads = layer.heads
        self._norm = _as_function(block.cross_norm)
        padding_scores = torch.where(mask, 0.0, -math.inf).to(dtype)
        self._padding_scores = padding_scores.repeat(1, self._heads)[:, None]

    def add_to(self, x: Tensor) -> None:
        """Update the conditioned rows of [B, D] in place."""
        conditioned = x.narrow(0, 0, self._rows).unsqueeze(1)
        scores = torch.baddbmm(self._padding_scores, self._norm(conditioned), self._keys)
        weights = scores.view(self._rows, self._heads, -1).softmax(2).view_as(scores)
        conditioned.baddbmm_(weights, self._values)


def _as_function(norm: nn.LayerNorm) -> Callable[[Tensor], Tensor]:
    """The same without a module's cost of calling."""
    return partial(torch.layer_norm, normalized_shape=norm.normalized_shape, weight=norm.weight, bias=norm.bias)
