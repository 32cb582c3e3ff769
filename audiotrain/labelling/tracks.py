"""Recordings with several audio tracks, such as a screen capture with a microphone beside the desktop's sound.

Everything else reads a file's first track. So another track is copied, without decoding, into the labels' folder.
"""

import filecmp
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import av

from audiotrain.audio.decoding import ANY_TAG_ENCODING, decodable_tracks, failures_named
from audiotrain.corpus.audit import Limits, audit
from audiotrain.corpus.clip import Clip
from audiotrain.labelling.table import LabelTable
from audiotrain.utils.cache_store import key_of
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import atomic, delete

TRACKS_FOLDER = "tracks"
WITH_ONE_TRACK = (".wav", ".flac", ".mp3", ".aif", ".aiff")


@dataclass
class TrackChoice:
    number: int | None  # From 1.
    table: LabelTable
    copied: list[str] = field(default_factory=list)  # The files whose first track was passed over.
    replaced: list[Clip] = field(default_factory=list)  # The recordings among those.

    def apply(self, recordings: Sequence[Clip], silent_files: Sequence[str], cache: Path) -> list[Clip]:
        """The recordings on the chosen track. A file whose first track is silent may have sound on another."""
        paths = [*(recording.path for recording in recordings), *silent_files]
        with_several = {path: tracks for path in paths if len(tracks := _tracks_of(path)) > 1}
        self._check(with_several)
        if self.number in (None, 1):
            for path in with_several:
                delete(self._copy_of(path))
            return list(recordings)

        self.table.claim()
        self.copied = list(with_several)
        self.replaced = [recording for recording in recordings if recording.path in with_several]
        described = {recording.path: recording for recording in self.replaced}
        copies = [self._copied(described.get(path) or Clip(path), cache) for path in with_several]
        return [recording for recording in recordings if recording.path not in with_several] + copies

    def _check(self, with_several: dict[str, list[str]]) -> None:
        if self.number not in (None, 1) and not with_several:
            raise UserError(f"--track is {self.number}, but every recording has one audio track. Leave it out.")
        for path, tracks in with_several.items():
            if self.number not in range(1, len(tracks) + 1):
                raise UserError(
                    f"{path} has {len(tracks)} audio tracks. Run `label` with --track and the number of one:",
                    *(f"  {number}: {description}" for number, description in enumerate(tracks, 1)),
                )

    def _copy_of(self, path: str) -> Path:
        return self.table.folder / TRACKS_FOLDER / f"{Path(path).stem}-{key_of(path).hex()[:8]}.mka"

    def _copied(self, recording: Clip, cache: Path) -> Clip:
        copy = self._copy_of(recording.path)
        with atomic(copy) as partial, failures_named(recording.path), _open(recording.path) as source:
            track = decodable_tracks(source)[(self.number or 1) - 1]
            with av.open(str(partial), "w", "matroska", container_options={"fflags": "+bitexact"}) as target:
                stream = target.add_stream_from_template(track)
                for packet in source.demux(track):
                    if packet.size:
                        packet.stream = stream
                        target.mux(packet)
        for other in copy.parent.glob("*.mka"):  # Left from before the recording was moved.
            if other != copy and filecmp.cmp(other, copy, shallow=False):
                delete(other)
        clips, problems = audit([replace(recording, path=str(copy), duration=0.0, sample_rate=0)], Limits(), cache)
        if not clips:
            fault = f"{problems[0].reason}: {problems[0].detail}"
            raise UserError(f"Track {self.number} of {recording.path} is {fault}. Choose another --track.")
        return clips[0]


def _tracks_of(path: str) -> list[str]:
    """A description of each audio track. There is none for a format that cannot have several."""
    if path.lower().endswith(WITH_ONE_TRACK):
        return []
    try:
        with _open(path) as container:
            return list(map(_description, decodable_tracks(container)))
    except av.FFmpegError:  # Only libsndfile reads the file.
        return []


def _open(path: str) -> av.container.InputContainer:
    return av.open(path, "r", options={"protocol_whitelist": "file"}, **ANY_TAG_ENCODING)


def _description(track: av.AudioStream) -> str:
    title = track.metadata.get("title") or track.metadata.get("name") or "no title"
    language = "" if track.language == "und" else track.language
    return ", ".join(filter(None, [title, language, track.codec_context.name, track.layout.name, f"{track.rate} Hz"]))
