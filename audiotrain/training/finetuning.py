"""`init_from`: from a trained model to one that is ready for new data, with an account of every change."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from typing import Any

import torch

from audiotrain.checkpoints.codecs import has_same_tokens
from audiotrain.checkpoints.loading import load_codec, open_model
from audiotrain.codec.base import Codec, fingerprint_of
from audiotrain.codec.pretrained import PackagedEncodec
from audiotrain.config.keys import ConfigData, as_list, flatten
from audiotrain.config.settings import Config
from audiotrain.config.targets import class_named_by, kind_named_by
from audiotrain.corpus.clip import Clip
from audiotrain.models.base import AudioLM
from audiotrain.models.beat_grid import BEAT, BeatGrid, has_beat_grid
from audiotrain.models.description import FAMILIES
from audiotrain.models.melody import Melody, melody_of
from audiotrain.nn.lora import add_lora
from audiotrain.training import parts
from audiotrain.training.messages import print_section
from audiotrain.training.models import add_conditioners, check_custom_classes, labels_of
from audiotrain.training.parts import label_values
from audiotrain.utils import registry
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.console import count
from audiotrain.utils.errors import UserError, listing
from audiotrain.utils.hub import public_name
from audiotrain.utils.rebuildable import Spec

TENSORS_NAMED = 4
# Keys that a fine-tune may change, or that have a check of their own.
CHANGEABLE = ("model.", "codebooks_pattern.", "conditioners.description._target_")
# A fine-tune can add these but not take them away. Each text completes "The base model ...".
KEPT_OR_ADDED = {
    "channels": "is stereo",
    "conditioners.melody.use": "follows a melody",
    "conditioners.melody.place": "has one place for a melody, a prefix only if it is a melody MusicGen",
}


def inherited_model(config: Config, clips: Sequence[Clip]) -> AudioLM:
    """The model of `init_from`, adapted to the config and to these training clips."""
    assert config.init_from
    model = open_model(config.init_from, checkpoint=config.from_checkpoint).merge_lora()
    if model.configured_as != config.task:
        raise UserError(f"{config.init_from} is a {model.family} model. Use {FAMILIES[model.configured_as].solvers}.")
    base_shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    weights = f"{model.origin['weights']} weights"
    if "step" in model.origin:
        weights += f" of step {model.origin['step']:,}"
    lines = [
        f"loaded all {len(base_shapes)} tensors of {config.init_from} ({weights})",
        "its size, codec, text encoder and vocabulary are kept; the steps, optimizer and schedule are new",
    ]

    torch.manual_seed(config.seed)
    if config.channels > model.channels:
        model.lm.grow_to_stereo()
        lines.append("grown: to stereo, with a copy of its token tables and heads for each channel")
    lines += _add_new_conditioners(config, model, clips)
    _check_base_fits(config, model)
    lines += model.adapt_to_text(config, clips)
    if model.takes_labels:
        lines += _adapt_to_labels(config, model, clips)
    lines += _rebuild_language_model(config, model)
    check_custom_classes(model)

    rank = config.lora.rank
    if rank:
        _add_adapter(model, rank, config.lora.alpha or 2 * rank, base_shapes)
        lines.append(f"new: LoRA of rank {rank} on every matrix of the transformer's blocks, which stay frozen")
    print_section("Start", lines)
    return model


def grow_for(config: Config, model: AudioLM, clips: Sequence[Clip]) -> list[str]:
    """Give a resumed model the words, symbols and label values of new data. Returns a line for each change."""
    torch.manual_seed(config.seed)
    lines = model.adapt_to_text(config, clips)
    added = model.conditioner.grow_labels({name: label_values(name, clips) for name in model.labels})
    freeze(model, config.freeze)
    return lines + [f"grown: the label {name}, with {listing(values)}" for name, values in added.items()]


def freeze(model: AudioLM, patterns: str | list[str] | None) -> None:
    """Stop training a LoRA's base, and the weights whose names match a pattern."""
    weights = dict(model.named_parameters())
    frozen = set(model.adapter["frozen"]) if model.adapter else set()
    for pattern in as_list(patterns):
        matches = [name for name in weights if fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")]
        if not matches:
            examples = [name for name in model.trainable() if ".blocks." not in name or ".blocks.0.up" in name]
            raise UserError(f"freeze has {pattern}, which matches no weight. Names are such as {listing(examples)}.")
        frozen.update(matches)
    for name in frozen & weights.keys():
        weights[name].requires_grad_(False)
    if not model.trainable():
        raise UserError("freeze leaves no weight to train. Take out a pattern.")


def _add_new_conditioners(config: Config, model: AudioLM, clips: Sequence[Clip]) -> list[str]:
    """Add the config's conditioners that the base lacks. Their projections start at zero, so nothing changes yet."""
    conditioner = model.conditioner
    specs = parts.conditioner_specs(config)
    for name in specs.keys() & conditioner.named.keys():
        _check_is_the_same(config, f"conditioners.{name}", specs.pop(name), conditioner.named[name].spec())
    texts = model.texts_as_read(clips, cache_folder(config.cache.path)) if specs else []
    named = parts.make_conditioners(specs, clips, texts)
    if config.conditioners.melody.use and "melody" not in named | conditioner.named:
        # A prefix would take the place of the cross-attention that the model has learnt.
        named = {"melody": (Melody.at_frame_rate(model.codec.frame_rate, "sum"), "audio"), **named}
    if BEAT not in conditioner.named:
        named |= parts.new_beat_grid(config, clips)
    elif has_beat_grid(conditioner) and not config.conditioners.beat.use:
        raise UserError(f"{config.init_from} has a beat grid, which conditioners.beat.use=false cannot remove.")
    add_conditioners(model, named)
    if conditioner.needs_cross_attention() != model.lm.conditioned:
        raise UserError(
            f"{config.init_from} has no cross-attention for the conditioner {listing(specs)} to use. "
            'Give the text encoder place = "sum" or "prefix", or train from scratch.'
        )
    for name in named:
        for weight in conditioner.projection(name).parameters():
            torch.nn.init.zeros_(weight)
    return [
        "new: the beat grid, which an export for transformers or AudioCraft leaves behind"
        if isinstance(encoder, BeatGrid)
        else f"new: the conditioner {name}, which no export for transformers or AudioCraft can hold"
        for name, (encoder, _) in named.items()
    ]


def _rebuild_language_model(config: Config, model: AudioLM) -> list[str]:
    """Build the model again with the config's classes, dropout and codebook pattern, keeping every weight that fits.

    Changing it in place could leave it unlike the model that is later rebuilt from its checkpoints.
    """
    old = model.lm
    old_classes = old.custom_classes()
    classes = parts.lm_classes(config, old_classes)
    delays = parts.configured_delays(config, model.codec.codebooks, model.channels)
    with torch.random.fork_rng(devices=[]), torch.device("cpu" if classes else "meta"):
        model.lm = model.lm_class.build(
            classes,
            config=replace(old.config, dropout=config.transformer_lm.dropout),
            codebooks=old.codebooks,
            codebook_size=old.codebook_size,
            conditioned=old.conditioned,
            **old.options() | ({"delay_pattern": delays} if delays else {}),
        )
    old_state, new_state = old.state_dict(), model.lm.state_dict()
    kept = {
        name: old_state[name]
        for name in new_state
        if name in old_state and old_state[name].shape == new_state[name].shape
    }
    model.lm.load_state_dict(kept, strict=False, assign=not classes)

    lines = [
        f"{parts.LM_KEYS[group]} is now {registry.display_name(spec.cls)}"
        for group, spec in classes.items()
        if group not in old_classes or spec.cls is not old_classes[group].cls
    ]
    for change, state in (("new", new_state), ("not used", old_state)):
        names = [f"lm.{name}" for name in state if name not in kept]
        if names:
            lines.append(f"{change}: {count(len(names), 'tensor')}, {listing(names, TENSORS_NAMED)}")
    if model.lm.delay_pattern != old.delay_pattern:
        lines.append(f"the codebooks' delays change from {list(old.delay_pattern.delays)} to {delays}")
    return lines


def _add_adapter(model: AudioLM, rank: int, alpha: float, base_shapes: dict[str, torch.Size]) -> None:
    """Freeze the base's tensors. Those that are new or have grown train in full, and are stored with the adapter."""
    # The CTC head has no part in what a model says, and a custom layer's buffers may change as it trains.
    never_frozen = {name for name in base_shapes if name.startswith("lm.ctc.")}
    if not model.lm.is_stock:
        never_frozen |= {name for name, _ in model.lm.named_buffers("lm")}
    frozen = {
        name: tensor
        for name, tensor in model.state_dict().items()
        if base_shapes.get(name) == tensor.shape and name not in never_frozen
    }
    add_lora(model, frozen, rank, alpha)
    model.adapter = {
        "rank": rank,
        "alpha": alpha,
        "source": model.origin["source"],
        "frozen": sorted(frozen),
        "fingerprint": fingerprint_of(frozen),
    }


def _adapt_to_labels(config: Config, model: AudioLM, clips: Sequence[Clip]) -> list[str]:
    known = set(model.labels)
    labels = {name: label_values(name, clips) for name in known}
    may_add = model.finetuning_adds_labels or config.conditioners.labels.names
    conditioner = model.conditioner
    is_unconditional = conditioner.label_fuse_method == "cross" and not (
        model.lm.conditioned or conditioner.has_feature_prefix
    )
    lines = []
    for name, values in labels_of(config, type(model), clips).items():
        if is_unconditional:
            lines.append(f"not used: the label {name}, because it is unconditional")
        elif name in known or may_add:
            labels[name] = values
        else:
            lines.append(f"not used: the label {name}, which conditioners.labels.names=[{name}] would add")
    for name, added in conditioner.grow_labels(labels).items():
        change = "grown" if name in known else "new"
        lines.append(f"{change}: the label {name}, with {listing(added)}")
    return lines


def _check_base_fits(config: Config, model: AudioLM) -> None:
    """Refuse a base model that is not what the user's own overrides ask for."""
    actual = _settings_of(config, model)
    custom_encoder = parts.custom_text_encoder_node(config)
    if custom_encoder:
        wanted = Spec(class_named_by("conditioners.description", custom_encoder.pop("_target_")), custom_encoder)
        encoder = model.conditioner.text
        _check_is_the_same(config, "conditioners.description", wanted, None if encoder is None else encoder.spec())
    for key, value in config.demanded().items():
        if key.startswith(CHANGEABLE) or _fits(model, actual, key, value):
            continue
        if key in KEPT_OR_ADDED:
            raise UserError(
                f"{config.init_from} {KEPT_OR_ADDED[key]}, which {key}={value} cannot change. Leave it out."
            )
        demand = "codec=this choice" if key == "codec._target_" else f"{key}={value}"
        size = model.lm.config
        raise UserError(
            f"{config.init_from} has width {size.dim}, depth {size.num_layers} and the {model.codec.kind} codec, "
            f"which {demand} does not fit. Leave that out, with any model= or codec=: init_from sets them."
        )


def _check_is_the_same(config: Config, key: str, wanted: Spec, own: Spec | None) -> None:
    """A fine-tune keeps its base's conditioners, so a config that names one again must agree with the base."""
    differs = own and any(own.settings.get(name, value) != value for name, value in wanted.settings.items())
    if own is None or own.cls is not wanted.cls or differs:
        has = registry.display_name(own.cls) if own else "none"
        has += " with other arguments" if own and own.cls is wanted.cls else ""
        raise UserError(
            f"{key} cannot be changed in a fine-tune, and {config.init_from} has {has}. Leave the keys under {key} "
            "out, or add yours under a new name."
        )


def _settings_of(settings: Config, model: AudioLM) -> ConfigData:
    """The flat config keys that a trained model decides."""
    encoder = model.conditioner.text
    description: ConfigData = {"model": None}
    if encoder is not None:
        # For speech, that key only chooses the family, which is already checked.
        kind = getattr(encoder, "kind", None)
        is_speech = model.makes == "speech"
        description = {
            "model": settings.conditioners.description.model if is_speech else kind,
            str(kind): encoder.settings(),
        }
    melody = melody_of(model.conditioner)
    place = melody.fuse_method if melody else None
    config = {
        "channels": model.channels,
        "transformer_lm": asdict(model.lm.config),
        "codec": {"kind": model.codec.kind, **model.codec.settings()},
        "conditioners": {"description": description, "melody": {"use": bool(place), "place": place}},
    }
    return flatten(config) | model.fixed_settings()


def _fits(model: AudioLM, actual: ConfigData, key: str, value: Any) -> bool:
    if key in ("compression_model_checkpoint", "codec.checkpoint"):
        return _has_weights_of(model.codec, value)
    if (key, value) == ("conditioners.melody.place", "auto"):
        return True
    if key == "codec._target_":
        return kind_named_by("codec", {"_target_": value}) == model.codec.kind
    if key.endswith("t5.name"):  # With or without its publisher's name.
        return os.path.basename(public_name(value)) == os.path.basename(actual.get(key, ""))
    return actual.get(key) == value


def _has_weights_of(codec: Codec, checkpoint: str) -> bool:
    if codec.needs_fitting:
        return False
    if isinstance(codec, PackagedEncodec):
        other: Codec = codec.from_pretrained(checkpoint, **codec.settings())
    else:
        other = load_codec(checkpoint)
    if not has_same_tokens(codec, other):
        return False
    if fingerprint_of(other.state_dict()) != fingerprint_of(codec.state_dict()):
        raise UserError(
            f"{checkpoint} has another decoder than the codec of init_from, which a fine-tune keeps. Leave "
            "compression_model_checkpoint out, and give that codec to generate, serve or export as --decoder."
        )
    return True
