"""Writing text as it is said: numbers and abbreviations in words, in lower case. Nothing else is dropped."""

import re
import unicodedata
from functools import cache

from unicode_rbnf import RbnfEngine

from audiotrain import console
from audiotrain.text import english

TYPOGRAPHY = str.maketrans({"‘": "'", "’": "'", "“": '"', "”": '"', "„": '"', "…": "..."})
DIGITS = re.compile(r"\d+")
BETWEEN_LETTER_AND_DIGIT = re.compile(r"(?<=[^\W\d])(?=\d)|(?<=\d)(?=[^\W\d])")
MAX_DIGITS_IN_NUMBER = 12  # More are a code, and are said one by one.
SOFT_HYPHEN = "\xad"


def spell_out(text: str, language: str, digit_by_digit: bool = False) -> str:
    """Numbers follow Unicode's CLDR rules for the language. Abbreviations, money and ordinals are English only."""
    text = unicodedata.normalize("NFC", text).translate(TYPOGRAPHY)
    if re.match("en([-_]|$)", language):
        text = english.expand(text, years=not digit_by_digit)
    if DIGITS.search(text):
        text = _spell_numbers(text, language, digit_by_digit)
    words = text.lower().split()
    return unicodedata.normalize("NFC", " ".join(words))


def _spell_numbers(text: str, language: str, digit_by_digit: bool) -> str:
    rules = _number_rules(language)
    if rules is None:
        return text
    text = BETWEEN_LETTER_AND_DIGIT.sub(" ", text)
    return DIGITS.sub(lambda match: _spell_number(rules, match[0], digit_by_digit), text)


def _spell_number(rules: RbnfEngine, digits: str, digit_by_digit: bool) -> str:
    is_code = int(digits[0]) == 0 or len(digits) > MAX_DIGITS_IN_NUMBER
    numbers = list(digits) if digit_by_digit or is_code else [digits]
    words = [rules.format_number(int(number)).text for number in numbers]
    return " ".join(words).replace(SOFT_HYPHEN, "")


@cache
def _number_rules(language: str) -> RbnfEngine | None:
    without_region = re.split("[-_]", language)[0]
    try:
        return RbnfEngine.for_language(without_region)
    except ValueError:
        console.note(f"there are no rules for numbers in language {language}, so digits stay as they are.")
        return None
