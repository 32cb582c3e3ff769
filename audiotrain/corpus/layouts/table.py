"""A table with a row for each clip: Hugging Face's audiofolder, and the pipe tables of speech corpora."""

import os
from collections.abc import Iterator

from audiotrain.corpus.clip import LABELLED_BY, Clip
from audiotrain.corpus.label_record import labelled_audio
from audiotrain.corpus.layouts.base import Layout
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.tables.rows import read_rows

# Where a folder has several, the first listed wins.
NAMES = tuple(f"metadata.{kind}" for kind in ("csv", "jsonl", "parquet", "tsv", "txt", "csv.gz", "xlsx"))


class Table(Layout):
    kind = "table"

    @staticmethod
    def manifests(folder: str, names: list[str]) -> list[str]:
        # The first letter rules out most of a large folder cheaply.
        by_lower_case = {name.lower(): name for name in names if name[0] in "mM"}
        for name in NAMES:
            if name in by_lower_case:
                return [os.path.join(folder, by_lower_case[name])]
        return []

    @staticmethod
    def read(path: str, reading: Reading) -> Iterator[Clip]:
        return read_table(path, reading, os.path.dirname(path))


def read_table(path: str, reading: Reading, folder: str) -> Iterator[Clip]:
    """Its file names start at `folder`."""

    def all_names() -> Iterator[str]:
        return (file for _, file, _ in read_rows(path, finder, reading.scratch()))

    finder = reading.finder(folder, all_names)
    labelled = labelled_audio(path, reading)
    for place, file, fields in read_rows(path, finder, reading):
        audio_path = reading.find(finder, file, path, place)
        if not audio_path:
            if LABELLED_BY in fields:
                reading.note(
                    "if the recordings or their labels have moved, `label` mends the paths, and keeps corrections"
                )
            continue
        if file in labelled:
            reading.labelled.setdefault(audio_path, []).append(labelled[file])
        clip = reading.clip(audio_path, fields, path, place)
        if clip:
            yield clip
