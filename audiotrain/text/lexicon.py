"""A user's own pronunciations: for each written word or phrase, a respelling or IPA between slashes."""

import re
import unicodedata
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from audiotrain.text.language import Language, language_named
from audiotrain.text.spelling import TYPOGRAPHY, spell_out
from audiotrain.utils.errors import UserError, listing

Lexicon = dict[str, str]

MAX_INITIALS = 3  # An entry of so few capitals, such as US or WHO, does not match the ordinary word.
# While a text is spelled out, one character of a private-use plane holds the place of each entry.
FIRST_PLACEHOLDER = 0x100000
PLACEHOLDER = re.compile("([\U00100000-\U0010fffd])")
# What an entry must not touch. Chinese, Japanese, Korean and Thai words run on without a space.
UNSPACED_SCRIPTS = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
TOKEN = re.compile(rf"(?:[^\W{UNSPACED_SCRIPTS}]|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff])+|\s+|.")
IPA_ONLY = re.compile("[ɐ-ʯˈˌː]")
ALPHABETS_WITH_IPA_LETTERS = ("az", "ak", "bm", "ee", "ff", "ha", "ln")


class Spoken(NamedTuple):
    """A stretch of a text: words that are spelled out, or an entry's IPA."""

    text: str
    is_ipa: bool = False


def merged(base: Mapping[str, str], added: Mapping[str, str]) -> Lexicon:
    """Both lexicons. A word that is in both, in whatever case, is said as `added` has it."""
    overridden = {written.casefold() for written in added}
    kept = {written: said for written, said in base.items() if written.casefold() not in overridden}
    return kept | dict(added)


def refuse_ipa(lexicon: Mapping[str, str], language: str) -> None:
    """For a voice that reads letters."""
    known = language_named(language)
    words = [written for written, said in lexicon.items() if _is_ipa(said, known)]
    if words:
        raise UserError(
            f"The lexicon gives IPA for {listing(words)}, but this voice reads letters. "
            "Respell those words, or train with speech.phonemes=true."
        )


class Speller:
    """Spells out texts, with a lexicon's entries in place of their words."""

    def __init__(self, language: str, lexicon: Mapping[str, str], keep_case: bool = False) -> None:
        self._spell_out = partial(spell_out, language=language, keep_case=keep_case)
        self._language = language_named(language)
        self._exact = {_normalised(written): said for written, said in lexicon.items()}
        self._any_case = {}
        for written, said in self._exact.items():
            is_initials = written.isupper() and written.isalpha() and len(written) <= MAX_INITIALS
            if written.islower() or not (is_initials or self._language.lower(written) in self._exact):
                self._any_case[self._language.lower(written)] = said
        self._max_tokens = max((len(TOKEN.findall(written)) for written in self._exact), default=0)

    def __call__(self, text: str) -> list[Spoken]:
        """The text in stretches, of which no two in a row are words."""
        if not self._exact:
            return [Spoken(self._spell_out(text))]
        entries: list[str] = []
        # First as written, so that "AT&T" is found, and then as said, so that "zero" is found in "0".
        marked = self._mark_entries(_normalised(PLACEHOLDER.sub("", text)), entries)
        marked = self._mark_entries(self._spell_out(marked), entries)

        stretches = [Spoken("")]
        for part in PLACEHOLDER.split(marked):
            if PLACEHOLDER.fullmatch(part):
                said = entries[ord(part) - FIRST_PLACEHOLDER]
                if _is_ipa(said, self._language):
                    stretches += [Spoken(said.strip("/"), is_ipa=True), Spoken("")]
                    continue
                part = self._spell_out(said)
            stretches[-1] = Spoken(stretches[-1].text + part)
        return stretches

    def _mark_entries(self, text: str, entries: list[str]) -> str:
        """The text with a placeholder for each entry in it, the longest first. `entries` gains what they say."""
        tokens = TOKEN.findall(text)
        marked = []
        start = 0
        while start < len(tokens):
            end, said = self._longest_entry(tokens, start)
            if said is None:
                marked.append(tokens[start])
            else:
                if said not in entries:
                    entries.append(said)
                marked.append(chr(FIRST_PLACEHOLDER + entries.index(said)))
                if _joins_a_sign(tokens, start - 1):
                    marked[-1] = " " + marked[-1]
                if _joins_a_sign(tokens, end):
                    marked[-1] += " "
            start = end
        return "".join(marked)

    def _longest_entry(self, tokens: list[str], start: int) -> tuple[int, str | None]:
        """Where the longest entry that starts at a token ends, and what it says."""
        if start >= 2 and tokens[start - 1] == "'" and tokens[start] in ("s", "t", "d", "m", "ll", "re", "ve"):
            return start + 1, None
        for end in range(min(start + self._max_tokens, len(tokens)), start, -1):
            written = "".join(tokens[start:end])
            said = self._exact.get(written) or self._any_case.get(self._language.lower(written))
            if said and tokens[end : end + 2] != ["'", "t"]:  # "Don" is not in "don't".
                return end, said
        return start + 1, None


def _joins_a_sign(tokens: list[str], index: int) -> bool:
    """Whether a token beside an entry is a word that the entry would run into, as the 5 would in "#5"."""
    return 0 <= index < len(tokens) and re.match(rf"[^\W{UNSPACED_SCRIPTS}]", tokens[index]) is not None


def _normalised(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).translate(TYPOGRAPHY).split())


def _is_ipa(said: str, language: Language) -> bool:
    if len(said) > 2 and said.startswith("/") and said.endswith("/"):
        return True
    return IPA_ONLY.search(said) is not None and language.code not in ALPHABETS_WITH_IPA_LETTERS
