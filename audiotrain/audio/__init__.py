"""Read, resample and write audio. Samples are float32 NumPy arrays in [-1, 1]: [samples], or [2, samples]."""

from audiotrain.audio.decoding import (
    BLOCK_FRAMES,
    EXTENSIONS,
    AudioError,
    AudioRef,
    Decoder,
    Member,
    decode,
    open_bytes,
)
from audiotrain.audio.reading import (
    channels_of,
    first_samples,
    in_pieces,
    mixed_down,
    read,
    reading_forward,
    silence,
    stream,
    to_mono,
)
from audiotrain.audio.writing import WRITABLE, output_format, within_full_scale, write, write_blocks
from audiotrain.utils.files import StrPath

__all__ = [
    "BLOCK_FRAMES",
    "EXTENSIONS",
    "WRITABLE",
    "AudioError",
    "AudioRef",
    "Decoder",
    "Member",
    "StrPath",
    "channels_of",
    "decode",
    "first_samples",
    "in_pieces",
    "mixed_down",
    "open_bytes",
    "output_format",
    "read",
    "reading_forward",
    "silence",
    "stream",
    "to_mono",
    "within_full_scale",
    "write",
    "write_blocks",
]
