"""A text that is spoken a piece at a time, beside other listeners' texts."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from audiotrain.codec.base import Codec
from audiotrain.codec.streaming import LOOKAHEAD, fade_from
from audiotrain.models.base import SEED_BITS
from audiotrain.models.pieces import Script, TextChunk
from audiotrain.models.takes import Take

FADE_SAMPLES = 320
GROWTH = 3  # How many times as long a first piece must have become, to be decoded again.


@dataclass(eq=False, kw_only=True)
class SpeechTake(Take):
    script: Script
    codec: Codec
    pause_samples: int  # Before each piece but the first.
    pieces_done: int = 0
    _frames_heard: int = 0  # Of the piece in hand.
    _overlap: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))

    @property
    def piece(self) -> TextChunk:
        return self.script.plan[self.pieces_done]

    def generator(self) -> torch.Generator:
        """One for each piece, since a row goes on drawing while longer ones in its batch do."""
        seeded = self.script.generator
        return torch.Generator(seeded.device).manual_seed((seeded.initial_seed() + self.pieces_done) % 2**SEED_BITS)

    def so_far(self, tokens: Tensor) -> np.ndarray:
        """What can already be heard of an unfinished piece.

        Only the first is waited for. It is decoded from its start, to keep its phase, and so only now and then.
        """
        frames = min(tokens.shape[1], self.script.cap.max_frames) - LOOKAHEAD
        if self.pieces_done or frames <= GROWTH * self._frames_heard:
            return np.zeros(0, np.float32)
        return self._samples_up_to(frames, tokens)

    def rest_of_piece(self, tokens: Tensor) -> np.ndarray:
        trimmed = self.script.cap.trim(0, tokens)
        samples = np.zeros(0, np.float32)
        if trimmed is not None:
            pause = self.pause_samples if self.pieces_done else 0
            samples = np.pad(self._samples_up_to(trimmed.shape[1], trimmed), (pause, 0))
        self._frames_heard = 0
        self.pieces_done += 1
        self.finished = trimmed is None or self.pieces_done == len(self.script.plan)
        return samples

    def _samples_up_to(self, frames: int, tokens: Tensor) -> np.ndarray:
        whole = self.codec.decode(self.script.retouch(tokens)[None])[0].cpu().numpy()
        end = frames * self.codec.hop
        samples = whole[self._frames_heard * self.codec.hop : end]
        fade_from(self._overlap[: len(samples)], samples)
        self._overlap = whole[end : end + FADE_SAMPLES]
        self._frames_heard = frames
        return samples
