"""Writing text as it is said: numbers, symbols and abbreviations in words, in lower case."""

import string
import unicodedata
from functools import cache

from audiotrain.text import abbreviations, addresses, dates, money, numbers, units
from audiotrain.text.language import Language, language_named
from audiotrain.utils import console

FULL_WIDTH_OFFSET = 0xFEE0  # From ASCII to the letters that East Asian keyboards type.
TYPOGRAPHY = str.maketrans(
    {"‘": "'", "’": "'", "“": '"', "”": '"', "„": '"', "…": "...", "‑": "-", "％": "%", "￥": "¥", "～": "~"}
    | dict.fromkeys("\xad\u200b\ufeff")  # Soft hyphens and spaces of no width.
    | {chr(ord(letter) + FULL_WIDTH_OFFSET): letter for letter in string.ascii_letters}
)
SYMBOLS_IN_PROSE = r"[&@+=×÷±%]+"  # The others, such as "." and "/", are only said in an address.

# Each takes the digits that it knows, so the more particular kinds come first.
PARTICULAR_KINDS = (
    numbers.expand_long_numbers,
    dates.expand_numeric_dates,
    addresses.expand_phone_numbers,
    numbers.expand_signs,
    dates.expand_times,
    money.expand_money,
    dates.expand_decades,
    units.expand_units,
    money.expand_magnitudes,
    dates.expand_days,
    numbers.expand_ordinals,
    dates.expand_years,
)


def spell_out(text: str, language: str, digit_by_digit: bool = False, keep_case: bool = False) -> str:
    """The words that a voice is given for a text. With `digit_by_digit`, 1440 is "one four four zero"."""
    known = language_named(language)
    text = unicodedata.normalize("NFC", text).translate(TYPOGRAPHY)
    text = addresses.expand_addresses(text, known)
    text = known.rewrite(text)
    if known.code == "en":
        text = abbreviations.expand_roman_numerals(text)
    if any(character.isnumeric() for character in text):
        text = _expand_digits(text, known, digit_by_digit)
    text = abbreviations.expand_abbreviations(text, known)
    text = known.substitute(SYMBOLS_IN_PROSE, lambda match: _say_symbols(match[0], known), text)
    if not keep_case:
        text = known.lower(text)
    return unicodedata.normalize("NFC", " ".join(text.split()))


def _expand_digits(text: str, language: Language, digit_by_digit: bool) -> str:
    if language.rules is None:
        _note_no_rules(language.code)
        return text
    text = numbers.plain_digits(text, language)
    if digit_by_digit:
        text = numbers.expand_ordinals(text, language)
        return language.substitute(r"\d+", lambda match: numbers.one_by_one(match[0], language), text)
    for expand in PARTICULAR_KINDS:
        text = expand(text, language)
    return numbers.expand_numbers(text, language)


def _say_symbols(symbols: str, language: Language) -> str:
    return language.space.join(language.wording.symbols.get(symbol, symbol) for symbol in symbols)


@cache
def _note_no_rules(code: str) -> None:
    console.warn(f"there are no rules for numbers in language {code}, so digits stay as they are.")
