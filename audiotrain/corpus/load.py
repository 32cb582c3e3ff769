"""From the paths that a user gives to an audited, split corpus."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from audiotrain.corpus import demo
from audiotrain.corpus.accounting import OTHER_SPLIT, notes_on_unread
from audiotrain.corpus.addresses import is_address, local_paths
from audiotrain.corpus.audit import BY_FILE, Limits, audit_in_order
from audiotrain.corpus.clip import Clip, Corpus
from audiotrain.corpus.clip_table import Index
from audiotrain.corpus.layouts import read_layout
from audiotrain.corpus.reading import Reading, ReadOptions
from audiotrain.corpus.remote.mirror import fetch, mirrored_folder
from audiotrain.corpus.speakers import speakers_from_folders
from audiotrain.corpus.splits import assign_splits
from audiotrain.corpus.walking import IS_GENERATED, is_audio
from audiotrain.utils.garbage_collection import collecting
from audiotrain.utils.ours import is_generated_audio

DEMO = "//demo"

Sources = Mapping[str, Sequence[Sequence[str]]]  # By split: for each source, the absolute paths that it stands for.


@collecting(False)  # There may be a million clips, and they hold no cycles.
def load_corpus(
    sources: Mapping[str, Sequence[str]],
    cache: Path,
    options: ReadOptions = ReadOptions(),
    limits: Limits = Limits(),
    valid_fraction: float = 0.05,
    indexed: bool = False,
    may_divide: bool = False,
) -> Corpus:
    """Read and audit the paths that `sources` lists under train, and perhaps under valid and test.

    If `indexed`, a large corpus is mapped from its index, which is made again only when a file has changed. With
    `may_divide`, a stretch may be cut out of a clip for validation.
    """
    reading = Reading(options, is_speech=limits.transcripts or options.whole_files)
    paths = {split: [_paths_of(source, cache, reading) for source in given] for split, given in sources.items()}
    if not indexed:
        return _read(paths, reading, cache, limits, valid_fraction, may_divide)

    index = Index(cache, paths, options, limits, valid_fraction, may_divide)
    corpus = index.open()
    if corpus is None:
        began = time.time_ns()
        corpus = _read(paths, reading, cache, limits, valid_fraction, may_divide)
        all_paths = [path for its_sources in paths.values() for source in its_sources for path in source]
        corpus = index.store(corpus, all_paths, reading, began)
    return corpus


def _read(
    paths: Sources, reading: Reading, cache: Path, limits: Limits, valid_fraction: float, may_divide: bool
) -> Corpus:
    options = reading.options
    layout, listed_clips = _read_sources(paths, reading)
    if options.first_rules:
        listed_clips.sort(key=BY_FILE)
    unread = _never_listed(reading, listed_clips)
    clips, audit_problems = audit_in_order(listed_clips, limits, cache, reading)
    clips, split_notes = assign_splits(clips, valid_fraction, may_divide)
    notes = reading.notes + notes_on_unread(unread) + split_notes
    return Corpus(layout, clips, reading.problems + audit_problems, notes, unread=unread)


def _never_listed(reading: Reading, clips: list[Clip]) -> dict[str, str]:
    """What one source passes over, another may list."""
    if not reading.unread:
        return {}
    known = {clip.path for clip in clips} | {problem.path for problem in reading.problems if problem.dropped}
    return {path: reason for path, reason in reading.unread.items() if path not in known}


def _read_sources(sources: Sources, reading: Reading) -> tuple[str, list[Clip]]:
    layouts: dict[str, str] = {}  # Of each path that has been read.
    clips: list[Clip] = []
    for split, its_sources in sources.items():
        for source, paths in enumerate(its_sources):
            # AudioCraft's examples give one folder for every split. Its problems are told once.
            is_repeat = all(path in layouts for path in paths)
            if is_repeat and split == "test":
                continue
            listed = []
            for path in paths:
                if len(paths) > 1 and is_audio(path) and is_generated_audio(path):  # A pattern matched it.
                    reading.unread[path] = IS_GENERATED
                    continue
                layouts[path], its_clips = read_layout(path, reading.scratch() if is_repeat else reading)
                listed += its_clips
            listed.sort(key=BY_FILE)  # Each source by itself, so that moving one changes no clip's place.
            wanted = _clips_for(split, listed, valid_is_given=bool(sources.get("valid")))
            if len(wanted) < len(listed):
                reading.unread |= {clip.path: OTHER_SPLIT for clip in listed}
            for clip in wanted:
                clip.source = source
                clips.append(clip)
        if split == "train" and len(its_sources) > 1 and not any(clip.member for clip in clips):
            speakers_from_folders(clips, [os.path.dirname(clip.path) for clip in clips], None, reading)
    return " + ".join(dict.fromkeys(layouts.values())), clips


def local_paths_of(source: str, cache: Path) -> list[str]:
    """Where a source's files are on this machine. An address stands for its copy in the cache, which may be stale."""
    if source == DEMO:
        return [str(demo.ensure(cache))]
    return [str(mirrored_folder(source, cache))] if is_address(source) else local_paths(source)


def _paths_of(source: str, cache: Path, reading: Reading) -> list[str]:
    return fetch(source, cache, reading) if is_address(source) else local_paths_of(source, cache)


def _clips_for(split: str, clips: list[Clip], valid_is_given: bool) -> list[Clip]:
    """What a source that was given for `split` adds, where it may have splits of its own."""
    if split != "train":
        clips = [clip for clip in clips if clip.split == split] or clips
        for clip in clips:
            clip.split = split
    elif valid_is_given:
        clips = [clip for clip in clips if clip.split != "valid"] or clips
        for clip in clips:
            if clip.split != "test":
                clip.split = "train"
    return clips
