"""What a task decides."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

from audiotrain.utils.errors import listing

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from audiotrain.codec.base import Codec
    from audiotrain.config.settings import Settings
    from audiotrain.corpus.audit import Limits
    from audiotrain.corpus.clip import Clip
    from audiotrain.corpus.clip_table import Corpus
    from audiotrain.data.batches import Batch, BatchSource
    from audiotrain.metrics.base import Metric
    from audiotrain.metrics.speech import TextFile
    from audiotrain.models.base import AudioLM
    from audiotrain.nn.conditioners.conditioner import Conditioner
    from audiotrain.nn.conditioners.prompts import Prompt
    from audiotrain.nn.config import TransformerConfig
    from audiotrain.text.checks import PhoneCount

Model = TypeVar("Model", bound="AudioLM")


class EvaluationData(NamedTuple):
    held_out: Sequence[Clip]
    split: str  # What those clips are: test, validation or given.
    trained_on: Sequence[Clip]
    training_tokens: Iterable[np.ndarray] | None  # [K, T] for each variant of those. None without a cache.
    text_file: TextFile | None = None  # For speech: what the model says, in place of the held-out texts.


class Judges(NamedTuple):
    """The pretrained models and plug-ins that score audio. None is the task's own choice."""

    scorer: str | None = None
    asr: str | None = None
    metrics: Sequence[str] | None = None


class Task(ABC, Generic[Model]):
    """A task holds no state. Its methods come in the order that a job calls them."""

    name: ClassVar[str]  # As in `settings.task` and `model.task`.
    solvers: ClassVar[str]  # The configs that train it, in words.
    default_label: ClassVar[str]  # The tag that gets a learned embedding, unless others are named.
    finetuning_adds_labels: ClassVar[bool]  # Whether a base model that lacks that label gets it unasked.
    text_holds_at_any_speed: ClassVar[bool]  # Or else a clip is not sped up under text that states a key or tempo.
    whole_clips: ClassVar[bool]  # Or else a segment is a crop.
    evaluation_uses_training_audio: ClassVar[bool]
    learns_null_condition: ClassVar[bool] = True  # Or else it cannot be guided.
    takes_labels: ClassVar[bool] = True
    labels_its_data: ClassVar[bool] = False  # Whether recordings that have no transcripts are given some.
    longest_example: ClassVar[float] = math.inf  # In seconds, of a clip whose text prompts a sample.
    held_out_overrides: ClassVar[tuple[str, ...]] = ()  # For reading audio that is given to `evaluate`.

    @property
    def configured_as(self) -> str:
        """The task of the settings that fine-tune such a model."""
        return self.name

    # Data

    def check_installed(self, settings: Settings) -> None:
        """Raise if training will need a package that is missing."""

    @abstractmethod
    def limits(self, settings: Settings) -> Limits:
        """What makes a clip usable."""

    def review(self, settings: Settings, corpus: Corpus, old_run: bool = False) -> Corpus:
        """The audited corpus, with what only this task can find out about it.

        With `old_run`, it keeps the clips that were kept before runs stored their clip lists.
        """
        return corpus

    def rare_sounds(self, settings: Settings, clips: Sequence[Clip]) -> list[PhoneCount] | None:
        """The sounds of their language that the clips have too seldom. None where the model reads no phonemes."""
        return None

    # The model

    def default_caption(self, settings: Settings, clips: Sequence[Clip]) -> str:
        """What a new model is given for the clips that have no text."""
        return ""

    @abstractmethod
    def training_texts(self, settings: Settings, clips: Sequence[Clip]) -> Iterable[str]:
        """Each clip's text as a new model will read it."""

    @abstractmethod
    def new_model(
        self,
        settings: Settings,
        codec: Codec,
        conditioner: Conditioner,
        size: TransformerConfig,
        clips: Sequence[Clip],
        texts: Iterable[str],
    ) -> Model:
        """An untrained model around these parts. `texts` is what `training_texts` gave."""

    @abstractmethod
    def fixed_settings(self, model: Model) -> dict[str, Any]:
        """The values of the task's own config keys that a trained model has, and fine-tuning cannot change."""

    def extended(self, settings: Settings, model: Model) -> tuple[Model, list[str]]:
        """A trained model with whatever more the settings ask of it, and a line for each change."""
        return model, []

    @abstractmethod
    def adapt_to_text(self, settings: Settings, model: Model, clips: Sequence[Clip]) -> list[str]:
        """Make a trained model ready for the text of new clips. Returns a line for each change."""

    def texts_as_read(self, settings: Settings, model: Model, clips: Sequence[Clip]) -> Iterable[str]:
        """Each clip's text as a trained model reads it."""
        return self.training_texts(settings, clips)

    def refresh_text(self, settings: Settings, model: Model) -> list[str]:
        """Give a resumed model what the user's own files now say about text. Returns a line for each change."""
        return []

    @abstractmethod
    def describe_text(self, model: Model, clips: Sequence[Clip]) -> str | None:
        """The text that the model is conditioned on, for the summary at the start."""

    # Training

    def transcripts(self, model: Model, texts: Sequence[str], cache: Path) -> Sequence[str] | None:
        """The symbols that the model must say for each text. None where text only describes the audio."""
        return None

    def batch_source(self, settings: Settings, model: Model, corpus: Corpus, source: BatchSource) -> BatchSource:
        """What makes batches of some of the corpus's clips, given the usual way."""
        return source

    @abstractmethod
    def losses(self, model: Model, batch: Batch) -> dict[str, Tensor]:
        """Each loss by name, summed over the batch. "ce", the tokens' cross-entropy, comes first."""

    def validation_error(self, model: Model, batch: Batch) -> Tensor | None:
        """Where the cross-entropy does not track quality: a figure that does, summed over the batch as losses are."""
        return None

    def sample_pictures(self, model: Model, prompt: Prompt, tokens: Tensor) -> dict[str, np.ndarray]:
        """What to show of a sample besides its spectrogram, by name."""
        return {}

    @abstractmethod
    def text_to_type(self, prompt: Prompt, clip: Clip | None) -> str:
        """What a person would give `generate` for the prompt of a sample, which may come from a clip."""

    # Evaluating

    @abstractmethod
    def measure(
        self, model: Model, data: EvaluationData, judges: Judges, metrics: Sequence[Metric], limit: int, seed: int
    ) -> dict[str, Any]:
        """Scores for the rows real, codec and model, on at most `limit` clips."""


def grow_vocabulary_for(model: AudioLM, texts: Iterable[str]) -> list[str]:
    """The step of `adapt_to_text` that every task takes."""
    from audiotrain.nn.growth import grow_vocabulary

    added = grow_vocabulary(model.conditioner, texts)
    if not added:
        return []
    return [f"grown: the vocabulary, by {listing(map(repr, added))}"]
