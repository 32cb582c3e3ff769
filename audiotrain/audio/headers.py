"""Reading WAV and MP3 headers, for the files whose stated length the decoding libraries get wrong."""

import os
import re
from typing import BinaryIO, NamedTuple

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
        tag_bytes = _tag_bytes(start)
        if tag_bytes:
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
    size = 0
    for byte in start[6:ID3_HEADER_BYTES]:  # Seven bits each.
        size = (size << 7) + byte
    return ID3_HEADER_BYTES + size
