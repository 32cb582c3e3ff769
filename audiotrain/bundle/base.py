"""A whole model: codec, conditioner and language model, with its defaults for generating."""

import copy
import math
import os
import secrets
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from audiotrain import audio
from audiotrain.codec.base import Codec
from audiotrain.errors import UserError, listing, suggest
from audiotrain.files import StrPath
from audiotrain.generation.sampling import Sampling, whole_number
from audiotrain.generation.streaming import decode_stream
from audiotrain.model.conditioners.conditioner import Conditioner
from audiotrain.model.conditioners.prompts import Conditions, Prompt
from audiotrain.model.context import Context
from audiotrain.model.lm import LanguageModel
from audiotrain.model.lora import merge_lora

DECODED_SECONDS = 30  # At once. EnCodec needs about 35 MB for each.
MAX_LISTED_VALUES = 30  # Of a label.
MAX_SECONDS = 24 * 3600
SEED_BITS = 63


class Chunk(NamedTuple):
    samples: np.ndarray  # Mono float32, at the model's `sample_rate`.
    tokens: Tensor  # [K, T]


class Bundle(nn.Module, ABC):
    """What every model has. `Composer` and `Voice` add their ways of generating."""

    task: ClassVar[str] = "audio"  # The name of the task that trains it.
    makes: ClassVar[str] = "audio"  # Music or speech.
    pipeline_tag: ClassVar[str] = "text-to-audio"  # The Hugging Face hub's name for that.
    conditioner_class: ClassVar[type[Conditioner]] = Conditioner
    lm_class: ClassVar[type[LanguageModel]] = LanguageModel

    def __init__(
        self, codec: Codec, conditioner: Conditioner, lm: LanguageModel, window: int, sampling: Sampling
    ) -> None:
        super().__init__()
        self.codec = codec
        self.conditioner = conditioner
        self.lm = lm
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

    @property
    def longest_piece(self) -> int:
        """The most frames that it makes from one prompt without a break."""
        return self.window

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    # Generating.

    @abstractmethod
    def generate(self, text: str | Sequence[str], **options: Any) -> Any:
        """Mono float32 audio at `sample_rate`: [samples] for one text, and one such for each of a list."""

    @abstractmethod
    def stream(self, text: str = "", **options: Any) -> Iterator[Chunk]:
        """`generate` for one text, piece by piece as it is made, with the same tokens for the same seed."""

    @abstractmethod
    def demonstrate(self, prompts: Sequence[Prompt], duration: float | None, seed: int) -> list[Tensor]:
        """[K, T] tokens for each of training's prompts, with the model's defaults and no checks or notes."""

    def generate_blocks(self, texts: Sequence[str], **options: Any) -> list[Iterable[np.ndarray]]:
        """`generate` for writing files: each text's audio as consecutive blocks of samples."""
        return [[samples] for samples in self.generate(texts, **options)]

    def generate_each(self, texts: Sequence[str], seeds: Sequence[int], **options: Any) -> list[Iterable[np.ndarray]]:
        """As `generate_blocks`, but each text sounds as it would alone, with its own seed."""
        return [self.generate_blocks([text], seed=seed, **options)[0] for text, seed in zip(texts, seeds, strict=True)]

    @classmethod
    def option_names(cls) -> list[str]:
        """The options that `generate` takes."""
        return []

    # Being stored.

    def description_entries(self) -> dict[str, Any]:
        """What this class adds to the model's description, in plain types."""
        return {}

    @classmethod
    def arguments_from(cls, description: Mapping[str, Any]) -> dict[str, Any] | None:
        """What this class's constructor takes beyond `Bundle`'s. None if the description is another class's."""
        return {}

    # Between seconds, samples and tokens.

    def frames(self, duration: float | None, name: str = "duration") -> int:
        """Seconds in frames. None is the trained window. `name` is what an error calls the duration."""
        if duration is None:
            return self.window
        if not (isinstance(duration, Real) and math.isfinite(duration) and duration > 0):
            raise UserError(f"{name} must be a number of seconds above 0, not {duration!r}.")
        if duration > MAX_SECONDS:
            raise UserError(f"{name} is {duration:g} seconds, which is over the limit of {MAX_SECONDS:,}: a day.")
        return max(1, round(duration * self.codec.frame_rate))

    def to_audio(self, tokens: Tensor | np.ndarray) -> np.ndarray:
        """[K, T] tokens to [samples], or [B, K, T] to [B, samples], a piece at a time to bound memory."""
        if not isinstance(tokens, Tensor):
            tokens = torch.from_numpy(np.array(tokens, np.int64))
        codebooks = self.codec.codebooks
        if tokens.ndim not in (2, 3) or tokens.shape[-2] != codebooks or not tokens.numel():
            raise UserError(f"tokens must be [{codebooks}, frames] or a batch of those, not {list(tokens.shape)}.")
        if tokens.ndim == 3:
            return np.stack([self.to_audio(row) for row in tokens])
        return np.concatenate(list(self.audio_blocks(tokens)))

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
        to_whole_frames = -len(samples) % self.codec.hop
        padded = np.pad(np.asarray(samples, np.float32), (0, to_whole_frames))
        batch = torch.from_numpy(padded)[None].to(self.device)
        return self.codec.encode(batch)[0]

    @torch.no_grad()
    def context(self, prompts: Sequence[Prompt]) -> Context | None:
        """The prompts as the language model reads them, in its precision. None is the null condition."""
        if not self.conditioner.active or all(prompt.null for prompt in prompts):
            return None
        conditions = self.conditioner.encode_prompts(prompts)
        context = self.conditioner(Conditions(*(ids.to(self.device) for ids in conditions)))
        dtype = self.lm.embedding.weight.dtype
        return context._replace(
            states=context.states.to(dtype),
            bias=None if context.bias is None else context.bias.to(dtype),
            prefix=None if context.prefix is None else context.prefix.to(dtype),
        )

    # From a caller's options to what decoding takes.

    def _end_of_recording(self, path: StrPath, max_frames: int) -> np.ndarray:
        """The samples of a recording's last whole frames."""
        if not isinstance(path, str | os.PathLike):
            raise UserError("prompt_audio must be the path of a file. audiotrain.audio.write saves samples as one.")
        hop = self.codec.hop
        samples = np.zeros(0, np.float32)
        for block in audio.stream(Path(path).expanduser(), self.sample_rate):
            samples = np.concatenate([samples, block])[-max_frames * hop :]
        if len(samples) < hop:
            raise UserError(f"{path} has no audio to carry on from. Give a recording of a few seconds.")
        return samples[len(samples) % hop :]

    def _known_labels(self, labels: Mapping[str, str]) -> dict[str, str]:
        """The labels as training spelled them. Raises for a name or value that it never saw."""
        if not isinstance(labels, Mapping):
            raise UserError(f'labels must be a dictionary, such as {{"artist": "Ana"}}, not {labels!r}.')
        return {name: self._known_value(name, value) for name, value in labels.items()}

    def _known_value(self, label: str, value: str) -> str:
        if label not in self.labels:
            raise UserError(f"This model has no label {label}. Its labels: {listing(self.labels) or 'none'}.")
        known = self.labels[label]
        normalised = unicodedata.normalize("NFC", str(value).strip())
        if normalised not in known:
            raise UserError(
                f"This model was not trained on the {label} {value}.{suggest(normalised, known)} "
                f"It knows: {listing(known, MAX_LISTED_VALUES)}."
            )
        return normalised

    def _sampling(self, **options: Any) -> Sampling:
        """The model's defaults, with the options that are not None."""
        given = {name: value for name, value in options.items() if value is not None}
        return replace(self.sampling, **given)

    def _generator(self, seed: int | None) -> torch.Generator:
        if seed is None:
            seed = secrets.randbits(SEED_BITS)
        whole_seed = whole_number("seed", seed)
        return torch.Generator(self.device).manual_seed(whole_seed % 2**SEED_BITS)

    def _no_tokens(self) -> Tensor:
        """[K, 0]: the prefix where there is nothing to carry on from."""
        return torch.zeros(self.lm.codebooks, 0, dtype=torch.long, device=self.device)


def merged(bundle: Bundle) -> Bundle:
    """Merge any LoRA into its base, in place."""
    merge_lora(bundle.lm)
    bundle.adapter = None
    return bundle


def sharing_weights(bundle: Bundle) -> Bundle:
    """A copy that takes next to no memory. Merging it, or changing its `origin`, leaves the original as it is."""
    twin = copy.copy(bundle)
    twin._modules = dict(bundle._modules)
    already_copied = {id(weight): weight for weight in bundle.lm.parameters()}
    twin.lm = copy.deepcopy(bundle.lm, already_copied)
    twin.origin = dict(bundle.origin)
    return twin
