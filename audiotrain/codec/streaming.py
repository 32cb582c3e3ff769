"""Decoding tokens to audio in chunks of bounded size."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from audiotrain.codec.base import Codec, decode_channels

LOOKAHEAD = 8  # Frames. Every built-in codec's decoder looks less far ahead than this.
MAX_RUNS = 1000  # Buffered apart. More are joined, since a tensor takes far more memory than one frame's tokens.


def decode_stream(codec: Codec, runs: Iterable[Tensor], frames: int) -> Iterator[tuple[Tensor, np.ndarray]]:
    """Regroup [K, any] runs of tokens, and yield each chunk of `frames` with its samples."""
    decoder = ChunkDecoder(codec)
    for run in runs:
        decoder.add(run)
        yield from decoder.read(frames)
    yield from decoder.read(frames, is_end=True)


class ChunkDecoder:
    """Decodes each chunk with its neighbours' edges, and fades into it from the one before so that no seam clicks."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._runs: list[Tensor] = []  # Some history, and then the pending frames.
        self._history_frames = 0
        self._pending_frames = 0
        self._overlap = np.zeros(0, np.float32)  # The next frame's samples, as decoded with the chunk before it.

    def add(self, tokens: Tensor) -> None:
        """Buffer [K, N] more tokens."""
        self._runs.append(tokens)
        self._pending_frames += tokens.shape[1]
        if len(self._runs) > MAX_RUNS:
            self._runs = [torch.cat(self._runs, 1)]

    def pending_tokens(self) -> Tensor:
        """The [K, T] tokens that are not yet read."""
        return torch.cat(self._runs, 1)[:, self._history_frames :]

    def read(self, frames: int, is_end: bool = False) -> Iterator[tuple[Tensor, np.ndarray]]:
        """The tokens and samples of each chunk of `frames` that is buffered along with the decoder's lookahead.

        With `is_end`, the remaining frames follow as a last chunk, which may be a little longer than the others.
        """
        while self._pending_frames > frames + LOOKAHEAD:
            yield self._decode(frames)
        if is_end and self._pending_frames:
            yield self._decode(self._pending_frames)

    def _decode(self, frames: int) -> tuple[Tensor, np.ndarray]:
        hop = self._codec.hop
        tokens = torch.cat(self._runs, 1)
        start = self._history_frames
        stop = start + frames
        decoded = decode_channels(self._codec, tokens[:, : stop + LOOKAHEAD])
        samples = decoded[..., start * hop :].cpu().numpy()
        fade_from(self._overlap, samples)

        self._overlap = samples[..., frames * hop : (frames + 1) * hop]
        self._history_frames = min(stop, max(self._codec.context, LOOKAHEAD))
        self._runs = [tokens[:, stop - self._history_frames :]]
        self._pending_frames -= frames
        return tokens[:, start:stop], samples[..., : frames * hop]


def fade_from(overlap: np.ndarray, samples: np.ndarray) -> None:
    """Cross-fade from `overlap` into the start of `samples`, in place."""
    length = overlap.shape[-1]
    fade = np.linspace(0, 1, length, dtype=np.float32)
    samples[..., :length] = overlap + fade * (samples[..., :length] - overlap)
