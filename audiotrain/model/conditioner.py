"""From a caption and labels to the states that cross-attention reads.

Each label is one learned state after the caption's or, for speech, a vector added to every frame.
The null condition, which guidance pushes away from, is a single zero state: the same as no cross-attention.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from audiotrain.model.text_encoders import TextEncoder, TranscriptEncoder
from audiotrain.model.transformer import Context

ABSENT = -1


@dataclass(frozen=True)
class Prompt:
    """`Prompt()` is the null condition."""

    text: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    frames: int = 1  # How long the text takes to say, for progress positions.

    @property
    def null(self) -> bool:
        return not self.text and not self.labels


class Conditions(NamedTuple):
    """Prompts as ids, with ABSENT for padding and for a label that is not given."""

    text: Tensor  # [B, S]
    labels: Tensor  # [B, label kinds]
    frames: Tensor  # [B]


class PromptEncoder:
    """Prompts to ids. It holds no weights, so it can go to loader workers."""

    def __init__(self, text: TextEncoder | None, labels: Mapping[str, Sequence[str]]) -> None:
        self.tokenizer = None if text is None else text.tokenizer
        self.max_tokens = None if text is None else text.max_tokens
        self.rows = {name: {value: row for row, value in enumerate(values)} for name, values in labels.items()}

    def __call__(self, prompts: Sequence[Prompt]) -> Conditions:
        texts = [self.tokenizer.encode(p.text)[: self.max_tokens] if self.tokenizer else [] for p in prompts]
        longest = max(1, *map(len, texts))
        labels = [[rows.get(p.labels.get(name, ""), ABSENT) for name, rows in self.rows.items()] for p in prompts]
        return Conditions(
            torch.tensor([ids + [ABSENT] * (longest - len(ids)) for ids in texts]),
            torch.tensor(labels, dtype=torch.long),
            torch.tensor([prompt.frames for prompt in prompts]),
        )


class Conditioner(nn.Module):
    def __init__(
        self, dim: int, text: TextEncoder | None, labels: Mapping[str, Sequence[str]], projected: bool = False
    ) -> None:
        """The text's states are projected where their width differs, or where `projected` says so."""
        super().__init__()
        self.text, self.dim = text, dim
        self.projected = text is not None and (projected or text.dim != dim)
        self.labels = {name: list(values) for name, values in labels.items()}
        self.project = nn.Linear(text.dim, dim) if text is not None and self.projected else nn.Identity()
        self.tables = nn.ModuleList(nn.Embedding(len(values), dim) for values in labels.values())
        self.encode_prompts = PromptEncoder(text, labels)

    @property
    def active(self) -> bool:
        return self.text is not None or bool(self.labels)

    def forward(self, conditions: Conditions) -> Context | None:
        # Absent inputs are computed and then zeroed, so every weight has a gradient on every rank.
        if not self.active:
            return None
        states, masks, bias = [], [], None
        if self.text is not None:
            masks.append(conditions.text != ABSENT)
            states.append(self.project(self.text(conditions.text.clamp(min=0), _never_empty(masks[0]))))
        for table, ids in zip(self.tables, conditions.labels.T[..., None], strict=True):
            state, given = table(ids.clamp(min=0)), ids != ABSENT
            if isinstance(self.text, TranscriptEncoder):  # A voice belongs to every frame, not to a place in the text.
                bias = state[:, 0] * given + (0 if bias is None else bias)
            else:
                states.append(state)
                masks.append(given)
        mask = torch.cat(masks, 1)
        pace = masks[0].sum(1) / conditions.frames
        return Context(torch.cat(states, 1) * mask[..., None], _never_empty(mask), bias, pace)


def _never_empty(mask: Tensor) -> Tensor:
    """Open the first position of rows with nothing to attend to; some kernels give NaN for those."""
    return torch.cat([mask[:, :1] | ~mask.any(1, keepdim=True), mask[:, 1:]], 1)
