"""To and from transformers' MusicGen."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from audiotrain.bundle.base import Bundle
from audiotrain.bundle.composer import Composer
from audiotrain.codec.encodec import ARCHITECTURE, Encodec
from audiotrain.errors import UserError
from audiotrain.generation.decoding import Sampling
from audiotrain.model.conditioner import Conditioner
from audiotrain.model.lm import LanguageModel
from audiotrain.model.text_encoders import T5_ARCHITECTURE, T5Encoder
from audiotrain.model.transformer import TransformerConfig
from audiotrain.pretrained import load_pretrained, public_name, quiet_transformers

SECONDS = 30  # What the published models were trained on.
ADVICE = "Give a run folder, a checkpoint, an export, or a mono text-to-music MusicGen such as facebook/musicgen-small."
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


def _names(lm: LanguageModel) -> Iterator[tuple[str, list[str]]]:
    """Each of our weights, with its parts in a `MusicgenForCausalLM`."""
    names = {
        "embedding": [f"model.decoder.embed_tokens.{k}" for k in range(lm.codebooks)],
        "heads": [f"lm_heads.{k}" for k in range(lm.codebooks)],
        "transformer.norm": ["model.decoder.layer_norm"],
    }
    for layer in range(lm.config.num_layers):
        for ours, theirs in BLOCK_NAMES.items():
            names[f"transformer.blocks.{layer}.{ours}"] = [f"model.decoder.layers.{layer}.{name}" for name in theirs]
    for key in lm.state_dict():
        module, _, leaf = key.rpartition(".")
        yield key, [f"{name}.{leaf}" for name in names[module]]


def load_musicgen_decoder(lm: LanguageModel, weights: Mapping[str, Tensor]) -> None:
    """Fill `lm` from the state dict of a `MusicgenForCausalLM` of the same size."""
    lm.load_state_dict(
        {ours: torch.cat([weights[name] for name in theirs]) for ours, theirs in _names(lm)}, assign=True
    )


def decoder_state(lm: LanguageModel) -> dict[str, Tensor]:
    """The inverse of `load_musicgen_decoder`."""
    ours, state = lm.state_dict(), dict[str, Tensor]()
    for key, names in _names(lm):
        state.update(zip(names, (part.clone() for part in ours[key].chunk(len(names))), strict=True))
    return state


def from_transformers(name: str) -> Composer:
    from transformers import MusicgenForConditionalGeneration

    theirs = load_pretrained(MusicgenForConditionalGeneration, name, advice=ADVICE, check=lambda c: _check(c, name))
    config, codec = theirs.config.decoder, Encodec(theirs.audio_encoder)
    if (codec.codebooks, codec.codebook_size) != (config.num_codebooks, config.vocab_size):
        raise UserError(f"{name} is a MusicGen whose decoder and codec differ in their codebooks. {ADVICE}")
    scale = config.ffn_dim // config.hidden_size
    size = TransformerConfig(config.hidden_size, config.num_hidden_layers, config.num_attention_heads, scale)
    conditioner = Conditioner(size.dim, T5Encoder.around(theirs.text_encoder, name), {})
    if conditioner.projected:
        conditioner.project.load_state_dict(theirs.enc_to_dec_proj.state_dict())
    with torch.device("meta"):
        lm = LanguageModel(size, codec.codebooks, codec.codebook_size, conditioned=True)
    load_musicgen_decoder(lm, theirs.decoder.state_dict())
    bundle = Composer(codec, conditioner, lm, round(SECONDS * codec.frame_rate), Sampling())
    bundle.sources = dict.fromkeys(("language model", "codec", "text encoder"), public_name(name))
    return bundle


def _check(config: dict[str, Any], name: str) -> None:
    """Refuse from the config alone, before gigabytes are downloaded."""
    if (kind := config.get("model_type")) != "musicgen":
        if kind == "musicgen_melody":
            raise UserError(f"{name} is a melody MusicGen, which is conditioned on a tune. {ADVICE}")
        return
    decoder, codec = config["decoder"], config["audio_encoder"]
    unusable = {
        "a stereo MusicGen": decoder.get("audio_channels", 1) != 1,
        "a MusicGen whose text encoder is not T5": config["text_encoder"].get("model_type") != "t5",
        "a MusicGen whose codec is not a plain EnCodec": codec.get("model_type") != "encodec" or codec.get("normalize"),
        "a MusicGen with an altered decoder": decoder.get("activation_function", "gelu") != "gelu"
        or decoder.get("ffn_dim", 4096) % decoder.get("hidden_size", 1024),
    }
    if what := next((what for what, holds in unusable.items() if holds), None):
        raise UserError(f"{name} is {what}. {ADVICE}")


def to_transformers(bundle: Bundle, folder: Path) -> None:
    import transformers

    _check_expressible(bundle)
    quiet_transformers()
    lm, size, text, sampling = bundle.lm, bundle.lm.config, bundle.conditioner.text, bundle.sampling
    assert isinstance(text, T5Encoder) and isinstance(bundle.codec, Encodec)
    t5, codec = text.settings(), bundle.codec.settings()
    filler: dict[str, Any] = {"pad_token_id": lm.filler, "bos_token_id": lm.filler}
    config = transformers.MusicgenConfig(
        text_encoder=transformers.T5Config(**{key: t5[key] for key in T5_ARCHITECTURE}),
        audio_encoder=transformers.EncodecConfig(**{key: codec[key] for key in ARCHITECTURE}),
        decoder=transformers.MusicgenDecoderConfig(
            vocab_size=lm.codebook_size,
            num_codebooks=lm.codebooks,
            hidden_size=size.dim,
            num_hidden_layers=size.num_layers,
            num_attention_heads=size.num_heads,
            ffn_dim=size.hidden_scale * size.dim,
            max_position_embeddings=max(2048, bundle.window + lm.codebooks),
            dropout=size.dropout,
            **filler,
        ),
    )
    with torch.device("meta"):
        theirs = transformers.MusicgenForConditionalGeneration(config)
    state = {f"decoder.{name}": tensor for name, tensor in decoder_state(lm).items()}
    state["text_encoder.shared.weight"] = text.encoder.embed_tokens.weight
    parts = {"text_encoder.encoder": text.encoder, "audio_encoder": bundle.codec.model}
    for prefix, part in (parts | {"enc_to_dec_proj": bundle.conditioner.project}).items():
        state |= part.state_dict(prefix=f"{prefix}.")
    theirs.load_state_dict(state, assign=True)
    draws = {"top_k": sampling.top_k, "top_p": sampling.top_p or 1.0, "temperature": sampling.temperature}
    theirs.generation_config = transformers.GenerationConfig(
        **filler | ({"do_sample": True, **draws} if sampling.temperature else {}),
        decoder_start_token_id=lm.filler,
        guidance_scale=sampling.guidance,
        max_length=bundle.window + lm.codebooks,
    )
    theirs.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(t5["tokenizer"], encoding="utf-8")
    features = transformers.EncodecFeatureExtractor(sampling_rate=bundle.sample_rate)
    transformers.MusicgenProcessor(features, transformers.T5Tokenizer.from_pretrained(folder)).save_pretrained(folder)


def _check_expressible(bundle: Bundle) -> None:
    text, size = bundle.conditioner.text, bundle.lm.config
    obstacles = {
        f"its codec is {bundle.codec.kind}, not codec=encodec_32khz": not isinstance(bundle.codec, Encodec),
        "its text encoder is not conditioners.description.model=t5": not isinstance(text, T5Encoder),
        f"it has learned labels ({', '.join(bundle.labels)}), which conditioners.labels.names=[] avoids": bundle.labels,
        "it has transformer_lm.rotary=true": size.rotary,
        "it has speech.end_token=true": bundle.lm.end_token,
        "it projects the text although transformer_lm.dim equals T5's width": (
            text is not None and bundle.conditioner.projected and text.dim == size.dim
        ),
    }
    if found := [obstacle for obstacle, holds in obstacles.items() if holds]:
        raise UserError(
            f"transformers' MusicGen cannot express this model: {'; '.join(found)}. Use --format audiotrain."
        )
