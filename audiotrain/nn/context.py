"""Encoded conditions, fused into the form that the transformer reads.

A condition is fused by one of three methods:

- `cross`: every step attends to its states.
- `prefix`: its states come before the first frame. They are read as frames are, and are not scored.
- `sum`: it is added to the frames' inputs, as one vector for each row or one for each frame.

A row whose mask is all False has the null condition, which gives the same result as having no condition.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeVar, get_args

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

FuseMethod = Literal["cross", "prefix", "sum"]
FUSE_METHODS: tuple[FuseMethod, ...] = get_args(FuseMethod)

Tree = TypeVar("Tree")


class Condition(NamedTuple):
    """One condition's encoded states, and how to fuse them."""

    states: Tensor  # [B, S, D]. For `sum`, S counts frames, and a [B, D] tensor is added to every frame.
    mask: Tensor  # As `states` without its last axis. False on padding, and where the condition is not given.
    fuse_method: FuseMethod


class Context(NamedTuple):
    """All the conditions of a batch, as `fuse` arranges them.

    It may cover only the first rows of a batch. The other rows have the null condition: no cross-attention, no bias,
    and no prefix unless there is a `null_prefix`. So for guidance, run a batch of tokens twice as large.
    """

    states: Tensor  # [B, S, D], for cross-attention. S is 0 if no condition uses that.
    mask: Tensor  # [B, S]. Unless S is 0, every row has at least one True.
    # Added to the frames' inputs. [B, D] goes to every step. Of [B, T, D], vector t goes to step t, and the last vector
    # also goes to all later steps.
    bias: Tensor | None = None
    text_per_frame: Tensor | None = None  # [B], how many text positions a frame advances, for progress positions.
    prefix: Tensor | None = None  # [B, P, D], the states before the first frame.
    prefix_mask: Tensor | None = None  # [B, P], False on padding.
    null_prefix: Tensor | None = None  # [B, P, D], for the second copy of each row, which guidance adds.

    @property
    def rows(self) -> int:
        return len(self.states)

    @property
    def has_cross_states(self) -> bool:
        return self.states.shape[1] > 0

    @property
    def prefix_length(self) -> int:
        return 0 if self.prefix is None else self.prefix.shape[1]

    def covering(self, rows: int) -> "Context":
        """The context for a batch of `rows` rows. If the batch has guidance's copies, they get the null prefixes."""
        if self.null_prefix is None or rows <= self.rows:
            return self
        assert self.prefix is not None and self.prefix_mask is not None
        prefix = torch.cat([self.prefix, self.null_prefix])
        return self._replace(prefix=prefix, prefix_mask=self.prefix_mask.repeat(2, 1), null_prefix=None)

    def first_row(self) -> "Context":
        return tree_map_only(Tensor, lambda tensor: tensor[:1], self)

    def in_precision(self, dtype: torch.dtype) -> "Context":
        states = {name: getattr(self, name) for name in ("states", "bias", "prefix", "null_prefix")}
        return self._replace(**{name: value.to(dtype) for name, value in states.items() if value is not None})


def fuse(conditions: Sequence[Condition], frames: Tensor) -> Context:
    """Fuse one or more conditions. `frames`, [B], is each row's planned length.

    Within `cross` and within `prefix`, conditions follow each other in order. Progress positions run along the first
    condition in `cross`.
    """
    cross, prefix, summed = ([one for one in conditions if one.fuse_method == method] for method in FUSE_METHODS)
    like = conditions[0].states
    context = Context(like.new_zeros(len(like), 0, like.shape[-1]), like.new_zeros(len(like), 0, dtype=torch.bool))
    if cross:
        states, mask = _concatenate(cross)
        context = Context(states, open_empty_rows(mask), text_per_frame=cross[0].mask.sum(1) / frames)
    if prefix:
        states, mask = _concatenate(prefix)
        context = context._replace(prefix=states, prefix_mask=mask)
    if summed:
        context = context._replace(bias=_add(summed))
    return context


def open_empty_rows(mask: Tensor) -> Tensor:
    """Unmask the first position of each row that has nothing to attend to, since some kernels would give NaN."""
    is_empty = ~mask.any(1, keepdim=True)
    return torch.cat([mask[:, :1] | is_empty, mask[:, 1:]], 1)


def pad_rows(tensor: Tensor, rows: int) -> Tensor:
    """Append zeros for the rows that a context does not cover."""
    other_axes = (0, 0) * (tensor.ndim - 1)
    return F.pad(tensor, (*other_axes, 0, rows - len(tensor)))


def to_device(tree: Tree, device: torch.device, non_blocking: bool = False) -> Tree:
    """Move every tensor in nested tuples, lists and dictionaries."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=non_blocking), tree)


def _concatenate(conditions: Sequence[Condition]) -> tuple[Tensor, Tensor]:
    """States and masks, end to end. Masked states become zeros, so that attending to them adds nothing."""
    states = torch.cat([condition.states for condition in conditions], 1)
    mask = torch.cat([condition.mask for condition in conditions], 1)
    return states * mask[..., None], mask


def _add(conditions: Sequence[Condition]) -> Tensor:
    """A `Context.bias`: [B, D] if every condition is one vector for each row, and otherwise [B, frames + 1, D]."""
    terms = [condition.states * condition.mask[..., None] for condition in conditions]
    lengths = [term.shape[1] for term in terms if term.ndim == 3]
    if lengths:
        steps = max(lengths) + 1
        terms = [term[:, None] if term.ndim == 2 else F.pad(term, (0, 0, 0, steps - term.shape[1])) for term in terms]
    return sum(terms[1:], start=terms[0])
