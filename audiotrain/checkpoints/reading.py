"""Choosing one of a run's checkpoints, and reading it without executing any of its content."""

import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from audiotrain.checkpoints import history
from audiotrain.utils import console
from audiotrain.utils.errors import UserError, is_utf8, listing, suggest

CHECKPOINTS = "checkpoints"  # The subfolder of a run.
RUN_CONFIG_FILE = "config.yaml"
EXPORT_FILE = "config.json"  # Every export has this file.
MAX_LISTED_STEPS = 40

Checkpoint = dict[str, Any]
CheckpointChoice = int | str | None  # One of a run's checkpoints: a step, "best" or "last".


class DamagedFile(UserError):
    """A checkpoint that cannot be read at all."""


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """A folder's checkpoints by step, oldest first."""
    paths = [path for path in folder.glob("step_*.ckpt") if re.fullmatch(r"step_\d+", path.stem)]
    return {history.step_of(path): path for path in sorted(paths, key=history.step_of)}


def read_checkpoint(path: Path, verify: bool = True) -> Checkpoint:
    """Read a checkpoint with memory-mapped tensors. `verify` compares the file's checksums first."""
    import torch

    from audiotrain.checkpoints.native import check_checkpoint

    if path.suffix == ".safetensors" or path.name == EXPORT_FILE:
        raise UserError(f"{path} is not a checkpoint. If it is part of an export, give the export's folder.")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load ignores checksums, and would load damaged weights.
            if verify and archive.testzip():
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=is_utf8(path))
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} holds Python objects, which are never loaded: it is not an audiotrain checkpoint. "
            "If it is AudioCraft's, export it there with audiocraft.utils.export."
        ) from error
    except Exception as error:  # A damaged file raises any of a dozen exception types.
        raise DamagedFile(
            f"{path} is damaged, or is not an audiotrain checkpoint. Copy it again, or use an earlier one."
        ) from error
    if not isinstance(checkpoint, dict) or "audiotrain" not in checkpoint:
        raise UserError(f"{path} is a PyTorch file from another program, not an audiotrain checkpoint.")
    check_checkpoint(checkpoint, path)
    return checkpoint


def newest_checkpoint(folder: Path) -> tuple[Path, Checkpoint] | None:
    """The newest readable checkpoint in a folder, or None if the folder has no checkpoint files."""
    saved = checkpoints_in(folder)
    if not saved:
        return None
    for named_step, path, checkpoint in _undamaged(saved, reversed(saved)):
        # A renamed file may hold an earlier step than the next file does.
        if not any(checkpoint["global_step"] <= step < named_step for step in saved):
            return path, checkpoint
    raise UserError(f"Every checkpoint in {folder} is damaged. Restore one, or train again in a new run_dir.")


def find_checkpoint(path: Path, which: CheckpointChoice = None) -> tuple[Path, Checkpoint]:
    """Read the checkpoint to use for inference, given a file, a run folder or its `checkpoints` folder.

    `which` is "last", "best" (in validation loss) or a step. None gives the best, or the last if no saved step was
    validated.
    """
    if which is not None or not path.is_dir():
        return select_checkpoint(path, which)
    folder = _checkpoint_folder(path, which)
    saved = checkpoints_in(folder)
    losses = history.validation_losses(_records(folder))
    best_first = sorted((step for step in losses if step in saved), key=losses.__getitem__)
    for step, file, checkpoint in _undamaged(saved, best_first):
        if step != max(saved):
            console.warn(f"using step {step:,}, the best in validation. --checkpoint last takes step {max(saved):,}.")
        return file, checkpoint
    return select_checkpoint(path)


def select_checkpoint(path: Path, which: CheckpointChoice = None) -> tuple[Path, Checkpoint]:
    """As `find_checkpoint`, but None gives the last, as resuming needs."""
    which = parse_which(which)
    if not path.exists():
        nearest = suggest(path.name, [other.name for other in path.parent.glob("*") if other.is_dir()])
        raise UserError(f"{path} does not exist.{nearest} Give the path of a run folder, a checkpoint or an export.")
    if path.is_file():
        refuse_choice(path, which)
        return path, read_checkpoint(path)

    folder = _checkpoint_folder(path, which)
    if which in (None, "last"):
        newest = newest_checkpoint(folder)
        assert newest is not None
        return newest
    file = checkpoints_in(folder)[choose_step(folder, which)]
    return file, _read_step(file)


def _undamaged(saved: dict[int, Path], steps: Iterable[int]) -> Iterator[tuple[int, Path, Checkpoint]]:
    """Read the checkpoints of these steps in turn, and skip damaged ones with a warning."""
    for step in steps:
        try:
            yield step, saved[step], _read_step(saved[step])
        except DamagedFile:
            console.warn(f"{saved[step]} is damaged, and is skipped.")


def _read_step(path: Path) -> Checkpoint:
    """Read a checkpoint that was chosen by the step in its name, and warn if it holds another step."""
    checkpoint = read_checkpoint(path)
    if checkpoint["global_step"] != history.step_of(path):
        console.warn(f"{path} holds step {checkpoint['global_step']:,}, whatever its name says, and counts as that.")
    return checkpoint


def parse_which(which: CheckpointChoice) -> CheckpointChoice:
    """Validate a choice of checkpoint. A string of digits becomes an integer."""
    if which in (None, "best", "last"):
        return which
    if re.fullmatch(r"[0-9]+", str(which)):
        return int(str(which))
    raise UserError(f"The checkpoint must be best, last or a step such as 1500, not {which!r}.")


def refuse_choice(model: Path | str, which: CheckpointChoice) -> None:
    """Raise if a checkpoint is requested from a model that is not a run, such as an export."""
    if which is not None:
        raise UserError(
            f"{model} is a single model, so there is no checkpoint {which} to choose. "
            "Give a run folder, or leave the checkpoint out."
        )


def choose_step(folder: Path, which: CheckpointChoice) -> int:
    """Resolve `which` to the step of one of a folder's checkpoints, without opening any of them."""
    which = parse_which(which)
    steps = list(checkpoints_in(folder))
    if not steps:
        raise _no_checkpoint_yet(folder.parent)
    if which in (None, "last"):
        return steps[-1]

    saved = listing(map(str, steps), MAX_LISTED_STEPS)
    if which == "best":
        records = _records(folder)
        best = history.best_step(history.validation_losses(records), steps)
        if best is None and history.by_step(records, history.VALIDATION_LOSS).keys() & steps:
            return steps[-1]  # It was validated only on an earlier validation set, or by an older metric.
        if best is None:
            raise UserError(
                f"No checkpoint in {folder} has a validation loss, so none is the best. "
                f"Choose last or a step ({saved}), or train with validation clips and valid.every_steps."
            )
        return best
    if which not in steps:
        raise UserError(f"{folder} has no checkpoint of step {which}. Choose best, last or a saved step: {saved}.")
    return int(which)


def _checkpoint_folder(path: Path, which: CheckpointChoice) -> Path:
    """The folder that holds the checkpoints of `path`. If there is none, the error says what `path` is instead."""
    for folder in (path / CHECKPOINTS, path):
        if checkpoints_in(folder):
            return folder
    if (path / EXPORT_FILE).is_file():
        refuse_choice(path, which)
        raise UserError(f"{path} is an export, which has no optimizer state. To train from it, use init_from.")
    if (path / RUN_CONFIG_FILE).is_file():
        raise _no_checkpoint_yet(path)
    raise UserError(f"{path} holds no model. Give a run folder, a checkpoint or an export.")


def _no_checkpoint_yet(run: Path) -> UserError:
    return UserError(f"The run {run} has no checkpoint yet. Let it train until it saves one.")


def _records(folder: Path) -> list[history.Record]:
    """The metrics of the run whose `checkpoints` folder this is. Any other folder has none."""
    folder = folder.absolute()
    return list(history.read_records(folder.parent / history.METRICS_FILE)) if folder.name == CHECKPOINTS else []
