"""Audio files with captions beside them, or with none. LibriTTS and LibriSpeech are such folders."""

import os
import re
from collections.abc import Iterator

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import clean, first_split
from audiotrain.corpus.finder import Tree, is_audio, walk
from audiotrain.corpus.layouts.base import Layout
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.sidecars import add_sidecars

LIBRI_PATH = re.compile(r"/(\d+)/(\d+)/\1[-_]\2[-_][\d_]+\.\w+$")  # SPEAKER/CHAPTER/SPEAKER_CHAPTER_NUMBER.wav
LIBRI_TABLE = re.compile(r"\d+_\d+\.")  # LibriTTS has these in each chapter, and they add nothing to its sidecars.
TABLE_EXTENSIONS = (".csv", ".tsv", ".xlsx", ".ods")


class Folder(Layout):
    """What a path is when no other layout claims it."""

    kind = "folder"

    @staticmethod
    def manifests(folder: str, names: list[str]) -> list[str]:
        return []

    @staticmethod
    def read(path: str, reading: Reading) -> Iterator[Clip]:
        """`path` is a folder, or one audio file."""
        if os.path.isdir(path):
            return read_tree(list(walk(path)), path, reading)
        folder, name = os.path.split(path)
        return read_tree([(folder, os.listdir(folder))], folder, reading, only=name)


def read_tree(tree: Tree, root: str, reading: Reading, only: str | None = None) -> Iterator[Clip]:
    """A clip for each audio file under `root`, or for `only` the file of that name."""
    for folder, names in tree:
        _note_unread_tables(names, reading)
        transcripts = _librispeech_transcripts(folder, names, reading)
        split = first_split(os.path.relpath(folder, root).split(os.sep))
        beside = {name.lower(): name for name in names}
        wanted_names = [only] if only else names
        for name in filter(is_audio, wanted_names):
            stem, _ = os.path.splitext(name)
            clip = Clip(os.path.join(folder, name), transcripts.get(stem, ""), split=split)
            add_sidecars(clip, reading, beside)
            libri_path = LIBRI_PATH.search(clip.path)
            if libri_path:
                clip.speaker = libri_path[1]
                reading.note("speakers are taken from the folders, as in LibriTTS")
            yield clip


def _note_unread_tables(names: list[str], reading: Reading) -> None:
    for name in names:
        if name.lower().endswith(TABLE_EXTENSIONS) and not LIBRI_TABLE.match(name):
            reading.note(f"{name} is not read. If it holds captions, save it as CSV, named metadata.csv")


def _librispeech_transcripts(folder: str, names: list[str], reading: Reading) -> dict[str, str]:
    """The text of each audio file, by its stem."""
    transcripts = {}
    for name in names:
        if name.endswith(".trans.txt"):
            for line in reading.lines(os.path.join(folder, name)):
                stem, _, text = line.partition(" ")
                transcripts[stem] = clean(text)
    return transcripts
