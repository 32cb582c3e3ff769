"""The token cache: every take of every clip, encoded once and shared by all runs."""

import itertools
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
from audiotrain.codec.base import Codec
from audiotrain.corpus.clip import Clip
from audiotrain.data.augment import Augmentation
from audiotrain.data.takes import Framing, Take, Window, check_unchanged, encode
from audiotrain.store import DAMAGED, Store, key_of, locked

METHOD = 1  # Raise it when decoding, resampling, chunking or a built-in transform changes its output.
CHUNK_SECONDS = 30
BATCH_SECONDS = {"cpu": 20, "cuda": 180}  # EnCodec needs about 35 MB for each second in a batch.


@dataclass
class Tokens:
    """The cached tokens of a list of clips. Variant 0 is the clean audio."""

    store: Store
    places: np.ndarray  # [clips, variants]
    codebooks: int

    def __call__(self, clip: int, variant: int) -> np.ndarray:
        """[K, T], mapped from disk."""
        return np.frombuffer(self.store.read(self.places[clip, variant]), "<u2").reshape(-1, self.codebooks).T


def variant_of(clip: Clip, variant: int, augmentation: Augmentation) -> Take:
    if variant == 0:
        return Take(clip)
    seed = int.from_bytes(key_of(clip.digest, clip.start)[:7])
    return Take(clip, augmentation.speed(clip, seed + variant), seed + variant)


def cached_tokens(
    clips: Sequence[Clip], variants: int, codec: Codec, augmentation: Augmentation, cache: Path, device: torch.device
) -> Tokens:
    """The clips' tokens, encoding whichever takes the cache lacks."""
    store = Store(cache / "tokens" / f"{codec.kind}-{codec.fingerprint()}")
    augmented = key_of(augmentation.identity)

    def take(row: int) -> Take:
        return variant_of(clips[row // variants], row % variants, augmentation)

    def key(take: Take) -> bytes:
        changes = () if take.seed is None else (take.speed, take.seed, augmented)
        return key_of(METHOD, CHUNK_SECONDS, take.clip.digest, take.clip.start, take.clip.duration, *changes)

    keys = np.fromiter((key(take(row)) for row in range(len(clips) * variants)), "S16")
    places = store.locate(keys)
    if (places["shard"] < 0).any():
        with locked(store.folder):  # Whoever holds it may be making these very tokens.
            places = store.locate(keys)
            if damaged := int((places["shard"] == DAMAGED).sum()):
                console.note(f"damaged entries in {store.folder} are encoded again: {damaged:,}.")
            lacking = {keys[row]: take(row) for row in np.flatnonzero(places["shard"] < 0).tolist()}
            if lacking:
                _build(lacking, store, codec.to(device), augmentation, device)
                places = store.locate(keys)
    return Tokens(store, places.reshape(len(clips), variants), codec.codebooks)


def _build(takes: dict[bytes, Take], store: Store, codec: Codec, augment: Augmentation, device: torch.device) -> None:
    framing = Framing.of(codec)
    by_file: dict[str, dict[bytes, Take]] = defaultdict(dict)
    # By length, so that windows which can share a batch come together.
    for key, take in sorted(takes.items(), key=lambda item: item[1].clip.duration):
        by_file[take.clip.path][key] = take
    files = list(by_file.values())
    threads = 1 if device.type == "cpu" else min(os.cpu_count() or 1, 8)
    readers = [(item for file in files[n::threads] for item in _windows(file, framing)) for n in range(threads)]
    most = BATCH_SECONDS.get(device.type, BATCH_SECONDS["cpu"]) * codec.frame_rate
    pieces: dict[bytes, list[np.ndarray]] = defaultdict(list)
    total = sum(map(framing.frames, takes.values()))
    with store.appending() as put, console.progress("Encoding", total) as advance:
        for batch in _batched(_read_ahead(readers), most):
            for (key, _), tokens in zip(batch, encode([w for _, w in batch], codec, augment, device), strict=True):
                pieces[key].append(tokens.T.cpu().numpy().astype("<u2"))
                if sum(map(len, pieces[key])) == framing.frames(takes[key]):
                    put(key, np.concatenate(pieces.pop(key)).tobytes())
                advance(tokens.shape[1])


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

    queues: list[queue.Queue[Any]] = [queue.Queue(8) for _ in readers]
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
