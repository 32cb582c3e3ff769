"""Finding the clips of a run that an older release started. It stored their digest, and no clip list."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from audiotrain.config.keys import as_list
from audiotrain.config.settings import Settings
from audiotrain.corpus.addresses import is_address
from audiotrain.corpus.clip import Clip, Corpus
from audiotrain.tasks import TASKS
from audiotrain.training.source_files import files_of, source_folders, source_paths
from audiotrain.training.sources import KEY_OF_SPLIT, unsplit_corpus
from audiotrain.utils import console
from audiotrain.utils.errors import UserError, without_credentials

# As those releases had them.
FEWEST_TO_SPARE_ONE = 5
OVERLAP_SECONDS = 0.5
DIGEST_BYTES = 16


def earlier_readings(settings: Settings) -> Iterator[Corpus]:
    """The data as the second release split it, and then as the first release read and split it."""
    guess = settings.datasource.guess.model_copy(update={"speakers": False})
    one_voice = settings.model_copy(update={"datasource": settings.datasource.model_copy(update={"guess": guess})})
    readings = [(settings, False), (settings, True)]
    if len(settings.datasource.paths("train")) > 1:  # Those releases took no speakers from the sources' names.
        readings.insert(1, (one_voice, False))
    for read_as, first_rules in readings:
        try:
            with console.muted():
                corpus = unsplit_corpus(read_as, first_rules=first_rules)
                corpus = replace(corpus, clips=list(corpus.clips))
                _split(corpus.clips, settings.datasource.valid_fraction, may_divide=not first_rules)
                corpus = TASKS[settings.task].review(settings, corpus, old_run=True)
        except UserError:
            continue
        yield corpus


def is_untouched(settings: Settings, clips: Sequence[Clip], checkpoint: Path, stored: dict[str, Any]) -> bool:
    """Whether the sources are at the run's own paths, and nothing in them was written or removed since it saved."""
    for key in KEY_OF_SPLIT.values():
        then = [_place(source, stored["folder"]) for source in as_list(stored["config"]["datasource"].get(key))]
        if then != [_place(source, os.getcwd()) for source in settings.datasource.paths(key)]:
            return False
    folders = {*source_folders(settings), *(os.path.dirname(path) for _, path in _files(settings, clips))}
    lost_a_file = any(os.path.getmtime(folder) > checkpoint.stat().st_mtime for folder in folders)
    return not lost_a_file and not changed_since(settings, clips, checkpoint)


def changed_since(settings: Settings, clips: Sequence[Clip], checkpoint: Path) -> list[str]:
    """The names of the sources' files that were written after the checkpoint."""
    saved_at = checkpoint.stat().st_mtime
    return [name for name, path in _files(settings, clips) if os.path.getmtime(path) > saved_at]


def _files(settings: Settings, clips: Sequence[Clip]) -> Iterator[tuple[str, str]]:
    return files_of(source_paths(settings), clips)


def _place(source: str, working_folder: str) -> str:
    if is_address(source):
        return without_credentials(source)
    return os.path.normpath(os.path.join(working_folder, os.path.expanduser(source)))


def _split(clips: Sequence[Clip], fraction: float, may_divide: bool) -> None:
    """By the number of recordings, whatever their lengths."""
    if not fraction or any(clip.split == "valid" for clip in clips):
        return
    usable = [clip for clip in clips if clip.split != "test"]
    recordings = {clip.recording for clip in usable}
    held_out: list[Clip] = []
    if len(recordings) >= FEWEST_TO_SPARE_ONE:
        bound = int(fraction * 256**DIGEST_BYTES).to_bytes(DIGEST_BYTES)
        chosen = {recording for recording in recordings if recording < bound}
        if not chosen or chosen == recordings:
            chosen = {min(recordings)}
        held_out = [clip for clip in usable if clip.recording in chosen]
    elif usable and may_divide:
        held_out = _last_segments(usable, fraction)
    for clip in held_out:
        clip.split = "valid"


def _last_segments(clips: list[Clip], fraction: float) -> list[Clip]:
    ((recording, _),) = Counter(clip.recording for clip in clips).most_common(1)
    segments = sorted((clip for clip in clips if clip.recording == recording), key=lambda clip: clip.start)
    if len(segments) < FEWEST_TO_SPARE_ONE:
        return []
    ends = list(accumulate((clip.start + clip.duration for clip in segments), max))
    wanted = max(round(fraction * len(clips)), 1)
    sizes = range(1, len(segments) // 2 + 1)
    clean_sizes = [size for size in sizes if ends[-size - 1] <= segments[-size].start + OVERLAP_SECONDS]
    return segments[-min(clean_sizes, key=lambda size: abs(size - wanted)) :] if clean_sizes else []
