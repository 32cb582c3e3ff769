"""The token cache: every take of every clip, encoded once and shared by all runs."""

import itertools
import math
import os
import queue
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from audiotrain import audio, console
from audiotrain.cache_store import DAMAGED, Store, key_of, locked
from audiotrain.codec.base import Codec
from audiotrain.corpus.clip import Clip
from audiotrain.data.augment import Augmentation
from audiotrain.data.takes import Framing, Take, Window, check_unchanged, encode

METHOD = 1  # Raise it when decoding, resampling, chunking or a built-in transform changes its output.
CHUNK_SECONDS = 30
BATCH_SECONDS = {"cpu": 100, "cuda": 180}  # On a GPU, EnCodec needs about 35 MB for each second in a batch.


@dataclass
class Tokens:
    """The cached tokens of a list of clips. Variant 0 is the clean audio."""

    store: Store
    places: np.ndarray  # [clips, variants]
    codebooks: int

    def __call__(self, clip: int, variant: int) -> np.ndarray:
        """[K, T], mapped from disk."""
        return np.frombuffer(self.store.read(self.places[clip, variant]), "<u2").reshape(-1, self.codebooks).T

    def __iter__(self) -> Iterator[np.ndarray]:
        """Every take that is stored."""
        return (self(clip, variant) for clip, variant in np.argwhere(self.places["shard"] >= 0))


def variant_of(clip: Clip, variant: int, augmentation: Augmentation) -> Take:
    if variant == 0:
        return Take(clip)
    seed = int.from_bytes(key_of(clip.digest, clip.start)[:7])
    return Take(clip, augmentation.speed(clip, seed + variant), seed + variant)


class Entries:
    """Where the takes of some clips are, or would be, in the cache. Row `clip * variants + variant` is one take."""

    def __init__(
        self, clips: Sequence[Clip], variants: int, codec: Codec, augmentation: Augmentation, cache: Path
    ) -> None:
        self.clips, self.variants, self.augmentation = clips, variants, augmentation
        self.store = Store(cache / "tokens" / f"{codec.kind}-{codec.fingerprint()}")
        self._augmented, self._codebooks = key_of(augmentation.identity), codec.codebooks
        self.keys = np.fromiter((self._key(self.take(row)) for row in range(len(clips) * variants)), "S16")

    def take(self, row: int) -> Take:
        return variant_of(self.clips[row // self.variants], row % self.variants, self.augmentation)

    def tokens(self) -> Tokens:
        return Tokens(self.store, self.store.locate(self.keys).reshape(len(self.clips), self.variants), self._codebooks)

    def _key(self, take: Take) -> bytes:
        changes = () if take.seed is None else (take.speed, take.seed, self._augmented)
        return key_of(METHOD, CHUNK_SECONDS, take.clip.digest, take.clip.start, take.clip.duration, *changes)

    def parts(self, seconds: float) -> list[list[int]]:
        """The rows, in groups of whole files of about this much audio. They depend on the clips alone.

        A part is batched in one way and stored all at once, so its tokens are the same to the bit whoever makes it
        and however often the build is killed.
        """
        by_file: dict[str, list[int]] = defaultdict(list)
        # By length, so that windows which can share a batch come together.
        for index in sorted(range(len(self.clips)), key=lambda index: self.clips[index].duration):
            by_file[self.clips[index].path].append(index)
        parts: list[list[int]] = []
        held = math.inf
        for indices in by_file.values():
            if held >= seconds:
                parts.append([])
                held = 0
            parts[-1] += [index * self.variants + variant for index in indices for variant in range(self.variants)]
            held += self.variants * sum(self.clips[index].duration for index in indices)
        return parts


def cached_tokens(
    clips: Sequence[Clip],
    variants: int,
    codec: Codec,
    augmentation: Augmentation,
    cache: Path,
    device: torch.device,
    rank: int = 0,
    ranks: int = 1,
) -> Tokens:
    """The clips' tokens, encoding whichever takes the cache lacks.

    Each rank makes its own share of the parts, and then whatever is left of the others' shares. They meet only at file
    locks, so none can time out, and none depends on another being alive.
    """
    entries = Entries(clips, variants, codec, augmentation, cache)
    tokens, store = entries.tokens(), entries.store
    if damaged := int((tokens.places["shard"] == DAMAGED).sum()):
        console.note(f"damaged entries in {store.folder} are encoded again: {damaged:,}.")
    if (tokens.places["shard"] >= 0).all():
        return tokens
    parts = entries.parts(BATCH_SECONDS.get(device.type, BATCH_SECONDS["cpu"]))
    for slot in (*range(rank, ranks), *range(rank)):
        with locked(store.folder, slot, quietly=slot != rank):  # Whoever holds it may be making these very tokens.
            lacking = store.locate(entries.keys)["shard"] < 0
            if work := [rows for part in parts[slot::ranks] if (rows := [row for row in part if lacking[row]])]:
                _build(entries, work, codec.to(device), device)
    return entries.tokens()


def _build(entries: Entries, parts: list[list[int]], codec: Codec, device: torch.device) -> None:
    framing, most = Framing.of(codec), BATCH_SECONDS.get(device.type, BATCH_SECONDS["cpu"]) * codec.frame_rate

    def batches(part: int) -> Iterator[tuple[int, list[tuple[bytes, Window]]]]:
        """A part's batches, and then an empty one to end it."""
        by_file: dict[str, dict[bytes, Take]] = defaultdict(dict)
        for key, take in {entries.keys[row]: entries.take(row) for row in parts[part]}.items():
            by_file[take.clip.path][key] = take
        windows = (item for takes in by_file.values() for item in _windows(takes, framing))
        return ((part, batch) for batch in itertools.chain(_batched(windows, most), [[]]))

    threads = 1 if device.type == "cpu" else min(os.cpu_count() or 1, 8)
    readers = [itertools.chain.from_iterable(map(batches, range(n, len(parts), threads))) for n in range(threads)]
    pieces: dict[int, dict[bytes, bytearray]] = defaultdict(lambda: defaultdict(bytearray))
    total = sum(framing.frames(entries.take(row)) for rows in parts for row in rows)
    with entries.store.appending() as put, console.progress("Encoding", total) as advance:
        for part, batch in _read_ahead(readers):
            made = encode([window for _, window in batch], codec, entries.augmentation, device)
            for (key, _), tokens in zip(batch, made, strict=True):
                pieces[part][key] += tokens.T.cpu().numpy().astype("<u2").tobytes()
            if batch:
                advance(sum(tokens.shape[1] for tokens in made))
            else:
                put(pieces.pop(part))


def _windows(takes: dict[bytes, Take], framing: Framing) -> Iterator[tuple[bytes, Window]]:
    """The overlapping chunks of one file's takes. The file is decoded once, and little of it is held."""
    chunk = round(CHUNK_SECONDS * framing.sample_rate / framing.hop)
    cuts = [
        (framing.cut(take, first, min(chunk, framing.frames(take) - first)), key)
        for key, take in takes.items()
        for first in range(0, framing.frames(take), chunk)
    ]
    clip = next(iter(takes.values())).clip
    held, end = [np.zeros(0, np.float32)], 0  # The samples that lie just before `end`.
    with closing(audio.stream(clip.path, framing.sample_rate)) as blocks:
        for cut, key in sorted(cuts, key=lambda item: item[0].start):
            while end < cut.stop and (block := next(blocks, None)) is not None:
                held, end = [*held, block] if end > cut.start else [block], end + len(block)
            joined = np.concatenate(held)
            held = [joined[max(len(joined) - max(end - cut.start, 0), 0) :]]
            check_unchanged(clip)  # Or these tokens would be stored under the old content's key.
            yield key, cut.window(held[0][: cut.stop - cut.start], takes[key].seed)


def _batched(items: Iterator[tuple[bytes, Window]], most_frames: float) -> Iterator[list[tuple[bytes, Window]]]:
    batch, frames = [], 0
    for item in items:
        batch.append(item)
        frames += item[1].frames
        if frames >= most_frames:
            yield batch
            batch, frames = [], 0
    if batch:
        yield batch


def _read_ahead(readers: Sequence[Iterator[Any]]) -> Iterator[Any]:
    """Run each reader in a thread, and take their items in turn so that the order never varies."""

    def fill(reader: Iterator[Any], ready: queue.Queue[Any]) -> None:
        try:
            for item in itertools.chain(reader, [None]):
                ready.put(item)
        except Exception as error:
            ready.put(error)

    queues: list[queue.Queue[Any]] = [queue.Queue(3) for _ in readers]
    for reader, ready in zip(readers, queues, strict=True):
        threading.Thread(target=fill, args=(reader, ready), daemon=True).start()
    while queues:
        for ready in list(queues):
            item = ready.get()
            if isinstance(item, Exception):
                raise item
            if item is None:
                queues.remove(ready)
            else:
                yield item
