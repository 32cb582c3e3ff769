"""Whether a column's values are plausible for a role. Guessed and typed column names are checked here."""

import re
import statistics
from collections.abc import Callable, Sequence

from audiotrain.corpus.walking import is_audio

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
    """For a column that the user chose, where a whole number may be a spoken digit."""
    return not _mostly(values, _is_never_text)


def may_be_speakers(values: Sequence[str]) -> bool:
    """False for sentences, measurements and file names."""
    return not _mostly(values, lambda value: _is_sentence(value) or _is_never_text(value))


def are_swapped(texts: Sequence[str], speakers: Sequence[str]) -> bool:
    """Whether the texts are a few names that repeat, and the speakers are sentences that do not."""
    is_pattern = len(set(texts)) < len(texts) / 2 < len(set(speakers))
    return is_pattern and may_be_speakers(texts) and _mostly(speakers, _is_sentence)


def are_measures(values: Sequence[str], texts: Sequence[str]) -> bool:
    """Whether a column holds each clip's duration or its text's length, which look like speakers' ids."""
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


def never_repeat(values: Sequence[str]) -> bool:
    """Whether each of enough rows has a value of its own, as ids do and speakers do not."""
    return len(set(values)) == len(values) >= MIN_ROWS_FOR_A_PATTERN


def _is_never_text(value: str) -> bool:
    return bool(FRACTION.fullmatch(value)) or is_audio(value)


def _is_sentence(value: str) -> bool:
    """A name may have many words, or end in "Jr.", but then its words start with capitals."""
    return not value.istitle() and (value.endswith(SENTENCE_ENDS) or len(value.split()) > MAX_NAME_WORDS)


def _mostly(values: Sequence[str], test: Callable[[str], bool]) -> bool:
    filled = [value for value in values if value]
    return sum(map(test, filled)) > len(filled) / 2
