"""What the first release saw of a folder and its files. A run that it started keeps its data: see `ReadOptions`."""

import os

from audiotrain.audio import EXTENSIONS
from audiotrain.audio.decoding import PIPED_SIZES
from audiotrain.corpus.audio_info import AudioInfo
from audiotrain.corpus.walking import Tree, is_audio

FIRST_EXTENSIONS = EXTENSIONS[: EXTENSIONS.index(".m4b") + 1]
WAV_HEADER_BYTES = 4096


def visible(tree: Tree, root: str) -> Tree:
    """Without names that start with a dot, and without the later formats."""
    folders = [(folder, names) for folder, names in tree if f"{os.sep}." not in folder[len(root) :]]
    return [(folder, [name for name in names if _is_visible(name)]) for folder, names in folders]


def facts_then(path: str, facts: AudioInfo) -> AudioInfo:
    """It heard only the mix of the channels, and trusted most of a WAV header's sizes."""
    if not facts.fault and _has_placeholder_size(path):
        return AudioInfo("truncated", "its header gives another size")
    return facts._replace(channel=None, swing=facts.peak, silence_before=0.0, silence_after=0.0)


def _has_placeholder_size(path: str) -> bool:
    with open(path, "rb") as file:
        header = file.read(WAV_HEADER_BYTES)
    _, found, rest = header.partition(b"data")
    if not (header.startswith(b"RIFF") and found):
        return False
    stated = int.from_bytes(rest[:4], "little")
    return stated == 0 or (0.99 * stated > os.path.getsize(path) and stated not in PIPED_SIZES)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and (name.lower().endswith(FIRST_EXTENSIONS) or not is_audio(name))
