"""Decoding an audio file or a shard's member. libsndfile is tried first, since its seeks are exact, and then FFmpeg."""

import io
import itertools
import math
import os
import re
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
import soundfile

from audiotrain.audio.headers import WavPart, mp3_stated_frames, wav_parts
from audiotrain.utils.errors import UserError, first_line
from audiotrain.utils.files import StrPath

# Commonest first: if files differ only in their extension, the earlier extension is preferred.
EXTENSIONS = (
    ".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".aifc", ".afc", ".oga",
    ".sph", ".wma", ".caf", ".au", ".w64", ".wv", ".ape", ".mka", ".webm", ".mp4", ".m4b",
    ".mp2", ".mpga", ".ac3", ".amr", ".awb", ".bwf", ".rf64", ".dsf", ".dts", ".m4r", ".mpc", ".spx", ".tta", ".weba",
    ".mov", ".mkv", ".avi", ".m4v", ".3gp", ".3g2", ".flv", ".wmv", ".mpg", ".mpeg", ".mts", ".m2ts", ".ogv",
    ".qta",
)  # fmt: skip
BLOCK_FRAMES = 1 << 16

UNKNOWN_FRAMES = 1 << 62  # libsndfile reports at least this many where a header gives no length.
LOGGED_SIZES = re.compile(r"(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)")
PIPED_SIZES = range(
    0x7F000000, 1 << 32
)  # A program that writes to a pipe cannot know the size, and states one of these.
ROUND_SIZES = (10**9, 1 << 30, 2 * 10**9)  # Other such programs state these, give or take a header.
HEADER_BYTES = 4096
CONTAINERS_WITH_LENGTH = ("mov", "flac", "matroska")
# The WAV subtypes whose samples can be read with no header.
SAMPLE_BYTES = {"PCM_U8": 1, "ULAW": 1, "ALAW": 1, "PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 8}
MIN_TRAILING_SECONDS = 0.1  # Less than this after a WAV's stated end is padding.
MAX_AUDIO_RMS = 0.5  # Text, pictures and compressed data, read as samples, are louder than this.
FLOAT_SUBTYPES = ("FLOAT", "DOUBLE")
FLOAT_CODECS = ("pcm_f", "wavpack")  # FFmpeg's codecs that can store samples above full scale.
SCALED_PEAK = 0.99
MIN_INTEGER_PEAK = 256  # No mix is 48 dB over full scale: such floats hold the values of integer samples.
INTEGER_SCALES = (2**15, 2**23, 2**31)
# PyAV up to 18 refuses tags that are not UTF-8 unless it is given this. PyAV 19 accepts them, and has no such argument.
ANY_TAG_ENCODING: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
ROW_GROUPS_KEPT = 3  # Reader threads work on neighbouring row groups.
_parquet_lock = threading.Lock()  # So that threads which want the same row group read it once.


class Member(NamedTuple):
    """An audio file inside a tar or Parquet shard. Its `name` comes from the shard, so it is never used as a path."""

    shard: str
    name: str
    place: int  # In a tar, the offset of its first byte. In a Parquet file, its row.
    size: int = 0  # In a tar.
    column: str = ""  # In a Parquet file.

    def __str__(self) -> str:
        return f"{self.shard}::{self.name}"

    def read(self) -> bytes:
        """The member's bytes. Raises OSError."""
        if self.column:
            return _parquet_cell(self)
        with open(self.shard, "rb") as file:
            file.seek(self.place)
            return file.read(self.size)


AudioRef = StrPath | Member  # A file, or a member of a shard.


class AudioError(UserError):
    """A file that does not decode."""

    def __init__(self, path: AudioRef, cause: str) -> None:
        super().__init__(f"Cannot read {path}: {cause}. Replace or remove the file.")
        self.path = path
        self.cause = cause

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets the error pass from a worker process to its parent."""
        return type(self), (self.path, self.cause), vars(self)


@dataclass(frozen=True)
class Decoder:
    """An open file. `blocks` yields [frames, channels] at the file's own rate."""

    rate: int
    channels: int
    promised_frames: int  # The length according to the header, or 0 if it gives none.
    cut_off: bool  # The container itself shows that its end is missing.
    blocks: Iterator[np.ndarray]
    seek: Callable[[int], int]  # Call before reading. Goes to a frame or before it, and returns the position.
    can_seek: bool = False  # If False, `seek` stays at the start.
    is_float: bool = False  # The file can store samples above full scale.
    gain: float = 1.0  # The factor by which `blocks` are scaled to fit full scale.
    stated_frames: int = 0  # A WAV header's length, only if the file holds more. `blocks` has all the audio.
    tracks: tuple[str, ...] = ()  # The names of the audio tracks, if there are several. `blocks` is the first.


@contextmanager
def decode(path: AudioRef) -> Iterator[Decoder]:
    """Open a file by its content, whatever its extension. Failures raise `AudioError`."""
    with _decode_unscaled(path) as source:
        gain = _gain_to_full_scale(*_cache_key(path)) if source.is_float else 1.0
        yield source if gain == 1 else replace(source, gain=gain, blocks=(gain * block for block in source.blocks))


@contextmanager
def _decode_unscaled(path: AudioRef) -> Iterator[Decoder]:
    with failures_named(path), ExitStack() as stack:
        raw = stack.enter_context(open_bytes(path))
        yield (
            _open_overlong_wav(path, raw)
            or _open_with_libsndfile(path, raw, stack)
            or _open_with_ffmpeg(path, raw, stack)
        )


def _cache_key(path: AudioRef) -> tuple[str | Member, tuple[int, ...]]:
    """The file, and a version that changes whenever the file does."""
    ref = path if isinstance(path, Member) else os.fspath(path)
    stat = os.stat(ref.shard if isinstance(ref, Member) else ref)
    return ref, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@lru_cache(1 << 16)
def _gain_to_full_scale(path: AudioRef, version: tuple[int, ...]) -> float:
    """One gain for a whole file of floats, so that every stretch of the file is read at the same level."""
    with _decode_unscaled(path) as source:
        peak = max((float(np.abs(block).max(initial=0)) for block in source.blocks), default=0.0)
    if peak <= 1 or not math.isfinite(peak):
        return 1.0
    if MIN_INTEGER_PEAK <= peak <= INTEGER_SCALES[-1]:
        return 1 / min(scale for scale in INTEGER_SCALES if scale >= peak)
    return SCALED_PEAK / peak


@contextmanager
def failures_named(path: AudioRef) -> Iterator[None]:
    """Turn the decoding libraries' errors into an `AudioError` that names the file."""
    try:
        yield
    except (av.FFmpegError, OSError) as error:
        raise AudioError(path, error.strerror or first_line(error)) from error
    except soundfile.LibsndfileError as error:
        raise AudioError(path, error.error_string.rstrip(". ")) from error


def open_bytes(path: AudioRef) -> BinaryIO:
    if isinstance(path, Member):
        return io.BytesIO(path.read())
    return open(path, "rb", buffering=0)


# WAV files that are longer than their header


def _open_overlong_wav(path: AudioRef, raw: BinaryIO) -> Decoder | None:
    """None unless the file is a WAV that holds more audio than its header says.

    A recorder that crashes leaves a stale size in the header, and `cat` joins files with all their headers.
    """
    parts = wav_parts(raw)
    if not parts or not parts[0].data:
        return None
    last = parts[-1]
    bytes_per_second = int.from_bytes(last.format[8:12], "little")
    has_trailing = len(last.trailing) > max(MIN_TRAILING_SECONDS * bytes_per_second, HEADER_BYTES)
    if len(parts) == 1 and not has_trailing:
        return None

    raw.seek(0)
    header = soundfile.info(io.BytesIO(raw.read(parts[0].data[:HEADER_BYTES].stop)))
    if header.subtype not in SAMPLE_BYTES or any(part.format != last.format for part in parts):
        unread = last.trailing.stop - parts[0].data.stop
        raise AudioError(
            path, f"{unread:,} bytes follow the end that its header gives, and cannot be read with the rest"
        )
    stretches = [part.data for part in parts]
    if has_trailing and _continues_as_audio(raw, header, last):
        stretches[-1] = range(last.data.start, last.trailing.stop)
    elif len(parts) == 1:
        return None
    return _open_stretches(raw, header, stretches, stated=parts[0].data)


def _continues_as_audio(raw: BinaryIO, header: Any, part: WavPart) -> bool:
    """Whether the bytes after a WAV's stated end are samples, and not zero padding or other data."""
    stated = next(_raw_blocks(raw, header, [part.data]), np.zeros(1))
    whole_frames = part.trailing[-len(part.data) % _frame_bytes(header) :]
    with np.errstate(all="ignore"):  # Other data, read as floats, may be anything.
        trailing = next((block for block in _raw_blocks(raw, header, [whole_frames]) if np.ptp(block) != 0), None)
        return trailing is not None and _rms(trailing) <= max(MAX_AUDIO_RMS, 1.2 * _rms(stated))


def _rms(block: np.ndarray) -> float:
    return math.sqrt(np.square(block, dtype=np.float64).mean())


def _frame_bytes(header: Any) -> int:
    return header.channels * SAMPLE_BYTES[header.subtype]


def _open_stretches(raw: BinaryIO, header: Any, stretches: list[range], stated: range) -> Decoder:
    """`stretches` are the ranges of bytes that hold samples, and `header` is soundfile's info on their format."""
    frame_bytes = _frame_bytes(header)

    def seek(frame: int) -> int:
        to_skip = frame
        for index, stretch in enumerate(stretches):
            skipped = min(to_skip, len(stretch) // frame_bytes)
            stretches[index] = stretch[skipped * frame_bytes :]
            to_skip -= skipped
        return frame - to_skip

    return Decoder(
        rate=header.samplerate,
        channels=header.channels,
        promised_frames=sum(len(stretch) // frame_bytes for stretch in stretches),
        cut_off=False,
        blocks=_raw_blocks(raw, header, stretches),
        seek=seek,
        can_seek=True,
        is_float=header.subtype in FLOAT_SUBTYPES,
        stated_frames=len(stated) // frame_bytes,
    )


def _raw_blocks(raw: BinaryIO, header: Any, stretches: list[range]) -> Iterator[np.ndarray]:
    frame_bytes = _frame_bytes(header)
    layout = {"samplerate": header.samplerate, "channels": header.channels, "subtype": header.subtype}
    for stretch in stretches:
        end = stretch.stop - len(stretch) % frame_bytes
        for start in range(stretch.start, end, BLOCK_FRAMES * frame_bytes):
            raw.seek(start)
            content = io.BytesIO(raw.read(min(BLOCK_FRAMES * frame_bytes, end - start)))
            yield soundfile.read(content, dtype="float32", always_2d=True, format="RAW", endian="LITTLE", **layout)[0]


# libsndfile


def _open_with_libsndfile(path: AudioRef, raw: BinaryIO, stack: ExitStack) -> Decoder | None:
    """None if FFmpeg should open the file."""
    raw.seek(0)
    starts_like_mp3 = raw.read(3).startswith((b"ID3", b"\xff"))
    # libsndfile's MP3 decoder prints warnings that cannot be turned off, and trusts estimated lengths.
    if starts_like_mp3 or str(path).lower().endswith(".mp3"):
        return None
    raw.seek(0)
    try:
        # A copy of the descriptor, since libsndfile closes it even when opening fails.
        file = stack.enter_context(soundfile.SoundFile(raw if isinstance(path, Member) else os.dup(raw.fileno())))
    except soundfile.LibsndfileError:
        return None
    if not file.frames and file.format == "WAV" and "data : 0\n" in file.extra_info:
        return None  # A size that was never filled in. FFmpeg reads on to the file's end.

    def seek(frame: int) -> int:
        if not file.seekable():
            return 0
        return file.seek(min(frame, file.frames))

    return Decoder(
        rate=file.samplerate,
        channels=file.channels,
        promised_frames=file.frames if file.frames < UNKNOWN_FRAMES else 0,
        cut_off=_log_shows_cut(file.extra_info),
        blocks=_libsndfile_blocks(file),
        seek=seek,
        can_seek=file.seekable(),
        is_float=file.subtype in FLOAT_SUBTYPES,
    )


def _libsndfile_blocks(file: soundfile.SoundFile) -> Iterator[np.ndarray]:
    while True:
        block = file.read(BLOCK_FRAMES, dtype="float32", always_2d=True)
        if not len(block):
            return
        yield block


def _log_shows_cut(log: str) -> bool:
    """libsndfile silently shortens a truncated file, and says so only in its log."""
    for stated, actual in LOGGED_SIZES.findall(log):
        if int(actual) < 0.99 * int(stated) and not _is_placeholder(int(stated)):
            return True
    return "lacks an end-of-stream" in log


def _is_placeholder(size: int) -> bool:
    return size in PIPED_SIZES or any(abs(size - round_size) <= HEADER_BYTES for round_size in ROUND_SIZES)


# FFmpeg


def _open_with_ffmpeg(path: AudioRef, raw: BinaryIO, stack: ExitStack) -> Decoder:
    mp3_frames = mp3_stated_frames(raw)
    raw.seek(0)
    # FFmpeg also opens playlists. A playlist must not reach the network, and a member must not open any file.
    source = raw if isinstance(path, Member) else os.path.abspath(path)
    options = {"protocol_whitelist": "none" if isinstance(path, Member) else "file"}
    container = stack.enter_context(av.open(source, "r", options=options, **ANY_TAG_ENCODING))
    tracks = decodable_tracks(container)
    if not tracks:
        raise AudioError(path, "it holds no audio")
    track = tracks[0]

    # Read before decoding, since a joined file can change its channel count midway.
    channels = track.channels
    frames = _as_float(_ffmpeg_frames(container, track), track.layout.name, track.rate)
    return Decoder(
        rate=track.rate,
        channels=channels,
        promised_frames=_promised_frames(container.format.name, track, mp3_frames),
        cut_off=False,
        blocks=(frame.to_ndarray().reshape(-1, channels) for frame in frames),
        seek=lambda frame: 0,  # FFmpeg's seeks are not exact to the sample, so reading starts at the beginning.
        is_float=track.codec_context.name.startswith(FLOAT_CODECS),
        tracks=tuple(map(_track_name, tracks)) if len(tracks) > 1 else (),
    )


def _ffmpeg_frames(container: av.container.InputContainer, track: av.AudioStream) -> Iterator[av.AudioFrame]:
    for packet in container.demux(track):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            continue  # As players do: tags and padding often sit among the frames.
        yield from frames


def _as_float(frames: Iterator[av.AudioFrame], layout: str, rate: int) -> Iterator[av.AudioFrame]:
    """Frames of interleaved floats in one layout and at one rate, even if a joined file changes format midway."""
    for _, alike in itertools.groupby(frames, key=_format_of):
        converter = av.AudioResampler("flt", layout, rate, BLOCK_FRAMES)
        for frame in alike:
            frame.pts = None
            with deferred_interrupts():
                converted = converter.resample(frame)
            yield from converted
        with deferred_interrupts():
            converted = converter.resample(None)
        yield from converted


@contextmanager
def deferred_interrupts() -> Iterator[None]:
    """Handle Ctrl-C and SIGTERM after the block. PyAV discards a KeyboardInterrupt raised inside its filters."""
    if threading.current_thread() is not threading.main_thread():  # Signal handlers run only in the main thread.
        yield
        return
    received: list[int] = []
    try:
        with ExitStack() as undo:
            for number in (signal.SIGINT, signal.SIGTERM):
                if callable(handler := signal.getsignal(number)):
                    undo.callback(signal.signal, number, handler)
                    signal.signal(number, lambda number, _: received.append(number))
            yield
    finally:
        for caught in received:
            signal.raise_signal(caught)


def _format_of(frame: av.AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.rate


def decodable_tracks(container: av.container.InputContainer) -> list[av.AudioStream]:
    """A phone's spatial recording has a track that FFmpeg cannot decode, beside an ordinary track."""
    return [track for track in container.streams.audio if track.codec_context and track.rate and track.channels]


def _promised_frames(container: str, track: av.AudioStream, mp3_frames: int) -> int:
    """The length that the header states, and never FFmpeg's estimate from the bit rate."""
    if not track.duration or not track.time_base:
        return 0
    frames = round(track.duration * track.time_base * track.rate)
    if container == "mp3":  # FFmpeg estimates where a file is longer than its header says, as joined MP3s are.
        return min(frames, mp3_frames * (1152 if track.rate >= 32000 else 576))
    return frames if container.split(",")[0] in CONTAINERS_WITH_LENGTH else 0


def _track_name(track: av.AudioStream) -> str:
    """Such as "Mic", or else its language, or else its codec and channels."""
    language = "" if track.language == "und" else track.language
    return track.metadata.get("title") or language or f"{track.codec_context.name} {track.layout.name}"


# Parquet


def import_pyarrow(path: str) -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(f"Reading {path} needs pyarrow. Install it: pip install pyarrow") from error
    return pyarrow


def _parquet_cell(member: Member) -> bytes:
    pyarrow = import_pyarrow(member.shard)
    version = os.stat(member.shard).st_ctime_ns
    row = member.place
    try:
        with _parquet_lock:
            for group, rows in enumerate(_rows_in_groups(member.shard, version)):
                if row < rows:
                    cell = _row_group(member.shard, version, member.column, group)[row].as_py()
                    return (cell["bytes"] if isinstance(cell, dict) else cell) or b""
                row -= rows
    except pyarrow.ArrowException as error:
        raise OSError(first_line(error)) from error
    raise OSError("its row is gone")


@lru_cache(64)
def _rows_in_groups(path: str, version: int) -> list[int]:
    metadata = import_pyarrow(path).parquet.read_metadata(path)
    return [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]


@lru_cache(ROW_GROUPS_KEPT)
def _row_group(path: str, version: int, column: str, group: int) -> Any:
    """One column of one row group is the least that Parquet can read."""
    with import_pyarrow(path).parquet.ParquetFile(path) as file:
        return file.read_row_group(group, columns=[column], use_threads=False)[column]
