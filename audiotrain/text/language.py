"""What is known of a language: CLDR's data through Babel and unicode-rbnf, and `wording.toml` for what those lack."""

import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cache
from pathlib import Path

from babel import Locale, UnknownLocaleError
from unicode_rbnf import RbnfEngine

from audiotrain.utils.errors import UserError, suggest

# Codes of eSpeak and of data sets that CLDR files under another.
ALIASES = {"cmn": "zh", "jp": "ja", "cz": "cs"}
RULES_FILED_UNDER = {"nb": "no"}
UNSPACED = ("zh", "yue", "ja", "ko", "th", "lo", "km", "my")  # A number touches the words beside it.
DOTLESS_I = ("tr", "az")

Forms = Mapping[str, str]  # A word by CLDR's plural category: one, few, many, other.


@dataclass(frozen=True)
class Wording:
    """One language's table in `wording.toml`, which explains each key."""

    rewrites: dict[str, str] = field(default_factory=dict)
    leading: dict[str, str] = field(default_factory=dict)
    closing: dict[str, str] = field(default_factory=dict)
    symbols: dict[str, str] = field(default_factory=dict)
    rules: dict[str, dict[str, str]] = field(default_factory=dict)
    cardinal: str = ""
    point: str = ""
    to: str = ""
    ratio: str = ""
    per: str = ""
    of: str = ""
    ordinal_endings: dict[str, str] = field(default_factory=dict)
    ordinal_after: dict[str, str] = field(default_factory=dict)
    dotted_ordinals: bool = False
    fraction: str = "{numerator} {denominator}"
    mixed: str = "{whole} {fraction}"
    denominators: dict[str, Forms] = field(default_factory=dict)
    feminine: list[str] = field(default_factory=list)
    neuter: list[str] = field(default_factory=list)
    units: dict[str, str] = field(default_factory=dict)
    words_like_units: list[str] = field(default_factory=list)
    currencies: dict[str, Forms] = field(default_factory=dict)
    subunits: dict[str, Forms] = field(default_factory=dict)
    time: str = "{hours} {minutes}"
    full_hour: str = "{hours}"
    with_seconds: str = "{time} {seconds}"
    time_suffix: str = ""
    day: str = ""
    first_day: str = ""
    year: str = "spellout-numbering-year"
    year_suffix: str = ""


@dataclass(frozen=True, eq=False)
class Language:
    code: str  # Without the region.
    locale: Locale
    rules: RbnfEngine | None  # For numbers.
    wording: Wording

    @property
    def space(self) -> str:
        return "" if self.code in UNSPACED else " "

    def lower(self, text: str) -> str:
        if self.code in DOTLESS_I:
            text = text.replace("I", "ı")
        return text.replace("İ", "i").lower()  # Python would keep its dot as a mark of its own.

    def rewrite(self, text: str) -> str:
        for pattern, replacement in self.wording.rewrites.items():
            text = re.sub(pattern, replacement, text)
        return text

    def form(self, forms: Forms, count: Decimal | int) -> str:
        """The form of a word that follows a count."""
        return forms.get(self.locale.plural_form(count), forms["other"])

    def substitute(self, pattern: str, say: Callable[[re.Match[str]], str | None], text: str) -> str:
        """As `re.sub`, but the words are kept apart from their neighbours, and None leaves a match as it is."""

        def replace(match: re.Match[str]) -> str:
            words = say(match)
            if words is None:
                return match[0]
            if text[match.start() - 1 : match.start()].isalnum():
                words = self.space + words
            if text[match.end() : match.end() + 1].isalnum():
                words += self.space
            return words

        return re.sub(pattern, replace, text)


def check_language(name: str) -> None:
    """Refuse what is neither a known language nor shaped like the code of one, since it is likely misspelt."""
    if _locale_of(name) or re.fullmatch(r"[a-z]{2,3}([-_]\w+)*", name.lower()):
        return
    names = Locale("en").languages.values()
    raise UserError(
        f"There is no language {name}.{suggest(name.title(), names)} Set speech.language to a code such as en."
    )


@cache
def language_named(name: str) -> Language:
    """By a code such as `pt_BR`, `pt-br` or `ces`, or by its English name. One that CLDR lacks has no rules."""
    locale = _locale_of(name)
    if locale is None:
        return Language(name.lower(), Locale("en"), None, Wording())
    wording = wording_of(locale.language)
    return Language(locale.language, locale, _number_rules(locale, wording), wording)


@cache
def wording_of(code: str) -> Wording:
    tables = tomllib.loads(Path(__file__).with_name("wording.toml").read_text(encoding="utf-8"))
    return Wording(**tables.get(RULES_FILED_UNDER.get(code, code), {}))


def any_of(words: Mapping[str, object] | list[str]) -> str:
    """A pattern for the longest of these words that matches. With no words, it never matches."""
    longest_first = sorted(words, key=len, reverse=True)
    return "(?:" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")"


def _locale_of(name: str) -> Locale | None:
    code, *variety = re.split("[-_]", name.strip().lower())
    codes_by_name = {english.lower(): code for code, english in Locale("en").languages.items()}
    code = ALIASES.get(code, code)
    for identifier in ("_".join([code, *variety]), code, codes_by_name.get(code, code)):
        try:
            return Locale.parse(identifier)
        except (UnknownLocaleError, ValueError):
            continue
    return None


def _number_rules(locale: Locale, wording: Wording) -> RbnfEngine | None:
    code = RULES_FILED_UNDER.get(locale.language, locale.language)
    supported = RbnfEngine.get_supported_languages()
    for name in (f"{code}_{locale.territory}", f"{code}_{locale.script}", code):
        if name not in supported:
            continue
        rules = RbnfEngine.for_language(name)
        if "spellout-numbering" not in rules.rulesets:  # The region only has a few rules of its own.
            continue
        for ruleset, texts in wording.rules.items():
            for value, text in texts.items():
                rules.add_rule(value, text, ruleset)
        return rules
    return None
