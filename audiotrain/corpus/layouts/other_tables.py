"""Tables that have no standard name, such as `train_list.txt`. They are read only where they are plainly meant."""

import os
import re
from collections.abc import Sequence

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import split_among_words
from audiotrain.corpus.layouts.table import read_table
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.walking import Tree, audio_in, is_audio, walk
from audiotrain.errors import UserError, listing
from audiotrain.files import ours

TABLE_EXTENSIONS = (".csv", ".tsv", ".list", ".jsonl", ".parquet", ".xlsx", ".ods")
# Most such files are no tables, so only these names are tried.
TEXT_TABLE = re.compile(r".*(list|manifest|metadata|transcri|caption|train|val|dev|test|label).*\.(txt|json)")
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
    for path in sorted(possible_tables(tree), key=lambda path: path.count(os.sep))[:MAX_TRIED]:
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
    """The table's folder, unless that holds no audio, as `filelists/` does not."""
    folder = os.path.dirname(table)
    has_audio = any(is_audio(name) for _, names in walk(folder) for name in names)
    return folder if has_audio else root


def note_unread_tables(paths: Sequence[str], root: str, reading: Reading) -> None:
    if paths:
        names = listing([os.path.relpath(path, root) for path in paths], NAMES_LISTED)
        reading.note(f"not read: {names}. To use one as the table of clips, give its path as dset")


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
