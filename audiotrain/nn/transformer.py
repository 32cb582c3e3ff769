"""MusicGen's transformer, with rotary and progress positions for speech, and conditions in three places."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from audiotrain.nn.block import Block
from audiotrain.nn.config import TransformerConfig
from audiotrain.nn.context import Context
from audiotrain.nn.kv_cache import LayerCache
from audiotrain.nn.layout import StepLayout, lay_out, pad_rows
from audiotrain.nn.positions import Rotary, rotations_at, sinusoids
from audiotrain.utils.devices import without_cudnn_attention

# Rows, frames and text may each turn out to vary, or to be 1, and under LoRA the first block is a case of its own.
MAX_COMPILATIONS = 32


class Transformer(nn.Module):
    def __init__(self, config: TransformerConfig, cross_attention: bool) -> None:
        super().__init__()
        self.config = config
        self.checkpointing = False  # Keep only each block's input, and compute the rest again for the backward pass.
        self._is_compiled = False
        self.blocks = nn.ModuleList(Block(config, cross_attention) for _ in range(config.num_layers))
        self.norm = nn.LayerNorm(config.dim)
        for depth, block in enumerate(self.blocks, 1):
            _initialise(block, depth)

    def compile_blocks(self) -> None:
        """Blocks are alike, so they share what is compiled."""
        self._is_compiled = True
        for block in self.blocks:
            block.compile()

    def new_cache(self, capacity: int) -> list[LayerCache]:
        """Room for `capacity` steps, those of a prefix included."""
        return [LayerCache(capacity) for _ in self.blocks]

    def forward(
        self,
        x: Tensor,
        context: Context | None = None,
        mask: Tensor | None = None,
        cache: list[LayerCache] | None = None,
    ) -> Tensor:
        """[B, T, D] to [B, T, D]. With a cache, `x` holds only the steps that follow the cached ones.

        It is causal, unless `mask`, [B, T], says which steps every step may see.
        """
        if context is not None:
            context = context.covering(len(x))
        first_cache = cache[0] if cache else None
        has_begun = first_cache is not None and first_cache.length > 0
        prefix = None if context is None or has_begun else context.prefix
        if prefix is not None:
            x = torch.cat([pad_rows(prefix, len(x)).to(x.dtype), x], 1)

        layout = lay_out(x, context, first_cache)
        if layout.mask is not None:
            mask = layout.mask
        if not self.config.rotary:
            x = x + sinusoids(layout.positions, self.config.dim).to(x.dtype)
        if context is not None and context.bias is not None:
            x = x + _bias_at(layout.steps, pad_rows(context.bias, len(x)), context.prefix_length)
        if self._is_compiled and torch.is_grad_enabled() and context is not None:
            context = _for_every_row(context, len(x))
        rotary = self._rotary(layout, context)

        for layer, block in enumerate(self.blocks):
            if self.checkpointing and torch.is_grad_enabled():
                x = checkpoint(self._run, block, x, context, mask, rotary, None, use_reentrant=False)
            else:
                x = self._run(block, x, context, mask, rotary, cache[layer] if cache else None)

        if prefix is not None:
            x = x[:, prefix.shape[1] :]
        return self.norm(x)

    def _run(self, block: nn.Module, *arguments: Any) -> Tensor:
        """A checkpoint calls this again in the backward pass, where attention must choose the same kernel."""
        compiling = _room_to_compile() if self._is_compiled else nullcontext()
        with without_cudnn_attention(), compiling:
            return block(*arguments)

    def _rotary(self, layout: StepLayout, context: Context | None) -> Rotary:
        width = self.config.head_dim
        step_rotations = None
        if self.config.rotary:
            step_rotations = rotations_at(layout.positions.unsqueeze(-2), width)  # The same in every head.
        if context is None or not context.has_cross_states or not self.config.progress:
            return Rotary(step_rotations)

        assert context.text_per_frame is not None
        steps = layout.steps.clamp(min=0) if context.prefix_length else layout.steps
        # Speech that runs over its plan stays at the end of the text, where it learnt to stop.
        text_lengths = context.mask.sum(1, keepdim=True)
        text_reached = torch.minimum(context.text_per_frame[:, None] * steps, text_lengths)
        token_middles = torch.arange(context.states.shape[1], device=steps.device) + 0.5
        return Rotary(step_rotations, rotations_at(text_reached[:, None], width), rotations_at(token_middles, width))


def _for_every_row(context: Context, rows: int) -> Context:
    """What cross-attention reads, with zero states for the rows that would skip it.

    That adds the same nothing. Each way of dividing a batch into the two kinds of row would be compiled anew.
    """
    if not context.has_cross_states:
        return context
    mask = pad_rows(context.mask, rows)
    mask[context.rows :, 0] = True
    pace = None if context.text_per_frame is None else pad_rows(context.text_per_frame, rows)
    return Context(pad_rows(context.states, rows), mask, text_per_frame=pace)


def _room_to_compile() -> AbstractContextManager[Any]:
    """Past its limit, which is 8, torch runs every further shape uncompiled."""
    return torch._dynamo.config.patch(recompile_limit=max(MAX_COMPILATIONS, torch._dynamo.config.recompile_limit))


def _initialise(block: nn.Module, depth: int) -> None:
    """Deeper layers start smaller, to keep the residual stream's size level."""
    for layer in block.modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=(2 * depth * layer.in_features) ** -0.5)


def _bias_at(steps: Tensor, bias: Tensor, prefix_length: int) -> Tensor:
    """What a `Context.bias` adds to these steps, as [B, T or 1, D]. It adds nothing to a prefix."""
    if bias.ndim == 2:
        bias = bias[:, None]
    else:
        last_step = bias.shape[1] - 1
        bias = bias.index_select(1, steps.clamp(0, last_step))
    if prefix_length:
        bias = bias * (steps >= 0)[:, None]
    return bias
