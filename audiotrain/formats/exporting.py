"""Writing a model to a folder that needs no run."""

import json
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor

from audiotrain.bundle.base import Bundle, merged
from audiotrain.bundle.card import model_card
from audiotrain.bundle.description import describe
from audiotrain.errors import UserError, first_line
from audiotrain.files import atomic, write_text, writing
from audiotrain.formats.musicgen import to_transformers


def export(bundle: Bundle, folder: Path, kind: str = "audiotrain") -> None:
    """`kind` is audiotrain, transformers or adapter. The folder appears whole or not at all."""
    if folder.exists() and (not folder.is_dir() or any(not p.name.startswith(".") for p in folder.iterdir())):
        raise UserError(f"{folder} already exists and is not an empty folder. Choose another name, or remove it.")
    if kind == "adapter" and not bundle.adapter:
        raise UserError("This model was not trained with lora.rank, so it has no adapter. Leave out --adapter.")
    card = model_card(bundle, folder.absolute().name, kind)
    partial = folder.absolute().with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with writing(folder):
            partial.mkdir(parents=True)
            if kind == "transformers":
                to_transformers(merged(bundle), partial)
            else:
                _write_own(bundle if kind == "adapter" else merged(bundle), partial)
            write_text(partial / "README.md", card)
            for file in partial.iterdir():  # safetensors leaves files readable by their owner alone.
                shutil.copymode(partial / "README.md", file)
            if not folder.exists():
                partial.rename(folder)
            else:  # It may be a clone to publish from. Without config.json, which comes last, nothing loads.
                for file in sorted(partial.iterdir(), key=lambda file: file.name == "config.json"):
                    shutil.move(file, folder / file.name)
    except safetensors.SafetensorError as error:
        raise UserError(f"Cannot write {folder}: {first_line(error)}. Free some space.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    with atomic(path) as partial:
        try:
            safetensors.torch.save_file({name: t.detach().cpu().contiguous() for name, t in tensors.items()}, partial)
        except safetensors.SafetensorError as error:
            raise OSError(first_line(error)) from error


def _write_own(bundle: Bundle, folder: Path) -> None:
    frozen = set(bundle.adapter["frozen"] if bundle.adapter else ())
    tensors = {name: tensor for name, tensor in bundle.state_dict().items() if name not in frozen}
    write_tensors(folder / f"{'adapter' if bundle.adapter else 'model'}.safetensors", tensors)
    origin = {name: value for name, value in bundle.origin.items() if name != "source"}
    description = {"origin": origin} | describe(bundle)
    write_text(folder / "config.json", json.dumps(description, indent=2, ensure_ascii=False) + "\n")
