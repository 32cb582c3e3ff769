"""A table with a row for each clip: Hugging Face's audiofolder, and the pipe tables of speech corpora."""

import os
from collections.abc import Iterator, Sequence

from audiotrain.corpus.clip import CAPTION_TAGS, LABELLED_BY, Clip
from audiotrain.corpus.label_record import labelled_audio
from audiotrain.corpus.layouts.base import Layout
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.tables.rows import read_rows, with_one_text_column
from audiotrain.utils.errors import UserError

# Where a folder has several, the first listed is read.
NAMES = tuple(f"metadata.{kind}" for kind in ("csv", "jsonl", "parquet", "tsv", "txt", "csv.gz", "xlsx"))
UNREADABLE_NAMES = ("metadata.xls", "metadata.ods", "metadata.numbers")
SAVED_BY_SPREADSHEETS = ("metadata.xlsx", "metadata.tsv", "metadata.txt", *UNREADABLE_NAMES)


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
    yield from with_one_text_column(path, _clips_with_fields(path, reading, folder), reading)


def refuse_conflicts(path: str, clips: Sequence[Clip], reading: Reading) -> None:
    """Stop if a table that a spreadsheet saved beside `path` disagrees with it, as the user's corrections would.

    A workbook counts whatever its age, since copying changes dates and `label` rewrites the CSV.
    """
    folder, own_name = os.path.split(path)
    for name in sorted(os.listdir(folder)):
        other = os.path.join(folder, name)
        if name == own_name or name.lower() not in SAVED_BY_SPREADSHEETS or not os.path.isfile(other):
            continue
        if not name.lower().endswith(".xlsx") and os.path.getmtime(other) <= os.path.getmtime(path):
            continue
        if name.lower() in UNREADABLE_NAMES:
            raise UserError(
                f"{other} was saved after {own_name}, and its format cannot be read. "
                f"Save it as {own_name} to use its changes, or move it out of the folder."
            )
        try:
            other_clips = list(read_table(other, reading.scratch(), folder))
        except UserError:
            continue  # It is no table of this audio, and is named among those that are not read.
        differences = set(map(_labels_of, clips)) ^ set(map(_labels_of, other_clips))
        if other_clips and differences:
            raise UserError(
                f"{path} and {name} disagree, such as on {os.path.basename(min(differences)[0])}. "
                "Keep the table that is right and move the other out of the folder, or give its path as dset."
            )


def _labels_of(clip: Clip) -> tuple[str, ...]:
    """Without what a spreadsheet changes merely by saving, such as a number's digits or a leading zero."""
    numbers = (f"{number:.3f}" for number in (clip.start, clip.end or 0, clip.weight))
    tags = (clip.tags.get(name, "") for name in (*CAPTION_TAGS, "artist", "description", "language"))
    return clip.path, clip.text, clip.speaker.lstrip("0"), clip.split, *numbers, *tags


def _clips_with_fields(path: str, reading: Reading, folder: str) -> Iterator[tuple[Clip, dict[str, str]]]:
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
            yield clip, fields
