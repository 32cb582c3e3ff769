"""What the named fields of a table row or a sidecar mean, and the clip that they describe."""

import math
import re
import statistics
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.walking import is_audio

# If a record has several fields of one kind, the first listed wins.
FILE_FIELDS = (
    "file_name", "filename", "audio_file", "audio_filepath", "audio_path", "wav_filename", "wav_file",
    "file_path", "filepath", "path", "file", "audio", "wav", "id",
)  # fmt: skip
TRANSCRIPT_FIELDS = ("text", "sentence", "transcription", "transcript")
TEXT_FIELDS = (*TRANSCRIPT_FIELDS, "caption", "description", "prompt")
SPEAKER_FIELDS = ("speaker", "speaker_name", "speaker_id", "client_id")
OTHER_SPLIT_FIELDS = ("subset", "set", "partition")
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
TIME_FIELD = re.compile(r"(start|begin|end|stop)(?:_time)?(?:_(s|sec|secs|seconds|ms))?")
ZERO_OFFSET_TAG = "offset 0"  # Marks a clip, until the audit, whose claimed duration may be that of a segment.

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev"), "valid"),
    **dict.fromkeys(("test", "testing", "eval", "evaluate", "evaluation"), "test"),
}
SPLIT_NAME = re.compile(r"([a-z]+)\d*([-_](clean|other|set|data|\d+[hk]?))*")

NO_VALUE = {"none", "null", "nan", "n/a", "na", "-", "inf"}
NAMES_LIKE_NO_VALUE = {"Nan", "Na", "Inf", "Null"}  # People and songs are called these, and no program writes them so.
SPREADSHEET_ERROR = re.compile(r"#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|ERROR!|#+)|Err:\d+", re.IGNORECASE)
DIGIT_GROUPING = re.compile(r"[\s']")
BPM = re.compile(r"\d{1,4}([.,]\d+)?")
DURATION = re.compile(r"\d+(:\d+){0,2}([.,]\d+)?")
SAMPLE_RATE = re.compile(r"(\d{1,3})[ .,']?(\d{3})([.,]0+)?")  # 44100, 44.100 or 44,100.0


class BadField(ValueError):
    """A value that is not valid for its field."""


@lru_cache(4096)
def field_name(header: str) -> str:
    """The normalised name of a field: `File Name`, `file-name` and `fileName` are all `file_name`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header)
    name = "_".join(re.findall(r"[^\W_]+", spaced.lower()))
    return SYNONYMS.get(name, name)


def clean(value: Any) -> str:
    """Any JSON value as one line of NFC text."""
    if isinstance(value, str):
        if not value.isascii():
            # JSON can spell half of a surrogate pair, which cannot be written to a file.
            value = unicodedata.normalize("NFC", value.encode(errors="replace").decode())
        return " ".join(value.replace("\0", " ").split())
    if isinstance(value, list):
        return ", ".join(filter(None, map(clean, value)))
    is_nan = value != value
    if value is None or is_nan or isinstance(value, dict | bytes):
        return ""
    return str(value)


def clean_record(record: Mapping[str, Any]) -> dict[str, str]:
    return {field_name(name): clean(value) for name, value in record.items()}


def first_value(fields: Mapping[str, str], names: Iterable[str]) -> str:
    """The first value among these fields that is not empty, or an empty string."""
    return next(filter(None, map(fields.get, names)), "")


def parse_number(name: str, value: str) -> float:
    """A finite number from 0 up, written with a decimal point or comma, or as minutes:seconds. Raises `BadField`."""
    digits = DIGIT_GROUPING.sub("", unicodedata.normalize("NFKC", value))
    if "," in digits and "." in digits:
        thousands_mark = "," if digits.rfind(",") < digits.rfind(".") else "."
        digits = digits.replace(thousands_mark, "")
    try:
        parts = [float(part) for part in digits.replace(",", ".").split(":")]
    except ValueError:
        parts = [math.nan]
    number = sum(part * 60**power for power, part in enumerate(reversed(parts[:3])))
    if not math.isfinite(number) or min(parts) < 0:
        raise BadField(f"{name} is {value!r}, which is not a number from 0 up")
    return number


def split_of(name: str, any_word: bool = False) -> str:
    """The split that a name such as `dev` or `train-clean-100` stands for, or an empty string.

    With `any_word`, the split may be any word of the name, as in `ljs_audio_text_val_filelist.txt`.
    """
    if not any_word:
        match = SPLIT_NAME.fullmatch(name.lower())
        return SPLITS.get(match[1], "") if match else ""
    words = re.findall("[a-z]+", name.lower())
    if "eval" in words and "metadata" in words:
        return "valid"  # Coqui's metadata_eval.csv is its validation set.
    return first_value(SPLITS, words)


def set_field(clip: Clip, name: str, value: str) -> None:
    """Parse one of the `CLIP_FIELDS` into a clip. Raises `BadField`."""
    if name in ("weight", "start", "end"):
        setattr(clip, name, parse_number(name, value))
    elif name == "split":
        clip.split = split_of(value)
        if not clip.split:
            raise BadField(f"split is {value!r}, which is none of train, valid and test")
    # These two are only claims to compare with the file, so an invalid value is ignored.
    elif name == "duration" and DURATION.fullmatch(value):
        clip.duration = parse_number(name, value)
    elif name == "sample_rate" and (match := SAMPLE_RATE.fullmatch(value)):
        clip.sample_rate = int(match[1] + match[2])


def clip_from(path: str, fields: Mapping[str, str], text_field: str, first_release: bool = False) -> Clip:
    """The clip that cleaned fields describe. Raises `BadField`."""
    tags = tags_from(fields, first_release)
    clip = Clip(path, fields.get(text_field, ""), first_value(fields, SPEAKER_FIELDS), tags)
    for name, value in fields.items():
        if name in CLIP_FIELDS and _has_value(value):
            set_field(clip, name, value)
    if first_release:
        return replace(clip, duration=0.0) if clip.is_segment else clip
    clip.split = clip.split or split_of(first_value(fields, OTHER_SPLIT_FIELDS))
    description = fields.get("description", "")
    if _has_value(description) and description != clip.text:  # It describes the voice that speaks the text.
        tags["description"] = description

    # A failed formula stood for a real value, so using the default would pair the wrong audio and words.
    values = {"the text": clip.text, "the speaker": clip.speaker}
    values |= {name: fields[name] for name in ("start", "end", "offset", "weight", "split") if name in fields}
    for name, value in values.items():
        if SPREADSHEET_ERROR.fullmatch(value):
            raise BadField(f"{name} is {value}, which is a spreadsheet's error. Type its value")
    if clip.end is not None and fields.get("start") and not _has_value(fields["start"]):
        raise BadField(f"start is {fields['start']!r}, though there is an end. Type its value")

    # NeMo gives a segment as an offset and a duration. At offset 0, only the audit can tell it from a whole file.
    if "offset" in tags and not clip.is_segment and ("duration" in fields or "audio_filepath" in fields):
        clip.start = parse_number("offset", tags.pop("offset"))
        if _has_value(fields.get("duration", "")):
            clip.duration = parse_number("duration", fields["duration"])
            if clip.start:
                clip.end = round(clip.start + clip.duration, 6)
            else:
                tags[ZERO_OFFSET_TAG] = ""
    if clip.is_segment:
        clip.duration = 0.0  # A segment's duration claims nothing about its file.
    return clip


def tags_from(fields: Mapping[str, str], first_release: bool = False) -> dict[str, str]:
    """The fields that have a value and no other meaning."""
    tags = {}
    for name, value in fields.items():
        is_name = value in NAMES_LIKE_NO_VALUE and name not in ("bpm", "key") and not first_release
        if name not in KNOWN_FIELDS and (_has_value(value) or is_name):
            tags[name] = value
    if "bpm" in tags and BPM.fullmatch(tags["bpm"]):
        tags["bpm"] = str(round(parse_number("bpm", tags["bpm"])))
    if tags.get("bpm") == "0":  # Taggers write this for an unknown tempo.
        del tags["bpm"]
    return tags


def times_in(tags: Mapping[str, str]) -> tuple[float, float] | None:
    """The start and end, in seconds, that tags such as `start_s` and `end_ms` give."""
    times = {}
    for name, value in tags.items():
        match = TIME_FIELD.fullmatch(name)
        if match and DURATION.fullmatch(value):
            which = "start" if match[1] in ("start", "begin") else "end"
            times[which] = parse_number(name, value) / (1000 if match[2] == "ms" else 1)
    return (times["start"], times["end"]) if len(times) == 2 else None


def _has_value(value: str) -> bool:
    return bool(value) and value.lower() not in NO_VALUE and not SPREADSHEET_ERROR.fullmatch(value)


# Whether a column's values are plausible for its role. Guessed column names and typed ones are both checked.

NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE]\+\d\d?)?")
FRACTION = re.compile(r"[-+]?\d+[.,]\d*[1-9]\d*")
IDENTIFIER = re.compile(r"(?=.*\d)[\w./:-]*\w", re.ASCII)  # Such as 27, p225 or utt_001.
DATE = re.compile(r"\d{4}-\d\d-\d\d([ T_]\d\d[\d:.-]*)?")
MOOD = re.compile(r"neutral|happy|sad|angry|calm|excited|whisper|surprised?", re.IGNORECASE)
SENTENCE_ENDS = tuple(".!?。！？।")
MAX_NAME_WORDS = 3
MIN_ROWS_FOR_A_PATTERN = 5
MIN_CORRELATION = 0.8  # Between a text's length and a number that measures the same clip.


def are_text(values: Sequence[str]) -> bool:
    """False for numbers, ids and file names."""
    return not _mostly(values, lambda value: bool(IDENTIFIER.fullmatch(value)) or _is_never_text(value))


def may_be_text(values: Sequence[str]) -> bool:
    """A laxer `are_text` for a column that the user chose, in which a whole number may be a spoken digit."""
    return not _mostly(values, _is_never_text)


def may_be_speakers(values: Sequence[str]) -> bool:
    """False for sentences, measurements and file names."""
    return not _mostly(values, lambda value: _is_sentence(value) or _is_never_text(value))


def are_swapped(texts: Sequence[str], speakers: Sequence[str]) -> bool:
    """True if the texts are a few names that repeat, and the speakers are sentences that do not."""
    is_pattern = len(set(texts)) < len(texts) / 2 < len(set(speakers))
    return is_pattern and may_be_speakers(texts) and _mostly(speakers, _is_sentence)


def are_measures(values: Sequence[str], texts: Sequence[str]) -> bool:
    """True if the values are each clip's duration or text length, which can be mistaken for speaker ids."""
    pairs = [(value, text) for value, text in zip(values, texts, strict=True) if NUMBER.fullmatch(value)]
    if len(pairs) <= len(values) / 2:
        return False
    if any(FRACTION.fullmatch(value) for value, _ in pairs):
        return True
    numbers = [float(value.replace(",", ".")) for value, _ in pairs]
    characters = [len(text) for _, text in pairs]
    for lengths in (characters, [len(text.split()) for _, text in pairs]):
        # A corrected text keeps its old count, so not all need agree. A few small numbers may agree by chance.
        agreeing = [number for number, length in zip(numbers, lengths, strict=True) if number == length]
        if len(agreeing) > max(len(pairs) / 2, 2) and len(set(agreeing)) > 1:
            return True
    if min(len(set(numbers)), len(set(characters))) < MIN_ROWS_FOR_A_PATTERN:
        return False
    return statistics.correlation(numbers, characters) >= MIN_CORRELATION


def _is_never_text(value: str) -> bool:
    return bool(FRACTION.fullmatch(value)) or is_audio(value)


def _is_sentence(value: str) -> bool:
    """A name may have many words, or end in "Jr.", but then its words start with capitals."""
    return not value.istitle() and (value.endswith(SENTENCE_ENDS) or len(value.split()) > MAX_NAME_WORDS)


def _mostly(values: Sequence[str], test: Callable[[str], bool]) -> bool:
    filled = [value for value in values if value]
    return sum(map(test, filled)) > len(filled) / 2


# Aliases: other names that people give to a field. An alias counts only if no field has the standard name.

TEXT_WORD = (
    "(texts?|sentences?|transcripts?|transcriptions?|captions?|descriptions?|prompts?|utterance|script|words|desc"
    "|texte|texto|testo|tekst|текст|文本|テキスト|transkript|transcripción|beschreibung)"
)
NORMALISED = "(normali[sz]ed|norm|clean|cleaned)"
QUALIFIER = "(raw|original|full|spoken|audio|music|song|track|clip|text|english|en|1)"
# For each standard name: the fields that already mean the same, and patterns for its aliases, best first.
ALIASES = {
    "text": (
        TEXT_FIELDS,
        [f"{NORMALISED}_{TEXT_WORD}|{TEXT_WORD}_{NORMALISED}", f"({QUALIFIER}_)?{TEXT_WORD}(_?{QUALIFIER})?"],
    ),
    "speaker": (SPEAKER_FIELDS, ["(speakers?|spk|spkr|voice|narrator|reader|talker|sprecher)(_?(id|name))?"]),
    "language": (("language", "locale"), ["(lang|language)(_?(id|code))?"]),
    "bpm": (("bpm",), ["tempo_bpm"]),
    "genre": (("genre",), ["genre_top|(top|main|primary)_genre"]),
}
ALIAS_CHECKS = {"text": are_text, "speaker": may_be_speakers, "genre": are_text}
NOT_SPOKEN = re.compile("caption|desc|prompt|beschreibung")


@lru_cache(1024)
def aliases_among(names: tuple[str, ...]) -> Mapping[str, str]:
    """The standard name for each of these field names that is an alias."""
    aliases = {}
    for standard, (equivalents, patterns) in ALIASES.items():
        if set(names).isdisjoint(equivalents):
            alias = next((name for pattern in patterns for name in names if re.fullmatch(pattern, name)), None)
            if alias:
                aliases[alias] = standard
    return aliases


def plausible_aliases(sample: Mapping[str, Sequence[str]], is_speech: bool) -> dict[str, str]:
    """`aliases_among` the sampled columns, except those whose values do not fit, such as a count called `words`."""
    aliases = aliases_among(tuple(sample))
    if is_speech:  # A transcript under any name is better than a prompt or a description.
        spoken = aliases_among(tuple(name for name in sample if not NOT_SPOKEN.search(name)))
        aliases = spoken if "text" in spoken.values() else aliases
    unfit = {alias for alias, name in aliases.items() if name in ALIAS_CHECKS and not ALIAS_CHECKS[name](sample[alias])}
    if unfit:
        return plausible_aliases({name: values for name, values in sample.items() if name not in unfit}, is_speech)
    return dict(aliases)
