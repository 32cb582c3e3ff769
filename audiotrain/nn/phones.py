"""Conditioning on phones whose times are known: each frame is given the state of the phone that it lies in."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain.nn.conditioners import ABSENT, Conditioner, Conditions
from audiotrain.nn.context import Condition, Context, fuse
from audiotrain.nn.text_encoders import TextEncoder
from audiotrain.text.phones import FEATURE_SIZES, LETTERS, TRAITS, PhoneTokenizer, phone_symbols, traits_of
from audiotrain.utils.schemas import Probability

TAPS = 3
SYMBOL_STD = 0.5
FEATURE_STD = 0.2  # A phone's symbol starts out mattering more than its position in the word and phrase.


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
    """Encodes each phone by its neighbours alone, so that a sentence of any length is like those in training."""

    kind = "phones"
    builds_on_meta = True
    tokenizer: PhoneTokenizer
    traits: Tensor  # [rows, traits]
    max_tokens = None
    place = "sum"

    def __init__(
        self, symbols: list[str], spare: list[str], dim: PositiveInt, num_layers: PositiveInt, dropout: Probability
    ) -> None:
        super().__init__()
        self.dim = dim
        self.dropout = dropout
        self.tokenizer = PhoneTokenizer(symbols, spare)
        # A symbol is its traits, plus whatever else training finds. So a sound that was never heard can still be said.
        traits = [traits_of(symbol) for symbol in self.tokenizer.by_row]
        self.register_buffer("traits", torch.tensor(traits, dtype=torch.float32))
        self.articulation = nn.Linear(len(TRAITS), dim, bias=False)
        nn.init.normal_(self.articulation.weight, std=SYMBOL_STD)
        self.embedding = nn.Embedding(len(self.tokenizer), dim)
        nn.init.normal_(self.embedding.weight, std=SYMBOL_STD)
        if not self.traits.is_meta:  # Arithmetic there would import torch's compiler, which takes a second.
            self.embedding.weight.data *= ~self.traits.bool().any(1, keepdim=True)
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


def _sounds_of(texts: Iterable[str]) -> set[str]:
    return {sound for text in texts for sound in phone_symbols(text)}


PROSODY_LAYERS = 2
FRAME_LAYERS = 2
USUAL_FRAMES = 4.0  # Of a phone, at 50 frames a second.
SEMITONES_IN_A_UNIT = 4.0  # About a voice's deviation.
TIMING_FEATURES = 5


class Prosody(NamedTuple):
    """When each phone is spoken, and how high. Times are in frames from a row's start, and may be fractional."""

    starts: Tensor  # [B, S]
    durations: Tensor  # [B, S], 0 for padding.
    semitones: Tensor  # [B, S]


class PredictedProsody(NamedTuple):
    log_durations: Tensor  # [B, S], of the mean length in frames.
    semitones: Tensor  # [B, S]


class AlignedConditioner(Conditioner):
    """Predicts each phone's duration and pitch, and spreads the phones' states over the frames by a given prosody.

    Training uses the aligner's prosody. Generation uses the predicted prosody, adjusted for speed and punctuation.
    """

    text: PhoneEncoder

    def __init__(
        self, dim: int, text: PhoneEncoder, labels: Mapping[str, Sequence[str]], projected: bool = False
    ) -> None:
        super().__init__(dim, text, labels, projected)
        self.prosody = Convolutions(dim, PROSODY_LAYERS, text.dropout)
        self.prosody_head = nn.Linear(dim, 2)
        self.timing = nn.Linear(TIMING_FEATURES, dim)
        self.frames = Convolutions(dim, FRAME_LAYERS, text.dropout / 2)
        for weight in [*self.tables.parameters(), *self.prosody_head.parameters()]:
            nn.init.zeros_(weight)

    def forward(  # type: ignore[override]
        self, conditions: Conditions, prosody: Prosody | None = None, frames: int = 0
    ) -> tuple[Context | None, PredictedProsody]:
        """The context for `frames` frames, or None without `prosody`, and the predicted prosody."""
        mask = conditions.text != ABSENT
        states = self.project(self.text(conditions.text.clamp(min=0), mask))
        for table, ids in zip(self.tables, conditions.labels.T, strict=True):
            states = states + (table(ids.clamp(min=0)) * (ids != ABSENT)[:, None])[:, None]

        log_lengths, pitches = self.prosody_head(self.prosody(states, mask)).float().unbind(2)
        predicted = PredictedProsody(log_lengths + math.log(USUAL_FRAMES), pitches * SEMITONES_IN_A_UNIT)
        if prosody is None:
            return None, predicted
        texts, features = self._encode_named(conditions)
        return fuse([self._spread(states, prosody, frames), *texts, *features], conditions.frames), predicted

    def _spread(self, states: Tensor, prosody: Prosody, frames: int) -> Condition:
        """A frame mixes the phones that it overlaps, so that none is lost however short it is."""
        # The convolutions look past both ends, and there a crop must be like the middle of a sentence.
        frame_starts = torch.arange(-FRAME_LAYERS, frames + FRAME_LAYERS, device=states.device)[:, None]
        durations = prosody.durations[:, None]
        elapsed = frame_starts + 0.5 - prosody.starts[:, None]  # [B, T, S], to each frame's middle.
        overlaps = (torch.minimum(elapsed + 0.5, durations) - (elapsed - 0.5).clamp(min=0)).clamp(min=0)

        elapsed = torch.minimum(elapsed.clamp(min=0), durations)
        timing = [
            2 * elapsed / durations.clamp(min=1e-3) - 1,
            2 * torch.exp(-elapsed / 2),  # A burst or a transition takes the same time in a phone of any length.
            2 * torch.exp((elapsed - durations) / 2),
            torch.log((durations + 1) / (USUAL_FRAMES + 1)),
            prosody.semitones[:, None] / SEMITONES_IN_A_UNIT,
        ]
        frame_timing = torch.stack([(overlaps * feature).sum(2) for feature in timing], 2)
        mask = overlaps.sum(2) > 0
        spread = self.frames(overlaps @ states + self.timing(frame_timing), mask)
        inner = slice(FRAME_LAYERS, -FRAME_LAYERS)
        return Condition(spread[:, inner], mask[:, inner], "sum")
