"""From a config and a corpus to the batches of a run."""

import functools
import os

import torch

from audiotrain.bundle.base import Bundle
from audiotrain.bundle.voice import Voice
from audiotrain.cache_store import cache_folder
from audiotrain.config.keys import Config, is_speech
from audiotrain.config.targets import build_all
from audiotrain.corpus.clip import Clip, Corpus
from audiotrain.data.augment import Augmentation
from audiotrain.data.batches import ConditionDropout, Share, Source, TrainingBatches, full_prompt, validation_batches
from audiotrain.data.cache import cached_tokens
from audiotrain.data.sampler import Sampler
from audiotrain.data.takes import Framing
from audiotrain.jobs.sources import as_list, corpus_of
from audiotrain.model.conditioner import Prompt
from audiotrain.text.captions import CaptionDropout
from audiotrain.training.datamodule import DataModule, Example


def make_augmentation(config: Config) -> Augmentation:
    nodes = config["augment"]["transforms"]
    return Augmentation(
        config["augment"]["speeds"], build_all("augment.transforms", nodes), repr(nodes), is_speech(config)
    )


def make_data(
    config: Config, corpus: Corpus, model: Bundle, augmentation: Augmentation, share: Share, device: torch.device
) -> DataModule:
    dataset, cache = config["dataset"], config["cache"]
    train, valid = corpus.part("train"), corpus.part("valid") if config["valid"]["every_steps"] else []
    sampler = Sampler(
        train,
        dataset["batch_size"],
        config["seed"],
        on_duration=dataset["sample_on_duration"],
        on_weight=dataset["sample_on_weight"],
        source_weights=config["datasource"]["weights"],
    )

    def source(clips: list[Clip], variants: int) -> Source:
        codec, folder = model.codec, cache_folder(cache["path"])
        tokens = (
            cached_tokens(clips, variants, codec, augmentation, folder, device, share.rank, share.ranks)
            if cache["use"]
            else None
        )
        spoken = model.symbols([clip.text for clip in clips], folder) if isinstance(model, Voice) else None
        encode, lm = model.conditioner.encode_prompts, model.lm
        return Source(clips, tokens, Framing.of(codec), lm.codebooks, lm.filler, encode, spoken, lm.end_token)

    description = config["conditioners"]["description"]
    word_dropout = description[text.kind].get("word_dropout", 0.0) if (text := model.conditioner.text) else 0.0
    dropout = ConditionDropout(
        config["classifier_free_guidance"]["training_dropout"],
        config["conditioners"]["labels"]["dropout"],
        CaptionDropout(**dataset["train"], word_dropout=word_dropout),
        config["speech"]["length_jitter"],
    )
    batches = TrainingBatches(source(train, cache["variants"]), sampler, model.window, share, dropout, augmentation)
    validation = None
    if valid:
        most, size = dataset["valid"]["num_samples"], dataset["micro_batch_size"]
        validation = functools.partial(validation_batches, source(valid, 1), model.window, most, size, share)
    workers = dataset["num_workers"]
    if workers is None:  # On a CPU, workers would only take cores from the model.
        workers = 0 if device.type == "cpu" else min(2 if cache["use"] else 8, os.cpu_count() or 1)
    return DataModule(batches, validation, _examples(config, corpus, model), workers, corpus.part("valid"))


def _examples(config: Config, corpus: Corpus, model: Bundle) -> list[Example]:
    """What to make samples from: the given prompts, or else different captions from across the data."""

    def spoken(text: str) -> str:
        return model.symbols([text], cache_folder(config["cache"]["path"]))[0] if isinstance(model, Voice) else ""

    if given := as_list(config["generate"]["prompts"]):
        return [Example(Prompt(spoken(text) or text)) for text in given]
    wanted, source = config["dataset"]["generate"]["num_samples"], config["datasource"]
    pools = [corpus.part("valid"), corpus.part("train")]
    if source["generate"] and source["generate"] != source["train"]:
        pools.insert(0, corpus_of(config, train="generate").clips)
    examples: list[Example] = []
    for clip in (clip for pool in pools for clip in pool[:: max(1, len(pool) // (wanted + 1))]):
        prompt = full_prompt(clip, list(model.labels), spoken(clip.text))
        labels = {name: value for name, value in prompt.labels.items() if value in model.labels[name]}
        prompt = Prompt(prompt.text if model.conditioner.text else "", labels)
        if prompt not in (Prompt(), *(example.prompt for example in examples)):
            examples.append(Example(prompt, clip))
    return examples[:wanted] or [Example(Prompt())] * wanted
