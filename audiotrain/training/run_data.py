"""The data of a run. A run that is resumed or evaluated keeps the clips that it stored, or is told what has changed."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from audiotrain import migrate
from audiotrain.checkpoints.clip_lists import ClipList, read_clip_list
from audiotrain.config.keys import flatten
from audiotrain.corpus import grouped
from audiotrain.corpus.clip import LABELLED_BY, MODEL_LABELLED, Clip
from audiotrain.corpus.clip_table import Corpus, disk_cached
from audiotrain.corpus.rooms import with_room
from audiotrain.corpus.summary import size
from audiotrain.data.review import needs_whole_clips, review_corpus
from audiotrain.training.sources import KEY_OF_SPLIT, Sources, files_of, identity_of
from audiotrain.utils import console
from audiotrain.utils.errors import UserError, listing

DIGEST_BATCH_SIZE = 4096  # Changing this would change the data digest, which checkpoints store.
FILES_NAMED = 5
NEW_RUN = "To start a new run, set run_dir to a new folder."
ALLOW_CHANGE = "To train on the data as it is now, add datasource.allow_change=true."
# The `datasource` keys that do not affect which clips some files give.
NOT_FOR_READING = ("train", "valid", "evaluate", "generate", "weights", "allow_change", "minutes", "max_dropped")
# The ways in which a file's clips may differ. A file is reported under the first that applies.
ASPECTS: dict[str, Callable[[Clip], Any]] = {
    "other content": lambda clip: clip.digest,
    "another text": lambda clip: clip.text,
    "another speaker": lambda clip: clip.speaker,
    "other tags": lambda clip: dict(clip.tags),
    "another weight": lambda clip: clip.weight,
    "another split, start or end": lambda clip: (clip.split, clip.start, clip.end),
}


@dataclass
class SavedRun:
    """What a checkpoint knows about its data. `stored` is the checkpoint's "audiotrain" entry."""

    checkpoint: Path
    stored: dict[str, Any]

    @cached_property
    def clip_list(self) -> ClipList | None:
        return read_clip_list(self.checkpoint, self.stored["data"]["digest"])

    def was_trained_on(self, corpus: Corpus) -> bool:
        return data_digest(corpus) == self.stored["data"]["digest"]

    def corpus_in(self, sources: Sources) -> Corpus | None:
        """The run's own clips, in the sources' present folders. None if a file is gone or has other content."""
        return self.clip_list.moved_to(sources.folders).as_corpus(sources.cache) if self.clip_list else None


class Change(NamedTuple):
    """How the data differs from the data that a checkpoint was trained on."""

    summary: str
    files: list[str]  # A line for each kind of difference, with the files' names.
    new_share: float  # The share of the training audio that is new or has another text.
    is_other_data: bool = False  # True if no recording is the same.

    def refusal(self, checkpoint: Path) -> UserError:
        files = [f"  {line}" for line in self.files]
        if self.is_other_data:
            return UserError(f"{checkpoint} was trained on other recordings:", *files, NEW_RUN)
        headline = f"The data has changed since {checkpoint} was saved: {self.summary}."
        return UserError(headline, *files, f"{ALLOW_CHANGE} {NEW_RUN}")


class RunData(NamedTuple):
    sources: Sources
    corpus: Corpus
    change: Change | None = None
    was_read_otherwise: bool = False  # The files are the same, but an older run's clips cannot be rebuilt from them.


def read_run_data(sources: Sources, saved: SavedRun | None = None) -> RunData:
    """The data for a new run, or for a run that continues from a checkpoint.

    If the files have not changed, the run keeps its clips, even if this release reads those files differently.
    """
    if saved is None:
        return RunData(sources, sources.corpus())
    keys = sources.settings.datasource
    error = None
    try:
        current = sources.corpus()
        if saved.was_trained_on(current):
            return RunData(sources, current)
    except UserError as refusal:
        current, error = Corpus("", [], []), refusal

    if saved.clip_list is None:
        return _without_clip_list(sources, saved, current, error)
    own = saved.clip_list.moved_to(sources.folders)
    if not error and keys.valid_fraction == saved.stored["config"]["datasource"]["valid_fraction"]:
        current = sources.corpus(earlier=own.clips + own.rejected)
        if saved.was_trained_on(current):
            return RunData(sources, current)

    change = _change_between(own.clips, current, sources, saved)
    may_keep = not keys.allow_change and _reads_alike(sources, saved)
    is_unchanged = may_keep and sources.files_digest(own.clips) == saved.stored["data"]["files"]
    if is_unchanged and (kept := own.as_corpus(sources.cache)):
        kept = with_room(kept, keys.clean, sources.cache) if keys.clean else kept
        return RunData(sources, _noting_kept(kept, change, error))
    if error:
        raise error
    return RunData(sources, current, change)


def _without_clip_list(sources: Sources, saved: SavedRun, current: Corpus, error: UserError | None) -> RunData:
    """For a checkpoint of an older release, or one that was copied out of its run. It has only its data's digest."""
    settings = sources.settings
    old, is_exact = migrate.rebuild_corpus(
        read=lambda **options: sources.read(sources.by_split, **options) if options else sources.audited,
        review=partial(review_corpus, settings, old_run=True),
        is_the_runs=saved.was_trained_on,
        valid_fraction=settings.datasource.valid_fraction,
        has_several_sources=len(sources.by_split["train"]) > 1,
    )
    if is_exact:
        change = _change_between(old.clips, current, sources, saved, compare_splits=False)
        if not change.files and not error:
            return RunData(sources, old)
        if not settings.datasource.allow_change or error:
            return RunData(sources, _noting_kept(old, change, error))
        return RunData(sources, current, change)

    corpus = old or current  # The old split, so that validation holds nothing that was trained on.
    files = list(files_of(sources.local_paths, corpus.clips))
    newer = [name for name, path in files if os.path.getmtime(path) > saved.checkpoint.stat().st_mtime]
    given = {key: settings.datasource.paths(key) for key in KEY_OF_SPLIT.values()}
    folders = {*sources.folders, *(os.path.dirname(path) for _, path in files)}
    is_unchanged = not newer and _reads_alike(sources, saved)
    if old and is_unchanged and migrate.data_is_in_place(saved.checkpoint, saved.stored, given, folders):
        sizes = f"{saved.stored['data']['valid']} before, {size(old.part('valid'))} now"
        notes = [
            "the files have not changed, but this release corrects how they are read. The run uses the new reading",
            f"clips may have moved between training and validation (validation: {sizes})",
        ]
        return RunData(sources, replace(old, notes=old.notes + notes), was_read_otherwise=True)
    if error:
        raise error
    lines = [f"changed after that checkpoint: {listing(newer, FILES_NAMED)}"] if newer else []
    return RunData(sources, corpus, Change(_size_change(saved, corpus), lines, new_share=1.0))


def data_record(sources: Sources, corpus: Corpus) -> dict[str, Any]:
    """What a checkpoint stores about its data. It has no paths, so that the data can move."""
    record = {
        "digest": data_digest(corpus),
        "train": size(corpus.part("train")),
        "valid": size(corpus.part("valid")),
        "files": sources.files_digest(corpus.clips),
    }
    labellers = _count_by_labelling_model(corpus.clips)
    return record | {"labels": labellers} if labellers else record


@disk_cached
def data_digest(corpus: Corpus) -> str:
    """A hash of all that training reads from the clips, in order. Checkpoints of every release store it."""
    digest = hashlib.sha256()
    used = [clip for clip in corpus.clips if clip.split != "test"]
    for start in range(0, len(used), DIGEST_BATCH_SIZE):
        clips = used[start : start + DIGEST_BATCH_SIZE]
        rows = [
            (clip.start, clip.end, clip.split, clip.weight, clip.text, clip.speaker, clip.tags or None)
            for clip in clips
        ]
        digest.update(b"".join(clip.digest for clip in clips))
        digest.update(json.dumps(rows, sort_keys=True).encode())
    single_channels = [(position, clip.channel) for position, clip in enumerate(used) if clip.channel is not None]
    if single_channels:
        digest.update(json.dumps(single_channels).encode())
    return digest.hexdigest()


@disk_cached
def _count_by_labelling_model(clips: Sequence[Clip]) -> dict[str, int]:
    labellers = (clip.label(LABELLED_BY) for clip in clips if clip.split != "test")
    return dict(Counter(labeller for labeller in labellers if labeller.startswith(MODEL_LABELLED)))


def _reads_alike(sources: Sources, saved: SavedRun) -> bool:
    """True if the settings that decide which clips some files give are the same as the run's."""
    old, new = flatten(saved.stored["config"]), flatten(sources.settings.as_dict())
    keys = [key for key in new if key.startswith("datasource.") and key.split(".")[1] not in NOT_FOR_READING]
    if needs_whole_clips(sources.settings):  # Speech that does not fit in a segment is dropped.
        keys.append("dataset.segment_duration")
    return all(old[key] == new[key] for key in keys if key in old)


def _noting_kept(corpus: Corpus, change: Change, error: UserError | None) -> Corpus:
    if error:
        notes = [f"this run keeps the clips that it has. Its data cannot be read again: {error.args[0]}"]
    else:
        notes = [
            "this run keeps the clips that it has. This release reads the same files differently:",
            *(f"  {line}" for line in change.files),
            "to use the new reading, add datasource.allow_change=true",
        ]
    return replace(corpus, notes=corpus.notes + notes)


def _change_between(
    clips: Sequence[Clip], current: Corpus, sources: Sources, saved: SavedRun, compare_splits: bool = True
) -> Change:
    old, new = (grouped(some, lambda clip: clip.path) for some in (clips, current.clips))
    gone = {old[path][0].digest: path for path in old if path not in new}
    for path in new:
        if path not in old and new[path][0].digest in gone:  # The file was renamed, which is not a change.
            old[path] = old.pop(gone.pop(new[path][0].digest))
    aspects = list(ASPECTS.items())[: None if compare_splits else -1]
    changed = {
        "added": [path for path in new if path not in old],
        "removed or left out": [path for path in old if path not in new],
    }
    changed |= {f"with {name}": [] for name, _ in aspects}
    for path in filter(old.__contains__, new):
        for name, aspect in aspects:
            if {repr(aspect(clip)) for clip in old[path]} != {repr(aspect(clip)) for clip in new[path]}:
                changed[f"with {name}"].append(path)
                break

    prefixes = [os.path.join(folder, "") for folder in sources.folders]
    lines = []
    for kind, paths in changed.items():
        if names := [path.removeprefix(next(filter(path.startswith, prefixes), "")) for path in paths]:
            lines.append(f"{console.count(len(names), 'file')} {kind}: {listing(names, FILES_NAMED)}")

    known = set(map(identity_of, clips))
    training = current.part("train")
    new_seconds = sum(clip.duration for clip in training if identity_of(clip) not in known)
    new_share = new_seconds / sum(clip.duration for clip in training) if training else 0.0
    is_other_audio = {clip.digest for clip in clips}.isdisjoint(clip.digest for clip in current.clips)
    return Change(_size_change(saved, current), lines, new_share, is_other_audio and old.keys().isdisjoint(new))


def _size_change(saved: SavedRun, current: Corpus) -> str:
    before, now = saved.stored["data"]["train"], size(current.part("train"))
    return f"{before} -> {now}" if before != now else f"still {now} for training"
