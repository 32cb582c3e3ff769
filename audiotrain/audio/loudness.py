"""Writing audio of any length at a set loudness, without clipping and in constant memory."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from audiotrain.audio.decoding import BLOCK_FRAMES
from audiotrain.audio.reading import channels_of
from audiotrain.audio.writing import peak_of, write_blocks
from audiotrain.utils.files import writing
from audiotrain.utils.ours import AUDIO_COMMENT

CEILING = 10 ** (-1 / 20)  # Lossy formats overshoot a little.
MAX_GAIN = 10 ** (30 / 20)  # More would turn near silence into hiss.
LIMITER_SECONDS = 0.02  # Over a period of any voice, so that its gain does not follow the waveform.
BLOCK_BYTES = BLOCK_FRAMES * np.dtype(np.float32).itemsize


def write_normalised(path: Path, blocks: Iterable[np.ndarray], rate: int, lufs: float | None) -> int:
    """One gain for all the blocks: to `lufs` by ITU-R BS.1770, or as near as the peaks allow. Returns the length."""
    levels = _Levels(rate)
    # The gain is known only after the last block, so the blocks wait on disk.
    with writing(path), tempfile.TemporaryFile() as spool:
        for block in blocks:
            spool.write(block.T.astype(np.float32).tobytes())
            levels.add(block)
        gain = np.float32(levels.gain_for(lufs))
        scaled = (block * gain for block in _read_back(spool, levels.channels))
        write_blocks(path, scaled, rate, AUDIO_COMMENT, levels.channels)
    return levels.samples


def levelled(samples: np.ndarray, rate: int, lufs: float | None) -> np.ndarray:
    """A mono sentence at `lufs`. Its few peaks are turned down alone, or they would decide how loud it is."""
    from scipy.ndimage import minimum_filter1d, uniform_filter1d

    levels = _Levels(rate)
    levels.add(samples)
    louder = samples * np.float32(min(levels.gain_to(lufs), MAX_GAIN))
    span = round(LIMITER_SECONDS * rate) | 1
    allowed = CEILING / np.maximum(np.abs(louder), CEILING)
    return louder * uniform_filter1d(minimum_filter1d(allowed, span), span)


class _Levels:
    """The peak and the mean loudness of the blocks so far."""

    def __init__(self, rate: int) -> None:
        import pyloudnorm  # With SciPy it takes most of a second, which music in a pipe need not wait for.

        self.meter = pyloudnorm.Meter(rate)
        self.min_metered_samples = rate // 2  # The meter refuses less than its window of 0.4 s.
        self.channels = 1
        self.samples = 0
        self.audible_samples = 0
        self.energy = 0.0
        self.peak = 1e-9

    def add(self, block: np.ndarray) -> None:
        length = block.shape[-1]
        self.channels = channels_of(block)
        self.samples += length
        self.peak = max(self.peak, peak_of(block))
        repeated = np.resize(block.T, (max(length, self.min_metered_samples), self.channels))
        loudness = self.meter.integrated_loudness(repeated.astype(float))
        if math.isfinite(loudness):
            self.energy += length * 10 ** (loudness / 10)
            self.audible_samples += length

    def gain_for(self, lufs: float | None) -> float:
        return min(self.gain_to(lufs), CEILING / self.peak, MAX_GAIN)

    def gain_to(self, lufs: float | None) -> float:
        """Whatever the peaks."""
        if lufs is None or not self.audible_samples:
            return 1.0
        return 10 ** (lufs / 20) / math.sqrt(self.energy / self.audible_samples)


def _read_back(spool: IO[bytes], channels: int) -> Iterator[np.ndarray]:
    spool.seek(0)
    while True:
        chunk = spool.read(BLOCK_BYTES)
        if not chunk:
            return
        samples = np.frombuffer(chunk, np.float32)
        yield samples if channels == 1 else samples.reshape(-1, channels).T
