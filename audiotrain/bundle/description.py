"""A model in plain types, from which it is built again without running anything that is stored."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from audiotrain.bundle.base import Bundle
from audiotrain.bundle.composer import Composer
from audiotrain.bundle.pace import Pace, Speaking
from audiotrain.bundle.voice import Voice
from audiotrain.codec.dac import Dac
from audiotrain.codec.encodec import Encodec
from audiotrain.codec.encodec_package import PackagedEncodec
from audiotrain.codec.spectral import Spectral
from audiotrain.errors import UserError, first_line
from audiotrain.generation.decoding import Sampling
from audiotrain.model.conditioner import Conditioner
from audiotrain.model.lm import LanguageModel
from audiotrain.model.lora import add_lora
from audiotrain.model.text_encoders import BuiltinEncoder, T5Encoder, TranscriptEncoder
from audiotrain.model.transformer import TransformerConfig

FORMAT = 1
# A stored model names its parts from these tables, never by import path.
CODECS: dict[str, Any] = {part.kind: part for part in (Encodec, PackagedEncodec, Dac, Spectral)}
TEXT_ENCODERS: dict[str, Any] = {part.kind: part for part in (T5Encoder, BuiltinEncoder, TranscriptEncoder)}


def describe(bundle: Bundle) -> dict[str, Any]:
    """Everything but the weights, in plain types."""
    text = bundle.conditioner.text
    return {
        "audiotrain_format": FORMAT,
        "transformer": asdict(bundle.lm.config),
        "codec": {"kind": bundle.codec.kind, **bundle.codec.settings()},
        "window": bundle.window,
        "sampling": asdict(bundle.sampling),
        "lm": {"end_token": bundle.lm.end_token, "ctc_symbols": bundle.lm.ctc_symbols},
        "speaking": asdict(bundle.speaking) if isinstance(bundle, Voice) else None,
        "labels": bundle.labels,
        "projected": bundle.conditioner.projected,
        "sources": bundle.sources,
        "adapter": bundle.adapter,
        "text_encoder": None if text is None else {"kind": text.kind, **text.settings()},
    }


def rebuild(description: dict[str, Any], weights: Mapping[str, Tensor]) -> Bundle:
    def part(table: dict[str, Any], settings: dict[str, Any]) -> Any:
        return table[settings["kind"]](**{key: value for key, value in settings.items() if key != "kind"})

    config = TransformerConfig(**description["transformer"])
    codec = part(CODECS, description["codec"])
    with torch.device("meta"):  # Skips drawing random weights that the stored ones would replace.
        text = description["text_encoder"] and part(TEXT_ENCODERS, description["text_encoder"])
        conditioner = Conditioner(config.dim, text, description["labels"], description["projected"])
        lm = LanguageModel(config, codec.codebooks, codec.codebook_size, conditioner.active, **description["lm"])
        if adapter := description["adapter"]:
            add_lora(lm.transformer.blocks, adapter["rank"], adapter["alpha"])
    parts = (codec, conditioner, lm, description["window"], Sampling(**description["sampling"]))
    bundle: Bundle = Composer(*parts)
    if speaking := description["speaking"]:
        paces = {name: Pace(**pace) for name, pace in speaking["paces"].items()}
        bundle = Voice(*parts, Speaking(**speaking | {"paces": paces}))
    # Copies, so that the model outlives the mapped file.
    bundle.load_state_dict({name: tensor.clone() for name, tensor in weights.items()}, assign=True)
    bundle.sources, bundle.adapter = description["sources"], adapter
    return bundle


def check_format(description: dict[str, Any], path: Path) -> None:
    if (found := description["audiotrain_format"]) > FORMAT:
        raise UserError(f"{path} has format {found}, and this audiotrain reads up to {FORMAT}. Upgrade audiotrain.")


@contextmanager
def opening(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, TypeError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is damaged or incomplete ({first_line(error)}). Copy or export it again.") from error
