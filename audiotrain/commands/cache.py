"""Listing and clearing the cache. Clearing costs only time: all that it holds is made again when needed."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from audiotrain.utils.cache_store import RECORD, cache_folder, remove
from audiotrain.utils.destinations import check_cache_part, names_in, without_system_files
from audiotrain.utils.errors import UserError, suggest
from audiotrain.utils.files import StrPath

# Only the folders that audiotrain makes, whatever else a mistaken path holds.
FOLDER_PATTERNS = (
    "alignments",
    "audit",
    "chroma",
    "codecs",
    "conditions",
    "demo",
    "index/*",
    "labels",
    "phonemes",
    "remote/*",
    "tokens/*",
)
# What the entries of each top folder are.
ENTRY_NOUNS = {
    "alignments": "aligned corpora",
    "audit": "audio files checked",
    "chroma": "melodies",
    "codecs": "fitted codecs",
    "conditions": "extracted features",
    "labels": "results of labelling",
    "phonemes": "transcripts",
    "tokens": "encoded variants",
}


class CachePart(NamedTuple):
    name: str  # Its path within the cache, such as "audit" or "tokens/spectral-73b0".
    size: int  # In bytes.
    entries: int
    entry_noun: str | None  # None for a folder of plain files.


class CacheListing(NamedTuple):
    folder: Path
    parts: list[CachePart]


def list_cache(names: Sequence[str] = (), path: StrPath | None = None) -> CacheListing:
    """The named parts of the cache, or all of them. "tokens" names those of every codec."""
    root = cache_folder(path)
    present = _part_names(root)
    for name in names:
        if not any(_is_named(part, [name]) for part in present):
            raise UserError(f"The cache {root} has no {name}.{suggest(name, present)}")
    chosen = [part for part in present if not names or _is_named(part, names)]
    return CacheListing(root, [_measure(root, part) for part in chosen])


def clear_cache(names: Sequence[str] = (), path: StrPath | None = None) -> CacheListing:
    """Delete what `list_cache` lists, once no run is filling it, and return that listing."""
    listing = list_cache(names, path)
    given = listing.folder.parent
    if not listing.folder.is_dir() and (given.is_file() or without_system_files(names_in(given))):
        raise UserError(f"{given} is not a cache, so nothing was cleared. Give the folder that cache.path names.")
    for part in listing.parts:  # All of them first, so that a refusal leaves everything as it is.
        check_cache_part(listing.folder / part.name)
    for part in listing.parts:
        remove(listing.folder / part.name)
    return listing


def _part_names(root: Path) -> list[str]:
    names = []
    for pattern in FOLDER_PATTERNS:
        for folder in sorted(root.glob(pattern)):
            if folder.is_dir():
                names.append(folder.relative_to(root).as_posix())
    return names


def _top_folder(part: str) -> str:
    return part.partition("/")[0]


def _is_named(part: str, names: Sequence[str]) -> bool:
    return part in names or _top_folder(part) in names


def _measure(root: Path, part: str) -> CachePart:
    folder = root / part
    entries = _total_bytes(folder, "*.index") // RECORD.itemsize
    return CachePart(part, _total_bytes(folder, "*"), entries, ENTRY_NOUNS.get(_top_folder(part)))


def _total_bytes(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in folder.rglob(pattern) if path.is_file())
