"""Finding the recordings to label, with the text and tags that they already have, and choosing an audio track."""

import filecmp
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
from audiotrain.corpus.load import load_corpus
from audiotrain.corpus.reading import ReadOptions
from audiotrain.labelling.table import LabelTable
from audiotrain.utils import console
from audiotrain.utils.cache_store import key_of
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import atomic, delete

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
        multi_track = _multi_track_files(paths, cache)
        self._check(multi_track)
        if self.number in (None, 1):
            for path in multi_track:
                delete(self._copy_path(path))
            return list(recordings)

        self.table.claim()
        self.copied = list(multi_track)
        self.replaced = [recording for recording in recordings if recording.path in multi_track]
        by_path = {recording.path: recording for recording in self.replaced}
        copies = [self._copy_track(by_path.get(path) or Clip(path), cache) for path in multi_track]
        return [recording for recording in recordings if recording.path not in multi_track] + copies

    def _check(self, multi_track: dict[str, list[str]]) -> None:
        if self.number not in (None, 1) and not multi_track:
            raise UserError(f"--track is {self.number}, but every recording has one audio track. Leave it out.")
        for path, tracks in multi_track.items():
            if self.number not in range(1, len(tracks) + 1):
                raise UserError(
                    f"{path} has {len(tracks)} audio tracks. Run `label` with --track and the number of one:",
                    *(f"  {number}: {description}" for number, description in enumerate(tracks, 1)),
                )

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


def _multi_track_files(paths: Sequence[str], cache: Path) -> dict[str, list[str]]:
    """A description of each audio track, for the files that have several."""
    found = {}
    for path, (_, info) in zip(paths, audio_info_of(paths, cache), strict=True):
        # The audit has counted the tracks, except in Ogg files: libsndfile decodes those, and sees only the first.
        if info.tracks or path.lower().endswith(OGG_SUFFIXES):
            with suppress(av.FFmpegError), _open(path) as container:
                found[path] = list(map(_description, decodable_tracks(container)))
    return {path: tracks for path, tracks in found.items() if len(tracks) > 1}


def _open(path: str) -> av.container.InputContainer:
    return av.open(path, "r", options={"protocol_whitelist": "file"}, **ANY_TAG_ENCODING)


def _description(track: av.AudioStream) -> str:
    title = track.metadata.get("title") or track.metadata.get("name") or "no title"
    language = "" if track.language == "und" else track.language
    return ", ".join(filter(None, [title, language, track.codec_context.name, track.layout.name, f"{track.rate} Hz"]))


def find_recordings(path: str, cache: Path, track: TrackChoice | None = None) -> list[Clip]:
    """Every usable audio file under `path`, whole, even if no table lists it. By default, each file's first track."""
    corpus = load_corpus({"train": [path]}, cache, replace(WHOLE_FILES, layout="folder"), valid_fraction=0)
    listed = _rows_by_path(path, cache)
    recordings = [_with_row(recording, listed.get(recording.path)) for recording in corpus.clips]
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

    for clip, (_, facts) in zip(recordings, audio_info_of([clip.ref for clip in recordings], cache), strict=True):
        clip.recording = bytes.fromhex(sound_of(facts))  # The cache key of its labels. Retagging leaves it unchanged.
    return recordings


def _rows_by_path(path: str, cache: Path) -> dict[str, Clip]:
    """The clips that a table in the folder lists, except for segments of files."""
    try:
        corpus = load_corpus({"train": [path]}, cache, WHOLE_FILES, valid_fraction=0)
    except UserError as error:
        console.warn(f"a table among the recordings cannot be read, so it adds nothing to their labels. {error}")
        return {}
    return {clip.path: clip for clip in corpus.clips if not clip.is_segment}


def _with_row(recording: Clip, row: Clip | None) -> Clip:
    if row is None:
        return recording
    text = row.text or recording.text
    speaker = row.speaker or recording.speaker
    return replace(recording, text=text, speaker=speaker, tags={**recording.tags, **row.tags}, split=row.split)
