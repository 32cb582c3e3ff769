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
from audiotrain.codec.base import Codec, encode_channels
from audiotrain.codec.streaming import decode_stream
from audiotrain.corpus.clip import Clip
from audiotrain.models.takes import Round, Take
from audiotrain.nn.conditioners.conditioner import Conditioner
from audiotrain.nn.conditioners.prompts import Prompt, on_device
from audiotrain.nn.context import Context
from audiotrain.nn.lm import LanguageModel
from audiotrain.nn.lora import merge_lora
from audiotrain.nn.sampling import Sampling, whole_number
from audiotrain.utils.errors import UserError, listing, suggest
from audiotrain.utils.files import StrPath

DECODED_SECONDS = 30  # At once. EnCodec needs about 35 MB for each.
MAX_LISTED_VALUES = 30  # Of a label.
MAX_SECONDS = 24 * 3600
SEED_BITS = 63


class Chunk(NamedTuple):
    samples: np.ndarray  # Float32 [samples], or [2, samples] from a stereo model, at the model's `sample_rate`.
    tokens: Tensor  # [K, T]


class AudioLM(nn.Module, ABC):
    """What every model has. `MusicModel` and `TTSModel` add their ways of generating."""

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
        self.default_caption = ""  # What the training clips that had no caption were given.
        self.fast = False  # Whether decoding may bypass the modules' hooks, which training relies on.

    @property
    def sample_rate(self) -> int:
        return self.codec.sample_rate

    @property
    def channels(self) -> int:
        """1 or 2. A stereo model has a stream for each of the codec's codebooks in each channel."""
        return self.lm.codebooks // self.codec.codebooks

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
        """Float32 audio at `sample_rate`: [samples] or [2, samples] for one text, and such for each of a list."""

    @abstractmethod
    def stream(self, text: str = "", **options: Any) -> Iterator[Chunk]:
        """`generate` for one text, piece by piece as it is made, with the same tokens for the same seed."""

    def take(self, text: str, **options: Any) -> Take:
        """Check a text and the options of `generate`, and make no sound yet."""
        raise NotImplementedError

    def perform(self, takes: Sequence[Take]) -> Round:
        """The next part of each take, as one batch. Call it again for those that are not then `finished`."""
        raise NotImplementedError

    def play(self, take: Take) -> Iterator[np.ndarray]:
        """All of one take's sound, as it is made."""
        while not take.finished:
            yield from (samples for _, samples in self.perform([take]) if samples.size)

    @abstractmethod
    def sample_previews(self, prompts: Sequence[Prompt], duration: float | None, seed: int) -> list[Tensor]:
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

    @property
    def format_needed(self) -> int:
        """The first format that can hold it, so that as many releases as possible can open it."""
        return 1 if self.channels == 1 and not self.conditioner.settings() else 2

    def description_entries(self) -> dict[str, Any]:
        """What this class adds to the model's description, in plain types."""
        return {}

    @classmethod
    def arguments_from(cls, description: Mapping[str, Any]) -> dict[str, Any] | None:
        """What this class's constructor takes beyond `AudioLM`'s. None if the description is another class's."""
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
        """[K, T] tokens to [samples], or [B, K, T] to [B, samples]. In stereo each is [2, samples]."""
        if not isinstance(tokens, Tensor):
            tokens = torch.from_numpy(np.array(tokens, np.int64))
        codebooks = self.lm.codebooks
        if tokens.ndim not in (2, 3) or tokens.shape[-2] != codebooks or not tokens.numel():
            raise UserError(f"tokens must be [{codebooks}, frames] or a batch of those, not {list(tokens.shape)}.")
        if tokens.ndim == 3:
            return np.stack([self.to_audio(row) for row in tokens])
        return np.concatenate(list(self.audio_blocks(tokens)), -1)

    def audio_blocks(self, tokens: Tensor) -> Iterator[np.ndarray]:
        """The samples of [K, T] tokens, in constant memory."""
        pieces = decode_stream(self.codec, [tokens.to(self.device)], self.frames(DECODED_SECONDS))
        return (samples for _, samples in pieces)

    def to_tokens(self, samples: np.ndarray) -> Tensor:
        """[K, T] tokens of audio at `sample_rate`: [samples] or, for a stereo model, also [2, samples]."""
        shape = np.shape(samples)
        is_stereo = self.channels == 2 and shape[:-1] == (2,)
        if not (len(shape) == 1 or is_stereo) or not shape[-1]:
            wanted = "mono, with one axis" if self.channels == 1 else "[samples] or [2, samples]"
            raise UserError(f"samples must be {wanted}, not {list(shape)}. See audiotrain.audio.read.")
        by_channel = np.broadcast_to(np.asarray(samples, np.float32), (self.channels, shape[-1]))
        to_whole_frames = -shape[-1] % self.codec.hop
        padded = np.pad(by_channel, ((0, 0), (0, to_whole_frames)))
        return encode_channels(self.codec, torch.from_numpy(padded)[None].to(self.device))[0]

    @torch.no_grad()
    def context(self, prompts: Sequence[Prompt]) -> Context | None:
        """The prompts as the language model reads them, in its precision. None is the null condition."""
        if not self.conditioner.active or all(prompt.null for prompt in prompts):
            return None
        return self._encode_prompts(prompts)

    def set_window(self, frames: int) -> None:
        self.window = frames

    def prompt_for(self, prompt: Prompt, clip: Clip, offset: float = 0.0) -> Prompt:
        """A clip's prompt, with whatever more this model reads of that clip from `offset` seconds on."""
        return prompt

    @torch.no_grad()
    def _encode_prompts(self, prompts: Sequence[Prompt]) -> Context:
        conditions = on_device(self.conditioner.encode_prompts(prompts), self.device)
        return self.conditioner(conditions).in_precision(self.lm.embedding.weight.dtype)

    # From a caller's options to what decoding takes.

    def _end_of_recording(self, path: StrPath, max_frames: int) -> np.ndarray:
        """The samples of a recording's last whole frames."""
        if not isinstance(path, str | os.PathLike):
            raise UserError("prompt_audio must be the path of a file. audiotrain.audio.write saves samples as one.")
        hop = self.codec.hop
        samples = audio.silence(0, self.channels)
        for block in audio.stream(Path(path).expanduser(), self.sample_rate, channels=self.channels):
            samples = np.concatenate([samples, block], -1)[..., -max_frames * hop :]
        if samples.shape[-1] < hop:
            raise UserError(f"{path} has no audio to carry on from. Give a recording of a few seconds.")
        return samples[..., samples.shape[-1] % hop :]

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


def merged(bundle: AudioLM) -> AudioLM:
    """Merge any LoRA into its base, in place."""
    merge_lora(bundle.lm)
    bundle.adapter = None
    return bundle


def sharing_weights(bundle: AudioLM) -> AudioLM:
    """A copy that takes next to no memory. Merging it, or changing its `origin`, leaves the original as it is."""
    twin = copy.copy(bundle)
    twin._modules = dict(bundle._modules)
    already_copied = {id(weight): weight for weight in bundle.lm.parameters()}
    twin.lm = copy.deepcopy(bundle.lm, already_copied)
    twin.origin = dict(bundle.origin)
    return twin
