"""AudioCraft's `data.jsonl`, with a JSON sidecar beside each audio file."""

import os
from collections.abc import Iterator
from typing import Any

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import clean_record
from audiotrain.corpus.layouts.base import Layout, first_named
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.sidecars import add_json, add_text

MANIFEST_NAMES = ("data.jsonl", "data.jsonl.gz")


class AudioCraft(Layout):
    kind = "audiocraft"

    @staticmethod
    def manifests(folder: str, names: list[str]) -> list[str]:
        return first_named(folder, names, MANIFEST_NAMES)

    @staticmethod
    def read(path: str, reading: Reading) -> Iterator[Clip]:
        def all_names() -> Iterator[str]:
            return (_file_of(record) for _, record in reading.scratch().records(path))

        finder = reading.finder(os.path.dirname(path), all_names, from_project_root=True)
        for place, record in reading.records(path):
            audio_path = reading.find(finder, _file_of(record), path, place)
            if not audio_path:
                continue
            clip = reading.clip(audio_path, clean_record(record), path, place)
            if clip and _add_sidecar(clip, reading):
                yield clip


def _file_of(record: dict[str, Any]) -> str:
    file = record.get("path")  # As it is, since cleaning would change a name with two spaces in it.
    return file.strip() if isinstance(file, str) else clean_record(record).get("path", "")


def _add_sidecar(clip: Clip, reading: Reading) -> bool:
    """Returns whether the clip can still be used."""
    stem, _ = os.path.splitext(clip.path)
    if os.path.isfile(stem + ".json"):
        return add_json(clip, reading, stem + ".json")
    if os.path.isfile(stem + ".txt"):
        add_text(clip, reading, stem + ".txt")
    elif not clip.captioned:
        reading.warn(stem + ".json", "no sidecar", "only tags inside the audio file can describe it")
    return True
