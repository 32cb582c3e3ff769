"""The audio files under a folder, indexed by every name that a table may know them by."""

import difflib
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from audiotrain.corpus.walking import is_audio, walk

SLOW_SEARCHES = 5  # Each compares one name with all the others.
NUMBER = re.compile(r"0*([0-9]+?)(?:\.0)?")  # A spreadsheet drops the zeros of 007, and pandas writes 7.0.
# How downloaders name the clip of a video: Y<id>, <id>_30_40, [<id>]-[30-40], or Title [<id>].
DECORATED_IDS = (
    re.compile(r"y(.{11})"),
    re.compile(r"y?(.{11})(?:[-_]\d+(?:\.\d+)?){1,2}"),
    re.compile(r".*?\[(.{11})\].*"),
)
SEPARATORS_AND_ZEROS = re.compile(r"[\W_]|(?<!\d)0+(?=\d)")

Folders = tuple[str, ...]
Index = dict[tuple[str, Folders], list[str]]


class _File(NamedTuple):
    path: str
    folders: Folders  # Below the root, as compared.
    name: str  # As compared.


class NameIndex:
    """Names are those of `comparable_parts`. Each lookup takes constant time, and gives paths in the order walked."""

    def __init__(self, root: str) -> None:
        self._files: list[_File] = []
        for folder, names in walk(root):
            folders = comparable_parts(folder[len(root) :])
            for name in filter(is_audio, names):
                self._files.append(_File(os.path.join(folder, name), folders, comparable(name)))
        self._by_ending: dict[int, Index] = {}
        self._slow_searches = 0

    @property
    def is_empty(self) -> bool:
        return not self._files

    def at(self, name: str, folders: Folders) -> list[str]:
        """The files of that name or stem, in exactly those folders."""
        return self._by_place.get((name, folders), [])

    def ending_in(self, name: str, folders: Folders) -> list[str]:
        """Those whose last folders are these. With none, they are all of its namesakes."""
        depth = len(folders)
        if depth not in self._by_ending:
            self._by_ending[depth] = self._index(depth)
        return self._by_ending[depth].get((name, folders), [])

    def with_id(self, name: str) -> list[str]:
        """The files whose names are an id, written another way."""
        return self._by_id.get(_plain_number(name), [])

    def nearest(self, name: str) -> str | None:
        """The file that a name which fits none most likely meant."""
        stem = stem_of(name)
        alike = self.ending_in(stem, ()) or self._by_outline.get(_outline(stem))
        if alike:
            return alike[0]
        if self._slow_searches >= SLOW_SEARCHES:
            return None
        self._slow_searches += 1
        with_affix = re.compile(rf"(?<![^\W_]){re.escape(stem)}(?![^\W_])")  # As a0001 is in arctic_a0001_mic1.
        longer = next((file.path for file in self._files if stem and with_affix.search(stem_of(file.name))), None)
        if longer:
            return longer
        close = difflib.get_close_matches(_outline(stem), self._by_outline, n=1, cutoff=0.75)
        return self._by_outline[close[0]][0] if close else None

    @cached_property
    def _by_place(self) -> Index:
        return self._index(depth=None)

    def _index(self, depth: int | None) -> Index:
        index = defaultdict(list)
        for file in self._files:
            folders = file.folders if depth is None else file.folders[max(len(file.folders) - depth, 0) :]
            index[file.name, folders].append(file.path)
            index[stem_of(file.name), folders].append(file.path)
        return index

    @cached_property
    def _by_id(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for file in self._files:
            for identifier in set(_ids_in(stem_of(file.name))):
                index[identifier].append(file.path)
        return index

    @cached_property
    def _by_outline(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for file in self._files:
            index[_outline(stem_of(file.name))].append(file.path)
        return index


def comparable_parts(path: str) -> tuple[str, ...]:
    """A path as Windows and macOS compare it."""
    return tuple(part for part in comparable(path).split("/") if part not in ("", "."))


def stem_of(name: str) -> str:
    return name.rpartition(".")[0] if is_audio(name) else name


def comparable(text: str) -> str:
    return unicodedata.normalize("NFC", text).lower()


def _ids_in(stem: str) -> Iterator[str]:
    if NUMBER.fullmatch(stem):
        yield _plain_number(stem)
    for pattern in DECORATED_IDS:
        match = pattern.fullmatch(stem)
        if match:
            yield match[1]


def _plain_number(name: str) -> str:
    number = NUMBER.fullmatch(name)
    return number[1] if number else name


def _outline(stem: str) -> str:
    """Without accents, separators or leading zeros."""
    return SEPARATORS_AND_ZEROS.sub("", unicodedata.normalize("NFKD", stem))
