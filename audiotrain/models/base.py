"""`AudioLM`, the base class of the model families."""

from __future__ import annotations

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
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from audiotrain import audio
from audiotrain.codec.base import Codec, encode_channels
from audiotrain.codec.rebuildable import Rebuildable, is_built_in
from audiotrain.codec.streaming import decode_stream
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import Corpus
from audiotrain.data.augment import Augmentation
from audiotrain.data.batches import Batch, full_prompt
from audiotrain.data.features import FeatureReader
from audiotrain.data.windows import Framing, Variant
from audiotrain.models.losses import CrossEntropy, Loss
from audiotrain.models.takes import SEED_BITS, Round, Take
from audiotrain.nn.conditioners import Conditioner, Prompt
from audiotrain.nn.context import Context, to_device
from audiotrain.nn.decoding import Sampling, whole_number
from audiotrain.nn.lm import LanguageModel, LMOutput
from audiotrain.nn.lora import merge_lora
from audiotrain.utils.errors import UserError, listing, suggest
from audiotrain.utils.files import StrPath

if TYPE_CHECKING:
    from audiotrain.config.settings import Settings

DECODED_SECONDS = 30  # At once. EnCodec needs about 35 MB for each second.
MAX_LISTED_VALUES = 30  # Of a label.
MAX_SECONDS = 24 * 3600
LOSSES_PREFIX = "losses."  # Of the tensors that only training needs.


class Chunk(NamedTuple):
    """A part of a stream."""

    samples: np.ndarray  # Float32 [samples], or [2, samples] from a stereo model, at the model's `sample_rate`.
    tokens: Tensor  # [K, T]


class GivenConditions(NamedTuple):
    """The `conditions` of a call to `generate`, checked and read. Each dictionary is by conditioner name."""

    features: dict[str, np.ndarray]
    frames: dict[str, int]  # How long each of those lasts.
    texts: dict[str, str]  # For text encoders that read a column.


class AudioLM(nn.Module, ABC):
    """A whole model: a frozen codec, a conditioner and a language model, with defaults for generating.

    A subclass is a model family. It holds all that is particular to the family, in the order of the sections below.
    """

    family: ClassVar[str]  # Its name in stored models.
    configured_as: ClassVar[str]  # The `settings.task` of the solvers that train it.
    solvers: ClassVar[str]  # Those solvers, for messages.
    makes: ClassVar[str]  # "music" or "speech".
    lm_class: ClassVar[type[LanguageModel]] = LanguageModel
    conditioner_class: ClassVar[type[Conditioner]] = Conditioner
    default_label: ClassVar[str]  # The tag that gets a learned embedding, unless the config names others.
    takes_labels: ClassVar[bool] = True
    finetuning_adds_labels: ClassVar[bool] = True  # Whether a base model that lacks the default label is given it.
    learns_null_condition: ClassVar[bool] = True  # Otherwise it cannot be guided.
    longest_example: ClassVar[float] = math.inf  # In seconds, of a clip whose text prompts a sample during training.

    def __init__(
        self, codec: Codec, conditioner: Conditioner, lm: LanguageModel, window: int, sampling: Sampling
    ) -> None:
        super().__init__()
        self.codec = codec
        self.conditioner = conditioner
        self.lm = lm
        self.losses = nn.ModuleDict()  # Training sets these, and `loss_weights`. A loaded model has none.
        self.loss_weights: dict[str, float] = {}
        self.window = window  # The most frames that the model saw at once in training.
        self.sampling = sampling
        self.origin: dict[str, Any] = {}  # For a loaded model, its `step` and which `weights` it holds.
        self.adapter: dict[str, Any] | None = None  # A LoRA's rank, alpha and base, until it is merged.
        self.sources: dict[str, str] = {}  # For each part that came from a published model, that model's name.
        self.default_caption = ""  # What the training clips that had no caption were given.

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
        return self.lm.device

    @property
    def longest_generation(self) -> int:
        """The most frames that the model makes from one prompt without a break."""
        return self.window

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def feature_readers(self) -> dict[str, FeatureReader]:
        """A reader for each frame conditioner, by its name."""
        framing = Framing.of(self.codec, self.channels)
        named = self.conditioner.named
        return {
            name: (named[name].reader_class or FeatureReader)(
                name, named[name], framing, self.lm.delay_pattern.max_delay
            )
            for name in self.conditioner.names_reading("audio")
        }

    def custom_parts(self) -> dict[str, type]:
        """The user's own classes that the model is made of, by the config key that chooses each."""
        parts: dict[str, Rebuildable | None] = {"codec": self.codec, "conditioners.description": self.conditioner.text}
        parts |= {f"conditioners.{name}": encoder for name, encoder in self.conditioner.named.items()}
        classes = {key: part.built_class for key, part in parts.items() if part is not None}
        for name, spec in self.lm.custom_classes().items():
            classes["model" if name == "model" else f"model.{name}"] = spec.cls
        return {key: cls for key, cls in classes.items() if not is_built_in(cls)}

    def plugin_modules(self) -> list[str]:
        """The modules to give as `plugins` when loading this model. A script's or a notebook's classes have none."""
        return sorted({cls.__module__ for cls in self.custom_parts().values()} - {"__main__"})

    def set_window(self, frames: int) -> None:
        self.window = frames
        for reader in self.feature_readers().values():
            reader.cover_window(frames)

    def merge_lora(self) -> Self:
        """Merge any LoRA into its base, in place."""
        merge_lora(self.lm)
        self.adapter = None
        return self

    def sharing_weights(self) -> Self:
        """A copy without the losses, which takes next to no memory. Merging it leaves the original as it is."""
        twin = copy.copy(self)
        twin._modules = dict(self._modules)
        twin.lm = copy.deepcopy(self.lm, {id(weight): weight for weight in self.lm.parameters()})
        twin.losses = nn.ModuleDict()
        twin.origin = dict(self.origin)
        return twin

    # Building a new model from the config

    @classmethod
    def default_caption_for(cls, settings: Settings, clips: Sequence[Clip]) -> str:
        """The text that a new model is given for the clips that have none."""
        return ""

    @classmethod
    @abstractmethod
    def training_texts(cls, settings: Settings, clips: Sequence[Clip]) -> Sequence[str]:
        """Each clip's text as a new model will read it."""

    @classmethod
    def lm_options(cls, settings: Settings, codec: Codec, conditioner: Conditioner) -> dict[str, Any]:
        """The arguments of a new `lm_class`, beside its sizes."""
        return {}

    @classmethod
    @abstractmethod
    def from_config(
        cls,
        settings: Settings,
        clips: Sequence[Clip],
        texts: Sequence[str],
        codec: Codec,
        conditioner: Conditioner,
        lm: LanguageModel,
    ) -> Self:
        """An untrained model around these parts. `texts` is what `training_texts` returned."""

    # Adapting a trained model to new data. Each method that changes it returns a line for each change.

    @abstractmethod
    def fixed_settings(self) -> dict[str, Any]:
        """The values of the family's own config keys that this model has, and that fine-tuning cannot change."""

    @abstractmethod
    def adapt_to_text(self, settings: Settings, clips: Sequence[Clip]) -> list[str]:
        """Prepare the model for the text of new clips."""

    def refresh_text(self, settings: Settings) -> list[str]:
        """Give a resumed model what the user's own files, such as a lexicon, now say."""
        return []

    def _grow_vocabulary(self, texts: Iterable[str]) -> list[str]:
        added = self.conditioner.grow_vocabulary(texts)
        return [f"grown: the vocabulary, by {listing(map(repr, added))}"] if added else []

    # Text and prompts

    @abstractmethod
    def texts_as_read(self, clips: Sequence[Clip], cache: Path) -> Sequence[str]:
        """Each clip's text as this model reads it."""

    @abstractmethod
    def text_summary(self, clips: Sequence[Clip]) -> str | None:
        """A line on the text that the model is conditioned on, for the summary at the start of training."""

    def transcript(self, text: str, cache: Path | None = None) -> str:
        """The symbols that the model must say for a text. Empty if text only describes the audio."""
        return ""

    def text_to_type(self, prompt: Prompt, clip: Clip | None) -> str:
        """What a person would give `generate` for a sample's prompt, which may come from a clip."""
        return prompt.text

    def prompt_for(self, clip: Clip, offset: float = 0.0, cache: Path | None = None) -> Prompt:
        """All that the model can use of a clip, from `offset` seconds on."""
        transcript = self.transcript(clip.text, cache)
        full = full_prompt(clip, self.conditioner.label_names, transcript, default_caption=self.default_caption)
        labels = {name: value for name, value in full.labels.items() if value in self.labels.get(name, [value])}
        first = round(offset * self.codec.frame_rate)
        features = {
            name: reader.read_crop(Variant(clip), Augmentation(), first, self.longest_generation)
            for name, reader in self.feature_readers().items()
        }
        return replace(full, labels=labels, features=features)

    # Training

    def batch_options(self, settings: Settings, corpus: Corpus, clips: Sequence[Clip]) -> dict[str, Any]:
        """The optional fields of a `BatchSource` for some of a corpus's clips."""
        return {}

    def forward(self, batch: Batch) -> LMOutput:
        """The predictions for a batch of training or validation, with its tokens already on the model's device."""
        return self._predict(batch, self.conditioner(batch.conditions))

    def _predict(self, batch: Batch, context: Context | None) -> LMOutput:
        output = self.lm.compute_predictions(batch.tokens, context)
        output.model = self
        return output

    def default_losses(self, settings: Settings) -> dict[str, tuple[Loss, float]]:
        """The family's losses with their weights, by name. "ce" comes first."""
        return {"ce": (CrossEntropy(), 1.0)}

    def compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        """Each of `losses`, unweighted and summed over the batch."""
        output = self.forward(batch)  # FSDP hooks this whole method, so that the losses too can use the weights.
        sums = {name: loss(output, batch) for name, loss in self.losses.items()}
        for name, total in sums.items():
            if not isinstance(total, Tensor) or total.ndim:
                found = f"the shape {list(total.shape)}" if isinstance(total, Tensor) else f"a {type(total).__name__}"
                raise UserError(f"losses.{name} must return one number as a tensor, not {found}. End it with .sum().")
        return sums

    def validation_error(self, batch: Batch) -> Tensor | None:
        """For a family whose cross-entropy does not track quality: a figure that does, summed as the losses are."""
        return None

    def attention_map(self, prompt: Prompt, tokens: Tensor) -> Tensor | None:
        """[S, T]: where in its text the model looks at each frame of [K, T] tokens, if that shows an alignment."""
        return None

    # Generating

    @abstractmethod
    def generate(self, text: str | Sequence[str], **options: Any) -> Any:
        """Float32 audio at `sample_rate`: [samples] or [2, samples] for one text, and one such for each of a list."""

    @abstractmethod
    def stream(self, text: str = "", **options: Any) -> Iterator[Chunk]:
        """`generate` for one text, chunk by chunk as it is made, with the same tokens for the same seed."""

    @abstractmethod
    def take(self, text: str, **options: Any) -> Take:
        """Check a text and the options of `generate`, and make no sound yet."""

    @abstractmethod
    def perform(self, takes: Sequence[Take]) -> Round:
        """The next part of each take, as one batch. Call it again for those that are not then `finished`."""

    def play(self, take: Take) -> Iterator[np.ndarray]:
        """All of one take's sound, as it is made."""
        while not take.finished:
            yield from (samples for _, samples in self.perform([take]) if samples.size)

    @abstractmethod
    def sample_previews(self, prompts: Sequence[Prompt], duration: float | None, seed: int) -> list[Tensor]:
        """[K, T] tokens for each of training's prompts, with the model's defaults and no checks or warnings."""

    def generate_blocks(self, texts: Sequence[str], **options: Any) -> list[Iterable[np.ndarray]]:
        """`generate` for writing files: each text's audio as consecutive blocks of samples."""
        return [[samples] for samples in self.generate(texts, **options)]

    def generate_each(self, texts: Sequence[str], seeds: Sequence[int], **options: Any) -> list[Iterable[np.ndarray]]:
        """As `generate_blocks`, but each text sounds as it would alone, with its own seed."""
        return [self.generate_blocks([text], seed=seed, **options)[0] for text, seed in zip(texts, seeds, strict=True)]

    @classmethod
    @abstractmethod
    def family_options(cls) -> list[str]:
        """The options that `generate` may take in this family."""

    def option_names(self) -> list[str]:
        """The options that this model's `generate` takes."""
        return self.family_options()

    @torch.no_grad()
    def context(self, prompts: Sequence[Prompt]) -> Context | None:
        """The prompts as the language model reads them, in its precision. None is the null condition."""
        is_null = all(prompt.null for prompt in prompts) and not self.conditioner.has_feature_prefix
        if is_null or not self.conditioner.active:
            return None
        return self.conditioner(to_device(self.conditioner.encode_prompts(prompts), self.device)).in_precision(
            self.lm.dtype
        )

    def _windowed(
        self, prompts: Sequence[Prompt], first: int, frames: int, lead_in: Mapping[str, np.ndarray] | None = None
    ) -> list[Prompt]:
        """The prompts with their features cut to a run of frames. `first` is negative in a prompt's `lead_in`."""
        readers = self.feature_readers()

        def window(name: str, features: np.ndarray) -> np.ndarray:
            return readers[name].window(features, (lead_in or {}).get(name), first, frames)

        return [
            replace(prompt, features={name: window(name, features) for name, features in prompt.features.items()})
            for prompt in prompts
        ]

    def _lead_in(self, prompts: Sequence[Prompt], recording: Tensor | None) -> dict[str, np.ndarray]:
        """The features of the [K, P] tokens that generation continues, for the conditions that the prompts give."""
        names = {name for prompt in prompts for name in prompt.features}
        if not names or recording is None or not recording.shape[1]:
            return {}
        samples = self.to_audio(recording)
        return {name: reader.of_samples(samples) for name, reader in self.feature_readers().items() if name in names}

    # Between seconds, samples and tokens

    def frames(self, duration: float | None, name: str = "duration") -> int:
        """Seconds as frames. None is the trained window. `name` is what an error calls the duration."""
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
        blocks = decode_stream(self.codec, [tokens.to(self.device)], self.frames(DECODED_SECONDS))
        return (samples for _, samples in blocks)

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

    # From a caller's options to what decoding takes

    def _read_conditions(self, conditions: Mapping[str, Any] | None) -> GivenConditions:
        """Check each value against its conditioner, and extract the features of those that are recordings."""
        given = GivenConditions({}, {}, {})
        if conditions is None:
            return given
        if not isinstance(conditions, Mapping):
            raise UserError('conditions must be a dictionary by name, such as {"loudness": torch.ones(100, 1)}.')
        readers = self.feature_readers()
        known = [*readers, *self.conditioner.names_reading("column")]
        for name, value in conditions.items():
            if name not in known:
                raise UserError(
                    f"This model has no condition {name}.{suggest(str(name), known)} "
                    f"Its conditions: {listing(known) or 'none'}."
                )
            if name in readers:
                given.features[name], given.frames[name] = readers[name].of_value(value)
            elif isinstance(value, str):
                given.texts[name] = value
            else:
                raise UserError(f"The condition {name} is read by a text encoder, so it must be a string.")
        return given

    def _end_of_recording(self, path: StrPath, max_frames: int) -> np.ndarray:
        """The samples of a recording's last whole frames."""
        if not isinstance(path, str | os.PathLike):
            raise UserError("prompt_audio must be the path of a file. audiotrain.audio.write saves samples as one.")
        hop = self.codec.hop
        samples = audio.silence(0, self.channels)
        for block in audio.stream(Path(path).expanduser(), self.sample_rate, channels=self.channels):
            samples = np.concatenate([samples, block], -1)[..., -max_frames * hop :]
        if samples.shape[-1] < hop:
            raise UserError(f"{path} has no audio to continue. Give a recording of a few seconds.")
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
        """[K, 0]: the prefix where there is no recording to continue."""
        return torch.zeros(self.lm.codebooks, 0, dtype=torch.long, device=self.device)

    # Storing

    def to_config(self) -> dict[str, Any]:
        """The keyword arguments of this family's constructor, in plain types."""
        return {}
