"""Decoding an audio file or a shard's member. libsndfile is tried first, since its seeks are exact, and then FFmpeg."""

import io
import itertools
import math
import os
import re
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
import soundfile
from av.container import InputContainer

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
PIPED_SIZES = range(0x7F000000, 1 << 32)  # A program that writes to a pipe cannot know the size, and states these.
ROUND_SIZES = (10**9, 1 << 30, 2 * 10**9)  # Other such programs state these, give or take a header.
HEADER_BYTES = 4096
CONTAINERS_WITH_LENGTH = ("mov", "flac", "matroska", "mp3")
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
    blocks: Iterator[np.ndarray]
    seek: Callable[[int], int]  # Call before reading. Goes to a frame or before it, and returns the position.
    can_seek: bool = False  # If False, `seek` stays at the start.
    cut_off: bool = False  # The container itself shows that its end is missing.
    is_float: bool = False  # The file can store samples above full scale.
    subtype: str = ""  # How the file stores a sample, by libsndfile's name, if that is known.
    header_log: str = ""  # libsndfile's account of the header.
    gain: float = 1.0  # The factor by which `blocks` are scaled to fit full scale.
    stated_frames: int = 0  # A WAV header's length, only if the file holds more. `blocks` has all the audio.
    tracks: tuple[str, ...] = ()  # The names of the audio tracks, if there are several. `blocks` is the first.


@contextmanager
def decode(path: AudioRef) -> Iterator[Decoder]:
    """Open a file by its content, whatever its extension. Failures raise `AudioError`."""
    with decode_unscaled(path) as source:
        gain = 1.0
        if source.is_float:
            stat = os.stat(path.shard if isinstance(path, Member) else path)
            ref = path if isinstance(path, Member) else os.fspath(path)
            gain = _gain_to_full_scale(ref, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        yield source if gain == 1 else replace(source, gain=gain, blocks=(gain * block for block in source.blocks))


@contextmanager
def decode_unscaled(path: AudioRef, dtype: str = "float32") -> Iterator[Decoder]:
    """As `decode`, but floats above full scale stay as they are. Only float64 holds all of a 32-bit sample."""
    with failures_named(path), ExitStack() as stack:
        raw = stack.enter_context(open_bytes(path))
        yield (
            _open_overlong_wav(path, raw, dtype)
            or _open_with_libsndfile(path, raw, stack, dtype)
            or _open_with_ffmpeg(path, raw, stack)
        )


@lru_cache(1 << 16)
def _gain_to_full_scale(path: AudioRef, version: tuple[int, ...]) -> float:
    """One gain for a whole file of floats, so that every stretch of the file is read at the same level."""
    with decode_unscaled(path) as source:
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


def _open_overlong_wav(path: AudioRef, raw: BinaryIO, dtype: str) -> Decoder | None:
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

    header = soundfile.info(io.BytesIO(_read_at(raw, 0, parts[0].data[:HEADER_BYTES].stop)))
    if header.subtype not in SAMPLE_BYTES or any(part.format != last.format for part in parts):
        unread = last.trailing.stop - parts[0].data.stop
        raise AudioError(path, f"{unread:,} bytes follow the end that its header gives, and they cannot be read")
    frame_bytes = header.channels * SAMPLE_BYTES[header.subtype]
    layout = {"samplerate": header.samplerate, "channels": header.channels, "subtype": header.subtype}
    layout |= {"format": "RAW", "endian": "LITTLE"}

    def blocks(stretches: list[range]) -> Iterator[np.ndarray]:
        for stretch in stretches:
            end = stretch.stop - len(stretch) % frame_bytes
            for start in range(stretch.start, end, BLOCK_FRAMES * frame_bytes):
                content = io.BytesIO(_read_at(raw, start, min(BLOCK_FRAMES * frame_bytes, end - start)))
                yield soundfile.read(content, dtype=dtype, always_2d=True, **layout)[0]

    stretches = [part.data for part in parts]  # The ranges of bytes that hold samples.
    if has_trailing:  # Those bytes may also be zero padding or other data, which read as floats may be anything.
        with np.errstate(all="ignore"):
            whole_frames = last.trailing[-len(last.data) % frame_bytes :]
            trailing = next((block for block in blocks([whole_frames]) if np.ptp(block) != 0), None)
            loudest = max(MAX_AUDIO_RMS, 1.2 * _rms(next(blocks([last.data]), np.zeros(1))))
            if trailing is not None and _rms(trailing) <= loudest:
                stretches[-1] = range(last.data.start, last.trailing.stop)
            elif len(parts) == 1:
                return None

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
        blocks=blocks(stretches),
        seek=seek,
        can_seek=True,
        is_float=header.subtype in FLOAT_SUBTYPES,
        subtype=header.subtype,
        stated_frames=len(parts[0].data) // frame_bytes,
    )


def _rms(block: np.ndarray) -> float:
    return math.sqrt(np.square(block, dtype=np.float64).mean())


# libsndfile


def _open_with_libsndfile(path: AudioRef, raw: BinaryIO, stack: ExitStack, dtype: str) -> Decoder | None:
    """None if FFmpeg should open the file."""
    starts_like_mp3 = _read_at(raw, 0, 3).startswith((b"ID3", b"\xff"))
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

    reads = (file.read(BLOCK_FRAMES, dtype=dtype, always_2d=True) for _ in itertools.count())
    return Decoder(
        rate=file.samplerate,
        channels=file.channels,
        promised_frames=file.frames if file.frames < UNKNOWN_FRAMES else 0,
        cut_off=_log_shows_cut(file.extra_info),
        blocks=itertools.takewhile(len, reads),
        seek=lambda frame: file.seek(min(frame, file.frames)) if file.seekable() else 0,
        can_seek=file.seekable(),
        is_float=file.subtype in FLOAT_SUBTYPES,
        subtype=file.subtype,
        header_log=file.extra_info,
    )


def _log_shows_cut(log: str) -> bool:
    """libsndfile silently shortens a truncated file, and says so only in its log."""
    for stated, actual in LOGGED_SIZES.findall(log):
        is_round = any(abs(int(stated) - size) <= HEADER_BYTES for size in ROUND_SIZES)
        if int(actual) < 0.99 * int(stated) and not (is_round or int(stated) in PIPED_SIZES):
            return True
    return "lacks an end-of-stream" in log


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

    frames = 0  # The length that the header states, and never FFmpeg's estimate from the bit rate.
    if track.duration and track.time_base and container.format.name.split(",")[0] in CONTAINERS_WITH_LENGTH:
        frames = round(track.duration * track.time_base * track.rate)
    if container.format.name == "mp3":  # FFmpeg estimates where a file is longer than its header says, as if joined.
        frames = min(frames, mp3_frames * (1152 if track.rate >= 32000 else 576))
    return Decoder(
        rate=track.rate,
        channels=track.channels,
        promised_frames=frames,
        blocks=_ffmpeg_blocks(container, track, track.layout.name, track.rate),
        seek=lambda frame: 0,  # FFmpeg's seeks are not exact to the sample, so reading starts at the beginning.
        is_float=track.codec_context.name.startswith(FLOAT_CODECS),
        subtype="PCM_16" if track.format and track.format.name in ("s16", "s16p") else "",
        tracks=tuple(map(_track_name, tracks)) if len(tracks) > 1 else (),
    )


def _ffmpeg_blocks(container: InputContainer, track: av.AudioStream, layout: str, rate: int) -> Iterator[np.ndarray]:
    """Blocks in the format that the track starts with, even if a joined file changes its format midway."""

    def frames() -> Iterator[av.AudioFrame]:
        for packet in container.demux(track):
            with suppress(av.InvalidDataError):  # As players do: tags and padding often sit among the frames.
                yield from packet.decode()

    for _, alike in itertools.groupby(frames(), lambda frame: (frame.format.name, frame.layout.name, frame.rate)):
        converter = av.AudioResampler("flt", layout, rate, BLOCK_FRAMES)
        for frame in itertools.chain(alike, [None]):  # None flushes the converter.
            if frame is not None:
                frame.pts = None
            with deferred_interrupts():
                converted = converter.resample(frame)
            yield from (block.to_ndarray().reshape(-1, block.layout.nb_channels) for block in converted)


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


def decodable_tracks(container: InputContainer) -> list[av.AudioStream]:
    """A phone's spatial recording has a track that FFmpeg cannot decode, beside an ordinary track."""
    return [track for track in container.streams.audio if track.codec_context and track.rate and track.channels]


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


# WAV and MP3 headers, for the files whose stated length the decoding libraries get wrong

CHUNK_HEADER_BYTES = 8
RIFF_HEADER_BYTES = 12
FORMAT_BYTES = 16  # The part of a fmt chunk that says how samples are stored.
CHUNK_NAME = re.compile(rb"[ -~]{4}")
MAX_CHUNKS = 256
TAG_SIGNATURES = (b"ID3", b"TAG", b"APETAGEX", b"LIST", b"id3 ")
ID3_HEADER_BYTES = 10
ID3V1_BYTES = 128
MP3_FRAME_COUNT = re.compile(rb"(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f](.{4})|VBRI.{10}(.{4})", re.DOTALL)
MP3_BYTES_SEARCHED = 72


class WavPart(NamedTuple):
    """One header's samples. WAV files that were joined end to end have a part each."""

    format: bytes
    data: range  # The bytes that the header gives as samples.
    trailing: range  # The bytes straight after the samples, unless they are a chunk, a tag or another part.


def wav_parts(file: BinaryIO) -> list[WavPart]:
    """The parts of a WAV file. Any other kind of file has none."""
    size = file.seek(0, os.SEEK_END)
    parts: list[WavPart] = []
    sample_format = b""
    position = 0
    chunks_in_part = 0
    while position < size and chunks_in_part < MAX_CHUNKS:
        start = _read_at(file, position, RIFF_HEADER_BYTES)
        if _starts_wav(start):
            position += RIFF_HEADER_BYTES
            chunks_in_part = 0
            continue
        if not position:
            break
        if tag_bytes := _tag_bytes(start):
            position += tag_bytes
            continue
        if not CHUNK_NAME.match(start):
            break
        body = position + CHUNK_HEADER_BYTES
        end = min(body + int.from_bytes(start[4:8], "little"), size)
        # A chunk of odd length should be padded with a zero, and some programs leave that out.
        position = end + 1 if (end - body) % 2 and _read_at(file, end, 1) == b"\0" else end
        chunks_in_part += 1
        if start.startswith(b"fmt "):
            sample_format = _read_at(file, body, FORMAT_BYTES)
        elif start.startswith(b"data"):
            is_followed = _starts_structure(_read_at(file, position, RIFF_HEADER_BYTES), size - position)
            parts.append(WavPart(sample_format, range(body, end), range(end, end if is_followed else size)))
            if not is_followed:
                break
    return parts


def mp3_stated_frames(file: BinaryIO) -> int:
    """The number of MPEG frames that a Xing, Info or VBRI header gives, or 0 without such a header."""
    start = _read_at(file, 0, ID3_HEADER_BYTES)
    first_frame = _tag_bytes(start) if start.startswith(b"ID3") else 0
    match = MP3_FRAME_COUNT.search(_read_at(file, first_frame, MP3_BYTES_SEARCHED))
    return int.from_bytes(match[1] or match[2]) if match else 0


def _read_at(file: BinaryIO, position: int, size: int) -> bytes:
    file.seek(position)
    return file.read(size)


def _starts_wav(start: bytes) -> bool:
    return start.startswith(b"RIFF") and start[8:12] == b"WAVE"


def _starts_structure(start: bytes, bytes_left: int) -> bool:
    """Whether these bytes begin a WAV file, a tag, or a chunk that fits in the file."""
    is_chunk = bool(CHUNK_NAME.match(start)) and int.from_bytes(start[4:8], "little") < bytes_left
    return is_chunk or _starts_wav(start) or start.startswith(TAG_SIGNATURES)


def _tag_bytes(start: bytes) -> int:
    """The length of the ID3 tag that begins with these bytes, or 0."""
    if start.startswith(b"TAG"):
        return ID3V1_BYTES
    if not start.startswith(b"ID3") or start.startswith(b"ID3 "):  # The latter is a RIFF chunk.
        return 0
    size_bytes = reversed(start[6:ID3_HEADER_BYTES])  # Seven bits each.
    return ID3_HEADER_BYTES + sum(byte << 7 * position for position, byte in enumerate(size_bytes))
