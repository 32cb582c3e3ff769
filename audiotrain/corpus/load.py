"""From the paths that a user gives to an audited, split corpus."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from audiotrain.corpus import demo
from audiotrain.corpus.audit import Limits, audit
from audiotrain.corpus.clip import Clip, Corpus
from audiotrain.corpus.layouts import read_layout
from audiotrain.corpus.reading import Reading, ReadOptions
from audiotrain.corpus.splits import assign_splits
from audiotrain.errors import UserError
from audiotrain.garbage_collection import collecting

DEMO = "//demo"


@collecting(False)  # There may be a million clips, and they hold no cycles.
def load_corpus(
    sources: Mapping[str, Sequence[str]],
    cache: Path,
    options: ReadOptions = ReadOptions(),
    limits: Limits = Limits(),
    valid_fraction: float = 0.05,
) -> Corpus:
    """Read and audit the paths that `sources` lists under train, and perhaps under valid and test."""
    reading = Reading(options)
    layouts: list[str] = []
    clips: list[Clip] = []
    read: set[str] = set()
    for split, paths in sources.items():
        for index, given in enumerate(paths):
            path = str(demo.ensure(cache)) if given == DEMO else os.path.abspath(os.path.expanduser(given))
            if given != DEMO and cache.is_relative_to(path) and path not in (str(Path.home()), os.sep):
                raise UserError(f"The cache {cache.parent} lies inside the data {path}. Set cache.path elsewhere.")
            # AudioCraft's examples give one folder for every split. Its problems are told once.
            layout, found = read_layout(path, Reading(options) if path in read else reading)
            if path in read and split == "test":
                continue
            read.add(path)
            layouts.append(layout)
            if split != "train":
                found = [clip for clip in found if clip.split == split] or found
            elif sources.get("valid"):
                found = [clip for clip in found if clip.split != "valid"] or found
            for clip in found:
                clip.source = index
                if split != "train" or (sources.get("valid") and clip.split != "test"):
                    clip.split = split
            clips += found
    clips, problems = audit(clips, limits, cache)
    notes = reading.notes + assign_splits(clips, valid_fraction)
    return Corpus(" + ".join(dict.fromkeys(layouts)), clips, reading.problems + problems, notes)
