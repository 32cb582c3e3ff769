"""VCTK: audio under `wav48*/SPEAKER/`, and text in a parallel `txt/` tree."""

import os
import re
from collections.abc import Iterator

from audiotrain.corpus.accounting import SECOND_MICROPHONE
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.layouts.base import Layout
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.sidecars import add_text
from audiotrain.corpus.walking import is_audio, walk

AUDIO_FOLDERS = ("wav48_silence_trimmed", "wav48", "wav", "wavs", "flac", "audio")
MICROPHONE_SUFFIX = re.compile(r"_mic\d$")


class Vctk(Layout):
    """It has no manifest, so the folder of audio stands for one."""

    kind = "vctk"

    @staticmethod
    def manifests(folder: str, names: list[str]) -> list[str]:
        if not os.path.isdir(os.path.join(folder, "txt")):
            return []
        for name in AUDIO_FOLDERS:
            audio_folder = os.path.join(folder, name)
            if os.path.isdir(audio_folder):
                return [audio_folder]
        return []

    @staticmethod
    def read(path: str, reading: Reading) -> Iterator[Clip]:
        text_folder = os.path.join(os.path.dirname(path), "txt")
        for folder, names in walk(path):
            speaker = folder[len(path) + 1 :]
            for utterance, name in _utterances(folder, names, reading).items():
                clip = Clip(os.path.join(folder, name), speaker=speaker)
                text_path = os.path.join(text_folder, speaker, utterance + ".txt")
                if os.path.isfile(text_path):
                    add_text(clip, reading, text_path)
                yield clip


def _utterances(folder: str, names: list[str], reading: Reading) -> dict[str, str]:
    """The name of one audio file for each utterance."""
    files = {}
    for name in filter(is_audio, names):
        stem, _ = os.path.splitext(name)
        utterance = MICROPHONE_SUFFIX.sub("", stem)
        if utterance in files:
            reading.unread[os.path.join(folder, name)] = SECOND_MICROPHONE
        else:
            files[utterance] = name
    return files
