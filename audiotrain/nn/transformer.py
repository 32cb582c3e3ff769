"""MusicGen's transformer, with optional rotary positions, and progress positions for speech."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from audiotrain.nn.attention import (
    Attention,
    CrossAttention,
    LayerCache,
    Rotary,
    initialise_stock_layers,
    rotations_at,
    sinusoids,
    stock_linear,
)
from audiotrain.nn.context import Context, pad_rows
from audiotrain.utils.devices import without_cudnn_attention
from audiotrain.utils.rebuildable import Rebuildable

# Rows, frames and text may each turn out to vary, or to be 1, and under LoRA the first block is a case of its own.
MAX_COMPILATIONS = 32


@dataclass(frozen=True)
class TransformerConfig:
    """A transformer's size and switches. The defaults are MusicGen's. Speech turns on `rotary` and `progress`."""

    dim: PositiveInt
    num_layers: PositiveInt
    num_heads: PositiveInt
    hidden_scale: PositiveInt = 4  # The feed-forward layer's width, as a multiple of `dim`.
    dropout: float = 0.0
    rotary: bool = False  # Rotary positions in self-attention, in place of sinusoids added to the input.
    # In cross-attention, frame t of T has the rotary position t / T times the text's length. Each frame then starts
    # out attending to its own part of the text.
    progress: bool = False

    def __post_init__(self) -> None:
        if self.dim % (2 * self.num_heads):
            raise ValueError("dim should be a multiple of twice num_heads")

    @property
    def head_dim(self) -> int:
        return self.dim // self.num_heads


class LayerNorm(nn.LayerNorm):
    """Computes in its input's precision, even where FSDP hands it bfloat16 weights."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight.to(input.dtype)
        return F.layer_norm(input, self.normalized_shape, weight, self.bias.to(input.dtype), self.eps)


class Block(Rebuildable):
    """One pre-norm layer: self-attention, cross-attention, and a feed-forward network with exact GELU.

    Choose a subclass with `model.block._target_`, and override `feed_forward` or `forward`:

        class SwiGLU(audiotrain.nn.Block):
            def __init__(self, *args, **kwargs):
                super().__init__(*args, **kwargs)
                self.gate = torch.nn.Linear(self.config.dim, self.up.out_features, bias=False)

            def feed_forward(self, x):
                return self.down(torch.nn.functional.silu(self.gate(x)) * self.up(x))

    A layer that mixes across time must be causal. It can keep what it needs between decoding steps in `cache.state`.
    Without that it still generates correctly, but slowly: see `Attention`.

    LayerNorms have a bias and linear layers have none, so cross-attention to zero states adds exactly nothing.
    """

    supplied = ("config", "layer", "cross_attention", "attention")

    def __init__(
        self,
        config: TransformerConfig,
        layer: int,
        cross_attention: bool,
        attention: Callable[..., Attention] = Attention,
    ) -> None:
        """`layer` is this block's index, from 0. `attention` builds the self-attention that the config chooses."""
        super().__init__()
        dim = config.dim
        self.config = config
        self.layer = layer
        self.self_norm = LayerNorm(dim)
        self.self_attention = attention(dim=dim, heads=config.num_heads, layer=layer)
        if cross_attention:
            self.cross_norm = LayerNorm(dim)
            self.cross_attention = CrossAttention(dim, config.num_heads, config.progress)
        self.feed_norm = LayerNorm(dim)
        self.up = stock_linear(dim, config.hidden_scale * dim)
        self.down = stock_linear(config.hidden_scale * dim, dim)
        self.dropout = nn.Dropout(config.dropout)
        self.attention_spec = self.self_attention.spec()  # For storing, since a subclass may replace the attention.

    def forward(
        self, x: Tensor, context: Context | None, mask: Tensor | None, rotary: Rotary, cache: LayerCache | None
    ) -> Tensor:
        """[B, T, D] to [B, T, D]. The arguments after `context` are those of `Attention.forward`."""
        x = x + self.dropout(self.self_attention(self.self_norm(x), mask, rotary, cache))
        x = self.add_cross_attention(x, context, rotary, cache)
        return x + self.dropout(self.feed_forward(self.feed_norm(x)))

    def feed_forward(self, x: Tensor) -> Tensor:
        """Normalised [B, T, D] states to what is added to the residual stream."""
        return self.down(F.gelu(self.up(x)))

    def add_cross_attention(
        self, x: Tensor, context: Context | None, rotary: Rotary, cache: LayerCache | None
    ) -> Tensor:
        """The [B, T, D] residual stream with cross-attention added. Rows with the null condition skip that."""
        if context is None or not context.has_cross_states:
            return x
        null_rows = len(x) - context.rows
        x, null = x.split([context.rows, null_rows]) if null_rows > 0 else (x, None)
        x = x + self.dropout(self.cross_attention(self.cross_norm(x), context, rotary, cache))
        return x if null is None else torch.cat([x, null])


class Transformer(nn.Module):
    """A stack of blocks, with the positions and conditions that they read."""

    def __init__(
        self,
        config: TransformerConfig,
        cross_attention: bool,
        block: Callable[..., Block] = Block,
        attention: Callable[..., Attention] = Attention,
    ) -> None:
        super().__init__()
        self.config = config
        self.checkpointing = False  # Keep only each block's input, and recompute the rest in the backward pass.
        self._is_compiled = False
        self.blocks = nn.ModuleList(
            block(config=config, layer=layer, cross_attention=cross_attention, attention=attention)
            for layer in range(config.num_layers)
        )
        self.norm = nn.LayerNorm(config.dim)
        for depth, built in enumerate(self.blocks, 1):
            initialise_stock_layers(built, depth)

    def compile_blocks(self) -> None:
        """Compile block by block. Blocks are alike, so they share one compilation."""
        self._is_compiled = True
        for block in self.blocks:
            block.compile()

    def new_cache(self, capacity: int) -> list[LayerCache]:
        """A cache with room for `capacity` steps, including those of a prefix."""
        return [LayerCache(capacity) for _ in self.blocks]

    def forward(
        self,
        x: Tensor,
        context: Context | None = None,
        mask: Tensor | None = None,
        cache: list[LayerCache] | None = None,
        reach: Tensor | None = None,
    ) -> Tensor:
        """[B, T, D] to [B, T, D]. With a cache, `x` holds only the steps that follow the cached ones.

        It is causal, unless a [B, T] `mask` says which steps every step may see. `reach`, [B], then limits each row's
        attention to so many steps on either side.
        """
        if context is not None:
            context = context.covering(len(x))
        first_cache = cache[0] if cache else None
        has_begun = first_cache is not None and first_cache.length > 0
        prefix = None if context is None or has_begun else context.prefix
        if prefix is not None:
            x = torch.cat([pad_rows(prefix, len(x)).to(x.dtype), x], 1)

        layout = _lay_out(x, context, mask, first_cache)
        if reach is not None:
            layout = _within_reach(layout, reach)
        x = self._with_positions_and_bias(x, len(x), layout, context)

        if self._is_compiled and torch.is_grad_enabled() and context is not None:
            context = _for_every_row(context, len(x))
        rotary = self._rotary(layout, context)
        for layer, block in enumerate(self.blocks):
            if self.checkpointing and torch.is_grad_enabled():
                x = checkpoint(self._run, block, x, context, layout.mask, rotary, None, use_reentrant=False)
            else:
                x = self._run(block, x, context, layout.mask, rotary, cache[layer] if cache else None)
        for layer_cache in cache or ():
            layer_cache.length += x.shape[1]

        if prefix is not None:
            x = x[:, prefix.shape[1] :]
        return self.norm(x)

    def later_steps(self, rows: int, context: Context | None, cache: LayerCache) -> tuple[Tensor, Rotary, Tensor]:
        """What `forward` would use for the T steps that a begun cache still has room for.

        That is the [B or 1, T, D] vectors to add to their inputs, their rotations, and the [B, capacity] visible keys.
        """
        if context is not None:
            context = context.covering(rows)
        steps = cache.capacity - cache.length
        layout = _lay_out(torch.empty(rows, steps, 0), context, None, cache)
        added = self._with_positions_and_bias(torch.zeros(1, steps, self.config.dim), rows, layout, context)
        visible = torch.ones(rows, cache.capacity, dtype=torch.bool) if layout.mask is None else layout.mask[:, 0, -1]
        return added, self._rotary(layout, context), visible

    def _with_positions_and_bias(self, x: Tensor, rows: int, layout: "_Layout", context: Context | None) -> Tensor:
        if not self.config.rotary:
            x = x + sinusoids(layout.positions, self.config.dim).to(x.dtype)
        if context is not None and context.bias is not None:
            x = x + _bias_at(layout.steps, pad_rows(context.bias, rows), context.prefix_length)
        return x

    def _run(self, block: nn.Module, *arguments: Any) -> Tensor:
        """Checkpointing calls this again in the backward pass, where attention must choose the same kernel."""
        compiling: AbstractContextManager[Any] = nullcontext()
        if self._is_compiled:  # Past torch's limit of 8 compilations, every further shape would run uncompiled.
            dynamo = torch._dynamo.config
            compiling = dynamo.patch(recompile_limit=max(MAX_COMPILATIONS, dynamo.recompile_limit))
        with without_cudnn_attention(), compiling:
            return block(*arguments)

    def _rotary(self, layout: "_Layout", context: Context | None) -> Rotary:
        width = self.config.head_dim
        step_rotations = None
        if self.config.rotary:
            step_rotations = rotations_at(layout.positions.unsqueeze(-2), width)  # The same in every head.
        if context is None or not context.has_cross_states or not self.config.progress:
            return Rotary(step_rotations)

        assert context.text_per_frame is not None
        steps = layout.steps.clamp(min=0) if context.prefix_length else layout.steps
        # Speech that runs over its planned length stays at the end of the text, where the model learnt to stop.
        text_lengths = context.mask.sum(1, keepdim=True)
        text_reached = torch.minimum(context.text_per_frame[:, None] * steps, text_lengths)
        token_middles = torch.arange(context.states.shape[1], device=steps.device) + 0.5
        return Rotary(step_rotations, rotations_at(text_reached[:, None], width), rotations_at(token_middles, width))


class _Layout(NamedTuple):
    """Where the steps of one pass lie in their sequence: a prefix, which may be empty, and then the frames."""

    steps: Tensor  # [T], counted from the first frame, so negative within the prefix.
    positions: Tensor  # [T]. With a prefix it is [B, T], counted from the prefix's start and skipping its padding.
    mask: Tensor | None  # [B or 1, 1, T or 1, keys], for self-attention. None where that is plainly causal.


def _lay_out(x: Tensor, context: Context | None, visible: Tensor | None, cache: LayerCache | None) -> _Layout:
    """The layout of [B, T, D] inputs that follow what is cached. `visible` is the mask of a bidirectional pass."""
    mask = visible
    if cache is not None and cache.position is not None:
        # Attention reads the cache's whole buffers, and must not see the slots that are yet to be written.
        slots = cache.position
        key_count = cache.capacity
        mask = (torch.arange(key_count, device=x.device) <= slots)[None]
    else:
        start = 0 if cache is None else cache.length
        key_count = start + x.shape[1]
        slots = torch.arange(start, key_count, device=x.device)
    if context is None or context.prefix_mask is None:
        return _Layout(slots, slots, None if mask is None else mask[:, None, None])

    # A prefix's padding takes no position and is not seen, so that a row gives the same result in any batch.
    prefix_mask = pad_rows(context.prefix_mask, len(x))
    is_real = F.pad(prefix_mask, (0, key_count - context.prefix_length), value=True)
    positions = is_real.cumsum(1).index_select(1, slots) - 1
    if visible is not None:
        mask = torch.cat([prefix_mask, visible], 1)[:, None]
    else:
        keys = torch.arange(key_count, device=x.device)
        is_itself = keys == slots[:, None]  # Even padding sees itself: some kernels give NaN where nothing is seen.
        mask = (is_real[:, None] & (keys < slots[:, None])) | is_itself
    return _Layout(slots - context.prefix_length, positions, mask[:, None])


def _within_reach(layout: _Layout, reach: Tensor) -> _Layout:
    """A bidirectional layout in which frames see only near frames, and the whole prefix."""
    assert layout.mask is not None
    steps = layout.steps
    distances = (steps[:, None] - steps).abs()
    is_near = (distances <= reach[:, None, None, None]) | (torch.minimum(steps[:, None], steps) < 0)
    # Even padding sees itself: some kernels give NaN where nothing is seen.
    return layout._replace(mask=(layout.mask & is_near) | (distances == 0))


def _bias_at(steps: Tensor, bias: Tensor, prefix_length: int) -> Tensor:
    """What a `Context.bias` adds to these steps, as [B, T or 1, D]. It adds nothing to a prefix."""
    bias = bias[:, None] if bias.ndim == 2 else bias.index_select(1, steps.clamp(0, bias.shape[1] - 1))
    return bias * (steps >= 0)[:, None] if prefix_length else bias


def _for_every_row(context: Context, rows: int) -> Context:
    """What cross-attention reads, with zero states for the rows that would otherwise skip it.

    Zero states add nothing, so the result equals skipping cross-attention. Without them, each way of dividing a batch
    into conditioned and null rows would be compiled anew.
    """
    if not context.has_cross_states:
        return context
    mask = pad_rows(context.mask, rows)
    mask[context.rows :, 0] = True
    text_per_frame = None if context.text_per_frame is None else pad_rows(context.text_per_frame, rows)
    return Context(pad_rows(context.states, rows), mask, text_per_frame=text_per_frame)
