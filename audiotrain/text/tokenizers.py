"""Tokenizers, which turn text into ids. They are small and picklable, so that loader workers can hold them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Protocol

import tokenizers

from audiotrain.corpus.clip_table import disk_cached

BYTES = 256  # The first ids stand for UTF-8 bytes. A vocabulary's ids follow them.
TEXTS_AT_ONCE = 10_000
# Splits at separators, because \w would cut words at combining marks.
WORD = re.compile(r"""[^\s,.;:!?()"/]+|\S""")


class Tokenizer(Protocol):
    def encode(self, text: str) -> list[int]:
        """The ids of a text. An empty text has none."""

    def unseen(self, text: str) -> list[str]:
        """The words or symbols of a text that are not in the vocabulary."""


def words(text: str) -> list[str]:
    """A text's words and punctuation marks, in lower case."""
    return WORD.findall(unicodedata.normalize("NFC", text.lower()))


class WordTokenizer:
    """One id for each word of the training captions. Other words fall back to their UTF-8 bytes."""

    def __init__(self, vocabulary: Sequence[str]) -> None:
        self.vocabulary = list(vocabulary)
        self._ids = {word: [BYTES + row] for row, word in enumerate(vocabulary)}

    @classmethod
    def fit(cls, texts: Iterable[str], max_words: int) -> "WordTokenizer":
        """Use the most frequent words. Ties are broken alphabetically, so the order of the texts does not matter."""
        return cls(_commonest_words(texts, max_words))

    def __len__(self) -> int:
        return BYTES + len(self.vocabulary)

    def encode(self, text: str) -> list[int]:
        return [id_ for word in words(text) for id_ in self._ids.get(word) or f" {word}".encode(errors="replace")]

    def unseen(self, text: str) -> list[str]:
        distinct = dict.fromkeys(words(text))
        return [word for word in distinct if word not in self._ids and any(map(str.isalnum, word))]


class CharacterTokenizer:
    """One id for each character or phoneme of the training transcripts. Others fall back to UTF-8 bytes."""

    def __init__(self, symbols: Sequence[str]) -> None:
        self.symbols = list(symbols)
        self._ids = {symbol: [BYTES + row] for row, symbol in enumerate(symbols)}

    def __len__(self) -> int:
        return BYTES + len(self.symbols)

    def encode(self, text: str) -> list[int]:
        symbols = unicodedata.normalize("NFC", text)
        return [id_ for symbol in symbols for id_ in self._ids.get(symbol) or symbol.encode(errors="replace")]

    def unseen(self, text: str) -> list[str]:
        distinct = dict.fromkeys(unicodedata.normalize("NFC", text))
        return [symbol for symbol in distinct if symbol not in self._ids]


class SubwordTokenizer:
    """A pretrained tokenizer, from the JSON that the `tokenizers` library writes."""

    def __init__(self, definition: str) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def encode(self, text: str) -> list[int]:
        if not text.strip():
            return []
        return self._tokenizer.encode(unicodedata.normalize("NFC", text)).ids

    def unseen(self, text: str) -> list[str]:
        unknown_id = self._tokenizer.token_to_id("<unk>")
        distinct = dict.fromkeys(text.split())
        return [word for word in distinct if unknown_id in self.encode(word)]


@disk_cached
def _commonest_words(texts: Iterable[str], most: int) -> list[str]:
    counts: Counter[str] = Counter()
    remaining = iter(texts)
    while batch := list(islice(remaining, TEXTS_AT_ONCE)):  # Several times as fast as one text at a time.
        counts.update(words(" ".join(batch)))
    return sorted(counts, key=lambda word: (-counts[word], word))[:most]
