"""Captions and tags that lie beside an audio file."""

import os
from collections.abc import Mapping

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import SPEAKER_FIELDS, TEXT_FIELDS, clean, field_name, first, tags_from
from audiotrain.corpus.reading import Reading, cleaned
from audiotrain.corpus.textfiles import BadText, parse_json

TEXT_ENDINGS = (".normalized.txt", ".txt", ".lab", ".original.txt")


def add_sidecars(clip: Clip, reading: Reading, beside: Mapping[str, str]) -> None:
    """Fill in a clip from `song.json` and `song.txt`. `beside` holds its folder's file names, by lower-case name."""
    folder, name = os.path.split(clip.path)
    stems = (name.lower(), os.path.splitext(name)[0].lower())
    for endings, add in (((".json",), add_json), (TEXT_ENDINGS, add_text)):
        found = next((beside[stem + end] for end in endings for stem in stems if stem + end in beside), None)
        if found:
            add(clip, reading, os.path.join(folder, found))


def add_text(clip: Clip, reading: Reading, path: str) -> None:
    try:
        clip.text = clip.text or clean(reading.text(path))
    except BadText as error:
        reading.warn(path, "bad sidecar", error.cause)


def add_json(clip: Clip, reading: Reading, path: str) -> None:
    try:
        record = parse_json(path, reading.text(path))
    except BadText as error:
        reading.warn(path, "bad sidecar", error.cause)
        return
    if not isinstance(record, dict):
        reading.warn(path, "bad sidecar", "it is not a JSON object")
        return
    fields = cleaned(record)
    wanted = reading.options.text_column
    clip.text = clip.text or first(fields, (field_name(wanted),) if wanted else TEXT_FIELDS)
    clip.speaker = clip.speaker or first(fields, SPEAKER_FIELDS)
    clip.tags = tags_from(fields) | dict(clip.tags)
    if not clip.text:
        reading.warn(path, "no description", "the caption is made from whatever tags there are")
