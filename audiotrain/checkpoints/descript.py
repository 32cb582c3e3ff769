"""DAC as Descript's own package stores it, and Parler-TTS with it: under other names, and with weight norm."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from audiotrain.checkpoints.musicgen_weights import renamed
from audiotrain.codec.dac import Dac

# Descript numbers the layers that transformers names.
UNIT_LAYERS = ("snake1", "conv1", "snake2", "conv2")
ENCODER_LAYERS = ("res_unit1", "res_unit2", "res_unit3", "snake1", "conv1")
DECODER_LAYERS = ("snake1", "conv_t1", "res_unit1", "res_unit2", "res_unit3")
WEIGHT_NORM_NAMES = {
    r"parametrizations\.weight\.original0$": "weight_g",
    r"parametrizations\.weight\.original1$": "weight_v",
}


def dac_from_descript(weights: Mapping[str, Tensor], sample_rate: int) -> Dac:
    """Its size is read from the weights."""
    plain = _without_weight_norm(weights)
    blocks = sum(bool(re.fullmatch(r"encoder\.block\.\d+\.block\.4\.weight", name)) for name in plain)
    state = {_transformers_name(name, blocks): tensor for name, tensor in plain.items()}
    codebooks = [tensor for name, tensor in state.items() if name.endswith("codebook.weight")]
    with torch.device("meta"):
        codec = Dac(
            len(codebooks),
            encoder_hidden_size=len(state["encoder.conv1.weight"]),
            downsampling_ratios=[state[f"encoder.block.{n}.conv1.weight"].shape[2] // 2 for n in range(blocks)],
            decoder_hidden_size=len(state["decoder.conv1.weight"]),
            n_codebooks=len(codebooks),
            codebook_size=codebooks[0].shape[0],
            codebook_dim=codebooks[0].shape[1],
            sampling_rate=sample_rate,
        )
    codec.model.load_state_dict(state, assign=True)
    return codec


def _without_weight_norm(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    plain = {renamed(name, WEIGHT_NORM_NAMES): tensor for name, tensor in weights.items()}
    for layer in [name.removesuffix("_g") for name in plain if name.endswith("weight_g")]:
        direction = plain.pop(f"{layer}_v")
        plain[layer] = direction * plain.pop(f"{layer}_g") / direction.norm(dim=(1, 2), keepdim=True)
    return plain


def _transformers_name(name: str, blocks: int) -> str:
    if name.startswith("quantizer."):
        return name
    half, *_, leaf = name.split(".")
    place, *within = map(int, re.findall(r"\.(\d+)", name))
    if not within:
        ends = {0: "conv1", blocks + 1: "snake1", blocks + 2: "conv2"}
        return f"{half}.{ends[place]}.{leaf}"
    layers = ENCODER_LAYERS if half == "encoder" else DECODER_LAYERS
    path = [layers[within[0]], *(UNIT_LAYERS[number] for number in within[1:])]
    return ".".join([half, "block", str(place - 1), *path, leaf])
