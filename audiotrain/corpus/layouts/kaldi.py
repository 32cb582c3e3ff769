"""Kaldi's and ESPnet's data folders: `wav.scp`, `text`, `utt2spk` and perhaps `segments`, joined by id."""

import os
from collections.abc import Iterator

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import BadField, clean, parse_number
from audiotrain.corpus.layouts.base import Layout, first_named
from audiotrain.corpus.reading import Reading

IS_A_COMMAND = "is a shell command, and commands are never run. Write its audio to a file, and list that file instead"
END_OF_RECORDING = ("-1", "-1.0")


class Kaldi(Layout):
    kind = "kaldi"

    @staticmethod
    def manifests(folder: str, names: list[str]) -> list[str]:
        return first_named(folder, names, ("wav.scp",))

    @staticmethod
    def read(path: str, reading: Reading) -> Iterator[Clip]:
        data = _DataFolder(path, reading)
        yield from data.clips()
        data.drop_orphans()


class _IdFile:
    """A file whose lines are each an id and a value. One that is not there has no lines."""

    def __init__(self, path: str, reading: Reading) -> None:
        self.path = path
        self.by_id: dict[str, str] = {}
        self._line_numbers: dict[str, int] = {}
        lines = reading.lines(path) if os.path.isfile(path) else []
        for number, line in enumerate(lines, 1):
            parts = line.split(None, 1)
            if not parts:
                continue
            name = clean(parts[0])
            if name in self.by_id:
                reading.drop(path, "bad row", f"line {number} repeats the id {name} of {self.place(name)}")
                continue
            self.by_id[name] = parts[1].strip() if len(parts) > 1 else ""
            self._line_numbers[name] = number

    def place(self, name: str) -> str:
        return f"line {self._line_numbers[name]}"


class _DataFolder:
    def __init__(self, wav_scp: str, reading: Reading) -> None:
        folder = os.path.dirname(wav_scp)
        self.reading = reading
        self.recordings = _IdFile(wav_scp, reading)
        files = [file.strip('"') for file in self.recordings.by_id.values()]
        self.finder = reading.finder(folder, lambda: files, from_project_root=True)
        self.texts = _IdFile(os.path.join(folder, "text"), reading)
        self.speakers = _IdFile(os.path.join(folder, "utt2spk"), reading)
        self.segments = _IdFile(os.path.join(folder, "segments"), reading)

    def clips(self) -> Iterator[Clip]:
        """A clip for each segment. Where there are none, each recording is an utterance."""
        if self.segments.by_id:
            clips = (self._segment(utterance) for utterance in self.segments.by_id)
        else:
            clips = (self._whole_recording(recording, recording) for recording in self.recordings.by_id)
        return (clip for clip in clips if clip)

    def drop_orphans(self) -> None:
        """Report the ids that one file has and the others lack."""
        utterances = self.segments.by_id or self.recordings.by_id
        no_audio = "has no audio in segments" if self.segments.by_id else "has no audio in wav.scp"
        for utterance in self.texts.by_id:
            if utterance not in utterances:
                self._drop_orphan(self.texts, utterance, no_audio)
        for utterance in self.speakers.by_id:
            if utterance not in utterances and utterance not in self.texts.by_id:
                self._drop_orphan(self.speakers, utterance, no_audio)

        if self.segments.by_id:
            segmented = {segment.split()[0] for segment in self.segments.by_id.values() if segment}
            for recording in self.recordings.by_id:
                if recording not in segmented:
                    self._drop_orphan(self.recordings, recording, "has no segment")

    def _whole_recording(self, utterance: str, recording: str) -> Clip | None:
        file = self.recordings.by_id[recording]
        place = self.recordings.place(recording)
        if file.endswith("|"):
            self.reading.drop(self.recordings.path, "shell command", f"{place}: {recording} {IS_A_COMMAND}")
            return None
        audio_path = self.reading.find(self.finder, file.strip('"'), self.recordings.path, place)
        if not audio_path:
            return None
        text = self.texts.by_id.get(utterance, "")
        speaker = self.speakers.by_id.get(utterance, "")
        return Clip(audio_path, clean(text), clean(speaker))

    def _segment(self, utterance: str) -> Clip | None:
        recording, *times = self.segments.by_id[utterance].split() or [""]
        if recording not in self.recordings.by_id:
            self._drop_orphan(self.segments, utterance, f"is in {recording}, which wav.scp lacks")
            return None
        clip = self._whole_recording(utterance, recording)
        if not clip:
            return None
        if not times:
            place = self.segments.place(utterance)
            self.reading.warn(self.segments.path, "no times", f"{place}: {utterance} is taken as the whole recording")
            return clip
        try:
            clip.start, clip.end = _parse_times(times)
        except BadField as error:
            self.reading.drop(self.segments.path, "bad row", f"{self.segments.place(utterance)}: {error}")
            return None
        return clip

    def _drop_orphan(self, file: _IdFile, name: str, cause: str) -> None:
        self.reading.drop(file.path, "orphan", f"{file.place(name)}: {name} {cause}")


def _parse_times(times: list[str]) -> tuple[float, float | None]:
    if len(times) < 2:
        raise BadField("a segment needs a start and an end")
    start = parse_number("start", times[0])
    if times[1] in END_OF_RECORDING:
        return start, None
    return start, parse_number("end", times[1])
