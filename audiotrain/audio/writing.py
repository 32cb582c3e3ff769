"""Writing audio files, in the format that the extension names, and normalising their loudness."""

import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np
import soundfile

from audiotrain.audio.decoding import BLOCK_FRAMES
from audiotrain.audio.reading import channels_of
from audiotrain.utils.destinations import (
    AUDIO_COMMENT,
    BEFORE_CHECKSUM,
    BYTES_READ,
    check_file,
    checksum_from,
    is_unedited_audio,
)
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import StrPath, atomic, writing

WRITABLE = {".wav": "WAV", ".flac": "FLAC", ".ogg": "OGG", ".mp3": "MP3"}
MAX_PEAK = 0.99
BLANK_TAG = BEFORE_CHECKSUM + "0" * 8
OGG_POLYNOMIAL = 0x104C11DB7


def write(path: StrPath, samples: np.ndarray, rate: int, *, comment: str = "", overwrite: bool = False) -> None:
    """Write mono [samples] or stereo [2, samples], turned down if they would clip.

    An existing file is replaced only with `overwrite`, unless its tag says that audiotrain generated it.
    """
    check_file(Path(path), is_unedited_audio, overwrite)
    samples = within_full_scale(samples)
    if samples.shape[1:] == (1,):  # Mono, as soundfile gives it.
        samples = samples[:, 0]
    if samples.ndim > 2 or channels_of(samples) > 2:
        raise UserError(f"Cannot write {path}: samples must be [samples] or [2, samples], not {list(samples.shape)}.")
    starts = range(0, samples.shape[-1], BLOCK_FRAMES)
    blocks = (samples[..., start : start + BLOCK_FRAMES] for start in starts)
    write_blocks(path, blocks, rate, comment, channels_of(samples))


def write_blocks(path: StrPath, blocks: Iterable[np.ndarray], rate: int, comment: str = "", channels: int = 1) -> None:
    """Write blocks as they are, to a path that has passed `check_file`.

    The blocks must be short, since the Vorbis encoder crashes on long writes.
    """
    file_format = output_format(path)
    with atomic(Path(path)) as partial, open(partial, "w+b") as raw, ThreadPoolExecutor(1) as thread:
        output = _CallbackFile(raw)

        def call(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            """Run libsndfile on another thread. Only the main thread gets Ctrl-C, and a C callback would lose it."""
            result = thread.submit(function, *arguments, **options).result()
            if output.error:
                raise output.error
            return result

        file = call(soundfile.SoundFile, output, "w", rate, channels, format=file_format)
        try:
            if comment:
                file.comment = BLANK_TAG if comment == AUDIO_COMMENT else comment
            for block in blocks:
                call(file.write, block.T if channels > 1 else block)
        finally:
            call(file.close)
        if comment == AUDIO_COMMENT:
            _fill_in_checksum(raw, is_ogg=file_format == "OGG")


def _fill_in_checksum(file: BinaryIO, is_ogg: bool) -> None:
    """Tags come before the audio, so the blank checksum in the tag is replaced once the file is complete."""
    file.seek(0)
    start = bytearray(file.read(BYTES_READ))
    end = start.index(BLANK_TAG.encode()) + len(BLANK_TAG)
    checksum = checksum_from(file, end).encode()
    start[end - len(checksum) : end] = checksum
    if is_ogg:
        _mend_ogg_page(start, start.rindex(b"OggS", 0, end))
    file.seek(0)
    file.write(start)


def _mend_ogg_page(content: bytearray, page: int) -> None:
    """Recompute the CRC of the Ogg page at that offset, by RFC 3533."""
    crc_field = slice(page + 22, page + 26)
    body = page + 27 + content[page + 26]  # The header ends with the number of segments, and then their sizes.
    content[crc_field] = bytes(4)
    crc = 0
    for byte in content[page : body + sum(content[page + 27 : body])]:
        crc ^= byte << 24
        for _ in range(8):
            crc = crc << 1 ^ (OGG_POLYNOMIAL if crc >> 31 else 0)
    content[crc_field] = crc.to_bytes(4, "little")


class _CallbackFile:
    """The file that libsndfile calls back into. An exception cannot pass through C, so the first error is kept."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        self._call(self._file.write, data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._call(self._file.seek, offset, whence)

    def tell(self) -> int:
        return self._call(self._file.tell)

    def _call(self, method: Callable[..., int], *arguments: Any) -> int:
        if self.error or self._file.closed:
            return 0
        try:
            return method(*arguments)
        except OSError as error:
            self.error = error
            return 0


def output_format(path: StrPath) -> str:
    """libsndfile's name for the format that a path's extension asks for."""
    suffix = Path(path).suffix.lower()
    if suffix not in WRITABLE:
        raise UserError(f"Cannot write {path}: its name must end in one of {', '.join(WRITABLE)}.")
    return WRITABLE[suffix]


def within_full_scale(samples: np.ndarray) -> np.ndarray:
    """The samples, scaled down if they would clip."""
    gain = MAX_PEAK / max(peak_of(samples), MAX_PEAK)
    return samples * np.float32(gain)


def peak_of(samples: np.ndarray) -> float:
    return float(np.abs(samples).max(initial=0))


CEILING = 10 ** (-1 / 20)  # Lossy formats overshoot a little.
MAX_GAIN = 10 ** (30 / 20)  # More would turn near silence into hiss.
LIMITER_SECONDS = 0.02  # Longer than any voice's period, so that the gain does not follow the waveform.
BLOCK_BYTES = BLOCK_FRAMES * np.dtype(np.float32).itemsize


def write_normalised(path: Path, blocks: Iterable[np.ndarray], rate: int, lufs: float | None) -> int:
    """Write blocks at `lufs` by ITU-R BS.1770, or as near as one gain can without clipping. Returns the length."""
    meter = _LoudnessMeter(rate)
    # The gain is known only after the last block, so the blocks wait on disk.
    with writing(path), tempfile.TemporaryFile() as spool:
        for block in blocks:
            spool.write(block.T.astype(np.float32).tobytes())
            meter.add(block)
        gain = np.float32(meter.gain_for(lufs))
        scaled = (block * gain for block in _read_back(spool, meter.channels))
        write_blocks(path, scaled, rate, AUDIO_COMMENT, meter.channels)
    return meter.samples


def levelled(samples: np.ndarray, rate: int, lufs: float | None) -> np.ndarray:
    """A mono sentence at `lufs`. A limiter lowers its few peaks, which would otherwise cap its loudness."""
    from scipy.ndimage import minimum_filter1d, uniform_filter1d

    meter = _LoudnessMeter(rate)
    meter.add(samples)
    louder = samples * np.float32(min(meter.gain_to(lufs), MAX_GAIN))
    span = round(LIMITER_SECONDS * rate) | 1
    allowed = CEILING / np.maximum(np.abs(louder), CEILING)
    return louder * uniform_filter1d(minimum_filter1d(allowed, span), span)


class _LoudnessMeter:
    """The peak and the mean loudness of the blocks so far."""

    def __init__(self, rate: int) -> None:
        import pyloudnorm  # It imports SciPy, which takes most of a second.

        self._meter = pyloudnorm.Meter(rate)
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
        loudness = self._meter.integrated_loudness(repeated.astype(float))
        if math.isfinite(loudness):
            self.energy += length * 10 ** (loudness / 10)
            self.audible_samples += length

    def gain_for(self, lufs: float | None) -> float:
        return min(self.gain_to(lufs), CEILING / self.peak, MAX_GAIN)

    def gain_to(self, lufs: float | None) -> float:
        """The gain that reaches `lufs`, even if that clips."""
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
