"""Finding the audio file that a table names."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import cached_property
from pathlib import PurePath
from typing import NamedTuple

from audiotrain.audio import EXTENSIONS
from audiotrain.corpus.names import NameIndex, comparable_parts, stem_of
from audiotrain.corpus.walking import is_audio, walk

__all__ = ["Finder", "Match", "NotFound", "Way", "is_audio", "walk"]

USUAL_FOLDERS = ("wavs", "clips", "audio", "wav")
ABSOLUTE_ON_ANY_SYSTEM = re.compile("/|[A-Za-z]:|~")


class NotFound(LookupError):
    """The message gives the near match, where there is one."""

    def __init__(self, tried: str, detail: str) -> None:
        super().__init__(detail)
        self.tried = tried


class Way(Enum):
    """How a name led to a file. All but the first are guesses."""

    IN_PLACE = auto()
    RESPELLED = auto()  # It is in place, in another letter case or as another form of the id.
    MOVED = auto()  # The name has folders above it that are not here.
    DEEPER = auto()  # It lies in a folder that the name leaves out.


class Match(NamedTuple):
    path: str
    way: Way


class _Claims(NamedTuple):
    names: dict[str, set[str]]  # Those of the manifest that lead to each file.
    any_in_place: bool


class Finder:
    """Turns the file names in one manifest into paths."""

    def __init__(
        self, folder: str, from_project_root: bool = False, all_names: Callable[[], Iterable[str]] | None = None
    ) -> None:
        """Paths start at `folder`, the table's. With `from_project_root`, they may start at any folder above.

        `all_names` reads every name in the manifest. It is called only to settle whether a guess is safe.
        """
        self.folder = folder
        usual_folders = [os.path.join(folder, name) for name in USUAL_FOLDERS]
        self._roots = [folder, *filter(os.path.isdir, usual_folders)]
        if from_project_root:
            self._roots += [str(parent) for parent in PurePath(folder).parents]
            self._roots.append(os.getcwd())
        self._all_names = all_names

    def find(self, name: str) -> str:
        """The absolute path for a name, which may lack its extension or come from another machine."""
        return self.match(name).path

    def finds(self, name: str) -> bool:
        return self.nearest(name) is not None

    def match(self, name: str) -> Match:
        """As `find`, with the way that it was found. Raises `NotFound`."""
        name = _with_slashes(name)
        match = self._only_match(name)
        if match is None:
            raise NotFound(self.tried(name), self._why_not(name))
        doubt = self._doubt(name, match)
        if doubt:
            raise NotFound(self.tried(name), f"the nearest file is {match.path}, but {doubt}")
        return match

    def nearest(self, name: str) -> str | None:
        """The one file that fits the name, whatever other rows may say of it."""
        match = self._only_match(_with_slashes(name))
        return match.path if match else None

    def near_match(self, name: str) -> str | None:
        """The file that a name which fits none most likely meant."""
        parts = comparable_parts(_with_slashes(name)) or ("",)
        return self._index.nearest(parts[-1])

    def tried(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.folder, _with_slashes(name)))

    @cached_property
    def _index(self) -> NameIndex:
        """The folder is listed only when a name is not simply there."""
        return NameIndex(self.folder)

    def _only_match(self, name: str) -> Match | None:
        path = self._as_written(name)
        if path:
            return Match(path, Way.IN_PLACE)
        paths, way = self._search(name)
        path = _only_recording(paths, name)
        if path is None:
            return self._from_folder_above(name)
        if way is Way.RESPELLED and os.path.splitext(path)[0].endswith(f"/{name}"):
            way = Way.IN_PLACE  # Only the extension was left out.
        return Match(path, way)

    def _as_written(self, name: str) -> str | None:
        has_extension = is_audio(name)
        spellings = (name,) if has_extension else (name + ".wav", name + ".flac", name)
        for spelling in spellings:
            for root in self._roots:
                path = spelling if spelling[:1] == "/" else f"{root}/{spelling}"
                if not os.path.isfile(path):
                    continue
                # A file with no audio extension serves only where no audio file has that stem.
                if is_audio(path) or not self._index.ending_in(comparable_parts(name)[-1], ()):
                    return os.path.normpath(path)
        return None

    def _search(self, name: str) -> tuple[list[str], Way]:
        """The namesakes whose folders agree best with those in `name`."""
        parts = comparable_parts(name) or ("",)
        folders = parts[:-1]
        file = parts[-1]
        here = self._in_roots(file, folders)
        if here:
            return here, Way.RESPELLED
        deeper = self._index.ending_in(file, folders)
        if deeper:
            return deeper, Way.DEEPER
        if not folders:
            by_id = self._index.with_id(file)
            is_here = bool(by_id) and os.path.dirname(by_id[0]) in self._roots
            return by_id, Way.RESPELLED if is_here else Way.DEEPER

        # A folder that exists here and lacks the file is not a path from elsewhere.
        if not ABSOLUTE_ON_ANY_SYSTEM.match(name) and os.path.isdir(os.path.dirname(self.tried(name))):
            return [], Way.MOVED
        for first in range(1, len(folders)):
            moved = self._index.at(file, folders[first:])
            if moved:
                return moved, Way.MOVED
        return self._in_roots(file, ()), Way.MOVED

    def _in_roots(self, file: str, folders: tuple[str, ...]) -> list[str]:
        places = [folders, *((usual, *folders) for usual in USUAL_FOLDERS)]
        return [path for place in places for path in self._index.at(file, place)]

    def _from_folder_above(self, name: str) -> Match | None:
        """As lists in `filelists/` or `etc/` name the files in `wavs/`."""
        spellings = [name] if "/" in name and is_audio(name) else []
        if self._index.is_empty:
            spellings += [f"{folder}/{name}{'' if is_audio(name) else '.wav'}" for folder in USUAL_FOLDERS]
        for spelling in spellings:
            path = os.path.normpath(os.path.join(self.folder, os.pardir, spelling))
            if os.path.isfile(path):
                return Match(path, Way.MOVED)
        return None

    def _why_not(self, name: str) -> str:
        paths, _ = self._search(name)
        if paths:
            return f"it could be {paths[0]} or {paths[-1]}; give its folder and name exactly"
        if self._index.is_empty and "/" not in name:
            return "the table's folder holds no audio. Give the folder that holds both the table and the audio"
        nearest = self.near_match(name)
        return f"the nearest file is {nearest}" if nearest else "no file has that name"

    def _doubt(self, name: str, match: Match) -> str:
        """Why a guess could give a row another's audio, if it could."""
        if match.way is Way.IN_PLACE:
            return ""
        rival = next((other for other in self._claims.names.get(match.path, ()) if other != name), None)
        if rival:
            return f"the row for {rival} fits it too"
        if match.way is Way.DEEPER and self._claims.any_in_place:
            return "the other rows' files are not in that folder. If it is the one, add its folder to the name"
        return ""

    @cached_property
    def _claims(self) -> _Claims:
        names = defaultdict(set)
        any_in_place = False
        for name in set(map(_with_slashes, self._all_names() if self._all_names else ())):
            match = self._only_match(name)
            if match:
                names[match.path].add(name)
                any_in_place = any_in_place or match.way is Way.IN_PLACE
        return _Claims(names, any_in_place)


def _with_slashes(name: str) -> str:
    return name.replace("\\", "/")


def _only_recording(paths: list[str], name: str) -> str | None:
    """The one that `name` stands for, in the most usual of its formats, or None if they are different recordings."""
    if not paths or os.path.dirname(paths[0]) != os.path.dirname(paths[-1]):
        return None
    stem = stem_of(os.path.basename(name))
    paths = [path for path in paths if stem_of(os.path.basename(path)) == stem] or paths
    if len({stem_of(path) for path in paths}) > 1:
        return None
    return min(paths, key=lambda path: EXTENSIONS.index("." + path.rpartition(".")[2].lower()))
