"""Self-attention and cross-attention, with their positional encodings and their key-value cache."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain.nn.context import Context
from audiotrain.nn.kernels import cross_attention
from audiotrain.utils.errors import UserError
from audiotrain.utils.rebuildable import Rebuildable

POSITION_BASE = 10000  # The lowest frequency is about 1 / POSITION_BASE radians a step.
STEP_AXIS = 2  # Of [B, heads, T, head width].
# With progress positions, the first head starts out the most tied to its position in the text, and the last the least.
FIRST_ANCHOR = 2
LAST_ANCHOR = 0.5


class Rotary(NamedTuple):
    """Rotary positions as unit complex numbers. A field is None where the model does not use it."""

    steps: Tensor | None = None  # For self-attention's queries and keys.
    queries: Tensor | None = None  # For cross-attention's queries.
    keys: Tensor | None = None  # For cross-attention's keys.


def sinusoids(steps: Tensor, dim: int) -> Tensor:
    """[..., T] positions to [..., T, dim], with the cosines first as in MusicGen."""
    half = dim // 2
    log_ratio = -math.log(POSITION_BASE) / (half - 1)
    frequencies = torch.exp(torch.arange(half, device=steps.device) * log_ratio)
    angles = steps[..., None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], -1)


def rotations_at(positions: Tensor, width: int) -> Tensor:
    """[..., T] positions to [..., T, width / 2] rotations."""
    exponents = torch.arange(0, width, 2, device=positions.device) / width
    angles = positions[..., None] * POSITION_BASE**-exponents
    return torch.polar(torch.ones_like(angles), angles)


def rotate(x: Tensor, rotations: Tensor | None) -> Tensor:
    """Rotate each neighbouring pair of values along the last axis."""
    if rotations is None:
        return x
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotations).flatten(-2).to(x.dtype)


class LayerCache:
    """What one layer remembers between decoding steps. The buffers are allocated once, for `capacity` steps."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0  # The steps before the current call, including those of a prefix. The transformer advances it.
        self.past: tuple[Tensor, Tensor] | None = None  # Self-attention's keys and values.
        self.context: tuple[Tensor, Tensor] | None = None  # Cross-attention's keys and values, computed once.
        self.state: dict[str, Any] = {}  # For a custom layer's own state, such as a convolution's last inputs.
        # Once set, the next step's index is read from this [1] tensor and no shape changes, as a CUDA graph needs.
        self.position: Tensor | None = None

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Append [B, heads, T, head width] keys and values, and return all so far.

        With a `position`, it returns the whole buffers.
        """
        steps = keys.shape[STEP_AXIS]
        if self.past is None:
            key_buffer, value_buffer = (x.new_zeros(*x.shape[:2], self.capacity, x.shape[3]) for x in (keys, values))
            self.past = (key_buffer, value_buffer)
        elif steps > 1:
            raise ValueError("After its first call, a cache takes one step at a time.")

        all_keys, all_values = self.past
        if self.position is not None:
            all_keys.index_copy_(STEP_AXIS, self.position, keys)
            all_values.index_copy_(STEP_AXIS, self.position, values)
            return all_keys, all_values

        all_keys.narrow(STEP_AXIS, self.length, steps).copy_(keys)
        all_values.narrow(STEP_AXIS, self.length, steps).copy_(values)
        filled = self.length + steps
        return all_keys.narrow(STEP_AXIS, 0, filled), all_values.narrow(STEP_AXIS, 0, filled)


def stock_linear(inputs: int, outputs: int) -> nn.Linear:
    """A layer without a bias, which the transformer initialises once all of its blocks are built."""
    layer = nn.Linear(inputs, outputs, bias=False)
    if not layer.weight.is_meta:
        vars(layer)["first_checksum"] = layer.weight.detach().sum()
    return layer


def initialise_stock_layers(block: nn.Module, depth: int) -> None:
    """Draw the weights of a block's `stock_linear` layers. Deeper ones start smaller, to keep the residuals level.

    A layer that a subclass has added, or has initialised itself, is left as it is.
    """
    for layer in block.modules():
        checksum = vars(layer).pop("first_checksum", None)
        if isinstance(layer, nn.Linear) and checksum is not None and checksum == layer.weight.detach().sum():
            nn.init.normal_(layer.weight, std=(2 * depth * layer.in_features) ** -0.5)


def split_heads(x: Tensor, parts: int, heads: int) -> Tensor:
    """[B, T, parts * D] to [parts, B, heads, T, D / heads]."""
    return x.unflatten(-1, (parts, heads, -1)).permute(2, 0, 3, 1, 4)


class Attention(Rebuildable):
    """Multi-head self-attention. Choose a subclass with `model.attention._target_`.

        class SigmoidAttention(audiotrain.nn.Attention):
            def __init__(self, *args, offset=-4.0, **kwargs):  # model.attention.offset=-3
                super().__init__(*args, **kwargs)
                self.offset = offset

            def attend(self, queries, keys, values, mask):
                scores = queries @ keys.mT / self.head_dim**0.5
                return (torch.sigmoid(scores + self.offset) * mask) @ values

    Override `queries_keys_values`, `attend` or `forward`. The first two get the key-value cache for free. Before it
    generates, a model with a custom class checks that cached steps equal a whole pass. If they do not, it recomputes
    the whole sequence at every step, which is correct but slow.
    """

    supplied = ("dim", "heads", "layer")

    def __init__(self, dim: int, heads: int, layer: int = 0) -> None:
        """`layer` is the index of the block that holds this attention, from 0."""
        super().__init__()
        self.dim = dim
        self.heads = heads
        self.head_dim = dim // heads
        self.layer = layer
        self.qkv = stock_linear(dim, 3 * dim)
        self.out = stock_linear(dim, dim)
        self._needs_explicit_mask = self.overrides("attend")

    def forward(self, x: Tensor, mask: Tensor | None, rotary: Rotary, cache: LayerCache | None) -> Tensor:
        """[B, T, D] to [B, T, D]. With a cache, `x` holds only the steps that follow the cached ones.

        `mask` is None for plain causal attention, and otherwise as in `attend`.
        """
        queries, keys, values = self.queries_keys_values(x)
        queries = rotate(queries, rotary.steps)
        keys = rotate(keys, rotary.steps)
        if cache is not None:
            keys, values = cache.extend(keys, values)
        if mask is None and self._needs_explicit_mask:
            new_steps, steps = queries.shape[STEP_AXIS], keys.shape[STEP_AXIS]
            mask = queries.new_ones(1, 1, new_steps, steps, dtype=torch.bool).tril(steps - new_steps)
        attended = self.attend(queries, keys, values, mask)
        if self._needs_explicit_mask and attended.shape[:3] != queries.shape[:3]:
            raise UserError(
                f"{self.built_class.__name__}.attend must return [B, heads, T, head_dim] as its queries are, which "
                f"here is {list(queries.shape)}, and it returned {list(attended.shape)}."
            )
        return self.out(attended.transpose(1, 2).flatten(2))

    def queries_keys_values(self, x: Tensor) -> tuple[Tensor, ...]:
        """[B, T, D] to three [B, heads, T, head_dim] tensors, before any rotary positions are applied."""
        return split_heads(self.qkv(x), 3, self.heads).unbind()

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        """[B, heads, T, head_dim] queries over [B, heads, S, head_dim] keys and values, to the queries' shape.

        The queries belong to the last T of the S steps, so T is 1 while decoding. An override always gets a `mask`: a
        boolean tensor that broadcasts to [B, heads, T, S] and is True where a query may see a key.
        """
        # A single query is the last step's, which sees every key.
        if mask is None and queries.shape[STEP_AXIS] > 1:
            return F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        return F.scaled_dot_product_attention(queries, keys, values, mask)


class CrossAttention(nn.Module):
    """Attention from the frames to a context's states."""

    def __init__(self, dim: int, heads: int, progress: bool) -> None:
        super().__init__()
        self.heads = heads
        # Added to queries and keys alike. Once rotated, its product with itself peaks where their positions meet.
        self.anchor: nn.Parameter | None = None
        if progress:
            self.anchor = nn.Parameter(torch.linspace(FIRST_ANCHOR, LAST_ANCHOR, heads).repeat_interleave(dim // heads))
        self.q = stock_linear(dim, dim)
        self.kv = stock_linear(dim, 2 * dim)
        self.out = stock_linear(dim, dim)

    def forward(self, x: Tensor, context: Context, rotary: Rotary, cache: LayerCache | None) -> Tensor:
        """[B, T, D] to [B, T, D], with a row of `x` for each row of the context."""
        keys, values = self._keys_and_values(context, rotary, cache)
        position_queries = None
        if self.anchor is not None:
            position_queries = partial(self._with_progress, rotations=rotary.queries)
        return cross_attention(x, keys, values, context.mask, self.q, self.out, position_queries)

    def weights(self, x: Tensor, context: Context, rotary: Rotary, cache: LayerCache | None) -> Tensor:
        """The [B, heads, T, S] attention weights of `forward`, which its fused kernel does not return."""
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
