"""lhotse's manifests: cuts, or recordings with their supervisions. Each supervision is a clip."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import SPLITS, clean, number
from audiotrain.corpus.finder import Finder
from audiotrain.corpus.layouts.kaldi import COMMAND
from audiotrain.corpus.reading import Reading

CUTS = re.compile(r"(.*[-_.])?cuts([-_.].*)?\.jsonl?(\.gz)?")
RECORDINGS = re.compile(r"(.*[-_.])?recordings([-_.].*)?\.jsonl?(\.gz)?")


def manifests(folder: str, names: list[str]) -> list[str]:
    names = [name for name in names if ".json" in name]
    found = [name for name in names if CUTS.fullmatch(name)] or [name for name in names if RECORDINGS.fullmatch(name)]
    # A plain `cuts.json` is the corpus, and others beside it are views of it.
    paths = [os.path.join(folder, name) for name in [name for name in found if name.startswith("cuts.j")] or found]
    return [path for path in paths if not _is_sidecar(path, folder)]


def read(path: str, reading: Reading) -> Iterator[Clip]:
    finder = Finder(os.path.dirname(path), from_project_root=True)
    split = next((SPLITS[word] for word in re.split(r"[-_.]", os.path.basename(path)) if word in SPLITS), "")
    for place, cut in _cuts(path, reading):
        try:
            for clip in _clips(cut, finder, reading, path, place):
                clip.split = split
                yield clip
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            reading.drop(path, "bad row", f"{place} is not a lhotse cut of one recording: {cause}")


def _is_sidecar(path: str, folder: str) -> bool:
    """`deep_cuts.json` beside `deep_cuts.mp3` describes a song."""
    return path.endswith(".json") and Finder(folder).finds(os.path.basename(path).removesuffix(".json"))


def _cuts(path: str, reading: Reading) -> Iterator[tuple[str, dict[str, Any]]]:
    folder, name = os.path.split(path)
    partner = os.path.join(folder, name.replace("recordings", "supervisions"))
    supervisions = defaultdict(list)
    if partner != path and os.path.isfile(partner):
        for _, supervision in reading.records(partner):
            supervisions[clean(supervision.get("recording_id"))].append(supervision)
    for place, record in reading.records(path):
        if "sources" in record:
            record = {"recording": record, "supervisions": supervisions.pop(clean(record.get("id")), [])}
        yield place, record
    for recording, orphans in supervisions.items():
        for orphan in orphans:
            reading.drop(partner, "orphan", f"{orphan.get('id')} is in {recording}, which {name} lacks")


def _clips(cut: dict[str, Any], finder: Finder, reading: Reading, path: str, place: str) -> Iterator[Clip]:
    recording = cut["recording"]
    if recording.get("transforms"):
        raise ValueError("its times are those of transformed audio; use the cuts from before augmentation")
    offset = number("start", str(cut.get("start", 0)))
    for part in cut.get("supervisions") or [{"start": 0, "duration": cut.get("duration")}]:
        channel = part.get("channel", cut.get("channel", 0))
        channel = channel[0] if isinstance(channel, list) else channel
        sources = [source for source in recording["sources"] if channel in source.get("channels", [channel])]
        if not sources:
            raise ValueError(f"its recording has no channel {channel}")
        if sources[0]["type"] == "command":
            reading.drop(path, "shell command", f"{place}: the source of {recording.get('id')} {COMMAND}")
        elif sources[0]["type"] != "file":
            raise ValueError(f"its audio is of type {sources[0]['type']}; save it as a file")
        elif found := reading.find(finder, sources[0]["source"], path, place):
            start = number("start", str(round(offset + part["start"], 6)))  # A supervision starts from its cut.
            end = None if part["duration"] is None else start + number("duration", str(part["duration"]))
            tags = {name: clean(part[name]) for name in ("language", "gender") if part.get(name)}
            yield Clip(
                found,
                clean(part.get("text")),
                clean(part.get("speaker")),
                tags,
                start=start,
                end=end,
                duration=float(recording.get("duration") or 0),
                sample_rate=int(recording.get("sampling_rate") or 0),
            )
