"""One layer of the transformer."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain.nn.attention import CrossAttention, SelfAttention
from audiotrain.nn.config import TransformerConfig
from audiotrain.nn.context import Context
from audiotrain.nn.kv_cache import LayerCache
from audiotrain.nn.positions import Rotary


class LayerNorm(nn.LayerNorm):
    """In its input's precision, also where FSDP hands it bfloat16 weights."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight.to(input.dtype)
        return F.layer_norm(input, self.normalized_shape, weight, self.bias.to(input.dtype), self.eps)


class Block(nn.Module):
    """Pre-norm self-attention, cross-attention, and a feed-forward layer with exact GELU.

    LayerNorms have a bias and linear layers have none, so attending to zero states adds exactly nothing.
    """

    def __init__(self, config: TransformerConfig, cross_attention: bool) -> None:
        super().__init__()
        dim = config.dim
        self.self_norm = LayerNorm(dim)
        self.self_attention = SelfAttention(dim, config.num_heads)
        if cross_attention:
            self.cross_norm = LayerNorm(dim)
            self.cross_attention = CrossAttention(dim, config.num_heads, config.progress)
        self.feed_norm = LayerNorm(dim)
        self.up = nn.Linear(dim, config.hidden_scale * dim, bias=False)
        self.down = nn.Linear(config.hidden_scale * dim, dim, bias=False)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self, x: Tensor, context: Context | None, mask: Tensor | None, rotary: Rotary, cache: LayerCache | None
    ) -> Tensor:
        attended = self.self_attention(self.self_norm(x), mask, rotary, cache)
        x = x + self.dropout(attended)
        if context is not None and context.has_cross_states:
            x = self._condition(x, context, rotary, cache)
        hidden = F.gelu(self.up(self.feed_norm(x)))
        return x + self.dropout(self.down(hidden))

    def _condition(self, x: Tensor, context: Context, rotary: Rotary, cache: LayerCache | None) -> Tensor:
        null_rows = len(x) - context.rows
        if null_rows <= 0:
            return self._cross_attend(x, context, rotary, cache)
        # Rows with the null condition come last in the batch, and skip cross-attention.
        conditioned, null = x.split([context.rows, null_rows])
        return torch.cat([self._cross_attend(conditioned, context, rotary, cache), null])

    def _cross_attend(self, x: Tensor, context: Context, rotary: Rotary, cache: LayerCache | None) -> Tensor:
        attended = self.cross_attention(self.cross_norm(x), context, rotary, cache)
        return x + self.dropout(attended)
