"""Captions and tags that lie beside an audio file. They fill in only what a clip lacks."""

import os
from collections.abc import Mapping

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import (
    SPEAKER_FIELDS,
    TEXT_FIELDS,
    clean,
    clean_record,
    field_name,
    first_value,
    tags_from,
)
from audiotrain.corpus.json_files import parse_json
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.textfiles import BadText

JSON_ENDINGS = (".json",)
TEXT_ENDINGS = (".normalized.txt", ".txt", ".lab", ".original.txt")  # The first that is there wins.


def add_sidecars(clip: Clip, reading: Reading, beside: Mapping[str, str]) -> None:
    """Fill in a clip from `song.json` and `song.txt`. `beside` holds its folder's file names, by lower-case name."""
    folder, name = os.path.split(clip.path)
    stem, _ = os.path.splitext(name)
    stems = (name.lower(), stem.lower())  # For `song.wav.txt` and `song.txt`.
    json_name = _sidecar_name(stems, JSON_ENDINGS, beside)
    if json_name:
        add_json(clip, reading, os.path.join(folder, json_name))
    text_name = _sidecar_name(stems, TEXT_ENDINGS, beside)
    if text_name:
        add_text(clip, reading, os.path.join(folder, text_name))


def add_text(clip: Clip, reading: Reading, path: str) -> None:
    """Take a clip's text from a text file."""
    if clip.text:
        return
    try:
        clip.text = clean(reading.text(path))
    except BadText as error:
        reading.warn(path, "bad sidecar", error.cause)


def add_json(clip: Clip, reading: Reading, path: str) -> None:
    """Take a clip's text, speaker and tags from a JSON object."""
    try:
        record = parse_json(path, reading.text(path))
    except BadText as error:
        reading.warn(path, "bad sidecar", error.cause)
        return
    if not isinstance(record, dict):
        reading.warn(path, "bad sidecar", "it is not a JSON object")
        return

    fields = clean_record(record)
    text_column = reading.options.text_column
    text_fields = (field_name(text_column),) if text_column else TEXT_FIELDS
    clip.text = clip.text or first_value(fields, text_fields)
    clip.speaker = clip.speaker or first_value(fields, SPEAKER_FIELDS)
    clip.tags = tags_from(fields) | dict(clip.tags)
    if not clip.text:
        reading.warn(path, "no description", "the caption is made from whatever tags there are")


def _sidecar_name(stems: tuple[str, ...], endings: tuple[str, ...], beside: Mapping[str, str]) -> str | None:
    for ending in endings:
        for stem in stems:
            if stem + ending in beside:
                return beside[stem + ending]
    return None
