"""Where a corpus's tokens lie in the cache. They are checked once, and again only after their files have changed."""

import hashlib
import json
from pathlib import Path

import numpy as np

from audiotrain.cache_store import PLACE, Store, key_of
from audiotrain.corpus.facts import stamp_of


def checked_places(store: Store, keys: np.ndarray, cache: Path) -> np.ndarray:
    """As `store.locate`. Damage that leaves a file's times alone is still found, when the entry is read."""
    checked = Store(cache / "index" / "tokens")
    key = key_of(str(store.folder), hashlib.blake2b(keys.data).digest())
    places = _as_last_checked(checked, key, store)
    if places is not None:
        return places

    stamps = {shard: _stamp(shard) for shard in store.folder.glob("*.index")}  # First, so that no change is missed.
    places = store.locate(keys)
    if len(places) and (places["shard"] >= 0).all():
        used = set(np.unique(places["shard"]).tolist())
        shards = [(shard.name, stamps.get(shard) if n in used else "") for n, shard in enumerate(store.shards)]
        with checked.appending() as put:
            put({key: places.tobytes(), key_of(key, "shards"): json.dumps(shards).encode()})
    return places


def _as_last_checked(checked: Store, key: bytes, store: Store) -> np.ndarray | None:
    listed = checked.get(key_of(key, "shards"))
    if listed is None:
        return None
    stamps = {store.folder / name: stamp for name, stamp in json.loads(bytes(listed))}
    if any(stamp not in ("", _stamp(shard)) for shard, stamp in stamps.items()):
        return None
    places = checked.get(key)
    if places is None:
        return None
    store.shards = list(stamps)
    return np.frombuffer(places, PLACE)


def _stamp(shard: Path) -> str:
    return key_of(stamp_of(shard), stamp_of(shard.with_suffix(".data"))).hex()
