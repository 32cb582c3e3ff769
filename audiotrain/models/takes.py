"""The records of generation: requests in progress, the chunks of a long text, and checks on callers' arguments."""

import inspect
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from audiotrain.codec.base import Codec
from audiotrain.codec.streaming import LOOKAHEAD, fade_from
from audiotrain.nn.conditioners import Prompt
from audiotrain.nn.decoding import Sampling
from audiotrain.utils import console
from audiotrain.utils.errors import UserError, listing, suggest

SEED_BITS = 63
FADE_SAMPLES = 320
GROWTH = 3  # How many times as long an unfinished first chunk must have become, to be decoded again.


@dataclass(eq=False)
class Take:
    """One request in progress. `AudioLM.take` makes it, and `AudioLM.perform` advances several as one batch."""

    batch_key: Hashable  # Takes of one model that share it can be performed together.
    finished: bool = False


# Each item follows a little work, so a caller can stop or turn to other work between any two. Samples may be empty.
Round = Iterator[tuple[Take, np.ndarray]]


class NothingToSay(UserError):
    """A text has no word, or none that the voice has sounds for."""


class TextChunk(NamedTuple):
    """A part of a text that is short enough to be spoken in one pass."""

    text_index: int  # Which of the caller's texts it is part of.
    prompt: Prompt  # Its symbols and planned frames, both counting those of any prompt recording.


class VoicePrompt(NamedTuple):
    """A recording that every chunk continues. Where there is none, both fields are empty."""

    tokens: Tensor  # [K, P]
    symbols: str  # What it says, and then a space.

    @property
    def frames(self) -> int:
        return self.tokens.shape[1]


class DurationCap:
    """Cuts each text off once its chunks, with the pauses between them, reach a length."""

    def __init__(self, max_frames: int, pause_frames: int) -> None:
        self.max_frames = max_frames
        self.pause_frames = pause_frames
        self._frames_used: Counter[int] = Counter()
        self._cut_texts: set[int] = set()

    def trim(self, text_index: int, tokens: Tensor) -> Tensor | None:
        """As much of a text's next [K, T] chunk as fits, or None if the text is already full."""
        frames = tokens.shape[1]
        room = self.max_frames - self._frames_used[text_index]
        self._frames_used[text_index] += frames + self.pause_frames
        if frames > room and text_index not in self._cut_texts:
            self._cut_texts.add(text_index)
            console.warn("the speech reached the length cap that duration sets, so its end is cut off.")
        return tokens[:, :room] if room > 0 else None


@dataclass
class Script(Iterator[tuple[int, Tensor]]):
    """The plan for speaking some texts. Iterating over it gives each chunk's text index and tokens."""

    plan: list[TextChunk]
    prefix: Tensor  # [K, P]: what every chunk continues.
    sampling: Sampling
    generator: torch.Generator
    cap: DurationCap
    spoken: Iterator[tuple[int, Tensor]]
    retouch: Callable[[Tensor], Tensor] = lambda tokens: tokens

    def __next__(self) -> tuple[int, Tensor]:
        text_index, tokens = next(self.spoken)
        return text_index, self.retouch(tokens)


@dataclass(eq=False, kw_only=True)
class SpeechTake(Take):
    """A text that is spoken a chunk at a time, in a batch with other requests."""

    script: Script
    codec: Codec
    pause_samples: int  # Before each chunk but the first.
    chunks_done: int = 0
    _frames_heard: int = 0  # Of the chunk in hand.
    _overlap: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))

    @property
    def chunk(self) -> TextChunk:
        return self.script.plan[self.chunks_done]

    def generator(self) -> torch.Generator:
        """A new generator for each chunk, since a finished row goes on drawing while longer rows in its batch do."""
        seeded = self.script.generator
        return torch.Generator(seeded.device).manual_seed((seeded.initial_seed() + self.chunks_done) % 2**SEED_BITS)

    def so_far(self, tokens: Tensor) -> np.ndarray:
        """What can already be heard of an unfinished chunk.

        A listener waits only for the first chunk. That is decoded from its start to keep its phase, so not often.
        """
        frames = min(tokens.shape[1], self.script.cap.max_frames) - LOOKAHEAD
        if self.chunks_done or frames <= GROWTH * self._frames_heard:
            return np.zeros(0, np.float32)
        return self._samples_up_to(frames, tokens)

    def rest_of_chunk(self, tokens: Tensor) -> np.ndarray:
        trimmed = self.script.cap.trim(0, tokens)
        samples = np.zeros(0, np.float32)
        if trimmed is not None:
            pause = self.pause_samples if self.chunks_done else 0
            samples = np.pad(self._samples_up_to(trimmed.shape[1], trimmed), (pause, 0))
        self._frames_heard = 0
        self.chunks_done += 1
        self.finished = trimmed is None or self.chunks_done == len(self.script.plan)
        return samples

    def _samples_up_to(self, frames: int, tokens: Tensor) -> np.ndarray:
        whole = self.codec.decode(self.script.retouch(tokens)[None])[0].cpu().numpy()
        end = frames * self.codec.hop
        samples = whole[self._frames_heard * self.codec.hop : end]
        fade_from(self._overlap[: len(samples)], samples)
        self._overlap = whole[end : end + FADE_SAMPLES]
        self._frames_heard = frames
        return samples


def as_texts(text: str | Sequence[str]) -> list[str]:
    """One text or several, as a list."""
    if isinstance(text, str):
        return [text]
    if not text:
        raise UserError("The list of texts is empty. Give at least one.")
    return list(text)


def one_text(text: str) -> list[str]:
    """The text of a stream, as a list."""
    if not isinstance(text, str):
        raise UserError("stream takes one text. For several, call it for each, or use generate.")
    return [text]


def options_of(method: Callable[..., Any]) -> list[str]:
    """The names of a method's keyword-only parameters."""
    parameters = inspect.signature(method).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]


def refuse_unknown(options: Mapping[str, Any], known: Sequence[str]) -> None:
    """Raise if there are any `options`: the keyword arguments that a method did not recognise."""
    for name in options:
        raise UserError(f"This model has no option {name}.{suggest(name, known)} Its options: {listing(known)}.")
