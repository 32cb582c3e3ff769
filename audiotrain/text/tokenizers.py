"""Text to ids. Tokenizers are small and picklable, so loader workers can hold them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Protocol

import tokenizers

BYTES = 256
# By separators and not by \w, which would cut words at combining marks.
WORD = re.compile(r"""[^\s,.;:!?()"/]+|\S""")


class Tokenizer(Protocol):
    def encode(self, text: str) -> list[int]:
        """Ids for a text; none for an empty one."""

    def unseen(self, text: str) -> list[str]:
        """The words of a text that mean nothing to the model."""


def words(text: str) -> list[str]:
    return WORD.findall(unicodedata.normalize("NFC", text.lower()))


class WordTokenizer:
    """One id for each word of the training captions. Any other word is spelled in bytes, so nothing vanishes."""

    def __init__(self, vocabulary: Sequence[str]) -> None:
        self.vocabulary = list(vocabulary)
        self._ids = {word: BYTES + row for row, word in enumerate(vocabulary)}

    @classmethod
    def fit(cls, texts: Iterable[str], max_words: int) -> "WordTokenizer":
        counts: Counter[str] = Counter()
        remaining = iter(texts)
        while some := list(islice(remaining, 10_000)):  # Many at once is several times as fast.
            counts.update(words(" ".join(some)))
        return cls(sorted(counts, key=lambda word: (-counts[word], word))[:max_words])

    def __len__(self) -> int:
        return BYTES + len(self.vocabulary)

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for word in words(text):
            ids.extend([self._ids[word]] if word in self._ids else f" {word}".encode(errors="replace"))
        return ids

    def unseen(self, text: str) -> list[str]:
        return [word for word in dict.fromkeys(words(text)) if word not in self._ids and any(map(str.isalnum, word))]


class CharacterTokenizer:
    """One id for each character or phoneme of the training transcripts. Any other is spelled in bytes."""

    def __init__(self, symbols: Sequence[str]) -> None:
        self.symbols = list(symbols)
        self._ids = {symbol: BYTES + row for row, symbol in enumerate(symbols)}

    def __len__(self) -> int:
        return BYTES + len(self.symbols)

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for symbol in unicodedata.normalize("NFC", text):
            ids.extend([self._ids[symbol]] if symbol in self._ids else symbol.encode(errors="replace"))
        return ids

    def unseen(self, text: str) -> list[str]:
        return [symbol for symbol in dict.fromkeys(unicodedata.normalize("NFC", text)) if symbol not in self._ids]


class SubwordTokenizer:
    """A pretrained tokenizer, from the JSON that the `tokenizers` library writes."""

    def __init__(self, definition: str) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(unicodedata.normalize("NFC", text)).ids if text.strip() else []

    def unseen(self, text: str) -> list[str]:
        unknown = self._tokenizer.token_to_id("<unk>")
        return [word for word in dict.fromkeys(text.split()) if unknown in self.encode(word)]
