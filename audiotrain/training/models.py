"""From the config to a new model."""

from collections.abc import Sequence
from typing import Literal

import psutil
import torch

from audiotrain.codec.base import Codec
from audiotrain.config.keys import as_list
from audiotrain.config.settings import Config
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import count_captioned
from audiotrain.corpus.fields import field_name
from audiotrain.data.fitting import fit_codec
from audiotrain.models.base import AudioLM
from audiotrain.models.description import FAMILIES
from audiotrain.models.melody import Melody
from audiotrain.nn.conditioners import Conditioner
from audiotrain.nn.decoding import Sampling, sees_the_future
from audiotrain.nn.patterns import DelayPattern
from audiotrain.nn.text_encoders import T5Encoder, TextEncoder
from audiotrain.nn.transformer import TransformerConfig
from audiotrain.training import parts
from audiotrain.utils import console, registry
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.cores import usable_memory
from audiotrain.utils.errors import UserError, listing, suggest
from audiotrain.utils.hub import public_name

BYTES_PER_WEIGHT = 4
ATTENTION_MATRICES = 4


def new_model(config: Config, clips: Sequence[Clip]) -> AudioLM:
    """An untrained model for these training clips. Its weights follow from `config.seed`."""
    # Mistakes in the config are found before the minutes that fitting a codec may take.
    _check_fits_in_memory(config)
    family = FAMILIES[config.task]
    classes = parts.lm_classes(config, inherited={})
    conditioner_specs = parts.conditioner_specs(config)
    labels = labels_of(config, family, clips)
    torch.manual_seed(config.seed)  # A plug-in's codec may start at random, and all ranks need the same.
    codec = parts.make_codec(config)
    _check_sample_rate(config, codec)
    delays = parts.configured_delays(config, codec.codebooks, config.channels)
    texts = family.training_texts(config, clips)
    fit_codec(codec, clips, cache_folder(config.cache.path), parts.check_if_plug_in, config.channels)

    torch.manual_seed(config.seed)  # Whether or not the fitted codec came from the cache.
    text_encoder = _text_encoder(config, family, clips, texts)
    named = parts.make_conditioners(conditioner_specs, clips, texts) | parts.new_beat_grid(config, clips)
    if config.conditioners.melody.use and "melody" not in named:
        melody = Melody.at_frame_rate(codec.frame_rate, _melody_fuse_method(config, codec, text_encoder))
        named = {"melody": (melody, "audio"), **named}
    size = transformer_config(config)
    conditioner = Conditioner(size.dim, text_encoder, labels)

    streams = codec.codebooks * config.channels
    options = {"delay_pattern": DelayPattern.staggered(streams, config.channels).delays}
    options |= family.lm_options(config, codec, conditioner)
    lm = family.lm_class.build(
        classes,
        config=size,
        codebooks=streams,
        codebook_size=codec.codebook_size,
        conditioned=conditioner.needs_cross_attention(encoder for encoder, _ in named.values()),
        **options | ({"delay_pattern": delays} if delays else {}),
    )
    model = family.from_config(config, clips, texts, codec, conditioner, lm)
    add_conditioners(model, named)
    if config.start_from_codes:
        lm.start_from_codes(codec.code_vectors())
    check_custom_classes(model)

    if codec.origin:
        model.sources |= codec.sources
    elif "checkpoint" in config.codec:
        model.sources["codec"] = public_name(config.codec["checkpoint"])
    if isinstance(text_encoder, T5Encoder):
        model.sources["text encoder"] = text_encoder.name
    return model


def transformer_config(config: Config) -> TransformerConfig:
    size = config.transformer_lm
    return TransformerConfig(
        size.dim, size.num_layers, size.num_heads, size.hidden_scale, size.dropout, size.rotary, size.progress
    )


def add_conditioners(model: AudioLM, named: parts.NamedConditioners) -> None:
    """Add named conditioners to a model, with new projections."""
    with torch.random.fork_rng(devices=[]):  # So that a seed gives the rest of the model the same weights.
        for name, (encoder, source) in named.items():
            model.conditioner.add(name, encoder, source)


def check_custom_classes(model: AudioLM) -> None:
    """Refuse classes that could not be stored, or that let an autoregressive model see the tokens that it predicts."""
    names = [spec.cls.__name__ for spec in model.lm.custom_classes().values()]
    if model.conditioner.text is not None:
        model.conditioner.text.spec()
    if not names or model.lm.overrides("compute_predictions", "generate"):
        return
    try:
        with torch.random.fork_rng(devices=[]):
            is_leaking = sees_the_future(model.sharing_weights().lm.eval())
    except (RuntimeError, AssertionError, ValueError):
        return  # It may run only on a GPU, and the model is still on the CPU. Any other fault shows at the first step.
    if is_leaking:
        raise UserError(
            f"With {listing(names)}, a step's output depends on later tokens, so the model would learn to copy the "
            "tokens that it must predict. Make it causal: apply the `mask`, and pad convolutions on the left only.",
            "For a model that is meant to be bidirectional, override LanguageModel.compute_predictions and generate.",
        )


def prepare_for_training(config: Config, model: AudioLM) -> None:
    """Set what a model takes from the config, whether it is new, fine-tuned or resumed."""
    _check_sample_rate(config, model.codec)
    highest_rate = config.datasource.max_sample_rate
    if highest_rate and highest_rate < model.sample_rate:
        console.warn(f"datasource.max_sample_rate is below the codec's {model.sample_rate} Hz, so audio is upsampled.")

    model.lm.transformer.checkpointing = config.transformer_lm.checkpointing in (True, "torch")
    segment = model.frames(config.dataset.segment_duration)
    # Short segments save memory in a fine-tune, and the model still knows the length that it learnt before.
    model.set_window(max(segment, model.window) if config.init_from else segment)

    options = config.generate.lm
    guidance = config.classifier_free_guidance
    # A model that never saw the null condition cannot be guided away from it.
    strength = guidance.inference_coef if guidance.training_dropout and model.learns_null_condition else 1.0
    model.sampling = Sampling(options.temp if options.use_sampling else 0.0, options.top_k, options.top_p, strength)
    if config.compile:
        model.lm.transformer.compile_blocks()
    model.train()


def labels_of(config: Config, family: type[AudioLM], clips: Sequence[Clip]) -> dict[str, list[str]]:
    """The labels to learn an embedding for, each with the values that the clips have."""
    names = config.conditioners.labels.names
    if names is None:
        values = parts.label_values(family.default_label, clips)
        return {family.default_label: values} if values else {}

    labels = {}
    for name in map(field_name, as_list(names)):
        labels[name] = parts.label_values(name, clips)
        if not labels[name]:
            tags = sorted({tag for clip in clips for tag in clip.tags})
            raise UserError(
                f"conditioners.labels.names has {name}, which no training clip has.{suggest(name, tags)} "
                f"The clips have: {listing(tags) or 'no tags'}."
            )
    return labels


def _text_encoder(
    config: Config, family: type[AudioLM], clips: Sequence[Clip], texts: Sequence[str]
) -> TextEncoder | None:
    """None if the config turns text off, or if no clip has any."""
    is_custom = bool(parts.custom_text_encoder_node(config))
    has_text = count_captioned(clips) or family.default_caption_for(config, clips)
    if is_custom and not has_text:
        raise UserError(
            "conditioners.description._target_ names a text encoder, and no training clip has a caption. "
            "Add captions, or set datasource.default_caption."
        )
    is_wanted = is_custom or config.conditioners.description.model
    return parts.make_text_encoder(config, texts) if is_wanted and has_text else None


def _melody_fuse_method(config: Config, codec: Codec, text_encoder: TextEncoder | None) -> Literal["prefix", "sum"]:
    """By default MusicGen's prefix for a model with MusicGen's parts, so that it can be exported as one."""
    if config.conditioners.melody.place != "auto":
        return config.conditioners.melody.place
    return "prefix" if codec.kind == "encodec" and type(text_encoder) is T5Encoder else "sum"


def _check_sample_rate(config: Config, codec: Codec) -> None:
    if config.sample_rate not in (None, codec.sample_rate):
        raise UserError(
            f"sample_rate={config.sample_rate} is not the codec's {codec.sample_rate}. "
            "Leave it out: audio at any rate is converted."
        )


def _check_fits_in_memory(config: Config) -> None:
    """Refuse a model that the machine cannot even hold, before building it fills the memory.

    Only the blocks' weights are counted, which every rank builds on the CPU, so nothing that could run is refused.
    """
    memory = usable_memory() + psutil.swap_memory().total
    sizes = {"transformer_lm": config.transformer_lm.as_dict()}
    kind = config.conditioners.description.model
    if kind in registry.BUILT_IN["text_encoder"]:
        sizes[f"conditioners.description.{kind}"] = config.text_encoder_options()
    for key, size in sizes.items():
        if not size.keys() >= {"dim", "num_layers"}:
            continue
        matrices = ATTENTION_MATRICES + 2 * size.get("hidden_scale", TransformerConfig.hidden_scale)
        needed = BYTES_PER_WEIGHT * size["num_layers"] * matrices * size["dim"] ** 2
        if needed > memory:
            chosen = [f"{key}.{name}={size[name]}" for name in ("dim", "num_layers", "hidden_scale") if name in size]
            raise UserError(
                f"{', '.join(chosen)} make {needed / 1e9:,.0f} GB of weights, and this process may use "
                f"{memory / 1e9:,.0f} GB of memory. Choose a smaller model."
            )
