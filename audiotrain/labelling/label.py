"""`label`: turn raw recordings into a table of labels for training."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import seconds_of
from audiotrain.labelling.asr import LabellingASR
from audiotrain.labelling.base import LeftOut
from audiotrain.labelling.music import label_music
from audiotrain.labelling.recordings import TrackChoice, find_recordings
from audiotrain.labelling.script import read_script
from audiotrain.labelling.speech import OTHER_LANGUAGE, label_speech
from audiotrain.labelling.table import LabelTable
from audiotrain.labelling.vad import is_mostly_speech
from audiotrain.utils import console
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.destinations import check_labels_folder, is_run
from audiotrain.utils.devices import usable_device
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import StrPath, delete, write_text

DEFAULT_ASR = "openai/whisper-small"
LEFT_OUT_FILE = "left_out.log"


@dataclass(frozen=True, repr=False)
class Labels:
    """The result of `label`."""

    path: Path  # Of the table.
    task: str
    rows: list[dict[str, str]]  # All rows of the table, including those that the user corrected.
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
    if task not in (None, "speech", "music"):
        raise UserError(f"There is no task {task}. Give speech or music.")
    for option, value in {"language": language, "asr": asr, "script": script, "clap": clap != "none" and clap}.items():
        if value:
            option_task = "music" if option == "clap" else "speech"
            task = task or option_task
            if task != option_task:
                raise UserError(f"--{option} is for {option_task}, and this is labelled as {task}. Leave it out.")
    folder = Path(os.path.abspath(os.path.expanduser(out)))
    # A run's own labels may lie inside the data folder, as the run itself may, since they are never read as data.
    check_labels_folder(folder, data=[] if is_run(folder.parent.parent) else [os.path.expanduser(path)])
    script_file = read_script(script) if script else None
    torch_device = usable_device(device)
    cache_root = cache_folder(cache)
    table = LabelTable(folder, cache_root)
    tracks = TrackChoice(track, table)
    recordings = find_recordings(os.fspath(path), cache_root, tracks)
    length = console.format_duration(seconds_of(recordings))
    console.info(f"Labelling {console.count(len(recordings), 'recording')}, {length}.")
    if task is None:
        task = "speech" if is_mostly_speech(recordings) else "music"
        console.info(f"This is taken as {task}. --task overrides that.")
    table.claim(task)

    left_out: list[LeftOut] = []
    if task == "music":
        rows = label_music(recordings, clap, torch_device, cache_root)
    else:
        if not script:
            _warn_of_unused_text(recordings)
        asr_model = LabellingASR(os.fspath(asr or DEFAULT_ASR), torch_device)
        rows, left_out = label_speech(recordings, asr_model, language, script_file, cache_root, language_check)
    _report_left_out(left_out, folder / LEFT_OUT_FILE)
    if not rows:
        raise UserError(f"No speech was found in {path}. If it is music, give --task music and no option for speech.")

    merge = table.update([*recordings, *tracks.replaced], rows)
    for flag, times in Counter(row["flag"] for row in merge.rows if row.get("flag")).items():
        console.info(f"Flagged for {flag}: {console.count(times, 'row')}")
    if merge.corrected or merge.removed:
        console.info(f"Kept as you left them: {merge.corrected:,} corrected, {merge.removed:,} removed.")
    written = console.count(len(merge.rows), "row")
    console.info(f"Wrote {table.path}: {written}, model-labelled. Correct any that is wrong.")
    return Labels(table.path, task, merge.rows, left_out)


def _warn_of_unused_text(recordings: Sequence[Clip]) -> None:
    """A text file beside a recording may be a script or just notes, so it is used only when given as `script`."""
    texts = (os.path.splitext(recording.path)[0] + ".txt" for recording in recordings if recording.text)
    text = next(filter(os.path.isfile, texts), None)
    if text:
        console.warn(f"{text} is not used. If it is what was read, give it as --script, or as datasource.label.script.")
    elif all(recording.text for recording in recordings):
        console.warn(
            "these recordings have text already, which is not used. Short clips with transcripts need no labelling. "
            "For a long recording, save the transcript in a text file and give that as --script."
        )


def _report_left_out(left_out: Sequence[LeftOut], log: Path) -> None:
    if not left_out:
        delete(log)
        return
    lengths = defaultdict(list)
    lines = []
    for path, start, end, reason, transcript in left_out:
        lengths[reason].append(end - start)
        lines.append(f"{path}\t{start:.2f}\t{end:.2f}\t{reason}\t{transcript}".rstrip() + "\n")
    write_text(log, "".join(lines))
    console.info(f"Left out, as listed in {log}:")
    for reason, seconds in lengths.items():
        console.info(f"  {reason}: {len(seconds):,}, {console.format_duration(sum(seconds))}")
    if OTHER_LANGUAGE in lengths:
        console.info("  If the speech is all in one language, `label --no-language-check` keeps these parts.")
