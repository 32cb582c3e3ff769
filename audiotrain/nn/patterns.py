"""Codebook patterns. Each stream of tokens runs some steps late, so that one step predicts a token of every stream."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from audiotrain.utils.errors import UserError

MAX_DELAY = 1000  # In steps.


@dataclass(frozen=True)
class DelayPattern:
    """Stream k holds frame t at step t + `delays[k]`.

    MusicGen's delays are 0, 1, 2, 3. In stereo, with the channels' codebooks interleaved, they are 0, 0, 1, 1, 2, 2,
    3, 3. With all zeros, which is the parallel pattern, a whole frame is predicted at once.
    """

    delays: tuple[int, ...]

    def __post_init__(self) -> None:
        if not self.delays or not all(type(delay) is int and 0 <= delay <= MAX_DELAY for delay in self.delays):
            raise UserError(
                f"A delay pattern needs a whole number from 0 to {MAX_DELAY} for each stream, not {list(self.delays)}."
            )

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
        """The first stream to reach each frame. Only this stream can end a sequence."""
        return self.delays.index(self.min_delay)

    def apply(self, tokens: Tensor, padding_token: int, start_token: int | None = None) -> Tensor:
        """[B, K, T] frames to [B, K, T + max_delay] steps.

        A stream holds `start_token`, which by default is padding, before its first frame, and padding after its last.
        """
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
        streams = zip(delayed.unbind(1), self.delays, strict=True)
        return torch.stack([stream.narrow(1, delay, frames) for stream, delay in streams], 1)
