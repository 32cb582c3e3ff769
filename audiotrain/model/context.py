"""The conditions of a batch, in the places where the transformer reads them."""

from typing import NamedTuple

from torch import Tensor


class Context(NamedTuple):
    """What `conditioners.fuser.fuse` makes.

    It may cover only a batch's first rows. The rest have the null condition: no cross-attention, bias or prefix.
    """

    states: Tensor  # [B, S, D], for cross-attention. S is 0 where nothing goes there.
    mask: Tensor  # [B, S]. Unless S is 0, every row has at least one True.
    # Added to the frames' inputs. [B, D] goes to every step. Of [B, T, D], vector t goes to step t, and the last one
    # also to all later steps.
    bias: Tensor | None = None
    text_per_frame: Tensor | None = None  # [B], the text positions that a frame takes, for progress positions.
    prefix: Tensor | None = None  # [B, P, D], the states before the first frame.
    prefix_mask: Tensor | None = None  # [B, P], False on padding.

    @property
    def rows(self) -> int:
        return len(self.states)

    @property
    def has_cross_states(self) -> bool:
        return self.states.shape[1] > 0

    @property
    def prefix_length(self) -> int:
        return 0 if self.prefix is None else self.prefix.shape[1]
