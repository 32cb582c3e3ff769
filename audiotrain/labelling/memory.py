"""What a model made of some audio, kept in the cache as soon as it is made, so that a killed job carries on."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from audiotrain.corpus.facts import stamp_of
from audiotrain.utils.cache_store import Store, key_of

METHOD = 2  # Raise it when labelling changes any result.

Item = TypeVar("Item")


def identity_of_model(name: str) -> object:
    """Its hub name, or the state of its folder, whose weights may be trained further."""
    folder = Path(name).expanduser().absolute()
    return [stamp_of(file) for file in sorted(folder.iterdir())] if folder.is_dir() else name


def once_each(
    items: Sequence[Item],
    identity: Callable[[Item], object],
    work: Callable[[list[Item]], Iterator[list[Any]]],
    cache: Path,
) -> list[Any]:
    """Each item's result, as plain data. `work` gets the items that have none yet, and yields theirs in batches."""
    store = Store(cache / "labels")
    keys = [key_of(METHOD, identity(item)) for item in items]
    places = store.locate(keys)
    results = {key: bytes(store.read(place)) for key, place in zip(keys, places, strict=True) if place["shard"] >= 0}

    missing = {key: item for key, item in zip(keys, items, strict=True) if key not in results}
    if missing:
        waiting = iter(missing)
        with store.appending() as put:
            for batch in work(list(missing.values())):
                entries = {next(waiting): json.dumps(result).encode() for result in batch}
                put(entries)
                results |= entries
    return [json.loads(results[key]) for key in keys]
