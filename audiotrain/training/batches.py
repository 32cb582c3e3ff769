"""From settings and a corpus to the batches of a run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from audiotrain.config import targets
from audiotrain.config.keys import as_list
from audiotrain.config.settings import Settings
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import Corpus, numbers_of
from audiotrain.data.augment import Augmentation, code_of, identity_of
from audiotrain.data.batches import Batch, BatchSource, ConditionDropout, RankShare, TrainingBatches, validation_batches
from audiotrain.data.cache import cached_tokens
from audiotrain.data.features import ClipFeatures
from audiotrain.data.sampler import Sampler
from audiotrain.data.windows import Framing
from audiotrain.models.base import AudioLM
from audiotrain.nn.conditioners import Prompt
from audiotrain.text.captions import CaptionDropout
from audiotrain.training.datamodule import DataModule, Example
from audiotrain.training.parts import feature_dropout
from audiotrain.training.sources import Sources
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.cores import usable_cores

WORKERS_WITH_A_CACHE = 2
WORKERS_WITHOUT_A_CACHE = 8


def make_augmentation(settings: Settings) -> Augmentation:
    key = "augment.transforms"
    nodes = settings.augment.transforms
    transforms = targets.build_all(key, nodes)
    any_speed = settings.task != "music"  # A transcript holds at any speed, and a caption's key or tempo does not.
    return Augmentation(settings.augment.speeds, transforms, identity_of(nodes, code_of(transforms)), any_speed)


def make_datamodule(
    settings: Settings,
    corpus: Corpus,
    model: AudioLM,
    augmentation: Augmentation,
    share: RankShare,
    device: torch.device,
) -> DataModule:
    """This encodes whatever the token cache lacks, on `device`."""
    dataset = settings.dataset
    training_clips = corpus.part("train")
    held_out = corpus.part("valid")
    sampler = Sampler(
        training_clips,
        dataset.batch_size,
        settings.seed,
        on_duration=dataset.sample_on_duration,
        on_weight=dataset.sample_on_weight,
        source_weights=settings.datasource.weights,
    )

    def source_of(clips: Sequence[Clip], variants: int) -> BatchSource:
        cache = cache_folder(settings.cache.path) if settings.cache.use else None
        tokens = None
        if cache:
            tokens = cached_tokens(
                clips, variants, model.codec, augmentation, cache, device, share.rank, share.ranks, model.channels
            )
        readers = model.feature_readers()
        return BatchSource(
            clips,
            tokens,
            Framing.of(model.codec, model.channels),
            model.lm.codebooks,
            model.lm.padding_token,
            len(model.lm.ending_streams),
            model.conditioner.encode_prompts,
            model.default_caption,
            {name: ClipFeatures(reader, clips, variants, augmentation, cache) for name, reader in readers.items()},
            mutes=model.conditioner.has_feature_prefix,
            **model.batch_options(settings, corpus, clips),
        )

    dropout = _condition_dropout(settings, model)
    training_source = source_of(training_clips, settings.cache.variants)
    frames = model.frames(dataset.segment_duration)
    batches = TrainingBatches(training_source, sampler, frames, share, dropout, augmentation)
    validation_source = source_of(held_out, 1) if held_out and settings.valid.every_steps else None

    def validation() -> Iterator[Batch]:
        assert validation_source
        limit = dataset.valid.num_samples
        rows = batches.rows if dataset.micro_batch_size == "auto" else dataset.micro_batch_size
        return validation_batches(validation_source, frames, limit, rows, batches.share)

    return DataModule(
        batches,
        validation if validation_source else None,
        _examples(settings, corpus, model),
        _workers(settings, device),
        held_out,
        epoch_steps=min(settings.optim.updates_per_epoch, settings.total_steps),
    )


def _condition_dropout(settings: Settings, model: AudioLM) -> ConditionDropout:
    features = {name: feature_dropout(settings, name) for name in model.conditioner.names_reading("audio")}
    if not model.learns_null_condition:
        return ConditionDropout(features=features)
    # By the model's own encoder, since init_from may have brought another than the config's.
    description = settings.conditioners.description.as_dict()
    of_encoder = description.get(getattr(model.conditioner.text, "kind", "")) or {}
    word_dropout = description.get("word_dropout", of_encoder.get("word_dropout", 0.0))
    train = settings.dataset.train
    tag_dropout = 1 - train.drop_other_p if train.other_p_keeps else train.drop_other_p
    captions = CaptionDropout(train.merge_text_p, train.drop_desc_p, tag_dropout, word_dropout)
    return ConditionDropout(
        settings.classifier_free_guidance.training_dropout,
        settings.conditioners.labels.dropout,
        captions,
        settings.speech.length_jitter,
        features,
    )


def _workers(settings: Settings, device: torch.device) -> int:
    if settings.dataset.num_workers is not None:
        return settings.dataset.num_workers
    if device.type == "cpu":  # Workers would only take cores from the model.
        return 0
    wanted = WORKERS_WITH_A_CACHE if settings.cache.use else WORKERS_WITHOUT_A_CACHE
    return min(wanted, usable_cores())


def _examples(settings: Settings, corpus: Corpus, model: AudioLM) -> list[Example]:
    """What to make samples from: the given prompts, or else different captions from across the data."""
    given = as_list(settings.generate.prompts)
    if given:
        return [Example(Prompt(model.transcript(text, cache_folder(settings.cache.path)) or text)) for text in given]

    wanted = settings.dataset.generate.num_samples
    examples: list[Example] = []
    for clip in _candidate_clips(settings, corpus, wanted, model.longest_example):
        prompt = prompt_of(settings, model, clip)
        is_new = all(clip != other.clip if prompt.features else prompt != other.prompt for other in examples)
        if is_new and not prompt.null:
            examples.append(Example(prompt, clip))
        if len(examples) >= wanted:
            break
    return examples[:wanted] or [Example(Prompt())] * wanted


def _candidate_clips(settings: Settings, corpus: Corpus, wanted: int, longest: float) -> Iterator[Clip]:
    """A few from across each set, with held-out ones before training ones."""
    pools = [corpus.part("valid"), corpus.part("train")]
    source = settings.datasource
    if source.generate and source.generate != source.train:
        sources = Sources(settings)
        pools.insert(0, sources.read({"train": sources.with_label_tables(source.paths("generate"))}).clips)
    for pool in pools:
        is_short = numbers_of(pool, "duration") <= longest
        rows = np.flatnonzero(is_short) if is_short.any() else np.arange(len(pool))
        stride = max(1, len(rows) // (wanted + 1))
        yield from (pool[row] for row in rows[::stride].tolist())


def prompt_of(settings: Settings, model: AudioLM, clip: Clip) -> Prompt:
    """The prompt of a sample. It leaves out a caption that the model cannot read, which would mislead a listener."""
    prompt = model.prompt_for(clip, cache=cache_folder(settings.cache.path))
    return prompt if model.conditioner.text_readers() else replace(prompt, text="")
