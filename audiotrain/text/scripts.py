"""What the script of some transcripts says about their language."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from babel.core import get_global

from audiotrain.text.language import ALIASES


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
}
KANA_SHARE = 0.1  # Of the Chinese characters. With as many kana, the text is Japanese.
LETTERS_TO_A_SYLLABLE = 3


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
    code = language.lower().replace("_", "-").partition("-")[0]
    likely = get_global("likely_subtags").get(ALIASES.get(code, code))
    return script.name == "Latin" or likely is None or likely.split("_")[1] in script.codes
