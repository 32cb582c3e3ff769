"""`cache`: list or clear what is cached."""

import argparse

from audiotrain.utils import console


def main(argv: list[str]) -> None:
    args = _parser().parse_intermixed_args(argv)
    from audiotrain.commands.cache import clear_cache, list_cache

    job = clear_cache if args.action == "clear" else list_cache
    listing = job(args.names, args.path)

    console.info(f"Cache {listing.folder}" if listing.parts else f"Cache {listing.folder} is empty.")
    for part in listing.parts:
        line = f"{part.size / 1e6:10,.1f} MB  {part.name}"
        if part.entry_noun:
            line += f"  ({part.entry_noun}: {part.entries:,})"
        if args.action == "clear":
            line += "  cleared"
        console.info(line)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m audiotrain cache", description="List or clear the cache. Clearing costs only time."
    )
    parser.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    parser.add_argument("names", nargs="*", metavar="NAME", help="what to clear, as listed; by default everything")
    parser.add_argument("--path", help="the cache's folder, if it is not the default one")
    return parser
