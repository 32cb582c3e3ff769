"""The data of a run: from its config and corpus to the loaders that Lightning asks for."""

from __future__ import annotations

import atexit
import itertools
import math
import multiprocessing
import os
import signal
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from loky.backend.context import LokyContext
from torch.utils.data import DataLoader, DistributedSampler

from audiotrain.config import targets
from audiotrain.config.keys import as_list
from audiotrain.config.settings import Config
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import Corpus, as_heard, numbers_of
from audiotrain.data.augment import Augmentation, code_of, identity_of
from audiotrain.data.batches import (
    AudioBatch,
    AudioSource,
    Batch,
    BatchSource,
    ConditionDropout,
    RankShare,
    TrainingBatches,
    validation_batches,
)
from audiotrain.data.cache import cached_tokens
from audiotrain.data.features import ClipFeatures
from audiotrain.data.sampler import Sampler
from audiotrain.data.windows import Framing
from audiotrain.models.base import AudioLM
from audiotrain.nn.conditioners import Conditioner, Prompt
from audiotrain.text.captions import CaptionDropout
from audiotrain.training.host import STOP_SIGNALS
from audiotrain.training.parts import feature_dropout
from audiotrain.training.sources import Sources
from audiotrain.utils import console
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.cores import usable_cores
from audiotrain.utils.errors import UserError

if TYPE_CHECKING:
    from audiotrain.training.solver import Solver

WORKERS_WITH_A_CACHE = 2
WORKERS_WITHOUT_A_CACHE = 8
ROUND_TRIP_SECONDS = 10


class Example(NamedTuple):
    """The prompt of a sample that is generated during training."""

    prompt: Prompt
    clip: Clip | None = None  # The real audio that has this prompt, if any does.


class DataModule(LightningDataModule):
    """A batch is a pure function of the seed and the step, so any Trainer, on any devices, sees the same ones.

    Under `Trainer(max_steps=N)` the whole run is one epoch. Under `max_epochs`, an epoch is `epoch_steps` updates.
    """

    def __init__(
        self,
        batches: TrainingBatches,
        validation: Callable[[], Iterator[Batch]] | None,
        examples: list[Example],
        workers: int = 0,
        held_out: Sequence[Clip] = (),
        epoch_steps: int = 1000,
    ) -> None:
        """`validation` yields this rank's validation batches, which are made from the `held_out` clips."""
        super().__init__()
        self.batches = batches
        self.validation = validation
        self.examples = examples
        self.workers = workers
        self.held_out = held_out
        self.epoch_steps = epoch_steps

    def setup(self, stage: str) -> None:
        """Divide each step's batch among the Trainer's ranks, and among as many micro-batches as memory needs."""
        trainer = self.trainer
        assert trainer is not None
        planned = self.batches.share
        if trainer.accumulate_grad_batches == 1:
            trainer.accumulate_grad_batches = math.ceil(planned.ranks * planned.micro_batches / trainer.world_size)
        self.batches.share = replace(
            planned, rank=trainer.global_rank, ranks=trainer.world_size, micro_batches=trainer.accumulate_grad_batches
        )
        if self.validation is None:
            trainer.limit_val_batches = 0

    @property
    def run_is_one_epoch(self) -> bool:
        trainer = self.trainer
        return trainer is not None and trainer.max_steps > 0 and trainer.max_epochs in (None, -1)

    def count_scored(self, batch: Batch | AudioBatch) -> int:
        """The real tokens or samples of one micro-batch. `batch.scored` counts those of its whole step."""
        if isinstance(batch, AudioBatch):
            return int(batch.lengths.sum()) * batch.audio.shape[1]
        real = batch.tokens != self.batches.source.padding_token
        return int(real.sum() + real[:, 0, 0].sum() * self.batches.source.end_tokens)

    def whole_batch(self, step: int) -> Any:
        """All of a step's segments as one batch on the CPU, which is the same on every rank. Steps count from 0."""
        batch = replace(self.batches, share=RankShare())[step]
        if isinstance(batch, UserError):
            raise batch
        return batch

    def step_seconds(self, batch: Batch | AudioBatch) -> float:
        """The seconds of audio in the step that a batch belongs to."""
        source = self.batches.source
        per_sample = source.framing.channels if isinstance(batch, AudioBatch) else source.codebooks / source.framing.hop
        return batch.scored / per_sample / source.framing.sample_rate

    def train_dataloader(self) -> DataLoader[Any]:
        steps = self.epoch_steps
        if self.trainer and self.run_is_one_epoch:
            steps = max(self.trainer.max_steps - self.trainer.global_step, 0)
        micro_batches = self.batches.share.micro_batches

        def items() -> range:
            first_step = self.trainer.global_step if self.trainer else 0
            return range(first_step * micro_batches, (first_step + steps) * micro_batches)

        return _TrainingLoader(
            self.batches,
            batch_size=None,
            sampler=_ThisRanksItems(items),
            collate_fn=_unchanged,
            num_workers=self.workers,
            multiprocessing_context=_worker_context() if self.workers else None,
            worker_init_fn=_leave_signals_to_the_parent,
            pin_memory=self.trainer is not None and self.trainer.strategy.root_device.type == "cuda",
        )

    def val_dataloader(self) -> DataLoader[Any]:
        batches: Any = self._validation_batches()
        sampler = _ThisRanksItems(lambda: range(len(batches)))
        return DataLoader(batches, batch_size=None, sampler=sampler, collate_fn=_unchanged)

    def _validation_batches(self) -> list[Batch]:
        if self.validation is None:
            return []
        batches = list(self.validation())
        if not batches:  # Lightning would let this rank skip validation, and the others would wait for it.
            batches = [self.batches.source.batch([], [], scored=1)]
        if self.trainer is None or isinstance(self.batches.source, AudioSource):
            return batches
        # Tokens are small, so they stay on the device. Without a cache, that saves encoding them each time.
        solver = self.trainer.lightning_module
        return [solver.transfer_batch_to_device(batch, solver.device, 0) for batch in batches]


class _ThisRanksItems(DistributedSampler[int]):
    """Items that already differ from rank to rank. Lightning would divide any other kind of sampler again."""

    def __init__(self, items: Callable[[], range]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[int]:
        return iter(self._items())

    def __len__(self) -> int:
        return len(self._items())


class _TrainingLoader(DataLoader[Any]):
    """Stops its workers when Python exits, even if an exception's traceback still holds their iterator.

    Otherwise multiprocessing would send the workers SIGTERM, which they ignore, and then wait for them for ever.
    """

    def __iter__(self) -> Any:
        iterator: Any = super().__iter__()
        if self.num_workers:
            atexit.register(_stop_workers, weakref.WeakMethod(iterator._shutdown_workers))
        return iterator


def _stop_workers(weak_shutdown: weakref.WeakMethod[Callable[[], None]]) -> None:
    shutdown = weak_shutdown()
    if shutdown:
        shutdown()


def _worker_context() -> Any:
    """Python's spawn and forkserver run the user's script again in each worker. loky starts workers without it."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return multiprocessing.get_context("fork") if method == "fork" else LokyContext()


def _unchanged(batch: Any) -> Any:
    return batch


def _leave_signals_to_the_parent(worker: int) -> None:
    """Terminals and schedulers signal every process, and a dead worker would end the run before it saves."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


# From the config to a data module


def make_augmentation(config: Config) -> Augmentation:
    nodes = config.augment.transforms
    transforms = targets.build_all("augment.transforms", nodes)
    any_speed = config.task != "music"  # A transcript holds at any speed, and a caption's key or tempo does not.
    return Augmentation(config.augment.speeds, transforms, identity_of(nodes, code_of(transforms)), any_speed)


def make_datamodule(
    solver: Solver, corpus: Corpus, augmentation: Augmentation, share: RankShare, device: torch.device
) -> DataModule:
    """The batches that a solver takes. This encodes whatever the token cache lacks, on `device`."""
    config, model, codec = solver.config, solver.language_model, solver.token_codec
    dataset = config.dataset
    training_clips = corpus.part("train")
    held_out = corpus.part("valid")
    folder = cache_folder(config.cache.path)
    cache = folder if config.cache.use and codec else None
    sampler = Sampler(
        training_clips,
        dataset.batch_size,
        config.seed,
        on_duration=dataset.sample_on_duration,
        on_weight=dataset.sample_on_weight,
        source_weights=config.datasource.weights,
    )

    def source_of(recorded: Sequence[Clip], variants: int) -> BatchSource:
        clips = as_heard(recorded)
        channels = model.channels if model else config.channels
        if codec is None:
            assert solver.sample_rate
            return AudioSource(clips, solver.sample_rate, channels, dataset.segment_duration, augmentation)
        tokens = None
        if cache:
            tokens = cached_tokens(
                clips, variants, codec, augmentation, cache, device, share.rank, share.ranks, channels
            )
        framing = Framing.of(codec, channels)
        if model is None:  # Tokens alone, padded with the first value that is no code.
            no_prompts = Conditioner(1, None, {}).encode_prompts
            return BatchSource(clips, tokens, framing, codec.codebooks * channels, codec.codebook_size, 0, no_prompts)
        features = {
            name: ClipFeatures(reader, clips, variants, augmentation, folder if cache or reader.always_cached else None)
            for name, reader in model.feature_readers().items()
        }
        return BatchSource(
            clips,
            tokens,
            framing,
            model.lm.codebooks,
            model.lm.padding_token,
            len(model.lm.ending_streams),
            model.conditioner.encode_prompts,
            model.default_caption,
            features,
            mutes=model.conditioner.has_feature_prefix,
            **model.batch_options(config, corpus, recorded),
        )

    dropout = _condition_dropout(config, model) if model else ConditionDropout()
    source = source_of(training_clips, config.cache.variants)
    frames = max(1, round(dataset.segment_duration * codec.frame_rate)) if codec else cast(AudioSource, source).window
    share = RankShare.fitting(dataset.batch_size, _micro_batch_size(solver, share.ranks), share.rank, share.ranks)
    batches = TrainingBatches(source, sampler, frames, share, dropout, augmentation)

    validates = bool(held_out and config.valid.every_steps)
    if validates and not (solver.has_named_losses or solver.overrides("validation_step")):
        console.warn(f"validation is off, because {type(solver).__name__} has no compute_losses or validation_step.")
        validates = False
    validation_source = source_of(held_out, 1) if validates else None

    def validation() -> Iterator[Batch]:
        assert validation_source
        rows = batches.rows if dataset.micro_batch_size == "auto" else dataset.micro_batch_size
        return validation_batches(validation_source, frames, dataset.valid.num_samples, rows, batches.share)

    workers = dataset.num_workers
    if workers is None:  # On a CPU, workers would only take cores from the model.
        wanted = WORKERS_WITH_A_CACHE if cache else WORKERS_WITHOUT_A_CACHE
        workers = 0 if device.type == "cpu" else min(wanted, usable_cores())
    return DataModule(
        batches,
        validation if validates else None,
        _examples(config, corpus, model) if model else _round_trip_examples(solver, corpus),
        workers,
        held_out,
        epoch_steps=min(config.optim.updates_per_epoch, config.total_steps),
    )


def _micro_batch_size(solver: Solver, ranks: int) -> int:
    """For `auto` it is a rank's whole share of the batch, which a job then lowers to fit a language model."""
    dataset = solver.config.dataset
    rows, whole_share = dataset.micro_batch_size, math.ceil(dataset.batch_size / ranks)
    if rows == "auto" or rows >= whole_share:
        return whole_share
    if solver.automatic_optimization:
        return rows
    console.warn(
        f"{type(solver).__name__} steps its own optimizers, so gradients are not accumulated, and each device "
        f"takes {console.count(whole_share, 'segment')} at once despite dataset.micro_batch_size={rows}."
    )
    return whole_share


def _condition_dropout(config: Config, model: AudioLM) -> ConditionDropout:
    features = {name: feature_dropout(config, name) for name in model.conditioner.names_reading("audio")}
    if not model.learns_null_condition:
        return ConditionDropout(features=features)
    # By the model's own encoder, since init_from may have brought another than the config's.
    description = config.conditioners.description.as_dict()
    of_encoder = description.get(getattr(model.conditioner.text, "kind", "")) or {}
    word_dropout = description.get("word_dropout", of_encoder.get("word_dropout", 0.0))
    train = config.dataset.train
    tag_dropout = 1 - train.drop_other_p if train.other_p_keeps else train.drop_other_p
    captions = CaptionDropout(train.merge_text_p, train.drop_desc_p, tag_dropout, word_dropout)
    return ConditionDropout(
        config.classifier_free_guidance.training_dropout,
        config.conditioners.labels.dropout,
        captions,
        config.speech.length_jitter,
        features,
    )


def _examples(config: Config, corpus: Corpus, model: AudioLM) -> list[Example]:
    """What to make samples from: the given prompts, or else different captions from across the data."""
    given = as_list(config.generate.prompts)
    if given:
        return [Example(Prompt(model.transcript(text, cache_folder(config.cache.path)) or text)) for text in given]

    wanted = config.dataset.generate.num_samples
    examples: list[Example] = []
    for clip in _candidate_clips(config, corpus, wanted, model.longest_example):
        prompt = prompt_of(config, model, clip)
        is_new = all(clip != other.clip if prompt.features else prompt != other.prompt for other in examples)
        if is_new and not prompt.null:
            examples.append(Example(prompt, clip))
        if len(examples) >= wanted:
            break
    return examples[:wanted] or [Example(Prompt())] * wanted


def _round_trip_examples(solver: Solver, corpus: Corpus) -> list[Example]:
    """If a codec is being trained, the middles of a few clips, each with its file's name in place of a prompt."""
    if not solver.trained_codec:
        return []
    config = solver.config
    wanted, longest = config.dataset.generate.num_samples, config.generate.lm.gen_duration or ROUND_TRIP_SECONDS
    examples = []
    for clip in itertools.islice(_candidate_clips(config, corpus, wanted, math.inf), wanted):
        seconds = min(clip.duration, longest)
        start = clip.start + (clip.duration - seconds) / 2
        name = f"{os.path.basename(clip.path)}, from {start:.0f} s"
        examples.append(Example(Prompt(name), replace(clip, start=start, end=start + seconds, duration=seconds)))
    return examples


def _candidate_clips(config: Config, corpus: Corpus, wanted: int, longest: float) -> Iterator[Clip]:
    """A few clips from across each split, with held-out clips before training clips."""
    pools = [corpus.part("valid"), corpus.part("train")]
    source = config.datasource
    if source.generate and source.generate != source.train:
        sources = Sources(config)
        pools.insert(0, sources.read({"train": sources.with_label_tables(source.paths("generate"))}).clips)
    for pool in pools:
        is_short = numbers_of(pool, "duration") <= longest
        rows = np.flatnonzero(is_short) if is_short.any() else np.arange(len(pool))
        stride = max(1, len(rows) // (wanted + 1))
        yield from (pool[row] for row in rows[::stride].tolist())


def prompt_of(config: Config, model: AudioLM, clip: Clip) -> Prompt:
    """The prompt of a sample. It leaves out a caption that the model cannot read, which would mislead a listener."""
    prompt = model.prompt_for(clip, cache=cache_folder(config.cache.path))
    return prompt if model.conditioner.text_readers() else replace(prompt, text="")
