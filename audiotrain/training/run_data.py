"""A run's data. A run that is resumed or evaluated is held to the clip list that it stored."""

import hashlib
import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from audiotrain.checkpoints.clip_lists import ClipList, read_clip_list
from audiotrain.config.keys import flatten
from audiotrain.config.settings import Settings
from audiotrain.corpus.clip import LABELLED_BY, MODEL_LABELLED, Clip, Corpus
from audiotrain.corpus.clip_table import disk_cached
from audiotrain.corpus.splits import assign_splits
from audiotrain.corpus.summary import size
from audiotrain.tasks import TASKS
from audiotrain.training import older_runs
from audiotrain.training.source_files import files_digest, source_folders
from audiotrain.training.sources import corpus_of, limits_of, unsplit_corpus
from audiotrain.utils import console
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.errors import UserError, listing

CLIPS_AT_ONCE = 4096
FILES_NAMED = 5
NEW_RUN = "To start a new run, set run_dir to a new folder."
TAKE_UP = "To train on the data as it is now, add datasource.allow_change=true."
# The `datasource` keys that have no bearing on which clips some files give.
NOT_FOR_READING = ("train", "valid", "evaluate", "generate", "weights", "allow_change", "minutes", "max_dropped")
ASPECTS: dict[str, Callable[[Clip], Any]] = {
    "other content": lambda clip: clip.digest,
    "another text": lambda clip: clip.text,
    "another speaker": lambda clip: clip.speaker,
    "other tags": lambda clip: dict(clip.tags),
    "another weight": lambda clip: clip.weight,
    "another split, start or end": lambda clip: (clip.split, clip.start, clip.end),
}

Stored = dict[str, Any]  # A checkpoint's ["audiotrain"].


class Change(NamedTuple):
    """How the data differs from the data that a checkpoint was trained on."""

    summary: str
    files: list[str]  # A line for each kind of difference, with the files' names.
    new_share: float  # Of the training audio: what is new, or has another text.
    is_other_data: bool = False  # No recording is the same.

    def refusal(self, checkpoint: Path) -> UserError:
        files = [f"  {line}" for line in self.files]
        if self.is_other_data:
            return UserError(f"{checkpoint} was trained on other recordings:", *files, NEW_RUN)
        headline = f"The data has changed since {checkpoint} was saved: {self.summary}."
        return UserError(headline, *files, f"{TAKE_UP} {NEW_RUN}")


class RunData(NamedTuple):
    corpus: Corpus
    change: Change | None = None
    was_read_otherwise: bool = False  # The files are the same, and an older run's clips cannot be made from them again.


def read_run_data(settings: Settings, checkpoint: Path | None = None, stored: Stored | None = None) -> RunData:
    """The data for a new run, or for the run that goes on from a checkpoint.

    Where the files have not changed, the run keeps its clips, even if this release reads those files differently.
    """
    if checkpoint is None or stored is None:
        return RunData(corpus_of(settings))
    record = stored["data"]
    folders = source_folders(settings)
    error = None
    try:
        today = corpus_of(settings)
        if data_digest(today) == record["digest"]:
            return RunData(today)
    except UserError as refusal:
        today = Corpus("", [], [])
        error = refusal

    own = read_clip_list(checkpoint, record["digest"])
    if own is None:
        return _without_clip_list(settings, checkpoint, stored, today, error)
    own = own.moved_to(folders)
    if not error and settings.datasource.valid_fraction == stored["config"]["datasource"]["valid_fraction"]:
        today = _split_like(own, settings)
        if data_digest(today) == record["digest"]:
            return RunData(today)

    change = _change_from(own.clips, today, record, folders)
    may_keep = not settings.datasource.allow_change and _reads_alike(settings, stored)
    if may_keep and files_digest(settings, own.clips) == record["files"]:
        kept = own.as_corpus(cache_folder(settings.cache.path))
        if kept:
            return RunData(_noting_kept(kept, change, error))
    if error:
        raise error
    return RunData(today, change)


def trained_corpus(settings: Settings, checkpoint: Path, stored: Stored) -> Corpus:
    """The clips that a checkpoint was trained and validated on, as far as their files are still there."""
    own = read_clip_list(checkpoint, stored["data"]["digest"])
    corpus = own.moved_to(source_folders(settings)).as_corpus(cache_folder(settings.cache.path)) if own else None
    if corpus:
        return corpus
    source = settings.datasource.model_copy(update={"allow_change": False})
    return read_run_data(settings.model_copy(update={"datasource": source}), checkpoint, stored).corpus


def data_record(settings: Settings, corpus: Corpus) -> dict[str, Any]:
    """What a checkpoint says of its data. Paths are left out, so that data can move."""
    record = {
        "digest": data_digest(corpus),
        "train": size(corpus.part("train")),
        "valid": size(corpus.part("valid")),
        "files": files_digest(settings, corpus.clips),
    }
    makers = _label_makers(corpus.clips)
    return record | {"labels": makers} if makers else record


@disk_cached
def data_digest(corpus: Corpus) -> str:
    """Of all that training reads of the clips, in their order. Checkpoints of every release hold it."""
    digest = hashlib.sha256()
    used = [clip for clip in corpus.clips if clip.split != "test"]
    for start in range(0, len(used), CLIPS_AT_ONCE):
        clips = used[start : start + CLIPS_AT_ONCE]
        rows = [
            (clip.start, clip.end, clip.split, clip.weight, clip.text, clip.speaker, clip.tags or None)
            for clip in clips
        ]
        digest.update(b"".join(clip.digest for clip in clips))
        digest.update(json.dumps(rows, sort_keys=True).encode())
    single_channels = [(place, clip.channel) for place, clip in enumerate(used) if clip.channel is not None]
    if single_channels:
        digest.update(json.dumps(single_channels).encode())
    return digest.hexdigest()


@disk_cached
def _label_makers(clips: Sequence[Clip]) -> dict[str, int]:
    makers = (clip.label(LABELLED_BY) for clip in clips if clip.split != "test")
    return dict(Counter(maker for maker in makers if maker.startswith(MODEL_LABELLED)))


def _split_like(own: ClipList, settings: Settings) -> Corpus:
    """Today's clips, in the run's order and on the run's sides of the split. New clips come last."""
    corpus = unsplit_corpus(settings)
    earlier = own.clips + own.rejected
    may_divide = not limits_of(settings).transcripts
    clips, notes = assign_splits(list(corpus.clips), settings.datasource.valid_fraction, may_divide, earlier)
    places = {_identity(clip): place for place, clip in enumerate(earlier)}
    clips.sort(key=lambda clip: places.get(_identity(clip), len(places)))
    return TASKS[settings.task].review(settings, replace(corpus, clips=clips, notes=corpus.notes + notes))


def _identity(clip: Clip) -> tuple[Any, ...]:
    return clip.digest, clip.start, clip.text


def _reads_alike(settings: Settings, stored: Stored) -> bool:
    """Whether the settings that decide which clips some files give are the run's."""
    old, new = flatten(stored["config"]), flatten(settings.as_dict())
    keys = [key for key in new if key.startswith("datasource.") and key.split(".")[1] not in NOT_FOR_READING]
    if TASKS[settings.task].whole_clips:
        keys.append("dataset.segment_duration")
    return all(old[key] == new[key] for key in keys if key in old)


def _without_clip_list(
    settings: Settings, checkpoint: Path, stored: Stored, today: Corpus, error: UserError | None
) -> RunData:
    """For a checkpoint of an older release, or one that was copied out of its run. It has only the data's digest."""
    record = stored["data"]
    then = None
    for corpus in older_runs.earlier_readings(settings):
        if data_digest(corpus) == record["digest"]:
            change = _change_from(corpus.clips, today, record, source_folders(settings), splits_count=False)
            if not change.files and not error:
                return RunData(corpus)
            if not settings.datasource.allow_change or error:
                return RunData(_noting_kept(corpus, change, error))
            return RunData(today, change)
        then = then or corpus
    if then and _reads_alike(settings, stored) and older_runs.is_untouched(settings, then.clips, checkpoint, stored):
        then.notes.append("the files have not changed, but this release corrects how they are read. The run goes on so")
        return RunData(then, was_read_otherwise=True)
    if error:
        raise error
    today = then or today  # With the split that the run had, so that validation holds nothing that was trained on.
    newer = older_runs.changed_since(settings, today.clips, checkpoint)
    files = [f"changed after that checkpoint: {listing(newer, FILES_NAMED)}"] if newer else []
    return RunData(today, Change(_summary(record, today), files, new_share=1.0))


def _noting_kept(corpus: Corpus, change: Change, error: UserError | None) -> Corpus:
    if error:
        corpus.notes.append(f"this run keeps the clips that it has. Its data cannot be read anew: {error.args[0]}")
        return corpus
    corpus.notes += [
        "this run keeps the clips that it has. This release reads the same files differently:",
        *(f"  {line}" for line in change.files),
        "to take that up, add datasource.allow_change=true",
    ]
    return corpus


def _change_from(
    clips: Sequence[Clip], today: Corpus, record: dict[str, Any], folders: Sequence[str], splits_count: bool = True
) -> Change:
    old, new = _by_file(clips), _by_file(today.clips)
    gone = {old[path][0].digest: path for path in old if path not in new}
    for path in [path for path in new if path not in old]:
        if new[path][0].digest in gone:  # It was renamed, which is no change.
            old[path] = old.pop(gone.pop(new[path][0].digest))
    changed = {
        "added": [path for path in new if path not in old],
        "removed or left out": [path for path in old if path not in new],
    }
    unexplained = [path for path in new if path in old]
    for name, aspect in list(ASPECTS.items())[: None if splits_count else -1]:
        differing = {path for path in unexplained if _values(old[path], aspect) != _values(new[path], aspect)}
        changed[f"with {name}"] = [path for path in unexplained if path in differing]
        unexplained = [path for path in unexplained if path not in differing]
    lines = [
        f"{console.count(len(paths), 'file')} {name}: {listing((_name(path, folders) for path in paths), FILES_NAMED)}"
        for name, paths in changed.items()
        if paths
    ]

    known = {_identity(clip) for clip in clips}
    training = today.part("train")
    new_seconds = sum(clip.duration for clip in training if _identity(clip) not in known)
    new_share = new_seconds / sum(clip.duration for clip in training) if training else 0.0
    is_other_data = {clip.digest for clip in clips}.isdisjoint(clip.digest for clip in today.clips)
    return Change(_summary(record, today), lines, new_share, is_other_data and old.keys().isdisjoint(new))


def _summary(record: dict[str, Any], today: Corpus) -> str:
    now = size(today.part("train"))
    return f"{record['train']} -> {now}" if record["train"] != now else f"still {now} for training"


def _by_file(clips: Sequence[Clip]) -> dict[str, list[Clip]]:
    by_file = defaultdict(list)
    for clip in clips:
        by_file[clip.path].append(clip)
    return by_file


def _values(clips: list[Clip], aspect: Callable[[Clip], Any]) -> set[str]:
    return {repr(aspect(clip)) for clip in clips}


def _name(path: str, folders: Sequence[str]) -> str:
    """A file's path below its source's folder."""
    prefixes = (os.path.join(folder, "") for folder in folders)
    return path.removeprefix(next(filter(path.startswith, prefixes), ""))
