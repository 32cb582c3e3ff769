"""Checkpoints and exports: what they hold, and opening them without running any of their content."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from audiotrain import console
from audiotrain.codec.dac import Dac
from audiotrain.codec.encodec import Encodec
from audiotrain.codec.encodec_package import PackagedEncodec
from audiotrain.codec.spectral import Spectral
from audiotrain.errors import UserError, first_line
from audiotrain.files import atomic, write_text
from audiotrain.inference.bundle import Bundle
from audiotrain.inference.decoding import Sampling
from audiotrain.inference.music import Composer
from audiotrain.inference.speech import Speaking, Voice
from audiotrain.model.conditioner import Conditioner
from audiotrain.model.lm import LanguageModel
from audiotrain.model.text_encoders import BuiltinEncoder, T5Encoder, TranscriptEncoder
from audiotrain.model.transformer import TransformerConfig

FORMAT = 1
# A stored model names its parts from these tables, never by import path.
CODECS: dict[str, Any] = {part.kind: part for part in (Encodec, PackagedEncodec, Dac, Spectral)}
TEXT_ENCODERS: dict[str, Any] = {part.kind: part for part in (T5Encoder, BuiltinEncoder, TranscriptEncoder)}


class DamagedFile(UserError):
    """A checkpoint that cannot be read at all."""


def describe(bundle: Bundle) -> dict[str, Any]:
    """Everything but the weights, in plain types."""
    text = bundle.conditioner.text
    return {
        "audiotrain_format": FORMAT,
        "transformer": asdict(bundle.lm.config),
        "codec": {"kind": bundle.codec.kind, **bundle.codec.settings()},
        "window": bundle.window,
        "sampling": asdict(bundle.sampling),
        "lm": {"end_token": bundle.lm.end_token, "ctc_symbols": bundle.lm.ctc_symbols},
        "speaking": asdict(bundle.speaking) if isinstance(bundle, Voice) else None,
        "labels": bundle.labels,
        "text_encoder": None if text is None else {"kind": text.kind, **text.settings()},
    }


def rebuild(description: dict[str, Any], weights: dict[str, Tensor]) -> Bundle:
    def part(table: dict[str, Any], settings: dict[str, Any]) -> Any:
        return table[settings["kind"]](**{key: value for key, value in settings.items() if key != "kind"})

    config = TransformerConfig(**description["transformer"])
    codec = part(CODECS, description["codec"])
    with torch.device("meta"):  # Skips drawing random weights that the stored ones would replace.
        text = description["text_encoder"] and part(TEXT_ENCODERS, description["text_encoder"])
        conditioner = Conditioner(config.dim, text, description["labels"])
        lm = LanguageModel(config, codec.codebooks, codec.codebook_size, conditioner.active, **description["lm"])
    parts = (codec, conditioner, lm, description["window"], Sampling(**description["sampling"]))
    bundle = Voice(*parts, Speaking(**description["speaking"])) if description["speaking"] else Composer(*parts)
    # Copies, so that the model outlives the mapped file.
    bundle.load_state_dict({name: tensor.clone() for name, tensor in weights.items()}, assign=True)
    return bundle


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """A folder's checkpoints by step, oldest first."""
    names = (re.fullmatch(r"step_(\d+)\.ckpt", path.name) for path in folder.glob("step_*.ckpt"))
    return dict(sorted((int(name[1]), folder / name[0]) for name in names if name))


def read_checkpoint(path: Path) -> dict[str, Any]:
    """A checkpoint with its tensors mapped from disk, so that only those used are read."""
    if path.suffix == ".safetensors" or path.name == "config.json":
        raise UserError(f"{path} is not a checkpoint. If it is part of an export, give the export's folder.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # Damage shows as any of a dozen kinds.
        raise DamagedFile(f"{path} is damaged, or is not an audiotrain checkpoint.") from error
    if not isinstance(checkpoint, dict) or "audiotrain" not in checkpoint:
        raise UserError(f"{path} is a PyTorch file from another program, not an audiotrain checkpoint.")
    _check_format(checkpoint["audiotrain"]["model"], path)
    return checkpoint


def newest_checkpoint(folder: Path) -> tuple[Path, dict[str, Any]] | None:
    """The newest checkpoint of a folder that can be read, or None if the folder has none at all."""
    paths = list(checkpoints_in(folder).values())
    for path in reversed(paths):
        try:
            return path, read_checkpoint(path)
        except DamagedFile:
            console.note(f"{path} is damaged, and is passed over.")
    if paths:
        raise UserError(f"Every checkpoint in {folder} is damaged. Restore one, or train again in a new run_dir.")
    return None


def find_checkpoint(path: Path) -> tuple[Path, dict[str, Any]]:
    """The checkpoint that a file, a run folder or its `checkpoints` folder stands for."""
    if path.is_file():
        return path, read_checkpoint(path)
    if not path.exists():
        raise UserError(f"{path} does not exist. Give the path of a run folder, a checkpoint or an export.")
    if found := newest_checkpoint(path / "checkpoints") or newest_checkpoint(path):
        return found
    if (path / "config.json").is_file():
        _read_description(path)
        raise UserError(f"{path} is an export, which has no optimizer state. Give a run folder or a checkpoint.")
    if (path / "config.yaml").is_file():
        raise UserError(f"The run {path} has no checkpoint yet. Let it train until it saves one.")
    raise UserError(f"{path} holds no model. Give a run folder, a checkpoint or an export.")


def bundle_from_checkpoint(path: Path, checkpoint: dict[str, Any], weights: str | None) -> Bundle:
    average = checkpoint.get("ema", {})
    if weights == "ema" and not average:
        raise UserError(f"{path} was trained with optim.ema.use=false, so it has only raw weights.")
    weights = weights or ("ema" if average else "raw")
    with _opening(path):
        state = {name.removeprefix("model."): tensor for name, tensor in checkpoint["state_dict"].items()}
        bundle = rebuild(checkpoint["audiotrain"]["model"], state | average if weights == "ema" else state)
    bundle.origin = {"step": checkpoint["global_step"], "weights": weights}
    return bundle


def load_bundle(model: str | os.PathLike[str], *, device: str = "auto", weights: str | None = None) -> Bundle:
    if weights not in (None, "ema", "raw"):
        raise UserError(f"weights must be ema or raw, not {weights}.")
    target, path = _device(device), Path(model).expanduser()
    if (path / "config.json").is_file() and not (path / "checkpoints").is_dir():
        description = _read_description(path)
        with _opening(path):
            bundle = rebuild(description, safetensors.torch.load_file(path / "model.safetensors"))
            bundle.origin = description["origin"]
        if weights not in (None, bundle.origin["weights"]):
            raise UserError(f"{path} holds only {bundle.origin['weights']} weights. Take {weights} ones from its run.")
    else:
        bundle = bundle_from_checkpoint(*find_checkpoint(path), weights)
    return bundle.to(target).eval()


def export(bundle: Bundle, folder: Path) -> None:
    """Write a folder that needs nothing else to load: the codec and text encoder are inside."""
    if folder.exists() and (not folder.is_dir() or any(not p.name.startswith(".") for p in folder.iterdir())):
        raise UserError(f"{folder} already exists and is not an empty folder. Choose another name, or remove it.")
    tensors = {name: tensor.cpu().contiguous() for name, tensor in bundle.state_dict().items()}
    with atomic(folder / "model.safetensors") as partial:
        partial.touch()
        mode = partial.stat().st_mode
        try:
            safetensors.torch.save_file(tensors, partial)
        except safetensors.SafetensorError as error:
            raise OSError(first_line(error)) from error
        partial.chmod(mode)  # safetensors would leave it readable by its owner alone.
    description = {"origin": bundle.origin} | describe(bundle)
    write_text(folder / "config.json", json.dumps(description, indent=2, ensure_ascii=False) + "\n")


def _read_description(folder: Path) -> dict[str, Any]:
    with _opening(folder / "config.json"):
        description = json.loads((folder / "config.json").read_bytes())
        if "audiotrain_format" not in description:
            kind = description.get("model_type")
            found = f"a transformers model of type {kind}" if kind else "another program's model"
            raise UserError(f"{folder} holds {found}. Give an audiotrain run folder, checkpoint or export.")
        _check_format(description, folder)
    return description


def _check_format(description: dict[str, Any], path: Path) -> None:
    if (found := description["audiotrain_format"]) > FORMAT:
        raise UserError(f"{path} has format {found}, and this audiotrain reads up to {FORMAT}. Upgrade audiotrain.")


@contextmanager
def _opening(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, TypeError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is damaged or incomplete ({first_line(error)}). Copy or export it again.") from error


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"The device {name} cannot be used ({first_line(error)}). Try cpu or auto.") from error
