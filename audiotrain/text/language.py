"""What is known of a language: CLDR's data through Babel and unicode-rbnf, and `wording.toml` for what those lack."""

import re
import tomllib
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import NamedTuple

import regex
from babel import Locale, UnknownLocaleError
from babel.core import get_global
from babel.localedata import locale_identifiers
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


def full_stop(match: re.Match[str]) -> str:
    """For a match that took an abbreviation's full stop: "." if the text ends there or a capital follows, else ""."""
    following = re.match(r"""["')\]]*(?:\s*$|\s+["'(¿¡«]*(\S))""", match.string[match.end() :])
    if following is None:
        return ""
    first = following[1] or ""
    goes_on = first.islower() or first.isdigit() or (first.isascii() and first and not first.isalpha())
    return "" if goes_on else "."


class Script(NamedTuple):
    name: str
    codes: tuple[str, ...]  # CLDR's.
    language: str | None = None  # Where nearly all that is written in it is in one.


# By the first word of a letter's name in Unicode.
SCRIPTS = {
    "LATIN": Script("Latin", ("Latn",)),
    "CYRILLIC": Script("Cyrillic", ("Cyrl",)),
    "ARABIC": Script("Arabic", ("Arab",)),
    "DEVANAGARI": Script("Devanagari", ("Deva",)),
    "BENGALI": Script("Bengali", ("Beng",)),
    "ETHIOPIC": Script("Ethiopic", ("Ethi",)),
    "CJK": Script("Chinese", ("Hans", "Hant", "Jpan", "Kore"), "zh"),
    "HIRAGANA": Script("Japanese", ("Jpan",), "ja"),
    "KATAKANA": Script("Japanese", ("Jpan",), "ja"),
    "HANGUL": Script("Korean", ("Kore",), "ko"),
    "GREEK": Script("Greek", ("Grek",), "el"),
    "HEBREW": Script("Hebrew", ("Hebr",), "he"),
    "THAI": Script("Thai", ("Thai",), "th"),
    "GEORGIAN": Script("Georgian", ("Geor",), "ka"),
    "ARMENIAN": Script("Armenian", ("Armn",), "hy"),
    "TAMIL": Script("Tamil", ("Taml",), "ta"),
    "TELUGU": Script("Telugu", ("Telu",), "te"),
    "KANNADA": Script("Kannada", ("Knda",), "kn"),
    "MALAYALAM": Script("Malayalam", ("Mlym",), "ml"),
    "GUJARATI": Script("Gujarati", ("Gujr",), "gu"),
    "GURMUKHI": Script("Gurmukhi", ("Guru",)),
    "ORIYA": Script("Odia", ("Orya",)),
    "SINHALA": Script("Sinhala", ("Sinh",)),
    "MYANMAR": Script("Myanmar", ("Mymr",)),
    "KHMER": Script("Khmer", ("Khmr",)),
    "LAO": Script("Lao", ("Laoo",)),
    "TIBETAN": Script("Tibetan", ("Tibt",)),
}
KANA_SHARE = 0.1  # Of the Chinese characters. With as many kana, the text is Japanese.
LETTERS_TO_A_SYLLABLE = 3
# The writing systems of CLDR that Unicode has no single script for.
UNICODE_SCRIPTS = {
    "Hans": ("Hani", "Bopo"),
    "Hant": ("Hani", "Bopo"),
    "Jpan": ("Hani", "Hira", "Kana"),
    "Kore": ("Hang", "Hani"),
}
NON_LATIN_WORD = regex.compile(r"(?:[\p{L}--\p{sc=Latn}--\p{sc=Zyyy}][\p{M}ー]*)+", regex.V1)
GREEK_SYMBOLS = regex.compile(r"[α-ωϑϕϵ]{1,2}(?:\W+[α-ωϑϕϵ]{1,2})*", regex.IGNORECASE)  # As in "Δt = 2πr".


def script_of(texts: Iterable[str]) -> Script | None:
    """The script that most of the texts are written in, if it is a known one."""
    letters: Counter[Script] = Counter()
    for character, times in Counter("".join(texts)).items():
        script = SCRIPTS.get(unicodedata.name(character, "?").split()[0])
        if script and character.isalpha():
            is_syllable = unicodedata.east_asian_width(character) == "W"
            letters[script] += times * (LETTERS_TO_A_SYLLABLE if is_syllable else 1)
    if letters[SCRIPTS["HIRAGANA"]] > KANA_SHARE * letters[SCRIPTS["CJK"]]:
        letters[SCRIPTS["HIRAGANA"]] += letters.pop(SCRIPTS["CJK"], 0)
    return max(letters, key=letters.__getitem__, default=None)


def is_written_in(language: str, script: Script) -> bool:
    """Any language may be romanised, and one that CLDR does not know may be in any script."""
    codes = scripts_of_language(language)
    return script.name == "Latin" or not codes or not set(codes).isdisjoint(script.codes)


@cache
def scripts_of_language(language: str) -> tuple[str, ...]:
    """CLDR's codes of the scripts that a language is written in, the usual one first. Empty if it is unknown."""
    code = language_named(language).code
    likely = get_global("likely_subtags").get(code)
    if likely is None:
        return ()
    locales = [likely, *sorted(name for name in locale_identifiers() if name.startswith(f"{code}_"))]
    parts = (locale.split("_")[1] for locale in locales)
    return tuple(dict.fromkeys(part for part in parts if len(part) == 4))


def non_latin_words(text: str) -> list[str]:
    """Greek letters that stand alone, as in a formula, are left out: their names are how they are read."""
    return [word for word in NON_LATIN_WORD.findall(text) if not GREEK_SYMBOLS.fullmatch(word)]


def foreign_letters(text: str, language: str) -> list[str]:
    """The letters that are neither Latin nor in one of the language's scripts."""
    return regex.findall(_foreign_letter(language), text, regex.V1)


def foreign_passages(text: str, language: str, lexicon: Iterable[str] = ()) -> list[regex.Match[str]]:
    """The runs of words in foreign letters, apart from Greek symbols and the words of a lexicon."""
    if not foreign_letters(text, language):
        return []
    entry = any_of([written for written in lexicon if foreign_letters(written, language)])
    word = rf"(?:(?!(?i:{entry})){_foreign_letter(language)}\p{{M}}*)+"
    matches = regex.finditer(rf"(?i:{entry})|({word}(?:[\s\p{{P}}\p{{Cf}}]+{word})*)", text, regex.V1)
    return [match for match in matches if match[1] and not GREEK_SYMBOLS.fullmatch(match[1])]


@cache
def _foreign_letter(language: str) -> str:
    """A pattern. Zyyy is the letters that all scripts share, such as the µ of a unit."""
    codes = scripts_of_language(language)
    if not codes:
        return "(?!)"
    scripts = ["Latn", "Zyyy", *(script for code in codes for script in UNICODE_SCRIPTS.get(code, [code]))]
    return r"[\p{L}--[ʰ-˿]" + "".join(rf"--\p{{scx={script}}}" for script in scripts) + "]"
