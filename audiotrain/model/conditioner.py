"""From a caption and labels to the states that cross-attention reads.

Each label is one learned state after the caption's. The null condition, which guidance pushes away from,
is a single zero state: the same as no cross-attention at all.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from audiotrain.model.text_encoders import TextEncoder
from audiotrain.model.transformer import Context
from audiotrain.text.tokenizers import Tokenizer

ABSENT = -1
MAX_TEXT_TOKENS = 512  # What T5 was trained on. It also bounds a batch's memory.


@dataclass(frozen=True)
class Prompt:
    """`Prompt()` is the null condition."""

    text: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)


class Conditions(NamedTuple):
    """Prompts as ids, with ABSENT for padding and for a label that is not given."""

    text: Tensor  # [B, S]
    labels: Tensor  # [B, label kinds]


class PromptEncoder:
    """Prompts to ids. It holds no weights, so it can go to loader workers."""

    def __init__(self, tokenizer: Tokenizer | None, labels: Mapping[str, Sequence[str]]) -> None:
        self.tokenizer = tokenizer
        self.rows = {name: {value: row for row, value in enumerate(values)} for name, values in labels.items()}

    def __call__(self, prompts: Sequence[Prompt]) -> Conditions:
        texts = [self.tokenizer.encode(p.text)[:MAX_TEXT_TOKENS] if self.tokenizer else [] for p in prompts]
        longest = max(1, *map(len, texts))
        labels = [[rows.get(p.labels.get(name, ""), ABSENT) for name, rows in self.rows.items()] for p in prompts]
        return Conditions(
            torch.tensor([ids + [ABSENT] * (longest - len(ids)) for ids in texts]),
            torch.tensor(labels, dtype=torch.long),
        )


class Conditioner(nn.Module):
    def __init__(self, dim: int, text: TextEncoder | None, labels: Mapping[str, Sequence[str]]) -> None:
        super().__init__()
        self.text = text
        self.labels = {name: list(values) for name, values in labels.items()}
        self.project = nn.Linear(text.dim, dim) if text is not None and text.dim != dim else nn.Identity()
        self.tables = nn.ModuleList(nn.Embedding(len(values), dim) for values in labels.values())
        self.encode_prompts = PromptEncoder(text.tokenizer if text is not None else None, labels)

    @property
    def active(self) -> bool:
        return self.text is not None or bool(self.labels)

    def forward(self, conditions: Conditions) -> Context | None:
        # Absent inputs are computed and then zeroed, so every weight has a gradient on every rank.
        if not self.active:
            return None
        states, masks = [], []
        if self.text is not None:
            masks.append(conditions.text != ABSENT)
            states.append(self.project(self.text(conditions.text.clamp(min=0), _never_empty(masks[0]))))
        for table, ids in zip(self.tables, conditions.labels.T[..., None], strict=True):
            masks.append(ids != ABSENT)
            states.append(table(ids.clamp(min=0)))
        mask = torch.cat(masks, 1)
        return Context(torch.cat(states, 1) * mask[..., None], _never_empty(mask))


def _never_empty(mask: Tensor) -> Tensor:
    """Open the first position of rows with nothing to attend to; some kernels give NaN for those."""
    return torch.cat([mask[:, :1] | ~mask.any(1, keepdim=True), mask[:, 1:]], 1)
