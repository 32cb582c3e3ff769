"""Writing audio of any length at a set loudness, without clipping and in constant memory."""

import math
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyloudnorm

from audiotrain import audio
from audiotrain.files import writing

CEILING = 10 ** (-1 / 20)  # Lossy formats overshoot a little.
MOST_GAIN = 10 ** (30 / 20)  # More would turn near silence into hiss.


def write_normalised(path: Path, blocks: Iterable[np.ndarray], rate: int, lufs: float | None) -> int:
    """One gain for all the blocks: to `lufs` by ITU-R BS.1770, or as near as the peaks allow. Returns the length."""
    meter, samples, peak, energy, heard = pyloudnorm.Meter(rate), 0, 1e-9, 0.0, 0
    with writing(path), tempfile.TemporaryFile() as spool:
        for block in blocks:
            spool.write(block.astype(np.float32).tobytes())
            samples, peak = samples + len(block), max(peak, float(np.abs(block).max(initial=0)))
            level = meter.integrated_loudness(np.resize(block, max(len(block), rate // 2)).astype(float))
            if math.isfinite(level):
                energy, heard = energy + len(block) * 10 ** (level / 10), heard + len(block)
        wanted = 1.0 if lufs is None or not heard else 10 ** (lufs / 20) / math.sqrt(energy / heard)
        gain = np.float32(min(wanted, CEILING / peak, MOST_GAIN))
        spool.seek(0)
        chunks = iter(lambda: spool.read(4 * audio.BLOCK_FRAMES), b"")
        audio.write_blocks(path, (np.frombuffer(chunk, np.float32) * gain for chunk in chunks), rate)
    return samples
