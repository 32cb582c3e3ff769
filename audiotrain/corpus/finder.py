"""Finding the audio file that a table names."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from audiotrain.audio import EXTENSIONS

USUAL_FOLDERS = ("wavs", "clips", "audio", "wav")


class NotFound(LookupError):
    """The message gives the near match, where there is one."""

    def __init__(self, tried: str, detail: str) -> None:
        super().__init__(detail)
        self.tried = tried


def is_audio(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def walk(root: str) -> Iterator[tuple[str, list[str]]]:
    """Each folder with its file names, sorted, without hidden ones. Links are followed, each folder once."""
    seen, waiting = set(), [root]
    while waiting:
        folder = waiting.pop()
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        files, folders = [], []
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name[0] != "." and entry.name not in ("__MACOSX", "lost+found", "$RECYCLE.BIN"):
                    if entry.is_dir():
                        folders.append(entry.path)
                    else:
                        files.append(entry.name)
        waiting += sorted(folders, reverse=True)
        yield folder, sorted(files)


def _parts(path: str) -> list[str]:
    """A path as Windows and macOS compare it."""
    return [part for part in unicodedata.normalize("NFC", path).lower().split("/") if part not in ("", ".")]


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if is_audio(name) else name


class Finder:
    def __init__(self, folder: str, from_project_root: bool = False) -> None:
        """Paths start at `folder`, the table's. With `from_project_root`, they may start at any folder above."""
        self.folder = folder
        self._starts = [folder]
        self._starts += [path for name in USUAL_FOLDERS if os.path.isdir(path := os.path.join(folder, name))]
        if from_project_root:
            while (above := os.path.dirname(folder)) != folder:
                self._starts.append(folder := above)
            self._starts.append(os.getcwd())

    def find(self, name: str) -> str:
        """The absolute path for a name, which may lack its extension or come from another machine."""
        name = name.replace("\\", "/")
        whole = is_audio(name)
        for spelling in (name,) if whole else (name + ".wav", name + ".flac", name):
            for start in self._starts:
                path = spelling if spelling[:1] == "/" else f"{start}/{spelling}"
                if os.path.isfile(path) and (whole or is_audio(path) or not self._by_stem.get(_parts(name)[-1])):
                    return os.path.normpath(path)
        return self._search(name)

    def finds(self, name: str) -> bool:
        try:
            return bool(self.find(name))
        except NotFound:
            return False

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for folder, names in walk(self.folder):
            for name in filter(is_audio, names):
                stem = unicodedata.normalize("NFC", name).lower().rpartition(".")[0]
                index[stem].append(f"{folder.rstrip('/')}/{name}")
        return index

    def _search(self, name: str) -> str:
        tried = os.path.normpath(os.path.join(self.folder, name))
        *folders, leaf = _parts(name) or [""]
        namesakes = self._by_stem.get(_stem(leaf), [])
        # A folder that exists here and lacks the file is not a path from elsewhere.
        foreign = bool(re.match("/|[A-Za-z]:|~", name)) or not os.path.isdir(os.path.dirname(tried))
        matches = defaultdict(list)
        for path in namesakes:
            *inside, file = _parts(path[len(self.folder) :])
            shared = min(len(inside), len(folders))
            ends_alike = not shared or inside[-shared:] == folders[-shared:]
            if foreign and not ends_alike and len(inside) == 1 and inside[0] in USUAL_FOLDERS:
                shared, ends_alike = 0, True  # Gathered into `wavs/` from wherever they were.
            if ends_alike and (foreign or len(inside) >= len(folders)) and leaf in (file, _stem(file)):
                matches[shared].append(path)
        if not matches:
            raise NotFound(tried, f"the nearest file is {namesakes[0]}" if namesakes else "no file has that name")
        best = matches[max(matches)]
        if len({os.path.dirname(path) for path in best}) > 1:
            raise NotFound(tried, f"it could be {best[0]} or {best[-1]}; add its folder to the name")
        return min(best, key=lambda path: EXTENSIONS.index(os.path.splitext(path)[1].lower()))
