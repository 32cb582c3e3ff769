"""To and from transformers' MusicGen. transformers is slow to import, so each function imports it for itself."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from audiotrain.bundle.base import Bundle
from audiotrain.bundle.composer import Composer
from audiotrain.codec.encodec import ARCHITECTURE, Encodec
from audiotrain.errors import UserError
from audiotrain.files import write_text
from audiotrain.formats.musicgen_weights import decoder_state, load_musicgen_decoder
from audiotrain.generation.sampling import Sampling
from audiotrain.model.conditioners.conditioner import Conditioner
from audiotrain.model.conditioners.t5 import T5_ARCHITECTURE, T5Encoder
from audiotrain.model.config import TransformerConfig
from audiotrain.model.delay import DelayPattern
from audiotrain.model.lm import LanguageModel
from audiotrain.pretrained import load_pretrained, public_name, transformers_quieted

SECONDS = 30  # What the published models were trained on.
MIN_POSITIONS = 2048  # What the published models have.
ADVICE = "Give a run folder, a checkpoint, an export, or a mono text-to-music MusicGen such as facebook/musicgen-small."


def from_transformers(name: str) -> Composer:
    """A MusicGen by its name on the hub, or from a folder."""
    from transformers import MusicgenForConditionalGeneration

    check = partial(_check_usable, name)
    musicgen = load_pretrained(MusicgenForConditionalGeneration, name, advice=ADVICE, check=check)
    decoder = musicgen.config.decoder
    codec = Encodec(musicgen.audio_encoder)
    if codec.codebooks != decoder.num_codebooks or codec.codebook_size != decoder.vocab_size:
        raise UserError(f"{name} is a MusicGen whose decoder and codec differ in their codebooks. {ADVICE}")

    size = TransformerConfig(
        dim=decoder.hidden_size,
        num_layers=decoder.num_hidden_layers,
        num_heads=decoder.num_attention_heads,
        hidden_scale=decoder.ffn_dim // decoder.hidden_size,
    )
    conditioner = Conditioner(size.dim, T5Encoder.around(musicgen.text_encoder, name), labels={})
    if conditioner.projected:
        conditioner.project.load_state_dict(musicgen.enc_to_dec_proj.state_dict())
    with torch.device("meta"):
        lm = LanguageModel(size, codec.codebooks, codec.codebook_size, conditioned=True)
    load_musicgen_decoder(lm, musicgen.decoder.state_dict())

    bundle = Composer(codec, conditioner, lm, round(SECONDS * codec.frame_rate), Sampling())
    bundle.sources = dict.fromkeys(["language model", "codec", "text encoder"], public_name(name))
    return bundle


def _check_usable(name: str, config: dict[str, Any]) -> None:
    """Refuse from the config alone, before gigabytes are downloaded."""
    variant = _unusable_variant(config)
    if variant:
        raise UserError(f"{name} is {variant}. {ADVICE}")


def _unusable_variant(config: dict[str, Any]) -> str | None:
    model_type = config.get("model_type")
    if model_type == "musicgen_melody":
        return "a melody MusicGen, which is conditioned on a tune"
    if model_type != "musicgen":
        return None  # `load_pretrained` names what it is.

    decoder = config["decoder"]
    codec = config["audio_encoder"]
    if decoder.get("audio_channels", 1) != 1:
        return "a stereo MusicGen"
    if config["text_encoder"].get("model_type") != "t5":
        return "a MusicGen whose text encoder is not T5"
    if codec.get("model_type") != "encodec" or codec.get("normalize"):
        return "a MusicGen whose codec is not a plain EnCodec"
    has_whole_scale = decoder.get("ffn_dim", 4096) % decoder.get("hidden_size", 1024) == 0
    if decoder.get("activation_function", "gelu") != "gelu" or not has_whole_scale:
        return "a MusicGen with an altered decoder"
    return None


def to_transformers(bundle: Bundle, folder: Path) -> None:
    """Write what `from_pretrained` and the text-to-audio pipeline read. Raises if MusicGen cannot express the model."""
    import transformers

    obstacles = _obstacles(bundle)
    if obstacles:
        raise UserError(
            f"transformers' MusicGen cannot express this model: {'; '.join(obstacles)}. Use --format audiotrain."
        )
    text_encoder = bundle.conditioner.text
    assert isinstance(text_encoder, T5Encoder)
    with transformers_quieted():
        config = _musicgen_config(bundle, text_encoder)
        with torch.device("meta"):
            musicgen = transformers.MusicgenForConditionalGeneration(config)
        musicgen.load_state_dict(_musicgen_state(bundle, text_encoder), assign=True)
        musicgen.generation_config = _generation_config(bundle)
        musicgen.save_pretrained(folder)
        _save_processor(text_encoder, bundle.sample_rate, folder)


def _obstacles(bundle: Bundle) -> list[str]:
    """What MusicGen lacks of this model, each with the setting behind it."""
    lm = bundle.lm
    text_encoder = bundle.conditioner.text
    obstacles = []
    # By exact type, because a plug-in's subclass would be written as its base.
    if type(bundle.codec) is not Encodec:
        obstacles.append(f"its codec is {bundle.codec.kind}, not codec=encodec_32khz")
    if type(text_encoder) is not T5Encoder:
        obstacles.append("its text encoder is not conditioners.description.model=t5")
    if bundle.labels:
        obstacles.append(
            f"it has learned labels ({', '.join(bundle.labels)}), which conditioners.labels.names=[] avoids"
        )
    if lm.config.rotary:
        obstacles.append("it has transformer_lm.rotary=true")
    if lm.end_token:
        obstacles.append("it has speech.end_token=true")
    if lm.delay_pattern != DelayPattern.staggered(lm.codebooks):
        obstacles.append(f"its delays are {list(lm.delay_pattern.delays)}, not {list(range(lm.codebooks))}")
    if text_encoder is not None and bundle.conditioner.projected and text_encoder.dim == lm.config.dim:
        obstacles.append("it projects the text although transformer_lm.dim equals T5's width")
    return obstacles


def _musicgen_config(bundle: Bundle, text_encoder: T5Encoder) -> Any:
    import transformers

    lm = bundle.lm
    size = lm.config
    t5_settings = text_encoder.settings()
    codec_settings = bundle.codec.settings()
    return transformers.MusicgenConfig(
        text_encoder=transformers.T5Config(**{key: t5_settings[key] for key in T5_ARCHITECTURE}),
        audio_encoder=transformers.EncodecConfig(**{key: codec_settings[key] for key in ARCHITECTURE}),
        decoder=transformers.MusicgenDecoderConfig(
            vocab_size=lm.codebook_size,
            num_codebooks=lm.codebooks,
            hidden_size=size.dim,
            num_hidden_layers=size.num_layers,
            num_attention_heads=size.num_heads,
            ffn_dim=size.hidden_scale * size.dim,
            max_position_embeddings=max(MIN_POSITIONS, bundle.window + lm.codebooks),
            dropout=size.dropout,
            pad_token_id=lm.padding_token,
            bos_token_id=lm.padding_token,
        ),
    )


def _musicgen_state(bundle: Bundle, text_encoder: T5Encoder) -> dict[str, Tensor]:
    assert isinstance(bundle.codec, Encodec)
    state = {f"decoder.{name}": tensor for name, tensor in decoder_state(bundle.lm).items()}
    state["text_encoder.shared.weight"] = text_encoder.encoder.embed_tokens.weight
    state |= text_encoder.encoder.state_dict(prefix="text_encoder.encoder.")
    state |= bundle.codec.model.state_dict(prefix="audio_encoder.")
    state |= bundle.conditioner.project.state_dict(prefix="enc_to_dec_proj.")
    return state


def _generation_config(bundle: Bundle) -> Any:
    import transformers

    sampling = bundle.sampling
    padding_token = bundle.lm.padding_token
    options: dict[str, Any] = {}  # transformers is greedy by default, and refuses a temperature of 0.
    if sampling.temperature:
        options = {
            "do_sample": True,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p or 1.0,
            "temperature": sampling.temperature,
        }
    return transformers.GenerationConfig(
        pad_token_id=padding_token,
        bos_token_id=padding_token,
        decoder_start_token_id=padding_token,
        guidance_scale=sampling.guidance,
        max_length=bundle.window + bundle.lm.codebooks,
        **options,
    )


def _save_processor(text_encoder: T5Encoder, sample_rate: int, folder: Path) -> None:
    import transformers

    write_text(folder / "tokenizer.json", text_encoder.settings()["tokenizer"])
    tokenizer = transformers.T5Tokenizer.from_pretrained(folder)
    feature_extractor = transformers.EncodecFeatureExtractor(sampling_rate=sample_rate)
    transformers.MusicgenProcessor(feature_extractor, tokenizer).save_pretrained(folder)
