"""lhotse's manifests: cuts, or recordings with their supervisions. Each supervision is a clip."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import SPLITS, clean, parse_number
from audiotrain.corpus.finder import Finder
from audiotrain.corpus.json_files import PlacedRecord
from audiotrain.corpus.layouts.base import Layout
from audiotrain.corpus.layouts.kaldi import IS_A_COMMAND
from audiotrain.corpus.reading import Reading

CUTS = re.compile(r"(.*[-_.])?cuts([-_.].*)?\.jsonl?(\.gz)?")
RECORDINGS = re.compile(r"(.*[-_.])?recordings([-_.].*)?\.jsonl?(\.gz)?")
SUPERVISION_TAGS = ("language", "gender")

Record = dict[str, Any]


class Lhotse(Layout):
    kind = "lhotse"

    @staticmethod
    def manifests(folder: str, names: list[str]) -> list[str]:
        json_names = [name for name in names if ".json" in name]
        cuts = [name for name in json_names if CUTS.fullmatch(name)]
        # A plain `cuts.json` is the corpus, and others beside it are views of it.
        plain_cuts = [name for name in cuts if name.startswith("cuts.j")]
        chosen = plain_cuts or cuts or [name for name in json_names if RECORDINGS.fullmatch(name)]
        return [os.path.join(folder, name) for name in chosen if not _is_sidecar(folder, name)]

    @staticmethod
    def read(path: str, reading: Reading) -> Iterator[Clip]:
        finder = reading.finder(os.path.dirname(path), lambda: _file_names(path, reading), from_project_root=True)
        split = _split_in_name(os.path.basename(path))
        for place, cut in _cuts(path, reading):
            try:
                for clip in _clips(cut, finder, reading, path, place):
                    clip.split = split
                    yield clip
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                reading.drop(path, "bad row", f"{place} is not a lhotse cut of one recording: {cause}")


def _is_sidecar(folder: str, name: str) -> bool:
    """`deep_cuts.json` beside `deep_cuts.mp3` describes a song."""
    return name.endswith(".json") and Finder(folder).finds(name.removesuffix(".json"))


def _file_names(path: str, reading: Reading) -> Iterator[str]:
    for _, cut in _cuts(path, reading.scratch()):
        with suppress(KeyError, TypeError):  # Reading it reports that.
            yield from [str(source["source"]) for source in cut["recording"]["sources"]]


def _split_in_name(name: str) -> str:
    for word in re.split(r"[-_.]", name):
        if word in SPLITS:
            return SPLITS[word]
    return ""


def _cuts(path: str, reading: Reading) -> Iterator[PlacedRecord]:
    """A manifest's cuts. A recording becomes one, with its supervisions from the manifest beside it."""
    folder, name = os.path.split(path)
    supervisions_path = os.path.join(folder, name.replace("recordings", "supervisions"))
    by_recording = defaultdict(list)
    if supervisions_path != path and os.path.isfile(supervisions_path):
        for _, supervision in reading.records(supervisions_path):
            recording_id = clean(supervision.get("recording_id"))
            by_recording[recording_id].append(supervision)

    for place, record in reading.records(path):
        is_recording = "sources" in record
        if is_recording:
            supervisions = by_recording.pop(clean(record.get("id")), [])
            yield place, {"recording": record, "supervisions": supervisions}
        else:
            yield place, record

    for recording_id, orphans in by_recording.items():
        for orphan in orphans:
            reading.drop(supervisions_path, "orphan", f"{orphan.get('id')} is in {recording_id}, which {name} lacks")


def _clips(cut: Record, finder: Finder, reading: Reading, path: str, place: str) -> Iterator[Clip]:
    recording = cut["recording"]
    if recording.get("transforms"):
        raise ValueError("its times are those of transformed audio; use the cuts from before augmentation")
    cut_start = parse_number("start", str(cut.get("start", 0)))
    whole_cut = {"start": 0, "duration": cut.get("duration")}
    for supervision in cut.get("supervisions") or [whole_cut]:
        channel = supervision.get("channel", cut.get("channel", 0))
        source = _source_of(recording, channel)
        if source["type"] == "command":
            reading.drop(path, "shell command", f"{place}: the source of {recording.get('id')} {IS_A_COMMAND}")
            continue
        if source["type"] != "file":
            raise ValueError(f"its audio is of type {source['type']}; save it as a file")
        audio_path = reading.find(finder, source["source"], path, place)
        if audio_path:
            yield _clip(audio_path, supervision, recording, cut_start)


def _source_of(recording: Record, channel: int | list[int]) -> Record:
    """The source that holds a channel, or the first of several."""
    if isinstance(channel, list):
        channel = channel[0]
    sources = [source for source in recording["sources"] if channel in source.get("channels", [channel])]
    if not sources:
        raise ValueError(f"its recording has no channel {channel}")
    return sources[0]


def _clip(audio_path: str, supervision: Record, recording: Record, cut_start: float) -> Clip:
    start_in_file = round(cut_start + supervision["start"], 6)  # A supervision starts from its cut.
    start = parse_number("start", str(start_in_file))
    end = None
    if supervision["duration"] is not None:
        end = start + parse_number("duration", str(supervision["duration"]))
    return Clip(
        audio_path,
        text=clean(supervision.get("text")),
        speaker=clean(supervision.get("speaker")),
        tags={name: clean(supervision[name]) for name in SUPERVISION_TAGS if supervision.get(name)},
        start=start,
        end=end,
        duration=float(recording.get("duration") or 0),
        sample_rate=int(recording.get("sampling_rate") or 0),
    )
