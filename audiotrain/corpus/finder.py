"""Finding the audio file that a manifest names, when the name may lack its extension or come from another machine."""

import difflib
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import cached_property
from pathlib import PurePath
from typing import Any, NamedTuple

from audiotrain.audio import EXTENSIONS
from audiotrain.corpus import grouped
from audiotrain.corpus.delimited import SEPARATORS, unguarded
from audiotrain.corpus.walking import folded, is_audio, stem_of, walk

USUAL_FOLDERS = ("wavs", "clips", "audio", "wav")
ABSOLUTE_ON_ANY_SYSTEM = re.compile("/|[A-Za-z]:|~")
MAX_SLOW_SEARCHES = 5  # Each compares one name with all the others.
NUMERIC_ID = re.compile(r"0*([0-9]+?)(?:\.0)?")  # A spreadsheet drops the zeros of 007, and pandas writes 7.0.
# How downloaders name the clip of a video: Y<id>, <id>_30_40, [<id>]-[30-40], or Title [<id>].
VIDEO_IDS = (r"y(.{11})", r"y?(.{11})(?:[-_]\d+(?:\.\d+)?){1,2}", r".*?\[(.{11})\].*")
IDS = (NUMERIC_ID, *map(re.compile, VIDEO_IDS))
SEPARATORS_AND_ZEROS = re.compile(r"[\W_]|(?<!\d)0+(?=\d)")

Folders = tuple[str, ...]


class MatchKind(Enum):
    """How a name led to a file. All but the first are guesses."""

    EXACT = auto()
    RESPELLED = auto()  # The file is in the named folder, in another letter case or as another form of the id.
    MOVED = auto()  # The name has leading folders that are not here.
    DEEPER = auto()  # The file is in a subfolder that the name leaves out.


class Match(NamedTuple):
    path: str
    kind: MatchKind


class Finder:
    """Turns the file names of one manifest into absolute paths.

    Names start at `folder`. With `from_project_root`, they may also start at a folder above it or the working folder.
    """

    def __init__(self, folder: str, from_project_root: bool = False) -> None:
        self.folder = folder
        self.from_project_root = from_project_root
        self._roots = [folder, *filter(os.path.isdir, (os.path.join(folder, name) for name in USUAL_FOLDERS))]
        if from_project_root:
            self._roots += [*map(str, PurePath(folder).parents), os.getcwd()]

    def match(self, name: str) -> Match | None:
        """The one file that fits a name, whatever the manifest's other rows claim."""
        name = _with_slashes(name)
        if path := self._as_written(name):
            return Match(path, MatchKind.EXACT)
        paths, kind = self._search(name)
        path = _only_recording(paths, name)
        if path is None:
            return self._from_folder_above(name)
        only_lacks_extension = kind is MatchKind.RESPELLED and os.path.splitext(path)[0].endswith(f"/{name}")
        return Match(path, MatchKind.EXACT if only_lacks_extension else kind)

    def match_all(self, names: Iterable[str], check_guesses: bool = True) -> dict[str, Match | str]:
        """The match for each of a manifest's names, or the reason why it has none.

        `check_guesses` rejects a guess that could give one row the audio of another.
        """
        results = {name: self.match(name) or self._why_missing(name) for name in dict.fromkeys(names)}
        matches = {name: match for name, match in results.items() if isinstance(match, Match)}
        guesses = {name: match for name, match in matches.items() if match.kind is not MatchKind.EXACT}
        if not (guesses and check_guesses):
            return results
        names_by_path = grouped(matches, lambda name: matches[name].path)
        for name, guess in guesses.items():
            rivals = map(_with_slashes, names_by_path[guess.path])
            if rival := next((other for other in rivals if other != _with_slashes(name)), None):
                results[name] = f"the nearest file is {guess.path}, but the row for {rival} fits it too"
            elif guess.kind is MatchKind.DEEPER and len(guesses) < len(matches):
                results[name] = (
                    f"the nearest file is {guess.path}, but the other rows' files are not in that folder. "
                    "If it is the right file, add its folder to the name"
                )
        return results

    def names_audio(self, cell: str) -> bool:
        """True if a table's cell looks like the name of an audio file."""
        cell = unguarded(cell)
        # An extension proves nothing if the cell is a whole row that the wrong separator left in one piece.
        if is_audio(cell) and not any(separator in cell for separator in SEPARATORS):
            return True
        return bool(cell and self.match(cell))

    def near_match(self, name: str) -> str | None:
        """The file that a name which matches nothing most likely meant."""
        return self._files.nearest(stem_of(_parts(name)[-1]))

    def path_tried(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.folder, _with_slashes(name)))

    @cached_property
    def _files(self) -> "_FileIndex":
        """The folder is listed only if some name is not there as written."""
        return _FileIndex(self.folder)

    def _as_written(self, name: str) -> str | None:
        for spelling in (name,) if is_audio(name) else (name + ".wav", name + ".flac", name):
            for root in self._roots:
                path = spelling if spelling[:1] == "/" else f"{root}/{spelling}"
                # A file without an audio extension is used only if no audio file has that stem.
                if os.path.isfile(path) and (is_audio(path) or not self._files.ending_in(_parts(name)[-1], ())):
                    return os.path.normpath(path)
        return None

    def _search(self, name: str) -> tuple[list[str], MatchKind]:
        """The files of that name whose folders agree best with the name's."""
        parts = _parts(name)
        folders, file = parts[:-1], parts[-1]
        if here := self._in_roots(file, folders):
            return here, MatchKind.RESPELLED
        if deeper := self._files.ending_in(file, folders):
            return deeper, MatchKind.DEEPER
        if not folders:
            by_id = self._files.with_id(file)
            is_here = bool(by_id) and os.path.dirname(by_id[0]) in self._roots
            return by_id, MatchKind.RESPELLED if is_here else MatchKind.DEEPER
        # If the named folder exists here and lacks the file, the path is not from another machine.
        if not ABSOLUTE_ON_ANY_SYSTEM.match(name) and os.path.isdir(os.path.dirname(self.path_tried(name))):
            return [], MatchKind.MOVED
        for first in range(1, len(folders)):
            if moved := self._files.at(file, folders[first:]):
                return moved, MatchKind.MOVED
        return self._in_roots(file, ()), MatchKind.MOVED

    def _in_roots(self, file: str, folders: Folders) -> list[str]:
        candidates = [folders, *((usual, *folders) for usual in USUAL_FOLDERS)]
        return [path for candidate in candidates for path in self._files.at(file, candidate)]

    def _from_folder_above(self, name: str) -> Match | None:
        """Lists in `filelists/` or `etc/` name the files in a sibling `wavs/`."""
        spellings = [name] if "/" in name and is_audio(name) else []
        if self._files.is_empty:
            spellings += [f"{folder}/{name}{'' if is_audio(name) else '.wav'}" for folder in USUAL_FOLDERS]
        paths = (os.path.normpath(os.path.join(self.folder, os.pardir, spelling)) for spelling in spellings)
        return next((Match(path, MatchKind.MOVED) for path in paths if os.path.isfile(path)), None)

    def _why_missing(self, name: str) -> str:
        name = _with_slashes(name)
        paths, _ = self._search(name)
        if paths:
            return f"it could be {paths[0]} or {paths[-1]}; give its folder and name exactly"
        if self._files.is_empty and "/" not in name:
            return "the table's folder holds no audio. Give the folder that holds both the table and the audio"
        nearest = self.near_match(name)
        return f"the nearest file is {nearest}" if nearest else "no file has that name"


class _FileIndex:
    """The audio files under a folder, by every `folded` name that a manifest may use. Lookups take constant time."""

    def __init__(self, root: str) -> None:
        self._files: list[tuple[str, Folders, str]] = []  # Each path, with its folded folders below the root and name.
        for folder, names in walk(root):
            folders = tuple(filter(None, folded(folder[len(root) :]).split("/")))
            self._files += [(os.path.join(folder, name), folders, folded(name)) for name in names if is_audio(name)]
        self.is_empty = not self._files
        self._indexes: dict[object, dict[Any, list[str]]] = {}
        self._slow_searches = 0

    def at(self, name: str, folders: Folders) -> list[str]:
        """The files of that name or stem in exactly those folders."""
        index = self._index("exact", lambda folders, name: [(name, folders), (stem_of(name), folders)])
        return index.get((name, folders), [])

    def ending_in(self, name: str, last_folders: Folders) -> list[str]:
        """The files of that name or stem whose path ends in those folders, which may be none."""
        depth = len(last_folders)

        def keys(folders: Folders, name: str) -> list[tuple[str, Folders]]:
            ending = folders[max(len(folders) - depth, 0) :]
            return [(name, ending), (stem_of(name), ending)]

        return self._index(depth, keys).get((name, last_folders), [])

    def with_id(self, name: str) -> list[str]:
        """The files whose name is that id, written another way."""
        number = NUMERIC_ID.fullmatch(name)
        index = self._index("id", lambda _, name: {hit[1] for form in IDS if (hit := form.fullmatch(stem_of(name)))})
        return index.get(number[1] if number else name, [])

    def nearest(self, stem: str) -> str | None:
        by_outline = self._index("outline", lambda _, name: [_outline(stem_of(name))])
        if alike := self.ending_in(stem, ()) or by_outline.get(_outline(stem)):
            return alike[0]
        if self._slow_searches >= MAX_SLOW_SEARCHES:
            return None
        self._slow_searches += 1
        as_word = re.compile(rf"(?<![^\W_]){re.escape(stem)}(?![^\W_])")  # As a0001 is in arctic_a0001_mic1.
        for path, _, name in self._files:
            if stem and as_word.search(stem_of(name)):
                return path
        close = difflib.get_close_matches(_outline(stem), by_outline, n=1, cutoff=0.75)
        return by_outline[close[0]][0] if close else None

    def _index(self, kind: object, keys_of: Callable[[Folders, str], Iterable[Any]]) -> dict[Any, list[str]]:
        """The paths by key, in the order walked. Each `kind` of index is built on its first use."""
        if kind not in self._indexes:
            index = self._indexes[kind] = defaultdict(list)
            for path, folders, name in self._files:
                for key in keys_of(folders, name):
                    index[key].append(path)
        return self._indexes[kind]


def _with_slashes(name: str) -> str:
    return name.replace("\\", "/")


def _parts(name: str) -> tuple[str, ...]:
    """The folded folders and file name in a manifest's name. There is always a file name, though it may be empty."""
    return tuple(part for part in folded(_with_slashes(name)).split("/") if part not in ("", ".")) or ("",)


def _outline(stem: str) -> str:
    """A stem without accents, separators or leading zeros."""
    return SEPARATORS_AND_ZEROS.sub("", unicodedata.normalize("NFKD", stem))


def _only_recording(paths: list[str], name: str) -> str | None:
    """The path in the most usual format, if all the paths are one recording. Otherwise None."""
    if not paths or os.path.dirname(paths[0]) != os.path.dirname(paths[-1]):
        return None
    stem = stem_of(os.path.basename(name))
    paths = [path for path in paths if stem_of(os.path.basename(path)) == stem] or paths
    if len({stem_of(path) for path in paths}) > 1:
        return None
    return min(paths, key=lambda path: EXTENSIONS.index("." + path.rpartition(".")[2].lower()))
