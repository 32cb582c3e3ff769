"""Importing and exporting Parler-TTS's files, without the parler-tts package, which pins an old transformers."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from audiotrain.checkpoints.conversion import (
    EXTRAS,
    WEIGHT_NORM_NAMES,
    custom_part_obstacles,
    decoder_config,
    decoder_size,
    decoder_state,
    extras_of,
    load_musicgen_decoder,
    refuse_obstacles,
    renamed,
    restore_extras,
    sampling_options,
    take_weights,
)
from audiotrain.codec.pretrained import Dac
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
SECONDS = 30  # The segment length that the published models were trained on.
POSITIONS = 4096  # Their max_position_embeddings.
USUAL_PACE = Pace(start=0.3, each=0.065, extra={})  # Read English. It only limits the duration of a chunk.
LONGEST_CHUNK = 200  # Characters. Two such chunks fit in the window.
# Up to this version of transformers, the type "dac" in a config meant Descript's own classes.
NEWER_THAN_DESCRIPT = "4.46.1"
# Decoder settings that change the computation. Only these values, which the published models have, are supported.
DECODER_SETTINGS = {"activation_function": "gelu", "scale_embedding": False, "rope_embeddings": False}
# Descript's package numbers DAC's layers. These are their names in transformers, in that order.
UNIT_LAYERS = ("snake1", "conv1", "snake2", "conv2")
ENCODER_LAYERS = ("res_unit1", "res_unit2", "res_unit3", "snake1", "conv1")
DECODER_LAYERS = ("snake1", "conv_t1", "res_unit1", "res_unit2", "res_unit3")


def from_parler(name: str) -> ParlerTTS:
    """Load a Parler-TTS from the hub or a folder."""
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

    speaking = SpeechProfile("en", phonemes=False, paces={ANYONE: USUAL_PACE}, longest=LONGEST_CHUNK)
    sampling = Sampling(temperature=1.0, top_k=50, guidance=1.0)
    model = ParlerTTS(codec, conditioner, lm, round(SECONDS * codec.frame_rate), sampling, speaking=speaking)
    model.sources = dict.fromkeys(["language model", "codec", "text encoder"], public_name(name))
    restore_extras(model, config.get(EXTRAS), name)
    return model


def _check_usable(name: str, config: dict[str, Any]) -> None:
    """Raise for an unsupported variant. This needs only the config, so it comes before gigabytes are downloaded."""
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


def _codec(config: dict[str, Any], weights: dict[str, Tensor]) -> Dac:
    descript_weights = take_weights(weights, "model")
    if descript_weights:
        return _dac_from_descript(descript_weights, config.get("sampling_rate", 44100))
    with torch.device("meta"):
        codec = Dac(config["n_codebooks"], **{key: config[key] for key in Dac.architecture})
    codec.model.load_state_dict(weights, assign=True)
    return codec


def _language_model(config: dict[str, Any], codec: Dac, weights: dict[str, Tensor]) -> ParlerLanguageModel:
    codec.codebooks = min(codec.codebooks, config["num_codebooks"])
    with torch.device("meta"):
        lm = ParlerLanguageModel(
            decoder_size(config), config["num_codebooks"], codec.codebook_size, True, vocabulary=config["vocab_size"]
        )
    fits = (codec.codebooks, lm.padding_token, lm.start_token)
    if (config["num_codebooks"], config["eos_token_id"], config["bos_token_id"]) != fits:
        raise ValueError("its decoder and codec differ in their codebooks")
    if "lm_heads.weight" in weights:  # Saved with use_fused_lm_heads.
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
    if shared:  # The tied embedding table may be stored under either name.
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
    assert isinstance(conditioner.text, SubwordEmbedding) and isinstance(model.codec, Dac)
    state = {f"decoder.{name}": tensor for name, tensor in decoder_state(model.lm).items()}
    state["decoder.model.decoder.embed_positions.weights"] = sinusoids(torch.arange(POSITIONS), model.lm.config.dim)
    state |= conditioner.named[DESCRIPTION].published_state("text_encoder.")
    del state["text_encoder.encoder.embed_tokens.weight"]  # It is tied to the shared one.
    state |= model.codec.model.state_dict(prefix="audio_encoder.")
    state |= conditioner.text.embedding.state_dict(prefix="embed_prompts.")
    state |= conditioner.projection(DESCRIPTION).state_dict(prefix="enc_to_dec_proj.")
    tensors = {name: tensor.cpu().contiguous() for name, tensor in state.items()}
    safetensors.torch.save_file(tensors, folder / WEIGHTS_FILE, {"format": "pt"})

    lm = model.lm
    t5 = conditioner.named[DESCRIPTION].settings()
    codec = model.codec.settings()
    tokens = {"pad_token_id": lm.padding_token, "eos_token_id": lm.padding_token, "bos_token_id": lm.start_token}
    config = {
        "model_type": PARLER_TYPE,
        "architectures": ["ParlerTTSForConditionalGeneration"],
        "transformers_version": NEWER_THAN_DESCRIPT,
        EXTRAS: extras_of(model),
        "vocab_size": conditioner.text.embedding.num_embeddings,
        "pad_token_id": lm.padding_token,
        "decoder_start_token_id": lm.start_token,
        "text_encoder": {"model_type": "t5", **{key: t5[key] for key in T5_ARCHITECTURE}},
        "audio_encoder": {"model_type": "dac", **{key: codec[key] for key in Dac.architecture}},
        "decoder": {**decoder_config(lm), "max_position_embeddings": POSITIONS, **tokens},
    }
    generation = {"max_length": model.window, "decoder_start_token_id": lm.start_token}
    write_text(folder / TOKENIZER_FILE, t5["tokenizer"])
    documents = {
        CONFIG_FILE: config,
        "generation_config.json": generation | sampling_options(model.sampling) | tokens,
        "tokenizer_config.json": {"tokenizer_class": "T5Tokenizer", "padding_side": "left"},
    }
    for name, document in documents.items():
        write_text(folder / name, json.dumps(document, indent=2))


def _dac_from_descript(weights: Mapping[str, Tensor], sample_rate: int) -> Dac:
    """Build a DAC from weights as Descript's own package stores them. Its sizes are read from their shapes."""
    plain = {renamed(name, WEIGHT_NORM_NAMES): tensor for name, tensor in weights.items()}
    for layer in [name.removesuffix("_g") for name in plain if name.endswith("weight_g")]:  # Undo the weight norm.
        direction = plain.pop(f"{layer}_v")
        plain[layer] = direction * plain.pop(f"{layer}_g") / direction.norm(dim=(1, 2), keepdim=True)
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


def _transformers_name(name: str, blocks: int) -> str:
    if name.startswith("quantizer."):
        return name
    half, *_, leaf = name.split(".")
    index, *within = map(int, re.findall(r"\.(\d+)", name))
    if not within:
        ends = {0: "conv1", blocks + 1: "snake1", blocks + 2: "conv2"}
        return f"{half}.{ends[index]}.{leaf}"
    layers = ENCODER_LAYERS if half == "encoder" else DECODER_LAYERS
    path = [layers[within[0]], *(UNIT_LAYERS[number] for number in within[1:])]
    return ".".join([half, "block", str(index - 1), *path, leaf])
