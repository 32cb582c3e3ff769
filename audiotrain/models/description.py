"""A model in plain types, from which it is built again without importing or running anything that is stored.

A description names its codec and text encoder by kind, and the registry says which class a kind is.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from audiotrain.codec.rebuildable import Rebuildable, check_settings, load_weights
from audiotrain.models.aligned_voice import AlignedTTSModel
from audiotrain.models.base import AudioLM
from audiotrain.models.composer import MusicModel
from audiotrain.models.described_voice import ParlerTTS
from audiotrain.models.melody_composer import MelodyModel
from audiotrain.models.schema import Versioned, check_description
from audiotrain.models.voice import TTSModel
from audiotrain.models.weights import WithinWeights, fitted_to
from audiotrain.nn.conditioners.text_encoder import TextEncoder
from audiotrain.nn.config import TransformerConfig
from audiotrain.nn.lora import add_lora
from audiotrain.nn.sampling import Sampling
from audiotrain.utils import registry
from audiotrain.utils.errors import UserError, first_line

FORMAT = 2  # It adds stereo, melody and Parler-TTS. Other models are still stored as format 1.
# The first that accepts a description is built from it.
BUNDLE_CLASSES: tuple[type[AudioLM], ...] = (AlignedTTSModel, ParlerTTS, TTSModel, MelodyModel, MusicModel)

Description = dict[str, Any]


class UnavailableKind(UserError):
    """A description names a codec or text encoder that this installation cannot provide."""


def describe(bundle: AudioLM) -> Description:
    """Everything but the weights, in plain types."""
    text_encoder = bundle.conditioner.text
    description = {
        "audiotrain_format": bundle.format_needed,
        "transformer": asdict(bundle.lm.config),
        "codec": _describe_part("codec", bundle.codec),
        "window": bundle.window,
        "sampling": asdict(bundle.sampling),
        "lm": bundle.lm.settings(),
        **bundle.description_entries(),
        "labels": bundle.labels,
        "projected": bundle.conditioner.projected,
        "sources": bundle.sources,
        "adapter": bundle.adapter,
        "text_encoder": None if text_encoder is None else _describe_part("text_encoder", text_encoder),
    }
    if bundle.format_needed > 1:
        description |= {"channels": bundle.channels, "conditioner": bundle.conditioner.settings()}
    if bundle.default_caption:
        description["default_caption"] = bundle.default_caption
    return description


def rebuild(description: Description, weights: Mapping[str, Tensor]) -> AudioLM:
    """The inverse of `describe`, given the model's state dict."""
    with WithinWeights(weights):
        bundle = _build(description)
    load_weights(bundle, fitted_to(bundle, weights), assign=True)
    return bundle


def _build(description: Description) -> AudioLM:
    config = TransformerConfig(**description["transformer"])
    adapter = description["adapter"]
    codec = _class_of(description, "codec")(**_settings_of(description, "codec"))
    text_encoder = _build_text_encoder(description)
    bundle_class, arguments = _bundle_class_of(description)
    with torch.device("meta"):  # Skips drawing random weights that the stored ones would replace.
        conditioner = bundle_class.conditioner_class(
            config.dim,
            text_encoder,
            description["labels"],
            description["projected"],
            **description.get("conditioner", {}),
        )
        conditioned = conditioner.needs_cross_attention
        streams = codec.codebooks * description.get("channels", 1)
        lm = bundle_class.lm_class(config, streams, codec.codebook_size, conditioned, **description["lm"])
        if adapter:
            add_lora(lm.transformer.blocks, adapter["rank"], adapter["alpha"])

    sampling = Sampling(**description["sampling"])
    bundle = bundle_class(codec, conditioner, lm, description["window"], sampling, **arguments)
    bundle.sources = description["sources"]
    bundle.adapter = adapter
    bundle.default_caption = description.get("default_caption", "")
    return bundle


def check_format(description: Description, path: Path) -> None:
    """Check a stored description. Call it within `opening`."""
    Versioned.check(description)
    stored = description["audiotrain_format"]
    if stored > FORMAT:
        raise UserError(f"{path} has format {stored}, and this audiotrain reads up to {FORMAT}. Upgrade audiotrain.")
    check_description(description)


def check_kinds(description: Description) -> None:
    """Raise `UnavailableKind` now, where `rebuild` would."""
    for group in ("codec", "text_encoder"):
        if description[group]:
            _class_of(description, group)


@contextmanager
def opening(path: Path) -> Iterator[None]:
    """Turn a failure to read or rebuild the model at `path` into an error that names it."""
    try:
        yield
    except UnavailableKind as error:
        raise UserError(f"Cannot load {path}. {error}") from error
    except UserError:
        raise
    except Exception as error:  # Each library that builds a part refuses in its own way.
        advice = (
            "Restore it, or move it away to use the one before" if path.suffix == ".ckpt" else "Copy or export it again"
        )
        raise UserError(f"{path} is damaged or incomplete ({first_line(error)}). {advice}.") from error


def _describe_part(group: str, part: Rebuildable) -> dict[str, Any]:
    kind = registry.kind_of(group, type(part))
    settings = part.settings()
    check_settings(type(part), settings)
    return {"kind": kind, **settings}


def _class_of(description: Description, group: str) -> Any:
    try:
        return registry.lookup(group, description[group]["kind"])
    except UserError as error:
        raise UnavailableKind(str(error)) from error


def _settings_of(description: Description, group: str) -> dict[str, Any]:
    return {name: value for name, value in description[group].items() if name != "kind"}


def _build_text_encoder(description: Description) -> TextEncoder | None:
    if not description["text_encoder"]:
        return None
    encoder_class = _class_of(description, "text_encoder")
    with torch.device("meta" if encoder_class.builds_on_meta else "cpu"):
        return encoder_class(**_settings_of(description, "text_encoder"))


def _bundle_class_of(description: Description) -> tuple[type[AudioLM], dict[str, Any]]:
    """The class that wrote a description, and the further arguments of its constructor."""
    for bundle_class in BUNDLE_CLASSES:
        arguments = bundle_class.arguments_from(description)
        if arguments is not None:
            return bundle_class, arguments
    raise ValueError("it describes no known kind of model")
