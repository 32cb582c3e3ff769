"""Common Voice: `clips/`, and a TSV file for each split."""

import os
from collections.abc import Iterator

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.layouts import table
from audiotrain.corpus.reading import Reading

SPLIT_TABLES = ("train.tsv", "dev.tsv", "test.tsv")


def manifests(folder: str, names: list[str]) -> list[str]:
    """The splits' tables. `validated.tsv` overlaps them, so it serves only where there is no `train.tsv`."""
    tables = [name for name in names if name.endswith(".tsv") and _has_its_header(os.path.join(folder, name))]
    if "train.tsv" in tables:
        tables = [name for name in SPLIT_TABLES if name in tables]
    elif "validated.tsv" in tables:
        tables = ["validated.tsv"]
    return [os.path.join(folder, name) for name in tables if name not in ("invalidated.tsv", "other.tsv")]


def read(path: str, reading: Reading) -> Iterator[Clip]:
    for clip in table.read(path, reading):
        # Votes and ids for a million clips would fill memory and describe nothing.
        clip.tags = {name: value for name, value in clip.tags.items() if not name.endswith(("_votes", "_id"))}
        yield clip


def _has_its_header(path: str) -> bool:
    with open(path, "rb") as file:
        head = file.read(1024).replace(b"\0", b"").lower()
    return b"client" in head and b"path" in head and b"sentence" in head
