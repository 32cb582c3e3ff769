"""Writing text as it is said: numbers and abbreviations in words, in lower case. Nothing else is dropped."""

import re
import unicodedata
from functools import cache

from unicode_rbnf import FormatPurpose, RbnfEngine

from audiotrain import console

TYPOGRAPHY = str.maketrans({"‘": "'", "’": "'", "“": '"', "”": '"', "„": '"', "…": "..."})
# Only those with one reading. "St." and "No." are decided by what follows them.
ENGLISH_ABBREVIATIONS = {
    "mr": "mister",
    "mrs": "missus",
    "ms": "miz",
    "dr": "doctor",
    "prof": "professor",
    "jr": "junior",
    "sr": "senior",
    "capt": "captain",
    "lt": "lieutenant",
    "sgt": "sergeant",
    "col": "colonel",
    "mt": "mount",
    "gen": "general",
    "rev": "reverend",
    "ltd": "limited",
    "inc": "incorporated",
    "vs": "versus",
    "etc": "et cetera",
    "e.g": "for example",
    "i.e": "that is",
    "approx": "approximately",
    "dept": "department",
}
ABBREVIATION = re.compile(rf"\b({'|'.join(map(re.escape, ENGLISH_ABBREVIATIONS))})\.|\b(mrs?|dr|vs)\b", re.IGNORECASE)
CURRENCIES = {"$": ("dollar", "cent"), "€": ("euro", "cent"), "£": ("pound", "penny")}


def spell_out(text: str, language: str, digit_by_digit: bool = False) -> str:
    """Numbers follow Unicode's CLDR rules for the language. Abbreviations, money and ordinals are English only."""
    text = unicodedata.normalize("NFC", text).translate(TYPOGRAPHY)
    if re.match("en([-_]|$)", language):
        text = _english(text, digit_by_digit)
    if engine := re.search(r"\d", text) and _engine(language):
        text = re.sub(r"(?<=[^\W\d])(?=\d)|(?<=\d)(?=[^\W\d])", " ", text)
        text = re.sub(r"\d+", lambda digits: _number(engine, digits[0], digit_by_digit), text)
    return unicodedata.normalize("NFC", " ".join(text.lower().split()))


@cache
def _engine(language: str) -> RbnfEngine | None:
    try:
        return RbnfEngine.for_language(re.split("[-_]", language)[0])
    except ValueError:
        console.note(f"there are no rules for numbers in language {language}, so digits stay as they are.")
        return None


def _number(engine: RbnfEngine, digits: str, digit_by_digit: bool = False) -> str:
    if len(digits) > 1 and (digit_by_digit or int(digits[0]) == 0 or len(digits) > 12):
        return " ".join(_number(engine, digit) for digit in digits)
    return engine.format_number(int(digits)).text.replace("\xad", "")


def _english(text: str, digit_by_digit: bool) -> str:
    engine = _engine("en")
    assert engine

    def money(match: re.Match[str]) -> str:
        unit, small = CURRENCIES[match[1]]
        if match[4]:
            return f"{match[2]}{match[3] or ''} {match[4]} {unit}s"
        if match[3] and len(match[3]) != 3:
            return f"{match[2]}{match[3]} {unit}s"
        cents = int(match[3][1:]) if match[3] else 0
        rest = f" {cents} {small if cents == 1 else small.replace('penny', 'pence').replace('cent', 'cents')}"
        return f"{match[2]} {unit}{'s' * (match[2] != '1')}{rest * bool(cents)}"

    def formatted(purpose: FormatPurpose, digits: str) -> str:
        return engine.format_number(int(digits), purpose).text

    text = re.sub(r"\bSt\.(?= [A-Z])", "saint", re.sub(r"\b[Nn]o\. ?(?=\d)", "number ", text))
    text = ABBREVIATION.sub(lambda match: ENGLISH_ABBREVIATIONS[(match[1] or match[2]).lower()], text)
    if not digit_by_digit:
        year = r"(?<![\d$€£.,])(1[1-9]\d\d|20[1-9]\d)(?![\d%]|[.,]\d|st|nd|rd|th)"
        text = re.sub(year, lambda match: formatted(FormatPurpose.YEAR, match[1]), text)
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text)
    text = re.sub(r"([$€£])(\d+)(\.\d+)?(?: (thousand|[mb]illion|trillion))?", money, text)
    text = re.sub(r"(?<!\d)(\d{1,12})(st|nd|rd|th)\b", lambda match: formatted(FormatPurpose.ORDINAL, match[1]), text)
    text = re.sub(r"(?<=\d)\.(\d+)", lambda match: " point " + " ".join(match[1]), text)
    text = re.sub(
        r"\b(\d\d?):(\d\d)\b", lambda m: f"{int(m[1])} " + re.sub("^0", "oh ", m[2].replace("00", "o'clock")), text
    )
    text = re.sub(r"(?<![\w-])[-−](?=\d)", "minus ", text)
    return text.replace("%", " percent").replace("&", " and ")
