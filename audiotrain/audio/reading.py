"""Reading a file at any rate, as mono [samples] or as stereo [2, samples]."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing

import numpy as np
import soxr

from audiotrain.audio.decoding import Decoder
from audiotrain.audio.forward import decode_from
from audiotrain.audio.members import AudioRef


def read(
    path: AudioRef,
    rate: int,
    start: float = 0.0,
    samples: int | None = None,
    channel: int | None = None,
    channels: int = 1,
) -> np.ndarray:
    """Audio at `rate` from `start` seconds on: all of it, or at most `samples`. The rest is as in `stream`."""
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

    They are mono, with `channel` as in `to_mono`, or stereo for `channels=2`.
    """
    with decode_from(path, start) as source:
        from_start = _from_frame(source, round(start * source.rate))
        blocks: Iterator[np.ndarray] = (
            to_mono(block, channel) if channels == 1 else _to_stereo(block) for block in from_start
        )
        if source.rate != rate:
            blocks = _resampled(blocks, source.rate, rate, channels)
        yield from (block.T for block in blocks)


def silence(samples: int, channels: int = 1) -> np.ndarray:
    return np.zeros(samples if channels == 1 else (channels, samples), np.float32)


def channels_of(samples: np.ndarray) -> int:
    return 1 if samples.ndim == 1 else len(samples)


def mixed_down(samples: np.ndarray) -> np.ndarray:
    """Mono or stereo samples as mono, for whatever hears only that."""
    return samples if samples.ndim == 1 else samples.mean(0)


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


def _to_stereo(block: np.ndarray) -> np.ndarray:
    """[frames, channels] to [frames, 2]. Mono is in the middle, and so are a surround file's further channels."""
    channels = block.shape[1]
    if channels <= 2:
        return block.repeat(2 // channels, 1)
    # Formats order those in different ways. Mixed down, this gives what `to_mono` does.
    return (block[:, :2] + block[:, 2:].sum(1, keepdims=True) / 2) * (2 / channels)


def _from_frame(source: Decoder, first_frame: int) -> Iterator[np.ndarray]:
    frames_to_skip = 0
    if first_frame:
        frames_to_skip = first_frame - source.seek(first_frame)
    for block in source.blocks:
        if frames_to_skip < len(block):
            yield block[frames_to_skip:]
        frames_to_skip = max(frames_to_skip - len(block), 0)


def _resampled(blocks: Iterator[np.ndarray], from_rate: int, to_rate: int, channels: int) -> Iterator[np.ndarray]:
    resampler = soxr.ResampleStream(from_rate, to_rate, channels, dtype="float32")
    for block in blocks:
        yield resampler.resample_chunk(block)
    yield resampler.resample_chunk(silence(0, channels).T, last=True)
