"""Faster decoding steps for a model of stock classes: fused operations on a CPU, a CUDA graph, and int8 weights.

Tests hold each equal to the modules' own forward pass.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain.nn.attention import LayerCache, rotate, rotations_at, sinusoids
from audiotrain.nn.context import Context
from audiotrain.nn.kernels import dequantise, fold_projections, int8_linear, is_plain_linear, small_batch_linear
from audiotrain.nn.lora import LoraLinear
from audiotrain.nn.transformer import Block
from audiotrain.utils import console
from audiotrain.utils.errors import UserError, first_line

if TYPE_CHECKING:
    from audiotrain.nn.lm import LanguageModel

PRECISIONS = ("float32", "bfloat16", "int8")
INT8_MAX = 127
QUANTISED_LAYERS = ("qkv", "q", "kv", "out", "up", "down", "heads")  # Layers that a subclass adds stay in float32.


class CpuStep:
    """[B, K, 1] tokens to their [B, D] states, in few operations. It takes over a cache that holds the first steps."""

    def __init__(self, lm: LanguageModel, context: Context | None, cache: list[LayerCache]) -> None:
        self._step = cache[0].length
        self._embed = lm.frozen_embedding()
        self._bias = None if context is None else context.bias
        self._final_norm = _as_function(lm.transformer.norm)
        layers: Iterable[tuple[Any, LayerCache]] = zip(lm.transformer.blocks, cache, strict=True)
        self._blocks = [CpuBlock(block, context, layer_cache) for block, layer_cache in layers]

        self._is_rotary = lm.config.rotary
        steps = torch.arange(cache[0].capacity)
        if self._is_rotary:
            self._positions = rotations_at(steps, lm.config.head_dim)
        else:
            self._positions = sinusoids(steps, lm.config.dim)

    @staticmethod
    def supports(lm: LanguageModel, context: Context | None) -> bool:
        """False with a prefix, progress positions, autocast or an unmerged LoRA."""
        has_lora = any(isinstance(layer, LoraLinear) for layer in lm.transformer.blocks[0].modules())
        if lm.config.progress or has_lora or torch.is_autocast_enabled("cpu"):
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
            bias = self._bias
            if bias.ndim == 3:
                bias = bias.select(1, min(self._step, bias.shape[1] - 1))
            x.narrow(0, 0, bias.shape[0]).add_(bias)
        rotations = None
        if self._is_rotary:
            rotations = self._positions[self._step]
        else:
            x += self._positions[self._step].to(x.dtype)
        for block in self._blocks:
            block(x, self._step, rotations)
        self._step += 1
        return self._final_norm(x)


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

        # Views of one step's queries, keys and values, made once: making a view takes as long as using it.
        _, _, heads, _, width = self._past.shape
        qkv = self._past.new_empty(self._rows, 3, heads, 1, width)
        self._projected = qkv.view(self._rows, -1)
        self._queries = qkv[:, 0]
        self._queries_and_keys = qkv[:, :2]
        self._new_keys_and_values = qkv[:, 1:]
        self._complex_pairs = None
        if qkv.dtype == torch.float32 and width % 2 == 0:
            self._complex_pairs = torch.view_as_complex(self._queries_and_keys.unflatten(-1, (-1, 2)))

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
        self._projected.copy_(self._qkv(self._self_norm(x)))
        if rotations is not None and self._complex_pairs is not None:
            self._complex_pairs.mul_(rotations)
        elif rotations is not None:
            self._queries_and_keys.copy_(rotate(self._queries_and_keys, rotations))
        # `narrow` starts faster than indexing does.
        self._past.narrow(3, step, 1).copy_(self._new_keys_and_values)
        keys = self._keys.narrow(2, 0, step + 1)
        values = self._values.narrow(2, 0, step + 1)
        attended = F.scaled_dot_product_attention(self._queries, keys, values)
        x += self._out(attended.reshape(self._rows, -1))

        if self._cross_attention is not None:
            self._cross_attention.add_to(x)
        x += self._down(_small_gelu(self._up(self._feed_norm(x))))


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


def _small_gelu(x: Tensor) -> Tensor:
    """In place, on a transposed view. torch gives a contiguous tensor to oneDNN, which is slow to start."""
    torch.ops.aten.gelu_.default(x.view(2, -1).T)
    return x


def _as_function(norm: nn.LayerNorm) -> Callable[[Tensor], Tensor]:
    """The same computation, without the cost of calling a module."""
    return partial(torch.layer_norm, normalized_shape=norm.normalized_shape, weight=norm.weight, bias=norm.bias)


class GraphStep:
    """A step whose shapes and addresses never change, so that a CUDA graph can replay it.

    It takes over a cache that holds the first steps, for tokens shaped `like` those given. Off a GPU there is no graph.
    """

    def __init__(self, lm: LanguageModel, context: Context | None, cache: list[LayerCache], like: Tensor) -> None:
        self._tokens = like.clone()
        self._position = like.new_full((1,), cache[0].length)
        for layer_cache in cache:
            layer_cache.position = self._position

        def step() -> Tensor:
            """Running it twice changes nothing, so the graph's warm-up is harmless."""
            return lm.states(self._tokens, context, cache)[:, -1]

        self._run = _graphed_if_possible(step, like.device) if like.is_cuda else step

    def __call__(self, tokens: Tensor) -> Tensor:
        self._tokens.copy_(tokens)
        states = self._run().clone()  # The next replay overwrites the graph's output.
        self._position += 1
        return states


def _graphed_if_possible(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    try:
        with torch.cuda.device(device):
            return _graphed(step)
    except (RuntimeError, AssertionError) as error:
        line = f"decoding is slower, because it cannot run as a CUDA graph here: {first_line(error)}."
        console.warn_exception(error, line)
        return step


def _graphed(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    # Capturing needs a warm-up first, on a side stream.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)

    graph = torch.cuda.CUDAGraph()
    # By default any thread's call into CUDA spoils a capture, and a loader's and NCCL's threads make such calls.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


class Int8Linear(nn.Module):
    """Weights rounded to 8 bits, with a scale for each output. Inputs are not quantised, since theirs have outliers."""

    rounded: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        scales = (weight.abs().amax(1) / INT8_MAX).clamp(min=1e-12).bfloat16()
        rounded = (weight / scales[:, None]).round().clamp(-INT8_MAX, INT8_MAX)
        self.register_buffer("scales", scales)
        self.register_buffer("rounded", rounded.to(torch.int8))

    @property
    def weight(self) -> Tensor:
        return dequantise(self.rounded, self.scales)

    def forward(self, x: Tensor) -> Tensor:
        return int8_linear(x, self.rounded, self.scales)


def set_precision(lm: LanguageModel, precision: str) -> None:
    """Convert a float32 model in place. A decoding step reads every weight once, so their size sets its speed."""
    if precision not in PRECISIONS:
        raise UserError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision}.")
    if precision == "bfloat16":
        lm.to(torch.bfloat16)
    elif precision == "int8":
        if lm.device.type != "cpu":
            raise UserError("int8 is for generating on a CPU. On a GPU use bfloat16, or add --device cpu.")
        for name, layer in list(lm.named_modules()):
            if is_plain_linear(layer) and name.rpartition(".")[2] in QUANTISED_LAYERS:
                lm.set_submodule(name, Int8Linear(layer.weight.detach()))
