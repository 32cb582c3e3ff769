"""audiotrain's own formats: what a checkpoint must hold, and the export, which is a JSON config and safetensors."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat
from torch import Tensor

from audiotrain.checkpoints.folder import BASE_FILE
from audiotrain.codec.base import Codec
from audiotrain.models.base import AudioLM
from audiotrain.models.description import DataSizes, current_description, opening, parts_of, to_config
from audiotrain.utils.errors import UserError, first_line, is_utf8
from audiotrain.utils.files import atomic, write_text
from audiotrain.utils.hub import CONFIG_FILE
from audiotrain.utils.schemas import Schema

MODEL_FILE = "model.safetensors"
ADAPTER_FILE = "adapter.safetensors"


def to_native(model: AudioLM | Codec, folder: Path) -> None:
    """Write a model or a codec into a folder. An unmerged LoRA is written separately from its base."""
    config = {"origin": model.origin, **to_config(model)}
    # A plug-in's settings rebuild it, so a local path among them cannot simply be removed.
    for group, part in parts_of(config).values():
        for name, value in (part.model_extra or {}).items():
            if isinstance(value, str) and Path(value).name and os.path.isabs(value):
                raise UserError(
                    f"The {group} {part.kind} has the setting {name}={value}, a path on this machine, "
                    "which an export cannot hold. Make its settings() return values that rebuild it without files."
                )
    weights = model.state_dict()
    if isinstance(model, AudioLM) and model.adapter:
        frozen = set(model.adapter["frozen"])
        write_tensors(folder / ADAPTER_FILE, {name: weights[name] for name in weights if name not in frozen})
        if model.adapter["source"] == BASE_FILE:
            write_tensors(folder / BASE_FILE, {name: weights[name] for name in frozen})
    else:
        write_tensors(folder / MODEL_FILE, weights)
    write_text(folder / CONFIG_FILE, json.dumps(config, indent=2, ensure_ascii=False) + "\n")


def read_tensors(path: Path) -> dict[str, Tensor]:
    return safetensors.torch.load_file(path) if is_utf8(path) else safetensors.torch.load(path.read_bytes())


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write a safetensors file, whole or not at all."""
    addresses = set()
    untied = {}  # safetensors refuses tensors that share memory, as a plug-in's may.
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        untied[name] = tensor.clone() if address in addresses else tensor
        addresses.add(address)
    with atomic(path) as partial:
        try:
            safetensors.torch.save_file(untied, partial)
        except safetensors.SafetensorError as error:
            raise OSError(first_line(error)) from error


# What a checkpoint must hold for its model to be loaded. Resuming checks the rest.


class _Datasource(Schema):
    minutes: PositiveFloat | None = None


class _Cache(Schema):
    path: str | None


class _Config(Schema):
    """Only what is read before the whole config is checked."""

    resume_from: str | None
    from_checkpoint: str | int | None = None
    datasource: _Datasource
    cache: _Cache
    codec: dict[str, Any]


class _Data(DataSizes):
    digest: str
    files: str = ""


class _Provenance(Schema):
    model_config = ConfigDict(allow_inf_nan=True)  # A logged loss may be infinite.

    model: dict[str, Any] | None
    built_by: str = ""  # The solver's class, if it built a model of its own. `model` is then None.
    codec: dict[str, Any] | None = None  # The description of that model, if it is a codec.
    metrics: dict[str, float]
    config: _Config
    defaults: dict[str, dict[str, Any]] = Field(default_factory=dict)
    data: _Data
    folder: str


class _Checkpoint(Schema):
    global_step: NonNegativeInt
    state_dict: dict[str, Tensor]
    ema: dict[str, Tensor] = Field(default_factory=dict)
    audiotrain: _Provenance


def check_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    """Raise if the checkpoint is damaged. Its model's description is upgraded to today's format, in place."""
    with opening(path):
        _Checkpoint.check(checkpoint)
        stored = checkpoint["audiotrain"]
        if not stored.get("built_by"):
            stored["model"] = current_description(stored["model"], path)
        elif stored.get("codec"):
            stored["codec"] = current_description(stored["codec"], path)
