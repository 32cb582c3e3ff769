"""The text that was read aloud, as words that a transcript can be compared with."""

import re
import unicodedata
from bisect import bisect_right
from itertools import accumulate

from audiotrain.corpus.fields import clean
from audiotrain.text.spelling import spell_out

UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Han, where each character counts as a word.
# A word, with the marks that open and close it. French sets some of those apart with a space.
WORD = re.compile(
    r"""(?:«[ \u00a0\u202f]|[«„“"‘'(\[¿¡$£€「『（])*"""
    rf"(?:[{UNSPACED}]|[^\W_][^\s{UNSPACED}—「『（]*)"
    rf"(?:[^\w\s「『（]|[ \u00a0\u202f][!?;:»–—%&-](?!\w))*"
)
UNSPACED_END = re.compile(rf"[{UNSPACED}]\W*$")
# What is written and not read aloud, each with what takes its place, in order.
UNSPOKEN = [
    (re.compile(r"^\d+\n[\d:,.]+ --> .*|^[\w.-]+[|\t](?=\S)", re.MULTILINE), ""),  # A subtitle's times; a line's id.
    (re.compile(r"!\[[^\]]*\]\([^)]*\)|<!--.*?-->|</?[A-Za-z][^<>]*>", re.DOTALL), ""),  # Pictures and HTML.
    (re.compile(r"\[([^\]]*)\]\([^)]*\)"), r"\1"),  # A link.
    (re.compile(r" ?\[[^\]\n]*\]"), ""),  # A footnote's mark, or a direction.
    (re.compile(r"^ *(#+|>+) |[*_`]+", re.MULTILINE), ""),
    (re.compile(r"(?<=[^\W\d])-\n(?=[^\W\dA-Z])|\u00ad\n?"), ""),  # A word that is broken across lines.
]
LINE_END = re.compile(r" *\n(?=[^\Wa-z])")
LINE_END_FINALITY = 0.7
SENTENCE_END = re.compile(r"""[.!?…。！？।؟]["'”’“»)\]」』 ]*$""")
CLAUSE_END = re.compile(r"""[,;:–—，、；：،]["'”’“»)\] ]*$""")
PARAGRAPH_END = re.compile(r"[^\w\n]*\n\s*\n")


class Script:
    """Words are known by their indices. A `spelling` is letters alone, as `letters_of` gives them."""

    def __init__(self, text: str, language: str) -> None:
        self.language = language
        self._text = unicodedata.normalize("NFC", text)
        for pattern, replacement in UNSPOKEN:
            self._text = pattern.sub(replacement, self._text)
        self._words = list(WORD.finditer(self._text))
        spellings = [letters_of(word[0], language) for word in self._words]
        self.letters = "".join(spellings)
        self.offsets = [0, *accumulate(map(len, spellings))]  # Of each word in `letters`, and then their end.

    def __len__(self) -> int:
        return len(self._words)

    def spelling(self, first: int, stop: int) -> str:
        return self.letters[self.offsets[first] : self.offsets[stop]]

    def text(self, first: int, stop: int) -> str:
        """As it is written."""
        return clean(self._text[self._words[first].start() : self._words[stop - 1].end()])

    def word_at(self, letter: int) -> int:
        return min(bisect_right(self.offsets, letter) - 1, len(self))

    def finality(self, stop: int) -> float:
        """As `finality_of`, for the text before a word. A paragraph's end is a sentence's too."""
        if stop in (0, len(self)) or PARAGRAPH_END.match(self._text, self._words[stop - 1].end()):
            return 1.0
        word = self._words[stop - 1]
        ends_line = LINE_END.match(self._text, word.end())  # As in a list of prompts with no full stops.
        return max(finality_of(word[0]), LINE_END_FINALITY if ends_line else 0.0)


def finality_of(text: str) -> float:
    """1 for text that ends a sentence, a half for a clause, and else 0."""
    if SENTENCE_END.search(text):
        return 1.0
    return 0.5 if CLAUSE_END.search(text) else 0.0


def letters_of(text: str, language: str) -> str:
    """Without case, accents, marks or spaces, in all of which a recogniser differs from a script. Numbers are words."""
    spoken = [spell_out(word, language) if any(map(str.isdigit, word)) else word for word in text.split()]
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", "".join(spoken).casefold())))
