"""Opening a model, whatever holds it: a run, a checkpoint, an export, a MusicGen or a Parler-TTS."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from audiotrain.checkpoints.audiocraft import LM_FILE, from_audiocraft
from audiotrain.checkpoints.folder import BASE_FILE, RunFolder, find_base, is_run
from audiotrain.checkpoints.musicgen import ADVICE, MELODY_TYPE, from_transformers
from audiotrain.checkpoints.native import ADAPTER_FILE, MODEL_FILE, read_tensors
from audiotrain.checkpoints.parler import PARLER_TYPE, from_parler
from audiotrain.checkpoints.reading import Checkpoint, CheckpointChoice, find_checkpoint, refuse_choice
from audiotrain.codec.base import fingerprint_of
from audiotrain.models.base import AudioLM
from audiotrain.models.description import Origin, check_finite, current_description, from_config, opening, specs_of
from audiotrain.nn.fast_decoding import set_precision
from audiotrain.utils import registry
from audiotrain.utils.devices import usable_device
from audiotrain.utils.errors import UserError, first_line
from audiotrain.utils.files import StrPath
from audiotrain.utils.hub import CONFIG_FILE, HUB_NAME, read_config

AUDIOCRAFT_HUB_PREFIX = "//pretrained/"
PUBLISHERS = ("facebook", "parler-tts")


def load(
    model: StrPath,
    *,
    checkpoint: CheckpointChoice = None,
    device: str = "auto",
    weights: str | None = None,
    precision: str = "float32",
    base: StrPath | None = None,
    plugins: registry.PlugIns = None,
) -> AudioLM:
    """Open a run folder, a checkpoint, an export, a MusicGen or a Parler-TTS, ready to `generate`.

    - `checkpoint`: of a run, "last", "best" or a step. By default the best, or the last if none was validated.
    - `weights`: "ema" or "raw". By default the average, where the run kept one.
    - `precision`: "bfloat16" is faster on a GPU, and "int8" on a CPU.
    - `base`: where a LoRA's base model has moved to.
    - `plugins`: the modules, module names or classes that hold the model's custom parts, unless those are registered.
    """
    target = usable_device(device)
    loaded = open_model(model, weights, base, checkpoint, plugins).merge_lora().to(target).eval()
    set_precision(loaded.lm, precision)
    loaded.lm.fast = True
    return loaded


def open_model(
    location: StrPath,
    weights: str | None = None,
    base: StrPath | None = None,
    checkpoint: CheckpointChoice = None,
    plugins: registry.PlugIns = None,
) -> AudioLM:
    """As `load`, but on the CPU and with any LoRA still unmerged. `origin["source"]` names exactly what was read."""
    if weights not in (None, "ema", "raw"):
        raise UserError(f"weights must be ema or raw, not {weights}.")
    if not isinstance(location, str | os.PathLike):
        raise UserError(f"The model must be a path or a name on the hub, not a {type(location).__name__}.")
    name = os.fspath(location).removeprefix(AUDIOCRAFT_HUB_PREFIX)
    # Building a module draws random weights, which must not move the caller's random numbers.
    with torch.random.fork_rng(devices=[]), registry.providing(plugins):
        model, source = _read(name, weights, base, checkpoint)
    with opening(Path(source)):
        check_finite(model)

    stored_weights = model.origin.setdefault("weights", "published")
    if weights not in (None, stored_weights):
        raise UserError(f"{name} holds only {stored_weights} weights. Take {weights} ones from the run that made it.")
    model.origin["source"] = source
    return model


def model_from_checkpoint(
    path: Path, checkpoint: Checkpoint, weights: str | None, base: StrPath | None = None
) -> AudioLM:
    """The model in a checkpoint that was read from `path`."""
    built_by = checkpoint["audiotrain"].get("built_by")
    if built_by:
        raise UserError(
            f"{path} was trained by {built_by}, which builds its own model, so audiotrain cannot generate from it, "
            "evaluate it or export it.",
            "audiotrain.build(...), with the arguments that trained it, gives that model with its last weights as "
            '.model. Or read the file with torch.load: "state_dict" holds the weights, and "ema" their average.',
        )
    average = checkpoint.get("ema", {})
    if weights is None:
        weights = "ema" if average else "raw"
    if weights == "ema" and not average:
        raise UserError(f"{path} was trained with optim.ema.use=false, so it has only raw weights.")

    with opening(path):
        stored = checkpoint["audiotrain"]
        of_solver = checkpoint["state_dict"]  # A solver may have modules beside its model.
        state = {name.removeprefix("model."): of_solver[name] for name in of_solver if name.startswith("model.")}
        state |= _base_weights(stored["model"], path, base or find_base(path))
        if weights == "ema":
            state |= average
        model = from_config(stored["model"], state)
        model.origin = {
            "step": checkpoint["global_step"],
            "weights": weights,
            "metrics": stored["metrics"],
            "data": {name: stored["data"][name] for name in ("train", "valid", "labels") if name in stored["data"]},
        }
    return model


def _read(name: str, weights: str | None, base: StrPath | None, which: CheckpointChoice) -> tuple[AudioLM, str]:
    """The model, and its source: an absolute path, or a name on the hub."""
    path = Path(name).expanduser()
    if _is_on_the_hub(name):
        if which is not None:
            raise UserError(f"There is no run folder {name} to take the checkpoint {which} from. Only runs have them.")
        return _read_published(name, read_config(name, ADVICE).get("model_type")), name

    if (path / CONFIG_FILE).is_file() and not RunFolder(path).checkpoints.is_dir():
        refuse_choice(path, which)
        return _read_folder(path, base), str(path.absolute())

    audiocraft_file = path / LM_FILE if path.is_dir() else path
    if audiocraft_file.is_file() and audiocraft_file.suffix == ".bin":
        refuse_choice(path, which)
        return from_audiocraft(audiocraft_file), str(path.absolute())

    file, checkpoint = find_checkpoint(path, which)
    return model_from_checkpoint(file, checkpoint, weights, base), str(file.absolute())


def _read_folder(folder: Path, base: StrPath | None) -> AudioLM:
    """Our export, or transformers' MusicGen or Parler-TTS. Their configs have the same name."""
    with opening(folder / CONFIG_FILE):
        config = json.loads((folder / CONFIG_FILE).read_bytes())
        if not isinstance(config, dict):
            raise TypeError("it is not a JSON object")
    if "audiotrain_format" not in config:
        if not config.get("model_type"):
            raise UserError(f"{folder} holds another program's model. Give a run folder, a checkpoint or an export.")
        return _read_published(str(folder), config["model_type"])

    with opening(folder / CONFIG_FILE):
        config = current_description(config, folder)
        Origin.check(config.get("origin"), within="origin")
    with opening(folder):
        own_base = folder / BASE_FILE if (folder / BASE_FILE).is_file() else None
        frozen = _base_weights(config, folder, base or own_base)
        model = from_config(config, read_tensors(folder / (ADAPTER_FILE if config["adapter"] else MODEL_FILE)) | frozen)
    model.origin = config["origin"]
    return model


def _read_published(name: str, model_type: object) -> AudioLM:
    if model_type == PARLER_TYPE:
        return from_parler(name)
    if model_type not in ("musicgen", MELODY_TYPE):
        raise UserError(
            f"{name} holds a transformers model of type {model_type}, and only MusicGen and Parler-TTS can be used."
        )
    return from_transformers(name, str(model_type))


def _is_on_the_hub(name: str) -> bool:
    """Whether a name that is no local path means the hub. In a folder of runs, it is taken for a typing mistake."""
    if not HUB_NAME.fullmatch(name) or os.path.lexists(name):
        return False
    parent = Path(name).parent
    if not parent.is_dir() or parent.name in PUBLISHERS:
        return True
    return parent.name != "runs" and not any(map(is_run, parent.iterdir()))


def _base_weights(description: dict[str, Any], path: Path, base: StrPath | None) -> dict[str, Tensor]:
    """The frozen tensors that a LoRA does not store: from `base`, or else from the model that it started from."""
    adapter = description["adapter"]
    if not adapter:
        return {}
    specs_of(description)  # Or a missing plug-in would be blamed on the base.
    source = os.fspath(base or adapter["source"])
    advice = f"Name that model, or the {BASE_FILE} in the LoRA's run folder, with --base."
    try:
        is_file = source.endswith(".safetensors")
        state = read_tensors(Path(source)) if is_file else open_model(source).merge_lora().state_dict()
    except (UserError, OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is a LoRA, and needs its base {source}: {first_line(error)}. {advice}") from error

    frozen = {name: state[name] for name in adapter["frozen"] if name in state}
    if fingerprint_of(frozen) != adapter["fingerprint"]:
        raise UserError(f"{path} was trained on {adapter['source']}, and {source} now has other weights. {advice}")
    return frozen
