"""From the named fields of a table row or a sidecar to a clip."""

import math
import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from audiotrain.corpus.clip import Clip

# Where a record has several of a kind, the first listed wins.
FILE_FIELDS = (
    *("file_name", "filename", "audio_file", "audio_filepath", "audio_path", "wav_filename", "wav_file"),
    *("file_path", "filepath", "path", "file", "audio", "wav", "id"),
)
TEXT_FIELDS = ("text", "sentence", "transcription", "transcript", "caption", "description", "prompt")
SPEAKER_FIELDS = ("speaker", "speaker_name", "speaker_id", "client_id")
OWN_FIELDS = {"split", "weight", "start", "end", "duration", "sample_rate", "amplitude", "info_path"}
KNOWN_FIELDS = {*FILE_FIELDS, *TEXT_FIELDS, *SPEAKER_FIELDS, *OWN_FIELDS}
SYNONYMS = {
    "mood": "moods",
    "tempo": "bpm",
    "instruments": "instrument",
    "genres": "genre",
    "tags": "keywords",
    "start_time": "start",
    "end_time": "end",
    "sampling_rate": "sample_rate",
}
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev"), "valid"),
    **dict.fromkeys(("test", "testing", "eval", "evaluate", "evaluation"), "test"),
}
NO_VALUE = {"none", "null", "nan", "n/a", "#n/a", "na", "-", "inf", "#div/0!", "#value!", "#ref!", "#name?"}


class BadField(ValueError):
    """A value that cannot mean what its name says."""


@lru_cache(4096)
def field_name(header: str) -> str:
    """`File Name`, `file-name` and `fileName` are all `file_name`."""
    name = "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header).lower()))
    return SYNONYMS.get(name, name)


def clean(value: Any) -> str:
    """Any JSON value as one line of NFC text."""
    if not isinstance(value, str):
        if isinstance(value, list):
            return ", ".join(filter(None, map(clean, value)))
        if value is None or isinstance(value, dict | bytes) or value != value:
            return ""
        return str(value)
    if not value.isascii():
        # JSON can spell half of a surrogate pair, which no file can hold.
        value = unicodedata.normalize("NFC", value.encode(errors="replace").decode())
    return " ".join(value.replace("\0", " ").split())


def number(name: str, value: str) -> float:
    """A finite number that is not negative, with a decimal point or comma, or as minutes:seconds."""
    digits = re.sub(r"[\s']", "", unicodedata.normalize("NFKC", value))
    if "," in digits and "." in digits:
        digits = digits.replace(min(",.", key=digits.rfind), "")
    try:
        parts = [float(part) for part in digits.replace(",", ".").split(":")]
    except ValueError:
        parts = [math.nan]
    result = sum(part * 60**place for place, part in enumerate(reversed(parts[:3])))
    if not (math.isfinite(result) and min(parts) >= 0):
        raise BadField(f"{name} is {value!r}, which is not a number from 0 up")
    return result


def split_of(name: str) -> str:
    """The split that a folder's or file's name stands for, such as `train-clean-100`, or nothing."""
    match = re.fullmatch(r"([a-z]+)\d*([-_](clean|other|set|data|\d+[hk]?))*", name.lower())
    return SPLITS.get(match[1], "") if match else ""


def tags_from(fields: Mapping[str, str]) -> dict[str, str]:
    tags = {name: v for name, v in fields.items() if name not in KNOWN_FIELDS and v and v.lower() not in NO_VALUE}
    if "bpm" in tags and re.fullmatch(r"\d{1,4}([.,]\d+)?", tags["bpm"]):
        tags["bpm"] = str(round(number("bpm", tags["bpm"])))
    if tags.get("bpm") == "0":  # What taggers write for unknown.
        del tags["bpm"]
    return tags


def first(fields: Mapping[str, str], names: tuple[str, ...]) -> str:
    for name in names:
        if fields.get(name):
            return fields[name]
    return ""


def clip_from(path: str, fields: Mapping[str, str], text_field: str | None = None) -> Clip:
    """A clip from cleaned fields. Raises `BadField`."""
    text = fields.get(text_field, "") if text_field else first(fields, TEXT_FIELDS)
    clip = Clip(path, text, first(fields, SPEAKER_FIELDS), tags_from(fields))
    for name in OWN_FIELDS.intersection(fields):
        value = fields[name]
        if not value or value.lower() in NO_VALUE:
            continue
        if name in ("weight", "start", "end"):
            setattr(clip, name, number(name, value))
        elif name == "split":
            clip.split = split_of(value)
            if not clip.split:
                raise BadField(f"split is {value!r}, which is none of train, valid and test")
        # These two are only claims to compare with the file, so one that makes no sense costs nothing.
        elif name == "duration" and re.fullmatch(r"\d+(:\d+){0,2}([.,]\d+)?", value):
            clip.duration = number(name, value)
        elif name == "sample_rate" and (rate := re.fullmatch(r"(\d{1,3})[ .,']?(\d{3})([.,]0+)?", value)):
            clip.sample_rate = int(rate[1] + rate[2])
    if clip.start or clip.end is not None:
        clip.duration = 0.0
    return clip
