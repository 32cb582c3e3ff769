"""Reading a file as mono samples at any rate."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing

import numpy as np
import soxr

from audiotrain.audio.decoding import Decoder
from audiotrain.audio.forward import decode_from
from audiotrain.audio.members import AudioRef


def read(
    path: AudioRef, rate: int, start: float = 0.0, samples: int | None = None, channel: int | None = None
) -> np.ndarray:
    """Mono audio at `rate` from `start` seconds on: all of it, or at most `samples`. `channel` is as in `to_mono`."""
    blocks = [np.zeros(0, np.float32)]
    length = 0
    with closing(stream(path, rate, start, channel)) as source:
        for block in source:
            blocks.append(block)
            length += len(block)
            if samples is not None and length >= samples:
                break
    return np.concatenate(blocks)[:samples]


def stream(
    path: AudioRef, rate: int, start: float = 0.0, channel: int | None = None
) -> Generator[np.ndarray, None, None]:
    """A file from `start` seconds on, as mono blocks at `rate`, in constant memory."""
    with decode_from(path, start) as source:
        blocks = _mono_blocks(source, round(start * source.rate), channel)
        if source.rate != rate:
            blocks = _resampled(blocks, source.rate, rate)
        yield from blocks


def in_pieces(blocks: Iterable[np.ndarray], samples: int) -> Iterator[np.ndarray]:
    """The same audio in pieces of that many samples, and then whatever is left."""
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


def to_mono(block: np.ndarray, channel: int | None = None) -> np.ndarray:
    """The mean of the channels, or one `channel` alone: [frames, channels] to [frames]."""
    channels = block.shape[1]
    if channels == 1 or channel is not None:
        return np.ascontiguousarray(block[:, channel or 0])
    # A product is several times faster than a mean over so short an axis.
    return block @ np.full(channels, 1 / channels, np.float32)


def _mono_blocks(source: Decoder, first_frame: int, channel: int | None) -> Iterator[np.ndarray]:
    frames_to_skip = 0
    if first_frame:
        frames_to_skip = first_frame - source.seek(first_frame)
    for block in source.blocks:
        if frames_to_skip < len(block):
            yield to_mono(block[frames_to_skip:], channel)
        frames_to_skip = max(frames_to_skip - len(block), 0)


def _resampled(blocks: Iterator[np.ndarray], from_rate: int, to_rate: int) -> Iterator[np.ndarray]:
    resampler = soxr.ResampleStream(from_rate, to_rate, 1, dtype="float32")
    for block in blocks:
        yield resampler.resample_chunk(block)
    yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
