"""Augmentation, in batches on the audio's own device.

Every choice comes from a seed that belongs to the clip, so a clip sounds the same in any batch, on any rank,
and in each chunk of a long file.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from audiotrain.corpus.clip import Clip
from audiotrain.errors import UserError
from audiotrain.text.captions import states_key_or_tempo


@dataclass(frozen=True)
class Transform(ABC):
    """A change that each row of a batch gets with probability `p`, to a degree of its own."""

    p: float = 1.0

    @abstractmethod
    def __call__(self, audio: Tensor, rngs: Sequence[np.random.Generator], sample_rate: int) -> Tensor:
        """[B, samples] to [B, samples], with a random generator for each row."""


def _uniform(rngs: Sequence[np.random.Generator], low: float, high: float, like: Tensor) -> Tensor:
    return torch.tensor([[rng.uniform(low, high)] for rng in rngs]).to(like.device)


@dataclass(frozen=True)
class Gain(Transform):
    db: float = 4.0  # Up or down by at most this.

    def __call__(self, audio: Tensor, rngs: Sequence[np.random.Generator], sample_rate: int) -> Tensor:
        return audio * 10 ** (_uniform(rngs, -self.db, self.db, audio) / 20)


@dataclass(frozen=True)
class Shift(Transform):
    """A delay of part of a frame, which gives the same sound other tokens."""

    seconds: float = 0.02

    def __call__(self, audio: Tensor, rngs: Sequence[np.random.Generator], sample_rate: int) -> Tensor:
        delays = _uniform(rngs, 0, self.seconds * sample_rate, audio).long()
        sources = torch.arange(audio.shape[1], device=audio.device) - delays
        return audio.gather(1, sources.clamp(min=0)) * (sources >= 0)


@dataclass(frozen=True)
class Noise(Transform):
    min_snr_db: float = 35.0
    max_snr_db: float = 50.0

    def __call__(self, audio: Tensor, rngs: Sequence[np.random.Generator], sample_rate: int) -> Tensor:
        ratio = 10 ** (-_uniform(rngs, self.min_snr_db, self.max_snr_db, audio) / 20)
        # Drawn by NumPy, whose numbers are the same whatever the device.
        noise = torch.from_numpy(np.stack([rng.standard_normal(audio.shape[1], np.float32) for rng in rngs]))
        return audio + noise.to(audio.device) * ratio * audio.square().mean(1, keepdim=True).sqrt()


@dataclass(frozen=True)
class Filter(Transform):
    """Gentle roll-offs at both ends, as another microphone or loudspeaker would give."""

    max_highpass_hz: float = 120.0
    min_lowpass_hz: float = 6000.0

    def __call__(self, audio: Tensor, rngs: Sequence[np.random.Generator], sample_rate: int) -> Tensor:
        hertz = torch.fft.rfftfreq(audio.shape[1], 1 / sample_rate, device=audio.device).clamp(min=1e-3)
        low = _uniform(rngs, 0, self.max_highpass_hz, audio)
        high = _uniform(rngs, min(self.min_lowpass_hz, sample_rate / 2), sample_rate / 2, audio)
        response = ((1 + (low / hertz) ** 4) * (1 + (hertz / high) ** 4)).rsqrt()
        return torch.fft.irfft(torch.fft.rfft(audio) * response, audio.shape[1])


def stretch(audio: Tensor, samples: int) -> Tensor:
    """Resample rows to a length, which changes speed and pitch together, as a tape does."""
    if audio.shape[1] == samples:
        return audio
    return torch.fft.irfft(torch.fft.rfft(audio, norm="forward"), samples, norm="forward")


@dataclass(frozen=True)
class Augmentation:
    """`transforms` are `Transform`s, or any callable that takes ([1, 1, samples], sample_rate)."""

    speeds: Sequence[float] = (1.0,)
    transforms: Sequence[Callable[..., Any]] = ()
    identity: str = field(default="", compare=False)  # The settings in words, for the cache's key.
    speech: bool = False  # A transcript stays true at any speed, whatever its words.

    def speed(self, clip: Clip, turn: int) -> float:
        """The speeds in turn, but never a change that would make the caption false."""
        speed = self.speeds[turn % len(self.speeds)]
        return speed if speed == 1 or self.speech or not states_key_or_tempo(clip.text, clip.tags) else 1.0

    def __call__(self, audio: Tensor, seeds: Sequence[int | None], sample_rate: int) -> Tensor:
        """Transform the rows of [B, samples] that have a seed."""
        for place, transform in enumerate(self.transforms):
            rngs = {row: np.random.default_rng([seed, place]) for row, seed in enumerate(seeds) if seed is not None}
            if isinstance(transform, Transform):
                rngs = {row: rng for row, rng in rngs.items() if rng.random() < transform.p}
            if not rngs:
                continue
            rows = torch.tensor(list(rngs)).to(audio.device)
            chosen = audio.index_select(0, rows)
            if isinstance(transform, Transform):
                changed = transform(chosen, list(rngs.values()), sample_rate)
            else:
                pairs = zip(chosen.split(1), rngs.values(), strict=True)
                changed = torch.cat([_foreign(transform, row, rng, sample_rate) for row, rng in pairs])
            audio = audio.index_copy(0, rows, changed)
        return audio


def _foreign(transform: Callable[..., Any], row: Tensor, rng: np.random.Generator, sample_rate: int) -> Tensor:
    """Other libraries draw from the global generators, so these are seeded for each row and then put back."""
    seed, saved = int(rng.integers(1 << 32)), (random.getstate(), np.random.get_state())
    if isinstance(transform, torch.nn.Module):
        transform.to(row.device)
    on_gpu = row.is_cuda and torch.cuda.is_available()
    with torch.random.fork_rng([row.device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.default_generators[row.device.index].manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        result = transform(row[None], sample_rate)
    random.setstate(saved[0])
    np.random.set_state(saved[1])
    result = result["samples"] if isinstance(result, Mapping) else result
    if not isinstance(result, Tensor) or result.shape != row[None].shape:
        raise UserError(
            f"The transform {type(transform).__name__} must return audio of the shape it was given, "
            f"{list(row[None].shape)}. To change speed, use augment.speeds."
        )
    return result[0]
