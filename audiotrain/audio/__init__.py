"""Read, resample and write audio. Samples are float32 NumPy arrays in [-1, 1]: [samples], or [2, samples].

`audiotrain.audio.writing` is imported apart, because it needs SciPy, which is slow to import.
"""

from audiotrain.audio.decoding import BLOCK_FRAMES, EXTENSIONS, AudioError, Decoder, decode, open_bytes
from audiotrain.audio.forward import reading_forward
from audiotrain.audio.members import AudioRef, Member
from audiotrain.audio.reading import channels_of, in_pieces, mixed_down, read, silence, stream, to_mono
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
