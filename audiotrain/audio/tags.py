"""The tempo in an audio file's tags, as DAWs read it, and the RIFF chunks and ID3 frames that hold it."""

import os
import re
import struct
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tinytag import TinyTag, TinyTagException

ACID_ONE_SHOT = 0x01
ACID_STRETCH = 0x04
ACID_DISK_BASED = 0x08  # A track that is stretched to the tempo, and not repeated.
MIDDLE_C = 60  # The MIDI note at which a sampler plays the file unchanged.
UTF_8 = b"\x03"  # In an ID3v2.4 frame.
LOGGED_ACID = re.compile(
    r"acid : .*?Flags +: (\w+).*?Beats +: (\d+)\s+Meter +: (\d+)/(\d+)\s+Tempo +: ([\d.]+)", re.DOTALL
)


class TempoTags(NamedTuple):
    bpm: float | None  # Quarter notes a minute. Only a loop in free time has none.
    meter: tuple[int, int] | None = None  # Such as (6, 8).
    bars: int | None = None  # The length, if that is a whole number of bars.
    loop: bool = False  # Whether the end leads into the start.

    def __str__(self) -> str:
        """Such as "124 bpm, 4/4, 8 bars, loop"."""
        parts = [f"{self.bpm:g} bpm"] if self.bpm else []
        if self.meter:
            parts.append("{}/{}".format(*self.meter))
        if self.bars:
            parts.append(f"{self.bars} bar{'s' * (self.bars > 1)}")
        return ", ".join([*parts, "loop"] if self.loop else parts)


def read_tempo(path: Path, header_log: str) -> TempoTags | None:
    """What a file's tags state. `header_log` is libsndfile's, which lists an `acid` chunk. Bad tags count as none."""
    if acid := LOGGED_ACID.search(header_log):
        flags, beats, notes, unit = (int(field, 0) for field in acid.groups()[:4])
        if notes and unit:
            bars, remainder = divmod(beats * unit, 4 * notes)
            whole_bars = None if remainder else bars or None
            is_loop = not flags & (ACID_ONE_SHOT | ACID_DISK_BASED)
            return TempoTags(round(float(acid[5]), 3), (notes, unit), whole_bars, is_loop)
    with suppress(TinyTagException, KeyError, ValueError):
        return TempoTags(float(TinyTag.get(path, duration=False).other["bpm"][0].replace(",", ".")))
    return None


def text_tags(tempo: TempoTags | None, container: str) -> dict[str, str]:
    """The tempo's tag by name, in a container as FFmpeg calls it. ID3 and MP4 allow only a whole number."""
    if not (tempo and tempo.bpm):
        return {}
    if container in ("flac", "ogg"):
        return {"BPM": f"{tempo.bpm:g}"}
    return {"tmpo" if container == "mp4" else "TBPM": str(round(tempo.bpm))}


def id3_tag(comment: str, tempo: TempoTags | None) -> bytes:
    """An ID3v2.4 tag, or nothing if there is nothing to say."""
    texts = {"COMM": f"eng\0{comment}"} if comment else {}
    contents = {name: UTF_8 + text.encode() for name, text in (texts | text_tags(tempo, "mp3")).items()}
    frames = b"".join(name.encode() + _id3_size(content) + bytes(2) + content for name, content in contents.items())
    return b"ID3\x04\0\0" + _id3_size(frames) + frames if frames else b""


def _id3_size(content: bytes) -> bytes:
    return bytes(len(content) >> shift & 0x7F for shift in (21, 14, 7, 0))


def wav_chunks(tempo: TempoTags | None, rate: int, samples: int) -> bytes:
    """The `acid` and `id3 ` chunks of a tempo, and the `smpl` chunk of a loop of so many samples."""
    chunks = b""
    if tempo and tempo.bpm:
        notes, unit = tempo.meter or (4, 4)
        quarters, remainder = divmod(4 * notes * (tempo.bars or 0), unit)
        beats = 0 if remainder else quarters  # A DAW divides the length by the beats, so they must not be rounded.
        flags = ACID_STRETCH if tempo.loop else ACID_STRETCH | ACID_DISK_BASED
        acid = struct.pack("<IHHfIHHf", flags, MIDDLE_C, 0x8000, 0, beats, unit, notes, tempo.bpm)
        chunks += riff_chunk(b"acid", acid) + riff_chunk(b"id3 ", id3_tag("", tempo))
    if tempo and tempo.loop:
        sampler = struct.pack("<8xII12xI4x", 10**9 // rate, MIDDLE_C, 1)
        endless_forward_loop = struct.pack("<8xII8x", 0, samples - 1)  # Its last sample is played too.
        chunks += riff_chunk(b"smpl", sampler + endless_forward_loop)
    return chunks


def append_to_wav(file: BinaryIO, chunks: bytes) -> None:
    """Add chunks after the samples of a complete WAV file."""
    file.write(bytes(file.seek(0, os.SEEK_END) % 2) + chunks)
    size = file.tell() - 8
    file.seek(4)
    file.write(struct.pack("<I", min(size, 0xFFFFFFFF)))


def riff_chunk(name: bytes, content: bytes) -> bytes:
    """A RIFF chunk, padded to an even length."""
    content += bytes(len(content) % 2)
    return name + struct.pack("<I", len(content)) + content
