"""The default name of a run's folder: runs/<solver>-<dset>."""

import filecmp
import os
import re
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from audiotrain.config.keys import as_list
from audiotrain.corpus.addresses import public_addresses
from audiotrain.corpus.walking import is_audio, walk

LONGEST_SLUG = 80
MOST_PARENT_FOLDERS = 4
FILES_COMPARED = 20
USUAL_TABLE_NAMES = ("metadata", "data", "manifest", "train", "validated", "cuts", "wav")


def same_folder(first: Any, second: Any) -> bool:
    return _absolute(first) == _absolute(second)


def slug(text: str) -> str:
    """Text made fit for a folder's name."""
    return re.sub(r"[^\w.+-]+", "-", text).strip("-.")[:LONGEST_SLUG]


def folder_for(solver: str, dataset_name: str) -> str:
    return os.path.join("runs", slug(f"{solver}-{dataset_name}"))


def folder_for_sources(solver: str, sources: Any) -> str:
    """Named for the data's path. If another dataset's run has that name, the data's parent folders are added to it."""
    paths = _paths_of(sources)
    # Earlier releases named a table's run after the table's folder.
    folder_names = [(path.parent if path.is_file() else _named_part(path)).name for path in paths]
    by_folder = folder_for(solver, "+".join(folder_names))
    if _trained_on(by_folder) == paths:
        return by_folder
    folders = []
    for depth in range(1, MOST_PARENT_FOLDERS + 1):
        name = "+".join("-".join(_named_part(path).parts[-depth:]) for path in paths)
        folders.append(folder_for(solver, name))
    own = [folder for folder in folders if _trained_on(folder) == paths]
    free = [folder for folder in folders if not _is_other_data(_trained_on(folder), paths)]
    return (own or free or folders)[0]


def _paths_of(sources: Any) -> list[Path]:
    return [_absolute(public_addresses(str(source))) for source in as_list(sources or None)]


def _named_part(path: Path) -> Path:
    """A file's path without its extension, or its folder if the name is generic, like metadata.csv or a pattern."""
    is_pattern = not os.path.exists(path) and re.search("[*{]", path.name)
    if not is_pattern and not os.path.isfile(path):
        return path
    stem = Path(path.name.removesuffix(".gz")).stem
    return path.parent if is_pattern or stem.lower() in USUAL_TABLE_NAMES else path.parent / stem


def _trained_on(run: str) -> list[Path]:
    """The training sources of the run in that folder, if there is one."""
    try:
        return _paths_of(yaml.safe_load(Path(run, "config.yaml").read_bytes())["datasource"]["train"])
    except (OSError, yaml.YAMLError, LookupError, TypeError):
        return []


def _is_other_data(earlier: list[Path], paths: list[Path]) -> bool:
    """False for data that may have been moved, because its earlier path is gone, and for a copy of the data."""
    pairs = zip(earlier, paths, strict=False)
    return any(os.path.exists(old) and os.path.exists(new) and not _holds_a_copy(old, new) for old, new in pairs)


def _holds_a_copy(first: Path, second: Path) -> bool:
    """Whether `second` has the audio of `first`. One shared file, such as a jingle, is not enough."""
    if first.is_file() or second.is_file():
        return filecmp.cmp(first, second, shallow=False)
    paths = (os.path.join(parent, name) for parent, names in walk(str(first)) for name in names if is_audio(name))
    names = [os.path.relpath(path, first) for path in islice(paths, FILES_COMPARED)]
    return filecmp.cmpfiles(first, second, names, shallow=False)[0] == names


def _absolute(path: Any) -> Path:
    return Path(os.path.abspath(os.path.expanduser(str(path))))
