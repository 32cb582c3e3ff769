"""Sequences that are mapped from the cache. Ranks and loader workers share their pages, and make an item on demand."""

import functools
import hashlib
import json
import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from stat import S_ISDIR
from typing import Any, Generic, NamedTuple, ParamSpec, Self, TypeVar, cast, overload

import numpy as np

from audiotrain import audio
from audiotrain.corpus.audio_info import inspect
from audiotrain.corpus.clip import Clip, Corpus, Problem
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.walking import is_audio, walk
from audiotrain.utils import ours, registry
from audiotrain.utils.cache_store import Store, empty, ignore_cache_errors, key_of, locked
from audiotrain.utils.errors import UserError
from audiotrain.utils.garbage_collection import collecting

ITEMS_AT_ONCE = 4096
OFFSET = np.dtype("<i8")

Item = TypeVar("Item")


def packed(records: Iterable[Any]) -> bytearray:
    """Each record as JSON and a comma, then the offset at which each starts and the last ends, then their number."""
    content = bytearray()
    offsets = [np.zeros(1, OFFSET)]
    remaining = iter(records)
    while True:
        batch = [
            json.dumps(record, separators=(",", ":")).encode() + b"," for record in islice(remaining, ITEMS_AT_ONCE)
        ]
        if not batch:
            break
        offsets.append(len(content) + np.cumsum([len(record) for record in batch], dtype=OFFSET))
        content += b"".join(batch)
    all_offsets = np.concatenate(offsets)
    content += all_offsets.tobytes() + np.array(len(all_offsets) - 1, OFFSET).tobytes()
    return content


@dataclass(frozen=True, eq=False, repr=False)
class Mapped(Sequence[Item], Generic[Item]):
    """The records that are `packed` under a key, or those `rows` of them, and then the items of `tail`."""

    folder: Path  # Of the store, which also keeps what is `disk_cached` of it.
    key: bytes
    item_from: Callable[[Any], Item]
    identity: bytes  # Equal identities mean equal items.
    rows: np.ndarray | None = None
    tail: list[Item] = field(default_factory=list)
    opened: memoryview | None = None
    held: list[Item] = field(default_factory=list)  # Every stored item, or none. All choices of rows share it.

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is not forked maps the file again."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__} | {"opened": None, "held": []}

    def __repr__(self) -> str:
        return f"<{len(self):,} items in {self.folder}>"

    @cached_property
    def _content(self) -> memoryview:
        content = self.opened or Store(self.folder).get(self.key)
        if content is None:
            raise UserError(f"{self.folder} was changed or removed while it was in use. Run the command again.")
        return content

    @cached_property
    def _offsets(self) -> np.ndarray:
        count = int(np.frombuffer(self._content[-OFFSET.itemsize :], OFFSET)[0])
        return np.frombuffer(self._content[-(count + 2) * OFFSET.itemsize : -OFFSET.itemsize], OFFSET)

    @cached_property
    def _stored(self) -> int:
        return len(self._offsets) - 1 if self.rows is None else len(self.rows)

    def __len__(self) -> int:
        return self._stored + len(self.tail)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        places = range(len(self))[index]
        if isinstance(places, int):
            return self[places : places + 1][0]
        if self.tail and places and max(places[0], places[-1]) >= self._stored:
            return [self.tail[place - self._stored] if place >= self._stored else self[place] for place in places]
        rows = np.arange(places.start, places.stop, places.step)
        return self._items_at(rows if self.rows is None else self.rows[rows])

    def __iter__(self) -> Iterator[Item]:
        for start in range(0, len(self), ITEMS_AT_ONCE):
            yield from self[start : start + ITEMS_AT_ONCE]

    def __add__(self, more: list[Item]) -> Self:
        if not more:
            return self
        return replace(self, tail=self.tail + more, identity=key_of(self.identity, more))

    def part(self, split: str) -> Self:
        return self.only(_rows_of_split(self, split), split)

    def only(self, rows: np.ndarray, name: str) -> Self:
        """The items at those rows, which `name` tells from any other choice."""
        return replace(self, rows=rows if self.rows is None else self.rows[rows], identity=key_of(self.identity, name))

    @collecting(False)
    def hold(self) -> None:
        """Keep the items in memory until `held` is cleared, for the many passes of a first start."""
        total = len(self._offsets) - 1
        if not self.held and self._stored > total / 2:
            batches = (np.arange(start, min(start + ITEMS_AT_ONCE, total)) for start in range(0, total, ITEMS_AT_ONCE))
            self.held.extend([item for rows in batches for item in self._items_at(rows)])

    def _items_at(self, rows: np.ndarray) -> list[Item]:
        """They are parsed together, which is several times as fast."""
        if self.held:
            return [self.held[row] for row in rows.tolist()]
        bounds = zip(self._offsets[rows].tolist(), self._offsets[rows + 1].tolist(), strict=True)
        records = b"".join([self._content[start:stop] for start, stop in bounds])
        return list(map(self.item_from, json.loads(b"[" + records[:-1] + b"]")))


Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

DESCRIPTION_BYTES = 128


def disk_cached(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function of some clips, or of a corpus, that returns an array or what JSON gives back unchanged.

    It must depend on nothing but its arguments, and the others among those must be told apart by their `repr`. With
    clips in a plain list it is simply called.
    """
    return _kept(function, _encoded, lambda store, key, content: _decoded(content))


def disk_cached_texts(function: Callable[Arguments, Iterable[str]]) -> Callable[Arguments, Sequence[str]]:
    """As `disk_cached`, for a text of each clip. The result is mapped too, and can be remembered of in its turn."""

    @functools.wraps(function)
    def listed(*arguments: Arguments.args, **options: Arguments.kwargs) -> Sequence[str]:
        return list(function(*arguments, **options))

    return _kept(listed, packed, lambda store, key, content: Mapped(store.folder, key, str, key, opened=content))


def _kept(
    function: Callable[Arguments, Result],
    encode: Callable[[Any], bytes | bytearray],
    decode: Callable[[Store, bytes, memoryview], Any],
) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def wrapper(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        parts = list(_parts([*arguments, *options.values()]))
        mapped = next((part for part in parts if isinstance(part, Mapped)), None)
        if mapped is None:
            return function(*arguments, **options)
        identities = [part.identity if isinstance(part, Mapped) else part for part in parts]
        key = key_of(function.__module__, function.__qualname__, identities, list(options))
        store = Store(mapped.folder)
        content = store.get(key)
        if content is None:
            mapped.hold()
            with collecting(False):  # It would go through all the clips again and again.
                content = store.put(key, encode(function(*arguments, **options)))
        return cast(Result, decode(store, key, content))

    return wrapper


def _parts(arguments: Iterable[Any]) -> Iterator[Any]:
    for argument in arguments:
        yield from getattr(argument, "remembered_by", [argument])


def _encoded(result: Any) -> bytes:
    """Its values, and then a line of JSON that describes them. An array comes first, so that it is aligned."""
    if isinstance(result, np.ndarray):
        values = result.tobytes()
        description = {"dtype": result.dtype.str, "shape": result.shape}
    else:
        values = json.dumps(result).encode()
        description = {}
    return values + json.dumps(description).encode().ljust(DESCRIPTION_BYTES)


def _decoded(content: memoryview) -> Any:
    values = content[:-DESCRIPTION_BYTES]
    description = json.loads(bytes(content[-DESCRIPTION_BYTES:]))
    if not description:
        return json.loads(bytes(values))
    return np.frombuffer(values, description["dtype"]).reshape(description["shape"])


@disk_cached
def numbers_of(clips: Sequence[Clip], field: str) -> np.ndarray:
    return np.array([getattr(clip, field) for clip in clips])


@disk_cached_texts
def texts_of(clips: Sequence[Clip]) -> Iterable[str]:
    return (clip.text for clip in clips)


@disk_cached
def seconds_of(clips: Sequence[Clip]) -> float:
    return sum(clip.duration for clip in clips)


@disk_cached
def count_captioned(clips: Sequence[Clip]) -> int:
    return sum(clip.captioned for clip in clips)


@disk_cached
def _rows_of_split(clips: Sequence[Any], split: str) -> np.ndarray:
    return np.flatnonzero([clip.split == split for clip in clips])


# These change all the time, beside the data, and are never read.
LOG_ENDINGS = (".log", ".out", ".err", ".DS_Store")
UNREACHABLE = (-1, 0, 0)
SUBFOLDER = (-2, 0, 0)
SECOND = 10**9  # In nanoseconds, as times are here.
# A change may be dated up to this much before it happened: a tick of the clock, or FAT's two seconds.
TICK = SECOND // 50
COARSE_TICK = 2 * SECOND


class Fingerprint(NamedTuple):
    digest: str
    last_change: int

    def is_older_than(self, moment: int) -> bool:
        """Whether it is sure that nothing has changed since that time."""
        return self.last_change + (TICK if self.last_change % SECOND else COARSE_TICK) < moment


def folders_behind(corpus: Corpus, paths: Iterable[str], reading: Reading) -> list[str]:
    """Every folder in which a change could make these sources read otherwise."""
    lacks_files = any(problem.reason == "missing" for problem in corpus.problems)
    folders = set(reading.folders)
    for path in paths:
        root = path if os.path.isdir(path) else os.path.dirname(path)
        folders.add(root)
        if root == path or lacks_files:  # A row's file is looked for in all the folders below its table.
            folders.update(folder for folder, names in walk(root) if not _is_run(folder, names))
    folders.update(os.path.dirname(clip.member.shard if clip.member else clip.path) for clip in corpus.clips)
    folders.update(os.path.dirname(problem.path.partition("::")[0]) for problem in corpus.problems)
    return sorted(folders)


def fingerprint_of(folders: Iterable[str]) -> Fingerprint:
    """Of their entries' names, sizes and times. The change time counts because no program can set that back."""
    digest = hashlib.blake2b(digest_size=16)
    last_change = 0
    for folder in folders:
        names = [name for name in ours.names_in(folder) if not name.endswith(LOG_ENDINGS)]
        numbers = array("q", _numbers(folder, names))
        digest.update(os.fsencode("\0".join([folder, *names, ""])))
        digest.update(numbers)
        last_change = max(last_change, max(numbers[2::3], default=0))
    return Fingerprint(digest.hexdigest(), last_change)


def last_listing_change(folders: Iterable[str]) -> int:
    """When a file was last added to one of them, or removed."""
    return max((os.stat(folder).st_ctime_ns for folder in folders if os.path.isdir(folder)), default=0)


def _numbers(folder: str, names: list[str]) -> list[int]:
    """Three for each name. A subfolder's own times say nothing, since it is looked into if it matters."""
    prefix = os.path.join(folder, "")
    numbers: list[int] = []
    for name in names:
        try:
            status = os.stat(prefix + name)
        except OSError:
            numbers += UNREACHABLE
        else:
            numbers += (
                SUBFOLDER if S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            )
    return numbers


def _is_run(folder: str, names: list[str]) -> bool:
    return (ours.RUN_MARK in names or "metrics.jsonl" in names) and ours.is_run(folder)


FEWEST_CLIPS = 5000  # Fewer are read again in well under a second.
HEADER = key_of("header")
MAY_PASS = ("unreadable", "truncated")  # As faults of a disk or a share do.


class Index:
    """There is one for each way of reading some sources. A change to their files replaces it."""

    def __init__(self, cache: Path, *how_it_is_read: object) -> None:
        self.folder = cache / "index" / key_of(how_it_is_read).hex()[:16]
        self._rules = key_of(_source_code(), registry.plug_in_kinds("layout")).hex()

    def open(self) -> Corpus | None:
        """None where there is none, or the files have changed."""
        stored = Store(self.folder).get(HEADER)
        header = json.loads(bytes(stored)) if stored else {}
        if header.get("rules") != self._rules or fingerprint_of(header["folders"]).digest != header["fingerprint"]:
            return None
        if header["working_folder"] not in (None, os.getcwd()):
            return None
        if not all(inspect(path).fault for path in header["faulty"]):
            return None
        return self._corpus(header)

    def store(self, corpus: Corpus, paths: Sequence[str], reading: Reading, began: int) -> Corpus:
        """Returns the corpus as it is mapped, or as it was if it gets no index. `began` is when it was read."""
        is_built_in = all(kind in registry.BUILT_IN["layout"] for kind in corpus.layout.split(" + "))
        if len(corpus.clips) < FEWEST_CLIPS or not is_built_in:  # A plug-in may read from anywhere.
            return corpus
        folders = folders_behind(corpus, paths, reading)
        fingerprint = fingerprint_of(folders)
        # What changed while the corpus was being read may or may not be in it.
        audio_folders = {os.path.dirname(clip.path) for clip in corpus.clips}
        last_change = max(fingerprint.last_change, last_listing_change(audio_folders))
        if not Fingerprint(fingerprint.digest, last_change).is_older_than(began):
            return corpus

        faulty = [problem.path for problem in corpus.problems if problem.reason in MAY_PASS]
        header = {
            "rules": self._rules,
            "folders": folders,
            "fingerprint": fingerprint.digest,
            "faulty": [path for path in faulty if is_audio(path) and os.path.isfile(path)],
            "working_folder": os.getcwd() if reading.working_folder_counts else None,
            "layout": corpus.layout,
            "notes": corpus.notes,
            "began": began,
        }
        with ignore_cache_errors():
            with locked(self.folder):
                made_meanwhile = self.open()  # By another rank.
                if made_meanwhile:
                    return made_meanwhile
                self._write(header, corpus)
        mapped = self._corpus(header) or corpus
        if isinstance(mapped.clips, Mapped):
            mapped.clips.held.extend(corpus.clips)
        return mapped

    def _write(self, header: dict[str, Any], corpus: Corpus) -> None:
        empty(self.folder)
        store = Store(self.folder)
        store.put(_key(header, "clips"), packed(map(_clip_record, corpus.clips)))
        store.put(_key(header, "problems"), packed(map(_problem_record, corpus.problems)))
        store.put(_key(header, "unread"), packed(corpus.unread.items()))
        store.put(HEADER, json.dumps(header).encode())  # Last, so that a kill leaves no index.

    def _corpus(self, header: dict[str, Any]) -> Corpus | None:
        parts: dict[str, Mapped[Any]] = {}
        for name, item_from in (("clips", _clip_from), ("problems", _problem_from), ("unread", tuple)):
            key = _key(header, name)
            content = Store(self.folder).get(key)
            if content is None:
                return None
            parts[name] = Mapped(self.folder, key, item_from, key, opened=content)
        unread = _Unread(parts["unread"])
        return Corpus(header["layout"], parts["clips"], parts["problems"], header["notes"], unread=unread)


class _Unread(Mapping[str, str]):
    """It is read only if it is asked about."""

    def __init__(self, pairs: Sequence[tuple[str, str]]) -> None:
        self._pairs = pairs

    @functools.cached_property
    def _reasons(self) -> dict[str, str]:
        return dict(self._pairs)

    def __getitem__(self, path: str) -> str:
        return self._reasons[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._reasons)

    def __len__(self) -> int:
        return len(self._pairs)


def _key(header: dict[str, Any], part: str) -> bytes:
    return key_of(header["fingerprint"], header["began"], part)


def _clip_record(clip: Clip) -> list[Any]:
    described = [clip.path, clip.text, clip.speaker, clip.tags, clip.split, clip.weight, clip.start, clip.end]
    digests = [clip.digest.hex(), "" if clip.recording == clip.digest else clip.recording.hex(), clip.stamp.hex()]
    return [*described, clip.duration, clip.sample_rate, clip.source, *digests, clip.channel, clip.member]


def _clip_from(record: list[Any]) -> Clip:
    *plain, digest, recording, stamp, channel, member = record
    clip = Clip(*plain)
    clip.digest = bytes.fromhex(digest)
    clip.recording = bytes.fromhex(recording or digest)
    clip.stamp = bytes.fromhex(stamp)
    clip.channel = channel
    clip.member = audio.Member(*member) if member else None
    return clip


def _problem_record(problem: Problem) -> list[Any]:
    return [problem.path, problem.reason, problem.detail, problem.dropped]


def _problem_from(record: list[Any]) -> Problem:
    return Problem(*record)


@functools.cache
def _source_code() -> str:
    """An index, and all that is remembered with it, is what this very code made of the files."""
    digest = hashlib.blake2b(digest_size=16)
    package = Path(audio.__file__).parents[1]
    for path in sorted([*package.rglob("*.py"), *package.rglob("*.toml")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()
