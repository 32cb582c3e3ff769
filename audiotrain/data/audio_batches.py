"""Batches of raw audio, for a solver that states a `sample_rate`. They are drawn and augmented as token batches are."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from audiotrain.corpus.clip import Clip
from audiotrain.data.augment import Augmentation
from audiotrain.data.batches import BatchSource, ConditionDropout
from audiotrain.data.windows import Framing, Segment, Variant
from audiotrain.nn.conditioners import Conditioner, Prompt

# Segments start at multiples of this many samples. It is prime, so they meet a model's own frames at every offset,
# and large enough to express a speed to within half a percent.
HOP = 101


class AudioBatch(NamedTuple):
    """One micro-batch. Every batch has the same number of samples: `dataset.segment_duration` at the solver's rate."""

    audio: Tensor  # [B, C, samples], float32. C is the config's `channels`. Short clips are padded with zeros.
    lengths: Tensor  # [B]: the real samples of each row. A rank that has no segment gets one row of length 0.
    scored: int  # The real samples of all channels in the whole step, over all micro-batches and ranks.
    seed: int
    clips: list[Clip]  # The clip of each real row, with its text and tags.

    @property
    def mask(self) -> Tensor:
        """[B, 1, samples]: True where the audio is real."""
        return torch.arange(self.audio.shape[2], device=self.lengths.device) < self.lengths[:, None, None]

    def to(self, device: torch.device) -> Self:
        return self._replace(audio=self.audio.to(device, non_blocking=True), lengths=self.lengths.to(device))


class AudioSource(BatchSource):
    """A `BatchSource` whose batches are `AudioBatch`es. It has no codec and no prompts."""

    def __init__(
        self, clips: Sequence[Clip], sample_rate: int, channels: int, seconds: float, augmentation: Augmentation
    ) -> None:
        no_prompts = Conditioner(1, None, {}).encode_prompts
        super().__init__(clips, None, Framing(sample_rate, HOP, 0, channels), 0, 0, 0, no_prompts)
        self.samples = max(round(seconds * sample_rate), 1)
        self.window = math.ceil(self.samples / HOP)
        self.augmentation = augmentation

    def usable_frames(self, clip: int, variant: Variant) -> range:
        """A clip that is long enough leaves out its last partial hop, so that none of its segments is padded."""
        whole_hops = self._samples_in(variant) // HOP
        return range(whole_hops if whole_hops >= self.window else self.framing.frames(variant))

    def scored(self, segments: Sequence[Segment]) -> int:
        return self.framing.channels * sum(map(self._length, segments))

    def training_prompt(self, segment: Segment, dropout: ConditionDropout, rng: np.random.Generator) -> Prompt:
        return Prompt()

    def batch(self, segments: Sequence[Segment], prompts: Sequence[Prompt], scored: int, seed: int = 0) -> Any:
        lengths = [self._length(segment) for segment in segments] or [0]
        audio = torch.zeros(len(lengths), self.framing.channels, self.samples)
        for row, segment in enumerate(segments):
            window = self.framing.read(segment.audio, segment.first, segment.frames)
            samples = self.framing.augmented([window], self.augmentation, audio.device)[0]
            audio[row, :, : lengths[row]] = samples[:, : lengths[row]]
        return AudioBatch(audio, torch.tensor(lengths), scored, seed, [segment.audio.clip for segment in segments])

    def _length(self, segment: Segment) -> int:
        return max(min(self._samples_in(segment.audio) - segment.first * HOP, segment.frames * HOP, self.samples), 1)

    def _samples_in(self, variant: Variant) -> int:
        return round(variant.clip.duration * self.framing.sample_rate / self.framing.true_speed(variant))
