"""Reading a file at any rate, as mono [samples] or as stereo [2, samples]."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from dataclasses import replace

import numpy as np
import soxr

from audiotrain.audio.decoding import BLOCK_FRAMES, AudioRef, Decoder, decode, failures_named

BLOCKS_KEPT = 4  # A read runs a block or two past its end, and the next read may start a little before that end.


def read(
    path: AudioRef,
    rate: int,
    start: float = 0.0,
    samples: int | None = None,
    channel: int | None = None,
    channels: int = 1,
) -> np.ndarray:
    """Audio at `rate` from `start` seconds on: all of it, or at most `samples`. Channels are as in `stream`."""
    blocks = [silence(0, channels)]
    length = 0
    with closing(stream(path, rate, start, channel, channels)) as source:
        for block in source:
            blocks.append(block)
            length += block.shape[-1]
            if samples is not None and length >= samples:
                break
    return np.concatenate(blocks, -1)[..., :samples]


def stream(
    path: AudioRef, rate: int, start: float = 0.0, channel: int | None = None, channels: int = 1
) -> Generator[np.ndarray, None, None]:
    """A file from `start` seconds on, as blocks at `rate`, in constant memory.

    Blocks are mono [samples], with `channel` as in `to_mono`, or [2, samples] for `channels=2`.
    """
    reader = _forward_reader.get()
    with reader.decode_from(path, start) if reader else decode(path) as source:
        first_frame = round(start * source.rate)
        to_skip = first_frame - source.seek(first_frame) if first_frame else 0
        resampler = soxr.ResampleStream(source.rate, rate, channels, dtype="float32") if source.rate != rate else None
        for block in source.blocks:
            if to_skip < len(block):
                mixed = to_mono(block[to_skip:], channel) if channels == 1 else _to_stereo(block[to_skip:])
                yield (resampler.resample_chunk(mixed) if resampler else mixed).T
            to_skip = max(to_skip - len(block), 0)
        if resampler:
            yield resampler.resample_chunk(silence(0, channels).T, last=True).T


def silence(samples: int, channels: int = 1) -> np.ndarray:
    return np.zeros(samples if channels == 1 else (channels, samples), np.float32)


def channels_of(samples: np.ndarray) -> int:
    return 1 if samples.ndim == 1 else len(samples)


def mixed_down(samples: np.ndarray) -> np.ndarray:
    """[samples] or [2, samples] to [samples]."""
    return samples if samples.ndim == 1 else samples.mean(0)


def in_blocks(samples: np.ndarray) -> Iterator[np.ndarray]:
    """[samples] or [channels, samples] as views of at most `BLOCK_FRAMES`."""
    return (samples[..., start : start + BLOCK_FRAMES] for start in range(0, samples.shape[-1], BLOCK_FRAMES))


def in_pieces(blocks: Iterable[np.ndarray], samples: int) -> Iterator[np.ndarray]:
    """Mono blocks regrouped into pieces of that many samples. The last piece may be shorter."""
    waiting = []
    length = 0
    for block in blocks:
        waiting.append(block)
        length += len(block)
        while length >= samples:
            joined = np.concatenate(waiting)
            yield joined[:samples]
            waiting = [joined[samples:]]
            length -= samples
    if length:
        yield np.concatenate(waiting)


def first_samples(blocks: Iterable[np.ndarray], samples: int) -> Iterator[np.ndarray]:
    """Mono blocks, up to that many samples in all."""
    for block in blocks:
        if samples <= 0:
            return
        yield block[:samples]
        samples -= len(block)


def to_mono(block: np.ndarray, channel: int | None = None) -> np.ndarray:
    """The mean of the channels, or one `channel` alone: [frames, channels] to [frames]."""
    channels = block.shape[1]
    if channels == 1 or channel is not None:
        return np.ascontiguousarray(block[:, channel or 0])
    # A product is several times faster than a mean over so short an axis.
    return block @ np.full(channels, 1 / channels, np.float32)


def _to_stereo(block: np.ndarray) -> np.ndarray:
    """[frames, channels] to [frames, 2]. Mono is in the middle, and so are a surround file's further channels."""
    channels = block.shape[1]
    if channels <= 2:
        return block.repeat(2 // channels, 1)
    # Formats order those channels differently, so all are treated alike. Mixed down, the result equals `to_mono`'s.
    return (block[:, :2] + block[:, 2:].sum(1, keepdims=True) / 2) * (2 / channels)


class _ForwardReader(ExitStack):
    """Keeps a file that cannot seek open between reads, with the last blocks that were decoded from it."""

    _ref: AudioRef | None = None
    _decoder: Decoder
    _recent: deque[np.ndarray]
    _position: int  # The frame after the recent blocks.

    @contextmanager
    def decode_from(self, ref: AudioRef, seconds: float) -> Iterator[Decoder]:
        """As `decode`, for a read that will seek to that time."""
        if ref != self._ref or self._earliest_frame() > round(seconds * self._decoder.rate):
            self.close()
            self._ref = None
            self._decoder = self.enter_context(decode(ref))
            self._recent = deque(maxlen=BLOCKS_KEPT)
            self._position = 0
        with failures_named(ref):
            if self._decoder.can_seek:
                yield self._decoder
            else:
                self._ref = ref
                first = self._earliest_frame()
                yield replace(self._decoder, blocks=self._blocks(self._decoder), seek=lambda frame: first)

    def _earliest_frame(self) -> int:
        return self._position - sum(map(len, self._recent))

    def _blocks(self, decoder: Decoder) -> Iterator[np.ndarray]:
        yield from list(self._recent)
        for block in decoder.blocks:
            self._recent.append(block)
            self._position += len(block)
            yield block


_forward_reader: ContextVar[_ForwardReader | None] = ContextVar("forward_reader", default=None)


@contextmanager
def reading_forward() -> Iterator[None]:
    """Inside this, a read that starts later in the same file continues from the previous read, with the same result.

    An MP3 or M4A cannot seek to an exact sample, so each read would otherwise decode all the audio before it.
    """
    outer = _forward_reader.get()
    with _ForwardReader() as reader:
        _forward_reader.set(reader)
        try:
            yield
        finally:
            _forward_reader.set(outer)
