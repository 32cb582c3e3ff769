"""`cache`: listing and clearing the cache. Everything in it is computed again when it is needed."""

from collections.abc import Sequence
from pathlib import Path

from audiotrain.utils.cache_store import RECORD, cache_folder, remove
from audiotrain.utils.destinations import check_cache_part, names_in, without_system_files
from audiotrain.utils.errors import UserError, suggest
from audiotrain.utils.files import StrPath

# The folders that audiotrain makes, and what the entries in each are. Nothing else is listed or deleted, so a
# mistaken path does no harm.
PARTS = {
    "alignments": "aligned corpora",
    "audit": "audio files checked",
    "beats": "clips' beats",
    "chroma": "melodies",
    "cleaned": "cleaned clips",
    "codecs": "fitted codecs",
    "conditions": "extracted features",
    "demo": None,
    "index/*": None,
    "labels": "results of labelling",
    "phonemes": "transcripts",
    "remote/*": None,
    "rooms": "clips measured for noise and echo",
    "tokens/*": "encoded variants",
}


def cache_report(names: Sequence[str] = (), path: StrPath | None = None, clear: bool = False) -> list[str]:
    """Describe the named parts of the cache, or all of them, in a line each. "tokens" names those of every codec.

    With `clear`, each part is also deleted, once no run is writing to it.
    """
    root = cache_folder(path)
    parts = {
        folder.relative_to(root).as_posix(): entries
        for pattern, entries in PARTS.items()
        for folder in sorted(root.glob(pattern))
        if folder.is_dir()
    }
    for name in names:
        if not any(_is_named(part, [name]) for part in parts):
            raise UserError(f"The cache {root} has no {name}.{suggest(name, parts)}")
    chosen = [part for part in parts if not names or _is_named(part, names)]
    lines = [_describe(root, part, parts[part]) for part in chosen]
    if clear:
        _clear(root, chosen)
        lines = [f"{line}  cleared" for line in lines]
    return [f"Cache {root}", *lines] if lines else [f"Cache {root} is empty."]


def _clear(root: Path, parts: list[str]) -> None:
    given = root.parent
    if not root.is_dir() and (given.is_file() or without_system_files(names_in(given))):
        raise UserError(f"{given} is not a cache, so nothing was cleared. Give the folder that cache.path names.")
    for part in parts:  # Check all of them first, so that an error leaves everything in place.
        check_cache_part(root / part)
    for part in parts:
        remove(root / part)


def _is_named(part: str, names: Sequence[str]) -> bool:
    return part in names or part.partition("/")[0] in names


def _describe(root: Path, part: str, entries: str | None) -> str:
    def total_bytes(pattern: str) -> int:
        return sum(path.stat().st_size for path in (root / part).rglob(pattern) if path.is_file())

    line = f"{total_bytes('*') / 1e6:10,.1f} MB  {part}"
    return f"{line}  ({entries}: {total_bytes('*.index') // RECORD.itemsize:,})" if entries else line
