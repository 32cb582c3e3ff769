"""Importing and exporting transformers' MusicGen. Each function imports transformers itself, since that is slow."""

import json
import math
from functools import partial
from pathlib import Path
from typing import Any

import torch

from audiotrain.checkpoints.conversion import (
    EXTRAS,
    decoder_config,
    decoder_size,
    decoder_state,
    extras_of,
    load_musicgen_decoder,
    musicgen_obstacles,
    refuse_obstacles,
    restore_extras,
    sampling_options,
)
from audiotrain.codec import chroma
from audiotrain.codec.pretrained import Encodec
from audiotrain.models.base import AudioLM
from audiotrain.models.melody import Melody, melody_of
from audiotrain.models.music import MusicModel
from audiotrain.nn.conditioners import Conditioner
from audiotrain.nn.decoding import Sampling
from audiotrain.nn.lm import LanguageModel
from audiotrain.nn.patterns import DelayPattern
from audiotrain.nn.text_encoders import T5_ARCHITECTURE, T5Encoder
from audiotrain.text.captions import MAX_CAPTION_TOKENS
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import write_text
from audiotrain.utils.hub import load_pretrained, public_name, transformers_quieted

SECONDS = 30  # The segment length that the published models were trained on.
MIN_POSITIONS = 2048  # The published models' max_position_embeddings.
ADVICE = "A model is a run folder, a checkpoint, an export, or a MusicGen or Parler-TTS by its folder or its hub name."
MELODY_TYPE = "musicgen_melody"


def from_transformers(name: str, model_type: str = "musicgen") -> MusicModel:
    """Load a MusicGen from the hub or a folder. `model_type` is the value in its config."""
    has_melody = model_type == MELODY_TYPE
    model_class = _musicgen_class("ForConditionalGeneration", has_melody)
    musicgen = load_pretrained(model_class, name, advice=ADVICE, check=partial(_check_usable, name))
    decoder = musicgen.config.decoder
    codec = Encodec(musicgen.audio_encoder)
    streams = codec.codebooks * decoder.audio_channels
    if streams != decoder.num_codebooks or codec.codebook_size != decoder.vocab_size:
        raise UserError(f"{name} is a MusicGen whose decoder and codec differ in their codebooks. {ADVICE}")

    size = decoder_size(decoder.to_dict())
    conditioner = Conditioner(size.dim, T5Encoder.from_loaded(musicgen.text_encoder, name), labels={})
    if conditioner.projected:
        conditioner.project.load_state_dict(musicgen.enc_to_dec_proj.state_dict())
    pattern = DelayPattern.staggered(streams, decoder.audio_channels)
    with torch.device("meta"):
        lm = LanguageModel(size, streams, codec.codebook_size, conditioned=not has_melody, delay_pattern=pattern.delays)
    load_musicgen_decoder(lm, musicgen.decoder.state_dict())

    model = MusicModel(codec, conditioner, lm, round(SECONDS * codec.frame_rate), Sampling())
    model.sources = dict.fromkeys(["language model", "codec", "text encoder"], public_name(name))
    restore_extras(model, getattr(musicgen.config, EXTRAS, None), name)
    if not has_melody:
        return model
    steps = musicgen.config.chroma_length
    frames_with_a_melody = math.ceil(steps * codec.frame_rate / chroma.STEPS_PER_SECOND) - 1
    model.window = min(model.window, frames_with_a_melody)
    conditioner.add("melody", Melody("prefix", steps, chroma.STEPS_PER_SECOND / codec.frame_rate), "audio")
    conditioner.projection("melody").load_state_dict(musicgen.audio_enc_to_dec_proj.state_dict())
    return model


def _musicgen_class(suffix: str, has_melody: bool) -> Any:
    """transformers' class `Musicgen<suffix>` or `MusicgenMelody<suffix>`."""
    import transformers

    return getattr(transformers, f"MusicgenMelody{suffix}" if has_melody else f"Musicgen{suffix}")


def _check_usable(name: str, config: dict[str, Any]) -> None:
    """Raise for an unsupported variant. This needs only the config, so it comes before gigabytes are downloaded."""
    if config.get("model_type") not in ("musicgen", MELODY_TYPE):
        return  # `load_pretrained` reports a wrong model type.
    decoder = config["decoder"]
    codec = config["audio_encoder"]
    if config.get("num_chroma", chroma.PITCH_CLASSES) != chroma.PITCH_CLASSES:
        raise UserError(f"{name} is a melody MusicGen with other than {chroma.PITCH_CLASSES} pitch classes. {ADVICE}")
    if config["text_encoder"].get("model_type") != "t5":
        raise UserError(f"{name} is a MusicGen whose text encoder is not T5. {ADVICE}")
    if codec.get("model_type") != "encodec" or codec.get("normalize") or codec.get("audio_channels", 1) != 1:
        raise UserError(f"{name} is a MusicGen whose codec is not a plain EnCodec. {ADVICE}")
    has_whole_scale = decoder.get("ffn_dim", 4096) % decoder.get("hidden_size", 1024) == 0
    if decoder.get("activation_function", "gelu") != "gelu" or not has_whole_scale:
        raise UserError(f"{name} is a MusicGen with an altered decoder. {ADVICE}")


def to_transformers(model: AudioLM, folder: Path) -> None:
    """Write what `from_pretrained` and the text-to-audio pipeline read. Raises if MusicGen cannot express the model."""
    text_encoder = model.conditioner.text
    obstacles = musicgen_obstacles(model)
    if text_encoder is not None and model.conditioner.projected and text_encoder.dim == model.lm.config.dim:
        obstacles.append("it projects the text although transformer_lm.dim equals T5's width")
    refuse_obstacles("The MusicGen of transformers", obstacles)
    assert isinstance(text_encoder, T5Encoder) and isinstance(model.codec, Encodec)
    has_melody = bool(melody_of(model.conditioner))
    state = {f"decoder.{name}": tensor for name, tensor in decoder_state(model.lm).items()}
    state |= text_encoder.published_state("text_encoder.")
    state |= model.codec.model.state_dict(prefix="audio_encoder.")
    state |= model.conditioner.project.state_dict(prefix="enc_to_dec_proj.")
    if has_melody:
        state |= model.conditioner.projection("melody").state_dict(prefix="audio_enc_to_dec_proj.")

    with transformers_quieted():
        from transformers import GenerationConfig

        config = _musicgen_config(model, text_encoder)
        setattr(config, EXTRAS, extras_of(model))
        with torch.device("meta"):
            musicgen = _musicgen_class("ForConditionalGeneration", has_melody)(config)
        musicgen.load_state_dict(state, assign=True)
        musicgen.generation_config = GenerationConfig(
            **dict.fromkeys(["pad_token_id", "bos_token_id", "decoder_start_token_id"], model.lm.padding_token),
            guidance_scale=model.sampling.guidance,
            max_length=model.window + model.codec.codebooks,
            **sampling_options(model.sampling),
        )
        musicgen.save_pretrained(folder)
        _save_processor(model, text_encoder, folder)


def _musicgen_config(model: AudioLM, text_encoder: T5Encoder) -> Any:
    import transformers

    lm = model.lm
    t5_settings = text_encoder.settings()
    codec_settings = model.codec.settings()
    melody = melody_of(model.conditioner)
    prefix = melody.steps + MAX_CAPTION_TOKENS if melody else 0
    return _musicgen_class("Config", bool(melody))(
        **({"chroma_length": melody.steps} if melody else {}),
        text_encoder=transformers.T5Config(**{key: t5_settings[key] for key in T5_ARCHITECTURE}),
        audio_encoder=transformers.EncodecConfig(**{key: codec_settings[key] for key in Encodec.architecture}),
        decoder=_musicgen_class("DecoderConfig", bool(melody))(
            audio_channels=model.channels,
            **decoder_config(lm),
            max_position_embeddings=max(MIN_POSITIONS, prefix + model.window + lm.codebooks),
            dropout=lm.config.dropout,
            pad_token_id=lm.padding_token,
            bos_token_id=lm.padding_token,
        ),
    )


def _save_processor(model: AudioLM, text_encoder: T5Encoder, folder: Path) -> None:
    import transformers

    write_text(folder / "tokenizer.json", text_encoder.settings()["tokenizer"])
    tokenizer = transformers.T5Tokenizer.from_pretrained(folder)
    if not melody_of(model.conditioner):
        extractor = transformers.EncodecFeatureExtractor(model.channels, model.sample_rate)
        transformers.MusicgenProcessor(extractor, tokenizer).save_pretrained(folder)
        return
    # MusicgenMelodyProcessor needs torchaudio, so its config is written by hand. Its defaults match our chroma.
    tokenizer.save_pretrained(folder)
    classes = {"feature_extractor_type": "MusicgenMelodyFeatureExtractor", "processor_class": "MusicgenMelodyProcessor"}
    seconds = math.ceil(model.window / model.codec.frame_rate)
    write_text(folder / "preprocessor_config.json", json.dumps(classes | {"chunk_length": seconds}, indent=2))
