"""How English says its abbreviations, years, money, ordinals, decimals and times."""

import re
from functools import cache
from typing import NamedTuple

from unicode_rbnf import FormatPurpose, RbnfEngine


class Currency(NamedTuple):
    unit: str
    subunit: str
    subunits: str


CURRENCIES = {
    "$": Currency("dollar", "cent", "cents"),
    "€": Currency("euro", "cent", "cents"),
    "£": Currency("pound", "penny", "pence"),
}
# Only those with one reading. "St." and "No." are decided by what follows them.
ABBREVIATIONS = {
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

NUMBER_SIGN = re.compile(r"\b[Nn]o\. ?(?=\d)")
SAINT = re.compile(r"\bSt\.(?= [A-Z])")
ANY_ABBREVIATION = "|".join(map(re.escape, ABBREVIATIONS))
# Any of them with its full stop, and the commonest also without.
ABBREVIATION = re.compile(rf"\b({ANY_ABBREVIATION})\.|\b(mrs?|dr|vs)\b", re.IGNORECASE)
# 1100 to 1999 and 2010 to 2099, unless they are part of a price, a share, an ordinal or a longer number.
YEAR = re.compile(r"(?<![\d$€£.,])(1[1-9]\d\d|20[1-9]\d)(?![\d%]|[.,]\d|st|nd|rd|th)")
THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
MONEY = re.compile(r"([$€£])(\d+)(?:\.(\d+))?(?: (thousand|[mb]illion|trillion))?")
ORDINAL = re.compile(r"(?<!\d)(\d{1,12})(?:st|nd|rd|th)\b")
DECIMALS = re.compile(r"(?<=\d)\.(\d+)")
TIME = re.compile(r"\b(\d\d?):(\d\d)\b")
MINUS = re.compile(r"(?<![\w-])[-−](?=\d)")


def expand(text: str, years: bool) -> str:
    """Put words for all but plain numbers, which stay as digits. With `years`, 1440 is "fourteen forty"."""
    text = NUMBER_SIGN.sub("number ", text)
    text = SAINT.sub("saint", text)
    text = ABBREVIATION.sub(_say_abbreviation, text)
    if years:  # While the commas still tell 1,440 from 1440.
        text = YEAR.sub(_say_year, text)
    text = THOUSANDS_COMMA.sub("", text)
    text = MONEY.sub(_say_money, text)
    text = ORDINAL.sub(_say_ordinal, text)
    text = DECIMALS.sub(_say_decimals, text)
    text = TIME.sub(_say_time, text)
    text = MINUS.sub("minus ", text)
    return text.replace("%", " percent").replace("&", " and ")


def _say_abbreviation(match: re.Match[str]) -> str:
    abbreviation = match[1] or match[2]
    return ABBREVIATIONS[abbreviation.lower()]


def _say_year(match: re.Match[str]) -> str:
    return _number_rules().format_number(int(match[1]), FormatPurpose.YEAR).text


def _say_ordinal(match: re.Match[str]) -> str:
    return _number_rules().format_number(int(match[1]), FormatPurpose.ORDINAL).text


def _say_money(match: re.Match[str]) -> str:
    symbol, whole, decimals, scale = match.groups()
    currency = CURRENCIES[symbol]
    amount = f"{whole}.{decimals}" if decimals else whole
    if scale:
        return f"{amount} {scale} {currency.unit}s"
    if decimals and len(decimals) != 2:
        return f"{amount} {currency.unit}s"

    unit = currency.unit if whole == "1" else f"{currency.unit}s"
    cents = int(decimals or 0)
    if not cents:
        return f"{whole} {unit}"
    subunit = currency.subunit if cents == 1 else currency.subunits
    return f"{whole} {unit} {cents} {subunit}"


def _say_decimals(match: re.Match[str]) -> str:
    return " point " + " ".join(match[1])


def _say_time(match: re.Match[str]) -> str:
    hour = int(match[1])
    minutes = match[2]
    if minutes == "00":
        return f"{hour} o'clock"
    if minutes.startswith("0"):
        return f"{hour} oh {minutes[1]}"
    return f"{hour} {minutes}"


@cache
def _number_rules() -> RbnfEngine:
    return RbnfEngine.for_language("en")
