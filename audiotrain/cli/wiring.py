"""From a config to the objects of a run."""

import functools
import inspect
import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from hydra.utils import get_object

from audiotrain import console
from audiotrain.cli.rules import Config, is_speech
from audiotrain.cli.sources import as_list, corpus_of
from audiotrain.codec.base import Codec
from audiotrain.codec.spectral import Spectral
from audiotrain.corpus.clip import Clip, Corpus
from audiotrain.corpus.fields import field_name
from audiotrain.data.augment import Augmentation
from audiotrain.data.batches import ConditionDropout, Share, Source, TrainingBatches, full_prompt, validation_batches
from audiotrain.data.cache import cached_tokens
from audiotrain.data.fitting import fit_spectral
from audiotrain.data.sampler import Sampler
from audiotrain.data.takes import Framing
from audiotrain.errors import UserError, first_line, listing, suggest
from audiotrain.inference.bundle import Bundle
from audiotrain.inference.decoding import Sampling
from audiotrain.inference.music import Composer
from audiotrain.inference.speech import Speaking, Voice
from audiotrain.inference.storage import CODECS
from audiotrain.model.conditioner import Conditioner, Prompt
from audiotrain.model.lm import LanguageModel
from audiotrain.model.text_encoders import TranscriptEncoder
from audiotrain.store import cache_folder
from audiotrain.text.captions import CaptionDropout, caption
from audiotrain.text.transcripts import language_of, to_symbols
from audiotrain.training.datamodule import DataModule, Example


def build(key: str, node: Any, **extra: Any) -> Any:
    """Call a node's `_target_` with its other keys.

    Hydra's `instantiate` would expand `${...}` in paths again, and bury our errors inside its own.
    """
    if not isinstance(node, dict) or "_target_" not in node:
        raise UserError(f"{key} needs a _target_, which names the class to make.")
    arguments = {name: value for name, value in node.items() if name != "_target_"} | extra
    logging.getLogger("hydra.utils").disabled = True  # It would log the error that is raised below.
    try:
        target = get_object(node["_target_"])
    except (ImportError, ValueError) as error:
        raise UserError(f"{key}._target_ cannot be imported: {first_line(error)}. Is its package installed?") from error
    signature = inspect.signature(target)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        keys = [f"{key}.{name}" for name in signature.parameters]
        unknown = next((f"{key}.{name}" for name in arguments if f"{key}.{name}" not in keys), None)
        cause = f"There is no key {unknown}.{suggest(unknown, keys)}" if unknown else f"{key}: {error}."
        raise UserError(f"{cause} {node['_target_']} takes {listing(signature.parameters)}.") from error
    return target(**arguments)


def build_all(key: str, nodes: Config) -> list[Any]:
    """Build a section's entries in order. One that is null is left out."""
    return [build(f"{key}.{name}", node) for name, node in nodes.items() if node is not None]


def make_augmentation(config: Config) -> Augmentation:
    nodes = config["augment"]["transforms"]
    return Augmentation(
        config["augment"]["speeds"], build_all("augment.transforms", nodes), repr(nodes), is_speech(config)
    )


def new_model(config: Config, clips: Sequence[Clip]) -> Bundle:
    """An untrained model for these training clips."""
    labels = _labels(config, clips)
    codec: Codec = build("codec", config["codec"])
    if type(codec) not in CODECS.values():
        raise UserError(f"codec._target_ makes a {type(codec).__name__}, which a stored model could not name.")
    _check_rate(config, codec)
    cache, speech = cache_folder(config["cache"]["path"]), config["speech"]
    texts: Iterable[str] = (caption(clip.text, clip.tags) for clip in clips)
    if is_speech(config):
        language = speech["language"] or language_of(clips)
        texts = spoken = to_symbols([clip.text for clip in clips], language, speech["phonemes"], cache)
    torch.manual_seed(config["seed"])
    description, text = config["conditioners"]["description"], None
    if (kind := description["model"]) and any(clip.captioned for clip in clips):
        node = {name: value for name, value in description[kind].items() if name != "word_dropout"}
        text = build(f"conditioners.description.{kind}", node, captions=texts)
    if isinstance(codec, Spectral):
        fit_spectral(codec, clips, cache)
    size = build("transformer_lm", config["transformer_lm"])
    conditioner = Conditioner(size.dim, text, labels)
    ending, ctc_symbols = is_speech(config) and speech["end_token"], 0
    if isinstance(text, TranscriptEncoder) and speech["ctc_weight"]:
        ctc_symbols = len(text.tokenizer)
    lm = LanguageModel(size, codec.codebooks, codec.codebook_size, conditioner.active, ending, ctc_symbols)
    lm.start_from_codes(codec.code_vectors())
    if not is_speech(config):
        return Composer(codec, conditioner, lm, 1, Sampling())
    return Voice(codec, conditioner, lm, 1, Sampling(), Speaking.measure(clips, spoken, language, speech["phonemes"]))


def apply_settings(config: Config, model: Bundle) -> None:
    """What a model takes from the command, whether it is new or resumed."""
    lm, guidance = config["generate"]["lm"], config["classifier_free_guidance"]
    model.window = model.frames(config["dataset"]["segment_duration"])
    # A model that never saw the null condition cannot be guided away from it.
    strength = guidance["inference_coef"] if guidance["training_dropout"] else 1.0
    model.sampling = Sampling(lm["temp"] if lm["use_sampling"] else 0.0, lm["top_k"], lm["top_p"], strength)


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
        tokens = cached_tokens(clips, variants, codec, augmentation, folder, device) if cache["use"] else None
        spoken = model.symbols([clip.text for clip in clips], folder) if isinstance(model, Voice) else None
        encode, lm = model.conditioner.encode_prompts, model.lm
        return Source(clips, tokens, Framing.of(codec), lm.codebooks, lm.filler, encode, spoken, lm.end_token)

    description = config["conditioners"]["description"]
    word_dropout = description.get(description["model"], {}).get("word_dropout", 0.0)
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
    return DataModule(batches, validation, _examples(config, corpus, model), workers)


def _check_rate(config: Config, codec: Codec) -> None:
    if config["sample_rate"] not in (None, codec.sample_rate):
        raise UserError(
            f"sample_rate={config['sample_rate']} is not the codec's {codec.sample_rate}. "
            "Leave it out: audio at any rate is converted."
        )
    if (config["datasource"]["max_sample_rate"] or codec.sample_rate) < codec.sample_rate:
        console.note(f"datasource.max_sample_rate is below the codec's {codec.sample_rate} Hz, so audio is upsampled.")


def _labels(config: Config, clips: Sequence[Clip]) -> dict[str, list[str]]:
    given = config["conditioners"]["labels"]["names"]
    labels = {}
    for name in ["speaker" if is_speech(config) else "artist"] if given is None else map(field_name, as_list(given)):
        if values := sorted({clip.label(name) for clip in clips} - {""}):
            labels[name] = values
        elif given is not None:
            known = sorted({tag for clip in clips for tag in clip.tags})
            raise UserError(
                f"conditioners.labels.names has {name}, which no training clip has.{suggest(name, known)} "
                f"The clips have: {listing(known) or 'no tags'}."
            )
    return labels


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
