"""An append-only store of byte strings by key, on which every cache is built.

Each writer appends to a shard of its own, so processes never collide and a kill costs one write at most.
A shard is `NAME.data`, the values end to end, and `NAME.index`, one `RECORD` for each.
"""

import hashlib
import inspect
import mmap
import os
import tempfile
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from audiotrain.utils import console
from audiotrain.utils.destinations import LOCK, MIRROR_MARK, SHARD, check_cache_part
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import StrPath, create, delete, make_folder, touch, writing

FORMAT = 1
RECORD = np.dtype([("key", "S16"), ("offset", "<i8"), ("size", "<i8"), ("crc", "<u4")])
PLACE = np.dtype([("shard", "<i4"), ("offset", "<i8"), ("size", "<i8"), ("crc", "<u4")])
# A place is the location of one value. These are the `shard` of a place that cannot be read.
MISSING = -1
DAMAGED = -2
PLACES_AT_ONCE = 4096  # Tuples are faster to walk than an array's rows, but too large to make for every place.
BYTES_AT_ONCE = 1 << 20

Entries = Mapping[bytes, bytes | bytearray]


def cache_folder(path: StrPath | None = None) -> Path:
    """Where this format of the cache lives: under `path`, else AUDIOTRAIN_CACHE, else the user's cache folder."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    root = path or os.environ.get("AUDIOTRAIN_CACHE") or user_cache / "audiotrain"
    return Path(root).expanduser().absolute() / f"v{FORMAT}"


def key_of(*parts: object) -> bytes:
    """A key for plain values: strings, bytes, numbers, and lists of them."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).digest()


def plug_in_code(plug_in: object) -> str:
    """A digest of the code behind a user's object or function, so that an edit makes new keys. Built-ins have none.

    It covers the functions, classes and plain constants of the same package that the code names. Bytecode is read, and
    not source, because a class from a notebook has no file.
    """
    root = plug_in.func if isinstance(plug_in, partial) else plug_in
    root = root if isinstance(root, FunctionType) else type(root)
    package = root.__module__.partition(".")[0]
    if package == "audiotrain":
        return ""
    parts: list[object] = []
    seen = set()
    waiting: list[tuple[Any, dict[str, Any]]] = [(root, {})]  # Each item, with the globals that its names refer to.
    while waiting:
        item, names = waiting.pop()
        if isinstance(item, str | int | float | tuple):
            parts.append([value for value in (item if isinstance(item, tuple) else [item]) if np.isscalar(value)])
        elif isinstance(item, CodeType):
            parts.append([item.co_code, item.co_names])
            waiting += [(value, names) for value in (*item.co_consts, *map(names.get, item.co_names))]
        elif isinstance(item, FunctionType | classmethod | staticmethod | type):
            item = item if isinstance(item, type) else inspect.unwrap(item)  # type: ignore[arg-type]
            if id(item) in seen or str(item.__module__).partition(".")[0] != package:
                continue
            seen.add(id(item))
            if isinstance(item, FunctionType):
                waiting += [(item.__code__, item.__globals__), (item.__defaults__, {})]
            elif isinstance(item, type):
                members = sorted(vars(item).items())
                own = [value for name, value in members if not name.startswith("__") or callable(value)]
                waiting += [(value, {}) for value in (*own, *item.__bases__)]
    return key_of(parts).hex()


@contextmanager
def locked(folder: Path, slot: int = 0, quietly: bool = False) -> Iterator[None]:
    """Wait for any other process that is filling this slot of a folder. A killed process releases its lock at once."""
    lock_name = f".lock{slot}" if slot else ".lock"
    make_folder(folder)
    with writing(folder):
        lock = FileLock(folder / lock_name)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            if not quietly:
                console.warn(f"waiting for another run that is filling {folder}.")
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def compiling_folder(module_file: str) -> Path:
    """The folder to lock while numba compiles a module. Its cache is beside the code, if that can be written to.

    Two processes that compile at once damage that cache, and every later use then crashes.
    """
    beside_code = Path(module_file).with_name("__pycache__")
    if os.access(beside_code if beside_code.exists() else beside_code.parent, os.W_OK):
        return beside_code
    return Path(tempfile.gettempdir(), f"audiotrain-{key_of(os.path.expanduser('~')).hex()}")


@contextmanager
def ignore_cache_errors() -> Iterator[None]:
    """Turn a failed write into a warning, for entries that only save time. A filled cache may be shared read-only."""
    try:
        yield
    except UserError as error:
        cause = getattr(error.__cause__, "strerror", None) or error
        console.warn_once(f"the cache cannot be written to ({cause}), so every start repeats some work.")


def remove(folder: Path) -> None:
    """Delete a part of the cache, once no rank of any run is filling it."""
    check_cache_part(folder)
    numbered_slots = {int(path.name.removeprefix(".lock")) for path in folder.glob(".lock[0-9]*")}
    with ExitStack() as locks:
        for slot in sorted({0} | numbered_slots):
            locks.enter_context(locked(folder, slot))
        held = [path for path in folder.iterdir() if LOCK.fullmatch(path.name)]
        contents = set(folder.rglob("*")) - set(held)
        for path in sorted(contents, key=lambda path: (path.name != MIRROR_MARK, path), reverse=True):
            delete(path)  # A folder's content before the folder, and last of all the file that marks it as ours.
    # Windows cannot delete a lock that is held. A run that was waiting for a lock may already be using the folder.
    with suppress(UserError):
        for path in held:
            delete(path)
        if not folder.is_symlink():  # A link is the user's, and says where the part is to be kept.
            delete(folder)


def empty(folder: Path) -> None:
    """Delete a store's entries. A process that has mapped them keeps them."""
    for path in folder.iterdir():
        if SHARD.fullmatch(path.name):
            delete(path)


class Store:
    """The entries in one folder. `locate` many keys at once, and then `read` each place."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shards: list[Path] = []  # The index files. A place's `shard` is a position in this list.
        self._maps: dict[int, memoryview] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_maps": {}}  # A loader worker maps the files again.

    def locate(self, keys: Sequence[bytes] | np.ndarray) -> np.ndarray:
        """A `PLACE` for each key, checked against its checksum; `shard` is MISSING or DAMAGED where unusable.

        Places stay valid until the next call.
        """
        places = self._search_indexes(keys)
        for start in range(0, len(places), PLACES_AT_ONCE):
            for row, (shard, offset, size, crc) in enumerate(places[start : start + PLACES_AT_ONCE].tolist(), start):
                if shard != MISSING and zlib.crc32(self._map(shard)[offset : offset + size]) != crc:
                    places["shard"][row] = DAMAGED
        return places

    def get(self, key: bytes) -> memoryview | None:
        """One value, or None if it is absent or damaged. It is memory-mapped, so its size costs no memory."""
        try:
            place = self._search_indexes([key])[0]
            shard, offset, size, crc = place.tolist()
            if shard < 0 or _crc_in_file(self.shards[shard].with_suffix(".data"), offset, size) != crc:
                return None
        except FileNotFoundError:  # It is being cleared.
            return None
        return self.read(place)

    def put(self, key: bytes, value: bytes | bytearray) -> memoryview:
        """Store one value if the cache is writable, and return it as `get` does."""
        with ignore_cache_errors(), self.appending() as put:
            put({key: value})
        return self.get(key) or memoryview(value)

    def read(self, place: Any) -> memoryview:
        """The value at a place, mapped from disk without a copy."""
        shard, offset, size, _ = place
        return self._map(shard)[offset : offset + size]

    def read_checked(self, place: Any) -> memoryview:
        """As `read`, for a place that was located long ago, and that another program may have written over since."""
        shard, offset, size, crc = place
        mapped = self._map(shard).obj
        # Touching a map past the end of a file that has shrunk would kill the process.
        is_whole = isinstance(mapped, mmap.mmap) and offset + size <= mapped.size()
        if not is_whole or zlib.crc32(self.read(place)) != crc:
            touch(self.shards[shard])  # Makes the next start verify the shard, even if its times are unchanged.
            raise UserError(
                f"{self.shards[shard].with_suffix('.data')} was changed or removed while this run was using it. "
                "Run the command again: it encodes the damaged tokens again, and resumes from the last checkpoint."
            )
        return self.read(place)

    @contextmanager
    def appending(self) -> Iterator[Callable[[Entries], None]]:
        """Yield `put(entries)`. One call's entries appear together, and survive a kill once `put` has returned."""
        shard = self.folder / f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}"  # So names sort by age.
        with writing(self.folder), ExitStack() as files:
            data = files.enter_context(create(shard.with_suffix(".data")))
            index = files.enter_context(create(shard.with_suffix(".index")))

            def put(entries: Entries) -> None:
                records = []
                for key, value in entries.items():
                    records.append((key, data.tell(), len(value), zlib.crc32(value)))
                    data.write(value)
                data.flush()  # Before the records, so that no record points at unwritten data.
                index.write(np.array(records, RECORD).tobytes())
                index.flush()

            yield put

    def _search_indexes(self, keys: Sequence[bytes] | np.ndarray) -> np.ndarray:
        self.shards = sorted(self.folder.glob("*.index"))
        self._maps = {}
        keys = np.array(keys, RECORD["key"])
        places = np.zeros(len(keys), PLACE)
        places["shard"] = MISSING
        order = np.argsort(keys)
        sorted_keys = keys[order]
        for shard, index in enumerate(self.shards):  # Oldest first, so that a rebuilt entry wins.
            records = np.fromfile(index, RECORD, index.stat().st_size // RECORD.itemsize)  # A kill may cut the last.
            records = records[np.argsort(records["key"], kind="stable")]  # By key, and then by age.
            if not len(records):
                continue
            nearest = records[np.searchsorted(records["key"], sorted_keys, "right") - 1]
            found = nearest["key"] == sorted_keys
            rows = order[found]
            places["shard"][rows] = shard
            for field in ("offset", "size", "crc"):
                places[field][rows] = nearest[field][found]
        return places

    def _map(self, shard: int) -> memoryview:
        if shard not in self._maps:
            try:
                with open(self.shards[shard].with_suffix(".data"), "rb") as file:
                    self._maps[shard] = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            except (FileNotFoundError, ValueError):  # Gone or empty: its entries fail their checksums.
                self._maps[shard] = memoryview(b"")
        return self._maps[shard]


def _crc_in_file(path: Path, offset: int, size: int) -> int:
    crc = 0
    with open(path, "rb") as file:
        file.seek(offset)
        for start in range(0, size, BYTES_AT_ONCE):
            crc = zlib.crc32(file.read(min(BYTES_AT_ONCE, size - start)), crc)
    return crc
