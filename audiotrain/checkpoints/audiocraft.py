"""Importing and exporting AudioCraft's format: one file for the language model, and one for the codec.

AudioCraft 1.3.0's `MusicGen.get_pretrained` reads an export. A MAGNeT is read, and not written.
The audiocraft package itself is never imported here.
"""

import math
import re
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor, nn

from audiotrain.checkpoints.conversion import (
    EXTRAS,
    WEIGHT_NORM_NAMES,
    extras_of,
    inverse,
    musicgen_obstacles,
    refuse_obstacles,
    renamed,
    restore_extras,
    take_weights,
)
from audiotrain.codec import chroma
from audiotrain.codec.base import Codec
from audiotrain.codec.pretrained import Dac, Encodec
from audiotrain.models.base import AudioLM
from audiotrain.models.description import opening
from audiotrain.models.melody import Melody, melody_of
from audiotrain.models.music import MusicModel
from audiotrain.nn.conditioners import Conditioner
from audiotrain.nn.decoding import Sampling
from audiotrain.nn.lm import LanguageModel
from audiotrain.nn.patterns import DelayPattern
from audiotrain.nn.text_encoders import T5Encoder
from audiotrain.nn.transformer import TransformerConfig
from audiotrain.utils import registry
from audiotrain.utils.errors import UserError, first_line, listing
from audiotrain.utils.files import atomic
from audiotrain.utils.hub import AUDIOCRAFT_DACS, public_name

REFERENCE = re.compile(r"\$\{([\w.]+)\}")
LM_FILE = "state_dict.bin"
CODEC_FILE = "compression_state_dict.bin"
TEXT_PROJECTION = "condition_provider.conditioners.description.output_proj"
TEXT_ENCODER = "condition_provider.conditioners.description.t5"
MELODY = "condition_provider.conditioners.self_wav"
TRAINED_SECONDS = "dataset.trained_duration"  # Only in our exports, which may state a longer segment_duration.
DEFAULT_SECONDS = 30
DEFAULT_GUIDANCE = 3.0
SIZES = ("dim", "num_layers", "num_heads", "hidden_scale")  # Named alike in `TransformerConfig` and `transformer_lm`.

# Parts of our weights' names, and AudioCraft's for each. They are replaced in this order, in both directions.
LM_NAMES = {
    "transformer.norm.": "out_norm.",
    "transformer.blocks.": "transformer.layers.",
    "self_attention.qkv.": "self_attn.in_proj_",
    "self_attention.": "self_attn.",
    ".out.": ".out_proj.",
    ".up.": ".linear1.",
    ".down.": ".linear2.",
    ".self_norm.": ".norm1.",
    ".feed_norm.": ".norm2.",
    ".cross_norm.": ".norm_cross.",
}
CODEC_NAMES = {
    "coder.layers.": "coder.model.",
    "quantizer.layers.": "quantizer.vq.layers.",
    ".codebook.": "._codebook.",
    **WEIGHT_NORM_NAMES,
}
# AudioCraft wraps each convolution in one more module, which is named for its kind.
CONV_NAMES = {".conv.": ".conv.conv.", ".norm.": ".conv.norm."}
TRANSPOSED_CONV_NAMES = {".conv.": ".convtr.convtr.", ".norm.": ".convtr.norm."}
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
MAGNET_SETTINGS = {
    "lm_model": "transformer_lm_magnet",
    "codebooks_pattern.modeling": "parallel",
    "codebooks_pattern.parallel.empty_initial": -1,
    "transformer_lm.causal": False,
}
MAGNET_SAMPLING = Sampling(temperature=3.0, top_k=0, top_p=0.9, guidance=10.0)  # `MAGNeT.get_pretrained` sets these.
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
StoredConfig = dict[str, Any]

VERSION = "1.3.0"
STRIDE_SECONDS = 18  # AudioCraft loads a model only if its segment_duration is longer than this.
# AudioCraft knows T5 only by name. The keys are each model's width, feed-forward width and activation.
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

# The other settings that AudioCraft needs to build a language model, besides the sizes and LM_SETTINGS.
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


class _Package:
    """One file of an export: weights and their training config, or only the name of a published codec.

    It is loaded with `weights_only`, and its config is parsed as plain YAML, so nothing in it is executed.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.content = torch.load(path, map_location="cpu", weights_only=True)
            self._config = yaml.safe_load(self.content.get("xp.cfg", "{}"))
        except Exception as error:  # A damaged file raises any of a dozen exception types.
            raise UserError(f"{path} is damaged, or is not an AudioCraft export ({first_line(error)}).") from error
        if not self._config and "pretrained" not in self.content:
            raise UserError(f"{path} is a PyTorch file, but not an AudioCraft export. Give the model's folder.")

    def get(self, key: str, default: Any = None) -> Any:
        """Read a setting by its dotted key. A `${key}` reference is followed, but no resolver is called."""
        value = self._config
        for name in key.split("."):
            if not isinstance(value, dict) or name not in value:
                return default
            value = value[name]
        reference = REFERENCE.fullmatch(value) if isinstance(value, str) else None
        return self.get(reference[1], default) if reference else value

    def require(self, settings: dict[str, Any]) -> None:
        """Raise if the config has a different value for any of these keys."""
        for key, wanted in settings.items():
            stored = self.get(key, wanted)
            if stored != wanted:
                raise UserError(
                    f"{self.path} is an AudioCraft model with {key}={stored}, and only {wanted} can be used."
                )

    def weights(self, names: dict[str, str]) -> dict[str, Tensor]:
        """The state dict in float32, with the replacements `names` applied."""
        return {renamed(name, names): tensor.float() for name, tensor in self.content["best_state"].items()}

    def fill(self, module: nn.Module, weights: dict[str, Tensor]) -> None:
        """Load weights into a module. Raises unless their names are exactly the module's."""
        unmatched = sorted(weights.keys() ^ module.state_dict().keys())
        if unmatched:
            raise UserError(
                f"{self.path} is not MusicGen's architecture: it differs in the weights {listing(unmatched, 3)}."
            )
        module.load_state_dict(weights, assign=True)


def from_audiocraft(path: Path) -> MusicModel:
    """Load a MusicGen or a MAGNeT, given its language model's file. CODEC_FILE must be in the same folder."""
    package = _Package(path)
    if not package.get("transformer_lm"):
        raise UserError(f"{path} is an AudioCraft codec, not a language model. Give the folder with {LM_FILE}.")
    with opening(path):
        has_melody = bool(package.get("conditioners.self_wav"))
        is_magnet = package.get("lm_model") == MAGNET_SETTINGS["lm_model"]
        package.require(LM_SETTINGS | MAGNET_SETTINGS if is_magnet else LM_SETTINGS)
        package.require(MELODY_SETTINGS if has_melody else TEXT_SETTINGS)
        codec, codec_source = _read_codec(path.with_name(CODEC_FILE), package.get("compression_model_n_q"))
        lm = _empty_language_model(package, codec, conditioned=not has_melody, is_magnet=is_magnet)
        text_encoder = T5Encoder.for_captions([], package.get("conditioners.description.t5.name"))
        conditioner = Conditioner(lm.config.dim, text_encoder, labels={}, projected=True)
        seconds = package.get(TRAINED_SECONDS) or package.get("dataset.segment_duration", DEFAULT_SECONDS)
        sampling = Sampling(guidance=package.get("classifier_free_guidance.inference_coef", DEFAULT_GUIDANCE))
        model = MusicModel(
            codec, conditioner, lm, round(seconds * codec.frame_rate), MAGNET_SAMPLING if is_magnet else sampling
        )
        if has_melody:
            conditioner.add("melody", Melody.at_frame_rate(codec.frame_rate, "prefix"), "audio")
            model.set_window(model.window)
        _load_weights(package, model, text_encoder)

    model.sources = {
        "language model": public_name(str(path.parent)),
        "codec": codec_source,
        "text encoder": text_encoder.name,
    }
    restore_extras(model, package.get(EXTRAS), str(path))
    return model


def _empty_language_model(package: _Package, codec: Codec, conditioned: bool, is_magnet: bool) -> LanguageModel:
    channels = 2 if package.get("interleave_stereo_codebooks.use") else 1
    streams = package.get("transformer_lm.n_q")
    if streams != codec.codebooks * channels or codec.codebook_size != package.get("transformer_lm.card"):
        raise UserError(f"{package.path} was trained on other codebooks than those of the {CODEC_FILE} beside it.")
    if is_magnet:
        cls = registry.lookup("model", "magnet")
        options = {
            "delay_pattern": [0] * streams,
            "span_len": package.get("masking.span_len"),
            "subcodes_context": package.get("transformer_lm.subcodes_context"),
        }
    else:
        cls = LanguageModel
        options = {"delay_pattern": list(DelayPattern.staggered(streams, channels).delays)}
        package.require({"codebooks_pattern.delay.delays": options["delay_pattern"]})
    size = TransformerConfig(**{name: package.get(f"transformer_lm.{name}") for name in SIZES})
    with torch.device("meta"):
        return cls(size, streams, codec.codebook_size, conditioned, **options)


def _load_weights(package: _Package, model: MusicModel, text_encoder: T5Encoder) -> None:
    lm = model.lm
    weights = package.weights({".mha.": "."} | inverse(LM_NAMES))  # Some models nest attention in "mha".
    package.fill(model.conditioner.project, take_weights(weights, TEXT_PROJECTION))
    if package.get("conditioners.description.t5.finetune"):
        package.fill(text_encoder.encoder, take_weights(weights, f"{TEXT_ENCODER}.encoder"))
        take_weights(weights, f"{TEXT_ENCODER}.shared")  # The encoder has the same table.
        text_encoder.requires_grad_(False)
        text_encoder.name = public_name(str(package.path.parent))
    if melody_of(model.conditioner):
        package.fill(model.conditioner.projection("melody"), take_weights(weights, f"{MELODY}.output_proj"))
        take_weights(weights, f"{MELODY}.chroma")  # This holds only the STFT window.

    # AudioCraft has an embedding and a head for each codebook, and ours are concatenated.
    weights["embedding.weight"] = torch.cat([weights.pop(f"emb.{k}.weight") for k in range(lm.codebooks)])
    weights["heads.weight"] = torch.cat([weights.pop(f"linears.{k}.weight") for k in range(lm.codebooks)])
    # It packs cross-attention's three projections in one matrix, and our query projection is separate.
    for layer in [name.removesuffix("in_proj_weight") for name in weights if name.endswith("in_proj_weight")]:
        packed = weights.pop(f"{layer}in_proj_weight")
        weights[f"{layer}q.weight"] = packed[: lm.config.dim].clone()
        weights[f"{layer}kv.weight"] = packed[lm.config.dim :].clone()
    package.fill(lm, weights)


def _read_codec(path: Path, codebooks_used: int | None) -> tuple[Codec, str]:
    """The codec, and the public name of its source."""
    if not path.is_file():
        raise UserError(f"{path} is missing. AudioCraft's export_pretrained_compression_model writes it.")
    package = _Package(path)
    published_name = package.content.get("pretrained")
    if published_name in AUDIOCRAFT_DACS:
        name, codebooks = AUDIOCRAFT_DACS[published_name]
        return Dac.from_pretrained(published_name, codebooks_used or codebooks), name
    if published_name:
        codec = Encodec.from_pretrained(published_name, f"{path} names it as the model's codec.")
        return codec, public_name(published_name)

    package.require(CODEC_SETTINGS)
    shape = {ours: package.get(f"seanet.{theirs}") for ours, theirs in ENCODEC_FROM_SEANET.items()}
    sample_rate = package.get("encodec.sample_rate")
    codebook_size = package.get("rvq.bins")
    frame_rate = math.ceil(sample_rate / math.prod(shape["upsampling_ratios"]))
    # transformers counts codebooks by rounding a bandwidth down, so this asks for a little more.
    bits_per_second = (package.get("rvq.n_q") + 0.01) * math.log2(codebook_size) * frame_rate
    codec = Encodec(
        sampling_rate=sample_rate,
        codebook_size=codebook_size,
        target_bandwidths=[bits_per_second / 1000],
        use_conv_shortcut=not package.get("seanet.true_skip"),
        **shape,
    )
    package.fill(codec.model, package.weights(inverse(CODEC_NAMES | CONV_NAMES) | inverse(TRANSPOSED_CONV_NAMES)))
    return codec, public_name(str(path.parent))


def to_audiocraft(model: AudioLM, folder: Path) -> None:
    """Write AudioCraft's two files. Raises if its MusicGen cannot express the model."""
    if model.makes != "music":
        raise UserError("AudioCraft has no speech models. Leave out --format, or for Parler-TTS give transformers.")
    text_encoder = model.conditioner.text
    obstacles = musicgen_obstacles(model)
    if isinstance(text_encoder, T5Encoder) and not _t5_name(text_encoder):
        obstacles.append("its T5 has the size of none that AudioCraft knows, such as google-t5/t5-base")
    if melody_of(model.conditioner) and _seconds(model) <= STRIDE_SECONDS:
        obstacles.append(f"it follows a melody over a dataset.segment_duration of {STRIDE_SECONDS} s or less")
    refuse_obstacles("The MusicGen of AudioCraft", obstacles)
    assert isinstance(text_encoder, T5Encoder) and isinstance(model.codec, Encodec)
    state = _lm_state(model.lm) | _conditioner_state(model, text_encoder)
    _save(folder / LM_FILE, _lm_settings(model, text_encoder), state)
    _save(folder / CODEC_FILE, _codec_settings(model.codec), _codec_state(model.codec))


def _t5_name(text_encoder: T5Encoder) -> str | None:
    config = text_encoder.encoder.config
    return T5_NAMES.get((config.d_model, config.d_ff, config.feed_forward_proj))


def _has_own_t5(text_encoder: T5Encoder) -> bool:
    """Whether the T5 may differ from the one that AudioCraft would download, and so must be exported too."""
    return not PUBLISHED_T5.fullmatch(text_encoder.name)


def _seconds(model: AudioLM) -> float:
    """The segment duration to export. AudioCraft derives the length of the melody prefix from it."""
    seconds = model.window / model.codec.frame_rate
    melody = melody_of(model.conditioner)
    if melody and chroma.steps_in(seconds) != melody.steps:
        return (melody.steps - 0.5) / chroma.STEPS_PER_SECOND
    return seconds


def _lm_settings(model: AudioLM, text_encoder: T5Encoder) -> StoredConfig:
    lm = model.lm
    seconds = _seconds(model)
    return {
        **LM_SETTINGS,
        **LM_OPTIONS,
        **(MELODY_SETTINGS if melody_of(model.conditioner) else TEXT_SETTINGS),
        EXTRAS: extras_of(model),
        "sample_rate": model.sample_rate,
        "channels": model.channels,
        "interleave_stereo_codebooks.use": model.channels == 2,
        "codebooks_pattern.delay.delays": list(lm.delay_pattern.delays),
        **{f"transformer_lm.{name}": getattr(lm.config, name) for name in SIZES},
        "transformer_lm.n_q": lm.codebooks,
        "transformer_lm.card": lm.codebook_size,
        "conditioners.description.t5.name": _t5_name(text_encoder),
        "conditioners.description.t5.finetune": _has_own_t5(text_encoder),  # Or it ignores our T5 weights.
        "classifier_free_guidance.inference_coef": model.sampling.guidance,
        "dataset.segment_duration": seconds if seconds > STRIDE_SECONDS else DEFAULT_SECONDS,
        TRAINED_SECONDS: seconds,
    }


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
    # AudioCraft always projects the text, so a missing projection becomes the identity.
    projection = model.conditioner.project.state_dict() or {"weight": torch.eye(dim), "bias": torch.zeros(dim)}
    state = {f"{TEXT_PROJECTION}.{name}": tensor for name, tensor in projection.items()}
    if _has_own_t5(text_encoder):
        state |= text_encoder.published_state(f"{TEXT_ENCODER}.")
    if melody_of(model.conditioner):
        state |= model.conditioner.projection("melody").state_dict(prefix=f"{MELODY}.output_proj.")
        state[f"{MELODY}.chroma.spec.window"] = torch.hann_window(chroma.WINDOW)
    return state


def _codec_settings(codec: Encodec) -> StoredConfig:
    ours = codec.settings()
    settings = {f"seanet.{theirs}": ours[key] for key, theirs in ENCODEC_FROM_SEANET.items()}
    return {
        **settings,
        **CODEC_SETTINGS,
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
    transposed = tuple(name.removesuffix("conv") for name, layer in modules if isinstance(layer, nn.ConvTranspose1d))
    state = {}
    for name, tensor in codec.model.state_dict().items():
        quantizer = re.match(r"quantizer\.layers\.(\d+)", name)
        if quantizer and int(quantizer[1]) >= codec.codebooks:
            continue
        conv_names = TRANSPOSED_CONV_NAMES if name.startswith(transposed) else CONV_NAMES
        state[renamed(name, conv_names | CODEC_NAMES)] = tensor
    return state


def _save(path: Path, settings: StoredConfig, state: dict[str, Tensor]) -> None:
    config: StoredConfig = {}
    for dotted_key, value in settings.items():
        *sections, key = dotted_key.split(".")
        section = config
        for inner in sections:
            section = section.setdefault(inner, {})
        section[key] = value
    on_cpu = {name: tensor.cpu() for name, tensor in state.items()}
    package = {"best_state": on_cpu, "xp.cfg": yaml.safe_dump(config), "version": VERSION, "exported": True}
    with atomic(path) as partial, open(partial, "wb") as file:
        try:
            torch.save(package, file)
        except RuntimeError as error:  # After a write error, torch fails again while it closes the archive.
            raise error.__context__ or error from None
