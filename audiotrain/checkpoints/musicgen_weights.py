"""The weights of our language model under their names in transformers' `MusicgenForCausalLM`."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from audiotrain.nn.lm import LanguageModel
from audiotrain.nn.transformer import TransformerConfig

# Ours, then theirs. Where several are listed, ours is their rows end to end.
BLOCK_NAMES = {
    "self_norm": ["self_attn_layer_norm"],
    "self_attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attention.out": ["self_attn.out_proj"],
    "cross_norm": ["encoder_attn_layer_norm"],
    "cross_attention.q": ["encoder_attn.q_proj"],
    "cross_attention.kv": ["encoder_attn.k_proj", "encoder_attn.v_proj"],
    "cross_attention.out": ["encoder_attn.out_proj"],
    "feed_norm": ["final_layer_norm"],
    "up": ["fc1"],
    "down": ["fc2"],
}


def decoder_size(config: Mapping[str, Any]) -> TransformerConfig:
    """From the config of MusicGen's decoder, or of Parler-TTS's."""
    return TransformerConfig(
        dim=config["hidden_size"],
        num_layers=config["num_hidden_layers"],
        num_heads=config["num_attention_heads"],
        hidden_scale=config["ffn_dim"] // config["hidden_size"],
    )


def renamed(name: str, names: Mapping[str, str]) -> str:
    """By each pattern and replacement of `names` in turn."""
    for pattern, replacement in names.items():
        name = re.sub(pattern, replacement, name)
    return name


def take_weights(weights: dict[str, Tensor], module: str) -> dict[str, Tensor]:
    """Remove a module's weights, and return them under their names within it."""
    names = [name for name in weights if name.startswith(f"{module}.")]
    return {name.removeprefix(f"{module}."): weights.pop(name) for name in names}


def load_musicgen_decoder(lm: LanguageModel, weights: Mapping[str, Tensor]) -> None:
    """Fill `lm` from the state dict of a `MusicgenForCausalLM` of the same size."""
    state = {}
    for our_name, their_names in _weight_names(lm).items():
        state[our_name] = torch.cat([weights[name] for name in their_names])
    lm.load_state_dict(state, assign=True)


def decoder_state(lm: LanguageModel) -> dict[str, Tensor]:
    """The inverse of `load_musicgen_decoder`."""
    weights = lm.state_dict()
    state = {}
    for our_name, their_names in _weight_names(lm).items():
        parts = weights[our_name].chunk(len(their_names))
        for name, part in zip(their_names, parts, strict=True):
            state[name] = part.clone()
    return state


def _weight_names(lm: LanguageModel) -> dict[str, list[str]]:
    modules = _module_names(lm)
    names = {}
    for our_name in lm.state_dict():
        module, _, leaf = our_name.rpartition(".")
        names[our_name] = [f"{their_module}.{leaf}" for their_module in modules[module]]
    return names


def _module_names(lm: LanguageModel) -> dict[str, list[str]]:
    names = {
        "embedding": [f"model.decoder.embed_tokens.{k}" for k in range(lm.codebooks)],
        "heads": [f"lm_heads.{k}" for k in range(lm.codebooks)],
        "transformer.norm": ["model.decoder.layer_norm"],
    }
    for layer in range(lm.config.num_layers):
        for ours, theirs in BLOCK_NAMES.items():
            names[f"transformer.blocks.{layer}.{ours}"] = [f"model.decoder.layers.{layer}.{name}" for name in theirs]
    return names
