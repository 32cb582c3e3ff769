"""From the two files that AudioCraft's export writes: the language model's and the codec's."""

import math
from pathlib import Path

import torch
from torch import Tensor

from audiotrain.checkpoints.audiocraft_package import Package
from audiotrain.checkpoints.extras import EXTRAS, restore_extras
from audiotrain.checkpoints.musicgen_weights import take_weights
from audiotrain.codec import chroma
from audiotrain.codec.base import Codec
from audiotrain.codec.dac import Dac
from audiotrain.codec.encodec import Encodec
from audiotrain.models.description import opening
from audiotrain.models.melody import Melody, melody_of
from audiotrain.models.music import MusicModel
from audiotrain.nn.conditioners import Conditioner
from audiotrain.nn.decoding import Sampling
from audiotrain.nn.lm import LanguageModel
from audiotrain.nn.patterns import DelayPattern
from audiotrain.nn.text_encoders import T5Encoder
from audiotrain.nn.transformer import TransformerConfig
from audiotrain.utils.errors import UserError
from audiotrain.utils.hub import AUDIOCRAFT_DACS, public_name

LM_FILE = "state_dict.bin"
CODEC_FILE = "compression_state_dict.bin"
TEXT_PROJECTION = "condition_provider.conditioners.description.output_proj"
TEXT_ENCODER = "condition_provider.conditioners.description.t5"
MELODY = "condition_provider.conditioners.self_wav"
TRAINED_SECONDS = "dataset.trained_duration"  # In our own exports, where AudioCraft needs a longer segment.
DEFAULT_SECONDS = 30
DEFAULT_GUIDANCE = 3.0

# A pattern in the names of their weights, and what ours have in its place.
LM_NAMES = {
    r"\.mha\.": ".",
    r"^transformer\.layers\.": "transformer.blocks.",
    r"self_attn\.in_proj_": "self_attention.qkv.",
    r"self_attn\.": "self_attention.",
    r"\.out_proj\.": ".out.",
    r"\.linear1\.": ".up.",
    r"\.linear2\.": ".down.",
    r"\.norm1\.": ".self_norm.",
    r"\.norm2\.": ".feed_norm.",
    r"\.norm_cross\.": ".cross_norm.",
    r"^out_norm\.": "transformer.norm.",
}
CODEC_NAMES = {
    r"coder\.model\.": "coder.layers.",
    r"\.conv(tr)?\.conv(tr)?\.": ".conv.",
    r"\.conv(tr)?\.norm\.": ".norm.",
    r"weight_g$": "parametrizations.weight.original0",
    r"weight_v$": "parametrizations.weight.original1",
    r"vq\.layers\.(\d+)\._codebook": r"layers.\1.codebook",
}
# Settings that change the computation without adding a weight, and MusicGen's value of each.
LM_SETTINGS = {
    "lm_model": "transformer_lm",
    "codebooks_pattern.modeling": "delay",
    "codebooks_pattern.delay.flatten_first": 0,
    "codebooks_pattern.delay.empty_initial": 0,
    "transformer_lm.activation": "gelu",
    "transformer_lm.norm_first": True,
    "transformer_lm.positional_embedding": "sin",
    "transformer_lm.past_context": None,
    "transformer_lm.kv_repeat": 1,
    "interleave_stereo_codebooks.per_timestep": False,
    "fuser.cross_attention_pos_emb": False,
    "conditioners.description.model": "t5",
    "conditioners.description.t5.normalize_text": False,
}
TEXT_SETTINGS = {"fuser.cross": ["description"], "fuser.prepend": []}
MELODY_SETTINGS = {
    "fuser.cross": [],
    "fuser.prepend": ["self_wav", "description"],
    "conditioners.self_wav.model": "chroma_stem",
    "conditioners.self_wav.chroma_stem.sample_rate": chroma.RATE,
    "conditioners.self_wav.chroma_stem.n_chroma": chroma.PITCH_CLASSES,
    "conditioners.self_wav.chroma_stem.radix2_exp": int(math.log2(chroma.WINDOW)),
    "conditioners.self_wav.chroma_stem.argmax": True,
}
CODEC_SETTINGS = {
    "encodec.channels": 1,
    "encodec.renormalize": False,
    "seanet.activation": "ELU",
    "seanet.decoder.final_activation": None,
}
# Each key of transformers' `EncodecConfig`, and its name under AudioCraft's `seanet`.
ENCODEC_FROM_SEANET = {
    "hidden_size": "dimension",
    "codebook_dim": "dimension",
    "num_filters": "n_filters",
    "num_residual_layers": "n_residual_layers",
    "upsampling_ratios": "ratios",
    "norm_type": "norm",
    "kernel_size": "kernel_size",
    "last_kernel_size": "last_kernel_size",
    "compress": "compress",
    "residual_kernel_size": "residual_kernel_size",
    "dilation_growth_rate": "dilation_base",
    "pad_mode": "pad_mode",
    "use_causal_conv": "causal",
    "num_lstm_layers": "lstm",
    "trim_right_ratio": "decoder.trim_right_ratio",
}


def from_audiocraft(path: Path) -> MusicModel:
    """The MusicGen whose language model is in the file `path`, with its CODEC_FILE beside it."""
    package = Package(path)
    if not package.get("transformer_lm"):
        raise UserError(f"{path} is an AudioCraft codec, not a language model. Give the folder with {LM_FILE}.")
    with opening(path):
        has_melody = bool(package.get("conditioners.self_wav"))
        package.require(LM_SETTINGS | (MELODY_SETTINGS if has_melody else TEXT_SETTINGS))
        codec, codec_source = _read_codec(path.with_name(CODEC_FILE), package.get("compression_model_n_q"))
        lm = _empty_language_model(package, codec, conditioned=not has_melody)
        text_encoder = T5Encoder.for_captions([], package.get("conditioners.description.t5.name"))
        conditioner = Conditioner(lm.config.dim, text_encoder, labels={}, projected=True)
        seconds = package.get(TRAINED_SECONDS) or package.get("dataset.segment_duration", DEFAULT_SECONDS)
        sampling = Sampling(guidance=package.get("classifier_free_guidance.inference_coef", DEFAULT_GUIDANCE))
        model = MusicModel(codec, conditioner, lm, round(seconds * codec.frame_rate), sampling)
        if has_melody:
            conditioner.add("melody", Melody.at_frame_rate(codec.frame_rate, "prefix"), "audio")
            model.set_window(model.window)
        _load_weights(package, model, text_encoder)

    restore_extras(model, package.get(EXTRAS), str(path))
    model.sources = {
        "language model": public_name(str(path.parent)),
        "codec": codec_source,
        "text encoder": text_encoder.name,
    }
    return model


def _empty_language_model(package: Package, codec: Codec, conditioned: bool) -> LanguageModel:
    channels = 2 if package.get("interleave_stereo_codebooks.use") else 1
    streams = package.get("transformer_lm.n_q")
    if streams != codec.codebooks * channels or codec.codebook_size != package.get("transformer_lm.card"):
        raise UserError(f"{package.path} was trained on other codebooks than those of the {CODEC_FILE} beside it.")
    pattern = DelayPattern.staggered(streams, channels)
    package.require({"codebooks_pattern.delay.delays": list(pattern.delays)})
    size = TransformerConfig(
        dim=package.get("transformer_lm.dim"),
        num_layers=package.get("transformer_lm.num_layers"),
        num_heads=package.get("transformer_lm.num_heads"),
        hidden_scale=package.get("transformer_lm.hidden_scale"),
    )
    with torch.device("meta"):
        return LanguageModel(size, streams, codec.codebook_size, conditioned, delay_pattern=pattern.delays)


def _load_weights(package: Package, model: MusicModel, text_encoder: T5Encoder) -> None:
    lm = model.lm
    weights = package.weights(LM_NAMES)
    package.fill(model.conditioner.project, take_weights(weights, TEXT_PROJECTION))
    if package.get("conditioners.description.t5.finetune"):
        package.fill(text_encoder.encoder, take_weights(weights, f"{TEXT_ENCODER}.encoder"))
        take_weights(weights, f"{TEXT_ENCODER}.shared")  # The encoder has the same table.
        text_encoder.requires_grad_(False)
        text_encoder.name = public_name(str(package.path.parent))
    if melody_of(model.conditioner):
        package.fill(model.conditioner.projection("melody"), take_weights(weights, f"{MELODY}.output_proj"))
        take_weights(weights, f"{MELODY}.chroma")  # Only its window.

    # They have a table and a head for each codebook, and ours lie end to end.
    weights["embedding.weight"] = torch.cat([weights.pop(f"emb.{k}.weight") for k in range(lm.codebooks)])
    weights["heads.weight"] = torch.cat([weights.pop(f"linears.{k}.weight") for k in range(lm.codebooks)])
    _split_cross_attention(weights, lm.config.dim)
    package.fill(lm, weights)


def _split_cross_attention(weights: dict[str, Tensor], dim: int) -> None:
    """They keep cross-attention's three projections in one matrix, and we keep the queries' apart."""
    packed_names = [name for name in weights if name.endswith("in_proj_weight")]
    for name in packed_names:
        layer = name.removesuffix("in_proj_weight")
        packed = weights.pop(name)
        weights[f"{layer}q.weight"] = packed[:dim].clone()
        weights[f"{layer}kv.weight"] = packed[dim:].clone()


def _read_codec(path: Path, codebooks_used: int | None) -> tuple[Codec, str]:
    """The codec, and the public name of its source."""
    if not path.is_file():
        raise UserError(f"{path} is missing. AudioCraft's export_pretrained_compression_model writes it.")
    package = Package(path)
    published_name = package.content.get("pretrained")
    if published_name in AUDIOCRAFT_DACS:
        name, codebooks = AUDIOCRAFT_DACS[published_name]
        return Dac.from_pretrained(published_name, codebooks_used or codebooks), name
    if published_name:
        codec = Encodec.from_pretrained(published_name, f"{path} names it as the model's codec.")
        return codec, public_name(published_name)

    package.require(CODEC_SETTINGS)
    codec = _empty_codec(package)
    package.fill(codec.model, package.weights(CODEC_NAMES))
    return codec, public_name(str(path.parent))


def _empty_codec(package: Package) -> Encodec:
    shape = {ours: package.get(f"seanet.{theirs}") for ours, theirs in ENCODEC_FROM_SEANET.items()}
    sample_rate = package.get("encodec.sample_rate")
    codebook_size = package.get("rvq.bins")
    frame_rate = math.ceil(sample_rate / math.prod(shape["upsampling_ratios"]))
    # transformers counts codebooks by rounding a bandwidth down, so this asks for a little more.
    codebooks = package.get("rvq.n_q") + 0.01
    bits_per_second = codebooks * math.log2(codebook_size) * frame_rate
    return Encodec(
        sampling_rate=sample_rate,
        codebook_size=codebook_size,
        target_bandwidths=[bits_per_second / 1000],
        use_conv_shortcut=not package.get("seanet.true_skip"),
        **shape,
    )
