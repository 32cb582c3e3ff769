"""A user's recording exactly as it is stored, for editing, and ways to work on long audio in constant memory."""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
import soxr

from audiotrain.audio.decoding import SAMPLE_BYTES, AudioError, decode_unscaled
from audiotrain.audio.reading import in_blocks
from audiotrain.audio.tags import TempoTags, read_tempo
from audiotrain.utils import console
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import writing

DEEPER_THAN_FLOAT32 = ("PCM_32", "DOUBLE")


@dataclass(frozen=True, eq=False)
class Recording:
    """The samples wait on disk, so a recording may have any length and may outlive its file."""

    samples: np.ndarray  # [channels, samples]
    rate: int
    subtype: str  # How a lossless file must store the samples to keep them, by libsndfile's name.
    tempo: TempoTags | None

    @classmethod
    def read(cls, path: Path) -> Self:
        with decode_unscaled(path, "float64") as source:
            if source.channels > 2:
                raise UserError(f"{path} has {source.channels} channels, and only mono or stereo can be edited.")
            subtype = source.subtype if source.subtype in SAMPLE_BYTES else "FLOAT"
            first = next(source.blocks, None)
            if first is None:
                raise AudioError(path, "it holds no audio")
            dtype = np.float64 if subtype in DEEPER_THAN_FLOAT32 else np.float32
            samples = spooled((block.T for block in chain([first], source.blocks)), source.channels, dtype)
        if source.cut_off:
            console.warn(f"the end of {path} is missing, so the result ends at {samples.shape[1] / source.rate:.1f} s.")
        if not all(np.isfinite(block).all() for block in in_blocks(samples)):
            raise AudioError(path, "it has samples that are NaN or infinite")
        return cls(samples, source.rate, subtype, read_tempo(path, source.header_log))

    @property
    def length(self) -> int:
        return self.samples.shape[1]

    @property
    def seconds(self) -> float:
        return self.length / self.rate


def tempo_tags_of(path: Path) -> TempoTags:
    """What a file's tags state of its tempo. They have `bars` only if the file still is that long."""
    with decode_unscaled(path, "float32") as source:
        tags = read_tempo(path, source.header_log) or TempoTags(None)
        if not (tags.bpm and tags.meter and tags.bars):
            return tags
        quarters = sum(map(len, source.blocks)) / source.rate * tags.bpm / 60
    return tags if abs(quarters - 4 * tags.bars * tags.meter[0] / tags.meter[1]) < 0.01 else tags._replace(bars=None)


def spooled(blocks: Iterable[np.ndarray], channels: int, dtype: type = np.float32) -> np.ndarray:
    """[channels, samples] blocks as one read-only array, which lies in a temporary file."""
    with writing(tempfile.gettempdir()), tempfile.TemporaryFile() as spool:
        for block in blocks:
            spool.write(block.T.astype(dtype).tobytes())
        spool.flush()
        return np.asarray(np.memmap(spool, dtype, "r")).reshape(-1, channels).T


def converted(blocks: Iterable[np.ndarray], rate: int, new_rate: int, channels: int) -> Iterator[np.ndarray]:
    """Mono or stereo blocks as float32 [channels, samples] at another rate."""
    resampler = soxr.ResampleStream(rate, new_rate, channels)
    for block in map(np.atleast_2d, blocks):
        mixed = block if len(block) == channels else block.mean(0, keepdims=True).repeat(channels, 0)
        yield resampler.resample_chunk(np.ascontiguousarray(mixed.T, np.float32)).T
    yield resampler.resample_chunk(np.zeros((0, channels), np.float32), last=True).T


def level_of(*parts: np.ndarray) -> np.ndarray:
    """[channels, 1]: the RMS of some [channels, samples] arrays together, without any DC offset."""
    blocks = (block for part in parts for block in in_blocks(part))
    energy = sum((block.var(1, np.float64) * block.shape[1] for block in blocks), np.zeros(len(parts[0])))
    return np.sqrt(energy / max(sum(part.shape[1] for part in parts), 1))[:, None]
