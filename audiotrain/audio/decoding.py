"""Opening an audio file of any format: by libsndfile where it can, since its seeks are exact, and else by FFmpeg."""

import io
import itertools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import av
import numpy as np
import soundfile

from audiotrain.audio.members import AudioRef, Member
from audiotrain.errors import UserError, first_line

# The usual ones first: where files differ only in their extension, the earlier is preferred.
EXTENSIONS = (
    ".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".aifc", ".afc", ".oga",
    ".sph", ".wma", ".caf", ".au", ".w64", ".wv", ".ape", ".mka", ".webm", ".mp4", ".m4b",
    ".mp2", ".mpga", ".ac3", ".amr", ".awb", ".bwf", ".rf64", ".dsf", ".dts", ".m4r", ".mpc", ".spx", ".tta", ".weba",
    ".mov", ".mkv", ".avi", ".m4v", ".3gp", ".3g2", ".flv", ".wmv", ".mpg", ".mpeg", ".mts", ".m2ts", ".ogv",
)  # fmt: skip
BLOCK_FRAMES = 1 << 16

UNKNOWN_FRAMES = 1 << 62  # libsndfile reports at least this many where a header gives no length.
LOGGED_SIZES = re.compile(r"(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)")
PIPED_SIZES = range(0x7F000000, 1 << 32)  # A program that writes to a pipe cannot know the size, and puts one of these.
ROUND_SIZES = (10**9, 1 << 30, 2 * 10**9)  # Or one of these, give or take its header.
HEADER_BYTES = 4096
CONTAINERS_WITH_LENGTH = ("mov", "flac", "matroska")
ID3_HEADER_BYTES = 10
MP3_LENGTH_HEADER = re.compile(b"Xing|Info|VBRI")
# PyAV up to 18 refuses tags that are not UTF-8 unless it is given this. PyAV 19 accepts them, and has no such argument.
ANY_TAG_ENCODING: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}


class AudioError(UserError):
    """A file that does not decode."""

    def __init__(self, path: AudioRef, cause: str) -> None:
        super().__init__(f"Cannot read {path}: {cause}. Replace or remove the file.")
        self.path = path
        self.cause = cause

    def __reduce__(self) -> tuple[Any, ...]:
        """So that it can pass from a worker process to its parent."""
        return type(self), (self.path, self.cause), vars(self)


@dataclass(frozen=True)
class Decoder:
    """An open file. `blocks` yields [frames, channels] at the file's own rate."""

    rate: int
    channels: int
    promised_frames: int  # By the header, or 0 where it does not say.
    cut_off: bool  # The container itself shows that its end is missing.
    blocks: Iterator[np.ndarray]
    seek: Callable[[int], int]  # Before reading: go to a frame or before it, and return where that is.
    can_seek: bool = False  # Or else `seek` stays at the start.


@contextmanager
def decode(path: AudioRef) -> Iterator[Decoder]:
    """Open a file by its content, whatever its extension. Failures raise `AudioError`."""
    with failures_named(path), ExitStack() as stack:
        raw = stack.enter_context(open_bytes(path))
        yield _open_with_libsndfile(path, raw, stack) or _open_with_ffmpeg(path, raw, stack)


@contextmanager
def failures_named(path: AudioRef) -> Iterator[None]:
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


def _open_with_libsndfile(path: AudioRef, raw: BinaryIO, stack: ExitStack) -> Decoder | None:
    """None for a file that is left to FFmpeg."""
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
    )


def _libsndfile_blocks(file: soundfile.SoundFile) -> Iterator[np.ndarray]:
    while True:
        block = file.read(BLOCK_FRAMES, dtype="float32", always_2d=True)
        if not len(block):
            return
        yield block


def _log_shows_cut(log: str) -> bool:
    """libsndfile shortens a truncated file without a word, except in its log."""
    for stated, actual in LOGGED_SIZES.findall(log):
        if int(actual) < 0.99 * int(stated) and not _is_placeholder(int(stated)):
            return True
    return "lacks an end-of-stream" in log


def _is_placeholder(size: int) -> bool:
    return size in PIPED_SIZES or any(abs(size - round_size) <= HEADER_BYTES for round_size in ROUND_SIZES)


def _open_with_ffmpeg(path: AudioRef, raw: BinaryIO, stack: ExitStack) -> Decoder:
    raw.seek(0)
    has_length_header = _has_mp3_length_header(raw)
    raw.seek(0)
    # FFmpeg also opens playlists. A file that is one must not reach the network, nor a member any file.
    source = raw if isinstance(path, Member) else os.path.abspath(path)
    options = {"protocol_whitelist": "none" if isinstance(path, Member) else "file"}
    container = stack.enter_context(av.open(source, "r", options=options, **ANY_TAG_ENCODING))
    if not container.streams.audio:
        raise AudioError(path, "it holds no audio")
    track = container.streams.audio[0]
    if not track.codec_context or not track.rate or not track.channels:
        raise AudioError(path, "it holds no audio")

    promised_frames = 0
    if _states_length(container.format.name, has_length_header) and track.duration and track.time_base:
        promised_frames = round(track.duration * track.time_base * track.rate)

    # Read before decoding, which changes them if the file does.
    channels = track.channels
    frames = _as_float(_ffmpeg_frames(container, track), track.layout.name, track.rate)
    return Decoder(
        rate=track.rate,
        channels=channels,
        promised_frames=promised_frames,
        cut_off=False,
        blocks=(frame.to_ndarray().reshape(-1, channels) for frame in frames),
        seek=lambda frame: 0,  # FFmpeg's seeks are not exact to the sample, so reading starts at the beginning.
    )


def _ffmpeg_frames(container: av.container.InputContainer, track: av.AudioStream) -> Iterator[av.AudioFrame]:
    for packet in container.demux(track):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            continue  # As players do: tags and padding often sit among the frames.
        yield from frames


def _as_float(frames: Iterator[av.AudioFrame], layout: str, rate: int) -> Iterator[av.AudioFrame]:
    """Frames of interleaved floats in one layout and at one rate, though joined files change theirs midway."""
    for _, alike in itertools.groupby(frames, key=_format_of):
        converter = av.AudioResampler("flt", layout, rate, BLOCK_FRAMES)
        for frame in alike:
            frame.pts = None
            yield from converter.resample(frame)
        yield from converter.resample(None)


def _format_of(frame: av.AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.rate


def _states_length(container: str, has_mp3_length_header: bool) -> bool:
    """Whether FFmpeg's duration is the header's word, and not a guess from the bit rate."""
    if container == "mp3":
        return has_mp3_length_header
    return container.split(",")[0] in CONTAINERS_WITH_LENGTH


def _has_mp3_length_header(file: BinaryIO) -> bool:
    header = file.read(ID3_HEADER_BYTES)
    if header.startswith(b"ID3"):
        file.seek(ID3_HEADER_BYTES + _id3_size(header))
    return MP3_LENGTH_HEADER.search(file.read(64)) is not None


def _id3_size(header: bytes) -> int:
    """The size of an ID3 tag, which its header's last four bytes give, in seven bits each."""
    size = 0
    for byte in header[6:]:
        size = (size << 7) + byte
    return size
