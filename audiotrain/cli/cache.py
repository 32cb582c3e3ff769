"""`cache`: list or clear what is cached."""

import argparse
from pathlib import Path

from audiotrain.errors import UserError, suggest

HOLDS = {
    "audit": "audio files checked",
    "codecs": "fitted codecs",
    "phonemes": "transcripts",
    "tokens": "encoded takes",
}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m audiotrain cache", description="List or clear the cache. Clearing costs only time."
    )
    parser.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    parser.add_argument("names", nargs="*", metavar="NAME", help="what to clear, as listed; by default everything")
    parser.add_argument("--path", help="the cache's folder, if it is not the default one")
    args = parser.parse_intermixed_args(argv)

    from audiotrain.cache_store import RECORD, cache_folder, remove

    root = cache_folder(args.path)
    # Only folders that audiotrain makes, whatever else a mistaken --path holds.
    folders = [root / "audit", root / "codecs", root / "demo", root / "phonemes", *sorted(root.glob("tokens/*"))]
    parts = {folder.relative_to(root).as_posix(): folder for folder in folders if folder.is_dir()}
    for name in args.names:
        if not any(name in (part, part.partition("/")[0]) for part in parts):
            raise UserError(f"The cache {root} has no {name}.{suggest(name, parts)}")
    print(f"Cache {root}" + ("" if parts else " is empty."))
    for name, folder in parts.items():
        kind = name.partition("/")[0]
        if args.names and not {name, kind} & set(args.names):
            continue
        line = f"{_size(folder, '*') / 1e6:10,.1f} MB  {name}"
        if kind in HOLDS:
            line += f"  ({HOLDS[kind]}: {_size(folder, '*.index') // RECORD.itemsize:,})"
        if args.action == "clear":
            remove(folder)
            line += "  cleared"
        print(line)


def _size(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern))
