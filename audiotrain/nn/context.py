"""The conditions of a batch, in the places where the transformer reads them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Context(NamedTuple):
    """What `conditioners.fuser.fuse` makes.

    It may cover only a batch's first rows. The rest have the null condition: no cross-attention or bias, and
    no prefix unless there is a `null_prefix`.
    """

    states: Tensor  # [B, S, D], for cross-attention. S is 0 where nothing goes there.
    mask: Tensor  # [B, S]. Unless S is 0, every row has at least one True.
    # Added to the frames' inputs. [B, D] goes to every step. Of [B, T, D], vector t goes to step t, and the last one
    # also to all later steps.
    bias: Tensor | None = None
    text_per_frame: Tensor | None = None  # [B], the text positions that a frame takes, for progress positions.
    prefix: Tensor | None = None  # [B, P, D], the states before the first frame.
    prefix_mask: Tensor | None = None  # [B, P], False on padding.
    null_prefix: Tensor | None = None  # [B, P, D], for the second copy of each row, which guidance makes.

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
        """For a batch of so many rows: with the null prefixes after the others, if it has the copies for them."""
        if self.null_prefix is None or rows <= self.rows:
            return self
        assert self.prefix is not None and self.prefix_mask is not None
        prefix = torch.cat([self.prefix, self.null_prefix])
        return self._replace(prefix=prefix, prefix_mask=self.prefix_mask.repeat(2, 1), null_prefix=None)

    def in_precision(self, dtype: torch.dtype) -> "Context":
        states = {name: getattr(self, name) for name in ("states", "bias", "prefix", "null_prefix")}
        return self._replace(**{name: value.to(dtype) for name, value in states.items() if value is not None})
