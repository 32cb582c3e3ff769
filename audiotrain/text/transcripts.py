"""From what people write to the symbols that a speech model reads, alike in training and in generating."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from audiotrain.corpus.clip import Clip
from audiotrain.text.phonemes import phonemize
from audiotrain.text.spelling import spell_out

# Where a long text may be cut, best first: sentences, clauses, words, and at last anywhere but before a mark.
BREAKS = [
    re.compile(r"""(?<=[.!?।؟])\s+|(?<=[.!?]["')])\s+|(?<=[。！？])"""),
    re.compile(r"(?<=[,;:،])\s+|(?<=[，；、])"),
    re.compile(r"\s+"),
    re.compile(r"(?<=.)(?=\w)"),
]


def language_of(clips: Sequence[Clip], otherwise: str = "en") -> str:
    """The commonest value of the clips' language or locale column."""
    stated = (clip.tags.get("language") or clip.tags.get("locale") for clip in clips)
    counts = Counter(language for language in stated if language)
    language = max(counts, key=lambda language: counts[language], default=otherwise)
    if language.lower() == "english":
        return "en"
    return language


def to_symbols(texts: Sequence[str], language: str, phonemes: bool, cache: Path | None = None) -> list[str]:
    """Each text spelled out, as letters or as phonemes."""
    spelled = [spell_out(text, language) for text in texts]
    if not phonemes:
        return spelled
    return [unicodedata.normalize("NFC", text) for text in phonemize(spelled, language, cache)]


def split_text(text: str, max_symbols: int, level: int = 0) -> list[str]:
    """Pieces of at most `max_symbols` that hold all of a text, cut at the best of `BREAKS[level:]` there are."""
    if len(text) <= max_symbols or level == len(BREAKS):
        return [text]
    # Pieces of even length, so that the last is not a stray word.
    fewest_pieces = math.ceil(len(text) / max_symbols)
    even_length = len(text) / fewest_pieces

    breaks = {match.end() for match in BREAKS[level].finditer(text)}
    ends = sorted((breaks - {0}) | {len(text)})
    spans = []
    start = 0
    for end, next_end in pairwise(ends):
        next_would_overflow = len(text[start:next_end].strip()) > max_symbols
        if end - start >= even_length or next_would_overflow:
            spans.append(text[start:end])
            start = end
    spans.append(text[start:])

    pieces = []
    for span in spans:
        pieces += split_text(span.strip(), max_symbols, level + 1)
    return [piece for piece in pieces if piece]
