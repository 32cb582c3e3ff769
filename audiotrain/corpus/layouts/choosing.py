"""Recognising the layout at a path, and reading it."""

import os
from typing import NamedTuple

from audiotrain.corpus import first_rules
from audiotrain.corpus.accounting import UNLISTED
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import split_among_words, split_of
from audiotrain.corpus.layouts.base import Layout
from audiotrain.corpus.layouts.folder import Folder, read_tree, split_named_by
from audiotrain.corpus.layouts.other_tables import (
    note_unread_tables,
    note_why_unread,
    possible_tables,
    start_of_paths,
    tables_meant,
    texts_naming_audio,
)
from audiotrain.corpus.layouts.plug_ins import PlugIn
from audiotrain.corpus.layouts.shards import Shards, note_incomplete_sets, read_shards, shards_in
from audiotrain.corpus.layouts.table import Table, read_table, refuse_conflicts
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.speakers import speakers_from_folders
from audiotrain.corpus.walking import Tree, audio_in, is_audio, list_folder, survey, without_generated_audio
from audiotrain.utils import registry
from audiotrain.utils.errors import UserError, listing, suggest

WITHOUT_MANIFESTS = (Folder.kind, Shards.kind)
# The built-in layouts that have manifests, in the order that they are tried.
LAYOUTS: dict[str, Layout] = {
    kind: registry.lookup("layout", kind)() for kind in registry.BUILT_IN["layout"] if kind not in WITHOUT_MANIFESTS
}
KNOWN_BY_FILE_NAME = ("audiocraft", "kaldi", "lhotse")
MANIFESTS_LISTED = 8


class _Manifest(NamedTuple):
    kind: str
    path: str
    is_guessed: bool = False  # A table with no standard name.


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
    if forced_kind in WITHOUT_MANIFESTS:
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
    if path.lower().endswith((".srt", ".vtt", ".textgrid")):
        raise UserError(f"{path} is timed text. Give the recording that it lies beside, or their folder.")
    kind = reading.options.layout or _kind_of_manifest(path, layouts)
    if kind == Shards.kind:
        return kind, read_shards([path], os.path.dirname(path), reading)
    if kind == Folder.kind:
        raise UserError(f"datasource.layout={kind} needs a folder, and {path} is a file.")
    clips = list(layouts[kind].read(path, reading))
    # Its own folder may be a home folder, so only those that it takes audio from are looked through.
    folders = filter(os.path.isdir, sorted({os.path.dirname(clip.path) for clip in clips}))
    _account_for_unlisted([(folder, list_folder(folder)[0]) for folder in folders], clips, reading)
    return kind, clips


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
    return Shards.kind if Shards.manifests(folder, [name]) else Table.kind


def _read_folder(root: str, layouts: dict[str, Layout], reading: Reading) -> tuple[str, list[Clip]]:
    """Read each manifest under a folder. If there is none, read its audio files with their sidecars."""
    tree, unread = survey(root)
    reading.unread |= unread
    if reading.options.first_rules:
        tree = first_rules.visible(tree, root)

    manifests = _find_manifests(tree, layouts)
    forced_kind = reading.options.layout
    if forced_kind in (None, Shards.kind) and not reading.options.first_rules:
        clips = _clips_in_shards(tree, root, manifests, reading)
        if clips is not None:
            return Shards.kind, clips
    if not manifests:
        tree, generated = without_generated_audio(tree)
        reading.unread |= generated
    if not manifests and forced_kind in (None, Table.kind):
        manifests = _other_tables(tree, root, reading)
    if not manifests and forced_kind not in (None, Folder.kind):
        raise UserError(f"{root} holds nothing in the {forced_kind} layout. Leave out datasource.layout.")

    if manifests:
        clips = _read_manifests(manifests, root, layouts, reading)
        _account_for_unlisted(tree, clips, reading)
    else:
        clips = list(read_tree(tree, root, reading))
        speakers_from_folders(clips, [os.path.dirname(clip.path) for clip in clips], root, reading)
    kinds = dict.fromkeys(manifest.kind for manifest in manifests)
    if kinds.keys() <= {Table.kind}:  # The other layouts have many files that they have no need to read.
        were_read = {manifest.path for manifest in manifests}
        unread_tables = [path for path in possible_tables(tree) if path not in were_read]
        if not manifests and not forced_kind and not _mostly_captioned(clips):
            unread_tables += [path for path in texts_naming_audio(tree) if path not in unread_tables]
            note_why_unread(unread_tables, root, reading)
        note_unread_tables(unread_tables, root, reading)
    return " + ".join(kinds) or Folder.kind, clips


def _clips_in_shards(tree: Tree, root: str, manifests: list[_Manifest], reading: Reading) -> list[Clip] | None:
    """None unless they are the corpus. An archive beside as many audio files is only their copy."""
    loose_files = sum(1 for _ in audio_in(tree)) if reading.options.layout is None else 0
    if loose_files and manifests:
        return None
    shards = shards_in(tree, may_need_pyarrow=not loose_files)
    if not shards or any(manifest.kind != Table.kind for manifest in manifests):
        return None
    if loose_files and len(read_shards(shards, root, reading.scratch())) <= loose_files:
        names = listing([os.path.relpath(path, root) for path in shards], MANIFESTS_LISTED)
        reading.note(f"not read: {names}. datasource.layout=shards reads the audio in those, and no other")
        return None
    _account_for_unlisted(tree, [], reading)
    note_incomplete_sets(shards, reading)
    return read_shards(shards, root, reading)


def _find_manifests(tree: Tree, layouts: dict[str, Layout]) -> list[_Manifest]:
    """The first layout to claim a folder has it, with all that lies under it."""
    manifests = []
    claimed = None  # What lies under a folder comes straight after it.
    for folder, names in tree:
        if claimed and folder.startswith(claimed):
            continue
        for kind, layout in layouts.items():
            paths = layout.manifests(folder, names)
            if paths:
                manifests += [_Manifest(kind, path) for path in paths]
                claimed = os.path.join(folder, "")
                break
    return manifests


def _other_tables(tree: Tree, root: str, reading: Reading) -> list[_Manifest]:
    """For audio that has no captions beside it."""
    if reading.options.first_rules or not reading.options.guess.tables or not possible_tables(tree):
        return []
    if _mostly_captioned(list(read_tree(tree, root, reading.scratch()))):
        return []
    paths = tables_meant(tree, root, reading)
    if paths:
        names = listing([os.path.relpath(path, root) for path in paths], MANIFESTS_LISTED)
        reading.note(f"read {names}, whose rows name this audio (datasource.guess.tables=false turns that off)")
    return [_Manifest(Table.kind, path, is_guessed=True) for path in paths]


def _mostly_captioned(clips: list[Clip]) -> bool:
    return sum(clip.captioned for clip in clips) >= len(clips) / 2


def _read_manifests(manifests: list[_Manifest], root: str, layouts: dict[str, Layout], reading: Reading) -> list[Clip]:
    clips: list[Clip] = []
    folders: list[str] = []
    for manifest in manifests:
        split = _split_of_manifest(manifest, root, reading)
        if manifest.is_guessed:
            listed = list(read_table(manifest.path, reading, start_of_paths(manifest.path, root)))
        else:
            listed = list(layouts[manifest.kind].read(manifest.path, reading))
            if manifest.kind == Table.kind:
                refuse_conflicts(manifest.path, listed, reading)
        for clip in listed:
            clip.split = clip.split or split
            clips.append(clip)
        folders += [os.path.dirname(manifest.path)] * (len(clips) - len(folders))

    is_obvious = len(manifests) == 1 and os.path.dirname(manifests[0].path) == root
    if not (is_obvious or manifests[0].is_guessed):
        reading.note("read " + listing([os.path.relpath(one.path, root) for one in manifests], MANIFESTS_LISTED))
    if reading.options.guess.speakers and len(set(folders)) == 1:
        folders = [os.path.dirname(clip.path) for clip in clips]
    speakers_from_folders(clips, folders, root, reading)
    return clips


def _split_of_manifest(manifest: _Manifest, root: str, reading: Reading) -> str:
    """The split that its name stands for, or else that of the nearest folder above it."""
    *folders, name = os.path.relpath(manifest.path, root).split(os.sep)
    split = split_among_words(name) if manifest.is_guessed else split_of(name.partition(".")[0])
    if split and reading.options.guess.splits:
        return split
    return split_named_by([folder.partition(".")[0] for folder in reversed(folders)], reading)


def _account_for_unlisted(tree: Tree, clips: list[Clip], reading: Reading) -> None:
    listed = {clip.path for clip in clips}
    for path in audio_in(tree):
        if path not in listed:
            reading.unread.setdefault(path, UNLISTED)
