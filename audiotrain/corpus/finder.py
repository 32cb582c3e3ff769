"""Finding the audio file that a table names."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import PurePath

from audiotrain.audio import EXTENSIONS

USUAL_FOLDERS = ("wavs", "clips", "audio", "wav")
SYSTEM_FOLDERS = ("__MACOSX", "lost+found", "$RECYCLE.BIN")
ABSOLUTE_ON_ANY_SYSTEM = re.compile("/|[A-Za-z]:|~")

Tree = list[tuple[str, list[str]]]  # All that `walk` yields.


class NotFound(LookupError):
    """The message gives the near match, where there is one."""

    def __init__(self, tried: str, detail: str) -> None:
        super().__init__(detail)
        self.tried = tried


def is_audio(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def walk(root: str) -> Iterator[tuple[str, list[str]]]:
    """Each folder with its file names, sorted, without hidden ones. Links are followed, each folder once."""
    visited = set()
    waiting = [root]
    while waiting:
        folder = waiting.pop()
        real_path = os.path.realpath(folder)
        if real_path in visited:
            continue
        visited.add(real_path)
        names, subfolders = list_folder(folder)
        waiting += reversed(subfolders)
        yield folder, names


def list_folder(folder: str) -> tuple[list[str], list[str]]:
    """The names of a folder's files and the paths of its subfolders, sorted, without hidden ones."""
    names = []
    subfolders = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name[0] == "." or entry.name in SYSTEM_FOLDERS:
                continue
            if entry.is_dir():
                subfolders.append(entry.path)
            else:
                names.append(entry.name)
    return sorted(names), sorted(subfolders)


class Finder:
    """Turns the file names in one manifest into paths."""

    def __init__(self, folder: str, from_project_root: bool = False) -> None:
        """Paths start at `folder`, the table's. With `from_project_root`, they may start at any folder above."""
        self.folder = folder
        usual_folders = [os.path.join(folder, name) for name in USUAL_FOLDERS]
        self._roots = [folder, *filter(os.path.isdir, usual_folders)]
        if from_project_root:
            self._roots += [str(parent) for parent in PurePath(folder).parents]
            self._roots.append(os.getcwd())

    def find(self, name: str) -> str:
        """The absolute path for a name, which may lack its extension or come from another machine."""
        name = name.replace("\\", "/")
        has_extension = is_audio(name)
        spellings = (name,) if has_extension else (name + ".wav", name + ".flac", name)
        for spelling in spellings:
            for root in self._roots:
                path = spelling if spelling[:1] == "/" else f"{root}/{spelling}"
                if not os.path.isfile(path):
                    continue
                # A file with no audio extension serves only where no audio file has that stem.
                if has_extension or is_audio(path) or not self._by_stem.get(_comparable_parts(name)[-1]):
                    return os.path.normpath(path)
        return self._search(name)

    def finds(self, name: str) -> bool:
        try:
            self.find(name)
        except NotFound:
            return False
        return True

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        """Every audio file under the folder. It is listed only when a name is not simply there."""
        paths = defaultdict(list)
        for folder, names in walk(self.folder):
            for name in filter(is_audio, names):
                stem = unicodedata.normalize("NFC", name).lower().rpartition(".")[0]
                paths[stem].append(f"{folder.rstrip('/')}/{name}")
        return paths

    def _search(self, name: str) -> str:
        """The namesake whose folders agree best with those in `name`."""
        tried = os.path.normpath(os.path.join(self.folder, name))
        *named_folders, named_file = _comparable_parts(name) or [""]
        namesakes = self._by_stem.get(_stem(named_file))
        if not namesakes:
            raise NotFound(tried, "no file has that name")
        # A folder that exists here and lacks the file is not a path from elsewhere.
        from_elsewhere = bool(ABSOLUTE_ON_ANY_SYSTEM.match(name)) or not os.path.isdir(os.path.dirname(tried))

        by_agreement = defaultdict(list)
        for path in namesakes:
            *folders, file = _comparable_parts(path[len(self.folder) :])
            agreement = _folders_in_common(folders, named_folders, from_elsewhere)
            if agreement is not None and named_file in (file, _stem(file)):
                by_agreement[agreement].append(path)
        if not by_agreement:
            raise NotFound(tried, f"the nearest file is {namesakes[0]}")

        best = by_agreement[max(by_agreement)]
        if len({os.path.dirname(path) for path in best}) > 1:
            raise NotFound(tried, f"it could be {best[0]} or {best[-1]}; add its folder to the name")
        return min(best, key=_extension_rank)


def _folders_in_common(actual: list[str], named: list[str], from_elsewhere: bool) -> int | None:
    """How many of their last folders two paths share, or None if they cannot be the same file's."""
    if len(actual) < len(named) and not from_elsewhere:
        return None
    depth = min(len(actual), len(named))
    if depth == 0 or actual[-depth:] == named[-depth:]:
        return depth
    if from_elsewhere and len(actual) == 1 and actual[0] in USUAL_FOLDERS:
        return 0  # Gathered into `wavs/` from wherever they were.
    return None


def _comparable_parts(path: str) -> list[str]:
    """A path as Windows and macOS compare it."""
    parts = unicodedata.normalize("NFC", path).lower().split("/")
    return [part for part in parts if part not in ("", ".")]


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if is_audio(name) else name


def _extension_rank(path: str) -> int:
    _, extension = os.path.splitext(path)
    return EXTENSIONS.index(extension.lower())
