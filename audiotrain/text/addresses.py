"""Web and e-mail addresses, and phone numbers."""

import re

from audiotrain.text.language import Language, wording_of
from audiotrain.text.numbers import one_by_one, say_number

EMAIL = r"(?<![\w.+-])[A-Za-z0-9][A-Za-z0-9_.+-]*@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+"
# Without "www" or a scheme, only endings that are no words, since people forget the space after a full stop.
ENDINGS = "com|org|net|edu|gov|info|io|ai|dev|app|eu|uk|cz|sk|pl|ru|fr|nl|ch|cn|jp|br|de"
ENDINGS += "|txt|pdf|docx?|xlsx?|csv|json|html?|md|js|py|jpe?g|png|gif|wav|mp[34]|exe"  # Files are said the same way.
PATH = r"""(?:[/?#:](?:[!-~]*[A-Za-z0-9/])?(?<![?#:]))?"""
HOST = r"[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)*"
URL = rf"(?<![A-Za-z0-9.@-])(?:(?i:(?:https?|ftp)://|www\.){HOST}|{HOST}\.(?:{ENDINGS})(?![A-Za-z0-9-])){PATH}"
SPELLED = "io|ai|eu|uk|ru|de|es|au|ca|[b-df-hj-np-tv-xz]{2,4}"  # The parts that are said letter by letter.

INTERNATIONAL = r"\+\d{1,3}(?:[ .-]?\(\d{1,4}\))?(?:[ .-]?\d){6,12}"
NORTH_AMERICAN = r"(?:1[ .-])?(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4}"
WITH_TRUNK_ZERO = r"(?:0\d{1,4}[ ./-]|\(0\d{1,4}\) ?)\d{2,8}(?:[ .-]\d{2,8}){0,4}"
HYPHENATED = r"\d{1,4}(?:-\d{1,6}){2,}|\d{3}-(?!\d\d00)\d{4}"  # But 500-1000 is a range.
UNGROUPED = r"(?<![$€£])\d{10,12}(?<!000)(?![.,]\d)"
NATIONAL = rf"(?<!\d )(?:{NORTH_AMERICAN}|{WITH_TRUNK_ZERO}|{HYPHENATED}|{UNGROUPED})"
PHONE = rf"(?<!\d)(?<!\d[.,:])(?:{INTERNATIONAL}|{NATIONAL})(?!\d)"
MIN_PHONE_DIGITS = 7


def expand_addresses(text: str, language: Language) -> str:
    """As people read them out: without the scheme, and with a word for each mark."""
    symbols = _symbol_names(language)

    def say_part(part: str) -> str:
        if part.isdigit() and language.rules:
            return say_number(part, language) if len(part) <= 2 else one_by_one(part, language)
        if re.fullmatch(SPELLED, part):
            return " ".join(part)
        return symbols.get(part, part if part.isalnum() else "")

    def say(match: re.Match[str]) -> str:
        address = re.sub(r"^\w+://|/$", "", match[0].lower())
        return " ".join(say_part(part) for part in re.findall(r"[a-z]+|\d+|.", address))

    if not re.search(r"\w\.\w|://", text):
        return text
    return language.substitute(f"{EMAIL}|{URL}", say, text)


def expand_phone_numbers(text: str, language: Language) -> str:
    """Digit by digit, with a pause between the groups."""

    def say(match: re.Match[str]) -> str | None:
        groups = re.findall(r"\d+", match[0])
        is_round = match[0].endswith(("000 000", "000.000"))
        if len("".join(groups)) < MIN_PHONE_DIGITS or is_round:
            return None
        words = ", ".join(one_by_one(group, language) for group in groups)
        if match[0].startswith("+"):
            return _symbol_names(language)["+"] + language.space + words
        return words

    return language.substitute(PHONE, say, text)


def _symbol_names(language: Language) -> dict[str, str]:
    """Where a language's own names are not known, it borrows the English ones."""
    return wording_of("en").symbols | language.wording.symbols
