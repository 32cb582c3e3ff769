"""The three places where a condition can go, and the one function that puts each in its place.

- `cross`: states that every step attends to.
- `prefix`: states before the first frame. They are read as frames are, and are not scored.
- `sum`: added to the frames' inputs, as one vector for each row or one for each frame.

A row whose mask is all False has the null condition, which is the same as having no condition.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.nn import functional as F

from audiotrain.nn.context import Context

Place = Literal["cross", "prefix", "sum"]
PLACES: tuple[Place, ...] = get_args(Place)


class Condition(NamedTuple):
    """Encoded states, and where they go."""

    states: Tensor  # [B, S, D]. For `sum`, S counts frames, and [B, D] goes to every frame.
    mask: Tensor  # As `states`, less its last axis. False on padding, and where the condition is not given.
    place: Place


def fuse(conditions: Sequence[Condition], frames: Tensor) -> Context:
    """One or more conditions as the language model reads them. `frames`, [B], is each row's planned length.

    Within `cross` and `prefix` they follow each other, in order. Progress positions run along the first in `cross`.
    """
    by_place: dict[Place, list[Condition]] = {place: [] for place in PLACES}
    for condition in conditions:
        by_place[condition.place].append(condition)

    context = _without_cross_attention(conditions[0].states)
    if by_place["cross"]:
        states, mask = _concatenate(by_place["cross"])
        text_lengths = by_place["cross"][0].mask.sum(1)
        context = Context(states, open_empty_rows(mask), text_per_frame=text_lengths / frames)
    if by_place["prefix"]:
        states, mask = _concatenate(by_place["prefix"])
        context = context._replace(prefix=states, prefix_mask=mask)
    if by_place["sum"]:
        context = context._replace(bias=_add(by_place["sum"]))
    return context


def open_empty_rows(mask: Tensor) -> Tensor:
    """Open the first position of rows with nothing to attend to, for which some kernels give NaN."""
    is_empty = ~mask.any(1, keepdim=True)
    return torch.cat([mask[:, :1] | is_empty, mask[:, 1:]], 1)


def _without_cross_attention(like: Tensor) -> Context:
    states = like.new_zeros(len(like), 0, like.shape[-1])
    mask = like.new_zeros(len(like), 0, dtype=torch.bool)
    return Context(states, mask)


def _concatenate(conditions: Sequence[Condition]) -> tuple[Tensor, Tensor]:
    """States and mask, end to end. Masked states are zeros, and attending to those adds nothing."""
    states = torch.cat([condition.states for condition in conditions], 1)
    mask = torch.cat([condition.mask for condition in conditions], 1)
    return states * mask[..., None], mask


def _add(conditions: Sequence[Condition]) -> Tensor:
    """[B, D] if every condition is one vector for each row, and else [B, frames + 1, D]: see `Context.bias`."""
    terms = [condition.states * condition.mask[..., None] for condition in conditions]
    lengths = [term.shape[1] for term in terms if term.ndim == 3]
    if lengths:
        terms = [_for_each_frame(term, max(lengths) + 1) for term in terms]
    return sum(terms[1:], start=terms[0])


def _for_each_frame(term: Tensor, frames: int) -> Tensor:
    if term.ndim == 2:
        return term[:, None]
    return F.pad(term, (0, 0, 0, frames - term.shape[1]))
