"""Encoding phones by their neighbours alone, so that a sentence of any length is like those of training."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain.nn.conditioners.text_encoder import TextEncoder
from audiotrain.text.phones import FEATURE_SIZES, LETTERS, TRAITS, PhoneTokenizer, phone_symbols, traits_of

TAPS = 3
SYMBOL_STD = 0.5
FEATURE_STD = 0.2  # A phone's symbol starts out mattering more than its place.


class ConvolutionBlock(nn.Module):
    """A residual convolution. It is a matrix over neighbours side by side, which suits both Muon and a CPU."""

    def __init__(self, dim: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.up = nn.Linear(TAPS * dim, 2 * dim)
        self.down = nn.Linear(2 * dim, dim)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """[B, T, D]. Where `mask`, [B, T], is False, a neighbour sees what it would past the end."""
        steps = x.shape[1]
        padded = F.pad(self.norm(x) * mask[..., None], (0, 0, TAPS // 2, TAPS // 2))
        neighbours = torch.cat([padded[:, tap : tap + steps] for tap in range(TAPS)], 2)
        return x + self.dropout(self.down(F.gelu(self.up(neighbours))))


class Convolutions(nn.Module):
    def __init__(self, dim: int, num_layers: int, dropout: float) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(ConvolutionBlock(dim, dropout) for _ in range(num_layers))
        self.norm = nn.LayerNorm(dim)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, mask)
        return self.norm(x)


class PhoneEncoder(TextEncoder):
    """For an `AlignedConditioner`, which spreads its states over the frames."""

    kind = "phones"
    builds_on_meta = True
    tokenizer: PhoneTokenizer
    traits: Tensor  # [rows, traits]
    max_tokens = None
    place = "sum"

    def __init__(self, symbols: list[str], spare: list[str], dim: int, num_layers: int, dropout: float) -> None:
        super().__init__()
        self.dim = dim
        self.dropout = dropout
        self.tokenizer = PhoneTokenizer(symbols, spare)
        # A symbol is its traits, plus whatever else training finds. So a sound that was never heard can still be said.
        self.register_buffer("traits", _traits(self.tokenizer.by_row))
        self.articulation = nn.Linear(len(TRAITS), dim, bias=False)
        nn.init.normal_(self.articulation.weight, std=SYMBOL_STD)
        self.embedding = nn.Embedding(len(self.tokenizer), dim)
        nn.init.normal_(self.embedding.weight, std=SYMBOL_STD)
        with torch.no_grad():
            self.embedding.weight *= ~self.traits.bool().any(1, keepdim=True)
        self.features = nn.ModuleList(nn.Embedding(size, dim) for size in FEATURE_SIZES.values())
        for weight in self.features.parameters():
            nn.init.normal_(weight, std=FEATURE_STD)
        self.convolutions = Convolutions(dim, num_layers, dropout)

    @classmethod
    def for_captions(cls, captions: Iterable[str], **options: Any) -> Self:
        return cls(sorted(_sounds_of(captions)), LETTERS, **options)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        features = []
        for table, size in reversed(list(zip(self.features, FEATURE_SIZES.values(), strict=True))):
            features.append(table(ids % size))
            ids = ids // size
        embedded = self.articulation(self.traits[ids]) + self.embedding(ids) + torch.stack(features).sum(0)
        return self.convolutions(F.dropout(embedded, self.dropout, self.training), mask)

    @torch.no_grad()
    def grow(self, texts: Iterable[str]) -> list[str]:
        """A new symbol starts as the row that stood in for it."""
        added = sorted(_sounds_of(texts) - set(self.tokenizer.symbols))
        grown = PhoneTokenizer(self.tokenizer.symbols + added, self.tokenizer.spare)
        old_rows = [self.tokenizer.row(symbol) for symbol in grown.by_row]
        self.embedding = nn.Embedding.from_pretrained(self.embedding.weight[old_rows], freeze=False)
        self.traits = self.traits[old_rows]
        self.tokenizer = grown
        return added

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"symbols": self.tokenizer.symbols}


def _traits(symbols: list[str]) -> Tensor:
    return torch.tensor([traits_of(symbol) for symbol in symbols], dtype=torch.float32)


def _sounds_of(texts: Iterable[str]) -> set[str]:
    return {sound for text in texts for sound in phone_symbols(text)}
