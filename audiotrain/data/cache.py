"""The token cache: every variant of every clip, encoded once and shared by all runs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from audiotrain.codec.base import Codec
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import disk_cached, numbers_of
from audiotrain.data.augment import Augmentation
from audiotrain.data.chunks import KeyedWindow, batched, chunks_of_file, read_ahead
from audiotrain.data.encoding import EncodingWithinMemory
from audiotrain.data.places import checked_places
from audiotrain.data.variants import Variant, variant_of
from audiotrain.data.windows import Framing
from audiotrain.utils import console
from audiotrain.utils.cache_store import DAMAGED, Store, key_of, locked, plug_in_code
from audiotrain.utils.cores import usable_cores

METHOD = 1  # Raise it when decoding, resampling, chunking or a built-in transform changes its output.
CHUNK_SECONDS = 30
BATCH_SECONDS = {"cpu": 100, "cuda": 180}  # On a GPU, EnCodec needs about 35 MB for each second in a batch.
MAX_READER_THREADS = 8
TOKEN_DTYPE = "<u2"  # An entry is [T, K] of these.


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
    return np.fromiter((_key(variant, transforms_key, channels) for variant in all_variants), "S16")


def _key(variant: Variant, transforms_key: bytes, channels: int) -> bytes:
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

    Each rank makes its share of the parts, and then whatever is left of the others' shares. They meet only at file
    locks, so none can time out, and none depends on another being alive.
    """
    entries = CacheEntries(clips, variants, codec, augmentation, cache, channels)
    tokens = entries.tokens()
    damaged = int((tokens.places["shard"] == DAMAGED).sum())
    if damaged:
        console.warn(f"damaged entries in {entries.store.folder} are encoded again: {damaged:,}.")
    if tokens.is_stored.all():
        return tokens

    parts = entries.parts(_batch_seconds(device) / channels)
    for offset in range(ranks):
        slot = (rank + offset) % ranks
        # Whoever holds the lock may be making these very tokens, so what is missing is known only afterwards.
        with locked(entries.store.folder, slot, quietly=slot != rank):
            missing = _missing_rows(entries, parts[slot::ranks])
            if missing:
                _encode_parts(entries, missing, codec.to(device), device)
    return entries.tokens()


def _batch_seconds(device: torch.device) -> float:
    return BATCH_SECONDS.get(device.type, BATCH_SECONDS["cpu"])


def _missing_rows(entries: CacheEntries, parts: list[list[int]]) -> list[list[int]]:
    """The parts without their stored rows, and without those that this leaves empty."""
    is_stored = entries.tokens().is_stored.ravel()
    missing = []
    for part in parts:
        rows = [row for row in part if not is_stored[row]]
        if rows:
            missing.append(rows)
    return missing


def _encode_parts(entries: CacheEntries, parts: list[list[int]], codec: Codec, device: torch.device) -> None:
    framing = Framing.of(codec, entries.channels)
    batch_frames = _batch_seconds(device) * codec.frame_rate / entries.channels
    threads = 1 if device.type == "cpu" else min(usable_cores(), MAX_READER_THREADS)
    numbered_parts = list(enumerate(parts))
    readers = [_read_parts(entries, numbered_parts[n::threads], framing, batch_frames) for n in range(threads)]

    total_frames = sum(framing.frames(entries.variant(row)) for row in itertools.chain.from_iterable(parts))
    unfinished: dict[int, dict[bytes, bytearray]] = defaultdict(lambda: defaultdict(bytearray))
    encode = EncodingWithinMemory(codec, entries.augmentation, device)
    with entries.store.appending() as put, console.progress("Encoding", total_frames) as advance:
        for part, batch in read_ahead(readers):
            encoded = encode([chunk.window for chunk in batch])
            for chunk, tokens in zip(batch, encoded, strict=True):
                unfinished[part][chunk.key] += tokens.T.cpu().numpy().astype(TOKEN_DTYPE).tobytes()
            if batch:
                advance(sum(tokens.shape[1] for tokens in encoded))
            else:
                put(unfinished.pop(part))


def _read_parts(
    entries: CacheEntries, numbered_parts: Iterable[tuple[int, list[int]]], framing: Framing, batch_frames: float
) -> Iterator[tuple[int, list[KeyedWindow]]]:
    """Each part's batches, with its number, and then an empty batch to end it."""
    for number, rows in numbered_parts:
        for batch in batched(_chunks_of_part(entries, rows, framing), batch_frames):
            yield number, batch
        yield number, []


def _chunks_of_part(entries: CacheEntries, rows: list[int], framing: Framing) -> Iterator[KeyedWindow]:
    # By key first, so that two files with the same content are encoded once.
    variants = {entries.keys[row]: entries.variant(row) for row in rows}
    variants_by_file: dict[str, dict[bytes, Variant]] = defaultdict(dict)
    for key, variant in variants.items():
        variants_by_file[variant.clip.path][key] = variant

    chunk_frames = round(CHUNK_SECONDS * framing.sample_rate / framing.hop)
    for file_variants in variants_by_file.values():
        yield from chunks_of_file(file_variants, framing, chunk_frames)
