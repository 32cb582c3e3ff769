"""Recognising the layout at a path, and reading it."""

import os
from typing import NamedTuple

from audiotrain import registry
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import first_split
from audiotrain.corpus.finder import Tree, is_audio, list_folder, walk
from audiotrain.corpus.layouts.base import Layout
from audiotrain.corpus.layouts.folder import Folder, read_tree
from audiotrain.corpus.layouts.plug_ins import PlugIn
from audiotrain.corpus.reading import Reading
from audiotrain.errors import UserError, suggest

# The built-in layouts that have manifests, in the order that they are tried.
LAYOUTS: dict[str, Layout] = {
    kind: registry.lookup("layout", kind)() for kind in registry.BUILT_IN["layout"] if kind != Folder.kind
}
KNOWN_BY_FILE_NAME = ("audiocraft", "kaldi", "lhotse")
MANIFESTS_LISTED = 8


class _Manifest(NamedTuple):
    kind: str
    path: str


def read_layout(path: str, reading: Reading) -> tuple[str, list[Clip]]:
    """The kind of layout at an absolute path, and its clips as their manifests describe them."""
    layouts = _candidates(reading.options.layout)
    try:
        if os.path.isdir(path):
            return _read_folder(path, layouts, reading)
        return _read_file(path, layouts, reading)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from error


def _candidates(forced_kind: str | None) -> dict[str, Layout]:
    """The layouts to look for manifests with, by kind, in order."""
    if forced_kind is None:
        plug_ins: dict[str, Layout] = {kind: PlugIn(kind) for kind in registry.plug_in_kinds("layout")}
        return plug_ins | LAYOUTS
    if forced_kind == Folder.kind:
        return {}
    if forced_kind in LAYOUTS:
        return {forced_kind: LAYOUTS[forced_kind]}
    return {forced_kind: PlugIn(forced_kind)}


def _read_file(path: str, layouts: dict[str, Layout], reading: Reading) -> tuple[str, list[Clip]]:
    if not os.path.exists(path):
        folder, name = os.path.split(path)
        siblings = os.listdir(folder) if os.path.isdir(folder) else []
        raise UserError(
            f"{path} does not exist.{suggest(name, siblings)} Give a folder of audio, or a table that lists some."
        )
    if is_audio(path):
        return Folder.kind, list(Folder.read(path, reading))
    kind = reading.options.layout or _kind_of_manifest(path, layouts)
    if kind == Folder.kind:
        raise UserError(f"datasource.layout={kind} needs a folder, and {path} is a file.")
    return kind, list(layouts[kind].read(path, reading))


def _kind_of_manifest(path: str, layouts: dict[str, Layout]) -> str:
    """A file that no layout claims is a table, whatever its name."""
    folder, name = os.path.split(path)
    for kind, layout in layouts.items():
        if isinstance(layout, PlugIn):
            names, _ = list_folder(folder)
            if path in layout.manifests(folder, names):
                return kind
        elif kind in KNOWN_BY_FILE_NAME and layout.manifests(folder, [name.lower()]):
            return kind
    return "table"


def _read_folder(root: str, layouts: dict[str, Layout], reading: Reading) -> tuple[str, list[Clip]]:
    """Read each manifest under a folder. If there is none, read its audio files with their sidecars."""
    tree = list(walk(root))
    manifests = _find_manifests(tree, layouts)
    if not manifests:
        forced_kind = reading.options.layout
        if forced_kind not in (None, Folder.kind):
            raise UserError(f"{root} holds nothing in the {forced_kind} layout. Leave out datasource.layout.")
        return Folder.kind, list(read_tree(tree, root, reading))

    clips: list[Clip] = []
    for manifest in manifests:
        split = _split_named_by(os.path.relpath(manifest.path, root))
        for clip in layouts[manifest.kind].read(manifest.path, reading):
            clip.split = clip.split or split
            clips.append(clip)
    _note_manifests(root, manifests, reading)
    _note_unlisted_audio(tree, clips, reading)
    kinds = dict.fromkeys(manifest.kind for manifest in manifests)
    return " + ".join(kinds), clips


def _find_manifests(tree: Tree, layouts: dict[str, Layout]) -> list[_Manifest]:
    """The first layout to claim a folder has it, with all that lies under it."""
    manifests = []
    claimed_prefixes: tuple[str, ...] = ()
    for folder, names in tree:
        if folder.startswith(claimed_prefixes):
            continue
        for kind, layout in layouts.items():
            paths = layout.manifests(folder, names)
            if paths:
                manifests += [_Manifest(kind, path) for path in paths]
                claimed_prefixes += (os.path.join(folder, ""),)
                break
    return manifests


def _split_named_by(relative_path: str) -> str:
    """The split that a manifest's name stands for, or else that of the nearest folder above it."""
    stems = [part.partition(".")[0] for part in relative_path.split(os.sep)]
    return first_split(reversed(stems))


def _note_manifests(root: str, manifests: list[_Manifest], reading: Reading) -> None:
    is_obvious = len(manifests) == 1 and os.path.dirname(manifests[0].path) == root
    if not is_obvious:
        names = [os.path.relpath(manifest.path, root) for manifest in manifests[:MANIFESTS_LISTED]]
        reading.note("read " + ", ".join(names))


def _note_unlisted_audio(tree: Tree, clips: list[Clip], reading: Reading) -> None:
    listed = {clip.path for clip in clips}
    paths = (f"{folder}/{name}" for folder, names in tree for name in names)
    unlisted = [path for path in paths if path not in listed and is_audio(path)]
    if unlisted:
        reading.note(
            f"audio files that no manifest lists are not used: {len(unlisted):,}, such as {unlisted[0]}. "
            "datasource.layout=folder uses every file and ignores manifests"
        )
