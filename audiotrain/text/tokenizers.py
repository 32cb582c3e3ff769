"""Text to ids. Tokenizers are small and picklable, so loader workers can hold them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Protocol

import tokenizers

from audiotrain.corpus.clip_table import disk_cached

BYTES = 256  # The first ids are the bytes of UTF-8, and a vocabulary's follow them.
TEXTS_AT_ONCE = 10_000
# By separators and not by \w, which would cut words at combining marks.
WORD = re.compile(r"""[^\s,.;:!?()"/]+|\S""")


class Tokenizer(Protocol):
    def encode(self, text: str) -> list[int]:
        """Ids for a text; none for an empty one."""

    def unseen(self, text: str) -> list[str]:
        """The words of a text that mean nothing to the model."""


def words(text: str) -> list[str]:
    """A text's words and punctuation marks, in lower case."""
    return WORD.findall(unicodedata.normalize("NFC", text.lower()))


class WordTokenizer:
    """One id for each word of the training captions. Any other word is spelled in bytes, so nothing vanishes."""

    def __init__(self, vocabulary: Sequence[str]) -> None:
        self.vocabulary = list(vocabulary)
        self._ids = {word: BYTES + row for row, word in enumerate(vocabulary)}

    @classmethod
    def fit(cls, texts: Iterable[str], max_words: int) -> "WordTokenizer":
        """A tokenizer of the commonest words. Ties go by the alphabet, so the order of the texts does not matter."""
        return cls(_commonest_words(texts, max_words))

    def __len__(self) -> int:
        return BYTES + len(self.vocabulary)

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for word in words(text):
            if word in self._ids:
                ids.append(self._ids[word])
            else:
                ids.extend(f" {word}".encode(errors="replace"))
        return ids

    def unseen(self, text: str) -> list[str]:
        distinct = dict.fromkeys(words(text))
        return [word for word in distinct if word not in self._ids and not _is_punctuation(word)]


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
            if symbol in self._ids:
                ids.append(self._ids[symbol])
            else:
                ids.extend(symbol.encode(errors="replace"))
        return ids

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
    for batch in _batches(texts):  # Many at once is several times as fast.
        counts.update(words(" ".join(batch)))
    return sorted(counts, key=lambda word: (-counts[word], word))[:most]


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    remaining = iter(texts)
    while True:
        batch = list(islice(remaining, TEXTS_AT_ONCE))
        if not batch:
            return
        yield batch


def _is_punctuation(word: str) -> bool:
    return not any(character.isalnum() for character in word)
