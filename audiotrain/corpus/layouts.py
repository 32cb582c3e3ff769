"""`Layout`, which recognises one kind of manifest and reads it into clips, and the built-in layouts."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

from audiotrain.corpus import grouped
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import BadField, clean, clean_record, parse_number, set_field
from audiotrain.corpus.finder import Finder
from audiotrain.corpus.folders import add_json_sidecar, add_text_sidecar, read_audio_files
from audiotrain.corpus.reading import Reading, Row
from audiotrain.corpus.shards import is_shard, read_shards
from audiotrain.corpus.tables import read_table
from audiotrain.corpus.textfiles import PlacedRecord
from audiotrain.corpus.walking import SECOND_MICROPHONE, is_audio, walk
from audiotrain.utils import registry
from audiotrain.utils.errors import UserError

IS_A_COMMAND = "is a shell command, and commands are never run. Write its audio to a file, and list that file instead"


class Layout(ABC):
    """A way of laying out a corpus: how to recognise its manifests, and how to read a manifest into clips.

        @audiotrain.register("layout", "sessions")
        class Sessions(audiotrain.Layout):
            def manifests(self, folder, names):
                return [name for name in names if name.endswith(".session")]

            def read(self, path, reading):
                for line in reading.lines(path):
                    if line:
                        file, speaker, text = line.split(" ", 2)
                        yield audiotrain.Clip(file, text, speaker)

    A registered layout is created with no arguments, and is tried before the built-in layouts. `datasource.layout=KIND`
    forces it. A layout only passes on what the manifests claim: the audit then opens the audio, and reports files that
    are missing or damaged. A layout must not write to the corpus, and its module should not import torch, so that
    `check` stays quick.
    """

    kind: ClassVar[str]

    @abstractmethod
    def manifests(self, folder: str, names: list[str]) -> list[str]:
        """This layout's manifests in a folder that holds the files `names`. The list is usually empty.

        Each manifest is the name or the path of a file or a subfolder. This is called for every folder of every corpus,
        so it should be quick and claim only what is certainly its own. Subfolders of a claimed folder are not offered.
        """

    @abstractmethod
    def read(self, path: str, reading: Reading) -> Iterable[Clip]:
        """The clips that the manifest at the absolute `path` describes.

        A clip needs only its `path`, which may be a `Path`, and may be relative to the manifest's folder (or to the
        manifest, if that is a folder). It may also have `text`, `speaker`, `tags`, `split`, `weight`, and `start` and
        `end` in seconds.

        `reading.lines` and `reading.records` open text and JSON in any usual encoding. Report an entry that gives no
        clip with `reading.drop`, and raise `UserError` if the whole manifest is unusable.
        """


class PlugIn(Layout):
    """Wraps a registered layout, to give what the built-in layouts do: absolute paths, clean text and valid numbers."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._layout: Layout = registry.lookup("layout", kind)()

    def manifests(self, folder: str, names: list[str]) -> list[str]:
        manifests = self._layout.manifests(folder, list(names)) or []
        if not isinstance(manifests, Iterable) or isinstance(manifests, str):
            raise UserError(f"The layout {self._kind} gave {manifests!r} as its manifests. Return a list of names.")
        return [self._absolute(folder, manifest) for manifest in manifests]

    def read(self, path: str, reading: Reading) -> Iterator[Clip]:
        clips = self._layout.read(path, reading)
        if not isinstance(clips, Iterable):
            raise UserError(f"The layout {self._kind} gave {clips!r} for {path}. Its read must yield clips.")
        folder = path if os.path.isdir(path) else os.path.dirname(path)
        for number, clip in enumerate(clips, 1):
            try:
                yield self._checked_copy(clip, folder)
            except BadField as error:
                reading.drop(path, "bad row", f"clip {number}: {error}")

    def _checked_copy(self, clip: object, folder: str) -> Clip:
        if not isinstance(clip, Clip):
            raise UserError(f"The layout {self._kind} gave {clip!r} as a clip. Yield audiotrain.Clip(path, text).")
        if not isinstance(clip.tags, Mapping):
            raise UserError(f"The layout {self._kind} gave {clip.tags!r} as a clip's tags. Give a dict of them.")
        copy = Clip(
            path=self._absolute(folder, clip.path),
            text=clean(clip.text),
            speaker=clean(clip.speaker),
            tags={name: value for name, value in clean_record(clip.tags).items() if value},
            weight=parse_number("weight", str(clip.weight)),
            start=parse_number("start", str(clip.start)),
            end=None if clip.end is None else parse_number("end", str(clip.end)),
            duration=parse_number("duration", str(clip.duration)),
            sample_rate=round(parse_number("sample_rate", str(clip.sample_rate))),
        )
        if clip.split:
            set_field(copy, "split", clean(clip.split))
        return copy

    def _absolute(self, folder: str, path: object) -> str:
        if not isinstance(path, str | os.PathLike):
            raise UserError(f"The layout {self._kind} gave {path!r} as a path. Give a string or a Path.")
        return os.path.abspath(os.path.join(folder, path))


# The built-in layouts. Their `manifests` are absolute paths.


class Folder(Layout):
    """Audio files with or without sidecars. A path has this layout when no other claims it."""

    kind = "folder"

    def manifests(self, folder: str, names: list[str]) -> list[str]:
        return []

    def read(self, path: str, reading: Reading) -> Iterator[Clip]:
        """`path` is a folder or one audio file."""
        if os.path.isdir(path):
            return read_audio_files(list(walk(path)), path, reading)
        folder, name = os.path.split(path)
        return read_audio_files([(folder, os.listdir(folder))], folder, reading, only=name)


class Table(Layout):
    """A table with a row for each clip: Hugging Face's audiofolder, and the pipe tables of speech corpora."""

    kind = "table"
    NAMES = tuple(f"metadata.{kind}" for kind in ("csv", "jsonl", "parquet", "tsv", "txt", "csv.gz", "xlsx"))

    def manifests(self, folder: str, names: list[str]) -> list[str]:
        return _first_named(folder, names, self.NAMES)

    def read(self, path: str, reading: Reading) -> Iterable[Clip]:
        return read_table(path, reading)


class Shards(Layout):
    """Tar and Parquet files that hold the audio itself."""

    kind = "shards"

    def manifests(self, folder: str, names: list[str]) -> list[str]:
        return list(filter(is_shard, (os.path.join(folder, name) for name in names)))

    def read(self, path: str, reading: Reading) -> list[Clip]:
        return read_shards([path], os.path.dirname(path), reading)


class CommonVoice(Layout):
    """Common Voice: `clips/`, and a TSV file for each split."""

    kind = "commonvoice"

    def manifests(self, folder: str, names: list[str]) -> list[str]:
        """`validated.tsv` overlaps the splits, so it is used only if there is no `train.tsv`."""
        tables = [name for name in names if name.endswith(".tsv") and self._has_header(os.path.join(folder, name))]
        if "train.tsv" in tables:
            chosen: list[str] = [name for name in ("train.tsv", "dev.tsv", "test.tsv") if name in tables]
        elif "validated.tsv" in tables:
            chosen = ["validated.tsv"]
        else:
            chosen = [name for name in tables if name not in ("invalidated.tsv", "other.tsv")]
        return [os.path.join(folder, name) for name in chosen]

    def read(self, path: str, reading: Reading) -> Iterator[Clip]:
        for clip in read_table(path, reading):
            # Votes and ids for a million clips would fill memory and describe nothing.
            clip.tags = {name: value for name, value in clip.tags.items() if not name.endswith(("_votes", "_id"))}
            yield clip

    @staticmethod
    def _has_header(path: str) -> bool:
        with open(path, "rb") as file:
            header = file.read(1024).replace(b"\0", b"").lower()  # Without its zeros, UTF-16 reads as ASCII.
        return all(word in header for word in (b"client", b"path", b"sentence"))


class AudioCraft(Layout):
    """AudioCraft's `data.jsonl`, with a JSON sidecar beside each audio file."""

    kind = "audiocraft"

    def manifests(self, folder: str, names: list[str]) -> list[str]:
        return _first_named(folder, names, ("data.jsonl", "data.jsonl.gz"))

    def read(self, path: str, reading: Reading) -> Iterator[Clip]:
        rows = []
        for place, record in reading.records(path):
            fields = clean_record(record)
            file = record.get("path")  # Not cleaned, since that would change a name with two spaces in it.
            rows.append(Row(place, file.strip() if isinstance(file, str) else fields.get("path", ""), fields))

        for audio_path, row in reading.find_files(Finder(os.path.dirname(path), from_project_root=True), path, rows):
            clip = reading.clip(audio_path, row.content, path, row.place)
            row.content.clear()  # To save memory.
            if not clip:
                continue
            stem = os.path.splitext(audio_path)[0]
            if os.path.isfile(stem + ".json"):
                if add_json_sidecar(clip, stem + ".json", reading) is None:
                    continue
            elif os.path.isfile(stem + ".txt"):
                add_text_sidecar(clip, stem + ".txt", reading)
            elif not clip.captioned:
                reading.warn(stem + ".json", "no sidecar", "only tags inside the audio file can describe it")
            yield clip


class Vctk(Layout):
    """VCTK: audio under `wav48*/SPEAKER/`, and text in a parallel `txt/` tree. The audio folder is the manifest."""

    kind = "vctk"
    AUDIO_FOLDERS = ("wav48_silence_trimmed", "wav48", "wav", "wavs", "flac", "audio")

    def manifests(self, folder: str, names: list[str]) -> list[str]:
        if not os.path.isdir(os.path.join(folder, "txt")):
            return []
        return list(filter(os.path.isdir, (os.path.join(folder, name) for name in self.AUDIO_FOLDERS)))[:1]

    def read(self, path: str, reading: Reading) -> Iterator[Clip]:
        for folder, names in walk(path):
            speaker = folder[len(path) + 1 :]
            utterances = set()
            for name in filter(is_audio, names):
                clip = Clip(os.path.join(folder, name), speaker=speaker)
                utterance = re.sub(r"_mic\d$", "", os.path.splitext(name)[0])
                if utterance in utterances:
                    reading.unread[clip.path] = SECOND_MICROPHONE
                    continue
                utterances.add(utterance)
                text_path = os.path.join(os.path.dirname(path), "txt", speaker, utterance + ".txt")
                if os.path.isfile(text_path):
                    add_text_sidecar(clip, text_path, reading)
                yield clip


class Kaldi(Layout):
    """Kaldi's and ESPnet's data folders: `wav.scp`, `text`, `utt2spk` and perhaps `segments`, joined by id."""

    kind = "kaldi"

    def manifests(self, folder: str, names: list[str]) -> list[str]:
        return _first_named(folder, names, ("wav.scp",))

    def read(self, path: str, reading: Reading) -> list[Clip]:
        names = (path, "text", "utt2spk", "segments")
        files = (_KaldiFile(os.path.join(os.path.dirname(path), name), reading) for name in names)
        recordings, texts, speakers, segments = files
        utterances = segments or recordings  # Without segments, each recording is one utterance.
        rows = []
        for utterance in utterances:
            recording, *times = (segments[utterance].split() or [""]) if segments else [utterance]
            if recording not in recordings:
                segments.drop("orphan", utterance, f"{utterance} is in {recording}, which wav.scp lacks")
                continue
            if recordings[recording].endswith("|"):
                recordings.drop("shell command", recording, f"{recording} {IS_A_COMMAND}")
                continue
            clip = Clip("", clean(texts.get(utterance, "")), clean(speakers.get(utterance, "")))
            try:
                if len(times) == 1:
                    raise BadField("a segment needs a start and an end")
                if times:
                    clip.start = parse_number("start", times[0])
                    clip.end = None if times[1] in ("-1", "-1.0") else parse_number("end", times[1])
                elif segments:
                    detail = f"{segments.place(utterance)}: {utterance} is taken as the whole recording"
                    reading.warn(segments.path, "no times", detail)
                rows.append(Row(recordings.place(recording), recordings[recording].strip('"'), clip))
            except BadField as error:
                segments.drop("bad row", utterance, str(error))

        for utterance in texts | speakers:
            if utterance not in utterances:
                cause = f"{utterance} has no audio in {'segments' if segments else 'wav.scp'}"
                (texts if utterance in texts else speakers).drop("orphan", utterance, cause)
        segmented = {segment.split()[0] for segment in segments.values() if segment}
        for recording in recordings if segments else ():
            if recording not in segmented:
                recordings.drop("orphan", recording, f"{recording} has no segment")
        return _with_audio_paths(path, rows, reading)


class _KaldiFile(dict[str, str]):
    """The values by id of a file whose lines are each an id and a value. A file that does not exist is empty."""

    def __init__(self, path: str, reading: Reading) -> None:
        self.path = path
        self._reading = reading
        self._line_numbers: dict[str, int] = {}
        for number, line in enumerate(reading.lines(path) if os.path.isfile(path) else [], 1):
            if not (parts := line.split(None, 1)):
                continue
            name = clean(parts[0])
            if name in self:
                reading.drop(path, "bad row", f"line {number} repeats the id {name} of {self.place(name)}")
            else:
                self[name] = parts[1].strip() if len(parts) > 1 else ""
                self._line_numbers[name] = number

    def place(self, name: str) -> str:
        return f"line {self._line_numbers[name]}"

    def drop(self, reason: str, name: str, cause: str) -> None:
        self._reading.drop(self.path, reason, f"{self.place(name)}: {cause}")


class Lhotse(Layout):
    """lhotse's manifests: cuts, or recordings with their supervisions. Each supervision is a clip."""

    kind = "lhotse"
    CUTS = re.compile(r"(.*[-_.])?cuts([-_.].*)?\.jsonl?(\.gz)?")
    RECORDINGS = re.compile(r"(.*[-_.])?recordings([-_.].*)?\.jsonl?(\.gz)?")

    def manifests(self, folder: str, names: list[str]) -> list[str]:
        json_names = [name for name in names if ".json" in name]
        cuts = list(filter(self.CUTS.fullmatch, json_names))
        plain_cuts = [name for name in cuts if name.startswith("cuts.j")]  # Other cuts beside these are views of them.
        chosen = plain_cuts or cuts or list(filter(self.RECORDINGS.fullmatch, json_names))
        # `deep_cuts.json` beside `deep_cuts.mp3` is the sidecar of a song.
        sidecars = [name for name in chosen if name.endswith(".json") and Finder(folder).match(name[: -len(".json")])]
        return [os.path.join(folder, name) for name in chosen if name not in sidecars]

    def read(self, path: str, reading: Reading) -> list[Clip]:
        split = reading.guess_split([os.path.basename(path)], any_word=True)
        rows = []
        for place, cut in self._cuts(path, reading):
            try:
                for clip in self._clips_of_cut(cut, path, place, reading):
                    clip.split = split
                    rows.append(Row(place, clip.path, clip))
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                reading.drop(path, "bad row", f"{place} is not a lhotse cut of one recording: {cause}")
        return _with_audio_paths(path, rows, reading)

    @staticmethod
    def _cuts(path: str, reading: Reading) -> Iterator[PlacedRecord]:
        """A manifest's cuts. A recording is made into a cut, with its supervisions from the manifest beside it."""
        folder, name = os.path.split(path)
        supervisions_path = os.path.join(folder, name.replace("recordings", "supervisions"))
        has_supervisions = supervisions_path != path and os.path.isfile(supervisions_path)
        records = (record for _, record in reading.records(supervisions_path)) if has_supervisions else ()
        supervisions = grouped(records, lambda record: clean(record.get("recording_id")))

        for place, record in reading.records(path):
            if "sources" in record:
                record = {"recording": record, "supervisions": supervisions.pop(clean(record.get("id")), [])}
            yield place, record
        for recording, orphans in supervisions.items():
            for orphan in orphans:
                reading.drop(supervisions_path, "orphan", f"{orphan.get('id')} is in {recording}, which {name} lacks")

    @staticmethod
    def _clips_of_cut(cut: dict[str, Any], path: str, place: str, reading: Reading) -> Iterator[Clip]:
        recording = cut["recording"]
        if recording.get("transforms"):
            raise ValueError("its times are those of transformed audio; use the cuts from before augmentation")
        cut_start = parse_number("start", str(cut.get("start", 0)))
        for supervision in cut.get("supervisions") or [{"start": 0, "duration": cut.get("duration")}]:
            channels = supervision.get("channel", cut.get("channel", 0))
            channel = channels[0] if isinstance(channels, list) and channels else channels
            source = next((one for one in recording["sources"] if channel in one.get("channels", [channel])), None)
            if source is None:
                raise ValueError(f"its recording has no channel {channel}")
            if source["type"] == "command":
                reading.drop(path, "shell command", f"{place}: the source of {recording.get('id')} {IS_A_COMMAND}")
                continue
            if source["type"] != "file":
                raise ValueError(f"its audio is of type {source['type']}; save it as a file")
            start = parse_number("start", str(round(cut_start + supervision["start"], 6)))  # Relative to its cut.
            duration = supervision["duration"]
            yield Clip(
                os.fspath(source["source"] or ""),
                text=clean(supervision.get("text")),
                speaker=clean(supervision.get("speaker")),
                tags={name: clean(supervision[name]) for name in ("language", "gender") if supervision.get(name)},
                start=start,
                end=None if duration is None else start + parse_number("duration", str(duration)),
                duration=float(recording.get("duration") or 0),
                sample_rate=int(recording.get("sampling_rate") or 0),
            )


def _first_named(folder: str, names: list[str], wanted: tuple[str, ...]) -> list[str]:
    """The path of the first of the `wanted` names that the folder has, in any letter case."""
    initials = wanted[0][0] + wanted[0][0].upper()  # The first letter rules out most of a large folder cheaply.
    by_lower_case = {name.lower(): name for name in names if name[0] in initials}
    return [os.path.join(folder, by_lower_case[name]) for name in wanted if name in by_lower_case][:1]


def _with_audio_paths(manifest: str, rows: list[Row[Clip]], reading: Reading) -> list[Clip]:
    """The clips whose files are found, with their paths filled in. Paths may start at the project's root."""
    clips = []
    for path, row in reading.find_files(Finder(os.path.dirname(manifest), from_project_root=True), manifest, rows):
        row.content.path = path
        clips.append(row.content)
    return clips
