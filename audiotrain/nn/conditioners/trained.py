"""Small text encoders that train with the model."""

import unicodedata
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, Self

import torch
from torch import Tensor, nn

from audiotrain.corpus.clip_table import disk_cached
from audiotrain.nn.conditioners.text_encoder import TextEncoder
from audiotrain.nn.config import TransformerConfig
from audiotrain.nn.transformer import Transformer
from audiotrain.text.tokenizers import BYTES, CharacterTokenizer, WordTokenizer

MAX_NEW_WORDS = 8192
BASE_LETTER_SHARE = 0.8  # Of a new accented letter's embedding. The rest is random.


class TrainedEncoder(TextEncoder):
    """An embedding for each of `tokens` ids, and a bidirectional transformer."""

    def __init__(self, tokens: int, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.dim = config.dim
        self.embedding = nn.Embedding(tokens, config.dim)
        self.transformer = Transformer(config, cross_attention=False)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.transformer(self.embedding(ids), mask=mask)

    @torch.no_grad()
    def _add_embeddings(self, known: list[str], added: list[str]) -> None:
        """New rows are random, except that an accented letter starts near its base letter: č near c."""
        rows = torch.randn(len(added), self.dim)
        for row, entry in zip(rows, added, strict=True):
            base_letter = unicodedata.normalize("NFD", entry)[0]
            if len(entry) == 1 and base_letter in known:
                base_row = self.embedding.weight[BYTES + known.index(base_letter)]
                row.lerp_(base_row, BASE_LETTER_SHARE)
        table = torch.cat([self.embedding.weight, rows])
        self.embedding = nn.Embedding.from_pretrained(table, freeze=False)


class BuiltinEncoder(TrainedEncoder):
    """For captions, word by word."""

    kind = "builtin"
    builds_on_meta = True
    tokenizer: WordTokenizer

    def __init__(self, vocabulary: list[str], **transformer: Any) -> None:
        tokenizer = WordTokenizer(vocabulary)
        super().__init__(len(tokenizer), TransformerConfig(**transformer))
        self.tokenizer = tokenizer

    @classmethod
    def for_captions(cls, captions: Iterable[str], max_words: int, **transformer: Any) -> Self:
        tokenizer = WordTokenizer.fit(captions, max_words)
        return cls(tokenizer.vocabulary, **transformer)

    def grow(self, texts: Iterable[str]) -> list[str]:
        known = self.tokenizer.vocabulary
        known_set = set(known)
        commonest = WordTokenizer.fit(texts, MAX_NEW_WORDS).vocabulary
        added = [word for word in commonest if word not in known_set]
        self.tokenizer = WordTokenizer(known + added)
        self._add_embeddings(known, added)
        return added

    def settings(self) -> dict[str, Any]:
        return super().settings() | asdict(self.config) | {"vocabulary": self.tokenizer.vocabulary}


class TranscriptEncoder(TrainedEncoder):
    """For speech, symbol by symbol."""

    kind = "transcript"
    builds_on_meta = True
    tokenizer: CharacterTokenizer
    max_tokens = None  # Audio under a cut transcript would teach the model to make up words.
    label_place = "sum"  # A voice belongs to every frame, not to a place in the text.

    def __init__(self, symbols: list[str], **transformer: Any) -> None:
        tokenizer = CharacterTokenizer(symbols)
        super().__init__(len(tokenizer), TransformerConfig(**transformer))
        self.tokenizer = tokenizer

    @classmethod
    def for_captions(cls, captions: Iterable[str], **transformer: Any) -> Self:
        return cls(_symbols_in(captions), rotary=True, **transformer)

    def grow(self, texts: Iterable[str]) -> list[str]:
        known = self.tokenizer.symbols
        added = sorted(set(_symbols_in(texts)) - set(known))
        self.tokenizer = CharacterTokenizer(known + added)
        self._add_embeddings(known, added)
        return added

    def settings(self) -> dict[str, Any]:
        return super().settings() | asdict(self.config) | {"symbols": self.tokenizer.symbols}


@disk_cached
def _symbols_in(texts: Iterable[str]) -> list[str]:
    symbols: set[str] = set()
    for text in texts:
        symbols.update(text)
    return sorted(symbols)
