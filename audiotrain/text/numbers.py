"""Spelling out numbers: cardinals, decimals, ordinals, fractions and ranges, with each locale's separators."""

import re
import unicodedata
from contextlib import suppress
from decimal import Decimal
from functools import cache, lru_cache

from babel.numbers import get_decimal_symbol, get_group_symbol
from unicode_rbnf import FormatPurpose
from unicode_rbnf.engine import RbnfError

from audiotrain.text.language import Language, any_of

MAX_DIGITS_IN_NUMBER = 12  # Longer ungrouped numbers are read digit by digit, as codes.
MAX_DIGITS_IN_RULES = 15
MAX_CHARACTERS_IN_AMOUNT = 22
USUAL_DENOMINATORS = "100|10|12|16|20|32|64|[2-9]"  # Others, as in 9/11, are not read as fractions.
FRACTION = rf"(?<![\d/.,])(?:(\d{{1,3}}) )?([1-9]\d?)/({USUAL_DENOMINATORS})(?![\d/]|[.,]\d)"
VULGAR_FRACTION = r"(\d?)([¼-¾⅐-⅞])"
RANGE = r"(?<![\w.,:/-])(\d[\d.,:]*[%s]?)(?:-| ?[–~] ?)(?=[$€£]?\d[\d.,:]*+(?!-\d))"
MINUS = r"(?<![0-9A-Za-zÀ-ӿ%)-])[-−](?=[$€£.]?\d)"
GROUPED_WITH_DECIMALS = r"[1-9]\d{0,2}(?:(?:,\d{3})+\.|(?:\.\d{3})+,)\d++(?![.,]\d)"  # Unambiguous in any locale.
DOTTED_SERIES = r"(?<![\d.,])\d+(?:\.\d+){2,}"  # A version, a section or a network address.


@lru_cache(maxsize=10_000)
def in_words(number: int, language: Language, ruleset: str = "") -> str:
    """Spell out an integer with one of CLDR's rule sets, or as a cardinal if the language lacks that rule set."""
    assert language.rules is not None
    for name in (ruleset, language.wording.cardinal):
        if name in language.rules.rulesets:
            with suppress(RbnfError):
                return language.rules.format_number(number, ruleset_names=[name]).text
    try:
        return language.rules.format_number(number, FormatPurpose.CARDINAL).text
    except RbnfError:
        if number < 10:
            raise
        return digit_by_digit(str(number), language)  # Too large for the language's rules.


def ordinal(number: int, language: Language) -> str:
    assert language.rules is not None
    has_genders = "spellout-ordinal-masculine" in language.rules.rulesets
    return in_words(number, language, "spellout-ordinal-masculine" if has_genders else "spellout-ordinal")


def digit_by_digit(digits: str, language: Language) -> str:
    return language.space.join(in_words(int(digit), language) for digit in digits)


@cache
def number_pattern(language: Language) -> str:
    """A regex for an unsigned number as the language writes it. The regex has no capturing groups."""
    decimal = re.escape(_decimal_mark(language))
    marks = {get_group_symbol(language.locale).replace("’", "'"), "\xa0", "\u202f", "\u2009"}
    marks |= {" ", "."} if decimal == "," else {","}
    grouped = [rf"[1-9]\d{{0,2}}(?:{re.escape(mark)}\d{{3}})+" for mark in sorted(marks)]
    grouped.append(r"[1-9]\d{0,2}(?: \d{3})* 000")  # Grouped in any locale, since "000" alone is not a number.
    if decimal != ",":
        grouped.append(r"[1-9]\d?(?:,\d\d)+,\d{3}")  # India's lakhs and crores.
    whole = "|".join(rf"{pattern}(?!\d)" for pattern in grouped)
    # "1,2,3" is a list. A full stop is a decimal mark wherever it cannot be a group separator.
    with_decimals = rf"(?<!\d{decimal})(?:{whole}|\d+)[{decimal}.]\d++(?!{decimal}\d)"
    return rf"(?<!\d)(?>{GROUPED_WITH_DECIMALS}|{with_decimals}|{whole}|\d+)"


def value_of(written: str, language: Language) -> Decimal:
    """The value of a match of `number_pattern`, with any trailing zeros kept."""
    whole, decimals = _split_decimals(written, language)
    digits = re.sub(r"\D", "", whole)
    return Decimal(f"{digits}.{decimals}" if decimals else digits)


def say_number(written: str, language: Language, noun: str = "") -> str:
    """Spell out a match of `number_pattern`, in the gender of `noun` if one is given."""
    whole, decimals = _split_decimals(written, language)
    digits = re.sub(r"\D", "", whole)
    max_digits = MAX_DIGITS_IN_NUMBER if digits == whole else MAX_DIGITS_IN_RULES
    if digits.startswith("0") or len(digits) > max_digits:
        words = digit_by_digit(digits, language)
    elif noun and not decimals:
        words = before_noun(int(digits), noun, language)
    else:
        words = in_words(int(digits), language)
    if not decimals:
        return words
    return language.space.join([words, _point(written[len(whole)], language), digit_by_digit(decimals, language)])


def before_noun(number: int, noun: str, language: Language) -> str:
    """Spell out an integer in the gender of a noun: German "ein Meter" and "eine Stunde", not "eins"."""
    gender = "masculine"
    if any(stem in noun.lower() for stem in language.wording.feminine):
        gender = "feminine"
    elif any(stem in noun.lower() for stem in language.wording.neuter):
        gender = "neuter"
    return in_words(number, language, f"spellout-cardinal-{gender}")


def say_fraction(written: str, language: Language) -> str | None:
    """Spell out a match of `FRACTION`. Return None for an improper fraction, or if the language has no wording."""
    match = re.fullmatch(FRACTION, written)
    assert match is not None
    whole, numerator, denominator = match.groups()
    wording = language.wording
    forms = wording.denominators.get(denominator) or wording.denominators.get("other")
    if not forms or int(numerator) >= int(denominator):
        return None
    noun = language.form(forms, int(numerator)).format(
        ordinal=ordinal(int(denominator), language), cardinal=in_words(int(denominator), language)
    )
    fraction = wording.fraction.format(numerator=before_noun(int(numerator), noun, language), denominator=noun)
    if not whole:
        return fraction
    if language.code == "en":
        fraction = re.sub("^one (?=half|third|quarter)", "a ", fraction)
    return wording.mixed.format(whole=in_words(int(whole), language), fraction=fraction)


def plain_digits(text: str, language: Language) -> str:
    """Convert any script's digits and separators to ASCII, and "2½" to "2 1/2"."""
    text = re.sub(VULGAR_FRACTION, lambda match: f"{match[1]} {unicodedata.normalize('NFKC', match[2])}".lstrip(), text)
    text = text.replace("⁄", "/")
    text = re.sub(r"(?![0-9])[\d₀-₉]", lambda match: str(unicodedata.digit(match[0])), text)
    marks = {"٫": _decimal_mark(language), "٬": "\u202f", "．": ".", "：": ":", "／": "/"}
    return re.sub(rf"(?<=\d){any_of(marks)}(?=\d)", lambda match: marks[match[0]], text)


def expand_long_numbers(text: str, language: Language) -> str:
    """Spell out numbers too long to be quantities, so that later rules need not handle them."""

    def say(match: re.Match[str]) -> str | None:
        return say_number(match[0], language) if len(match[0]) > MAX_CHARACTERS_IN_AMOUNT else None

    return language.substitute(number_pattern(language), say, text)


def expand_signs(text: str, language: Language) -> str:
    """Spell out the dash of a range and the minus sign. The digits stay for later rules."""
    if language.wording.to:
        between = language.space + language.wording.to + language.space
        text = re.sub(RANGE, lambda match: match[1] + between, text)
    try:
        minus = in_words(-5, language).replace(in_words(5, language), "").strip() + language.space
    except RbnfError:
        minus = "-"
    return re.sub(MINUS, lambda match: minus, text)


def expand_ordinals(text: str, language: Language) -> str:
    """Spell out ordinals written with a suffix ("2nd", "1er") or a full stop ("der 3. Mann")."""
    wording = language.wording

    def say_with_ending(match: re.Match[str]) -> str | None:
        number = int(value_of(match[1], language))
        if number >= 10**MAX_DIGITS_IN_NUMBER:
            return None
        return in_words(number, language, wording.ordinal_endings[match[2].lower()])

    def say_after_article(match: re.Match[str]) -> str:
        return f"{match[1]} {in_words(int(match[2]), language, wording.ordinal_after[match[1].lower()])}"

    def say_before_lower_case(match: re.Match[str]) -> str | None:
        return ordinal(int(match[1]), language) if match[2].islower() else None

    with_ending = rf"({number_pattern(language)})((?i:{any_of(wording.ordinal_endings)}))(?!\w)"
    text = language.substitute(with_ending, say_with_ending, text)
    after_article = rf"\b((?i:{any_of(wording.ordinal_after)})) (\d{{1,3}})\.(?= \w)"
    text = language.substitute(after_article, say_after_article, text)
    if wording.dotted_ordinals:
        text = language.substitute(r"(?<![\d.,])(\d{1,3})\.(?= (\w))", say_before_lower_case, text)
    return text


def expand_numbers(text: str, language: Language) -> str:
    """Spell out all remaining numbers and the separators between them. This is the last rule."""
    wording = language.wording

    def say_series(match: re.Match[str]) -> str | None:
        if re.fullmatch(number_pattern(language), match[0]):
            return None
        between = language.space + _point(".", language) + language.space
        return between.join(say_number(part, language) for part in match[0].split("."))

    def say_bare_decimals(match: re.Match[str]) -> str:
        return _point(".", language) + language.space + digit_by_digit(match[1], language)

    text = language.substitute(DOTTED_SERIES, say_series, text)
    text = language.substitute(FRACTION, lambda match: say_fraction(match[0], language), text)
    text = language.substitute(r"(?<![^\s(])\.(\d+)", say_bare_decimals, text)
    text = language.substitute(r"(?<=\d):(?=\d)", lambda match: wording.ratio or ", ", text)
    text = re.sub(r"(?<=\d)/(?=\d)", ", " if language.code != "en" else " ", text)
    text = language.substitute(number_pattern(language), lambda match: say_number(match[0], language), text)
    return re.sub(r" +,(?=  )|(?<=\w),(?=\w)", ", ", text)


def _decimal_mark(language: Language) -> str:
    return "," if get_decimal_symbol(language.locale) == "," else "."


def _split_decimals(written: str, language: Language) -> tuple[str, str]:
    match = re.fullmatch(r"(.+)([.,])(\d+)", written)
    if match is None:
        return written, ""
    whole, mark, decimals = match.groups()
    could_be_grouping = len(decimals) == 3 and re.fullmatch(rf"[1-9]\d{{0,2}}([{mark}]\d+)*", whole)
    if mark != _decimal_mark(language) and could_be_grouping:
        return written, ""
    return whole, decimals


@cache
def _point(mark: str, language: Language) -> str:
    """The word for a decimal mark: by default, CLDR's "zero point five" without its two digits."""
    assert language.rules is not None
    wording = language.wording
    if mark != get_decimal_symbol(language.code) and mark in wording.symbols:
        return wording.symbols[mark]
    if wording.point:
        return wording.point
    try:
        words = language.rules.format_number("0.5").text
    except RbnfError:
        return ""
    for digit in (0, 5):
        words = words.replace(language.rules.format_number(digit).text, "")
    return words.strip()
