"""Finding and reading checkpoints, without running any of their content."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from audiotrain import console
from audiotrain.bundle.description import check_format
from audiotrain.errors import UserError


class DamagedFile(UserError):
    """A checkpoint that cannot be read at all."""


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """A folder's checkpoints by step, oldest first."""
    names = (re.fullmatch(r"step_(\d+)\.ckpt", path.name) for path in folder.glob("step_*.ckpt"))
    return dict(sorted((int(name[1]), folder / name[0]) for name in names if name))


def read_checkpoint(path: Path, verify: bool = True) -> dict[str, Any]:
    """A checkpoint with its tensors mapped from disk, so that only those used take memory."""
    if path.suffix == ".safetensors" or path.name == "config.json":
        raise UserError(f"{path} is not a checkpoint. If it is part of an export, give the export's folder.")
    try:
        with zipfile.ZipFile(path) as archive:  # torch checks no checksum, and would load damaged numbers.
            if verify and archive.testzip():
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} holds Python objects, which are never loaded: it is not an audiotrain checkpoint. "
            "If it is AudioCraft's, export it there with audiocraft.utils.export."
        ) from error
    except Exception as error:  # Damage shows as any of a dozen kinds.
        raise DamagedFile(f"{path} is damaged, or is not an audiotrain checkpoint.") from error
    if not isinstance(checkpoint, dict) or "audiotrain" not in checkpoint:
        raise UserError(f"{path} is a PyTorch file from another program, not an audiotrain checkpoint.")
    check_format(checkpoint["audiotrain"]["model"], path)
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
        raise UserError(f"{path} is an export, which has no optimizer state. To train from it, use init_from.")
    if (path / "config.yaml").is_file():
        raise UserError(f"The run {path} has no checkpoint yet. Let it train until it saves one.")
    raise UserError(f"{path} holds no model. Give a run folder, a checkpoint or an export.")
