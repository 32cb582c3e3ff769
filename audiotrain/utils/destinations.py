"""Whether a command may write where it was told to. Each check comes before any work, and changes nothing.

A file that audiotrain did not make is replaced only with `--overwrite`, and one of the command's inputs never is.
"""

import os
import stat
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from audiotrain.utils import ours
from audiotrain.utils.errors import UserError, listing
from audiotrain.utils.escaping import shell_command
from audiotrain.utils.files import StrPath

NAMES_LISTED = 3


def check_file(target: Path, is_ours: Callable[[Path], bool], overwrite: bool, inputs: Iterable[StrPath] = ()) -> None:
    """For an output file. `is_ours` recognises audiotrain's tag on files of the kind that is about to be written."""
    _check_reachable(target)
    if not target.exists():
        return
    for source in inputs:
        if os.path.exists(source) and target.samefile(source):
            raise UserError(f"Writing {target} would replace {source}, which this command reads. Choose another name.")
    status = target.stat()
    if not stat.S_ISREG(status.st_mode):
        raise UserError(f"{target} already exists and is not an ordinary file. Choose another name.")
    if not status.st_mode & stat.S_IWUSR:
        raise UserError(f"{target} is read-only, so it is not replaced. Choose another name.")
    if status.st_size and not overwrite and not is_ours(target):
        raise UserError(
            f"{target} already exists, and audiotrain did not generate it or it has been edited since. "
            "Choose another name, or replace it with --overwrite (in Python, overwrite=True)."
        )


def check_new_folder(target: Path, data: Iterable[StrPath] = ()) -> None:
    """For an output that must be new or empty, and outside the folders of `data`.

    Hidden files may be there: it may be a clone to publish from.
    """
    for source in data:
        check_outside(target, source)
    _check_reachable(target)
    if target.exists() and (not target.is_dir() or _visible_names(target)):
        raise UserError(f"{target} already exists and is not an empty folder. Choose another name, or remove it.")


def check_labels_folder(target: Path, data: Iterable[StrPath]) -> None:
    """As `check_new_folder`, but it may be one that `label` has written to."""
    for source in data:
        check_outside(target, source)
    if not ours.holds_labels(target):
        check_new_folder(target)


def check_outside(target: Path, source: StrPath) -> None:
    if target.resolve().is_relative_to(Path(source).resolve()):
        raise UserError(f"{target} lies inside {source}, and source data is never written to. Choose another place.")


def check_run_folder(target: Path, data: Sequence[str] = ()) -> None:
    """A run writes only to its own folder, an empty one, or one that holds nothing but other runs.

    It may also hold the subfolders named in `data`, from which the run reads.
    """
    _check_reachable(target)
    if not target.exists() or ours.is_run(target):
        return
    if not target.is_dir():
        raise UserError(f"run_dir={target} is a file. Set run_dir to a new folder.")
    foreign = [name for name in _foreign_to_runs(target) if name not in data]
    if foreign:
        example = shell_command([f"run_dir={target / 'run'}"])
        raise UserError(
            f"{target} is not a run's folder, and holds {listing(foreign, NAMES_LISTED)}. A run writes only to an "
            f"empty folder or its own. Choose a new one, such as {example}."
        )


def check_cache_part(part: Path) -> None:
    """For a folder of the cache that is about to be cleared, or filled with files of fixed names."""
    foreign = ours.foreign_in_cache(part)
    if foreign:
        raise UserError(
            f"{part} is not only audiotrain's cache: it holds {listing(foreign, NAMES_LISTED)}. Nothing was changed. "
            "Check the cache's path, or move those away."
        )


def check_mounted(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise UserError(
            f"{path} is a link to {os.readlink(path)}, which is not there. Mount its disk, or mend the link."
        )


def _check_reachable(target: Path) -> None:
    try:
        target.lstat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot write {target}: {cause}. Choose another place.") from error

    absolute = target.absolute()
    check_mounted(absolute)
    if absolute.is_dir():
        return
    nearest = next(folder for folder in absolute.parents if os.path.lexists(folder))
    check_mounted(nearest)
    if not nearest.is_dir():
        raise UserError(f"Cannot write {target}: {nearest} is a file, not a folder. Choose another place.")
    if not os.access(nearest, os.W_OK):
        raise UserError(f"Cannot write {target}: {nearest} is read-only. Choose another place.")


def _foreign_to_runs(folder: Path) -> list[str]:
    """The names in a folder that are neither runs, nor folders with only runs or nothing in them."""
    foreign = []
    for name in _visible_names(folder):
        path = folder / name
        check_mounted(path)
        if not path.is_dir():
            foreign.append(name)
        elif path.is_symlink():  # It is not followed any further, since it may lead back here.
            foreign += [name] if _visible_names(path) and not ours.is_run(path) else []
        elif not ours.is_run(path) and _foreign_to_runs(path):
            foreign.append(name)
    return foreign


def _visible_names(folder: Path) -> list[str]:
    return [name for name in ours.without_debris(ours.names_in(folder)) if not name.startswith(".")]
