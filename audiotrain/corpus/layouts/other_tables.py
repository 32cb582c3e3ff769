"""Tables that have no standard name, such as `train_list.txt`. They are read only where they are plainly meant."""

import os
import re
from collections.abc import Sequence

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import split_among_words
from audiotrain.corpus.layouts.table import read_table
from audiotrain.corpus.names import stem_of
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.walking import Tree, audio_in, first_bytes, is_audio, walk
from audiotrain.utils import ours
from audiotrain.utils.errors import UserError, listing

TABLE_EXTENSIONS = (".csv", ".tsv", ".list", ".jsonl", ".parquet", ".xlsx", ".ods")
# Most such files are no tables, so only these names are tried.
TEXT_TABLE = re.compile(
    r".*(list|manifest|metadata|transcri|caption|train|val|dev|test|label|prompts).*\.(txt|json)|.*\.data"
)
TEXT_EXTENSIONS = ("", ".txt", ".text", ".json", ".xml", ".yaml", ".yml", ".dat", ".lst", ".trn", ".stm", ".mlf")
NAME_IN_TEXT = re.compile(r"[\w-]+")
BYTES_SEARCHED = 1 << 16
LIBRI_TABLE = re.compile(r"\d+[-_]\d+\.")  # One in each chapter. They add nothing to what is read.
MAX_TRIED = 24
NAMES_LISTED = 4


def possible_tables(tree: Tree) -> list[str]:
    paths = []
    for folder, names in tree:
        if "metrics.jsonl" in names and ours.is_run(folder):
            continue
        stems = {name.partition(".")[0] for name in names if is_audio(name)}
        paths += [os.path.join(folder, name) for name in names if _may_be_table(name, stems)]
    return paths


def tables_meant(tree: Tree, root: str, reading: Reading) -> list[str]:
    """The tables that together describe most of the audio, and none of it twice. There may be none."""
    files_of = {}
    for path in _shallowest(possible_tables(tree)):
        files = {clip.path for clip in _described_clips(path, root, reading)}
        if files:
            files_of[path] = files

    audio_files = sum(1 for _ in audio_in(tree))
    of_splits = [path for path in files_of if split_among_words(os.path.basename(path))]
    for tables in (list(files_of), of_splits):  # A list of everything may lie beside those of the splits.
        listed = [file for path in tables for file in files_of[path]]
        if len(set(listed)) == len(listed) >= audio_files / 2:
            return sorted(tables)
    return []


def start_of_paths(table: str, root: str) -> str:
    """The nearest folder, from the table's upwards, that holds audio, as `filelists/` does not."""
    folder = os.path.dirname(table)
    while len(folder) > len(root) and not any(is_audio(name) for _, names in walk(folder) for name in names):
        folder = os.path.dirname(folder)
    return folder


def texts_naming_audio(tree: Tree) -> list[str]:
    """Text files of any name and format that mention several of the audio files, and so may hold their text."""
    stems = {stem_of(os.path.basename(path)) for path in audio_in(tree)}
    paths = [
        os.path.join(folder, name)
        for folder, names in tree
        for name in names
        if os.path.splitext(name)[1].lower() in TEXT_EXTENSIONS and name.partition(".")[0] not in stems
    ]
    names = {stem for stem in stems if not stem.isalpha()}  # A plain word may occur in any text.
    return [path for path in _shallowest(paths) if len(names & _words_in(path)) > 1]


def note_why_unread(paths: Sequence[str], root: str, reading: Reading) -> None:
    """For audio that lacks captions: what kept each table from being read, with a near match where there is one."""
    for path in _shallowest(paths)[:NAMES_LISTED]:
        trial = reading.scratch()
        try:
            clips = list(read_table(path, trial, start_of_paths(path, root)))
        except UserError as error:
            if (reading.options.columns or reading.options.text_column) and not reading.options.borrowed:
                raise  # The user meant a table to be read.
            reading.note(str(error))
            continue
        missing = next((problem for problem in trial.problems if problem.reason == "missing"), None)
        if missing:
            reading.note(f"{os.path.basename(missing.path)} is missing: {missing.detail}")
        elif clips and not any(clip.captioned for clip in clips):
            reading.note(
                f"the rows of {path} name this audio, but hold no text (datasource.text_column picks a column)"
            )


def note_unread_tables(paths: Sequence[str], root: str, reading: Reading) -> None:
    if paths:
        names = listing([os.path.relpath(path, root) for path in paths], NAMES_LISTED)
        reading.note(f"not read: {names}. To use one as the table of clips, give its path as dset")


def _shallowest(paths: Sequence[str]) -> list[str]:
    return sorted(paths, key=lambda path: path.count(os.sep))[:MAX_TRIED]


def _words_in(path: str) -> set[str]:
    return set(NAME_IN_TEXT.findall(first_bytes(path, BYTES_SEARCHED).decode(errors="replace")))


def _may_be_table(name: str, audio_stems: set[str]) -> bool:
    lower = name.lower().removesuffix(".gz")
    if lower.endswith(TABLE_EXTENSIONS):
        return not LIBRI_TABLE.match(name)
    stem = name.partition(".")[0]
    is_sidecar = stem in audio_stems or stem.rpartition("_")[0] in audio_stems
    return not is_sidecar and bool(TEXT_TABLE.fullmatch(lower))


def _described_clips(path: str, root: str, reading: Reading) -> list[Clip]:
    try:
        return [clip for clip in read_table(path, reading.scratch(), start_of_paths(path, root)) if clip.captioned]
    except UserError:
        return []  # It is named among those that are not read.
