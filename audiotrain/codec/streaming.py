"""From tokens to sound, in pieces of bounded size."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from audiotrain.codec.base import Codec, decode_channels

LOOKAHEAD = 8  # Frames. Every built-in codec's decoder looks less far ahead than this.


def decode_stream(codec: Codec, pieces: Iterable[Tensor], frames: int) -> Iterator[tuple[Tensor, np.ndarray]]:
    """Regroup [K, any] tokens, and yield each chunk of `frames` with its samples. The last chunk may be longer.

    Each chunk is decoded with its neighbours' edges, and faded into from the one before so that no seam clicks.
    """
    decoder = ChunkDecoder(codec)
    for piece in pieces:
        decoder.add(piece)
        while decoder.whole_chunk(frames):
            yield decoder.take(frames)
    if decoder.pending_frames:
        yield decoder.take(decoder.pending_frames)


class ChunkDecoder:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._pieces: list[Tensor] = []  # Some history, and then the pending frames.
        self._history_frames = 0
        self.pending_frames = 0
        self._overlap = np.zeros(0, np.float32)  # The next frame's samples, as decoded with the chunk before it.

    def add(self, piece: Tensor) -> None:
        self._pieces.append(piece)
        self.pending_frames += piece.shape[1]

    def whole_chunk(self, frames: int) -> int:
        """`frames`, once so many are pending with enough after them, and until then 0."""
        return frames if self.pending_frames > frames + LOOKAHEAD else 0

    def take(self, frames: int) -> tuple[Tensor, np.ndarray]:
        """The tokens and samples of the next pending frames."""
        hop = self._codec.hop
        tokens = torch.cat(self._pieces, 1)
        start = self._history_frames
        stop = start + frames
        decoded = decode_channels(self._codec, tokens[:, : stop + LOOKAHEAD])
        samples = decoded[..., start * hop :].cpu().numpy()
        fade_from(self._overlap, samples)

        self._overlap = samples[..., frames * hop : (frames + 1) * hop]
        self._history_frames = min(stop, max(self._codec.context, LOOKAHEAD))
        self._pieces = [tokens[:, stop - self._history_frames :]]
        self.pending_frames -= frames
        return tokens[:, start:stop], samples[..., : frames * hop]


def fade_from(overlap: np.ndarray, samples: np.ndarray) -> None:
    """Cross-fade from `overlap` into the start of `samples`, in place."""
    length = overlap.shape[-1]
    fade = np.linspace(0, 1, length, dtype=np.float32)
    samples[..., :length] = overlap + fade * (samples[..., :length] - overlap)
