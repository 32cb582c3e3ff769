"""Read, resample and write audio. Samples are float32 NumPy arrays in [-1, 1]."""

import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import soundfile
import soxr

from audiotrain.errors import UserError, first_line
from audiotrain.files import atomic

EXTENSIONS = (
    *(".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".aifc", ".afc", ".oga"),
    *(".sph", ".wma", ".caf", ".au", ".w64", ".wv", ".ape", ".mka", ".webm", ".mp4", ".m4b"),
)
WRITABLE = {".wav": "WAV", ".flac": "FLAC", ".ogg": "OGG", ".mp3": "MP3"}
BLOCK_FRAMES = 1 << 16

StrPath = str | os.PathLike[str]


class AudioError(UserError):
    """A file that does not decode."""

    def __init__(self, path: StrPath, cause: str) -> None:
        super().__init__(f"Cannot read {path}: {cause}. Replace or remove the file.")
        self.cause = cause


@dataclass(frozen=True)
class Decoder:
    """An open file. `blocks` yields [frames, channels] at the file's own rate."""

    rate: int
    channels: int
    promised_frames: int  # By the header, or 0 where it does not say.
    cut_off: bool  # The container itself shows that its end is missing.
    blocks: Iterator[np.ndarray]
    seek: Callable[[int], int]  # Before reading: go to a frame or before it, and return where that is.


@contextmanager
def decode(path: StrPath) -> Iterator[Decoder]:
    """Open a file by its content, whatever its extension. Failures raise `AudioError`."""
    try:
        with ExitStack() as stack:
            yield _open_soundfile(path, stack) or _open_av(path, stack)
    except (av.FFmpegError, OSError) as error:
        raise AudioError(path, error.strerror or first_line(error)) from error
    except soundfile.LibsndfileError as error:
        raise AudioError(path, error.error_string.rstrip(". ")) from error


def _open_soundfile(path: StrPath, stack: ExitStack) -> Decoder | None:
    raw = stack.enter_context(open(path, "rb", buffering=0))  # noqa: SIM115 - the stack closes it.
    head = raw.read(3)
    # libsndfile's MP3 decoder prints warnings that cannot be turned off, and trusts estimated lengths.
    if head == b"ID3" or head[:1] == b"\xff" or os.fspath(path).lower().endswith(".mp3"):
        return None
    raw.seek(0)
    try:
        # A copy of the descriptor, since libsndfile closes it even when opening fails.
        file = stack.enter_context(soundfile.SoundFile(os.dup(raw.fileno())))
    except soundfile.LibsndfileError:
        return None

    def blocks() -> Iterator[np.ndarray]:
        while len(block := file.read(BLOCK_FRAMES, dtype="float32", always_2d=True)):
            yield block

    def seek(frame: int) -> int:
        return file.seek(min(frame, file.frames)) if file.seekable() else 0

    promised = file.frames if file.frames < 1 << 62 else 0
    return Decoder(file.samplerate, file.channels, promised, _cut_off(file.extra_info), blocks(), seek)


def _cut_off(log: str) -> bool:
    """libsndfile shortens a truncated file without a word, except in its log."""
    sizes = re.findall(r"(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)", log)
    # A program that writes to a pipe cannot know the size, and puts one near 2 or 4 GiB.
    short = any(int(real) < 0.99 * int(said) and not 0x7F000000 <= int(said) < 1 << 32 for said, real in sizes)
    return short or "lacks an end-of-stream" in log


def _states_length(path: StrPath, container: str) -> bool:
    """Whether FFmpeg's duration is the header's word, and not a guess from the bit rate."""
    if container != "mp3":
        return container.split(",")[0] in ("mov", "flac", "matroska")
    with open(path, "rb") as file:
        head = file.read(10)
        if head[:3] == b"ID3":
            file.seek(10 + sum(byte << 7 * place for place, byte in enumerate(head[:5:-1])))
        return re.search(b"Xing|Info|VBRI", file.read(64)) is not None


def _open_av(path: StrPath, stack: ExitStack) -> Decoder:
    # FFmpeg also opens playlists; a file that is one must not reach the network.
    options = {"protocol_whitelist": "file"}
    container = stack.enter_context(av.open(os.path.abspath(path), options=options, metadata_errors="replace"))
    if not container.streams.audio or not container.streams.audio[0].codec_context:
        raise AudioError(path, "it holds no audio")
    track = container.streams.audio[0]
    rate, channels = track.rate, track.channels
    if not rate or not channels:
        raise AudioError(path, "it holds no audio")

    def blocks() -> Iterator[np.ndarray]:
        converter, current = None, None
        for packet in container.demux(track):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                continue  # As players do: tags and padding often sit among the frames.
            for frame in frames:
                shape = (frame.format.name, frame.layout.name, frame.rate)
                if converter is None or shape != current:  # Joined files change shape midway.
                    if converter is not None:
                        yield from unpack(converter.resample(None))
                    converter, current = av.AudioResampler("flt", layout, rate, BLOCK_FRAMES), shape
                frame.pts = None
                yield from unpack(converter.resample(frame))
        if converter is not None:
            yield from unpack(converter.resample(None))

    def unpack(frames: list[av.AudioFrame]) -> Iterator[np.ndarray]:
        return (frame.to_ndarray().reshape(-1, channels) for frame in frames)

    layout = track.layout.name
    stated = _states_length(path, container.format.name) and track.duration and track.time_base
    promised = round(track.duration * track.time_base * rate) if stated else 0  # type: ignore[operator]
    # FFmpeg's seeks are not exact to the sample, so reading starts at the beginning.
    return Decoder(rate, channels, promised, False, blocks(), seek=lambda frame: 0)


def to_mono(block: np.ndarray) -> np.ndarray:
    channels = block.shape[1]
    # A product is several times faster than a mean over so short an axis.
    return block[:, 0] if channels == 1 else block @ np.full(channels, 1 / channels, np.float32)


def stream(path: StrPath, rate: int, start: float = 0.0) -> Generator[np.ndarray, None, None]:
    """A file from `start` seconds on, as mono blocks at `rate`, in constant memory."""
    with decode(path) as source:
        first = round(start * source.rate)
        skip = first - source.seek(first) if first else 0
        resampler = soxr.ResampleStream(source.rate, rate, 1, dtype="float32") if source.rate != rate else None
        for block in source.blocks:
            mono, skip = to_mono(block[skip:]), max(skip - len(block), 0)
            yield resampler.resample_chunk(mono) if resampler else mono
        if resampler:
            yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def read(path: StrPath, rate: int, start: float = 0.0, samples: int | None = None) -> np.ndarray:
    """Mono audio at `rate` from `start` seconds on: all of it, or at most `samples`."""
    blocks, total = [np.zeros(0, np.float32)], 0
    with closing(stream(path, rate, start)) as source:
        for block in source:
            blocks.append(block)
            total += len(block)
            if samples is not None and total >= samples:
                break
    return np.concatenate(blocks)[:samples]


def output_format(path: StrPath) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in WRITABLE:
        raise UserError(f"Cannot write {path}: its name must end in one of {', '.join(WRITABLE)}.")
    return WRITABLE[suffix]


def within_full_scale(samples: np.ndarray) -> np.ndarray:
    """Turn audio down, where it must be, so that it does not clip."""
    return samples * np.float32(0.99 / max(float(np.abs(samples).max(initial=0)), 0.99))


def write(path: StrPath, samples: np.ndarray, rate: int) -> None:
    """Write mono samples in the format that the extension names."""
    samples = within_full_scale(samples)
    write_blocks(path, (samples[at : at + BLOCK_FRAMES] for at in range(0, len(samples), BLOCK_FRAMES)), rate)


def write_blocks(path: StrPath, blocks: Iterable[np.ndarray], rate: int) -> None:
    """Blocks must be short, since the Vorbis encoder crashes on long writes."""
    kind = output_format(path)
    with atomic(Path(path)) as partial, open(partial, "wb") as raw:
        with soundfile.SoundFile(raw, "w", rate, 1, format=kind) as file:
            for block in blocks:
                file.write(block)
