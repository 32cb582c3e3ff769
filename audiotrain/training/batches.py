"""From settings and a corpus to the batches of a run."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from audiotrain.config import arguments, targets
from audiotrain.config.keys import as_list
from audiotrain.config.settings import Settings
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import Corpus, numbers_of, texts_of
from audiotrain.data.augment import Augmentation, code_of, identity_of
from audiotrain.data.batches import Batch, BatchSource, RankShare, TrainingBatches, validation_batches
from audiotrain.data.cache import cached_tokens
from audiotrain.data.melodies import MelodySource, cached_chroma
from audiotrain.data.prompts import ConditionDropout, full_prompt
from audiotrain.data.sampler import Sampler
from audiotrain.data.windows import Framing
from audiotrain.models.base import AudioLM
from audiotrain.nn.conditioners.melody import MelodyConditioner
from audiotrain.nn.conditioners.prompts import Prompt
from audiotrain.tasks import TASKS
from audiotrain.text.captions import CaptionDropout
from audiotrain.training.datamodule import DataModule, Example
from audiotrain.training.sources import Sources
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.cores import usable_cores

WORKERS_WITH_A_CACHE = 2
WORKERS_WITHOUT_A_CACHE = 8


def make_augmentation(settings: Settings) -> Augmentation:
    key = "augment.transforms"
    nodes = settings.augment.transforms
    transforms = targets.build_all(key, arguments.checked_nodes(key, nodes, arguments.TRANSFORMS))
    any_speed = TASKS[settings.task].text_holds_at_any_speed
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
        cache = cache_folder(settings.cache.path)
        tokens = None
        if settings.cache.use:
            tokens = cached_tokens(
                clips, variants, model.codec, augmentation, cache, device, share.rank, share.ranks, model.channels
            )
        transcripts = TASKS[model.task].transcripts(model, texts_of(clips), cache)
        source = BatchSource(
            clips,
            tokens,
            Framing.of(model.codec, model.channels),
            model.lm.codebooks,
            model.lm.padding_token,
            model.conditioner.encode_prompts,
            transcripts,
            len(model.lm.ending_streams),
            default_caption=model.default_caption,
        )
        if isinstance(model.conditioner, MelodyConditioner):
            return _with_melodies(settings, model.conditioner, source, variants, augmentation)
        return TASKS[model.task].batch_source(settings, model, corpus, source)

    training_source = source_of(training_clips, settings.cache.variants)
    dropout = _condition_dropout(settings, model)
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


def _with_melodies(
    settings: Settings, conditioner: MelodyConditioner, source: BatchSource, variants: int, augmentation: Augmentation
) -> MelodySource:
    chroma = None
    if settings.cache.use:
        chroma = cached_chroma(source.clips, variants, source.framing, augmentation, cache_folder(settings.cache.path))
    return MelodySource(
        **vars(source),
        chroma=chroma,
        steps=conditioner.steps,
        melody_dropout=settings.conditioners.melody.dropout,
        mutes=conditioner.place == "prefix",
    )


def _condition_dropout(settings: Settings, model: AudioLM) -> ConditionDropout:
    word_dropout = 0.0
    if model.conditioner.text is not None:
        # By the model's own encoder, since init_from may have brought another than the config's.
        options = settings.conditioners.description.as_dict().get(model.conditioner.text.kind) or {}
        word_dropout = options.get("word_dropout", 0.0)
    train = settings.dataset.train
    tag_dropout = 1 - train.drop_other_p if train.other_p_keeps else train.drop_other_p
    captions = CaptionDropout(train.merge_text_p, train.drop_desc_p, tag_dropout, word_dropout)
    return ConditionDropout(
        settings.classifier_free_guidance.training_dropout,
        settings.conditioners.labels.dropout,
        captions,
        settings.speech.length_jitter,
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
        return [Example(Prompt(_transcript(settings, model, text) or text)) for text in given]

    wanted = settings.dataset.generate.num_samples
    examples: list[Example] = []
    for clip in _candidate_clips(settings, corpus, wanted):
        prompt = prompt_of(settings, model, clip)
        if not prompt.null and all(prompt != example.prompt for example in examples):
            examples.append(Example(prompt, clip))
        if len(examples) >= wanted:
            break
    return examples[:wanted] or [Example(Prompt())] * wanted


def _candidate_clips(settings: Settings, corpus: Corpus, wanted: int) -> Iterator[Clip]:
    """A few from across each set, with held-out ones before training ones."""
    pools = [corpus.part("valid"), corpus.part("train")]
    source = settings.datasource
    if source.generate and source.generate != source.train:
        sources = Sources(settings)
        pools.insert(0, sources.read({"train": sources.with_label_tables(source.paths("generate"))}).clips)
    for pool in pools:
        is_short = numbers_of(pool, "duration") <= TASKS[settings.task].longest_example
        rows = np.flatnonzero(is_short) if is_short.any() else np.arange(len(pool))
        stride = max(1, len(rows) // (wanted + 1))
        yield from (pool[row] for row in rows[::stride].tolist())


def prompt_of(settings: Settings, model: AudioLM, clip: Clip) -> Prompt:
    """All that the model can use of what is known about a clip."""
    transcript = _transcript(settings, model, clip.text)
    full = full_prompt(clip, list(model.labels), transcript, default_caption=model.default_caption)
    labels = {name: value for name, value in full.labels.items() if value in model.labels[name]}
    text = full.text if model.conditioner.text is not None else ""
    return model.prompt_for(Prompt(text, labels), clip)


def _transcript(settings: Settings, model: AudioLM, text: str) -> str:
    """The symbols that the model must say for a text, or nothing where text only describes."""
    transcripts = TASKS[model.task].transcripts(model, [text], cache_folder(settings.cache.path))
    return transcripts[0] if transcripts else ""
