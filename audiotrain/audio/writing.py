"""Writing audio, in the format that a file's extension names."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import soundfile

from audiotrain.audio.decoding import BLOCK_FRAMES, AudioError, decode
from audiotrain.audio.reading import channels_of
from audiotrain.errors import UserError
from audiotrain.files import StrPath, atomic
from audiotrain.files.destinations import check_file

WRITABLE = {".wav": "WAV", ".flac": "FLAC", ".ogg": "OGG", ".mp3": "MP3"}
MAX_PEAK = 0.99


def write(path: StrPath, samples: np.ndarray, rate: int) -> None:
    """Write mono [samples] or stereo [2, samples], turned down if they would clip."""
    samples = within_full_scale(samples)
    if samples.shape[1:] == (1,):  # Mono, as soundfile gives it.
        samples = samples[:, 0]
    if samples.ndim > 2 or channels_of(samples) > 2:
        raise UserError(f"Cannot write {path}: samples must be [samples] or [2, samples], not {list(samples.shape)}.")
    starts = range(0, samples.shape[-1], BLOCK_FRAMES)
    blocks = (samples[..., start : start + BLOCK_FRAMES] for start in starts)
    write_blocks(path, blocks, rate, channels=channels_of(samples))


def write_blocks(path: StrPath, blocks: Iterable[np.ndarray], rate: int, comment: str = "", channels: int = 1) -> None:
    """Write blocks as they are. They must be short, since the Vorbis encoder crashes on long writes."""
    file_format = output_format(path)
    check_file(Path(path), "an audio file", holds_audio)
    with atomic(Path(path)) as partial, open(partial, "wb") as raw:
        with soundfile.SoundFile(raw, "w", rate, channels, format=file_format) as file:
            if comment:
                file.comment = comment
            # libsndfile calls back into Python, where a Ctrl-C would be dropped. Signals reach only the main thread.
            with ThreadPoolExecutor(1) as thread:
                for block in blocks:
                    thread.submit(file.write, block.T if channels > 1 else block).result()


def holds_audio(path: StrPath) -> bool:
    try:
        with decode(path):
            return True
    except AudioError:
        return False


def output_format(path: StrPath) -> str:
    """libsndfile's name for the format that a path's extension asks for."""
    suffix = Path(path).suffix.lower()
    if suffix not in WRITABLE:
        raise UserError(f"Cannot write {path}: its name must end in one of {', '.join(WRITABLE)}.")
    return WRITABLE[suffix]


def within_full_scale(samples: np.ndarray) -> np.ndarray:
    """Turn audio down, where it must be, so that it does not clip."""
    gain = MAX_PEAK / max(peak_of(samples), MAX_PEAK)
    return samples * np.float32(gain)


def peak_of(samples: np.ndarray) -> float:
    return float(np.abs(samples).max(initial=0))
