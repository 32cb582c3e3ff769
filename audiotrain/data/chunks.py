"""Reading whole files for the token cache: in chunks, in batches, and ahead of the codec."""

import queue
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from audiotrain import audio
from audiotrain.data.variants import Variant
from audiotrain.data.windows import Framing, Window, WindowBounds, check_unchanged

ITEMS_AHEAD = 3  # For each reader.

Item = TypeVar("Item")


class KeyedWindow(NamedTuple):
    key: bytes  # Of the cache entry that its tokens are a piece of.
    window: Window


def chunks_of_file(variants: Mapping[bytes, Variant], framing: Framing, chunk_frames: int) -> Iterator[KeyedWindow]:
    """The overlapping chunks of one file's variants. The file is decoded once, and little of it is in memory."""
    plan: list[tuple[WindowBounds, bytes]] = []
    for key, variant in variants.items():
        total = framing.frames(variant)
        for first in range(0, total, chunk_frames):
            frames = min(chunk_frames, total - first)
            plan.append((framing.bounds(variant, first, frames), key))
    plan.sort(key=lambda item: item[0].start)

    clip = next(iter(variants.values())).clip
    with closing(clip.stream(framing.sample_rate, framing.channels)) as blocks:
        reader = _ForwardReader(blocks, framing.channels)
        for bounds, key in plan:
            samples = reader.read(bounds.start, bounds.stop)
            check_unchanged(clip)  # Or these tokens would be stored under the old content's key.
            yield KeyedWindow(key, bounds.window(samples, variants[key].seed))


class _ForwardReader:
    """Ranges of a stream of samples. They may overlap, but none may start before the one before it."""

    def __init__(self, blocks: Iterator[np.ndarray], channels: int) -> None:
        self._blocks = blocks
        self._buffer = audio.silence(0, channels)  # The samples that lie just before `_position`.
        self._position = 0

    def read(self, start: int, stop: int) -> np.ndarray:
        pieces = [self._buffer]
        while self._position < stop:
            block = next(self._blocks, None)
            if block is None:
                break
            if self._position <= start:
                pieces.clear()
            pieces.append(block)
            self._position += block.shape[-1]

        samples = np.concatenate(pieces, -1)
        samples_start = self._position - samples.shape[-1]
        self._buffer = samples[..., max(start - samples_start, 0) :]
        return self._buffer[..., : stop - start]


def batched(chunks: Iterable[KeyedWindow], batch_frames: float) -> Iterator[list[KeyedWindow]]:
    """Lists of chunks, each of which ends as soon as it has `batch_frames`."""
    batch = []
    frames = 0
    for chunk in chunks:
        batch.append(chunk)
        frames += chunk.window.frames
        if frames >= batch_frames:
            yield batch
            batch = []
            frames = 0
    if batch:
        yield batch


def read_ahead(readers: Sequence[Iterator[Item]]) -> Iterator[Item]:
    """Run each reader in a thread, and take their items in turn so that the order never varies."""
    threads = [_ReaderThread(reader) for reader in readers]
    for thread in threads:
        thread.start()
    try:
        while threads:
            for thread in list(threads):
                item = thread.next_item()
                if item is None:
                    threads.remove(thread)
                else:
                    yield item
    finally:
        for thread in threads:
            thread.stop()


class _ReaderThread(threading.Thread):
    def __init__(self, reader: Iterator[Any]) -> None:
        super().__init__(daemon=True)
        self._reader = reader
        self._ready: queue.Queue[Any] = queue.Queue(ITEMS_AHEAD)
        self._abandoned = threading.Event()

    def run(self) -> None:
        try:
            for item in self._reader:
                self._ready.put(item)
                if self._abandoned.is_set():
                    return
            self._ready.put(None)
        except Exception as error:
            self._ready.put(error)

    def next_item(self) -> Any:
        """None at the end. What the reader raised is raised here."""
        item = self._ready.get()
        if isinstance(item, Exception):
            raise item
        return item

    def stop(self) -> None:
        self._abandoned.set()
        with suppress(queue.Empty):
            self._ready.get_nowait()  # It may be waiting for room.
