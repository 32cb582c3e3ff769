"""From the named fields of a table row or a sidecar to a clip."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any

from audiotrain.corpus.clip import Clip

# Where a record has several of a kind, the first listed wins.
FILE_FIELDS = (
    "file_name", "filename", "audio_file", "audio_filepath", "audio_path", "wav_filename", "wav_file",
    "file_path", "filepath", "path", "file", "audio", "wav", "id",
)  # fmt: skip
TRANSCRIPT_FIELDS = ("text", "sentence", "transcription", "transcript")
TEXT_FIELDS = (*TRANSCRIPT_FIELDS, "caption", "description", "prompt")
SPEAKER_FIELDS = ("speaker", "speaker_name", "speaker_id", "client_id")
# The last two are AudioCraft's, and are listed only so that they do not become tags.
CLIP_FIELDS = {"split", "weight", "start", "end", "duration", "sample_rate", "amplitude", "info_path"}
KNOWN_FIELDS = {*FILE_FIELDS, *TEXT_FIELDS, *SPEAKER_FIELDS, *CLIP_FIELDS}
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
    "train": "train",
    "training": "train",
    "valid": "valid",
    "validation": "valid",
    "val": "valid",
    "dev": "valid",
    "test": "test",
    "testing": "test",
    "eval": "test",
    "evaluate": "test",
    "evaluation": "test",
}
NO_VALUE = {"none", "null", "nan", "n/a", "#n/a", "na", "-", "inf", "#div/0!", "#value!", "#ref!", "#name?"}
SPREADSHEET_ERROR = re.compile(r"#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|ERROR!|#+)|Err:\d+", re.IGNORECASE)
# No program writes a missing value so, and people and songs are called these.
NAMES_LIKE_NO_VALUE = {"Nan", "Na", "Inf", "Null"}
FROM_THE_START = "offset 0"  # A mark among a clip's tags, until the audit: its duration may be that of a segment.
OTHER_SPLIT_FIELDS = ("subset", "set", "partition")
TIME_NAME = re.compile(r"(start|begin|end|stop)(?:_time)?(?:_(s|sec|secs|seconds|ms))?")

CAMEL_CASE_JOINT = re.compile(r"(?<=[a-z])(?=[A-Z])")
ALPHANUMERICS = re.compile(r"[^\W_]+")
DIGIT_GROUPING = re.compile(r"[\s']")
SPLIT_NAME = re.compile(r"([a-z]+)\d*([-_](clean|other|set|data|\d+[hk]?))*")
BPM = re.compile(r"\d{1,4}([.,]\d+)?")
DURATION = re.compile(r"\d+(:\d+){0,2}([.,]\d+)?")
SAMPLE_RATE = re.compile(r"(\d{1,3})[ .,']?(\d{3})([.,]0+)?")  # 44100, 44.100 or 44,100.0


class BadField(ValueError):
    """A value that cannot mean what its name says."""


@lru_cache(4096)
def field_name(header: str) -> str:
    """`File Name`, `file-name` and `fileName` are all `file_name`."""
    spaced = CAMEL_CASE_JOINT.sub(" ", header)
    name = "_".join(ALPHANUMERICS.findall(spaced.lower()))
    return SYNONYMS.get(name, name)


def clean(value: Any) -> str:
    """Any JSON value as one line of NFC text."""
    if isinstance(value, str):
        if not value.isascii():
            # JSON can spell half of a surrogate pair, which no file can hold.
            encodable = value.encode(errors="replace").decode()
            value = unicodedata.normalize("NFC", encodable)
        return " ".join(value.replace("\0", " ").split())
    if isinstance(value, list):
        items = [clean(item) for item in value]
        return ", ".join(item for item in items if item)
    is_nan = value != value
    if value is None or is_nan or isinstance(value, dict | bytes):
        return ""
    return str(value)


def clean_record(record: Mapping[str, Any]) -> dict[str, str]:
    """A record's values as text, under their fields' usual names."""
    return {field_name(name): clean(value) for name, value in record.items()}


def parse_number(name: str, value: str) -> float:
    """A finite number that is not negative, with a decimal point or comma, or as minutes:seconds."""
    digits = DIGIT_GROUPING.sub("", unicodedata.normalize("NFKC", value))
    if "," in digits and "." in digits:
        thousands_mark = "," if digits.rfind(",") < digits.rfind(".") else "."
        digits = digits.replace(thousands_mark, "")
    try:
        parts = [float(part) for part in digits.replace(",", ".").split(":")]
    except ValueError:
        parts = [math.nan]
    seconds_first = reversed(parts[:3])
    number = sum(part * 60**place for place, part in enumerate(seconds_first))
    if not math.isfinite(number) or min(parts) < 0:
        raise BadField(f"{name} is {value!r}, which is not a number from 0 up")
    return number


def parse_split(value: str) -> str:
    """The split that a field names. Raises `BadField` if it names none."""
    split = split_of(value)
    if not split:
        raise BadField(f"split is {value!r}, which is none of train, valid and test")
    return split


def split_of(name: str) -> str:
    """The split that a folder's or file's name stands for, such as `train-clean-100`, or nothing."""
    match = SPLIT_NAME.fullmatch(name.lower())
    if not match:
        return ""
    return SPLITS.get(match[1], "")


def first_split(names: Iterable[str]) -> str:
    """The split of the first name that stands for one, or nothing."""
    for name in names:
        split = split_of(name)
        if split:
            return split
    return ""


def split_among_words(name: str) -> str:
    """The split that a name such as `ljs_audio_text_val_filelist.txt` stands for, or nothing."""
    words = re.findall("[a-z]+", name.lower())
    if "eval" in words and "metadata" in words:
        return "valid"  # Coqui's name for it.
    return first_split(words)


def first_value(fields: Mapping[str, str], names: tuple[str, ...]) -> str:
    """The value of the first of these fields that has one, or nothing."""
    for name in names:
        if fields.get(name):
            return fields[name]
    return ""


def text_fields_among(names: Collection[str], is_speech: bool) -> list[str]:
    """The fields that may hold the text, best first. A prompt or a description never stands in for a transcript."""
    transcripts = [name for name in TRANSCRIPT_FIELDS if name in names]
    return transcripts if is_speech and transcripts else [name for name in TEXT_FIELDS if name in names]


def tags_from(fields: Mapping[str, str], first_rules: bool = False) -> dict[str, str]:
    """The fields that have a value, and no other meaning."""
    tags = {}
    for name, value in fields.items():
        is_name = value in NAMES_LIKE_NO_VALUE and name not in ("bpm", "key") and not first_rules
        if name not in KNOWN_FIELDS and (_has_value(value) or is_name):
            tags[name] = value
    if "bpm" in tags and BPM.fullmatch(tags["bpm"]):
        tags["bpm"] = str(round(parse_number("bpm", tags["bpm"])))
    if tags.get("bpm") == "0":  # What taggers write for unknown.
        del tags["bpm"]
    return tags


def clip_from(path: str, fields: Mapping[str, str], text_field: str | None = None, first_rules: bool = False) -> Clip:
    """A clip from cleaned fields. Raises `BadField`."""
    text = fields.get(text_field, "") if text_field else first_value(fields, TEXT_FIELDS)
    speaker = first_value(fields, SPEAKER_FIELDS)
    clip = Clip(path, text, speaker, tags_from(fields, first_rules))
    description = fields.get("description", "")
    if _has_value(description) and description != text and not first_rules:  # Of the voice that says the text.
        clip.tags = {**clip.tags, "description": description}
    for name in CLIP_FIELDS.intersection(fields):
        if _has_value(fields[name]):
            _set_field(clip, name, fields[name])
    if not first_rules:
        _refuse_lost_values(clip, fields)
        _apply_offset(clip, fields)
        clip.split = clip.split or split_of(first_value(fields, OTHER_SPLIT_FIELDS))
    if clip.is_segment:
        clip.duration = 0.0  # A segment's duration is no claim about its file.
    return clip


def times_in(tags: Mapping[str, str]) -> tuple[float, float] | None:
    """The start and end that tags such as `start_s` and `end_ms` give, in seconds."""
    times = {}
    for name, value in tags.items():
        match = TIME_NAME.fullmatch(name)
        if match and DURATION.fullmatch(value):
            is_start = match[1] in ("start", "begin")
            times[is_start] = parse_number(name, value) / (1000 if match[2] == "ms" else 1)
    return (times[True], times[False]) if len(times) == 2 else None


def _has_value(value: str) -> bool:
    return bool(value) and value.lower() not in NO_VALUE and not _is_error(value)


def _is_error(value: str) -> bool:
    return SPREADSHEET_ERROR.fullmatch(value) is not None


def _refuse_lost_values(clip: Clip, fields: Mapping[str, str]) -> None:
    """A formula that failed held something, so a default in its place would give other audio or words."""
    values = {"the text": clip.text, "the speaker": clip.speaker}
    values |= {name: fields[name] for name in ("start", "end", "offset", "weight", "split") if name in fields}
    for name, value in values.items():
        if _is_error(value):
            raise BadField(f"{name} is {value}, which is a spreadsheet's error. Type its value")
    if clip.end is not None and fields.get("start") and not _has_value(fields["start"]):
        raise BadField(f"start is {fields['start']!r}, though there is an end. Type its value")


def _apply_offset(clip: Clip, fields: Mapping[str, str]) -> None:
    """NeMo's way to give a segment. At an offset of 0, only the file's length can tell it from the whole."""
    is_nemos = "duration" in fields or "audio_filepath" in fields
    if "offset" not in clip.tags or clip.is_segment or not is_nemos:
        return
    clip.start = parse_number("offset", fields["offset"])
    tags = {name: value for name, value in clip.tags.items() if name != "offset"}
    if _has_value(fields.get("duration", "")):
        clip.duration = parse_number("duration", fields["duration"])
        if clip.start:
            clip.end = round(clip.start + clip.duration, 6)
        else:
            tags[FROM_THE_START] = ""
    clip.tags = tags


def _set_field(clip: Clip, name: str, value: str) -> None:
    if name in ("weight", "start", "end"):
        setattr(clip, name, parse_number(name, value))
    elif name == "split":
        clip.split = parse_split(value)
    # These two are only claims to compare with the file, so one that makes no sense costs nothing.
    elif name == "duration" and DURATION.fullmatch(value):
        clip.duration = parse_number(name, value)
    elif name == "sample_rate":
        match = SAMPLE_RATE.fullmatch(value)
        if match:
            clip.sample_rate = int(match[1] + match[2])
