"""The pieces that a long text is spoken in."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from audiotrain.nn.conditioners.prompts import Prompt
from audiotrain.nn.sampling import Sampling
from audiotrain.utils import console
from audiotrain.utils.errors import UserError


class NothingToSay(UserError):
    """A text has no word, or none that the voice has sounds for."""


class TextChunk(NamedTuple):
    text_index: int  # Which of the caller's texts it is part of.
    prompt: Prompt  # Its symbols and planned frames, both counting those of any prompt recording.


class VoicePrompt(NamedTuple):
    """A recording that every piece carries on from. Where there is none, both fields are empty."""

    tokens: Tensor  # [K, P]
    symbols: str  # What it says, and then a space.

    @property
    def frames(self) -> int:
        return self.tokens.shape[1]


class DurationCap:
    """Cuts each text off once its pieces, with the pauses between them, reach a length."""

    def __init__(self, max_frames: int, pause_frames: int) -> None:
        self.max_frames = max_frames
        self._pause_frames = pause_frames
        self._frames_used: Counter[int] = Counter()
        self._cut_texts: set[int] = set()

    def trim(self, text_index: int, tokens: Tensor) -> Tensor | None:
        """As much of a text's next [K, T] piece as fits, or None if the text is already full."""
        frames = tokens.shape[1]
        room = self.max_frames - self._frames_used[text_index]
        self._frames_used[text_index] += frames + self._pause_frames
        if frames > room and text_index not in self._cut_texts:
            self._cut_texts.add(text_index)
            console.warn("the speech reached the length cap that duration sets, so its end is cut off.")
        return tokens[:, :room] if room > 0 else None


@dataclass
class Script(Iterator[tuple[int, Tensor]]):
    """All that was decided about some texts. Iterating speaks it: each piece's tokens, with its text's index."""

    plan: list[TextChunk]
    prefix: Tensor  # [K, P]: what every piece carries on from.
    sampling: Sampling
    generator: torch.Generator
    cap: DurationCap
    spoken: Iterator[tuple[int, Tensor]]
    retouch: Callable[[Tensor], Tensor] = lambda tokens: tokens

    def __next__(self) -> tuple[int, Tensor]:
        text_index, tokens = next(self.spoken)
        return text_index, self.retouch(tokens)
