"""Writing audio as a file or as a stream of bytes, and normalising its loudness."""

import math
import os
import struct
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
import soundfile
import soxr

from audiotrain.audio.decoding import BLOCK_FRAMES, deferred_interrupts
from audiotrain.audio.loudness import integrated_loudness
from audiotrain.audio.m4b import BookTags, encode_m4b
from audiotrain.audio.reading import channels_of, in_blocks
from audiotrain.audio.tags import TempoTags, append_to_wav, id3_tag, riff_chunk, text_tags, wav_chunks
from audiotrain.utils.destinations import (
    AUDIO_COMMENT,
    BEFORE_CHECKSUM,
    BYTES_READ,
    audio_checksum,
    check_file,
    end_of_tag,
    is_unedited_audio,
)
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import StrPath, atomic, writing

WRITABLE = {".wav": "WAV", ".flac": "FLAC", ".ogg": "OGG", ".mp3": "MP3", ".m4b": "M4B"}
USUAL_SUBTYPE = "PCM_16"
MP3_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)
# Why a lossy format may spoil a loop, by its name in lower case.
AAC_FLAW = "AAC adds silence at the ends of the audio"
LOOP_FLAWS = {
    "mp3": "MP3 adds silence at both ends of the audio, which many DAWs and players keep",
    "m4b": AAC_FLAW,
    "aac": AAC_FLAW,
    "opus": "Opus resamples the audio and changes its first and last samples",
    "ogg": "Ogg Vorbis keeps the length, but it is lossy and may leave a faint tick at a loop's seam",
}
MAX_PEAK = 0.99
BLANK_TAG = BEFORE_CHECKSUM + "0" * 8
OGG_POLYNOMIAL = 0x104C11DB7


def write(
    path: StrPath,
    samples: np.ndarray,
    rate: int,
    *,
    comment: str = "",
    tempo: TempoTags | None = None,
    overwrite: bool = False,
) -> None:
    """Write mono [samples] or stereo [2, samples], turned down if they would clip.

    An existing file is replaced only with `overwrite`, unless its tag says that audiotrain generated it.
    """
    check_file(Path(path), is_unedited_audio, overwrite)
    samples = within_full_scale(samples)
    if samples.shape[1:] == (1,):  # Mono, as soundfile gives it.
        samples = samples[:, 0]
    if samples.ndim > 2 or channels_of(samples) > 2:
        raise UserError(f"Cannot write {path}: samples must be [samples] or [2, samples], not {list(samples.shape)}.")
    write_blocks(path, [samples], rate, comment, channels_of(samples), tempo=tempo)


def write_blocks(
    path: StrPath,
    blocks: Iterable[np.ndarray],
    rate: int,
    comment: str = "",
    channels: int = 1,
    tags: BookTags | None = None,
    tempo: TempoTags | None = None,
    subtype: str = USUAL_SUBTYPE,
) -> None:
    """Write blocks as they are, to a path that has passed `check_file`. Only an M4B file holds `tags`.

    `subtype` is libsndfile's name for how a WAV or FLAC file stores a sample.
    """
    file_format = output_format(path)
    check_format(path, rate)
    blocks = (short for block in blocks for short in in_blocks(block))  # The Vorbis encoder crashes on long writes.
    tag = BLANK_TAG if comment == AUDIO_COMMENT else comment
    with atomic(Path(path)) as partial:
        if file_format == "M4B":
            encode_m4b(partial, blocks, rate, channels, tag, tags or BookTags(), tempo)
        else:
            with open(partial, "w+b") as raw:
                _encode_with_libsndfile(raw, file_format, subtype, blocks, rate, channels, tag, tempo)
        with open(partial, "r+b") as raw:
            if comment == AUDIO_COMMENT:
                _fill_in_checksum(raw)
            if file_format == "OGG" and (comment or tempo):
                _mend_ogg_tags(raw)


def _encode_with_libsndfile(
    raw: BinaryIO,
    file_format: str,
    subtype: str,
    blocks: Iterable[np.ndarray],
    rate: int,
    channels: int,
    comment: str,
    tempo: TempoTags | None,
) -> None:
    """libsndfile has no tag for a tempo, so each format gets its tempo before or after libsndfile's part."""
    if file_format == "MP3":
        raw.write(id3_tag(comment, tempo))
    # A Vorbis comment cannot be inserted later, so a date of the same length keeps its place.
    bpm = text_tags(tempo, "ogg").get("BPM") if file_format in ("FLAC", "OGG") else None
    stand_in = "?" * (len(f"BPM={bpm}") - len("DATE="))
    output = _CallbackFile(raw)
    with ThreadPoolExecutor(1) as thread:

        def call(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            """Run libsndfile on another thread. Only the main thread gets Ctrl-C, and a C callback would lose it."""
            result = thread.submit(function, *arguments, **options).result()
            if output.error:
                raise output.error
            return result

        stored_as = stored_subtype(file_format, subtype)
        file = call(soundfile.SoundFile, output, "w", rate, channels, stored_as, format=file_format)
        try:
            if comment and file_format != "MP3":
                file.comment = comment
            if bpm:
                file.date = stand_in
            for block in blocks:
                call(file.write, block.T if channels > 1 else block)
        finally:
            call(file.close)
    if bpm:
        raw.seek(0)
        raw.seek(raw.read(BYTES_READ).upper().index(f"DATE={stand_in}".encode()))
        raw.write(f"BPM={bpm}".encode())
    if tempo and file_format == "WAV":
        append_to_wav(raw, wav_chunks(tempo, rate, file.frames))


def stored_subtype(file_format: str, subtype: str) -> str | None:
    """The nearest to `subtype` that a format has, or None for a lossy format."""
    if file_format not in ("WAV", "FLAC"):
        return None
    return subtype if soundfile.check_format(file_format, subtype) else "PCM_24"


def _fill_in_checksum(file: BinaryIO) -> None:
    """Tags come before the audio, so the blank checksum in the tag is replaced once the file is complete."""
    end = end_of_tag(file, BLANK_TAG)
    checksum = audio_checksum(file, end).encode()
    file.seek(end - len(checksum))
    file.write(checksum)


def _mend_ogg_tags(file: BinaryIO) -> None:
    """Recompute the CRC of the second Ogg page, which holds the tags, by RFC 3533."""
    file.seek(0)
    content = bytearray(file.read(BYTES_READ))
    page = content.rindex(b"OggS", 0, content.index(b"\x03vorbis"))
    crc_field = slice(page + 22, page + 26)
    body = page + 27 + content[page + 26]  # The header ends with the number of segments, and then their sizes.
    content[crc_field] = bytes(4)
    crc = 0
    for byte in content[page : body + sum(content[page + 27 : body])]:
        crc ^= byte << 24
        for _ in range(8):
            crc = crc << 1 ^ (OGG_POLYNOMIAL if crc >> 31 else 0)
    file.seek(crc_field.start)
    file.write(crc.to_bytes(4, "little"))


class _CallbackFile:
    """The file that libsndfile calls back into. An exception cannot pass through C, so the first error is kept.

    To libsndfile the file begins at its present position.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._origin = file.tell()
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        self._call(self._file.write, data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._call(self._file.seek, offset + self._origin if whence == os.SEEK_SET else offset, whence)
        return self.tell()

    def tell(self) -> int:
        return max(self._call(self._file.tell) - self._origin, 0)

    def _call(self, method: Callable[..., int], *arguments: Any) -> int:
        if self.error or self._file.closed:
            return 0
        try:
            return method(*arguments)
        except OSError as error:
            self.error = error
            return 0


def output_format(path: StrPath) -> str:
    """The format that a path's extension asks for, by libsndfile's name if libsndfile writes it."""
    suffix = Path(path).suffix.lower()
    if suffix not in WRITABLE:
        raise UserError(f"Cannot write {path}: its name must end in one of {', '.join(WRITABLE)}.")
    return WRITABLE[suffix]


def check_format(path: StrPath, rate: int) -> None:
    """Refuse a path whose format cannot have this sample rate."""
    if output_format(path) == "MP3" and rate not in MP3_RATES:
        raise UserError(f"Cannot write {path}: an MP3 cannot have {rate:,} samples a second. Use .wav or .flac.")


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


def write_normalised(
    path: Path, blocks: Iterable[np.ndarray], rate: int, lufs: float | None, tempo: TempoTags | None = None
) -> int:
    """Write blocks at `lufs` by ITU-R BS.1770, or as near as one gain can without clipping. Returns the length."""
    meter = _LoudnessMeter(rate)
    # The gain is known only after the last block, so the blocks wait on disk.
    with writing(path), tempfile.TemporaryFile() as spool:
        for block in blocks:
            spool.write(block.T.astype(np.float32).tobytes())
            meter.add(block)
        gain = np.float32(min(meter.gain_to(lufs), CEILING / meter.peak, MAX_GAIN))
        spool.seek(0)
        stored = (np.frombuffer(chunk, np.float32) for chunk in iter(lambda: spool.read(BLOCK_BYTES), b""))
        scaled = (gain * (block if meter.channels == 1 else block.reshape(-1, meter.channels).T) for block in stored)
        write_blocks(path, scaled, rate, AUDIO_COMMENT, meter.channels, tempo=tempo)
    return meter.samples


def levelled(samples: np.ndarray, rate: int, lufs: float | None) -> np.ndarray:
    """A mono sentence at `lufs`. A limiter lowers its few peaks, which would otherwise cap its loudness."""
    meter = _LoudnessMeter(rate)
    meter.add(samples)
    return limited(samples * np.float32(min(meter.gain_to(lufs), MAX_GAIN)), rate)


def limited(samples: np.ndarray, rate: int) -> np.ndarray:
    """Mono audio whose peaks are smoothly lowered to `CEILING`."""
    from scipy.ndimage import minimum_filter1d, uniform_filter1d

    span = round(LIMITER_SECONDS * rate) | 1
    allowed = CEILING / np.maximum(np.abs(samples), CEILING)
    return samples * uniform_filter1d(minimum_filter1d(allowed, span), span)


class _LoudnessMeter:
    """The peak and the mean loudness of the blocks so far."""

    def __init__(self, rate: int) -> None:
        self.rate = rate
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
        loudness = integrated_loudness(block, self.rate)
        if math.isfinite(loudness):
            self.energy += length * 10 ** (loudness / 10)
            self.audible_samples += length

    def gain_to(self, lufs: float | None) -> float:
        """The gain that reaches `lufs`, even if that clips."""
        if lufs is None or not self.audible_samples:
            return 1.0
        return 10 ** (lufs / 20) / math.sqrt(self.energy / self.audible_samples)


# Streams of bytes that can be played while they arrive, for a pipe or an HTTP response

PCM_RATE = 24000  # Raw samples say nothing of their rate, and this is what OpenAI's clients assume.
UNKNOWN_SIZE = 0xFFFFFFFF
BITS_PER_SECOND = 96_000  # For each channel.
SAMPLE_BYTES = 2  # Of the usual subtype.


class Format(NamedTuple):
    media_type: str
    container: str = ""  # FFmpeg's names. Plain samples need neither.
    codec: str = ""


FORMATS = {
    "mp3": Format("audio/mpeg", "mp3", "libmp3lame"),
    "opus": Format("audio/ogg", "ogg", "libopus"),
    "aac": Format("audio/aac", "adts", "aac"),
    "flac": Format("audio/flac", "flac", "flac"),
    "wav": Format("audio/wav"),
    "pcm": Format("audio/pcm"),
}
# By default Ogg holds back a second of audio, and ADTS has no tags.
CONTAINER_OPTIONS = {"ogg": {"page_duration": "100000"}, "adts": {"write_id3v2": "1"}}


class Encoder:
    """Call `add` with each block of [samples] or [2, samples], and then `finish`. Each returns the bytes to send.

    With `whole`, only `finish` returns bytes, and the header then states the length.
    `comment` and `tempo` are tags, which every format but pcm can hold. A loop is always sent whole.
    WAV and FLAC have 16 bits for the usual `subtype`, and 24 for any other.
    """

    def __init__(
        self,
        format: str,
        rate: int,
        channels: int,
        whole: bool = False,
        comment: str = "",
        tempo: TempoTags | None = None,
        subtype: str = USUAL_SUBTYPE,
    ) -> None:
        _, container, codec = FORMATS[format]
        self._channels = channels
        self._is_whole = whole or bool(tempo and tempo.loop)
        self._tempo = tempo
        self._sample_bytes = 3 if subtype != USUAL_SUBTYPE and format in ("wav", "flac") else SAMPLE_BYTES
        self._comment = comment
        self._is_wav = format == "wav"
        rates = (codec and av.Codec(codec, "w").audio_rates) or [PCM_RATE if format == "pcm" else rate]
        self.rate = min((other for other in rates if other >= rate), default=max(rates))
        self._resampler = soxr.ResampleStream(rate, self.rate, channels) if rate != self.rate else None
        self._buffer: Any = BytesIO()
        self._samples_done = 0
        self._container: Any = None
        self._stream: Any = None
        if codec:
            options = {"flush_packets": "1", **CONTAINER_OPTIONS.get(container, {})}  # Or a buffer is held back.
            # A stream has no `seek`, so FFmpeg never goes back to what has been sent.
            file = self._buffer if self._is_whole else SimpleNamespace(write=self._buffer.write)
            self._container = av.open(file, "w", format=container, container_options=options)
            if comment:
                self._container.metadata["comment"] = comment
            self._container.metadata.update(text_tags(tempo, container))
            self._layout = "mono" if channels == 1 else "stereo"
            self._stream = self._container.add_stream(codec, self.rate, layout=self._layout)
            self._stream.bit_rate = BITS_PER_SECOND * channels
            if self._sample_bytes == 3:
                self._stream.format = "s32"
        elif self._is_wav:
            self._buffer.write(self._wav_header(UNKNOWN_SIZE))

    def add(self, samples: np.ndarray) -> bytes:
        self._encode(samples, is_last=False)
        return b"" if self._is_whole else self._drain()

    def finish(self) -> bytes:
        self._encode(np.zeros((self._channels, 0), np.float32), is_last=True)
        if self._container:
            with deferred_interrupts():
                self._container.mux(self._stream.encode(None))
                self._container.close()
        elif self._is_wav and self._is_whole:
            self._buffer.seek(0)
            self._buffer.write(self._wav_header(self._samples_done * self._channels * self._sample_bytes))
            append_to_wav(self._buffer, wav_chunks(self._tempo, self.rate, self._samples_done))
        return self._drain()

    def close(self) -> None:
        """Free the codec's memory, whether or not it has finished."""
        if self._container:
            self._container.close()
        self._container = self._stream = self._buffer = self._resampler = None

    def _drain(self) -> bytes:
        content = bytes(self._buffer.getvalue())
        self._buffer.seek(0)
        self._buffer.truncate()
        return content

    def _encode(self, samples: np.ndarray, is_last: bool) -> None:
        frames = np.ascontiguousarray(np.atleast_2d(samples).T, np.float32)
        if self._resampler:
            frames = self._resampler.resample_chunk(frames, last=is_last)
        full_scale = 1 << 8 * self._sample_bytes - 1
        steps = (frames * full_scale).round().clip(-full_scale, full_scale - 1).astype("<i4").reshape(-1, 1)
        if not self._container:
            self._buffer.write(steps.view(np.uint8)[:, : self._sample_bytes].tobytes())
        elif len(frames):
            frame = av.AudioFrame.from_ndarray(steps.T << 32 - 8 * self._sample_bytes, "s32", self._layout)
            frame.sample_rate = self.rate
            frame.pts = self._samples_done
            with deferred_interrupts():
                self._container.mux(self._stream.encode(frame))
        self._samples_done += len(frames)

    def _wav_header(self, size: int) -> bytes:
        block = self._channels * self._sample_bytes
        layout = struct.pack("<HHIIHH", 1, self._channels, self.rate, self.rate * block, block, 8 * self._sample_bytes)
        comment = riff_chunk(b"ICMT", self._comment.encode() + b"\0")
        tags = riff_chunk(b"LIST", b"INFO" + comment) if self._comment else b""
        if not self._is_whole:  # All that follows the header of a stream counts as samples.
            tags += wav_chunks(self._tempo, self.rate, 0)
        chunks = b"WAVE" + riff_chunk(b"fmt ", layout) + tags + b"data" + struct.pack("<I", size)
        return b"RIFF" + struct.pack("<I", min(size + len(chunks), UNKNOWN_SIZE)) + chunks


def encoded(samples: np.ndarray, rate: int, format: str) -> bytes:
    encoder = Encoder(format, rate, len(np.atleast_2d(samples)), whole=True)
    return encoder.add(samples) + encoder.finish()
