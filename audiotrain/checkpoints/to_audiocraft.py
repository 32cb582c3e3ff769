"""To the two files that AudioCraft 1.3.0's `MusicGen.get_pretrained` reads."""

import re
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from audiotrain.checkpoints import audiocraft
from audiotrain.checkpoints.extras import EXTRAS, extras_of
from audiotrain.checkpoints.musicgen_weights import renamed
from audiotrain.checkpoints.obstacles import musicgen_obstacles, refuse_obstacles
from audiotrain.codec import chroma
from audiotrain.codec.encodec import Encodec
from audiotrain.models.base import AudioLM
from audiotrain.models.melody import melody_of
from audiotrain.nn.lm import LanguageModel
from audiotrain.nn.text_encoders import T5Encoder
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import atomic

Config = dict[str, Any]

VERSION = "1.3.0"
STRIDE_SECONDS = 18  # It does not load a model whose segments are no longer than this.
# AudioCraft knows T5 only by name. These are each one's width, feed-forward width and activation.
T5_NAMES = {
    (512, 2048, "relu"): "t5-small",
    (768, 3072, "relu"): "t5-base",
    (1024, 4096, "relu"): "t5-large",
    (1024, 16384, "relu"): "t5-3b",
    (1024, 65536, "relu"): "t5-11b",
    (512, 1024, "gated-gelu"): "google/flan-t5-small",
    (768, 2048, "gated-gelu"): "google/flan-t5-base",
    (1024, 2816, "gated-gelu"): "google/flan-t5-large",
}
PUBLISHED_T5 = re.compile(r"(google-t5/|google/flan-)t5-\w+|facebook/musicgen-[\w-]+")

# A pattern in the names of our weights, and what theirs have in its place.
LM_NAMES = {
    r"^transformer\.norm\.": "out_norm.",
    r"^transformer\.blocks\.": "transformer.layers.",
    r"self_attention\.qkv\.": "self_attn.in_proj_",
    r"self_attention\.": "self_attn.",
    r"\.out\.": ".out_proj.",
    r"\.up\.": ".linear1.",
    r"\.down\.": ".linear2.",
    r"\.self_norm\.": ".norm1.",
    r"\.feed_norm\.": ".norm2.",
    r"\.cross_norm\.": ".norm_cross.",
}
CODEC_NAMES = {
    r"coder\.layers\.": "coder.model.",
    r"parametrizations\.weight\.original0$": "weight_g",
    r"parametrizations\.weight\.original1$": "weight_v",
    r"layers\.(\d+)\.codebook": r"vq.layers.\1._codebook",
}
# What its language model is built with, beside the sizes and `audiocraft.LM_SETTINGS`.
LM_OPTIONS = {
    "transformer_lm.bias_proj": False,
    "transformer_lm.bias_ff": False,
    "transformer_lm.bias_attn": False,
    "transformer_lm.causal": True,
    "transformer_lm.memory_efficient": True,
    "transformer_lm.dropout": 0.0,
    "attribute_dropout": {},
    "classifier_free_guidance.training_dropout": 0.0,
    "fuser.sum": [],
    "fuser.input_interpolate": [],
}


def to_audiocraft(model: AudioLM, folder: Path) -> None:
    """Raises if its MusicGen cannot express the model."""
    if model.makes != "music":
        raise UserError("AudioCraft has no speech models. Leave out --format, or for Parler-TTS give transformers.")
    refuse_obstacles("The MusicGen of AudioCraft", _obstacles(model))
    text_encoder = model.conditioner.text
    assert isinstance(text_encoder, T5Encoder) and isinstance(model.codec, Encodec)
    state = _lm_state(model.lm) | _conditioner_state(model, text_encoder)
    _save(folder / audiocraft.LM_FILE, _lm_settings(model, text_encoder), state)
    _save(folder / audiocraft.CODEC_FILE, _codec_settings(model.codec), _codec_state(model.codec))


def _obstacles(model: AudioLM) -> list[str]:
    obstacles = musicgen_obstacles(model)
    text_encoder = model.conditioner.text
    if isinstance(text_encoder, T5Encoder) and not _t5_name(text_encoder):
        obstacles.append("its T5 has the size of none that AudioCraft knows, such as google-t5/t5-base")
    if melody_of(model.conditioner) and _seconds(model) <= STRIDE_SECONDS:
        obstacles.append(f"it follows a melody over a dataset.segment_duration of {STRIDE_SECONDS} s or less")
    return obstacles


def _t5_name(text_encoder: T5Encoder) -> str | None:
    config = text_encoder.encoder.config
    return T5_NAMES.get((config.d_model, config.d_ff, config.feed_forward_proj))


def _holds_own_t5(text_encoder: T5Encoder) -> bool:
    """Whether its weights may differ from those that AudioCraft would download."""
    return not PUBLISHED_T5.fullmatch(text_encoder.name)


def _seconds(model: AudioLM) -> float:
    """AudioCraft works out the length of a melody's prefix from this."""
    seconds = model.window / model.codec.frame_rate
    melody = melody_of(model.conditioner)
    if melody and chroma.steps_in(seconds) != melody.steps:
        return (melody.steps - 0.5) / chroma.STEPS_PER_SECOND
    return seconds


def _lm_settings(model: AudioLM, text_encoder: T5Encoder) -> Config:
    lm = model.lm
    seconds = _seconds(model)
    settings = {
        **audiocraft.LM_SETTINGS,
        **LM_OPTIONS,
        **(audiocraft.MELODY_SETTINGS if melody_of(model.conditioner) else audiocraft.TEXT_SETTINGS),
        EXTRAS: extras_of(model),
        "sample_rate": model.sample_rate,
        "channels": model.channels,
        "interleave_stereo_codebooks.use": model.channels == 2,
        "codebooks_pattern.delay.delays": list(lm.delay_pattern.delays),
        "transformer_lm.n_q": lm.codebooks,
        "transformer_lm.card": lm.codebook_size,
        "conditioners.description.t5.name": _t5_name(text_encoder),
        "conditioners.description.t5.finetune": _holds_own_t5(text_encoder),  # Only then does it read T5's weights.
        "classifier_free_guidance.inference_coef": model.sampling.guidance,
        "dataset.segment_duration": seconds if seconds > STRIDE_SECONDS else audiocraft.DEFAULT_SECONDS,
        audiocraft.TRAINED_SECONDS: seconds,
    }
    for name in ("dim", "num_layers", "num_heads", "hidden_scale"):
        settings[f"transformer_lm.{name}"] = getattr(lm.config, name)
    return settings


def _lm_state(lm: LanguageModel) -> dict[str, Tensor]:
    state = {renamed(name, LM_NAMES): tensor for name, tensor in lm.state_dict().items()}
    for ours, theirs in (("embedding", "emb"), ("heads", "linears")):
        for stream, weight in enumerate(state.pop(f"{ours}.weight").chunk(lm.codebooks)):
            state[f"{theirs}.{stream}.weight"] = weight
    for layer in [name.removesuffix("q.weight") for name in state if name.endswith("cross_attention.q.weight")]:
        state[f"{layer}in_proj_weight"] = torch.cat([state.pop(f"{layer}q.weight"), state.pop(f"{layer}kv.weight")])
    return state


def _conditioner_state(model: AudioLM, text_encoder: T5Encoder) -> dict[str, Tensor]:
    dim = model.lm.config.dim
    # It always projects the text.
    projection = model.conditioner.project.state_dict() or {"weight": torch.eye(dim), "bias": torch.zeros(dim)}
    state = {f"{audiocraft.TEXT_PROJECTION}.{name}": tensor for name, tensor in projection.items()}
    if _holds_own_t5(text_encoder):
        state |= text_encoder.published_state(f"{audiocraft.TEXT_ENCODER}.")
    if melody_of(model.conditioner):
        state |= model.conditioner.projection("melody").state_dict(prefix=f"{audiocraft.MELODY}.output_proj.")
        state[f"{audiocraft.MELODY}.chroma.spec.window"] = torch.hann_window(chroma.WINDOW)
    return state


def _codec_settings(codec: Encodec) -> Config:
    ours = codec.settings()
    settings = {f"seanet.{theirs}": ours[key] for key, theirs in audiocraft.ENCODEC_FROM_SEANET.items()}
    return {
        **settings,
        **audiocraft.CODEC_SETTINGS,
        "compression_model": "encodec",
        "encodec.autoencoder": "seanet",
        "encodec.quantizer": "rvq",
        "encodec.sample_rate": codec.sample_rate,
        "encodec.causal": ours["use_causal_conv"],
        "seanet.channels": 1,
        "seanet.true_skip": not ours["use_conv_shortcut"],
        "seanet.encoder": {},
        "rvq.n_q": codec.codebooks,
        "rvq.bins": codec.codebook_size,
        "rvq.kmeans_init": False,
    }


def _codec_state(codec: Encodec) -> dict[str, Tensor]:
    modules = codec.model.named_modules()
    transposed = [
        name for name, module in modules if isinstance(getattr(module, "conv", None), torch.nn.ConvTranspose1d)
    ]
    state = {}
    for name, tensor in codec.model.state_dict().items():
        quantizer = re.match(r"quantizer\.layers\.(\d+)", name)
        if quantizer and int(quantizer[1]) >= codec.codebooks:
            continue
        kind = "convtr" if name.startswith(tuple(f"{layer}." for layer in transposed)) else "conv"
        names = {r"\.conv\.": f".{kind}.{kind}.", r"\.norm\.": f".{kind}.norm.", **CODEC_NAMES}
        state[renamed(name, names)] = tensor
    return state


def _save(path: Path, settings: Config, state: dict[str, Tensor]) -> None:
    on_cpu = {name: tensor.cpu() for name, tensor in state.items()}
    package = {"best_state": on_cpu, "xp.cfg": yaml.safe_dump(_nested(settings)), "version": VERSION, "exported": True}
    with atomic(path) as partial, open(partial, "wb") as file:
        try:
            torch.save(package, file)
        except RuntimeError as error:  # After a write error, torch fails again while it closes the archive.
            raise error.__context__ or error from None


def _nested(settings: Config) -> Config:
    config: Config = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        section = config
        for inner in sections:
            section = section.setdefault(inner, {})
        section[name] = value
    return config
