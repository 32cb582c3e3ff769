"""AudioCraft's `data.jsonl`, with a JSON sidecar beside each audio file."""

import os
from collections.abc import Iterator

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.finder import Finder
from audiotrain.corpus.reading import Reading, cleaned
from audiotrain.corpus.sidecars import add_json, add_text


def manifests(folder: str, names: list[str]) -> list[str]:
    return [os.path.join(folder, name) for name in names if name.lower() in ("data.jsonl", "data.jsonl.gz")][:1]


def read(path: str, reading: Reading) -> Iterator[Clip]:
    finder = Finder(os.path.dirname(path), from_project_root=True)
    for place, record in reading.records(path):
        fields = cleaned(record)
        name = record["path"] if isinstance(record.get("path"), str) else fields.get("path", "")
        found = reading.find(finder, name.strip(), path, place)
        if not found or not (clip := reading.clip(found, fields, path, place)):
            continue
        stem = os.path.splitext(found)[0]
        if os.path.isfile(stem + ".json"):
            add_json(clip, reading, stem + ".json")
        elif os.path.isfile(stem + ".txt"):
            add_text(clip, reading, stem + ".txt")
        elif not clip.captioned:
            reading.warn(stem + ".json", "no sidecar", "only tags inside the audio file can describe it")
        yield clip
