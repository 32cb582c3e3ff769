"""Which files under a folder may be data, and why each other audio file there is not."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from audiotrain.audio import EXTENSIONS
from audiotrain.files import ours

SYSTEM_FOLDERS = ("__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information", "@eaDir")
# As programs name what they hide. "...And Then" and ".38 Live" are titles.
HIDDEN = re.compile(r"\._.*|\.[A-Za-z]\S*", re.DOTALL)

IS_HIDDEN = "hidden"
IN_A_RUN = "made by a run"
IN_A_CACHE = "in a cache"
IN_AN_ENVIRONMENT = "in a Python environment"

Tree = list[tuple[str, list[str]]]  # All that `walk` yields.


class Survey(NamedTuple):
    tree: Tree
    unread: dict[str, str]  # The reason for each audio file that is not in the tree.


def is_audio(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def walk(root: str) -> Iterator[tuple[str, list[str]]]:
    """Each folder that may hold data, with its file names, sorted. Links are followed, each folder once."""
    return _walk(root, passed_over={})


def survey(root: str) -> Survey:
    passed_over: dict[str, str] = {}
    tree = list(_walk(root, passed_over))
    unread = {file: reason for path, reason in passed_over.items() for file in _audio_at(path)}
    return Survey(tree, unread)


def list_folder(folder: str) -> tuple[list[str], list[str]]:
    """The names of a folder's files and the paths of its subfolders, sorted, without those that are never data."""
    return _list_folder(folder, passed_over={})


def audio_in(tree: Tree) -> Iterator[str]:
    for folder, names in tree:
        for name in filter(is_audio, names):
            yield os.path.join(folder, name)


def _walk(root: str, passed_over: dict[str, str]) -> Iterator[tuple[str, list[str]]]:
    visited = set()
    waiting = [root]
    while waiting:
        folder = waiting.pop()
        real_path = os.path.realpath(folder)
        if real_path in visited:
            continue
        visited.add(real_path)
        names, subfolders = _list_folder(folder, passed_over)
        waiting += reversed(subfolders)
        yield folder, names


def _list_folder(folder: str, passed_over: dict[str, str]) -> tuple[list[str], list[str]]:
    names = []
    subfolders = []
    with os.scandir(folder) as entries:
        for entry in entries:
            is_folder = entry.is_dir()
            if HIDDEN.fullmatch(entry.name) or entry.name in SYSTEM_FOLDERS:
                passed_over[entry.path] = IS_HIDDEN
            elif not is_folder:
                names.append(entry.name)
            elif entry.name in ours.RUN_FOLDERS and ours.is_run(folder):
                passed_over[entry.path] = IN_A_RUN
            elif ours.is_cache(entry.path):
                passed_over[entry.path] = IN_A_CACHE
            elif os.path.isfile(os.path.join(entry.path, "pyvenv.cfg")):
                passed_over[entry.path] = IN_AN_ENVIRONMENT
            else:
                subfolders.append(entry.path)
    return sorted(names), sorted(subfolders)


def _audio_at(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        return iter([path] if is_audio(path) else [])
    return audio_in([(folder, sorted(names)) for folder, _, names in os.walk(path)])
