"""Augmentation, in batches on the audio's own device.

Every choice comes from a seed that belongs to the clip, so a clip sounds the same in any batch, on any rank,
and in each chunk of a long file.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from audiotrain.config.values import Decibels, NonNegative, Number, Probability, between
from audiotrain.corpus.clip import Clip
from audiotrain.text.captions import states_key_or_tempo
from audiotrain.utils.cache_store import plug_in_code
from audiotrain.utils.devices import seeded
from audiotrain.utils.errors import UserError

# What cache keys put before the kind of a built-in transform. It is stored, so it stays when the classes move.
BUILT_IN_PREFIX = "audiotrain.data.augment."


@dataclass(frozen=True)
class Transform(ABC):
    """A change that each row of a batch gets with probability `p`, to a degree that is drawn for that row."""

    p: Probability = 1.0

    @abstractmethod
    def __call__(self, audio: Tensor, rngs: Sequence[np.random.Generator], sample_rate: int) -> Tensor:
        """[B, samples] to [B, samples], with a random generator for each row."""


@dataclass(frozen=True)
class Gain(Transform):
    db: Annotated[Number, between(0, 200, "a number of decibels")] = 4.0  # Up or down by at most this.

    def __call__(self, audio: Tensor, rngs: Sequence[np.random.Generator], sample_rate: int) -> Tensor:
        gain_db = _uniform(rngs, -self.db, self.db, audio.device)
        return audio * 10 ** (gain_db / 20)


@dataclass(frozen=True)
class Shift(Transform):
    """A delay of part of a frame, which gives the same sound other tokens."""

    seconds: NonNegative = 0.02

    def __call__(self, audio: Tensor, rngs: Sequence[np.random.Generator], sample_rate: int) -> Tensor:
        delays = _uniform(rngs, 0, self.seconds * sample_rate, audio.device).long()
        positions = torch.arange(audio.shape[1], device=audio.device) - delays
        has_begun = positions >= 0
        return audio.gather(1, positions.clamp(min=0)) * has_begun


@dataclass(frozen=True)
class Noise(Transform):
    min_snr_db: Decibels = 35.0
    max_snr_db: Decibels = 50.0

    def __post_init__(self) -> None:
        if self.p and self.min_snr_db > self.max_snr_db:
            raise ValueError(f"min_snr_db={self.min_snr_db} must be at most max_snr_db={self.max_snr_db}")

    def __call__(self, audio: Tensor, rngs: Sequence[np.random.Generator], sample_rate: int) -> Tensor:
        snr_db = _uniform(rngs, self.min_snr_db, self.max_snr_db, audio.device)
        relative_level = 10 ** (-snr_db / 20)
        signal_level = audio.square().mean(1, keepdim=True).sqrt()
        # Drawn by NumPy, whose numbers are the same whatever the device.
        rows = [rng.standard_normal(audio.shape[1], np.float32) for rng in rngs]
        noise = torch.from_numpy(np.stack(rows)).to(audio.device)
        return audio + noise * relative_level * signal_level


@dataclass(frozen=True)
class Filter(Transform):
    """Gentle roll-offs at both ends, as another microphone or loudspeaker would give."""

    max_highpass_hz: NonNegative = 120.0
    min_lowpass_hz: NonNegative = 6000.0

    def __call__(self, audio: Tensor, rngs: Sequence[np.random.Generator], sample_rate: int) -> Tensor:
        samples = audio.shape[1]
        nyquist = sample_rate / 2
        highpass_hz = _uniform(rngs, 0, self.max_highpass_hz, audio.device)
        lowpass_hz = _uniform(rngs, min(self.min_lowpass_hz, nyquist), nyquist, audio.device)

        # The magnitudes of two second-order Butterworth filters.
        hertz = torch.fft.rfftfreq(samples, 1 / sample_rate, device=audio.device).clamp(min=1e-3)
        bass_loss = 1 + (highpass_hz / hertz) ** 4
        treble_loss = 1 + (hertz / lowpass_hz) ** 4
        response = (bass_loss * treble_loss).rsqrt()
        return torch.fft.irfft(torch.fft.rfft(audio) * response, samples)


def stretch(audio: Tensor, samples: int) -> Tensor:
    """Resample rows to a length, which changes speed and pitch together, as a tape does."""
    if audio.shape[1] == samples:
        return audio
    spectrum = torch.fft.rfft(audio, norm="forward")
    return torch.fft.irfft(spectrum, samples, norm="forward")


@dataclass(frozen=True)
class Augmentation:
    """`transforms` are `Transform`s, or any callable that takes ([1, 1, samples], sample_rate)."""

    speeds: Sequence[float] = (1.0,)
    transforms: Sequence[Callable[..., Any]] = ()
    identity: str = field(default="", compare=False)  # The transforms' `identity_of`, for cache keys.
    text_fits_any_speed: bool = False  # True for transcripts. A caption may state a key or tempo, which speed changes.

    @property
    def cache_key_parts(self) -> list[object]:
        return [list(self.speeds), self.identity, self.text_fits_any_speed]

    def speed(self, clip: Clip, index: int) -> float:
        """The speed at `index`, which wraps round, but never a change that would make the clip's text false."""
        speed = self.speeds[index % len(self.speeds)]
        if speed == 1 or self.text_fits_any_speed:
            return speed
        return 1.0 if states_key_or_tempo(clip.text, clip.tags) else speed

    def delay(self, seed: int | None) -> float:
        """The seconds by which the transforms delay the audio that has this seed."""
        shifts = [(position, shift) for position, shift in enumerate(self.transforms) if isinstance(shift, Shift)]
        return sum(
            rng.uniform(0, shift.seconds)
            for position, shift in shifts
            for rng in _rngs_of_rows(shift, position, [seed]).values()
        )

    def __call__(self, audio: Tensor, seeds: Sequence[int | None], sample_rate: int) -> Tensor:
        """Transform the rows of [B, samples] that have a seed."""
        for position, transform in enumerate(self.transforms):
            rngs = _rngs_of_rows(transform, position, seeds)
            if rngs:
                rows = torch.tensor(list(rngs)).to(audio.device)
                apply = transform if isinstance(transform, Transform) else partial(_apply_third_party, transform)
                audio = audio.index_copy(0, rows, apply(audio.index_select(0, rows), list(rngs.values()), sample_rate))
        return audio


def identity_of(transform_nodes: Mapping[str, Any], code: str = "") -> str:
    """A config's `augment.transforms` and their `code_of` as a string. It does not change if a built-in class moves."""
    nodes = dict(transform_nodes)
    for name, node in transform_nodes.items():
        if isinstance(node, Mapping) and str(node.get("_target_")).startswith("audiotrain."):
            nodes[name] = {**node, "_target_": BUILT_IN_PREFIX + node["_target_"].rpartition(".")[2]}
    return repr(nodes) + code


def code_of(transforms: Sequence[Callable[..., Any]]) -> str:
    """A digest of the code of the transforms that are plug-ins."""
    return "".join(map(plug_in_code, transforms))


def _rngs_of_rows(transform: object, position: int, seeds: Sequence[int | None]) -> dict[int, np.random.Generator]:
    """A generator for each row that a transform applies to. Another library's transform applies its own `p`."""
    rngs = {row: np.random.default_rng([seed, position]) for row, seed in enumerate(seeds) if seed is not None}
    return {row: rng for row, rng in rngs.items() if not isinstance(transform, Transform) or rng.random() < transform.p}


def _uniform(rngs: Sequence[np.random.Generator], low: float, high: float, device: torch.device) -> Tensor:
    """[B, 1]: a draw for each row."""
    return torch.tensor([[rng.uniform(low, high)] for rng in rngs]).to(device)


def _apply_third_party(
    transform: Callable[..., Any], audio: Tensor, rngs: Sequence[np.random.Generator], sample_rate: int
) -> Tensor:
    """Transform [B, samples] row by row. Other libraries draw from the global generators, so those are seeded."""
    if isinstance(transform, torch.nn.Module):
        transform.to(audio.device)
    results = []
    for row, rng in zip(audio[:, None].split(1), rngs, strict=True):
        with seeded(audio.device, int(rng.integers(2**32))):
            result = transform(row, sample_rate)
        if isinstance(result, Mapping):
            result = result["samples"]
        if not isinstance(result, Tensor) or result.shape != row.shape:
            raise UserError(
                f"The transform {type(transform).__name__} must return audio of the shape it was given, "
                f"{list(row.shape)}. To change speed, use augment.speeds."
            )
        results.append(result[0])
    return torch.cat(results)
