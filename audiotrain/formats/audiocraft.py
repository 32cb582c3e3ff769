"""From the files that AudioCraft's export writes. They are loaded weights-only, and their config is only read."""

import math
import re
from functools import reduce
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from audiotrain.bundle.composer import Composer
from audiotrain.bundle.description import opening
from audiotrain.codec.encodec import Encodec
from audiotrain.errors import UserError, first_line, listing
from audiotrain.generation.decoding import Sampling
from audiotrain.model.conditioner import Conditioner
from audiotrain.model.lm import LanguageModel
from audiotrain.model.text_encoders import T5Encoder
from audiotrain.model.transformer import TransformerConfig
from audiotrain.pretrained import public_name

LM_FILE, CODEC_FILE = "state_dict.bin", "compression_state_dict.bin"
# Theirs, then ours.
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
    "fuser.cross": ["description"],
    "fuser.cross_attention_pos_emb": False,
    "conditioners.description.model": "t5",
    "conditioners.description.t5.finetune": False,
    "conditioners.description.t5.normalize_text": False,
}
CODEC_SETTINGS = {
    "encodec.channels": 1,
    "encodec.renormalize": False,
    "seanet.activation": "ELU",
    "seanet.decoder.final_activation": None,
}
ENCODEC_FROM_SEANET = {
    "hidden_size": "dimension", "codebook_dim": "dimension", "num_filters": "n_filters",
    "num_residual_layers": "n_residual_layers", "upsampling_ratios": "ratios", "norm_type": "norm",
    "kernel_size": "kernel_size", "last_kernel_size": "last_kernel_size", "compress": "compress",
    "residual_kernel_size": "residual_kernel_size", "dilation_growth_rate": "dilation_base", "pad_mode": "pad_mode",
    "use_causal_conv": "causal", "num_lstm_layers": "lstm", "trim_right_ratio": "decoder.trim_right_ratio",
}  # fmt: skip


class Package:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.content = torch.load(path, map_location="cpu", weights_only=True)
            self._config = yaml.safe_load(self.content.get("xp.cfg", "{}"))
        except Exception as error:  # Damage shows as any of a dozen kinds.
            raise UserError(f"{path} is damaged, or is not an AudioCraft export ({first_line(error)}).") from error
        if not self._config and "pretrained" not in self.content:
            raise UserError(f"{path} is a PyTorch file, but not an AudioCraft export. Give the model's folder.")

    def get(self, key: str, default: Any = None) -> Any:
        """A setting. A reference to another is followed, and no other kind of `${...}` is."""
        value = reduce(
            lambda at, name: at.get(name, default) if isinstance(at, dict) else default, key.split("."), self._config
        )
        reference = isinstance(value, str) and re.fullmatch(r"\$\{([\w.]+)\}", value)
        return self.get(reference[1], default) if reference else value

    def require(self, settings: dict[str, Any]) -> None:
        for key, wanted in settings.items():
            if (found := self.get(key, wanted)) != wanted:
                raise UserError(
                    f"{self.path} is an AudioCraft model with {key}={found}, and only {wanted} can be used."
                )

    def weights(self, names: dict[str, str]) -> dict[str, Tensor]:
        def renamed(key: str) -> str:
            return reduce(lambda name, rule: re.sub(rule[0], rule[1], name), names.items(), key)

        return {renamed(key): tensor.float() for key, tensor in self.content["best_state"].items()}

    def fill(self, module: torch.nn.Module, weights: dict[str, Tensor]) -> None:
        if odd := sorted(weights.keys() ^ module.state_dict().keys()):
            raise UserError(f"{self.path} is not MusicGen's architecture: it differs in the weights {listing(odd, 3)}.")
        module.load_state_dict(weights, assign=True)


def from_audiocraft(path: Path) -> Composer:
    package = Package(path)
    if not package.get("transformer_lm"):
        raise UserError(f"{path} is an AudioCraft codec, not a language model. Give the folder with {LM_FILE}.")
    if package.get("interleave_stereo_codebooks.use") or package.get("channels", 1) != 1:
        raise UserError(f"{path} is a stereo MusicGen, and only mono models can be used.")
    if package.get("conditioners.self_wav"):
        raise UserError(f"{path} is a melody MusicGen, which is conditioned on a tune. Give a text-to-music one.")
    with opening(path):
        books = package.get("transformer_lm.n_q")
        package.require(LM_SETTINGS | {"codebooks_pattern.delay.delays": list(range(books))})
        codec, codec_name = _codec(path.with_name(CODEC_FILE))
        if (codec.codebooks, codec.codebook_size) != (books, package.get("transformer_lm.card")):
            raise UserError(f"{path} was trained on other codebooks than those of the {CODEC_FILE} beside it.")
        keys = ("dim", "num_layers", "num_heads", "hidden_scale")
        size = TransformerConfig(*(package.get(f"transformer_lm.{key}") for key in keys))
        text = T5Encoder.for_captions([], package.get("conditioners.description.t5.name"))
        conditioner, state = Conditioner(size.dim, text, {}, projected=True), package.weights(LM_NAMES)
        projection = "condition_provider.conditioners.description.output_proj"
        package.fill(conditioner.project, {leaf: state.pop(f"{projection}.{leaf}") for leaf in ("weight", "bias")})
        for ours, theirs in (("embedding", "emb"), ("heads", "linears")):
            state[f"{ours}.weight"] = torch.cat([state.pop(f"{theirs}.{k}.weight") for k in range(books)])
        for key in [key for key in state if key.endswith("in_proj_weight")]:
            stem, packed = key.removesuffix("in_proj_weight"), state.pop(key)
            state |= {f"{stem}q.weight": packed[: size.dim].clone(), f"{stem}kv.weight": packed[size.dim :].clone()}
        with torch.device("meta"):
            lm = LanguageModel(size, books, codec.codebook_size, conditioned=True)
        package.fill(lm, state)
        window = round(package.get("dataset.segment_duration", 30) * codec.frame_rate)
        sampling = Sampling(guidance=package.get("classifier_free_guidance.inference_coef", 3.0))
    bundle = Composer(codec, conditioner, lm, window, sampling)
    bundle.sources = {"language model": public_name(str(path.parent)), "codec": codec_name, "text encoder": text.name}
    return bundle


def _codec(path: Path) -> tuple[Encodec, str]:
    if not path.is_file():
        raise UserError(f"{path} is missing. AudioCraft's export_pretrained_compression_model writes it.")
    package = Package(path)
    if name := package.content.get("pretrained"):
        return Encodec.from_pretrained(name, f"{path} names it as the model's codec."), public_name(name)
    package.require(CODEC_SETTINGS)
    shape = {ours: package.get(f"seanet.{theirs}") for ours, theirs in ENCODEC_FROM_SEANET.items()}
    rate, size = package.get("encodec.sample_rate"), package.get("rvq.bins")
    # transformers counts codebooks by rounding a bandwidth down.
    bandwidth = (
        (package.get("rvq.n_q") + 0.01) * math.log2(size) * math.ceil(rate / math.prod(shape["upsampling_ratios"]))
    )
    shape |= {"target_bandwidths": [bandwidth / 1000], "use_conv_shortcut": not package.get("seanet.true_skip")}
    codec = Encodec(sampling_rate=rate, codebook_size=size, **shape)
    package.fill(codec.model, package.weights(CODEC_NAMES))
    return codec, public_name(str(path.parent))
