"""Numbers in words: each locale's grouping and decimal marks, ordinals, fractions and ranges."""

import re
import unicodedata
from decimal import Decimal
from functools import cache, lru_cache

from babel.numbers import get_decimal_symbol, get_group_symbol
from unicode_rbnf import FormatPurpose
from unicode_rbnf.engine import RbnfError

from audiotrain.text.language import Language, any_of

MAX_DIGITS_IN_NUMBER = 12  # More are a code, and are said one by one, unless they are grouped.
MAX_DIGITS_IN_RULES = 15
MAX_CHARACTERS_IN_AMOUNT = 22
USUAL_DENOMINATORS = "100|10|12|16|20|32|64|[2-9]"  # With any other, as in 9/11, the slash is no fraction bar.
FRACTION = rf"(?<![\d/.,])(?:(\d{{1,3}}) )?([1-9]\d?)/({USUAL_DENOMINATORS})(?![\d/]|[.,]\d)"
VULGAR_FRACTION = r"(\d?)([¼-¾⅐-⅞])"
RANGE = r"(?<![\w.,:/-])(\d[\d.,:]*[%s]?)(?:-| ?[–~] ?)(?=[$€£]?\d[\d.,:]*+(?!-\d))"
MINUS = r"(?<![0-9A-Za-zÀ-ӿ%)-])[-−](?=[$€£.]?\d)"
WITH_BOTH_MARKS = r"[1-9]\d{0,2}(?:(?:,\d{3})+\.|(?:\.\d{3})+,)\d++(?![.,]\d)"  # Clear in any language.
DOTTED_SERIES = r"(?<![\d.,])\d+(?:\.\d+){2,}"  # A version, a section or a network address.


@lru_cache(maxsize=10_000)
def in_words(number: int, language: Language, ruleset: str = "") -> str:
    """A whole number by one of CLDR's rule sets, or as a plain cardinal where the language lacks that one."""
    assert language.rules is not None
    for name in (ruleset, language.wording.cardinal):
        if name in language.rules.rulesets:
            try:
                return language.rules.format_number(number, ruleset_names=[name]).text
            except RbnfError:
                continue
    try:
        return language.rules.format_number(number, FormatPurpose.CARDINAL).text
    except RbnfError:
        if number < 10:
            raise
        return one_by_one(str(number), language)  # It is larger than the language's rules go.


def ordinal(number: int, language: Language) -> str:
    assert language.rules is not None
    has_genders = "spellout-ordinal-masculine" in language.rules.rulesets
    return in_words(number, language, "spellout-ordinal-masculine" if has_genders else "spellout-ordinal")


def one_by_one(digits: str, language: Language) -> str:
    return language.space.join(in_words(int(digit), language) for digit in digits)


@cache
def number_pattern(language: Language) -> str:
    """A number as the language writes it, without a sign. It has no groups of its own."""
    decimal = re.escape(_decimal_mark(language))
    marks = {get_group_symbol(language.locale).replace("’", "'"), "\xa0", "\u202f", "\u2009"}
    if decimal == ",":
        marks |= {" ", "."}
    else:
        marks.add(",")
    grouped = [rf"[1-9]\d{{0,2}}(?:{re.escape(mark)}\d{{3}})+" for mark in sorted(marks)]
    grouped.append(r"[1-9]\d{0,2}(?: \d{3})* 000")  # In any language, since 000 is no number by itself.
    if decimal != ",":
        grouped.append(r"[1-9]\d?(?:,\d\d)+,\d{3}")  # India's lakhs and crores.
    whole = "|".join(rf"{pattern}(?!\d)" for pattern in grouped)
    # In "1,2,3" the commas make a list. A full stop is a decimal mark wherever it cannot be grouping.
    with_decimals = rf"(?<!\d{decimal})(?:{whole}|\d+)[{decimal}.]\d++(?!{decimal}\d)"
    return rf"(?<!\d)(?>{WITH_BOTH_MARKS}|{with_decimals}|{whole}|\d+)"


def value_of(written: str, language: Language) -> Decimal:
    """The value of a match of `number_pattern`. Zeros at the end of its decimals are kept."""
    whole, decimals = _split_decimals(written, language)
    digits = re.sub(r"\D", "", whole)
    return Decimal(f"{digits}.{decimals}" if decimals else digits)


def say_number(written: str, language: Language, noun: str = "") -> str:
    """A match of `number_pattern`, in the gender of the noun that it counts, if there is one."""
    whole, decimals = _split_decimals(written, language)
    digits = re.sub(r"\D", "", whole)
    max_digits = MAX_DIGITS_IN_NUMBER if digits == whole else MAX_DIGITS_IN_RULES
    if digits.startswith("0") or len(digits) > max_digits:
        words = one_by_one(digits, language)
    elif noun and not decimals:
        words = counting(int(digits), noun, language)
    else:
        words = in_words(int(digits), language)
    if not decimals:
        return words
    return language.space.join([words, _point(written[len(whole)], language), one_by_one(decimals, language)])


def counting(number: int, noun: str, language: Language) -> str:
    """A number as it stands before a noun: German's "ein Meter" and "eine Stunde", but "eins" alone."""
    gender = "masculine"
    if any(stem in noun.lower() for stem in language.wording.feminine):
        gender = "feminine"
    elif any(stem in noun.lower() for stem in language.wording.neuter):
        gender = "neuter"
    return in_words(number, language, f"spellout-cardinal-{gender}")


def say_fraction(written: str, language: Language) -> str | None:
    """A match of `FRACTION`, or None if it is not a proper fraction or the language has no words for it."""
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
    fraction = wording.fraction.format(numerator=counting(int(numerator), noun, language), denominator=noun)
    if not whole:
        return fraction
    if language.code == "en":
        fraction = re.sub("^one (?=half|third|quarter)", "a ", fraction)
    return wording.mixed.format(whole=in_words(int(whole), language), fraction=fraction)


def plain_digits(text: str, language: Language) -> str:
    """Any script's digits as 0 to 9, with the marks that go with those, and "2½" as "2 1/2"."""

    def with_slash(match: re.Match[str]) -> str:
        fraction = unicodedata.normalize("NFKC", match[2])
        return f"{match[1]} {fraction}".lstrip()

    text = re.sub(VULGAR_FRACTION, with_slash, text).replace("⁄", "/")
    text = re.sub(r"(?![0-9])[\d₀-₉]", lambda match: str(unicodedata.digit(match[0])), text)
    marks = {"٫": _decimal_mark(language), "٬": "\u202f", "．": ".", "：": ":", "／": "/"}
    return re.sub(rf"(?<=\d){any_of(marks)}(?=\d)", lambda match: marks[match[0]], text)


def expand_long_numbers(text: str, language: Language) -> str:
    """Those too long to be an amount of anything, which no other rule then has to reckon with."""

    def say(match: re.Match[str]) -> str | None:
        return say_number(match[0], language) if len(match[0]) > MAX_CHARACTERS_IN_AMOUNT else None

    return language.substitute(number_pattern(language), say, text)


def expand_signs(text: str, language: Language) -> str:
    """The dash of a range, and the minus sign. The numbers stay as digits, for the rules that follow."""
    if language.wording.to:
        between = language.space + language.wording.to + language.space
        text = re.sub(RANGE, lambda match: match[1] + between, text)
    minus = _minus(language)
    return re.sub(MINUS, lambda match: minus, text)


def expand_ordinals(text: str, language: Language) -> str:
    """Those with an ending, "2nd" or "1er", and those with a full stop, "der 3. Mann"."""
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
    """Every number that is left, and the marks between them."""
    wording = language.wording

    def say_series(match: re.Match[str]) -> str | None:
        if re.fullmatch(number_pattern(language), match[0]):
            return None
        between = language.space + _point(".", language) + language.space
        return between.join(say_number(part, language) for part in match[0].split("."))

    def say_bare_decimals(match: re.Match[str]) -> str:
        return _point(".", language) + language.space + one_by_one(match[1], language)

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
    """The word for a decimal mark, which is what CLDR's "zero point five" has besides its digits."""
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


@cache
def _minus(language: Language) -> str:
    """The word for a minus sign, with the space that follows it."""
    try:
        return in_words(-5, language).replace(in_words(5, language), "").strip() + language.space
    except RbnfError:
        return "-"
