"""What a user asks for, as text and as ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from audiotrain.nn.conditioners.text_encoder import TextEncoder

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


def on_device(tensors: Any, device: torch.device, non_blocking: bool = False) -> Any:
    """A named tuple of tensors, such as `Conditions`, on a device."""
    return type(tensors)(*(tensor.to(device, non_blocking=non_blocking) for tensor in tensors))


def padded_ids(rows: Sequence[Sequence[int]]) -> Tensor:
    """[B, longest], with at least one column."""
    longest = max(1, *map(len, rows))
    return torch.tensor([[*ids, *[ABSENT] * (longest - len(ids))] for ids in rows])


class PromptEncoder:
    """Prompts to ids. It holds no weights, so it can go to loader workers."""

    def __init__(self, text: TextEncoder | None, labels: Mapping[str, Sequence[str]]) -> None:
        self.tokenizer = None if text is None else text.tokenizer
        self.max_tokens = None if text is None else text.max_tokens
        self.rows: dict[str, dict[str, int]] = {}  # For each label, each value's row in that label's table.
        for name, values in labels.items():
            self.rows[name] = {value: row for row, value in enumerate(values)}

    def __call__(self, prompts: Sequence[Prompt]) -> Any:
        """`Conditions`, or a subclass's tuple that starts with the same fields."""
        return Conditions(
            text=padded_ids([self._text_ids(prompt) for prompt in prompts]),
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
