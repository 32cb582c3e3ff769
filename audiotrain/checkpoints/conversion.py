"""What the converters for transformers' MusicGen, AudioCraft and Parler-TTS share.

That is renaming weights, the decoder's layout in transformers, finding what another library cannot express, and
storing what its format has no field for.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from audiotrain.codec.pretrained import Encodec
from audiotrain.models.base import AudioLM
from audiotrain.models.beat_grid import BEAT, has_beat_grid
from audiotrain.models.description import opening
from audiotrain.models.melody import melody_of
from audiotrain.models.parler import ParlerTTS
from audiotrain.nn.decoding import Sampling
from audiotrain.nn.lm import LanguageModel
from audiotrain.nn.patterns import DelayPattern
from audiotrain.nn.text_encoders import T5Encoder
from audiotrain.nn.transformer import TransformerConfig
from audiotrain.utils import registry
from audiotrain.utils.errors import UserError
from audiotrain.utils.schemas import Schema

# Each module of our block, and its names in transformers. Where there are several, ours is their concatenation.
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
# PyTorch's current names for the two halves of a normalised weight, and the older names that other libraries store.
WEIGHT_NORM_NAMES = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
EXTRAS = "audiotrain"  # The key in another library's config under which `_Extras` are stored. The library ignores it.


def decoder_size(config: Mapping[str, Any]) -> TransformerConfig:
    """Read the sizes from the config of a MusicGen or Parler-TTS decoder."""
    return TransformerConfig(
        dim=config["hidden_size"],
        num_layers=config["num_hidden_layers"],
        num_heads=config["num_attention_heads"],
        hidden_scale=config["ffn_dim"] // config["hidden_size"],
    )


def decoder_config(lm: LanguageModel) -> dict[str, int]:
    """The inverse of `decoder_size`, with the number of codebooks and of logits for each."""
    size = lm.config
    return {
        "vocab_size": lm.head_size,
        "num_codebooks": lm.codebooks,
        "hidden_size": size.dim,
        "num_hidden_layers": size.num_layers,
        "num_attention_heads": size.num_heads,
        "ffn_dim": size.hidden_scale * size.dim,
    }


def sampling_options(sampling: Sampling) -> dict[str, Any]:
    """The arguments of transformers' `GenerationConfig`. It is greedy by default, and refuses a temperature of 0."""
    if not sampling.temperature:
        return {}
    top_p = sampling.top_p or 1.0
    return {"do_sample": True, "temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": top_p}


def renamed(name: str, replacements: Mapping[str, str]) -> str:
    """Apply each replacement of a substring to a weight's name, in order."""
    for old, new in replacements.items():
        name = name.replace(old, new)
    return name


def inverse(replacements: Mapping[str, str]) -> dict[str, str]:
    return {new: old for old, new in replacements.items()}


def take_weights(weights: dict[str, Tensor], module: str) -> dict[str, Tensor]:
    """Remove a module's entries from a state dict, and return them without the module's prefix."""
    names = [name for name in weights if name.startswith(f"{module}.")]
    return {name.removeprefix(f"{module}."): weights.pop(name) for name in names}


def load_musicgen_decoder(lm: LanguageModel, weights: Mapping[str, Tensor]) -> None:
    """Fill `lm` from the state dict of a `MusicgenForCausalLM` of the same size."""
    parts = {ours: [weights[name] for name in theirs] for ours, theirs in _weight_names(lm).items()}
    state = {name: torch.cat(tensors) if len(tensors) > 1 else tensors[0] for name, tensors in parts.items()}
    lm.load_state_dict(state, assign=True)


def decoder_state(lm: LanguageModel) -> dict[str, Tensor]:
    """The inverse of `load_musicgen_decoder`."""
    weights = lm.state_dict()
    state: dict[str, Tensor] = {}
    for ours, theirs in _weight_names(lm).items():
        state.update(zip(theirs, map(Tensor.clone, weights[ours].chunk(len(theirs))), strict=True))
    return state


def _weight_names(lm: LanguageModel) -> dict[str, list[str]]:
    """For each of our weights, the weights in transformers whose concatenation it is."""
    modules = {
        "embedding": [f"model.decoder.embed_tokens.{k}" for k in range(lm.codebooks)],
        "heads": [f"lm_heads.{k}" for k in range(lm.codebooks)],
        "transformer.norm": ["model.decoder.layer_norm"],
    }
    for layer in range(lm.config.num_layers):
        for ours, theirs in BLOCK_NAMES.items():
            modules[f"transformer.blocks.{layer}.{ours}"] = [f"model.decoder.layers.{layer}.{name}" for name in theirs]
    names = {}
    for our_name in lm.state_dict():
        module, _, leaf = our_name.rpartition(".")
        names[our_name] = [f"{their_module}.{leaf}" for their_module in modules[module]]
    return names


def musicgen_obstacles(model: AudioLM) -> list[str]:
    """The reasons why a model cannot be exported as a MusicGen. Each names the setting that causes it."""
    lm = model.lm
    obstacles = custom_part_obstacles(model)
    melody = melody_of(model.conditioner)
    # By exact type, because a plug-in's subclass would be written as its base.
    if type(model.codec) is not Encodec:
        obstacles.append(f"its codec is {model.codec.kind}, not codec=encodec_32khz")
    if type(model.conditioner.text) is not T5Encoder:
        obstacles.append("its text encoder is not conditioners.description.model=t5")
    if model.labels:
        obstacles.append(
            f"it has learned labels ({', '.join(model.labels)}), which conditioners.labels.names=[] avoids"
        )
    if melody and melody.fuse_method != "prefix":
        obstacles.append(
            "its melody is added to each frame, and must be a prefix, which init_from=facebook/musicgen-melody "
            "or conditioners.melody.place=prefix gives"
        )
    if lm.config.rotary:
        obstacles.append("it has transformer_lm.rotary=true")
    if lm.end_token:
        obstacles.append("it has speech.end_token=true")
    usual = DelayPattern.staggered(lm.codebooks, model.channels)
    if lm.delay_pattern != usual:
        obstacles.append(f"its delays are {list(lm.delay_pattern.delays)}, not {list(usual.delays)}")
    return obstacles


def left_behind_by_musicgen(model: AudioLM) -> list[str]:
    """A MusicGen has no place for the beat grid. Without it, the model plays as it does when given no tempo."""
    lost = "the beat grid, so the model no longer keeps time, and a tempo in the text is only a word to it"
    return [lost] if has_beat_grid(model.conditioner) else []


def custom_part_obstacles(model: AudioLM) -> list[str]:
    """The user's own classes in a model, for which no other library has the code."""
    classes = model.custom_parts()
    own = ["description"] if model.family == "parler" else ["melody"]
    own += [BEAT] if has_beat_grid(model.conditioner) else []
    named = model.conditioner.named
    classes |= {f"conditioners.{name}": encoder.built_class for name, encoder in named.items() if name not in own}
    return [f"its {key} is {registry.display_name(cls)}" for key, cls in classes.items()]


def refuse_obstacles(architecture: str, obstacles: list[str]) -> None:
    if obstacles:
        raise UserError(f"{architecture} cannot express this model: {'; '.join(obstacles)}. Use --format audiotrain.")


class _Extras(Schema):
    """What other formats have no field for."""

    default_caption: str = ""
    descriptions: dict[str, str] = Field(default_factory=dict)
    has_own_codec: bool = False  # Whether the codec came from no published model, and so has no one's licence.


def extras_of(model: AudioLM) -> dict[str, Any]:
    descriptions = model.descriptions if isinstance(model, ParlerTTS) else {}
    has_own_codec = "codec" not in model.sources
    extras = _Extras(default_caption=model.default_caption, descriptions=descriptions, has_own_codec=has_own_codec)
    return extras.model_dump()


def restore_extras(model: AudioLM, stored: Any, source: str) -> None:
    with opening(Path(source)):
        extras = _Extras.check(stored or {}, within=EXTRAS)
    model.default_caption = extras.default_caption or model.default_caption
    if extras.has_own_codec:
        model.sources.pop("codec", None)
    if isinstance(model, ParlerTTS):
        model.descriptions = extras.descriptions
