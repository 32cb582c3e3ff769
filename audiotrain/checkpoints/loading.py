"""Opening a model or a codec, whatever holds it: a run, a checkpoint, an export, or another library's folder."""

import json
import math
import os
from contextvars import ContextVar
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from audiotrain.checkpoints import codecs
from audiotrain.checkpoints.audiocraft import CODEC_FILE, LM_FILE, from_audiocraft
from audiotrain.checkpoints.folder import BASE_FILE, RunFolder, find_base, is_run
from audiotrain.checkpoints.musicgen import ADVICE, MELODY_TYPE, from_transformers
from audiotrain.checkpoints.native import ADAPTER_FILE, MODEL_FILE, read_tensors
from audiotrain.checkpoints.parler import PARLER_TYPE, from_parler
from audiotrain.checkpoints.reading import Checkpoint, CheckpointChoice, find_checkpoint, refuse_choice
from audiotrain.codec.base import Codec, fingerprint_of
from audiotrain.models.base import AudioLM
from audiotrain.models.description import (
    Origin,
    check_finite,
    copy_mapped_weights,
    current_description,
    from_config,
    opening,
    specs_of,
)
from audiotrain.nn.fast_decoding import set_precision
from audiotrain.utils import registry
from audiotrain.utils.destinations import names_in
from audiotrain.utils.devices import usable_device
from audiotrain.utils.errors import UserError, first_line
from audiotrain.utils.files import StrPath
from audiotrain.utils.hub import CONFIG_FILE, HUB_NAME, download_into, explaining_failure, snapshot_with_one_of
from audiotrain.utils.importing import collecting

AUDIOCRAFT_HUB_PREFIX = "//pretrained/"
PUBLISHERS = ("facebook", "parler-tts")
FILE_SUFFIXES = (".ckpt", ".safetensors", ".bin", ".json")
MIN_MAPPED_BYTES = 1 << 21  # Copying less takes no time, and aligns a tensor as matrix products prefer.
MISTYPED_SIMILARITY = 0.8  # A name that is this like a local folder's is taken for a typing mistake.

# The bases that are being opened, since a base may itself be an adapter.
_open_bases: ContextVar[tuple[str, ...]] = ContextVar("open_bases", default=())


def load(
    model: StrPath,
    *,
    checkpoint: CheckpointChoice = None,
    device: str = "auto",
    weights: str | None = None,
    precision: str = "auto",
    base: StrPath | None = None,
    decoder: StrPath | None = None,
    plugins: registry.PlugIns = None,
    mmap: bool = False,
) -> AudioLM:
    """Open a run folder, a checkpoint, an export, a MusicGen or a Parler-TTS, ready to `generate`.

    - `model`: a path, or the name of a model on the Hugging Face hub, such as "ann/voice".
    - `checkpoint`: of a run, "last", "best" or a step. By default the best, or the last if none was validated.
    - `weights`: "ema" or "raw". By default the average, where the run kept one.
    - `precision`: "auto" holds float32 weights, and on a CPU decodes a large model from 16 bits of each. "float32"
      rounds nothing. "bfloat16" is faster on a GPU, and "int8" on a CPU.
    - `base`: where a LoRA's base model has moved to.
    - `decoder`: a codec whose decoder was fine-tuned from the model's own codec, and replaces that codec's decoder.
    - `plugins`: the modules, module names or classes that hold the model's custom parts, unless those are registered.
    - `mmap`: leave an export's or a published model's large tensors mapped from their file, which must not change then.
    """
    target = usable_device(device)
    stored = open_stored(model, weights, base, checkpoint, plugins, decoder, mmap)
    return for_inference(language_model(stored, model), target, precision)


def for_inference(model: AudioLM, device: torch.device, precision: str) -> AudioLM:
    loaded = model.merge_lora().to(device).eval()
    set_precision(loaded.lm, precision)
    loaded.lm.fast = True
    return loaded


def load_codec(
    checkpoint: StrPath,
    codebooks: int | None = None,
    *,
    step: CheckpointChoice = None,
    weights: str | None = None,
    plugins: registry.PlugIns = None,
) -> Codec:
    """Open a frozen codec on the CPU.

    - `checkpoint`: a run of solver=compression, a checkpoint or an export of one, or an EnCodec, DAC or Mimi by its
      folder or its name on the hub. Any model that `load` opens gives its own codec.
    - `codebooks`: how many of its codebooks a DAC or a Mimi uses.
    - `step`: of a run, "last", "best" or a number. `weights` and `plugins` are those of `load`.
    """
    return codecs.with_codebooks(codecs.codec_of(open_stored(checkpoint, weights, None, step, plugins)), codebooks)


def open_model(
    location: StrPath,
    weights: str | None = None,
    base: StrPath | None = None,
    checkpoint: CheckpointChoice = None,
    plugins: registry.PlugIns = None,
    decoder: StrPath | None = None,
) -> AudioLM:
    """As `load`, but on the CPU and with any LoRA still unmerged."""
    return language_model(open_stored(location, weights, base, checkpoint, plugins, decoder), location)


def language_model(stored: AudioLM | Codec, location: StrPath) -> AudioLM:
    if isinstance(stored, Codec):
        raise UserError(
            f"{os.fspath(location)} is a codec, and holds no model that generates. Train one on its tokens with "
            "compression_model_checkpoint=CODEC, or fine-tune the codec with solver=compression init_from=CODEC. "
            "In Python, audiotrain.load_codec opens it."
        )
    return stored


def open_stored(
    location: StrPath,
    weights: str | None = None,
    base: StrPath | None = None,
    checkpoint: CheckpointChoice = None,
    plugins: registry.PlugIns = None,
    decoder: StrPath | None = None,
    mmap: bool = False,
) -> AudioLM | Codec:
    """The model or the codec at a location. `origin["source"]` names exactly what was read."""
    if weights not in (None, "ema", "raw"):
        raise UserError(f"weights must be ema or raw, not {weights}.")
    if not isinstance(location, str | os.PathLike):
        raise UserError(f"The model must be a path or a name on the hub, not a {type(location).__name__}.")
    name = os.fspath(location).removeprefix(AUDIOCRAFT_HUB_PREFIX)
    # Building a module draws random weights, which must not move the caller's random numbers.
    with torch.random.fork_rng(devices=[]), registry.providing(plugins), collecting(False):
        model, source = _read(name, weights, base, checkpoint)
    copy_mapped_weights(model, MIN_MAPPED_BYTES if mmap else math.inf)
    with opening(Path(source)):
        check_finite(model)

    stored_weights = model.origin.setdefault("weights", "published")
    if weights not in (None, stored_weights):
        raise UserError(f"{name} holds only {stored_weights} weights. Take {weights} ones from the run that made it.")
    model.origin["source"] = source
    if decoder is not None:
        codecs.replace_decoder(language_model(model, name), load_codec(decoder, plugins=plugins), os.fspath(decoder))
    return model


def model_from_checkpoint(
    path: Path, checkpoint: Checkpoint, weights: str | None, base: StrPath | None = None
) -> AudioLM | Codec:
    """The model or the codec in a checkpoint that was read from `path`."""
    stored = checkpoint["audiotrain"]
    description = stored["model"] or stored.get("codec")
    if not description:
        raise UserError(
            f"{path} was trained by {stored['built_by']}, which builds its own model, so audiotrain cannot "
            "generate from it, evaluate it or export it.",
            "audiotrain.build(...), with the arguments that trained it, gives that model with its last weights as "
            '.model. Or read the file with torch.load: "state_dict" holds the weights, and "ema" their average.',
        )
    average = checkpoint.get("ema", {})
    if weights is None:
        weights = "ema" if average else "raw"
    if weights == "ema" and not average:
        raise UserError(f"{path} was trained with optim.ema.use=false, so it has only raw weights.")

    with opening(path):
        of_solver = checkpoint["state_dict"]  # A solver may have modules beside its model.
        state = {name.removeprefix("model."): of_solver[name] for name in of_solver if name.startswith("model.")}
        state |= _base_weights(description, path, base or find_base(path))
        if weights == "ema":
            state |= average
        model = from_config(description, state)
        copy_mapped_weights(model)  # Training may delete the checkpoint at any time.
        model.origin = {
            "step": checkpoint["global_step"],
            "weights": weights,
            "metrics": stored["metrics"],
            "data": {name: stored["data"][name] for name in ("train", "valid", "labels") if name in stored["data"]},
        }
    return model


def _read(name: str, weights: str | None, base: StrPath | None, which: CheckpointChoice) -> tuple[AudioLM | Codec, str]:
    """The model, and its source: an absolute path, or a name on the hub."""
    path = Path(name).expanduser()
    if _is_on_the_hub(name):
        if which is not None:
            raise UserError(f"There is no run folder {name} to take the checkpoint {which} from. Only runs have them.")
        return _read_from_hub(name, base), name

    if (path / CONFIG_FILE).is_file() and not RunFolder(path).checkpoints.is_dir():
        refuse_choice(path, which)
        return _read_folder(path, base), str(path.absolute())

    audiocraft_file = path / LM_FILE if path.is_dir() else path
    if audiocraft_file.is_file() and audiocraft_file.suffix == ".bin":
        refuse_choice(path, which)
        return from_audiocraft(audiocraft_file), str(path.absolute())

    if is_piper_voice(path):
        raise UserError(
            f"{name} is in Piper's format, which audiotrain writes but does not read. "
            "Play it with Piper, or give the run or an export that was made without --format."
        )
    file, checkpoint = find_checkpoint(path, which)
    return model_from_checkpoint(file, checkpoint, weights, base), str(file.absolute())


def is_run_or_export(location: str) -> bool:
    """Whether a local path is a run, a checkpoint or an export that audiotrain wrote."""
    path = Path(location).expanduser()
    if (path / CONFIG_FILE).is_file() and not is_run(path):
        return not _read_config(path).keys().isdisjoint(("audiotrain_format", "audiotrain"))
    return path.suffix == ".ckpt" or (bool(location) and is_run(path))


def is_piper_voice(path: Path) -> bool:
    if path.is_dir():
        return any(name.endswith(".onnx.json") for name in names_in(path)) and not is_run(path)
    return path.is_file() and path.name.endswith((".onnx", ".onnx.json"))


def _read_from_hub(name: str, base: StrPath | None) -> AudioLM | Codec:
    """Only the files that the model is built from are downloaded, and none of those is code."""
    with explaining_failure(name, ADVICE):
        folder = snapshot_with_one_of(name, (CONFIG_FILE, LM_FILE))
        if not (folder / CONFIG_FILE).is_file():
            download_into(folder, name, (CODEC_FILE,))
            model = from_audiocraft(folder / LM_FILE)
            model.sources["language model"] = name
            return model
        config = _read_config(folder)
        if "audiotrain_format" not in config:
            return _read_published(name, config)
        weights_file = ADAPTER_FILE if config.get("adapter") else MODEL_FILE
        download_into(
            folder, name, (weights_file, BASE_FILE) if config.get("adapter") and not base else (weights_file,)
        )
    if not (folder / weights_file).is_file():
        raise UserError(f"Cannot download {name}'s {weights_file}. Check the connection, and that it was uploaded.")
    return _read_folder(folder, base)


def _read_config(folder: Path) -> dict[str, Any]:
    with opening(folder / CONFIG_FILE):
        config = json.loads((folder / CONFIG_FILE).read_bytes())
        if not isinstance(config, dict):
            raise TypeError("it is not a JSON object")
    return config


def _read_folder(folder: Path, base: StrPath | None) -> AudioLM | Codec:
    """Our export, or a model of transformers. Their configs have the same name."""
    config = _read_config(folder)
    if "audiotrain_format" not in config:
        return _read_published(str(folder), config)

    with opening(folder / CONFIG_FILE):
        config = current_description(config, folder)
        Origin.check(config.get("origin"), within="origin")
    with opening(folder):
        own_base = folder / BASE_FILE if (folder / BASE_FILE).is_file() else None
        frozen = _base_weights(config, folder, base or own_base)
        weights_file = ADAPTER_FILE if config.get("adapter") else MODEL_FILE
        model = from_config(config, read_tensors(folder / weights_file) | frozen)
    model.origin = config["origin"]
    return model


def _read_published(name: str, config: dict[str, Any]) -> AudioLM | Codec:
    model_type = config.get("model_type")
    if not model_type:
        raise UserError(f"{name} holds another program's model. Give a run folder, a checkpoint or an export.")
    if model_type == PARLER_TYPE:
        return from_parler(name)
    if model_type in codecs.TRANSFORMERS_KINDS:
        return codecs.from_transformers(name, config)
    if model_type not in ("musicgen", MELODY_TYPE):
        raise UserError(
            f"{name} holds a transformers model of type {model_type}, and only MusicGen and Parler-TTS can be used, "
            "or as codecs EnCodec, DAC and Mimi."
        )
    return from_transformers(name, str(model_type))


def _is_on_the_hub(name: str) -> bool:
    """Whether a name that is no local path means the hub, and is not a mistyped path.

    Anyone can publish a model under any free name, so a mistyped path must not load a stranger's model.
    """
    if not HUB_NAME.fullmatch(name) or os.path.lexists(name):
        return False
    if name.startswith("runs/") or name.endswith(FILE_SUFFIXES):
        return False
    owner, model = name.split("/")
    if owner in PUBLISHERS:
        return True
    if not os.path.isdir(owner):
        return not any(os.path.exists(Path(folder, model)) for folder in _similar_names(owner, os.curdir))
    return not (_similar_names(model, owner) or any(map(is_run, Path(owner).iterdir())))


def _similar_names(name: str, folder: str) -> list[str]:
    return get_close_matches(name, names_in(folder), cutoff=MISTYPED_SIMILARITY)


def _base_weights(description: dict[str, Any], path: Path, base: StrPath | None) -> dict[str, Tensor]:
    """The frozen tensors that a LoRA does not store: from `base`, or else from the model that it started from."""
    adapter = description.get("adapter")
    if not adapter:
        return {}
    specs_of(description)  # Or a missing plug-in would be blamed on the base.
    source = os.fspath(base or adapter["source"])
    advice = f"Name that model, or the {BASE_FILE} in the LoRA's run folder, with --base."
    if source in _open_bases.get():
        raise UserError(f"{source} now holds an adapter of itself, and no longer the model that was adapted.")
    token = _open_bases.set((*_open_bases.get(), source))
    try:
        is_file = source.endswith(".safetensors")
        state = read_tensors(Path(source)) if is_file else open_model(source).merge_lora().state_dict()
    except (UserError, OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is a LoRA, and needs its base {source}: {first_line(error)}. {advice}") from error
    finally:
        _open_bases.reset(token)

    frozen = {name: state[name] for name in adapter["frozen"] if name in state}
    if fingerprint_of(frozen) != adapter["fingerprint"]:
        raise UserError(f"{path} was trained on {adapter['source']}, and {source} now has other weights. {advice}")
    return frozen
