"""What a layout must do."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.reading import Reading

FindManifests = Callable[[str, list[str]], list[str]]
ReadManifest = Callable[[str, Reading], Iterable[Clip]]


class Layout(ABC):
    """A way of laying out a corpus: how to recognise its manifests, and how to read one into clips.

        @audiotrain.register("layout", "sessions")
        class Sessions(audiotrain.Layout):
            def manifests(self, folder, names):
                return [name for name in names if name.endswith(".session")]

            def read(self, path, reading):
                for line in reading.lines(path):
                    if line:
                        file, speaker, text = line.split(" ", 2)
                        yield audiotrain.Clip(file, text, speaker)

    A registered layout is made with no arguments, and is tried before the built-in ones. `datasource.layout=KIND`
    forces it. It only passes on what the manifests claim: the audit then opens the audio, and reports files that are
    missing or damaged. It must not write to the corpus, and its module should not import torch, which `check` does
    without.
    """

    kind: ClassVar[str]

    def __new__(cls, manifests: FindManifests | None = None, read: ReadManifest | None = None, **keywords: Any) -> Any:
        """`Layout(manifests, read)` makes a layout of two plain functions. A subclass takes its own arguments."""
        return super().__new__(_FromFunctions if cls is Layout else cls)

    @abstractmethod
    def manifests(self, folder: str, names: list[str]) -> list[str]:
        """The manifests of this layout in a folder that holds the files `names`, or none.

        Each is a name or a path, of a file or a subfolder. Every folder of every corpus is offered, so this should be
        quick and claim only what is surely its own. The folders under one that is claimed are not offered.
        """

    @abstractmethod
    def read(self, path: str, reading: Reading) -> Iterable[Clip]:
        """The clips that the manifest at the absolute `path` describes.

        A clip needs only its `path`, which may be a `Path`, and relative to the manifest's folder (or to the manifest,
        if that is a folder). It may also have `text`, `speaker`, `tags`, `split`, `weight`, and `start` and `end` in
        seconds.

        `reading.lines` and `reading.records` open text and JSON in any usual encoding. Report an entry that gives no
        clip with `reading.drop`, and raise `UserError` if the whole manifest is unusable.
        """


def first_named(folder: str, names: list[str], wanted: tuple[str, ...]) -> list[str]:
    """`manifests` for a layout with fixed file names: the first file with one of the `wanted` names, in any case."""
    for name in names:
        if name.lower() in wanted:
            return [os.path.join(folder, name)]
    return []


class _FromFunctions(Layout):
    def __init__(self, manifests: FindManifests, read: ReadManifest) -> None:
        self._manifests = manifests
        self._read = read

    def manifests(self, folder: str, names: list[str]) -> list[str]:
        return self._manifests(folder, names)

    def read(self, path: str, reading: Reading) -> Iterable[Clip]:
        return self._read(path, reading)
