"""Text normalisation for speech: numbers, symbols, addresses and abbreviations become words."""

import re
import string
import unicodedata

from audiotrain.text import numbers, quantities
from audiotrain.text.language import Language, any_of, full_stop, language_named
from audiotrain.utils import console

TYPOGRAPHY = str.maketrans(
    {"‘": "'", "’": "'", "“": '"', "”": '"', "„": '"', "…": "...", "‑": "-", "％": "%", "￥": "¥", "～": "~"}
    | dict.fromkeys("\xad\u200b\ufeff")  # Soft hyphens and zero-width spaces.
    | {chr(ord(letter) + 0xFEE0): letter for letter in string.ascii_letters}  # Full-width letters.
)
SYMBOLS_IN_PROSE = r"[&@+=×÷±%]+"  # Others, such as "." and "/", are spoken only in addresses.


def normalise(text: str, language: str, digit_by_digit: bool = False, keep_case: bool = False) -> str:
    """Rewrite a text as the words to speak, in lower case. With `digit_by_digit`, 1440 is "one four four zero"."""
    known = language_named(language)
    text = unicodedata.normalize("NFC", text).translate(TYPOGRAPHY)
    text = known.rewrite(_expand_addresses(text, known))
    if known.code == "en":
        text = re.sub(ROMAN, _roman_in_digits, text)
    if any(map(str.isnumeric, text)):
        text = _expand_digits(text, known, digit_by_digit)
    text = _expand_abbreviations(text, known)
    names = known.wording.symbols
    text = known.substitute(SYMBOLS_IN_PROSE, lambda match: known.space.join(names.get(s, s) for s in match[0]), text)
    if not keep_case:
        text = known.lower(text)
    return unicodedata.normalize("NFC", " ".join(text.split()))


def _expand_digits(text: str, language: Language, digit_by_digit: bool) -> str:
    if language.rules is None:
        console.warn_once(f"there are no rules for numbers in language {language.code}, so digits stay as they are.")
        return text
    text = numbers.plain_digits(text, language)
    if digit_by_digit:
        text = numbers.expand_ordinals(text, language)
        return language.substitute(r"\d+", lambda match: numbers.digit_by_digit(match[0], language), text)
    # Each rule consumes the digits that it matches, so the more specific rules come first.
    for expand in (
        numbers.expand_long_numbers,
        quantities.expand_numeric_dates,
        _expand_phone_numbers,
        numbers.expand_signs,
        quantities.expand_times,
        quantities.expand_money,
        quantities.expand_decades,
        quantities.expand_units,
        quantities.expand_magnitudes,
        quantities.expand_days,
        numbers.expand_ordinals,
        quantities.expand_years,
        numbers.expand_numbers,
    ):
        text = expand(text, language)
    return text


# English only.
INITIALS = r"(?<![\w.])(?:[A-Za-z]\.){2,}(?!\w)"  # U.S.A.
NAME_INITIAL = r"(?<![\w.'])([A-HJ-Z])\.(?= [A-Z])"  # John F. Kennedy.
BEFORE_A_NAME = ("by", "with", "and", "to", "of", "from", "said", "met")
AMBIGUOUS_ABBREVIATIONS = ("gen", "rev", "col", "sen", "gov", "prof", "vol")  # Also words: "the next gen. Then".
# Acronyms that would be read as words once they are in lower case.
ACRONYMS = r"\b(?:US|USA|UK|EU|UN|UAE|AI|API|ID|IP|IQ|OS|CEO|CIA|FAQ|UFO|URL|USB|ATM|ETA|DIY|VIP)\b"
# After initials, these words start a sentence. Other capitalised words continue a name: "the U.S. Army".
SENTENCE_OPENER = (
    r"""\s+["(]?(?:The|Then|There|These|This|That|They|It|Its|I|We|You|He|She|His|Her|My|Our|An?|And|But|So|Now"""
    r"|If|In|On|At|As|For|After|When|What|Where|Why|How|Who|However|Is|Are|Do|Please|Next)\b"
)
STREET_OR_TITLE = r"\b(St|Dr)\b(\.?)"
AFTER_A_NAME = r"(?:[\w,] [A-Z][a-z]+|\d(?:st|nd|rd|th)) $"
BEFORE_ROMAN_CARDINAL = "War|Chapter|Part|Act|Scene|Book|Volume|Section|Phase|Type|Class|Level|Stage|Article|Bowl"
BEFORE_ROMAN_ORDINAL = (
    "Henry|Edward|George|Charles|James|William|Richard|Elizabeth|Louis|Philip|John|Paul|Leo|Pius|Benedict|Gregory"
    "|Alexander|Nicholas|Peter|Frederick|Napoleon|Wilhelm|Catherine|Ramses"
)
ROMAN = rf"\b({BEFORE_ROMAN_CARDINAL}|{BEFORE_ROMAN_ORDINAL}) (?=[IVX]+\b)(X{{0,3}})(IX|IV|V?I{{0,3}})\b"
ROMAN_UNITS = ["", "I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX"]


def _expand_abbreviations(text: str, language: Language) -> str:
    """Spell out abbreviations. An abbreviation's full stop is kept only if it also ends the sentence."""
    wording = language.wording
    readings = wording.leading | wording.closing

    def say(match: re.Match[str]) -> str:
        abbreviation = re.sub(r"\.\s", ".", language.lower(match[1]))
        if abbreviation not in readings:  # Matched only through Unicode case folding.
            return match[0]
        if match[1] in AMBIGUOUS_ABBREVIATIONS and language.code == "en" and full_stop(match):
            return match[0]
        ends_the_text = not match.string[match.end() :].strip()
        if abbreviation in wording.closing or ends_the_text:
            return readings[abbreviation] + full_stop(match)
        return readings[abbreviation]

    if language.code == "en":
        text = re.sub(STREET_OR_TITLE, _say_street_or_title, text)
    abbreviations = any_of(readings).replace(r"\.", r"\.\s?")
    text = language.substitute(rf"(?i)(?<![\w.'])({abbreviations})\.(?!\.)", say, text)
    if language.code == "en":
        text = re.sub(r"(?i)\b(?:mrs?|dr|vs|etc)\b", lambda match: readings.get(match[0].lower(), match[0]), text)
        text = re.sub(NAME_INITIAL, _say_name_initial, re.sub(INITIALS, _say_initials, text))
        if not text.isupper():
            text = re.sub(ACRONYMS, lambda match: " ".join(match[0]), text)
    return text


def _roman_in_digits(match: re.Match[str]) -> str:
    """Rewrite English "World War II" as "World War 2", and "Henry VIII" as "Henry the 8th"."""
    word, tens, units = match.groups()
    if len(tens + units) == 1 and word not in ("War", "Chapter", "Part", "Act"):
        return match[0]  # "John I know", "Type X".
    number = 10 * len(tens) + ROMAN_UNITS.index(units)
    return f"{word} {number}" if re.fullmatch(BEFORE_ROMAN_CARDINAL, word) else f"{word} the {number}th"


def _say_street_or_title(match: re.Match[str]) -> str:
    after = match.string[match.end() :]
    follows_a_name = re.search(AFTER_A_NAME, match.string[: match.start()][-40:])
    name_follows = re.match(" [A-Z]", after) and not re.match(SENTENCE_OPENER, after)
    if name_follows or (match[1] == "Dr" and not follows_a_name):
        return {"St": "saint", "Dr": "doctor"}[match[1]] + (match[2] if not after.strip() else "")
    return {"St": "street", "Dr": "drive"}[match[1]] + (match[2] and full_stop(match))


def _say_initials(match: re.Match[str]) -> str:
    after = match.string[match.end() :]
    ends_sentence = not after.strip("\"') \n") or re.match(SENTENCE_OPENER, after)
    return " ".join(match[0].replace(".", "")) + ("." if ends_sentence else "")


def _say_name_initial(match: re.Match[str]) -> str:
    """Drop the full stop after a lone capital, unless it ends a sentence: "plan B. Nobody"."""
    before = match.string[: match.start()][-40:].split()
    after = match.string[match.end() :]
    is_label = before and re.fullmatch("[a-z]+", before[-1]) and before[-1] not in BEFORE_A_NAME
    ends_sentence = (is_label or re.match(SENTENCE_OPENER, after)) and not re.match(r" [A-Z]\.", after)
    return match[0] if ends_sentence else match[1]


EMAIL = r"(?<![\w.+-])[A-Za-z0-9][A-Za-z0-9_.+-]*@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+"
# Without "www" or a scheme, only these endings count, since people omit the space after a full stop.
DOMAIN_ENDINGS = "com|org|net|edu|gov|info|io|ai|dev|app|eu|uk|cz|sk|pl|ru|fr|nl|ch|cn|jp|br|de"
DOMAIN_ENDINGS += "|txt|pdf|docx?|xlsx?|csv|json|html?|md|js|py|jpe?g|png|gif|wav|mp[34]|exe"  # For file names.
PATH = r"""(?:[/?#:](?:[!-~]*[A-Za-z0-9/])?(?<![?#:]))?"""
HOST = r"[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)*"
URL = rf"(?<![A-Za-z0-9.@-])(?:(?i:(?:https?|ftp)://|www\.){HOST}|{HOST}\.(?:{DOMAIN_ENDINGS})(?![A-Za-z0-9-])){PATH}"
SPELLED_BY_LETTER = "io|ai|eu|uk|ru|de|es|au|ca|[b-df-hj-np-tv-xz]{2,4}"  # Parts of an address.

INTERNATIONAL = r"\+\d{1,3}(?:[ .-]?\(\d{1,4}\))?(?:[ .-]?\d){6,12}"
NORTH_AMERICAN = r"(?:1[ .-])?(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4}"
WITH_TRUNK_ZERO = r"(?:0\d{1,4}[ ./-]|\(0\d{1,4}\) ?)\d{2,8}(?:[ .-]\d{2,8}){0,4}"
HYPHENATED = r"\d{1,4}(?:-\d{1,6}){2,}|\d{3}-(?!\d\d00)\d{4}"  # But 500-1000 is a range.
UNGROUPED = r"(?<![$€£])\d{10,12}(?<!000)(?![.,]\d)"
NATIONAL = rf"(?<!\d )(?:{NORTH_AMERICAN}|{WITH_TRUNK_ZERO}|{HYPHENATED}|{UNGROUPED})"
PHONE = rf"(?<!\d)(?<!\d[.,:])(?:{INTERNATIONAL}|{NATIONAL})(?!\d)"
MIN_PHONE_DIGITS = 7


def _expand_addresses(text: str, language: Language) -> str:
    """Spell out URLs and e-mail addresses as people read them: without the scheme, and with a word per symbol."""
    symbols = language.symbol_names

    def say_part(part: str) -> str:
        if part.isdigit() and language.rules:
            return (numbers.say_number if len(part) <= 2 else numbers.digit_by_digit)(part, language)
        if re.fullmatch(SPELLED_BY_LETTER, part):
            return " ".join(part)
        return symbols.get(part, part if part.isalnum() else "")

    def say(match: re.Match[str]) -> str:
        address = re.sub(r"^\w+://|/$", "", match[0].lower())
        return " ".join(say_part(part) for part in re.findall(r"[a-z]+|\d+|.", address))

    if not re.search(r"\w\.\w|://", text):
        return text
    return language.substitute(f"{EMAIL}|{URL}", say, text)


def _expand_phone_numbers(text: str, language: Language) -> str:
    """Spell out phone numbers digit by digit, with a pause between the groups."""

    def say(match: re.Match[str]) -> str | None:
        groups = re.findall(r"\d+", match[0])
        is_round = match[0].endswith(("000 000", "000.000"))
        if len("".join(groups)) < MIN_PHONE_DIGITS or is_round:
            return None
        words = ", ".join(numbers.digit_by_digit(group, language) for group in groups)
        return language.symbol_names["+"] + language.space + words if match[0].startswith("+") else words

    return language.substitute(PHONE, say, text)
