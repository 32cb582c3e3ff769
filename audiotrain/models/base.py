"""`AudioLM`, the base class of the model families."""

from __future__ import annotations

import copy
import inspect
import math
import os
import sys
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from audiotrain import audio
from audiotrain.codec.base import Codec, decode_stream, encode_channels
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import Corpus
from audiotrain.data.batches import Batch, full_prompt
from audiotrain.data.features import FeatureReader
from audiotrain.data.windows import Framing
from audiotrain.models import generation
from audiotrain.models.generation import Chunk, DecodedFrames, GenerationOptions, GenerationRequest
from audiotrain.models.losses import CrossEntropy, Loss
from audiotrain.nn.conditioners import Conditioner, Prompt
from audiotrain.nn.context import Context, to_device
from audiotrain.nn.decoding import Generators, Sampling
from audiotrain.nn.lm import LanguageModel, LMOutput
from audiotrain.nn.lora import merge_lora
from audiotrain.utils import console
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.errors import UserError, listing, suggest
from audiotrain.utils.files import StrPath
from audiotrain.utils.rebuildable import Rebuildable, is_built_in

if TYPE_CHECKING:
    from audiotrain.config.settings import Config

DECODED_SECONDS = 30  # At once. EnCodec needs about 35 MB for each second.
MAX_LISTED_VALUES = 30  # Of a label.
MAX_SECONDS = 24 * 3600
LOSSES_PREFIX = "losses."  # Of the tensors that only training needs.


class AudioLM(nn.Module, ABC):
    """A whole model: a frozen codec, a conditioner and a language model, with defaults for generating.

    A subclass is a model family. It holds all that is particular to the family, in the order of the sections below.
    """

    family: ClassVar[str]  # Its name in stored models.
    configured_as: ClassVar[str]  # The `config.task` of the solvers that train it.
    solvers: ClassVar[str]  # Those solvers, for messages.
    makes: ClassVar[str]  # "music" or "speech".
    lm_class: ClassVar[type[LanguageModel]] = LanguageModel
    conditioner_class: ClassVar[type[Conditioner]] = Conditioner
    default_label: ClassVar[str]  # The tag that gets a learned embedding, unless the config names others.
    takes_labels: ClassVar[bool] = True
    finetuning_adds_labels: ClassVar[bool] = True  # Whether a base model that lacks the default label is given it.
    learns_null_condition: ClassVar[bool] = True  # Otherwise it cannot be guided.
    longest_example: ClassVar[float] = math.inf  # In seconds, of a clip whose text prompts a sample during training.
    rows_at_once: ClassVar[int] = sys.maxsize  # The batch size of `generate`.
    first_row_alone: ClassVar[bool] = False  # Whether that makes a stream start sooner, at little cost in throughput.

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
        max_delay = self.lm.delay_pattern.max_delay
        return {
            name: (encoder.reader_class or FeatureReader)(name, encoder, framing, max_delay)
            for name, encoder in self.conditioner.named.items()
            if self.conditioner.sources[name] == "audio"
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
        """The modules to give as `plugins` when loading this model.

        A script's or a notebook's classes have none, and the plug-ins that ship with audiotrain need none.
        """
        modules = {cls.__module__ for cls in self.custom_parts().values()} - {"__main__"}
        return sorted(module for module in modules if not module.startswith("audiotrain."))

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
    def default_caption_for(cls, config: Config, clips: Sequence[Clip]) -> str:
        """The text that a new model is given for the clips that have none."""
        return ""

    @classmethod
    @abstractmethod
    def training_texts(cls, config: Config, clips: Sequence[Clip]) -> Sequence[str]:
        """Each clip's text as a new model will read it."""

    @classmethod
    def lm_options(cls, config: Config, codec: Codec, conditioner: Conditioner) -> dict[str, Any]:
        """The arguments of a new `lm_class`, beside its sizes."""
        return {}

    @classmethod
    @abstractmethod
    def from_config(
        cls,
        config: Config,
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
    def adapt_to_text(self, config: Config, clips: Sequence[Clip]) -> list[str]:
        """Prepare the model for the text of new clips."""

    def refresh_text(self, config: Config) -> list[str]:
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
            name: reader.of_clip(clip, first, self.longest_generation, cache or cache_folder())
            for name, reader in self.feature_readers().items()
        }
        return replace(full, labels=labels, features=features)

    # Training

    def batch_options(self, config: Config, corpus: Corpus, clips: Sequence[Clip]) -> dict[str, Any]:
        """The optional fields of a `BatchSource` for some of a corpus's clips."""
        return {}

    def forward(self, batch: Batch) -> LMOutput:
        """The predictions for a batch of training or validation, with its tokens already on the model's device."""
        return self._predict(batch, self.conditioner(batch.conditions))

    def _predict(self, batch: Batch, context: Context | None) -> LMOutput:
        output = self.lm.compute_predictions(batch.tokens, context)
        output.model = self
        return output

    def default_losses(self, config: Config) -> dict[str, tuple[Loss, float]]:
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

    # Generating. These methods are the same for every family, and `generation` says how they work.

    def generate(self, text: str | Sequence[str] = "", **options: Any) -> Any:
        """Float32 audio at `sample_rate`: [samples], or [2, samples] from a stereo model.

        A list of texts gives an array with one more axis for music of one length, and otherwise a list of arrays. Its
        first text has `seed` and each further text the next number, unless `seed` is a list too. The other options
        are those of the family's `check_options`.
        """
        clips = [np.concatenate(list(self.read_audio(request)), -1) for request in self._finished(text, options)]
        return clips[0] if isinstance(text, str) else np.stack(clips) if self._stacks(clips) else clips

    def generate_tokens(self, text: str | Sequence[str] = "", **options: Any) -> Any:
        """As `generate`, but the codec's [K, T] tokens in place of audio."""
        clips = [request.tokens() for request in self._finished(text, options)]
        return clips[0] if isinstance(text, str) else torch.stack(clips) if self._stacks(clips) else clips

    def stream(self, text: str = "", *, chunk_duration: float | None = None, **options: Any) -> Iterator[Chunk]:
        """`generate` for one text, chunk by chunk as it is made, with the same tokens for the same seed.

        A chunk is `chunk_duration` seconds of music, by default 1, or about a sentence of speech.
        """
        if chunk_duration is None:
            chunk_duration = generation.STREAMED_SECONDS
        elif self.makes != "music":
            raise UserError("Speech streams about a sentence at a time, so it takes no chunk_duration. Leave it out.")
        self.frames(chunk_duration, "chunk_duration")
        return generation.stream(self.take(text, **options), self.rows_at_once, self.first_row_alone, chunk_duration)

    def take(self, text: str, **options: Any) -> GenerationRequest:
        """Check a text and the options of `generate`, and return a request that has made no audio yet."""
        if not isinstance(text, str):
            raise UserError("stream and take each need one text. For several, call them for each, or use generate.")
        return self.take_all([text], **options)[0]

    def take_all(self, texts: Sequence[str], *, seed: Any = None, **options: Any) -> list[GenerationRequest]:
        """`take` for each text. The options are checked, and their files read, only once."""
        if not len(texts):
            raise UserError("The list of texts is empty. Give at least one.")
        seeds = generation.seeds_for(len(texts), seed)
        with console.distinct_warnings(set()):
            checked = self.check_options(**options)
            return [self.make_request(text, checked, seed) for text, seed in zip(texts, seeds, strict=True)]

    def perform(self, requests: Sequence[GenerationRequest]) -> Iterator[tuple[GenerationRequest, np.ndarray]]:
        """Advance several requests together, and yield each with its new samples, which may be none.

        This makes all of a piece of music, or one chunk of speech. Call it again for requests that are not `finished`.
        """
        return generation.perform(requests)

    def play(self, request: GenerationRequest) -> Iterator[np.ndarray]:
        """All of one request's samples, each as soon as it can be heard."""
        while not request.finished:
            yield from (samples for _, samples in self.perform([request]) if samples.size)

    def read_audio(self, request: GenerationRequest) -> Iterator[np.ndarray]:
        """The samples of a finished request, in constant memory."""
        return (chunk.samples for chunk in request.read(DECODED_SECONDS))

    def sample_previews(self, prompts: Sequence[Prompt], duration: float | None, seed: int) -> list[Tensor]:
        """[K, T] tokens for each of training's prompts, with the model's defaults and no checks or warnings."""
        options = GenerationOptions(self.sampling, self._no_tokens())
        with console.collect_warnings():
            requests = [self.preview_request(prompt, duration, options, seed + n) for n, prompt in enumerate(prompts)]
            for _ in generation.decode(requests, batch_size=len(requests)):
                pass
        return [request.tokens() for request in requests]

    def _stacks(self, clips: Sequence[Tensor | np.ndarray]) -> bool:
        return self.makes == "music" and len({clip.shape for clip in clips}) == 1

    def _finished(self, text: str | Sequence[str], options: dict[str, Any]) -> list[GenerationRequest]:
        requests = self.take_all([text] if isinstance(text, str) else text, **options)
        # One text is batched as its stream is, so that the two agree even in their rounding.
        generation.finish(requests, self.rows_at_once, self.first_row_alone and len(requests) == 1)
        return requests

    @classmethod
    def family_options(cls) -> list[str]:
        """The options that `generate` may take in this family: the keywords of every `check_options` above it."""
        methods = [vars(base)["check_options"] for base in cls.__mro__ if "check_options" in vars(base)]
        parameters = [parameter for method in methods for parameter in inspect.signature(method).parameters.values()]
        return [*dict.fromkeys(one.name for one in parameters if one.kind is one.KEYWORD_ONLY), "seed"]

    def option_names(self) -> list[str]:
        """The options that this model's `generate` takes."""
        return self.family_options()

    # What a family supplies for generating

    def check_options(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        conditions: Mapping[str, Any] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        guidance: float | None = None,
        **unknown: Any,
    ) -> GenerationOptions:
        """Check the options that every family takes. Those that are left out have the run's values.

        `conditions` has, for each frame conditioner, a [frames, dim] tensor or the path of a recording to extract that
        from. For a text encoder that reads a column, it has the text.
        """
        for name in unknown:
            known = self.option_names()
            raise UserError(f"This model has no option {name}.{suggest(name, known)} Its options: {listing(known)}.")
        given: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "guidance": guidance}
        sampling = replace(self.sampling, **{name: value for name, value in given.items() if value is not None})
        options = GenerationOptions(sampling, self._no_tokens(), labels=self._known_labels(labels or {}))
        return options if conditions is None else self._with_conditions(options, conditions)

    @abstractmethod
    def make_request(self, text: str, options: GenerationOptions, seed: int) -> GenerationRequest:
        """Check a text and plan its chunks."""

    @abstractmethod
    def preview_request(
        self, prompt: Prompt, duration: float | None, options: GenerationOptions, seed: int
    ) -> GenerationRequest:
        """A request of one chunk, for a prompt that training has already prepared."""

    @abstractmethod
    def decode_batch(
        self, prompts: Sequence[Prompt], options: GenerationOptions, generator: Generators
    ) -> Iterator[DecodedFrames]:
        """Decode a row for each prompt. Of `options`, use only what the requests' `batch_key` covers."""

    @torch.no_grad()
    def context(self, prompts: Sequence[Prompt]) -> Context | None:
        """The prompts as the language model reads them, in its precision. None is the null condition."""
        is_null = all(prompt.null for prompt in prompts) and not self.conditioner.has_feature_prefix
        if is_null or not self.conditioner.active:
            return None
        conditions = to_device(self.conditioner.encode_prompts(prompts), self.device)
        return self.conditioner(conditions).in_precision(self.lm.dtype)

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

    def _lead_in(self, prompts: Sequence[Prompt], options: GenerationOptions) -> dict[str, np.ndarray]:
        """The features of the tokens that generation continues, for the conditions that the prompts give."""
        lead_in = dict(options.lead_in)
        names = {name for prompt in prompts for name in prompt.features} - lead_in.keys()
        if names and options.prefix.shape[1]:
            samples = self.to_audio(options.prefix)
            lead_in |= {name: self.feature_readers()[name].of_samples(samples) for name in names}
        return lead_in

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
        blocks = decode_stream(self.codec, [tokens.to(self.device)], self.frames(DECODED_SECONDS))
        return np.concatenate([samples for _, samples in blocks], -1)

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

    def _with_conditions(self, options: GenerationOptions, conditions: Mapping[str, Any]) -> GenerationOptions:
        """Check each value against its conditioner, and extract the features of those that are recordings."""
        if not isinstance(conditions, Mapping):
            raise UserError('conditions must be a dictionary by name, such as {"loudness": torch.ones(100, 1)}.')
        readers = self.feature_readers()
        known = [*readers, *self.conditioner.names_reading("column")]
        labels, features, frames = dict(options.labels), {}, {}
        for name, value in conditions.items():
            if name not in known:
                raise UserError(
                    f"This model has no condition {name}.{suggest(str(name), known)} "
                    f"Its conditions: {listing(known) or 'none'}."
                )
            if name in readers:
                features[name], frames[name] = readers[name].of_value(value)
            elif isinstance(value, str):
                labels[name] = value
            else:
                raise UserError(f"The condition {name} is read by a text encoder, so it must be a string.")
        return replace(options, labels=labels, features=features, feature_frames=frames)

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
        normalised = {name: unicodedata.normalize("NFC", str(value).strip()) for name, value in labels.items()}
        for name, value in normalised.items():
            if name not in self.labels:
                raise UserError(f"This model has no label {name}. Its labels: {listing(self.labels) or 'none'}.")
            if value not in self.labels[name]:
                raise UserError(
                    f"This model was not trained on the {name} {labels[name]}.{suggest(value, self.labels[name])} "
                    f"It knows: {listing(self.labels[name], MAX_LISTED_VALUES)}."
                )
        return normalised

    def _no_tokens(self) -> Tensor:
        """[K, 0]: the prefix where there is no recording to continue."""
        return torch.zeros(self.lm.codebooks, 0, dtype=torch.long, device=self.device)

    # Storing

    def to_config(self) -> dict[str, Any]:
        """The keyword arguments of this family's constructor, in plain types."""
        return {}
