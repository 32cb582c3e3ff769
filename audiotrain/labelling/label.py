"""`label`: find raw recordings, choose their audio track, and turn them into a table of labels for training."""

import filecmp
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import av

from audiotrain.audio.decoding import ANY_TAG_ENCODING, decodable_tracks, failures_named
from audiotrain.corpus import summary
from audiotrain.corpus.addresses import is_address
from audiotrain.corpus.audio_info import audio_info_of
from audiotrain.corpus.audit import Limits, audit, sound_of
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import seconds_of
from audiotrain.corpus.load import load_corpus
from audiotrain.corpus.reading import ReadOptions
from audiotrain.labelling.asr import LabellingASR
from audiotrain.labelling.base import LeftOut
from audiotrain.labelling.music import label_music
from audiotrain.labelling.script import read_script
from audiotrain.labelling.speech import OTHER_LANGUAGE, label_speech
from audiotrain.labelling.table import LabelTable
from audiotrain.labelling.vad import is_mostly_speech
from audiotrain.utils import console
from audiotrain.utils.cache_store import cache_folder, key_of
from audiotrain.utils.destinations import check_labels_folder, is_run
from audiotrain.utils.devices import usable_device
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import StrPath, atomic, delete, write_text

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


TRACKS_FOLDER = "tracks"
OGG_SUFFIXES = (".ogg", ".oga", ".opus")
PROBLEMS_PER_KIND = 5
WHOLE_FILES = ReadOptions(whole_files=True)


@dataclass
class TrackChoice:
    """Applies `--track` to files with several audio tracks, such as a screen capture with a microphone track.

    The rest of audiotrain reads a file's first track. So another track is remuxed into the labels' folder.
    """

    number: int | None  # Counted from 1. None refuses files that have several tracks.
    table: LabelTable
    copied: list[str] = field(default_factory=list)  # The files for which a copy of another track is used.
    replaced: list[Clip] = field(default_factory=list)  # Those of them whose first track is usable audio.

    def apply(self, recordings: Sequence[Clip], silent_files: Sequence[str], cache: Path) -> list[Clip]:
        """The recordings on the chosen track. A file whose first track is silent may have sound on another."""
        paths = [*(recording.path for recording in recordings), *silent_files]
        multi_track = []
        for path, (_, info) in zip(paths, audio_info_of(paths, cache), strict=True):
            # The audit has counted the tracks, except in Ogg files: libsndfile decodes those, and sees only the first.
            tracks = _describe_tracks(path) if info.tracks or path.lower().endswith(OGG_SUFFIXES) else []
            if len(tracks) > 1:
                multi_track.append(path)
                if self.number not in range(1, len(tracks) + 1):
                    advice = "Run `label` with --track and the number of one:"
                    raise UserError(f"{path} has {len(tracks)} audio tracks. {advice}", *tracks)
        if self.number in (None, 1):
            for path in multi_track:
                delete(self._copy_path(path))
            return list(recordings)
        if not multi_track:
            raise UserError(f"--track is {self.number}, but every recording has one audio track. Leave it out.")

        self.table.claim()
        self.copied = multi_track
        self.replaced = [recording for recording in recordings if recording.path in multi_track]
        by_path = {recording.path: recording for recording in self.replaced}
        copies = [self._copy_track(by_path.get(path) or Clip(path), cache) for path in multi_track]
        return [recording for recording in recordings if recording.path not in multi_track] + copies

    def _copy_path(self, path: str) -> Path:
        return self.table.folder / TRACKS_FOLDER / f"{Path(path).stem}-{key_of(path).hex()[:8]}.mka"

    def _copy_track(self, recording: Clip, cache: Path) -> Clip:
        copy = self._copy_path(recording.path)
        with atomic(copy) as partial, failures_named(recording.path), _open(recording.path) as source:
            track = decodable_tracks(source)[(self.number or 1) - 1]
            with av.open(str(partial), "w", "matroska", container_options={"fflags": "+bitexact"}) as target:
                stream = target.add_stream_from_template(track)
                for packet in source.demux(track):
                    if packet.size:
                        packet.stream = stream
                        target.mux(packet)
        for other in copy.parent.glob("*.mka"):  # A copy made before the recording was moved.
            if other != copy and filecmp.cmp(other, copy, shallow=False):
                delete(other)
        clips, problems = audit([replace(recording, path=str(copy), duration=0.0, sample_rate=0)], Limits(), cache)
        if not clips:
            fault = f"{problems[0].reason}: {problems[0].detail}"
            raise UserError(f"Track {self.number} of {recording.path} is {fault}. Choose another --track.")
        return clips[0]


def find_recordings(path: str, cache: Path, track: TrackChoice | None = None) -> list[Clip]:
    """Every usable audio file under `path`, whole, even if no table lists it. By default, each file's first track."""
    corpus = load_corpus({"train": [path]}, cache, replace(WHOLE_FILES, layout="folder"), valid_fraction=0)
    try:
        listed = load_corpus({"train": [path]}, cache, WHOLE_FILES, valid_fraction=0).clips
        rows = {clip.path: clip for clip in listed if not clip.is_segment}
    except UserError as error:
        console.warn(f"a table among the recordings cannot be read, so it adds nothing to their labels. {error}")
        rows = {}
    recordings = []
    for clip in corpus.clips:
        if row := rows.get(clip.path):
            text, speaker = row.text or clip.text, row.speaker or clip.speaker
            clip = replace(clip, text=text, speaker=speaker, tags={**clip.tags, **row.tags}, split=row.split)
        recordings.append(clip)
    dropped = [problem for problem in corpus.problems if problem.dropped]
    if track:
        recordings = track.apply(recordings, [problem.path for problem in dropped if problem.reason == "silent"], cache)
        dropped = [problem for problem in dropped if problem.path not in track.copied]
    for line in summary.problem_lines(dropped, PROBLEMS_PER_KIND):
        console.info(line)
    if not recordings:
        raise UserError(f"{path}: {summary.refusal(corpus, Limits())}")
    if is_address(path):
        console.warn(f"the rows will point into the cache's copy of {path}, which `cache clear` removes.")

    for clip, (_, info) in zip(recordings, audio_info_of([clip.ref for clip in recordings], cache), strict=True):
        clip.recording = bytes.fromhex(sound_of(info))  # The cache key of its labels. Retagging leaves it unchanged.
    return recordings


def _describe_tracks(path: str) -> list[str]:
    """A numbered line for each audio track of a file."""
    lines = []
    with suppress(av.FFmpegError), _open(path) as container:
        for number, track in enumerate(decodable_tracks(container), 1):
            title = track.metadata.get("title") or track.metadata.get("name") or "no title"
            language = "" if track.language == "und" else track.language
            info = [title, language, track.codec_context.name, track.layout.name, f"{track.rate} Hz"]
            lines.append(f"  {number}: {', '.join(filter(None, info))}")
    return lines


def _open(path: str) -> av.container.InputContainer:
    return av.open(path, "r", options={"protocol_whitelist": "file"}, **ANY_TAG_ENCODING)
