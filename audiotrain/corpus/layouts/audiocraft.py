"""AudioCraft's `data.jsonl`, with a JSON sidecar beside each audio file."""

import os
from collections.abc import Iterator

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import clean_record
from audiotrain.corpus.finder import Finder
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
        finder = Finder(os.path.dirname(path), from_project_root=True)
        for place, record in reading.records(path):
            fields = clean_record(record)
            file = record.get("path")  # As it is, since cleaning would change a name with two spaces in it.
            if not isinstance(file, str):
                file = fields.get("path", "")
            audio_path = reading.find(finder, file.strip(), path, place)
            if not audio_path:
                continue
            clip = reading.clip(audio_path, fields, path, place)
            if clip:
                _add_sidecar(clip, reading)
                yield clip


def _add_sidecar(clip: Clip, reading: Reading) -> None:
    stem, _ = os.path.splitext(clip.path)
    if os.path.isfile(stem + ".json"):
        add_json(clip, reading, stem + ".json")
    elif os.path.isfile(stem + ".txt"):
        add_text(clip, reading, stem + ".txt")
    elif not clip.captioned:
        reading.warn(stem + ".json", "no sidecar", "only tags inside the audio file can describe it")
