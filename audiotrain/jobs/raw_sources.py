"""The sources that have no transcripts yet, and what is checked before minutes go into labelling them."""

import os
from pathlib import Path

from audiotrain import console
from audiotrain.config.keys import as_list
from audiotrain.config.settings import Settings
from audiotrain.errors import UserError
from audiotrain.files.ours import LABELS_TABLE
from audiotrain.jobs.own_labels import labelled_sources, labels_folders
from audiotrain.jobs.sources import corpus_at
from audiotrain.runs.folder import Resume
from audiotrain.tasks import TASKS

# Why speech is dropped that has no transcript. A file's own description may pass for a short one.
LACKS_WORDS = ("no caption", "transcript too short")


def unlabelled_sources(settings: Settings) -> dict[str, Path]:
    """The sources that the run would cut and transcribe first, each with the folder for its labels."""
    labelled = labelled_sources(settings)
    folders = labels_folders(settings).items()
    return {source: folder for source, folder in folders if source not in labelled and _is_raw(source, settings)}


def check_may_label(settings: Settings, source: str, resume: Resume | None) -> None:
    TASKS[settings.task].check_installed(settings)
    if not resume or settings.datasource.allow_change:
        return
    if source not in as_list(resume.checkpoint["audiotrain"]["config"]["datasource"].get("train")):
        raise UserError(
            f"{resume.path} was trained on other recordings than {source}. To start a new run, set run_dir to a new "
            "folder. To continue that one on these, add datasource.allow_change=true."
        )


def note_unused_recogniser(settings: Settings) -> None:
    asr = settings.datasource.label.asr
    for folder in labelled_sources(settings).values():
        table = folder / LABELS_TABLE
        if asr and os.fsencode(Path(asr).name) not in table.read_bytes():
            console.note(f"{table} is read as it is, so {asr} is not used. To label anew, set another run_dir.")


def _is_raw(source: str, settings: Settings) -> bool:
    """Whether it is plain recordings, and either a script is given or none of them has a transcript."""
    corpus = corpus_at({"train": [source]}, settings)
    if corpus.layout != "folder":
        return False
    reasons = {problem.reason for problem in corpus.problems if problem.dropped}
    is_uncut = "too long" in reasons and not settings.datasource.max_duration
    lacks_words = is_uncut or not reasons.isdisjoint(LACKS_WORDS)
    return bool(settings.datasource.label.script) or (lacks_words and not corpus.clips)
