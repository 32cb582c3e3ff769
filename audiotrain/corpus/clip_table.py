"""`Corpus`, and the on-disk index that lets a corpus of millions of clips start in seconds.

A small corpus keeps its clips in a list. A large corpus is written to the cache once, and its clips are then a
`ClipTable`: a memory-mapped sequence that all ranks and loader workers share. Code takes either as a `Sequence[Clip]`.
A function that passes over all the clips is decorated with `disk_cached`, so that only the first start makes the pass.
"""

import functools
import hashlib
import json
import os
import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from stat import S_ISDIR
from typing import Any, ParamSpec, Self, TypedDict, TypeVar, cast, overload

import numpy as np

from audiotrain import audio
from audiotrain.audio import reading_forward
from audiotrain.corpus import Item
from audiotrain.corpus.audio_info import inspect
from audiotrain.corpus.clip import Clip, Problem
from audiotrain.corpus.walking import LOG_ENDINGS, is_audio, walk
from audiotrain.utils import console, destinations, registry
from audiotrain.utils.cache_store import Store, empty, ignore_cache_errors, key_of, locked
from audiotrain.utils.errors import UserError
from audiotrain.utils.importing import collecting

MIN_CLIPS_TO_INDEX = 5000  # Fewer are read again in well under a second.
BATCH_SIZE = 4096
OFFSET = np.dtype("<i8")
TRAILER_BYTES = 128
HEADER_KEY = key_of("header")
TRANSIENT_FAULTS = ("unreadable", "truncated")  # A disk or a network share can cause these for a while.
# A file system may date a change this much too early: by a clock tick, or by two seconds on FAT. In nanoseconds.
SECOND = 10**9
TICK = SECOND // 50
COARSE_TICK = 2 * SECOND

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


class RoomReport(TypedDict):
    """The noise and reverberation of a speech corpus. The integers count clips."""

    measured: int
    noisy: int
    snr: float  # In dB. Of the noisy clips, or of all clips if none is noisy.
    reverberant: int
    c50: float  # Likewise.
    cleaned: int
    files: list[str]  # Those with a noisy or reverberant clip.


@dataclass
class Corpus:
    """The usable clips of some sources, and the problems found in them. The sequences are lists or `MappedList`s."""

    layout: str
    clips: Sequence[Clip]
    problems: Sequence[Problem]
    notes: list[str] = field(default_factory=list)  # Choices made while reading, to show to the user.
    reviewed: list[Clip] = field(default_factory=list, kw_only=True)  # What the aligner saw, dropped clips included.
    unread: Sequence[Sequence[str]] = field(default_factory=list, kw_only=True)  # Path and reason of skipped audio.
    room: RoomReport | None = field(default=None, kw_only=True)  # Only for speech.

    @property
    def cache_key_parts(self) -> list[object]:
        """What stands for this corpus in the key of a `disk_cached` call."""
        return [self.clips, self.problems, self.layout, self.notes, self.room]

    def part(self, split: str) -> Sequence[Clip]:
        """The clips of one split."""
        if isinstance(self.clips, ClipTable):
            return self.clips.part(split)
        return [clip for clip in self.clips if clip.split == split]

    def with_problems(self, more: list[Problem]) -> Self:
        return replace(self, problems=_joined_problems(self.problems, more)) if more else self

    def release(self) -> None:
        """Free the clips that a large corpus holds in memory during its first start. They stay mapped."""
        if isinstance(self.clips, ClipTable):
            self.clips.in_memory.clear()


@dataclass(frozen=True, eq=False, repr=False)
class MappedList(Sequence[Item]):
    """A read-only list that is memory-mapped from a `Store`. Each item is a JSON record, parsed on access."""

    folder: Path  # The store's. It also keeps the `disk_cached` results for this list.
    key: bytes
    identity: bytes  # Lists with equal identities have equal items.
    content: memoryview | None = None  # The stored value, if it is already open.
    rows: np.ndarray | None = None  # The stored records that the list shows. None is all of them.

    @staticmethod
    def to_record(item: Any) -> Any:
        return item

    @staticmethod
    def from_record(record: Any) -> Any:
        return record

    @classmethod
    def pack(cls, items: Iterable[Item]) -> bytearray:
        """The value to store: each record with a comma, then the offsets of their bounds, then their number."""
        content = bytearray()
        offsets = [np.zeros(1, OFFSET)]
        encode = json.JSONEncoder(separators=(",", ":")).encode
        records = (encode(cls.to_record(item)).encode() + b"," for item in items)
        while batch := list(islice(records, BATCH_SIZE)):
            offsets.append(len(content) + np.cumsum([len(record) for record in batch], dtype=OFFSET))
            content += b"".join(batch)
        bounds = np.concatenate(offsets)
        content += bounds.tobytes() + np.array(len(bounds) - 1, OFFSET).tobytes()
        return content

    def __getstate__(self) -> dict[str, Any]:
        """A loader worker that is not forked maps the file again."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__} | {"content": None}

    def __repr__(self) -> str:
        return f"<{len(self):,} items in {self.folder}>"

    def __len__(self) -> int:
        return len(self._offsets) - 1 if self.rows is None else len(self.rows)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        positions = range(len(self))[index]
        if isinstance(positions, int):
            return self[positions : positions + 1][0]
        rows = np.arange(positions.start, positions.stop, positions.step)
        return self._items_at(rows if self.rows is None else self.rows[rows])

    def __iter__(self) -> Iterator[Item]:
        for start in range(0, len(self), BATCH_SIZE):
            yield from self[start : start + BATCH_SIZE]

    @functools.cached_property
    def _content(self) -> memoryview:
        content = self.content or Store(self.folder).get(self.key)
        if content is None:
            raise UserError(f"{self.folder} was changed or removed while it was in use. Run the command again.")
        return content

    @functools.cached_property
    def _offsets(self) -> np.ndarray:
        count = int(np.frombuffer(self._content[-OFFSET.itemsize :], OFFSET)[0])
        return np.frombuffer(self._content[-(count + 2) * OFFSET.itemsize : -OFFSET.itemsize], OFFSET)

    def _items_at(self, rows: np.ndarray) -> list[Item]:
        """The records are parsed as one JSON array, which is several times as fast as one by one."""
        bounds = zip(self._offsets[rows].tolist(), self._offsets[rows + 1].tolist(), strict=True)
        records = b"".join([self._content[start:stop] for start, stop in bounds])
        return list(map(self.from_record, json.loads(b"[" + records[:-1] + b"]")))


@dataclass(frozen=True, eq=False, repr=False)
class ClipTable(MappedList[Clip]):
    """The clips of a large corpus. A split is a view of the same stored records, so splitting copies nothing."""

    held_out: np.ndarray | None = None  # [stored clips] bool: the clips that were chosen for validation.
    in_memory: list[Clip] = field(default_factory=list)  # Empty, or every stored clip. All views share this list.

    @staticmethod
    def to_record(clip: Clip) -> list[Any]:
        labels = [clip.path, clip.text, clip.speaker, clip.tags, clip.split, clip.weight, clip.start, clip.end]
        hashes = [clip.digest.hex(), "" if clip.recording == clip.digest else clip.recording.hex(), clip.stamp.hex()]
        return [*labels, clip.duration, clip.sample_rate, clip.source, *hashes, clip.channel, clip.member]

    @staticmethod
    def from_record(record: list[Any]) -> Clip:
        *plain, digest, recording, stamp, channel, member = record
        clip = Clip(*plain)
        clip.digest = bytes.fromhex(digest)
        clip.recording = bytes.fromhex(recording or digest)
        clip.stamp = bytes.fromhex(stamp)
        clip.channel = channel
        clip.member = audio.Member(*member) if member else None
        return clip

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"in_memory": []}

    def part(self, split: str) -> Self:
        rows = _rows_of_split(self, split)
        return replace(self, rows=rows if self.rows is None else self.rows[rows], identity=key_of(self.identity, split))

    def with_held_out(self, rows: list[int]) -> Self:
        """The whole table, with the clips at `rows` in the validation split."""
        held_out = np.zeros(len(self), bool)
        held_out[rows] = True
        return replace(self, held_out=held_out, identity=key_of(self.identity, rows))

    def load_into_memory(self) -> None:
        """For the many passes of a first start, until `Corpus.release`. A view of a few clips loads nothing."""
        stored = ClipTable(self.folder, self.key, self.identity, self._content)
        if not self.in_memory and len(self) > len(stored) / 2:
            self.in_memory.extend(list(stored))

    def _items_at(self, rows: np.ndarray) -> list[Clip]:
        clips = [self.in_memory[row] for row in rows.tolist()] if self.in_memory else super()._items_at(rows)
        if self.held_out is not None:
            for position in np.flatnonzero(self.held_out[rows]).tolist():
                clips[position] = replace(clips[position], split="valid")
        return clips


class ProblemTable(MappedList[Problem]):
    @staticmethod
    def to_record(problem: Problem) -> list[Any]:
        clip = problem.clip and ClipTable.to_record(problem.clip)
        return [problem.path, problem.reason, problem.detail, problem.dropped, clip]

    @staticmethod
    def from_record(record: list[Any]) -> Problem:
        path, reason, detail, dropped, clip = record
        return Problem(path, reason, detail, dropped, clip and ClipTable.from_record(clip))


def cached_entries(
    store: Store, keys: list[bytes], clips: Sequence[Clip], compute: Callable[[Clip], bytes], title: str
) -> np.ndarray:
    """The place of each clip's entry, once the missing entries are computed."""
    places = store.locate(keys)
    if (places["shard"] >= 0).all():
        return places
    with locked(store.folder):  # Another run or rank may have been making these very entries.
        missing = {keys[row]: clips[row] for row in np.flatnonzero(store.locate(keys)["shard"] < 0).tolist()}
        as_stored = sorted(missing.items(), key=lambda item: (item[1].place_in_shard, item[1].digest, item[1].start))
        with store.appending() as put, console.progress(title, len(missing)) as advance, reading_forward():
            for key, clip in as_stored:
                put({key: compute(clip)})
                advance(1)
    return store.locate(keys)


def disk_cached(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keep the result in the corpus's index when an argument is mapped. With plain lists, just call the function.

    The function must depend only on its arguments, and return an array or a value that JSON gives back unchanged.
    Other arguments enter the key by their `repr`, or by the list in their `cache_key_parts` attribute.
    """
    return _cached(function, None)


def disk_cached_texts(function: Callable[Arguments, Iterable[str]]) -> Callable[Arguments, Sequence[str]]:
    """As `disk_cached`, for a text for each clip. The result is mapped, so calls that take it are cached in turn."""
    return cast(Callable[Arguments, Sequence[str]], _cached(function, MappedList))


def _cached(function: Callable[..., Any], list_type: type[MappedList] | None) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        parts = [part for value in (*args, *kwargs.values()) for part in getattr(value, "cache_key_parts", [value])]
        mapped = next((part for part in parts if isinstance(part, MappedList)), None)
        if mapped is None:
            result = function(*args, **kwargs)
            return list(result) if list_type else result

        identities = [part.identity if isinstance(part, MappedList) else part for part in parts]
        key = key_of(function.__module__, function.__qualname__, identities, list(kwargs))
        store = Store(mapped.folder)
        content = store.get(key)
        if content is None:
            with collecting(False):  # The garbage collector would traverse all the clips again and again.
                if isinstance(mapped, ClipTable):
                    mapped.load_into_memory()
                result = function(*args, **kwargs)
                content = store.put(key, list_type.pack(result) if list_type else _packed(result))
        if list_type:
            return list_type(mapped.folder, key, key, content)
        value, trailer = content[:-TRAILER_BYTES], json.loads(bytes(content[-TRAILER_BYTES:]))
        return np.frombuffer(value, trailer[0]).reshape(trailer[1]) if trailer else json.loads(bytes(value))

    return wrapper


def _packed(result: Any) -> bytes:
    """The value comes first, so that an array is aligned. A trailer of JSON gives an array's dtype and shape."""
    if isinstance(result, np.ndarray):
        return result.tobytes() + json.dumps([result.dtype.str, result.shape]).encode().ljust(TRAILER_BYTES)
    return json.dumps(result).encode() + b"null".ljust(TRAILER_BYTES)


def as_heard(clips: Sequence[Clip]) -> Sequence[Clip]:
    """The clips as training hears them: each is replaced by its cleaned copy, if it has one. No stored clip has."""
    return clips if isinstance(clips, ClipTable) else [clip.cleaned or clip for clip in clips]


@disk_cached
def numbers_of(clips: Sequence[Clip], name: str) -> np.ndarray:
    """[clips]: a numeric column, such as `duration`."""
    return np.array([getattr(clip, name) for clip in clips])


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
def _rows_of_split(clips: Sequence[Clip], split: str) -> np.ndarray:
    return np.flatnonzero([clip.split == split for clip in clips])


_joined_problems = _cached(lambda problems, more: chain(problems, more), ProblemTable)


class Index:
    """The stored form of a large corpus. It is valid until a file in the corpus's folders, or our own code, changes.

    Create it before reading the corpus. `identity` is everything else that the reading depends on.
    """

    PARTS: tuple[type[MappedList], ...] = (ClipTable, ProblemTable, MappedList)  # The clips, problems and unread files.

    def __init__(self, cache: Path, *identity: object) -> None:
        self.folder = cache / "index" / key_of(identity).hex()[:16]
        self._code = key_of(_source_digest(), registry.plug_in_kinds("layout")).hex()
        self._created = time.time_ns()

    def open(self) -> Corpus | None:
        """The stored corpus, or None if it is absent or stale."""
        stored = Store(self.folder).get(HEADER_KEY)
        header = json.loads(bytes(stored)) if stored else {}
        is_fresh = (
            header.get("code") == self._code
            and _fingerprint(header["folders"])[0] == header["fingerprint"]
            and header["working_folder"] in (None, os.getcwd())
            and all(inspect(path).fault for path in header["faulty"])
        )
        return self._mapped_corpus(header) if is_fresh else None

    def store(self, corpus: Corpus, sources: Iterable[str], read_from: set[str], uses_working_folder: bool) -> Corpus:
        """Return the corpus mapped, or unchanged if it gets no index. `read_from` are the folders of its manifests."""
        is_built_in = all(kind in registry.BUILT_IN["layout"] for kind in corpus.layout.split(" + "))
        if len(corpus.clips) < MIN_CLIPS_TO_INDEX or not is_built_in:  # A plug-in may read from anywhere.
            return corpus
        audio_folders = {os.path.dirname(clip.member.shard if clip.member else clip.path) for clip in corpus.clips}
        folders = sorted(read_from | audio_folders | _folders_to_watch(corpus, sources))
        fingerprint, last_change = _fingerprint(folders)
        # A change made during the reading may or may not be in the corpus. A folder's own time shows removed files.
        last_change = max(last_change, *(os.stat(path).st_ctime_ns for path in audio_folders if os.path.isdir(path)), 0)
        if last_change + (TICK if last_change % SECOND else COARSE_TICK) >= self._created:
            return corpus

        faulty = [problem.path for problem in corpus.problems if problem.reason in TRANSIENT_FAULTS]
        header: dict[str, Any] = {
            "code": self._code,
            "folders": folders,
            "fingerprint": fingerprint,
            "faulty": [path for path in faulty if is_audio(path) and os.path.isfile(path)],
            "working_folder": os.getcwd() if uses_working_folder else None,
            "layout": corpus.layout,
            "notes": corpus.notes,
            "created": self._created,
        }
        with ignore_cache_errors(), locked(self.folder):
            if made_by_another_rank := self.open():
                return made_by_another_rank
            empty(self.folder)
            store = Store(self.folder)
            for list_type, items in zip(self.PARTS, (corpus.clips, corpus.problems, corpus.unread), strict=True):
                store.put(self._key(header, list_type), list_type.pack(items))
            store.put(HEADER_KEY, json.dumps(header).encode())  # Last, so that a kill leaves no partial index.
        mapped = self._mapped_corpus(header) or corpus
        if isinstance(mapped.clips, ClipTable):
            mapped.clips.in_memory.extend(corpus.clips)
        return mapped

    def _mapped_corpus(self, header: dict[str, Any]) -> Corpus | None:
        parts = []
        for list_type in self.PARTS:
            key = self._key(header, list_type)
            content = Store(self.folder).get(key)
            if content is None:
                return None
            parts.append(list_type(self.folder, key, key, content))
        clips, problems, unread = parts
        return Corpus(header["layout"], clips, problems, header["notes"], unread=unread)

    @staticmethod
    def _key(header: dict[str, Any], list_type: type) -> bytes:
        return key_of(header["fingerprint"], header["created"], list_type.__name__)


def _folders_to_watch(corpus: Corpus, sources: Iterable[str]) -> set[str]:
    """The folders, besides those of the clips and manifests, in which a change could alter the corpus."""
    lacks_files = any(problem.reason == "missing" for problem in corpus.problems)
    folders = {os.path.dirname(problem.path.partition("::")[0]) for problem in corpus.problems}
    for source in sources:
        root = source if os.path.isdir(source) else os.path.dirname(source)
        folders.add(root)
        if root == source or lacks_files:  # A missing file could appear in any folder below its table.
            for folder, names in walk(root):
                is_run = (destinations.RUN_MARK in names or "metrics.jsonl" in names) and destinations.is_run(folder)
                if not is_run:
                    folders.add(folder)
    return folders


def _fingerprint(folders: Iterable[str]) -> tuple[str, int]:
    """A hash of the names, sizes and times in these folders, and the time of the last change. No file is opened.

    The ctime is included because, unlike the mtime, no program can set it back.
    """
    digest = hashlib.blake2b(digest_size=16)
    last_change = 0
    for folder in folders:
        names = [name for name in destinations.names_in(folder) if not name.endswith(LOG_ENDINGS)]
        prefix = os.path.join(folder, "")
        numbers: list[int] = []
        for name in names:
            try:
                stat = os.stat(prefix + name)
            except OSError:
                numbers += (-1, 0, 0)
            else:  # A subfolder that matters is in `folders` itself, so its own times are ignored.
                numbers += (-2, 0, 0) if S_ISDIR(stat.st_mode) else (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        digest.update(os.fsencode("\0".join([folder, *names, ""])))
        digest.update(array("q", numbers))
        last_change = max(last_change, max(numbers[2::3], default=0))
    return digest.hexdigest(), last_change


@functools.cache
def _source_digest() -> str:
    """A hash of audiotrain's source, since an index and its `disk_cached` results are the output of that code."""
    digest = hashlib.blake2b(digest_size=16)
    package = Path(__file__).parents[1]
    for path in sorted([*package.rglob("*.py"), *package.rglob("*.toml")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()
