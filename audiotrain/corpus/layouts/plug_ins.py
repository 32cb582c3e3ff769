"""Holding a plug-in's layout to what the built-in ones deliver: absolute paths, clean text and sound numbers."""

import os
from collections.abc import Iterable, Iterator, Mapping

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import BadField, clean, clean_record, parse_number, parse_split
from audiotrain.corpus.layouts.base import Layout
from audiotrain.corpus.reading import Reading
from audiotrain.utils import registry
from audiotrain.utils.errors import UserError


class PlugIn(Layout):
    """Wraps the layout that is registered as `kind`."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._layout: Layout = registry.lookup("layout", kind)()

    def manifests(self, folder: str, names: list[str]) -> list[str]:
        manifests = self._layout.manifests(folder, list(names)) or []
        if not isinstance(manifests, Iterable) or isinstance(manifests, str):
            raise UserError(f"The layout {self._kind} gave {manifests!r} as its manifests. Return a list of names.")
        return [self._absolute(folder, manifest) for manifest in manifests]

    def read(self, path: str, reading: Reading) -> Iterator[Clip]:
        clips = self._layout.read(path, reading)
        if not isinstance(clips, Iterable):
            raise UserError(f"The layout {self._kind} gave {clips!r} for {path}. Its read must yield clips.")
        folder = path if os.path.isdir(path) else os.path.dirname(path)
        for number, clip in enumerate(clips, 1):
            try:
                yield self._checked(clip, folder)
            except BadField as error:
                reading.drop(path, "bad row", f"clip {number}: {error}")

    def _checked(self, clip: object, folder: str) -> Clip:
        """A copy, in the types that the rest relies on. Raises `BadField` for a value that the manifest got wrong."""
        if not isinstance(clip, Clip):
            raise UserError(f"The layout {self._kind} gave {clip!r} as a clip. Yield audiotrain.Clip(path, text).")
        if not isinstance(clip.tags, Mapping):
            raise UserError(f"The layout {self._kind} gave {clip.tags!r} as a clip's tags. Give a dict of them.")
        return Clip(
            path=self._absolute(folder, clip.path),
            text=clean(clip.text),
            speaker=clean(clip.speaker),
            tags={name: value for name, value in clean_record(clip.tags).items() if value},
            split=parse_split(clean(clip.split)) if clip.split else "",
            weight=parse_number("weight", str(clip.weight)),
            start=parse_number("start", str(clip.start)),
            end=None if clip.end is None else parse_number("end", str(clip.end)),
            duration=parse_number("duration", str(clip.duration)),
            sample_rate=round(parse_number("sample_rate", str(clip.sample_rate))),
        )

    def _absolute(self, folder: str, path: object) -> str:
        if not isinstance(path, str | os.PathLike):
            raise UserError(f"The layout {self._kind} gave {path!r} as a path. Give a string or a Path.")
        return os.path.abspath(os.path.join(folder, path))
