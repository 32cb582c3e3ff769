"""Audio files with captions beside them, or with none. LibriTTS and LibriSpeech are such folders."""

import os
import re
from collections.abc import Iterable, Iterator

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import clean, split_of
from audiotrain.corpus.layouts.base import Layout
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.sidecars import Sidecars
from audiotrain.corpus.timed.finding import TimedTexts
from audiotrain.corpus.walking import Tree, is_audio, walk

LIBRI_PATH = re.compile(r"/(\d+)/(\d+)/\1[-_]\2[-_][\d_]+\.\w+$")  # SPEAKER/CHAPTER/SPEAKER_CHAPTER_NUMBER.wav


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
        audio_names = [name for name in ([only] if only else names) if is_audio(name)]
        if not audio_names:
            continue
        transcripts = _librispeech_transcripts(folder, names, reading)
        split = split_named_by(os.path.relpath(folder, root).split(os.sep), reading)
        sidecars = Sidecars(names)
        timed_texts = TimedTexts([] if reading.options.first_rules or reading.options.whole_files else names)
        if timed_texts.unmatched and not only:
            unmatched = os.path.join(folder, timed_texts.unmatched[0])
            reading.note(
                f"timed text is read only if it is named as its recording, unlike {unmatched}", topic="untimed"
            )
        for name in audio_names:
            stem, _ = os.path.splitext(name)
            clip = Clip(os.path.join(folder, name), transcripts.get(stem, ""))
            if not sidecars.add_to(clip, reading):
                continue
            clip.split = clip.split or split
            _add_libri_speaker(clip, reading)
            if reading.options.whole_files:
                clip.start = 0.0
                clip.end = None
            yield from timed_texts.clips_of(clip, reading)


def split_named_by(names: Iterable[str], reading: Reading) -> str:
    """The split that the first of these folders or files to name one stands for, or nothing."""
    name = next(filter(split_of, names), None)
    if name is None or not reading.options.guess.splits:
        return ""
    split = split_of(name)
    if split != "train":
        reading.note(
            f"{name} is held out as the {split} split, by its name (datasource.guess.splits=false trains on it)"
        )
    return split


def _add_libri_speaker(clip: Clip, reading: Reading) -> None:
    libri_path = LIBRI_PATH.search(clip.path)
    if libri_path and reading.options.guess.speakers is not False:
        clip.speaker = libri_path[1]
        reading.note("speakers are taken from the folders, as in LibriTTS (datasource.guess.speakers=false for none)")


def _librispeech_transcripts(folder: str, names: list[str], reading: Reading) -> dict[str, str]:
    """The text of each audio file, by its stem."""
    transcripts = {}
    for name in names:
        if name.endswith(".trans.txt"):
            for line in reading.lines(os.path.join(folder, name)):
                stem, _, text = line.partition(" ")
                transcripts[stem] = clean(text)
    return transcripts
