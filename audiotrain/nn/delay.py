"""Delay patterns. Each stream of tokens runs some steps late, so that one step can predict a token of every stream."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from audiotrain.utils.errors import UserError


@dataclass(frozen=True)
class DelayPattern:
    """Stream k holds frame t at step t + `delays[k]`.

    MusicGen's delays are 0, 1, 2, 3. In stereo, with the channels' codebooks interleaved, they are 0, 0, 1, 1, 2, 2,
    3, 3. With all zeros a whole frame is predicted at once.
    """

    delays: tuple[int, ...]

    def __post_init__(self) -> None:
        delays = tuple(self.delays)  # A stored model gives a list.
        if not delays or not all(type(delay) is int and delay >= 0 for delay in delays):
            raise UserError(f"A delay pattern needs a whole number, 0 or more, for each stream, not {list(delays)}.")
        object.__setattr__(self, "delays", delays)

    @classmethod
    def staggered(cls, streams: int, channels: int = 1) -> Self:
        """MusicGen's pattern: each channel's codebook k runs k steps late."""
        return cls(tuple(stream // channels for stream in range(streams)))

    @property
    def min_delay(self) -> int:
        return min(self.delays)

    @property
    def max_delay(self) -> int:
        return max(self.delays)

    @property
    def leader(self) -> int:
        """The first stream to reach each frame. It is the one that can end a sequence."""
        return self.delays.index(self.min_delay)

    def apply(self, tokens: Tensor, padding_token: int, start_token: int | None = None) -> Tensor:
        """[B, K, T] frames to [B, K, T + max_delay] steps. The corners are padding, or the first is `start_token`."""
        if start_token is None:
            start_token = padding_token
        streams = []
        for stream, delay in zip(tokens.unbind(1), self.delays, strict=True):
            started = F.pad(stream, (delay, 0), value=start_token)
            streams.append(F.pad(started, (0, self.max_delay - delay), value=padding_token))
        return torch.stack(streams, 1)

    def undo(self, delayed: Tensor) -> Tensor:
        """[B, K, T + max_delay, ...] steps back to [B, K, T, ...] frames."""
        frames = delayed.shape[2] - self.max_delay
        streams = []
        for stream, delay in zip(delayed.unbind(1), self.delays, strict=True):
            streams.append(stream.narrow(1, delay, frames))
        return torch.stack(streams, 1)

    @staticmethod
    def inputs(delayed: Tensor, padding_token: int) -> Tensor:
        """What the model reads to predict each step of [B, K, steps]: the step before it, and padding at first."""
        return F.pad(delayed[..., :-1], (1, 0), value=padding_token)
