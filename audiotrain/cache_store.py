"""An append-only store of byte strings by key: the ground under every cache.

Each writer appends to a shard of its own, so processes never collide and a kill costs one write at most.
A shard is `NAME.data`, the values end to end, and `NAME.index`, one `RECORD` for each.
"""

import hashlib
import mmap
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from audiotrain import console
from audiotrain.files import writing

FORMAT = 1
RECORD = np.dtype([("key", "S16"), ("offset", "<i8"), ("size", "<i8"), ("crc", "<u4")])
PLACE = np.dtype([("shard", "<i4"), ("offset", "<i8"), ("size", "<i8"), ("crc", "<u4")])
MISSING, DAMAGED = -1, -2


def cache_folder(path: str | os.PathLike[str] | None = None) -> Path:
    """Where this format of the cache lives, under `path` or the user's cache folder."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "audiotrain"
    return Path(path or os.environ.get("AUDIOTRAIN_CACHE") or home).expanduser().absolute() / f"v{FORMAT}"


def key_of(*parts: object) -> bytes:
    """A key for plain values: strings, bytes, numbers, and lists of them."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).digest()


@contextmanager
def locked(folder: Path, slot: int = 0, quietly: bool = False) -> Iterator[None]:
    """Wait for any other process that is filling this slot of a folder. A killed one lets go at once."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / f".lock{slot or ''}")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            if not quietly:
                console.note(f"waiting for another run that is filling {folder}.")
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def remove(folder: Path) -> None:
    """Delete a folder, once no rank of any run is filling it."""
    with ExitStack() as held:
        for slot in sorted({0, *(int(path.name.removeprefix(".lock")) for path in folder.glob(".lock[0-9]*"))}):
            held.enter_context(locked(folder, slot))
        with writing(folder):
            shutil.rmtree(folder)


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._shards: list[Path] = []
        self._maps: dict[int, memoryview] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_maps": {}}  # A loader worker maps the files again.

    def locate(self, keys: Sequence[bytes] | np.ndarray) -> np.ndarray:
        """A `PLACE` for each key, checked against its checksum; `shard` is MISSING or DAMAGED where unusable.

        Places hold until the next call.
        """
        self._shards, self._maps = sorted(self.folder.glob("*.index")), {}
        places = np.zeros(len(keys), PLACE)
        places["shard"] = MISSING
        wanted = np.array(keys, "S16")
        order = np.argsort(wanted)
        wanted = wanted[order]
        for shard, index in enumerate(self._shards):  # Oldest first, so that a rebuilt entry wins.
            records = np.fromfile(index, RECORD, index.stat().st_size // RECORD.itemsize)
            if len(records):
                records = records[np.argsort(records["key"], kind="stable")]
                nearest = records[np.searchsorted(records["key"], wanted, "right") - 1]
                found = nearest["key"] == wanted
                places["shard"][order[found]] = shard
                for field in ("offset", "size", "crc"):
                    places[field][order[found]] = nearest[field][found]
        for start in range(0, len(places), 4096):
            for row, (shard, offset, size, crc) in enumerate(places[start : start + 4096].tolist(), start):
                if shard >= 0 and zlib.crc32(self._map(shard)[offset : offset + size]) != crc:
                    places["shard"][row] = DAMAGED
        return places

    def read(self, place: Any) -> memoryview:
        """The value at a place, mapped from disk without a copy."""
        shard, offset, size, _ = place
        return self._map(shard)[offset : offset + size]

    @contextmanager
    def appending(self) -> Iterator[Callable[[Mapping[bytes, bytes | bytearray]], None]]:
        """Yield `put(entries)`. They appear together, and outlive this process as soon as `put` returns."""
        name = self.folder / f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}"
        with writing(self.folder), ExitStack() as files:
            self.folder.mkdir(parents=True, exist_ok=True)
            data = files.enter_context(open(name.with_suffix(".data"), "xb"))
            index = files.enter_context(open(name.with_suffix(".index"), "xb"))

            def put(entries: Mapping[bytes, bytes | bytearray]) -> None:
                records = []
                for key, value in entries.items():
                    records.append((key, data.tell(), len(value), zlib.crc32(value)))
                    data.write(value)
                data.flush()  # Before the records, so that none points at nothing.
                index.write(np.array(records, RECORD).tobytes())
                index.flush()

            yield put

    def _map(self, shard: int) -> memoryview:
        if shard not in self._maps:
            try:
                with open(self._shards[shard].with_suffix(".data"), "rb") as file:
                    self._maps[shard] = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            except (FileNotFoundError, ValueError):  # Gone or empty: its entries fail their checksums.
                self._maps[shard] = memoryview(b"")
        return self._maps[shard]
