"""Finding the sources that a run must cut and transcribe first, and the checks before minutes go into that."""

import os
import sys
from dataclasses import replace
from pathlib import Path

from audiotrain.checkpoints.folder import Resume, RunFolder
from audiotrain.config.settings import Config
from audiotrain.corpus.addresses import public_addresses
from audiotrain.data.review import check_installed
from audiotrain.labelling.table import LabelTable
from audiotrain.training.resume_checks import config_changes
from audiotrain.training.run_data import FILES_NAMED, Change, SavedRun
from audiotrain.training.sources import Sources
from audiotrain.utils import console
from audiotrain.utils.cache_store import locked
from audiotrain.utils.destinations import LABELS_RECORD, LABELS_TABLE
from audiotrain.utils.errors import listing

# The reasons for which speech without a transcript is dropped. An embedded description may pass for a short transcript.
NO_TRANSCRIPT = ("no caption", "transcript too short")


def label_if_needed(config: Config, run: RunFolder, resume: Resume | None) -> Sources:
    """The run's sources, after labelling those that have no transcripts."""
    sources = Sources(config)
    asr = config.datasource.label.asr
    for table in (folder / LABELS_TABLE for folder in sources.labelled.values()):
        if asr and os.fsencode(Path(asr).name) not in table.read_bytes():
            console.warn(f"{table} is read as it is, so {asr} is not used. To label anew, set another run_dir.")
    unlabelled = unlabelled_sources(sources)
    for source, folder in unlabelled.items():
        check_may_label(sources, source, folder, resume)
    if resume:
        config_changes(config.as_dict(), resume)  # Another model is refused before any audio is worked on.
    for source, folder in unlabelled.items():
        from audiotrain.labelling.label import label

        with locked(sources.cache / "labels"):  # Ranks that a cluster starts together wait for the first.
            if source in unlabelled_sources(Sources(config)):
                console.info(
                    f"{public_addresses(source)} is cut and transcribed first. "
                    "datasource.label.use=false turns that off."
                )
                run.claim()
                device = "cpu" if config.trainer.get("accelerator") == "cpu" else "auto"
                label(
                    source,
                    folder,
                    task="speech",
                    language=config.speech.language,
                    asr=asr,
                    script=script_of(sources, source),
                    device=device,
                    cache=sources.cache.parent,
                )
    return Sources(config) if unlabelled else sources


def unlabelled_sources(sources: Sources) -> dict[str, Path]:
    """The sources with recordings that the run would label first, each with the folder for its labels."""
    unlabelled = {}
    for source, folder in sources.label_folders.items():
        if source in sources.labelled:  # A table that was copied without its record is read as it is.
            recordings = sources.recordings(source) if (folder / LABELS_RECORD).is_file() else []
            if recordings and not LabelTable(folder, sources.cache).is_up_to_date(recordings):
                unlabelled[source] = folder
        elif _is_raw(sources, source):
            unlabelled[source] = folder
    return unlabelled


def check_may_label(sources: Sources, source: str, folder: Path, resume: Resume | None) -> None:
    """Refuse to label if a package is missing, or if a resumed run has new audio and no `datasource.allow_change`."""
    settings = sources.settings
    check_installed(settings)
    if not resume or settings.datasource.allow_change:
        return
    clip_list = SavedRun(resume.path, resume.checkpoint["audiotrain"]).clip_list
    trained_on = set(clip_list.file_digests.values()) if clip_list else set()
    new = [clip.path for clip in sources.not_yet_labelled(source, folder) if clip.digest.hex() not in trained_on]
    if new:
        files = [f"{console.count(len(new), 'file')} added or edited: {listing(new, FILES_NAMED)}"]
        is_other_data = len(new) == len(sources.recordings(source)) and not (folder / LABELS_TABLE).exists()
        raise Change("there is audio to transcribe", files, 1.0, is_other_data).refusal(resume.path)


def script_of(sources: Sources, source: str) -> str | None:
    """The file of text that was read aloud: the one given, or the transcript beside a source's only recording."""
    if sources.settings.datasource.label.script:
        return sources.settings.datasource.label.script
    if len(sources.recordings(source)) != 1:
        return None
    # Without a length limit, the audit keeps the recording only if its text is long enough to be its transcript.
    clips = sources.read({"train": [source]}, replace(sources.limits, max_duration=sys.maxsize)).clips
    transcript = os.path.splitext(clips[0].path)[0] + ".txt" if len(clips) == 1 else ""
    return transcript if os.path.isfile(transcript) else None


def _is_raw(sources: Sources, source: str) -> bool:
    """True for a plain folder of recordings, if a script is given or none of them can be trained on as it is."""
    keys = sources.settings.datasource
    index = keys.paths("train").index(source)
    corpus = sources.audited
    if not keys.label.script and any(clip.source == index for clip in corpus.part("train")):
        return False
    if sum(map(len, sources.by_split.values())) > 1:  # The layout and the problems must be this source's alone.
        corpus = sources.read({"train": [source]})
    reasons = {problem.reason for problem in corpus.problems if problem.dropped}
    lacks_transcripts = ("too long" in reasons and not keys.max_duration) or not reasons.isdisjoint(NO_TRANSCRIPT)
    return corpus.layout == "folder" and (bool(keys.label.script) or (lacks_transcripts and not corpus.clips))
