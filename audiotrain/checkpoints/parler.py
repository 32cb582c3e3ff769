"""To and from Parler-TTS's files. Its package pins an old transformers, so they are read and written without it."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from audiotrain.checkpoints.descript import dac_from_descript
from audiotrain.checkpoints.extras import EXTRAS, extras_of, restore_extras
from audiotrain.checkpoints.musicgen_weights import decoder_size, decoder_state, load_musicgen_decoder, take_weights
from audiotrain.checkpoints.obstacles import custom_part_obstacles, refuse_obstacles
from audiotrain.codec import dac
from audiotrain.models.pace import ANYONE, Pace, SpeechProfile
from audiotrain.models.parler import DESCRIPTION, ParlerTTS
from audiotrain.nn.attention import sinusoids
from audiotrain.nn.conditioners import Conditioner
from audiotrain.nn.decoding import Sampling
from audiotrain.nn.lm import ParlerLanguageModel
from audiotrain.nn.patterns import DelayPattern
from audiotrain.nn.text_encoders import T5_ARCHITECTURE, SubwordEmbedding, T5Encoder
from audiotrain.utils.errors import UserError, listing
from audiotrain.utils.files import write_text
from audiotrain.utils.hub import (
    CONFIG_FILE,
    explaining_failure,
    folder_with_weights,
    public_name,
    read_config,
    shards_in,
)

PARLER_TYPE = "parler_tts"
ADVICE = "Give a Parler-TTS such as parler-tts/parler-tts-mini-v1, or the folder of one that its package saved."
WEIGHTS_FILE = "model.safetensors"
TOKENIZER_FILE = "tokenizer.json"
SECONDS = 30  # What the published models were trained on.
POSITIONS = 4096  # What they have.
USUAL_PACE = Pace(start=0.3, each=0.065, extra={})  # Of read English. It only bounds how long a piece may take.
LONGEST_PIECE = 200  # Characters. Two such pieces fit in the window.
# Up to this version of transformers, the type "dac" in a config meant Descript's own classes.
NEWER_THAN_DESCRIPT = "4.46.1"
# Settings of its decoder that change the computation, and the published models' value of each.
DECODER_SETTINGS = {"activation_function": "gelu", "scale_embedding": False, "rope_embeddings": False}


def from_parler(name: str) -> ParlerTTS:
    """A Parler-TTS by its name on the hub, or from a folder."""
    config = read_config(name, ADVICE)
    with explaining_failure(name, ADVICE):
        _check_usable(name, config)
        folder = folder_with_weights(name, (TOKENIZER_FILE,))
        weights = _read_weights(name, folder)
        codec = _codec(config["audio_encoder"], take_weights(weights, "audio_encoder"))
        lm = _language_model(config["decoder"], codec, take_weights(weights, "decoder"))
        tokenizer = (folder / TOKENIZER_FILE).read_text(encoding="utf-8")
        conditioner = _conditioner(config, public_name(name), tokenizer, weights)
    if weights:
        raise UserError(f"{name} has weights that Parler-TTS has no place for: {listing(sorted(weights), 3)}. {ADVICE}")

    speaking = SpeechProfile("en", phonemes=False, paces={ANYONE: USUAL_PACE}, longest=LONGEST_PIECE)
    sampling = Sampling(temperature=1.0, top_k=50, guidance=1.0)
    model = ParlerTTS(codec, conditioner, lm, round(SECONDS * codec.frame_rate), sampling, speaking=speaking)
    model.sources = dict.fromkeys(["language model", "codec", "text encoder"], public_name(name))
    restore_extras(model, config.get(EXTRAS), name)
    return model


def _check_usable(name: str, config: dict[str, Any]) -> None:
    """Refuse from the config alone, before gigabytes are downloaded."""
    decoder = config["decoder"]
    heads = decoder["num_attention_heads"]
    wanted = DECODER_SETTINGS | {"num_key_value_heads": heads, "num_cross_attention_key_value_heads": heads}
    altered = [f"{key}={decoder[key]}" for key, value in wanted.items() if decoder.get(key) not in (None, value)]
    if config.get("prompt_cross_attention"):
        altered.append("prompt_cross_attention")
    if config["text_encoder"]["model_type"] != "t5":
        altered.append("a text encoder other than T5")
    if config["audio_encoder"]["model_type"] not in ("dac", "dac_on_the_hub"):
        altered.append("a codec other than DAC")
    if config["vocab_size"] > config["text_encoder"]["vocab_size"]:
        altered.append("one tokenizer for the words and another for the description")
    if altered:
        raise UserError(f"{name} is a Parler-TTS with {listing(altered)}, which cannot be used. {ADVICE}")


def _read_weights(name: str, folder: Path) -> dict[str, Tensor]:
    index = folder / f"{WEIGHTS_FILE}.index.json"
    files = shards_in(index) if index.is_file() else [WEIGHTS_FILE]
    missing = [file for file in (*files, TOKENIZER_FILE) if not (folder / file).is_file()]
    if missing:
        raise UserError(f"{name} lacks {listing(missing)}. Save the model and its tokenizer into the same folder.")
    weights: dict[str, Tensor] = {}
    for file in files:
        weights |= {key: tensor.float() for key, tensor in safetensors.torch.load_file(folder / file).items()}
    return weights


def _codec(config: dict[str, Any], weights: dict[str, Tensor]) -> dac.Dac:
    descript_weights = take_weights(weights, "model")
    if descript_weights:
        return dac_from_descript(descript_weights, config.get("sampling_rate", 44100))
    with torch.device("meta"):
        codec = dac.Dac(config["n_codebooks"], **{key: config[key] for key in dac.ARCHITECTURE})
    codec.model.load_state_dict(weights, assign=True)
    return codec


def _language_model(config: dict[str, Any], codec: dac.Dac, weights: dict[str, Tensor]) -> ParlerLanguageModel:
    codec.codebooks = min(codec.codebooks, config["num_codebooks"])
    with torch.device("meta"):
        lm = ParlerLanguageModel(
            decoder_size(config), config["num_codebooks"], codec.codebook_size, True, vocabulary=config["vocab_size"]
        )
    fits = (codec.codebooks, lm.padding_token, lm.start_token)
    if (config["num_codebooks"], config["eos_token_id"], config["bos_token_id"]) != fits:
        raise ValueError("its decoder and codec differ in their codebooks")
    if "lm_heads.weight" in weights:  # Fused.
        heads = weights.pop("lm_heads.weight").chunk(lm.codebooks)
        weights |= {f"lm_heads.{stream}.weight": head for stream, head in enumerate(heads)}
    load_musicgen_decoder(lm, weights)
    if take_weights(weights, f"model.decoder.layers.{lm.config.num_layers}"):
        raise ValueError("it has more layers than its config has a place for")
    return lm


def _conditioner(config: dict[str, Any], name: str, tokenizer: str, weights: dict[str, Tensor]) -> Conditioner:
    dim = config["decoder"]["hidden_size"]
    with torch.device("meta"):
        t5 = T5Encoder(name, tokenizer, **{key: config["text_encoder"][key] for key in T5_ARCHITECTURE})
        words = SubwordEmbedding(tokenizer, config["vocab_size"], dim)
        conditioner = Conditioner(dim, words, {})
        conditioner.add(DESCRIPTION, t5, "column")
    encoder = take_weights(weights, "text_encoder.encoder")
    shared = take_weights(weights, "text_encoder.shared")
    if shared:  # A file holds the table under either name.
        encoder["embed_tokens.weight"] = shared["weight"]
    t5.encoder.load_state_dict(encoder, assign=True)
    words.embedding.load_state_dict(take_weights(weights, "embed_prompts"), assign=True)
    conditioner.projection(DESCRIPTION).load_state_dict(take_weights(weights, "enc_to_dec_proj"), assign=True)
    return conditioner


def to_parler(model: ParlerTTS, folder: Path) -> None:
    """Write what `ParlerTTSForConditionalGeneration.from_pretrained` and `AutoTokenizer` read."""
    obstacles = custom_part_obstacles(model)
    if model.lm.delay_pattern != DelayPattern.staggered(model.lm.codebooks):
        obstacles.append(f"its codebooks_pattern has the delays {list(model.lm.delay_pattern.delays)}")
    refuse_obstacles("The parler-tts package", obstacles)
    conditioner = model.conditioner
    assert isinstance(conditioner.text, SubwordEmbedding) and isinstance(model.codec, dac.Dac)
    state = {f"decoder.{name}": tensor for name, tensor in decoder_state(model.lm).items()}
    state["decoder.model.decoder.embed_positions.weights"] = sinusoids(torch.arange(POSITIONS), model.lm.config.dim)
    state |= conditioner.named[DESCRIPTION].published_state("text_encoder.")
    del state["text_encoder.encoder.embed_tokens.weight"]  # It is tied to the shared one.
    state |= model.codec.model.state_dict(prefix="audio_encoder.")
    state |= conditioner.text.embedding.state_dict(prefix="embed_prompts.")
    state |= conditioner.projection(DESCRIPTION).state_dict(prefix="enc_to_dec_proj.")
    tensors = {name: tensor.cpu().contiguous() for name, tensor in state.items()}
    safetensors.torch.save_file(tensors, folder / WEIGHTS_FILE, {"format": "pt"})

    write_text(folder / TOKENIZER_FILE, conditioner.named[DESCRIPTION].settings()["tokenizer"])
    documents = {
        CONFIG_FILE: _config(model, conditioner.text.embedding.num_embeddings),
        "generation_config.json": _generation_config(model),
        "tokenizer_config.json": {"tokenizer_class": "T5Tokenizer", "padding_side": "left"},
    }
    for name, document in documents.items():
        write_text(folder / name, json.dumps(document, indent=2))


def _special_tokens(model: ParlerTTS) -> dict[str, int]:
    lm = model.lm
    return {"pad_token_id": lm.padding_token, "eos_token_id": lm.padding_token, "bos_token_id": lm.start_token}


def _config(model: ParlerTTS, prompt_tokens: int) -> dict[str, Any]:
    size = model.lm.config
    t5 = model.conditioner.named[DESCRIPTION].settings()
    codec = model.codec.settings()
    return {
        "model_type": PARLER_TYPE,
        "architectures": ["ParlerTTSForConditionalGeneration"],
        "transformers_version": NEWER_THAN_DESCRIPT,
        EXTRAS: extras_of(model),
        "vocab_size": prompt_tokens,
        "pad_token_id": model.lm.padding_token,
        "decoder_start_token_id": model.lm.start_token,
        "text_encoder": {"model_type": "t5", **{key: t5[key] for key in T5_ARCHITECTURE}},
        "audio_encoder": {"model_type": "dac", **{key: codec[key] for key in dac.ARCHITECTURE}},
        "decoder": {
            "vocab_size": model.lm.head_size,
            "num_codebooks": model.lm.codebooks,
            "hidden_size": size.dim,
            "num_hidden_layers": size.num_layers,
            "num_attention_heads": size.num_heads,
            "ffn_dim": size.hidden_scale * size.dim,
            "max_position_embeddings": POSITIONS,
            **_special_tokens(model),
        },
    }


def _generation_config(model: ParlerTTS) -> dict[str, Any]:
    sampling = model.sampling
    options: dict[str, Any] = {"max_length": model.window, "decoder_start_token_id": model.lm.start_token}
    if sampling.temperature:  # transformers is greedy by default, and refuses a temperature of 0.
        options |= {
            "do_sample": True,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p or 1.0,
        }
    return options | _special_tokens(model)
