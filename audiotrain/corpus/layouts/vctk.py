"""VCTK: audio under `wav48*/SPEAKER/`, and text in a parallel `txt/` tree."""

import os
import re
from collections.abc import Iterator

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.finder import is_audio, walk
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.sidecars import add_text

AUDIO_FOLDERS = ("wav48_silence_trimmed", "wav48", "wav", "wavs", "flac", "audio")


def manifests(folder: str, names: list[str]) -> list[str]:
    if not os.path.isdir(os.path.join(folder, "txt")):
        return []
    return [path for name in AUDIO_FOLDERS if os.path.isdir(path := os.path.join(folder, name))][:1]


def read(path: str, reading: Reading) -> Iterator[Clip]:
    for folder, names in walk(path):
        speaker = folder[len(path) + 1 :]
        seen = set()
        for name in filter(is_audio, names):
            utterance = re.sub(r"_mic\d$", "", os.path.splitext(name)[0])
            if utterance in seen:
                reading.note("where two microphones recorded an utterance, the first is used")
                continue
            seen.add(utterance)
            clip = Clip(os.path.join(folder, name), speaker=speaker)
            text = os.path.join(os.path.dirname(path), "txt", speaker, utterance + ".txt")
            if os.path.isfile(text):
                add_text(clip, reading, text)
            yield clip
