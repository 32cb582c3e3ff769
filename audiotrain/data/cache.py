"""The token cache: every variant of every clip, encoded once and shared by all runs."""

import hashlib
import itertools
import json
import math
import zlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from audiotrain import audio
from audiotrain.codec.base import Codec
from audiotrain.corpus.audio_info import check_unchanged, stamp_of
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import disk_cached, numbers_of
from audiotrain.data.augment import Augmentation
from audiotrain.data.windows import Framing, Variant, Window, encode, variant_of
from audiotrain.utils import console
from audiotrain.utils.cache_store import DAMAGED, PLACE, Store, ignore_cache_errors, key_of, locked, plug_in_code
from audiotrain.utils.cores import usable_cores
from audiotrain.utils.devices import is_out_of_memory
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import write_bytes

METHOD = 1  # Raise it when decoding, resampling, chunking or a built-in transform changes its output.
CHUNK_SECONDS = 30
BATCH_SECONDS = {"cpu": 100, "cuda": 180}  # On a GPU, EnCodec needs about 35 MB for each second in a batch.
MAX_READER_THREADS = 8
TOKEN_DTYPE = "<u2"  # An entry is [T, K] of these.
ITEMS_AHEAD = 4  # For each reader thread.

KeyedWindow = tuple[bytes, Window]  # A window, and the key of the cache entry that its tokens are a part of.
Item = TypeVar("Item")


@dataclass
class CachedTokens:
    """The cached tokens of a list of clips. Variant 0 is the clean audio."""

    store: Store
    places: np.ndarray  # [clips, variants]
    codebooks: int

    def __call__(self, clip: int, variant: int) -> np.ndarray:
        """[K, T], mapped from disk."""
        entry = self.store.read_checked(self.places[clip, variant])
        return np.frombuffer(entry, TOKEN_DTYPE).reshape(-1, self.codebooks).T

    def __iter__(self) -> Iterator[np.ndarray]:
        """The tokens of every variant that is stored."""
        for clip, variant in np.argwhere(self.is_stored):
            yield self(clip, variant)

    @property
    def is_stored(self) -> np.ndarray:
        """[clips, variants]: False where an entry is missing or damaged."""
        return self.places["shard"] >= 0


class CacheEntries:
    """Where the variants of some clips are, or would be, in the cache. Each has the row `clip * variants + variant`."""

    def __init__(
        self,
        clips: Sequence[Clip],
        variants: int,
        codec: Codec,
        augmentation: Augmentation,
        cache: Path,
        channels: int = 1,
    ) -> None:
        self.clips = clips
        self.variants = variants
        self.augmentation = augmentation
        self.store = Store(cache / "tokens" / f"{codec.kind}-{codec.fingerprint()}{plug_in_code(codec)}")
        self.channels = channels
        self._codebooks = codec.codebooks * channels
        self.keys = _keys(clips, variants, augmentation, channels)

    def variant(self, row: int) -> Variant:
        clip, number = divmod(row, self.variants)
        return variant_of(self.clips[clip], number, self.augmentation)

    def tokens(self) -> CachedTokens:
        """What the cache holds now."""
        places = checked_places(self.store, self.keys).reshape(len(self.clips), self.variants)
        return CachedTokens(self.store, places, self._codebooks)

    def parts(self, seconds: float) -> list[list[int]]:
        """The rows, in groups of whole files of about this much audio. They depend on the clips alone.

        A part is batched in one way and stored all at once, so its tokens are the same to the bit whoever makes it
        and however often the build is killed.
        """
        # A shard is read from start to end. Files go by length, so that windows which can share a batch come together.
        order = [(clip.place_in_shard, clip.duration) for clip in self.clips]
        paths = [clip.path for clip in self.clips]
        durations = numbers_of(self.clips, "duration").tolist()
        in_order = sorted(range(len(order)), key=order.__getitem__)
        indices_by_file: dict[str, list[int]] = defaultdict(list)
        for index in in_order:
            indices_by_file[paths[index]].append(index)

        parts: list[list[int]] = []
        seconds_in_part = math.inf
        for indices in indices_by_file.values():
            if seconds_in_part >= seconds:
                parts.append([])
                seconds_in_part = 0
            for index in indices:
                first_row = index * self.variants
                parts[-1].extend(range(first_row, first_row + self.variants))
            seconds_in_part += self.variants * sum(durations[index] for index in indices)
        return parts


@disk_cached
def _keys(clips: Sequence[Clip], variants: int, augmentation: Augmentation, channels: int) -> np.ndarray:
    transforms_key = key_of(augmentation.identity)
    all_variants = (variant_of(clip, number, augmentation) for clip in clips for number in range(variants))
    return np.fromiter((variant_key(variant, transforms_key, channels) for variant in all_variants), "S16")


def variant_key(variant: Variant, transforms_key: bytes, channels: int) -> bytes:
    """A key for all that decides the samples of a variant."""
    clip = variant.clip
    clean: list[object] = [METHOD, CHUNK_SECONDS, clip.digest, clip.start, clip.duration]
    if channels > 1:
        clean.append("stereo")
    if variant.seed is None:  # So runs with any augmentation share the clean audio's tokens.
        return key_of(*clean)
    return key_of(*clean, variant.speed, variant.seed, transforms_key)


def cached_tokens(
    clips: Sequence[Clip],
    variants: int,
    codec: Codec,
    augmentation: Augmentation,
    cache: Path,
    device: torch.device,
    rank: int = 0,
    ranks: int = 1,
    channels: int = 1,
) -> CachedTokens:
    """The clips' tokens, encoding whichever variants the cache lacks.

    Each rank encodes its share of the parts, and then whatever is left of the other ranks' shares. Ranks meet only at
    file locks, so no rank can time out, and none depends on another being alive.
    """
    entries = CacheEntries(clips, variants, codec, augmentation, cache, channels)
    tokens = entries.tokens()
    damaged = int((tokens.places["shard"] == DAMAGED).sum())
    if damaged:
        console.warn(f"damaged entries in {entries.store.folder} are encoded again: {damaged:,}.")
    if tokens.is_stored.all():
        return tokens

    batch_seconds = BATCH_SECONDS.get(device.type, BATCH_SECONDS["cpu"])
    parts = entries.parts(batch_seconds / channels)
    for offset in range(ranks):
        slot = (rank + offset) % ranks
        # Whoever holds the lock may be making these very tokens, so what is missing is known only afterwards.
        with locked(entries.store.folder, slot, quietly=slot != rank):
            is_stored = entries.tokens().is_stored.ravel()
            missing = [[row for row in part if not is_stored[row]] for part in parts[slot::ranks]]
            if any(missing):
                batch_frames = batch_seconds * codec.frame_rate / channels
                _encode_parts(entries, list(filter(None, missing)), codec.to(device), device, batch_frames)
    return entries.tokens()


def _encode_parts(
    entries: CacheEntries, parts: list[list[int]], codec: Codec, device: torch.device, batch_frames: float
) -> None:
    framing = Framing.of(codec, entries.channels)
    threads = 1 if device.type == "cpu" else min(usable_cores(), MAX_READER_THREADS)
    numbered_parts = list(enumerate(parts))
    readers = [_read_parts(entries, numbered_parts[n::threads], framing, batch_frames) for n in range(threads)]

    total_frames = sum(framing.frames(entries.variant(row)) for row in itertools.chain.from_iterable(parts))
    unfinished: dict[int, dict[bytes, bytearray]] = defaultdict(lambda: defaultdict(bytearray))
    encode = EncodingWithinMemory(codec, entries.augmentation, device)
    with entries.store.appending() as put, console.progress("Encoding", total_frames) as advance:
        for part, batch in read_ahead(readers):
            encoded = encode([window for _, window in batch])
            for (key, _), tokens in zip(batch, encoded, strict=True):
                unfinished[part][key] += tokens.T.cpu().numpy().astype(TOKEN_DTYPE).tobytes()
            if batch:
                advance(sum(tokens.shape[1] for tokens in encoded))
            else:
                put(unfinished.pop(part))


def _read_parts(
    entries: CacheEntries, numbered_parts: Iterable[tuple[int, list[int]]], framing: Framing, batch_frames: float
) -> Iterator[tuple[int, list[KeyedWindow]]]:
    """Each part's batches, with its number, and then an empty batch to end it."""
    for number, rows in numbered_parts:
        # By key first, so that two files with the same content are encoded once.
        variants = {entries.keys[row]: entries.variant(row) for row in rows}
        variants_by_file: dict[audio.AudioRef, dict[bytes, Variant]] = defaultdict(dict)
        for key, variant in variants.items():
            variants_by_file[variant.clip.ref][key] = variant

        batch: list[KeyedWindow] = []
        frames = 0
        for file_variants in variants_by_file.values():
            for key, window in _chunks_of_file(file_variants, framing):
                batch.append((key, window))
                frames += window.frames
                if frames >= batch_frames:
                    yield number, batch
                    batch, frames = [], 0
        if batch:
            yield number, batch
        yield number, []


def _chunks_of_file(variants: Mapping[bytes, Variant], framing: Framing) -> Iterator[KeyedWindow]:
    """The overlapping chunks of one file's variants. The file is decoded once, and little of it is in memory."""
    chunk_frames = round(CHUNK_SECONDS * framing.sample_rate / framing.hop)
    plan: list[KeyedWindow] = []
    for key, variant in variants.items():
        total = framing.frames(variant)
        for first in range(0, total, chunk_frames):
            frames = min(chunk_frames, total - first)
            plan.append((key, framing.locate(variant, first, frames)))
    plan.sort(key=lambda item: item[1].start)

    clip = next(iter(variants.values())).clip
    with closing(clip.stream(framing.sample_rate, framing.channels)) as blocks:
        reader = _ForwardReader(blocks, framing.channels)
        for key, window in plan:
            samples = reader.read(window.start, window.stop)
            check_unchanged(clip)  # Or these tokens would be stored under the old content's key.
            yield key, window.filled(samples)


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


def read_ahead(readers: Sequence[Iterator[Item]]) -> Iterator[Item]:
    """Run each reader in a thread of its own, and take their items in turn so that the order never varies."""
    threads = {reader: ThreadPoolExecutor(1) for reader in readers}

    def request(reader: Iterator[Item]) -> tuple[Iterator[Item], Future[Item | None]]:
        return reader, threads[reader].submit(lambda: next(reader, None))

    try:
        pending = deque(request(reader) for _ in range(ITEMS_AHEAD) for reader in readers)
        while pending:
            reader, future = pending.popleft()
            if (item := future.result()) is not None:
                pending.append(request(reader))
                yield item
    finally:
        for thread in threads.values():
            thread.shutdown(wait=False, cancel_futures=True)


class EncodingWithinMemory:
    """Encodes windows. A batch that runs out of memory is halved, and so is every later batch that is as large."""

    def __init__(self, codec: Codec, augmentation: Augmentation, device: torch.device) -> None:
        self._codec = codec
        self._augmentation = augmentation
        self._device = device
        self._too_many_frames = float("inf")

    def __call__(self, windows: Sequence[Window]) -> list[Tensor]:
        frames = sum(window.frames for window in windows)
        if frames < self._too_many_frames or len(windows) == 1:
            try:
                return encode(windows, self._codec, self._augmentation, self._device)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # The retry is outside the `except` block, because the error's traceback holds on to the tensors.
            seconds = frames / self._codec.frame_rate
            if len(windows) == 1:
                raise UserError(
                    f"Out of memory on {self._device} while encoding only {seconds:.0f} s of audio. Close other "
                    "programs that use it, or build the cache with trainer.accelerator=cpu. What is already encoded "
                    "is kept."
                )
            console.warn(
                f"{seconds:.0f} s of audio do not fit on {self._device} at once, so less is encoded at a time."
            )
            self._too_many_frames = frames
            torch.cuda.empty_cache()
        half = len(windows) // 2
        return self(windows[:half]) + self(windows[half:])


def checked_places(store: Store, keys: np.ndarray) -> np.ndarray:
    """`store.locate`, but the checksums are verified only once, and again after a shard's file has changed.

    Damage that leaves a file's times alone is still found, when the entry is read.
    """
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
    """The recorded places, or None if they are out of date. They are memory-mapped, so that all ranks share them."""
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
