"""Our own export: a description in JSON, beside the weights in safetensors."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from audiotrain.models.base import AudioLM
from audiotrain.models.description import Description, from_config, to_config
from audiotrain.utils.errors import UserError, first_line, is_utf8
from audiotrain.utils.files import atomic, write_text

CONFIG_FILE = "config.json"  # transformers' folders have a file of this name too.
MODEL_FILE = "model.safetensors"
ADAPTER_FILE = "adapter.safetensors"
BASE_FILE = "base.safetensors"  # The frozen weights of a LoRA's base.


def is_native(config: Mapping[str, object]) -> bool:
    """Whether the content of a folder's CONFIG_FILE is our description."""
    return "audiotrain_format" in config


def to_native(model: AudioLM, folder: Path) -> None:
    """Write a model into a folder. A LoRA that is not merged is written apart from its base."""
    config = {"origin": model.origin, **to_config(model)}
    _refuse_local_settings(config)
    weights = model.state_dict()
    if model.adapter:
        frozen = set(model.adapter["frozen"])
        write_tensors(folder / ADAPTER_FILE, {name: weights[name] for name in weights if name not in frozen})
        if model.adapter["source"] == BASE_FILE:
            write_tensors(folder / BASE_FILE, {name: weights[name] for name in frozen})
    else:
        write_tensors(folder / MODEL_FILE, weights)
    write_text(folder / CONFIG_FILE, json.dumps(config, indent=2, ensure_ascii=False) + "\n")


def _refuse_local_settings(config: dict[str, Any]) -> None:
    """A plug-in is rebuilt from its settings, so a path among them can be neither published nor left out."""
    for group, part in Description.check(config).parts().values():
        for name, value in (part.model_extra or {}).items():
            if isinstance(value, str) and Path(value).name and os.path.isabs(value):
                raise UserError(
                    f"The {group} {part.kind} has the setting {name}={value}, a path on this machine, "
                    "which an export cannot hold. Make its settings() return values that rebuild it without files."
                )


def from_native(folder: Path, config: dict[str, Any], base_weights: Mapping[str, Tensor]) -> AudioLM:
    """The model in a folder. `base_weights` are those that an adapter leaves out."""
    file = ADAPTER_FILE if config["adapter"] else MODEL_FILE
    weights = read_tensors(folder / file)
    model = from_config(config, {**weights, **base_weights})
    model.origin = config["origin"]
    return model


def read_tensors(path: Path) -> dict[str, Tensor]:
    if is_utf8(path):
        return safetensors.torch.load_file(path)
    return safetensors.torch.load(path.read_bytes())


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write a safetensors file, whole or not at all."""
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic(path) as partial:
        try:
            safetensors.torch.save_file(_untied(on_cpu), partial)
        except safetensors.SafetensorError as error:
            raise OSError(first_line(error)) from error


def _untied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With copies of tensors that share memory, as a plug-in's may. safetensors refuses those."""
    seen = set()
    untied = {}
    for name, tensor in tensors.items():
        address = tensor.untyped_storage().data_ptr()
        untied[name] = tensor.clone() if address in seen else tensor
        seen.add(address)
    return untied
