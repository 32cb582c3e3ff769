"""`label`: from raw recordings to a table that trains."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import seconds_of
from audiotrain.corpus.textfiles import read_text_noting_guess
from audiotrain.labelling.asr import LabellingASR
from audiotrain.labelling.base import LeftOut
from audiotrain.labelling.music import label_music
from audiotrain.labelling.recordings import TrackChoice, find_recordings
from audiotrain.labelling.speech import OTHER_LANGUAGE, ScriptFile, label_speech
from audiotrain.labelling.table import LabelTable, Merge
from audiotrain.labelling.vad import is_mostly_speech
from audiotrain.utils import console
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.destinations import check_labels_folder
from audiotrain.utils.devices import usable_device
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import StrPath, delete, write_text
from audiotrain.utils.ours import is_run

DEFAULT_ASR = "openai/whisper-small"
LEFT_OUT_FILE = "left_out.log"
TASKS = ("speech", "music")
TASK_OF_OPTION = {"language": "speech", "asr": "speech", "script": "speech", "clap": "music"}
NO_CLAP = ("clap", "none")


@dataclass(frozen=True, repr=False)
class Labels:
    """What `label` made."""

    path: Path  # Of the table.
    task: str
    rows: list[dict[str, str]]  # All of the table's, corrected ones too.
    left_out: list[LeftOut]

    def __repr__(self) -> str:
        return f"<Labels of {self.task} in {self.path}: {console.count(len(self.rows), 'row')}>"


def label(
    path: StrPath,
    out: StrPath,
    *,
    task: str | None = None,
    language: str | None = None,
    asr: str | None = None,
    script: StrPath | None = None,
    clap: str | None = None,
    track: int | None = None,
    language_check: bool = True,
    device: str = "auto",
    cache: StrPath | None = None,
) -> Labels:
    """Cut and transcribe speech, or caption music, into `out/metadata.csv`, whose rows point into the recordings.

    The same call again brings the table up to date with the recordings, and keeps every row that has been corrected.
    """
    task = _task_asked_for(task, language=language, asr=asr, script=script, clap=clap)
    folder = Path(os.path.abspath(os.path.expanduser(out)))
    # A run's labels are never taken for data, so they may lie among it, as the run does.
    check_labels_folder(folder, data=[] if is_run(folder.parent.parent) else [os.path.expanduser(path)])
    script_file = _read_script(script) if script else None
    target = usable_device(device)
    store = cache_folder(cache)
    table = LabelTable(folder, store)
    tracks = TrackChoice(track, table)
    recordings = find_recordings(os.fspath(path), store, tracks)
    console.info(f"Labelling {console.count(len(recordings), 'recording')}, {console.span(seconds_of(recordings))}.")
    task = task or _task_of(recordings)
    table.claim(task)

    left_out: list[LeftOut] = []
    if task == "music":
        rows = label_music(recordings, clap, target, store)
    else:
        if not script:
            _note_unused_script(recordings)
        recogniser = LabellingASR(os.fspath(asr or DEFAULT_ASR), target)
        rows, left_out = label_speech(recordings, recogniser, language, script_file, store, language_check)
    _report_left_out(left_out, folder / LEFT_OUT_FILE)
    if not rows:
        raise UserError(f"No speech was found in {path}. If it is music, give --task music and no option for speech.")

    merge = table.update([*recordings, *tracks.replaced], rows)
    _report(table.path, merge)
    return Labels(table.path, task, merge.rows, left_out)


def _task_asked_for(task: str | None, **options: object) -> str | None:
    if task not in (None, *TASKS):
        raise UserError(f"There is no task {task}. Give speech or music.")
    given = {name: TASK_OF_OPTION[name] for name, value in options.items() if value and (name, value) != NO_CLAP}
    task = task or next(iter(given.values()), None)
    for name, its_task in given.items():
        if its_task != task:
            raise UserError(f"--{name} is for {its_task}, and this is labelled as {task}. Leave it out.")
    return task


def _read_script(path: StrPath) -> ScriptFile:
    text = read_text_noting_guess(path)
    if text.startswith("{\\rtf"):
        raise UserError(f"{path} is rich text. Save it as plain text: in TextEdit, with Format > Make Plain Text.")
    if not any(map(str.isalnum, text)):
        raise UserError(f"{path} has no words. Give the text that was read, or leave out the script.")
    return ScriptFile(os.fspath(path), text)


def _task_of(recordings: Sequence[Clip]) -> str:
    task = "speech" if is_mostly_speech(recordings) else "music"
    console.info(f"This is taken as {task}. --task overrides that.")
    return task


def _note_unused_script(recordings: Sequence[Clip]) -> None:
    """Nothing tells a script from notes on a recording, so it is not taken unasked."""
    texts = (os.path.splitext(recording.path)[0] + ".txt" for recording in recordings if recording.text)
    text = next(filter(os.path.isfile, texts), None)
    if text:
        console.warn(f"{text} is not used. If it is what was read, give it as --script, or as datasource.label.script.")
    elif all(recording.text for recording in recordings):
        console.warn(
            "these recordings have text already, which is not used. If it is their words, short clips train as they "
            "are. For a long recording, save the words in a text file and give that as --script."
        )


def _report_left_out(left_out: Sequence[LeftOut], log: Path) -> None:
    if not left_out:
        delete(log)
        return
    lengths = defaultdict(list)
    lines = []
    for path, start, end, reason, heard in left_out:
        lengths[reason].append(end - start)
        lines.append(f"{path}\t{start:.2f}\t{end:.2f}\t{reason}\t{heard}".rstrip() + "\n")
    write_text(log, "".join(lines))
    console.info(f"Left out, as listed in {log}:")
    for reason, seconds in lengths.items():
        console.info(f"  {reason}: {len(seconds):,}, {console.span(sum(seconds))}")
    if OTHER_LANGUAGE in lengths:
        console.info("  If all of it is in one language, `label --no-language-check` keeps it.")


def _report(table: Path, merge: Merge) -> None:
    flags = [row["flag"] for row in merge.rows if row.get("flag")]
    for flag in dict.fromkeys(flags):
        console.info(f"Flagged for {flag}: {console.count(flags.count(flag), 'row')}")
    if merge.corrected or merge.removed:
        console.info(f"Kept as you left them: {merge.corrected:,} corrected, {merge.removed:,} removed.")
    console.info(f"Wrote {table}: {console.count(len(merge.rows), 'row')}, model-labelled. Correct any that is wrong.")
