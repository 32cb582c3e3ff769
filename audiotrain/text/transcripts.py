"""From what people write to the symbols that a speech model reads, alike in training and in generating."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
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
    named = Counter(clip.tags.get("language") or clip.tags.get("locale") or "" for clip in clips)
    language = next((name for name, _ in named.most_common() if name), otherwise)
    return "en" if language.lower() == "english" else language


def to_symbols(texts: Sequence[str], language: str, phonemes: bool, cache: Path | None = None) -> list[str]:
    spelled = [spell_out(text, language) for text in texts]
    return [unicodedata.normalize("NFC", text) for text in phonemize(spelled, language, cache)] if phonemes else spelled


def split_text(text: str, most: int, level: int = 0) -> list[str]:
    """Pieces of at most `most` symbols that hold all of a text, cut at the best breaks there are."""
    if len(text) <= most or level == len(BREAKS):
        return [text]
    starts = sorted({0, len(text), *(match.end() for match in BREAKS[level].finditer(text))})
    # Pieces of even length, so that the last is not a stray word.
    target = len(text) / -(-len(text) // most)
    pieces, begin = [], 0
    for end, following in zip(starts[1:], [*starts[2:], None], strict=True):
        if following is None or end - begin >= target or len(text[begin:following].strip()) > most:
            pieces += split_text(text[begin:end].strip(), most, level + 1)
            begin = end
    return [piece for piece in pieces if piece]
