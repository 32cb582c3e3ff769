"""Opening a model, whatever holds it."""

import json
import os
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from audiotrain.audio import StrPath
from audiotrain.bundle.base import Bundle, merged
from audiotrain.bundle.description import check_format, opening, rebuild
from audiotrain.codec.base import fingerprint_of
from audiotrain.errors import UserError, first_line
from audiotrain.formats.audiocraft import LM_FILE, from_audiocraft
from audiotrain.formats.musicgen import from_transformers
from audiotrain.generation.precision import set_precision
from audiotrain.runs.checkpoints import find_checkpoint
from audiotrain.runs.folder import BASE_FILE


def load_bundle(
    model: StrPath,
    *,
    device: str = "auto",
    weights: str | None = None,
    precision: str = "float32",
    base: StrPath | None = None,
) -> Bundle:
    target = _device(device)
    bundle = merged(open_model(model, weights, base)).to(target).eval()
    set_precision(bundle.lm, precision)
    bundle.fast = True
    return bundle


def open_model(model: StrPath, weights: str | None = None, base: StrPath | None = None) -> Bundle:
    """On the CPU, with any LoRA still apart. `origin["source"]` names exactly what was read."""
    if weights not in (None, "ema", "raw"):
        raise UserError(f"weights must be ema or raw, not {weights}.")
    name = os.fspath(model).removeprefix("//pretrained/")
    path = Path(name).expanduser()
    source = str(path.absolute())
    bundle: Bundle
    if not path.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not path.parent.exists():
        bundle, source = from_transformers(name), name
    elif (path / "config.json").is_file() and not (path / "checkpoints").is_dir():
        bundle = _open_folder(path, base)
    elif (path / LM_FILE).is_file() or (path.is_file() and path.suffix == ".bin"):
        bundle = from_audiocraft(path / LM_FILE if path.is_dir() else path)
    else:
        path, checkpoint = find_checkpoint(path)
        bundle, source = bundle_from_checkpoint(path, checkpoint, weights, base), str(path.absolute())
    held = bundle.origin.setdefault("weights", "published")
    if weights not in (None, held):
        raise UserError(f"{path} holds only {held} weights. Take {weights} ones from the run that made it.")
    bundle.origin["source"] = source
    return bundle


def bundle_from_checkpoint(
    path: Path, checkpoint: dict[str, Any], weights: str | None, base: StrPath | None = None
) -> Bundle:
    average, stored = checkpoint.get("ema", {}), checkpoint["audiotrain"]
    if weights == "ema" and not average:
        raise UserError(f"{path} was trained with optim.ema.use=false, so it has only raw weights.")
    weights = weights or ("ema" if average else "raw")
    with opening(path):
        state = {name.removeprefix("model."): tensor for name, tensor in checkpoint["state_dict"].items()}
        beside = next((up / BASE_FILE for up in path.absolute().parents[:3] if (up / BASE_FILE).is_file()), None)
        state |= _frozen_weights(stored["model"], path, base or beside)
        bundle = rebuild(stored["model"], state | average if weights == "ema" else state)
        bundle.origin = {"step": checkpoint["global_step"], "weights": weights, "metrics": stored["metrics"]}
        bundle.origin["data"] = {split: stored["data"][split] for split in ("train", "valid")}
    return bundle


def _open_folder(folder: Path, base: StrPath | None) -> Bundle:
    with opening(folder / "config.json"):
        description = json.loads((folder / "config.json").read_bytes())
        if "audiotrain_format" in description:
            check_format(description, folder)
        elif not (kind := description.get("model_type")):
            raise UserError(f"{folder} holds another program's model. Give a run folder, a checkpoint or an export.")
        elif not kind.startswith("musicgen"):
            raise UserError(f"{folder} holds a transformers model of type {kind}, and only MusicGen can be used.")
    if "audiotrain_format" not in description:
        return from_transformers(str(folder))
    with opening(folder):
        own = safetensors.torch.load_file(folder / f"{'adapter' if description['adapter'] else 'model'}.safetensors")
        bundle = rebuild(description, own | _frozen_weights(description, folder, base))
        bundle.origin = description["origin"]
    return bundle


def _frozen_weights(description: dict[str, Any], path: Path, base: StrPath | None) -> dict[str, Tensor]:
    """What a LoRA leaves out, from `base` or else from the model that it started from."""
    if not (adapter := description["adapter"]):
        return {}
    source = os.fspath(base or adapter["source"])
    advice = f"Name that model, or the {BASE_FILE} in the LoRA's run folder, with --base."
    try:
        stored = source.endswith(".safetensors")
        state = safetensors.torch.load_file(source) if stored else merged(open_model(source)).state_dict()
    except (UserError, OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is a LoRA, and needs its base {source}: {first_line(error)}. {advice}") from error
    frozen = {name: state[name] for name in adapter["frozen"] if name in state}
    if fingerprint_of(frozen) != adapter["fingerprint"]:
        raise UserError(f"{path} was trained on {adapter['source']}, and {source} now has other weights. {advice}")
    return frozen


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"The device {name} cannot be used ({first_line(error)}). Try cpu or auto.") from error
