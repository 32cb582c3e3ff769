"""Common Voice: `clips/`, and a TSV file for each split."""

import os
from collections.abc import Iterator

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.layouts.base import Layout
from audiotrain.corpus.layouts.table import Table
from audiotrain.corpus.reading import Reading

SPLIT_TABLES = ("train.tsv", "dev.tsv", "test.tsv")
UNVALIDATED_TABLES = ("invalidated.tsv", "other.tsv")
HEADER_WORDS = (b"client", b"path", b"sentence")
HEADER_BYTES = 1024


class CommonVoice(Layout):
    kind = "commonvoice"

    @staticmethod
    def manifests(folder: str, names: list[str]) -> list[str]:
        """The splits' tables. `validated.tsv` overlaps them, so it serves only where there is no `train.tsv`."""
        tables = [name for name in names if name.endswith(".tsv") and _has_its_header(os.path.join(folder, name))]
        if "train.tsv" in tables:
            chosen = [name for name in SPLIT_TABLES if name in tables]
        elif "validated.tsv" in tables:
            chosen = ["validated.tsv"]
        else:
            chosen = [name for name in tables if name not in UNVALIDATED_TABLES]
        return [os.path.join(folder, name) for name in chosen]

    @staticmethod
    def read(path: str, reading: Reading) -> Iterator[Clip]:
        for clip in Table.read(path, reading):
            # Votes and ids for a million clips would fill memory and describe nothing.
            clip.tags = {name: value for name, value in clip.tags.items() if not name.endswith(("_votes", "_id"))}
            yield clip


def _has_its_header(path: str) -> bool:
    with open(path, "rb") as file:
        header = file.read(HEADER_BYTES)
    header = header.replace(b"\0", b"").lower()  # Without its zeros, UTF-16 reads as ASCII.
    return all(word in header for word in HEADER_WORDS)
