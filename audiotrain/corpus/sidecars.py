"""Captions and tags that lie beside an audio file. They fill in only what a clip lacks."""

import os
import re
from collections.abc import Iterable, Mapping

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import BadField, clean, clean_record
from audiotrain.corpus.json_files import parse_json
from audiotrain.corpus.names import comparable, stem_of
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.textfiles import BadText
from audiotrain.corpus.timed.transcripts import are_words, holds_times, segments_in
from audiotrain.corpus.walking import is_audio

JSON_ENDINGS = (".json",)
# Of each, the first that is there wins.
TEXT_ENDINGS = (".normalized.txt", ".txt", ".lab", ".original.txt")
TRANSCRIPT_ENDINGS = (".transcript.txt", "_transcript.txt")
CAPTION_ENDINGS = (".caption.txt", "_caption.txt", ".prompt.txt", "_prompt.txt", ".description.txt", ".caption")
SONG_SECTION = re.compile(r"^ *\[(verse|chorus|bridge|intro|outro|hook)[^\]]*\] *$", re.IGNORECASE | re.MULTILINE)
PLACING_FIELDS = ("split", "start", "end", "weight")


class Sidecars:
    """Those of one folder, given its files' names."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = dict.fromkeys(names)
        self._by_folded_name = {comparable(name): name for name in self._names}
        self._audio_stems = {stem_of(name) for name in self._names if is_audio(name)}

    def add_to(self, clip: Clip, reading: Reading) -> bool:
        """Fill in a clip from `song.json` and `song.txt`. Returns whether it can still be used."""
        folder, name = os.path.split(clip.path)
        json_name = self._find(name, JSON_ENDINGS, reading)
        if json_name and not add_json(clip, reading, os.path.join(folder, json_name)):
            return False
        text_name = self._find(name, _text_endings(reading), reading)
        if text_name:
            add_text(clip, reading, os.path.join(folder, text_name))
        return True

    def _find(self, audio_name: str, endings: tuple[str, ...], reading: Reading) -> str | None:
        own_stem = stem_of(audio_name)
        for ending in endings:
            for stem in (audio_name, own_stem):  # For `song.wav.txt` and `song.txt`.
                name = self._by_folded_name.get(comparable(stem + ending))
                if name is None:
                    continue
                if reading.options.first_rules:
                    return name
                if stem + ending in self._names:
                    name = stem + ending
                owner = name.rpartition(".")[0]
                if owner == own_stem or owner not in self._audio_stems:  # `AM.txt` is not for `Am.wav` too.
                    return name
        return None


def add_sidecars(clip: Clip, reading: Reading, beside: Mapping[str, str]) -> bool:
    """`Sidecars.add_to` for one clip. `beside` holds its folder's file names as its values."""
    return Sidecars(beside.values()).add_to(clip, reading)


def add_text(clip: Clip, reading: Reading, path: str) -> None:
    """Take a clip's text from a text file."""
    if clip.text:
        return
    try:
        text = reading.text(path)
    except BadText as error:
        reading.warn(path, "bad sidecar", error.cause)
        return
    if holds_times(text) and not reading.options.first_rules:
        return
    if SONG_SECTION.search(text) and not reading.options.first_rules:
        reading.warn(path, "lyrics", "lyrics are no caption. Describe the sound in NAME.caption.txt")
    else:
        clip.text = clean(text)


def add_json(clip: Clip, reading: Reading, path: str) -> bool:
    """Take from a JSON object all that a table's row could say. Returns whether the clip can still be used."""
    try:
        record = parse_json(path, reading.text(path))
    except BadText as error:
        reading.warn(path, "bad sidecar", error.cause)
        return True
    segments = segments_in(record)
    if segments and isinstance(record, list):
        record = {}
    if not isinstance(record, dict):
        reading.warn(path, "bad sidecar", "it is not a JSON object")
        return True

    fields = clean_record(record)
    if reading.options.first_rules:
        fields = {name: value for name, value in fields.items() if name not in PLACING_FIELDS}
    try:
        described = reading.described(clip.path, reading.with_usual_names(fields))
    except BadField as error:
        reading.drop(clip.path, "bad sidecar", f"in {os.path.basename(path)}, {error}")
        return False
    _fill_in(clip, described)
    # Beside a clip's own text, one segment adds nothing, and single words are only an alignment.
    if segments and not clip.is_segment and not (clip.text and (len(segments) == 1 or are_words(segments))):
        reading.segment_sidecars.add(path)
    elif not clip.text:
        reading.warn(path, "no description", "the caption is made from whatever tags there are")
    return True


def _fill_in(clip: Clip, described: Clip) -> None:
    clip.text = clip.text or described.text
    clip.speaker = clip.speaker or described.speaker
    clip.split = clip.split or described.split
    clip.tags = {**described.tags, **clip.tags}
    if clip.weight == 1:
        clip.weight = described.weight
    if described.is_segment and not clip.is_segment:
        clip.start = described.start
        clip.end = described.end


def _text_endings(reading: Reading) -> tuple[str, ...]:
    if reading.options.first_rules:
        return TEXT_ENDINGS
    if reading.is_speech:
        return (*TRANSCRIPT_ENDINGS, *TEXT_ENDINGS, *CAPTION_ENDINGS)
    return (*CAPTION_ENDINGS, *TEXT_ENDINGS, *TRANSCRIPT_ENDINGS)  # Beside a caption, `song.txt` holds lyrics.
