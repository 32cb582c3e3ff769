"""A whole model: codec, conditioner and language model, with its defaults for generating."""

import inspect
import math
import os
import secrets
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from audiotrain import audio
from audiotrain.codec.base import Codec
from audiotrain.errors import UserError, listing, suggest
from audiotrain.generation.decoding import Sampling
from audiotrain.generation.streaming import decode_stream
from audiotrain.model.conditioner import Conditioner, Conditions, Prompt
from audiotrain.model.lm import LanguageModel
from audiotrain.model.lora import merge_lora
from audiotrain.model.transformer import Context

DECODED_SECONDS = 30  # At once. EnCodec needs about 35 MB for each.


class Chunk(NamedTuple):
    samples: np.ndarray  # Mono float32, at the model's `sample_rate`.
    tokens: Tensor  # [K, T]


class Bundle(nn.Module, ABC):
    """What music and speech share. `Composer` and `Voice` add their ways of generating."""

    def __init__(
        self, codec: Codec, conditioner: Conditioner, lm: LanguageModel, window: int, sampling: Sampling
    ) -> None:
        super().__init__()
        self.codec, self.conditioner, self.lm = codec, conditioner, lm
        self.window = window  # The most frames that the model saw at once in training.
        self.sampling = sampling
        self.origin: dict[str, Any] = {}  # For a loaded model, its `step` and which `weights` it holds.
        self.adapter: dict[str, Any] | None = None  # A LoRA's rank, alpha and base, until it is merged.
        self.sources: dict[str, str] = {}  # For each part that came from a published model, that model's name.
        self.fast = False  # Whether decoding may bypass the modules' hooks, which training relies on.

    @property
    def sample_rate(self) -> int:
        return self.codec.sample_rate

    @property
    def labels(self) -> dict[str, list[str]]:
        """The values that each label can take."""
        return self.conditioner.labels

    @property
    def device(self) -> torch.device:
        return self.lm.embedding.weight.device

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    @abstractmethod
    def generate(self, text: str | Sequence[str], **options: Any) -> Any:
        """Mono float32 audio at `sample_rate`: [samples] for one text, and one such for each of a list."""

    @abstractmethod
    def stream(self, text: str = "", **options: Any) -> Iterator[Chunk]:
        """`generate` for one text, piece by piece as it is made, with the same tokens for the same seed."""

    @abstractmethod
    def demonstrate(self, prompts: Sequence[Prompt], duration: float | None, seed: int) -> list[Tensor]:
        """[K, T] tokens for each of training's own prompts, with the model's defaults and no checks or notes."""

    def frames(self, duration: float | None, name: str = "duration") -> int:
        if duration is None:
            return self.window
        if not (isinstance(duration, Real) and math.isfinite(duration) and duration > 0):
            raise UserError(f"{name} must be a number of seconds above 0, not {duration!r}.")
        return max(1, round(duration * self.codec.frame_rate))

    def to_audio(self, tokens: Tensor | np.ndarray) -> np.ndarray:
        """[K, T] tokens to [samples], or [B, K, T] to [B, samples], a piece at a time to bound memory."""
        tokens = tokens if isinstance(tokens, Tensor) else torch.from_numpy(np.array(tokens, np.int64))
        if tokens.ndim not in (2, 3) or tokens.shape[-2] != self.codec.codebooks or not tokens.numel():
            raise UserError(
                f"tokens must be [{self.codec.codebooks}, frames] or a batch of those, not {list(tokens.shape)}."
            )
        if tokens.ndim == 2:
            return np.concatenate(list(self.audio_blocks(tokens)))
        return np.stack([self.to_audio(row) for row in tokens])

    def audio_blocks(self, tokens: Tensor) -> Iterator[np.ndarray]:
        """The samples of [K, T] tokens, in constant memory."""
        pieces = decode_stream(self.codec, [tokens.to(self.device)], self.frames(DECODED_SECONDS))
        return (samples for _, samples in pieces)

    def to_tokens(self, samples: np.ndarray) -> Tensor:
        """[K, T] tokens of mono audio at `sample_rate`."""
        if np.ndim(samples) != 1 or not len(samples):
            raise UserError(
                f"samples must be mono, with one axis, not {list(np.shape(samples))}. See audiotrain.audio.read."
            )
        padded = np.pad(np.asarray(samples, np.float32), (0, -len(samples) % self.codec.hop))
        return self.codec.encode(torch.from_numpy(padded)[None].to(self.device))[0]

    def _recording(self, path: str | os.PathLike[str], frames: int) -> np.ndarray:
        """At most a recording's last `frames` frames."""
        if not isinstance(path, str | os.PathLike):
            raise UserError("prompt_audio must be the path of a file. audiotrain.audio.write saves samples as one.")
        samples = np.zeros(0, np.float32)
        for block in audio.stream(Path(path).expanduser(), self.sample_rate):
            samples = np.concatenate([samples, block])[-frames * self.codec.hop :]
        if len(samples) < self.codec.hop:
            raise UserError(f"{path} has no audio to carry on from. Give a recording of a few seconds.")
        return samples[len(samples) % self.codec.hop :]

    def _known_labels(self, labels: Mapping[str, str]) -> dict[str, str]:
        if not isinstance(labels, Mapping):
            raise UserError(f'labels must be a dictionary, such as {{"artist": "Ana"}}, not {labels!r}.')
        known = {}
        for name, value in labels.items():
            if name not in self.labels:
                raise UserError(f"This model has no label {name}. Its labels: {listing(self.labels) or 'none'}.")
            known[name] = unicodedata.normalize("NFC", str(value).strip())
            if known[name] not in self.labels[name]:
                raise UserError(
                    f"This model was not trained on the {name} {value}.{suggest(value, self.labels[name])} "
                    f"It knows: {listing(self.labels[name], 30)}."
                )
        return known

    def _sampling(self, **given: Any) -> Sampling:
        return replace(self.sampling, **{name: value for name, value in given.items() if value is not None})

    def _generator(self, seed: int | None) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(secrets.randbits(63) if seed is None else seed % 2**63)

    @torch.no_grad()
    def context(self, prompts: Sequence[Prompt]) -> Context | None:
        """What the language model reads."""
        if not self.conditioner.active or all(prompt.null for prompt in prompts):
            return None
        context = self.conditioner(
            Conditions(*(ids.to(self.device) for ids in self.conditioner.encode_prompts(prompts)))
        )
        dtype = self.lm.embedding.weight.dtype
        return context._replace(
            states=context.states.to(dtype), bias=None if context.bias is None else context.bias.to(dtype)
        )


def merged(bundle: Bundle) -> Bundle:
    merge_lora(bundle.lm)
    bundle.adapter = None
    return bundle


def texts_of(text: str | Sequence[str]) -> list[str]:
    if not isinstance(text, str) and not text:
        raise UserError("The list of texts is empty. Give at least one.")
    return [text] if isinstance(text, str) else list(text)


def one_text(text: str) -> list[str]:
    if not isinstance(text, str):
        raise UserError("stream takes one text. For several, call it for each, or use generate.")
    return [text]


def refuse_unknown(options: Mapping[str, Any], method: Callable[..., Any]) -> None:
    known = [name for name, one in inspect.signature(method).parameters.items() if one.kind == one.KEYWORD_ONLY]
    for name in options:
        raise UserError(f"This model has no option {name}.{suggest(name, known)} Its options: {listing(known)}.")
