"""The sources that a run must cut and transcribe first, and what is checked before minutes go into that."""

import os
import sys
from pathlib import Path

from audiotrain.checkpoints.clip_lists import read_clip_list
from audiotrain.checkpoints.folder import Resume
from audiotrain.config.settings import Settings
from audiotrain.corpus.clip import Corpus
from audiotrain.labelling.table import LabelTable
from audiotrain.tasks import TASKS
from audiotrain.training.own_labels import labelled_sources, labels_folders, recordings_of, unheard
from audiotrain.training.run_data import FILES_NAMED, Change
from audiotrain.training.sources import corpus_at
from audiotrain.utils import console
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.errors import listing
from audiotrain.utils.ours import LABELS_RECORD, LABELS_TABLE

# Why speech is dropped that has no transcript. A file's own description may pass for a short one.
LACKS_WORDS = ("no caption", "transcript too short")


def unlabelled_sources(settings: Settings) -> dict[str, Path]:
    """The sources with recordings that the run would label first, each with the folder for its labels."""
    folders = labels_folders(settings).items()
    return {source: folder for source, folder in folders if _needs_labels(source, folder, settings)}


def check_may_label(settings: Settings, source: str, folder: Path, resume: Resume | None) -> None:
    """A run that is resumed takes new audio only with `datasource.allow_change`."""
    TASKS[settings.task].check_installed(settings)
    if not resume or settings.datasource.allow_change:
        return
    recordings = recordings_of(source, settings)
    own = read_clip_list(resume.path, resume.checkpoint["audiotrain"]["data"]["digest"])
    trained_on = set(own.file_digests.values()) if own else set()
    new = [clip for clip in unheard(recordings, folder) if clip.digest.hex() not in trained_on]
    if new:
        names = listing((clip.path for clip in new), FILES_NAMED)
        files = [f"{console.count(len(new), 'file')} added or edited: {names}"]
        is_other_data = len(new) == len(recordings) and not (folder / LABELS_TABLE).exists()
        raise Change("there is audio to transcribe", files, 1.0, is_other_data).refusal(resume.path)


def script_of(source: str, settings: Settings) -> str | None:
    """The text that was read: the one that was given, or the transcript beside a lone recording that is too long."""
    if settings.datasource.label.script:
        return settings.datasource.label.script
    clips = _at_any_length(source, settings).clips
    if len(clips) != 1 or len(recordings_of(source, settings)) != 1:
        return None
    transcript = os.path.splitext(clips[0].path)[0] + ".txt"
    return transcript if os.path.isfile(transcript) else None


def note_unused_recogniser(settings: Settings) -> None:
    asr = settings.datasource.label.asr
    if not asr:
        return
    for folder in labelled_sources(settings).values():
        table = folder / LABELS_TABLE
        if os.fsencode(Path(asr).name) not in table.read_bytes():
            console.warn(f"{table} is read as it is, so {asr} is not used. To label anew, set another run_dir.")


def _needs_labels(source: str, folder: Path, settings: Settings) -> bool:
    if not (folder / LABELS_TABLE).is_file():
        return _is_raw(source, settings)
    if not (folder / LABELS_RECORD).is_file():  # A table that was copied without its record is read as it is.
        return False
    recordings = recordings_of(source, settings)
    return bool(recordings) and not LabelTable(folder, cache_folder(settings.cache.path)).is_up_to_date(recordings)


def _is_raw(source: str, settings: Settings) -> bool:
    """Whether it is plain recordings, and either a script is given or none of them can be trained on as it is."""
    corpus = corpus_at({"train": [source]}, settings)
    if corpus.layout != "folder":
        return False
    reasons = {problem.reason for problem in corpus.problems if problem.dropped}
    is_uncut = "too long" in reasons and not settings.datasource.max_duration
    lacks_words = is_uncut or not reasons.isdisjoint(LACKS_WORDS)
    return bool(settings.datasource.label.script) or (lacks_words and not corpus.clips)


def _at_any_length(source: str, settings: Settings) -> Corpus:
    """Its clips are those whose text is as long as a transcript of their audio would be."""
    unlimited = settings.datasource.model_copy(update={"max_duration": sys.maxsize})
    return corpus_at({"train": [source]}, settings.model_copy(update={"datasource": unlimited}))
