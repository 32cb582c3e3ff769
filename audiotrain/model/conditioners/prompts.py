"""What a user asks for, as text and as ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from audiotrain.model.conditioners.text_encoder import TextEncoder

ABSENT = -1


@dataclass(frozen=True)
class Prompt:
    """`Prompt()` is the null condition, which guidance pushes away from."""

    text: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    frames: int = 1  # How long the text takes to say, for progress positions.

    @property
    def null(self) -> bool:
        return not self.text and not self.labels


class Conditions(NamedTuple):
    """Prompts as ids, with ABSENT for padding and for a label that is not given."""

    text: Tensor  # [B, S]
    labels: Tensor  # [B, label names]
    frames: Tensor  # [B]


class Prosody(NamedTuple):
    """When each phone is spoken, and how high. Times are in frames from a row's first, and need not be whole."""

    starts: Tensor  # [B, S]
    durations: Tensor  # [B, S], 0 for padding.
    semitones: Tensor  # [B, S]


class PromptEncoder:
    """Prompts to ids. It holds no weights, so it can go to loader workers."""

    def __init__(self, text: TextEncoder | None, labels: Mapping[str, Sequence[str]]) -> None:
        self.tokenizer = None if text is None else text.tokenizer
        self.max_tokens = None if text is None else text.max_tokens
        self.rows: dict[str, dict[str, int]] = {}  # For each label, each value's row in that label's table.
        for name, values in labels.items():
            self.rows[name] = {value: row for row, value in enumerate(values)}

    def __call__(self, prompts: Sequence[Prompt]) -> Conditions:
        texts = [self._text_ids(prompt) for prompt in prompts]
        longest = max(1, *map(len, texts))
        padded_texts = [ids + [ABSENT] * (longest - len(ids)) for ids in texts]
        return Conditions(
            text=torch.tensor(padded_texts),
            labels=torch.tensor([self._label_ids(prompt) for prompt in prompts], dtype=torch.long),
            frames=torch.tensor([prompt.frames for prompt in prompts]),
        )

    def _text_ids(self, prompt: Prompt) -> list[int]:
        if self.tokenizer is None:
            return []
        return self.tokenizer.encode(prompt.text)[: self.max_tokens]

    def _label_ids(self, prompt: Prompt) -> list[int]:
        ids = []
        for name, rows in self.rows.items():
            value = prompt.labels.get(name, "")
            ids.append(rows.get(value, ABSENT))
        return ids
