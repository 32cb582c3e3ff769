"""Sequences that are mapped from the cache. Ranks and loader workers share their pages, and make an item on demand."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, overload

import numpy as np

from audiotrain.utils.cache_store import Store, key_of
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
