"""Where a corpus's tokens lie in the cache. They are checked once, and again only after their files have changed."""

import hashlib
import json
import zlib
from pathlib import Path

import numpy as np

from audiotrain.corpus.audio_info import stamp_of
from audiotrain.utils.cache_store import PLACE, Store, ignore_cache_errors, key_of
from audiotrain.utils.files import write_bytes


def checked_places(store: Store, keys: np.ndarray) -> np.ndarray:
    """As `store.locate`. Damage that leaves a file's times alone is still found, when the entry is read."""
    record = store.folder / f"{hashlib.blake2b(keys.data, digest_size=16).hexdigest()}.checked"
    places = _as_last_checked(record, store)
    if places is not None:
        return places

    stamps = {shard: _stamp(shard) for shard in store.folder.glob("*.index")}  # First, so that no change is missed.
    places = store.locate(keys)
    if len(places) and (places["shard"] >= 0).all():
        used = set(np.unique(places["shard"]).tolist())
        shards = {shard.name: stamps.get(shard) if n in used else "" for n, shard in enumerate(store.shards)}
        header = json.dumps({"shards": shards, "crc": zlib.crc32(places.data)})
        with ignore_cache_errors():
            write_bytes(record, header.encode() + b"\n" + places.tobytes())
    return places


def _as_last_checked(record: Path, store: Store) -> np.ndarray | None:
    """The places are mapped, so that all ranks share them."""
    try:
        with open(record, "rb") as file:
            header = json.loads(file.readline())
            places = np.asarray(np.memmap(file, PLACE, "r", offset=file.tell()))
        stamps = {store.folder / name: stamp for name, stamp in header["shards"].items()}
        is_sound = zlib.crc32(places.data) == header["crc"]
    except (OSError, ValueError, KeyError):
        return None
    if not is_sound or any(stamp not in ("", _stamp(shard)) for shard, stamp in stamps.items()):
        return None
    store.shards = list(stamps)
    return places


def _stamp(shard: Path) -> str:
    return key_of(stamp_of(shard), stamp_of(shard.with_suffix(".data"))).hex()
