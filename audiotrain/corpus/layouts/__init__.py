"""One small reader for each way of laying out a corpus, and choosing among them."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import split_of
from audiotrain.corpus.finder import is_audio, walk
from audiotrain.corpus.layouts import audiocraft, commonvoice, folder, kaldi, lhotse, table, vctk
from audiotrain.corpus.reading import Reading
from audiotrain.errors import UserError, suggest


@dataclass(frozen=True)
class Layout:
    # From a folder and its file names: the manifests in it, if it is a corpus or a part of one.
    manifests: Callable[[str, list[str]], list[str]]
    read: Callable[[str, Reading], Iterator[Clip]]


# In the order they are tried.
LAYOUTS = {
    "audiocraft": Layout(audiocraft.manifests, audiocraft.read),
    "kaldi": Layout(kaldi.manifests, kaldi.read),
    "lhotse": Layout(lhotse.manifests, lhotse.read),
    "commonvoice": Layout(commonvoice.manifests, commonvoice.read),
    "table": Layout(table.manifests, table.read),
    "vctk": Layout(vctk.manifests, vctk.read),
}
NAMES = (*LAYOUTS, "folder")


def read_layout(path: str, reading: Reading) -> tuple[str, list[Clip]]:
    """The name of the layout at an absolute path, and its clips as their manifests describe them."""
    forced = reading.options.layout
    if forced not in (None, *NAMES):
        raise UserError(f"There is no layout {forced}.{suggest(str(forced), NAMES)} Layouts: {', '.join(NAMES)}.")
    try:
        if os.path.isdir(path):
            return _read_folder(path, forced, reading)
        if not os.path.exists(path):
            above = os.path.dirname(path)
            near = suggest(os.path.basename(path), os.listdir(above) if os.path.isdir(above) else [])
            raise UserError(f"{path} does not exist.{near} Give a folder of audio, or a table that lists some.")
        if is_audio(path):
            above, name = os.path.split(path)
            return "folder", list(folder.read([(above, os.listdir(above))], above, reading, only=name))
        name = forced or _layout_of_file(path)
        if name not in LAYOUTS:
            raise UserError(f"datasource.layout={name} needs a folder, and {path} is a file.")
        return name, list(LAYOUTS[name].read(path, reading))
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from error


def _layout_of_file(path: str) -> str:
    above, name = os.path.split(path)
    by_name = (kind for kind in ("audiocraft", "kaldi", "lhotse") if LAYOUTS[kind].manifests(above, [name.lower()]))
    return next(by_name, "table")


def _read_folder(root: str, forced: str | None, reading: Reading) -> tuple[str, list[Clip]]:
    """Read each manifest under a folder. Audio in folders without one is read with its sidecars."""
    layouts = {name: layout for name, layout in LAYOUTS.items() if forced in (None, name)}
    tree = list(walk(root))
    found: list[tuple[str, str]] = []
    covered: list[str] = []
    for place, names in tree:
        if not any(place.startswith(above) for above in covered):
            for name, layout in layouts.items():
                if manifests := layout.manifests(place, names):
                    found += [(name, manifest) for manifest in manifests]
                    covered.append(os.path.join(place, ""))
                    break
    if not found:
        if forced not in (None, "folder"):
            raise UserError(f"{root} holds nothing in the {forced} layout. Leave out datasource.layout.")
        return "folder", list(folder.read(tree, root, reading))
    clips: list[Clip] = []
    for name, manifest in found:
        inside = os.path.relpath(manifest, root).split(os.sep)
        split = next(filter(None, (split_of(part.partition(".")[0]) for part in reversed(inside))), "")
        for clip in layouts[name].read(manifest, reading):
            clip.split = clip.split or split
            clips.append(clip)
    if len(found) > 1 or os.path.dirname(found[0][1]) != root:
        reading.note("read " + ", ".join(os.path.relpath(manifest, root) for _, manifest in found[:8]))
    _note_unlisted(tree, clips, reading)
    return " + ".join(dict.fromkeys(name for name, _ in found)), clips


def _note_unlisted(tree: list[tuple[str, list[str]]], clips: list[Clip], reading: Reading) -> None:
    listed = {clip.path for clip in clips}
    paths = (f"{place}/{name}" for place, names in tree for name in names)
    if unlisted := [path for path in paths if path not in listed and is_audio(path)]:
        reading.note(
            f"audio files that no manifest lists are not used: {len(unlisted):,}, such as {unlisted[0]}. "
            "datasource.layout=folder uses every file and ignores manifests"
        )
