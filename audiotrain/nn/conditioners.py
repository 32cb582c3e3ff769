"""From prompts to the context that the language model reads: text, labels and frame-by-frame features."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain.nn.context import FUSE_METHODS, Condition, Context, FuseMethod, fuse, open_empty_rows
from audiotrain.nn.text_encoders import TextEncoder
from audiotrain.utils.errors import UserError, listing
from audiotrain.utils.rebuildable import Rebuildable

ABSENT = -1  # The id of padding, and of a label that is not given.
# The attribute names of a named conditioner's encoder and projection, where stored models use other names.
STORED_NAMES = {"melody": ("encoder_melody", "chroma"), "description": ("t5", "project_description")}

# What a named conditioner reads: the audio, the prompt's text, or the corpus's column that has the conditioner's name.
Source = Literal["audio", "text", "column"]


@dataclass(frozen=True)
class Prompt:
    """All that one row is conditioned on. `Prompt()` is the null condition, which guidance pushes away from."""

    text: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)  # Also the text of each conditioner that reads a column.
    frames: int = 1  # How long the text takes to say, for progress positions.
    features: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False)  # [steps, dim], by conditioner.
    muted: bool = False  # MusicGen's null condition in a prefix: the text keeps its positions, with zeros in them.

    @property
    def null(self) -> bool:
        return not (self.text or self.labels or self.features or self.muted)


class Conditions(NamedTuple):
    """A batch of prompts as tensors."""

    text: Tensor  # [B, S] ids.
    labels: Tensor  # [B, label names] ids.
    frames: Tensor  # [B]
    muted: Tensor  # [B]
    named: dict[str, Tensor]  # For each named conditioner, [B, S] ids or [B, steps, dim] features.
    feature_masks: dict[str, Tensor]  # For each frame conditioner, [B, steps]: False where a row has no features.


class FrameConditioner(Rebuildable):
    """Conditions each frame on features of the audio. Choose a subclass with `conditioners.NAME._target_`.

        class Loudness(audiotrain.FrameConditioner):
            dim = 1

            def extract(self, samples, sample_rate, frames):
                return samples.view(frames, -1).square().mean(1, keepdim=True).sqrt()

    The features are cached, cropped along with the tokens, projected to the model's width and added to the frames'
    inputs. They work best at a scale of about 1. `conditioners.NAME.dropout` is how often training leaves them out,
    so that the model also generates without them. Other keys are the constructor's arguments.
    """

    dim: int  # The width of the features.
    output_dim: int | None = None  # The width that `forward` returns, if that differs from `dim`.

    # For built-in conditioners.
    fuse_method: FuseMethod = "sum"
    reader_class: ClassVar[Any] = None  # A subclass of `data.features.FeatureReader`, for features at another rate.

    @abstractmethod
    def extract(self, samples: Tensor, sample_rate: int, frames: int) -> Tensor:
        """The [frames, dim] features of a whole clip, from its 1-D mono samples on the CPU.

        There is a whole number of samples for each frame. In training they are augmented as the codec hears them.
        """

    def forward(self, features: Tensor) -> Tensor:
        """Optional: layers that train with the model, from [B, T, dim] to [B, T, output_dim]."""
        return features

    def to_model_steps(self, features: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Padded [B, steps, dim] features and their mask, with a step for each of the transformer's inputs."""
        return features, mask

    def initialise_projection(self, projection: nn.Linear) -> None:
        """Make features of scale 1 as large as the token embeddings, which would otherwise long drown them out."""
        nn.init.normal_(projection.weight, std=projection.in_features**-0.5)


class Conditioner(nn.Module):
    """A model's text encoder, its label tables and its named conditioners.

    Each label is one learned state. It is fused as the text is, unless the text encoder has a `label_place`.
    """

    def __init__(
        self, dim: int, text: TextEncoder | None, labels: Mapping[str, Sequence[str]], projected: bool = False
    ) -> None:
        """The text's states are projected if their width differs from `dim`, or if `projected` is True."""
        super().__init__()
        if text is not None:
            _check_text_encoder(text)
        self.text = text
        self.dim = dim
        self.labels = {name: list(values) for name, values in labels.items()}
        self.projected = text is not None and (projected or text.dim != dim)
        self.project: nn.Module = nn.Linear(text.dim, dim) if text is not None and self.projected else nn.Identity()
        self.tables = nn.ModuleList(nn.Embedding(len(values), dim) for values in labels.values())
        self.sources: dict[str, Source] = {}  # For each named conditioner.

    def add(self, name: str, encoder: FrameConditioner | TextEncoder, source: Source) -> None:
        """Add a named conditioner, with a projection to the model's width."""
        projection: nn.Module
        if isinstance(encoder, FrameConditioner):
            if not isinstance(getattr(encoder, "dim", None), int):
                raise UserError(f"{type(encoder).__name__} has no dim. Set dim to the width of its features.")
            projection = linear = nn.Linear(encoder.output_dim or encoder.dim, self.dim)
            encoder.initialise_projection(linear)
        else:
            _check_text_encoder(encoder)
            projection = nn.Identity() if encoder.dim == self.dim else nn.Linear(encoder.dim, self.dim)
        for attribute, module in zip(_attribute_names(name), (encoder, projection), strict=True):
            self.add_module(attribute, module)
        self.sources[name] = source

    @property
    def named(self) -> dict[str, Any]:
        """The named conditioners: `FrameConditioner`s and `TextEncoder`s."""
        return {name: getattr(self, _attribute_names(name)[0]) for name in self.sources}

    def projection(self, name: str) -> nn.Module:
        return getattr(self, _attribute_names(name)[1])

    def names_reading(self, source: Source) -> list[str]:
        return [name for name, own_source in self.sources.items() if own_source == source]

    def text_readers(self) -> list[TextEncoder]:
        """The encoders that read a prompt's text."""
        named = [self.named[name] for name in self.names_reading("text")]
        return named if self.text is None else [self.text, *named]

    @property
    def label_names(self) -> list[str]:
        """All that a prompt's `labels` may hold: the learned labels, and the columns that text encoders read."""
        return list(dict.fromkeys([*self.labels, *self.names_reading("column")]))

    @property
    def encode_prompts(self) -> "PromptEncoder":
        return PromptEncoder(self)

    @property
    def active(self) -> bool:
        """Whether there is any condition."""
        return self.text is not None or bool(self.labels or self.sources)

    @property
    def has_feature_prefix(self) -> bool:
        """Whether the layout is that of MusicGen's melody models, where features and then all text form a prefix."""
        return _has_feature_prefix(self.named.values())

    @property
    def label_fuse_method(self) -> FuseMethod:
        return "cross" if self.text is None else self.text.label_place or self.text.place

    def needs_cross_attention(self, also_with: Iterable[FrameConditioner | TextEncoder] = ()) -> bool:
        """Whether the language model must have cross-attention, once the conditioners `also_with` are added too."""
        encoders = [self.text, *self.named.values(), *also_with]
        methods = [encoder.place for encoder in encoders if isinstance(encoder, TextEncoder)]
        if self.text is not None or self.labels:
            methods.append(self.label_fuse_method)
        return "cross" in methods and not _has_feature_prefix(encoders)

    def forward(self, conditions: Conditions) -> Context | None:
        # Absent inputs are encoded too, and then masked, so that every weight has a gradient on every rank.
        if not self.active:
            return None
        encoded = []
        if self.text is not None:
            encoded.append(_encode_text(self.text, self.project, conditions.text))
        for table, ids in zip(self.tables, conditions.labels.T, strict=True):
            encoded.append(_one_for_each_row(table(ids.clamp(min=0)), ids != ABSENT, self.label_fuse_method))
        texts, features = self._encode_named(conditions)
        if self.has_feature_prefix:
            return self._fuse_as_prefix([*encoded, *texts], features, conditions)
        return fuse([*encoded, *texts, *features], conditions.frames)

    def _encode_named(self, conditions: Conditions) -> tuple[list[Condition], list[Condition]]:
        """The states of the named text encoders, and those of the frame conditioners."""
        texts, features = [], []
        for name, encoder in self.named.items():
            if isinstance(encoder, FrameConditioner):
                features.append(self._encode_features(name, conditions.named[name], conditions.feature_masks[name]))
            else:
                texts.append(_encode_text(encoder, self.projection(name), conditions.named[name]))
        return texts, features

    def _encode_features(self, name: str, features: Tensor, mask: Tensor) -> Condition:
        encoder = self.named[name]
        features, mask = encoder.to_model_steps(features, mask)
        return Condition(self.projection(name)(encoder(features)), mask, encoder.fuse_method)

    def _fuse_as_prefix(self, texts: list[Condition], features: list[Condition], conditions: Conditions) -> Context:
        """MusicGen's layout for melody. Its null condition has the states of absent features, and zeros for text."""
        prefixes = []
        for number, (states, mask, _) in enumerate(texts):
            if states.ndim == 2:
                states, mask = states[:, None], mask[:, None]
            is_heard = mask & ~conditions.muted[:, None]
            if number == 0:  # MusicGen gives an empty text one position.
                mask = open_empty_rows(mask)
            prefixes.append(Condition(states * is_heard[..., None], mask, "prefix"))
        context = fuse([*features, *prefixes], conditions.frames)

        absent = [
            self._encode_features(name, conditions.named[name], torch.zeros_like(mask)).states
            for name, mask in conditions.feature_masks.items()
            if self.named[name].fuse_method == "prefix"
        ]
        null_prefix = torch.cat(absent, 1)
        return context._replace(null_prefix=F.pad(null_prefix, (0, 0, 0, context.prefix_length - null_prefix.shape[1])))

    # Growing for new data. Old rows keep their ids and their values.

    @torch.no_grad()
    def grow_vocabulary(self, texts: Iterable[str]) -> list[str]:
        """Add these texts' new words or symbols, and return them. A fixed vocabulary, such as T5's, adds none."""
        added = [entry for encoder in self.text_readers() for entry in encoder.grow(texts)]
        return list(dict.fromkeys(added))

    @torch.no_grad()
    def grow_labels(self, labels: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
        """Add new label values, and return them. Each starts as the old rows' mean, or as zeros in a new table."""
        added = {}
        for name, values in labels.items():
            if name not in self.labels:
                self.labels[name] = []
                self.tables.append(nn.Embedding(0, self.dim))
            new_values = sorted(set(values) - set(self.labels[name]))
            if new_values:
                index = list(self.labels).index(name)
                rows = self.tables[index].get_parameter("weight")
                means = (rows.sum(0) / max(len(rows), 1)).expand(len(new_values), -1)
                self.tables[index] = nn.Embedding.from_pretrained(torch.cat([rows, means]), freeze=False)
                self.labels[name] += new_values
                added[name] = new_values
        return added


class PromptEncoder:
    """Turns prompts into tensors for a conditioner. It holds no weights, so it can be sent to loader workers."""

    def __init__(self, conditioner: Conditioner) -> None:
        text = conditioner.text
        named = conditioner.named
        self.tokenizer = None if text is None else text.tokenizer
        self._max_tokens = None if text is None else text.max_tokens
        self._label_rows = {
            name: {value: row for row, value in enumerate(values)} for name, values in conditioner.labels.items()
        }
        self.label_names = conditioner.label_names
        self._sources = dict(conditioner.sources)
        self._feature_dims = {name: named[name].dim for name in conditioner.names_reading("audio")}
        self._tokenizers = {
            name: (encoder.tokenizer, encoder.max_tokens)
            for name, encoder in named.items()
            if isinstance(encoder, TextEncoder)
        }

    def __call__(self, prompts: Sequence[Prompt], text_ids: Tensor | None = None) -> Conditions:
        """`text_ids`, [B, S], are used for the main text encoder in place of the prompts' texts."""
        named, feature_masks = {}, {}
        for name, (tokenizer, max_tokens) in self._tokenizers.items():
            texts = [
                prompt.text if self._sources[name] == "text" else prompt.labels.get(name, "") for prompt in prompts
            ]
            named[name] = _padded_ids([tokenizer.encode(text)[:max_tokens] for text in texts])
        for name, dim in self._feature_dims.items():
            named[name], feature_masks[name] = _padded_features([prompt.features.get(name) for prompt in prompts], dim)
        labels = [
            [rows.get(prompt.labels.get(name, ""), ABSENT) for name, rows in self._label_rows.items()]
            for prompt in prompts
        ]
        return Conditions(
            text=self.text_ids([prompt.text for prompt in prompts]) if text_ids is None else text_ids,
            labels=torch.tensor(labels, dtype=torch.long),
            frames=torch.tensor([prompt.frames for prompt in prompts]),
            muted=torch.tensor([prompt.muted for prompt in prompts]),
            named=named,
            feature_masks=feature_masks,
        )

    def text_ids(self, texts: Sequence[str]) -> Tensor:
        """[B, S] ids for the main text encoder."""
        tokenizer = self.tokenizer
        return _padded_ids([[] if tokenizer is None else tokenizer.encode(text)[: self._max_tokens] for text in texts])


def _padded_ids(rows: Sequence[Sequence[int]]) -> Tensor:
    """[B, longest], with at least one column."""
    longest = max(1, *map(len, rows))
    return torch.tensor([[*ids, *[ABSENT] * (longest - len(ids))] for ids in rows])


def _padded_features(rows: Sequence[np.ndarray | None], dim: int) -> tuple[Tensor, Tensor]:
    """[B, longest, dim] features, with at least one step, and their mask."""
    lengths = np.array([0 if row is None else len(row) for row in rows])
    features = np.zeros((len(rows), max(lengths.max(), 1), dim), np.float32)
    for padded, row in zip(features, rows, strict=True):
        if row is not None:
            padded[: len(row)] = row
    return torch.from_numpy(features), torch.from_numpy(np.arange(features.shape[1]) < lengths[:, None])


def _attribute_names(name: str) -> tuple[str, str]:
    return STORED_NAMES.get(name, (f"encoder_{name}", f"project_{name}"))


def _has_feature_prefix(encoders: Iterable[object]) -> bool:
    return any(isinstance(encoder, FrameConditioner) and encoder.fuse_method == "prefix" for encoder in encoders)


def _encode_text(encoder: TextEncoder, project: nn.Module, ids: Tensor) -> Condition:
    mask = ids != ABSENT
    states = project(encoder(ids.clamp(min=0), open_empty_rows(mask)))
    if states.ndim == 2:
        return _one_for_each_row(states, mask.any(1), encoder.place)
    return Condition(states, mask, encoder.place)


def _one_for_each_row(states: Tensor, is_given: Tensor, fuse_method: FuseMethod) -> Condition:
    """[B, D] states. With `sum` they are added to every frame, and otherwise they are a sequence of length 1."""
    if fuse_method == "sum":
        return Condition(states, is_given, fuse_method)
    return Condition(states[:, None], is_given[:, None], fuse_method)


def _check_text_encoder(encoder: TextEncoder) -> None:
    name = type(encoder).__name__
    if not hasattr(encoder, "dim"):
        raise UserError(f"The text encoder {name} has no dim. Set self.dim to the width of its states.")
    for place in (encoder.place, encoder.label_place or encoder.place):
        if place not in FUSE_METHODS:
            raise UserError(
                f"The text encoder {name} names the place {place!r}. The places are {listing(FUSE_METHODS)}."
            )
