"""Finding the raw recordings to label, and choosing the audio track of each. `check` uses it, so it needs no torch."""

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
