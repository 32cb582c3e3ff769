"""Which scripts a text is in, and which a language is written in."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import regex
from babel.core import get_global
from babel.localedata import locale_identifiers

from audiotrain.text.language import any_of, language_named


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
