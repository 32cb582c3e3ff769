"""Loops. The music is generated past the loop's end, and what followed the end is faded into the start.

So at the seam a listener hears the model's own step from one bar to the next, and the last notes ring on over it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from audiotrain import audio
from audiotrain.codec.spectral import mel_filters, stft
from audiotrain.models.base import AudioLM
from audiotrain.models.generation import STREAMED_SECONDS, Chunk, GenerationOptions, MusicRequest
from audiotrain.nn.conditioners import Prompt

LONGEST_SECONDS = 600  # A loop is held in memory.
FREE_BAR_SECONDS = 2.0  # What stands for a bar in music with no tempo.
STARTS = 4  # The bar lines at which a loop may start, unless a melody or a prompt fixes its start.
FADE_BARS = 0.5
SEAM_SPANS = (1, 2, 8)  # The seam is judged over these fractions of the fade: two beats, a beat and a sixteenth.
FADE_WEIGHT = 0.5
FLOOR = 1e-4
WINDOW = 1024
MELS = 48


@dataclass(frozen=True)
class Loop:
    """Lengths are in samples."""

    length: int
    bar: float
    starts: int

    @property
    def fade(self) -> int:
        return max(round(min(self.bar, self.length) * FADE_BARS), 1)

    @property
    def samples_needed(self) -> int:
        return math.ceil((self.starts - 1) * self.bar) + self.length + self.fade

    def best_start(self, samples: np.ndarray, rate: int) -> int:
        """The bar line where the music changes least, both across the seam and within the fade."""
        mono = torch.from_numpy(audio.mixed_down(samples))
        taper, filters = torch.hann_window(WINDOW), mel_filters(rate, WINDOW, MELS)

        def distance(first: int, second: int, span: int) -> float:
            """Between the mean spectra of two stretches, on a logarithmic scale."""
            spectra = stft(torch.stack([mono[first : first + span], mono[second : second + span]]), taper, WINDOW // 2)
            levels = ((spectra.abs() @ filters).mean(1) + FLOOR).log()
            return float((levels[0] - levels[1]).abs().mean())

        def change(start: int) -> float:
            end = start + self.length
            spans = [max(self.fade // parts, 1) for parts in SEAM_SPANS]
            across_seam = sum(distance(end - span, end, span) for span in spans) / len(spans)
            return across_seam + FADE_WEIGHT * distance(start, end, self.fade)

        return min((round(number * self.bar) for number in range(self.starts)), key=change)

    def cut(self, samples: np.ndarray, start: int) -> np.ndarray:
        loop = samples[..., start : start + self.length].copy()
        head = loop[..., : self.fade]
        after_end = samples[..., start + self.length : start + self.length + self.fade]
        head[:] = crossfade(after_end, head)
        return loop


def crossfade(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """From one sound to another of the same length, at a constant power however alike the two are."""
    angles = np.linspace(0, np.pi / 2, old.shape[-1], dtype=np.float32)
    falling, rising = np.cos(angles) ** 2, np.sin(angles) ** 2
    likeness = max(float((old * new).sum() / (np.linalg.norm(old) * np.linalg.norm(new) + 1e-12)), 0.0)
    return (falling * old + rising * new) / np.sqrt(falling**2 + rising**2 + 2 * likeness * falling * rising)


class LoopRequest(MusicRequest):
    """Its start depends on its end, so it can be read only once it is finished."""

    def __init__(self, model: AudioLM, prompt: Prompt, options: GenerationOptions, seed: int, loop: Loop) -> None:
        super().__init__(model, prompt, options, seed)
        self.loop = loop
        self._is_read = False

    def tokens(self) -> Tensor:
        """The tokens from which the loop is cut. The fade is made in the samples, so they do not loop themselves."""
        return self._cut[0]

    def read(self, seconds: float = STREAMED_SECONDS) -> Iterator[Chunk]:
        if not self.finished or self._is_read:
            return
        self._is_read = True
        tokens, samples = self._cut
        frames, hop = self.model.frames(seconds), self.model.codec.hop
        for first in range(0, tokens.shape[1], frames):
            yield Chunk(samples[..., first * hop : (first + frames) * hop], tokens[:, first : first + frames])

    @cached_property
    def _cut(self) -> tuple[Tensor, np.ndarray]:
        tokens, hop = super().tokens(), self.model.codec.hop
        samples = self.model.to_audio(tokens)
        start = self.loop.best_start(samples, self.model.sample_rate)
        return tokens[:, start // hop :][:, : math.ceil(self.loop.length / hop)], self.loop.cut(samples, start)
