"""`init_from`: from a trained model to one that is ready for new data, with an account of every change."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from fnmatch import fnmatchcase
from typing import Any

import torch

from audiotrain.checkpoints.loading import open_model
from audiotrain.codec.base import Codec, fingerprint_of
from audiotrain.config.keys import Config, as_list, flatten
from audiotrain.config.settings import Settings
from audiotrain.corpus.clip import Clip
from audiotrain.models.base import AudioLM, merged
from audiotrain.nn.growth import grow_labels
from audiotrain.nn.lora import add_lora
from audiotrain.tasks import TASKS
from audiotrain.training.briefing import print_section
from audiotrain.training.models import label_values, labels_of
from audiotrain.training.parts import kind_named_by
from audiotrain.utils.errors import UserError, listing
from audiotrain.utils.hub import public_name

# What to say of a base model that does not fit one of these.
KEPT_OR_ADDED = {
    "channels": "is stereo",
    "conditioners.melody.use": "follows a tune",
    "conditioners.melody.place": "has one place for a tune, a prefix only if it is a melody MusicGen",
}


def inherited_model(settings: Settings, clips: Sequence[Clip]) -> AudioLM:
    assert settings.init_from
    model = merged(open_model(settings.init_from, checkpoint=settings.from_checkpoint))
    task = TASKS[model.task]
    if task.configured_as != settings.task:
        raise UserError(f"{settings.init_from} is a {model.task} model. Use {TASKS[task.configured_as].solvers}.")
    base_shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    weights = f"{model.origin['weights']} weights"
    if "step" in model.origin:
        weights += f" of step {model.origin['step']:,}"
    lines = [
        f"loaded all {len(base_shapes)} tensors of {settings.init_from} ({weights})",
        "its size, codec, text encoder and vocabulary are kept; the steps, optimizer and schedule are new",
    ]

    torch.manual_seed(settings.seed)
    model, additions = task.extended(settings, model)
    _check_base_fits(settings, model)
    lines += additions
    lines += task.adapt_to_text(settings, model, clips)
    if task.takes_labels:
        lines += _adapt_to_labels(settings, model, clips)
    model.lm.set_dropout(settings.transformer_lm.dropout)
    rank = settings.lora.rank
    if rank:
        _add_adapter(model, rank, settings.lora.alpha or 2 * rank, base_shapes)
        lines.append(f"new: LoRA of rank {rank} on every matrix of the transformer's blocks, which stay frozen")
    print_section("Start", lines)
    return model


def grow_for(settings: Settings, model: AudioLM, clips: Sequence[Clip]) -> list[str]:
    """Give a resumed model the words, symbols and label values of new data. Returns a line for each change."""
    torch.manual_seed(settings.seed)
    lines = TASKS[model.task].adapt_to_text(settings, model, clips)
    added = grow_labels(model.conditioner, {name: label_values(name, clips) for name in model.labels})
    freeze(model, settings.freeze)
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


def _add_adapter(model: AudioLM, rank: int, alpha: float, base_shapes: dict[str, torch.Size]) -> None:
    frozen = {}
    for name, tensor in model.state_dict().items():
        # Tables that have grown train in full. The CTC head is no part of what a model says.
        if base_shapes.get(name) == tensor.shape and not name.startswith("lm.ctc."):
            frozen[name] = tensor
    add_lora(model.lm.transformer.blocks, rank, alpha)
    model.adapter = {
        "rank": rank,
        "alpha": alpha,
        "source": model.origin["source"],
        "frozen": sorted(frozen),
        "fingerprint": fingerprint_of(frozen),
    }


def _adapt_to_labels(settings: Settings, model: AudioLM, clips: Sequence[Clip]) -> list[str]:
    known = set(model.labels)
    labels = {name: label_values(name, clips) for name in known}
    may_add = TASKS[model.task].finetuning_adds_labels or settings.conditioners.labels.names
    lines = []
    for name, values in labels_of(settings, clips).items():
        if not model.conditioner.active:
            lines.append(f"not used: the label {name}, because it is unconditional")
        elif name in known or may_add:
            labels[name] = values
        else:
            lines.append(f"not used: the label {name}, which conditioners.labels.names=[{name}] would add")
    for name, added in grow_labels(model.conditioner, labels).items():
        change = "grown" if name in known else "new"
        lines.append(f"{change}: the label {name}, with {listing(added)}")
    return lines


def _check_base_fits(settings: Settings, model: AudioLM) -> None:
    """Refuse a base model that is not what the user's own overrides ask for."""
    actual = _settings_of(model)
    for key, value in settings.demanded().items():
        if _fits(model, actual, key, value):
            continue
        if key in KEPT_OR_ADDED:
            raise UserError(
                f"{settings.init_from} {KEPT_OR_ADDED[key]}, which {key}={value} cannot change. Leave it out."
            )
        demand = "codec=this choice" if key == "codec._target_" else f"{key}={value}"
        size = model.lm.config
        raise UserError(
            f"{settings.init_from} has width {size.dim}, depth {size.num_layers} and the {model.codec.kind} codec, "
            f"which {demand} does not fit. Leave that out, with any model= or codec=: init_from sets them."
        )


def _settings_of(model: AudioLM) -> Config:
    """The flat config keys that a trained model decides."""
    encoder = model.conditioner.text
    description: Config = {"model": None}
    if encoder is not None:
        description = {"model": encoder.kind, encoder.kind: encoder.settings()}
    place = model.conditioner.settings().get("place")
    config = {
        "channels": model.channels,
        "transformer_lm": asdict(model.lm.config),
        "codec": {"kind": model.codec.kind, **model.codec.settings()},
        "conditioners": {"description": description, "melody": {"use": bool(place), "place": place}},
    }
    return flatten(config) | TASKS[model.task].fixed_settings(model)


def _fits(model: AudioLM, actual: Config, key: str, value: Any) -> bool:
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
    from_pretrained = getattr(type(codec), "from_pretrained", None)
    if from_pretrained is None:
        return False
    options = {name: value for name, value in codec.settings().items() if name in ("codebooks", "bandwidth")}
    return from_pretrained(checkpoint, **options).fingerprint() == codec.fingerprint()
