"""Audio files with captions beside them, or with none. LibriTTS and LibriSpeech are such folders."""

import os
import re
from collections.abc import Iterator

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import clean, split_of
from audiotrain.corpus.finder import is_audio
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.sidecars import add_sidecars

LIBRI_PATH = re.compile(r"/(\d+)/(\d+)/\1[-_]\2[-_][\d_]+\.\w+$")


def read(tree: list[tuple[str, list[str]]], root: str, reading: Reading, only: str | None = None) -> Iterator[Clip]:
    for folder, names in tree:
        beside = {name.lower(): name for name in names}
        split = next(filter(None, map(split_of, os.path.relpath(folder, root).split(os.sep))), "")
        transcripts: dict[str, str] = {}
        for name in names:
            if name.endswith(".trans.txt"):
                pairs = (line.partition(" ") for line in reading.lines(os.path.join(folder, name)))
                transcripts |= {stem: clean(text) for stem, _, text in pairs}
            elif name.lower().endswith((".csv", ".tsv", ".xlsx", ".ods")) and not re.match(r"\d+_\d+\.", name):
                reading.note(f"{name} is not read. If it holds captions, save it as CSV, named metadata.csv")
        for name in filter(is_audio, [only] if only else names):
            clip = Clip(os.path.join(folder, name), transcripts.get(os.path.splitext(name)[0], ""), split=split)
            add_sidecars(clip, reading, beside)
            if libri := LIBRI_PATH.search(clip.path):
                clip.speaker = libri[1]
                reading.note("speakers are taken from the folders, as in LibriTTS")
            yield clip
