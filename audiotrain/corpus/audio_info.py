"""What a file's samples say about it, gathered a block at a time."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tinytag import TinyTag, TinyTagException

from audiotrain import audio
from audiotrain.corpus.fields import clean, field_name
from audiotrain.utils import console
from audiotrain.utils.cache_store import Store, key_of
from audiotrain.utils.garbage_collection import collecting

FULL_SCALE = 0.999
CANCELLED_SHARE = 0.3  # Of the power that the mix of unrelated channels would have.
FRAME_SECONDS = 0.02
CLICK_FRAMES = 5  # So many of the loudest frames say nothing of the level.
SILENCE_DB = 45  # Below the loudest sound.
OVER_NOISE_DB = 8  # What is no further above the noise is silence too,
SOFT_SPEECH_DB = 30  # unless it is this near to the loudest sound.


class Levels:
    """Of the mono signal that training hears: the channels' mean, or one `channel`."""

    def __init__(self, rate: int, channels: int, channel: int | None = None) -> None:
        self.frames = 0
        self.clipped_samples = 0
        self.samples_hash = hashlib.sha256()
        self._rate = rate
        self._channel = channel
        self._lowest = np.inf
        self._highest = -np.inf
        self._mono_energy = 0.0
        self._channel_energies = np.zeros(channels)
        self._frame_length = max(round(FRAME_SECONDS * rate), 1)
        self._unframed = np.zeros(0, np.float32)
        self._frame_powers = [np.zeros(0, np.float32)]

    def add(self, block: np.ndarray) -> None:
        mono = audio.to_mono(block, self._channel)
        self.frames += len(block)
        self.clipped_samples += int(np.count_nonzero(np.abs(block) >= FULL_SCALE))
        self.samples_hash.update(mono.tobytes())
        self._lowest = float(mono.min(initial=self._lowest))
        self._highest = float(mono.max(initial=self._highest))
        if block.shape[1] > 1:
            self._mono_energy += float(mono @ mono)
            self._channel_energies += [channel @ channel for channel in block.T]

        samples = np.concatenate([self._unframed, mono])
        whole = len(samples) - len(samples) % self._frame_length
        self._frame_powers.append(samples[:whole].reshape(-1, self._frame_length).var(1))
        self._unframed = samples[whole:]

    @property
    def peak(self) -> float:
        return max(-self._lowest, self._highest)

    @property
    def swing(self) -> float:
        """The peak without any constant offset, which makes no sound."""
        return (self._highest - self._lowest) / 2

    def channel_to_read_alone(self) -> int | None:
        """The loudest one, if mixing the channels would cancel most of the sound."""
        energies = self._channel_energies
        if self._mono_energy < CANCELLED_SHARE * energies.sum() / len(energies) ** 2:
            return int(energies.argmax())
        return None

    def silence_at_ends(self) -> tuple[float, float]:
        """The seconds before the first sound, and after the last."""
        decibels = 10 * np.log10(np.concatenate(self._frame_powers) + 1e-14)
        if len(decibels) <= CLICK_FRAMES:
            return 0.0, 0.0
        ordered = np.sort(decibels)
        loudest = ordered[-CLICK_FRAMES]
        over_noise = min(ordered[len(ordered) // 10] + OVER_NOISE_DB, loudest - SOFT_SPEECH_DB)
        sounding = np.flatnonzero(decibels >= max(loudest - SILENCE_DB, over_noise))
        if not len(sounding):
            return 0.0, 0.0
        seconds = self._frame_length / self._rate
        return round(float(sounding[0] * seconds), 3), round(float((len(decibels) - 1 - sounding[-1]) * seconds), 3)


METHOD = 3  # Raise it when `inspect` changes, so that files are read again.
FILES_AT_ONCE = 256
MAX_THREADS = 16
DIGEST_CHARACTERS = 32
# Encoders' padding makes honest headers differ by a little. A truncated file is short by more than both of these.
MIN_SHARE_OF_PROMISE = 0.98
PADDING_SECONDS = 0.2
EMBEDDED_TAGS = ("title", "artist", "album", "genre", "bpm", "key", "moods", "instrument", "keywords", "description")
# What rippers, players and video sites put in a tag when they know nothing.
PLACEHOLDER = re.compile(
    r"[<\[(]?(unknown|untitled|various)( (artists?|album|genre|title))?[>\])]?( \(.*\))?"
    r"|(audio ?)?track ?\d+|no (artist|album|genre|title)|other|genre",
    re.IGNORECASE,
)
VIDEO_CATEGORIES = {
    "autos & vehicles", "education", "entertainment", "film & animation", "gaming", "howto & style", "music",
    "news & politics", "nonprofits & activism", "people & blogs", "pets & animals", "science & technology", "sports",
    "travel & events",
}  # fmt: skip
DOWNLOADER_TAGS = ("purl", "synopsis", "ldes")  # With these, the description is the text of a web page.
ADVERT = re.compile(
    r"https?://|www\.|\w\.com\b|[©℗]|all rights reserved|provided to youtube|subscribe|follow (us|me)", re.IGNORECASE
)


class AudioInfo(NamedTuple):
    """The cache holds these as a JSON list, so their order is fixed."""

    fault: str = ""  # Why the file cannot be used: a problem's reason, or empty.
    detail: str = ""
    digest: str = ""  # Of the file's bytes.
    sound: str = ""  # The digest of its samples, which copies with other tags share.
    frames: int = 0
    rate: int = 0
    peak: float = 0.0  # Of the channels' mean.
    clipped: float = 0.0  # The share of samples at full scale.
    tags: dict[str, str] | None = None
    channel: int | None = None  # The one that training hears, where the channels' mean cancels.
    swing: float = 0.0  # The peak of what training hears, without any constant offset.
    silence_before: float = 0.0  # In seconds.
    silence_after: float = 0.0
    gain: float = 1.0  # These three are as in `Decoder`.
    stated_frames: int = 0
    tracks: Sequence[str] = ()


def stamp_of(path: audio.AudioRef) -> bytes:
    """Changes whenever the file may have. Its change time counts because no program can set that back."""
    if isinstance(path, audio.Member):
        return key_of(stamp_of(path.shard), path.place, path.size, path.column)
    try:
        stat = os.stat(path)
    except OSError:
        return b""
    return key_of(METHOD, os.fspath(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def audio_info_of(paths: Sequence[audio.AudioRef], cache: Path) -> Iterator[tuple[bytes, AudioInfo]]:
    """Each file's stamp and facts, in order. Only files that the cache does not know are decoded."""
    store = Store(cache / "audit")
    stamps = [stamp_of(path) for path in paths]
    places = store.locate(stamps)
    unknown_rows = np.flatnonzero(places["shard"] < 0)
    faulty: dict[int, AudioInfo] = {}
    if len(unknown_rows):
        faulty = _inspect_into(store, unknown_rows, paths, stamps)
        places = store.locate(stamps)
    for start in range(0, len(stamps), FILES_AT_ONCE):
        stored = _read_stored(store, places[start : start + FILES_AT_ONCE])
        for row, fields in enumerate(stored, start):
            yield stamps[row], faulty.get(row) or AudioInfo(*fields)


def _inspect_into(
    store: Store, rows: np.ndarray, paths: Sequence[audio.AudioRef], stamps: list[bytes]
) -> dict[int, AudioInfo]:
    """Store the facts of the sound files among `rows`, and return those of the faulty ones, by row.

    A fault is never stored, since it may be a passing one, such as a share that was not mounted.
    """
    faulty = {}
    with (
        store.appending() as put,
        console.progress("Checking audio", len(rows)) as advance,
        collecting(True),  # Decoders make cycles that hold open files.
        ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as pool,
    ):
        for start in range(0, len(rows), FILES_AT_ONCE):
            batch = rows[start : start + FILES_AT_ONCE].tolist()
            inspected = pool.map(inspect, [paths[row] for row in batch])
            for row, facts in zip(batch, inspected, strict=True):
                if facts.fault:
                    faulty[row] = facts
                else:
                    put({stamps[row]: json.dumps(facts).encode()})
                advance(1)
    return faulty


def _read_stored(store: Store, places: np.ndarray) -> list[list[Any]]:
    """The fields at each place, or none. They are parsed together, which is several times as fast."""
    values: list[bytes | memoryview] = []
    for place in places.tolist():
        shard = place[0]
        values.append(store.read(place) if shard >= 0 else b"[]")
    return json.loads(b"[" + b",".join(values) + b"]")


def inspect(path: audio.AudioRef) -> AudioInfo:
    """Decode a whole file. What is wrong with it is returned as a `fault`, and not raised."""
    file = path.shard if isinstance(path, audio.Member) else path
    if not os.path.isfile(file):
        return AudioInfo("missing", "it is not there, or is a link to nothing")
    if not os.path.getsize(file):
        return AudioInfo("empty", "it has no bytes")

    facts = _measure(path, channel=None)
    if facts.channel is None:
        return facts
    return _measure(path, facts.channel)._replace(peak=facts.peak, channel=facts.channel)


def _measure(path: audio.AudioRef, channel: int | None) -> AudioInfo:
    levels = None
    try:
        with audio.decode(path) as source:
            levels = Levels(source.rate, source.channels, channel)
            for block in source.blocks:
                if not np.isfinite(block).all():
                    seconds = levels.frames / source.rate
                    return AudioInfo("not finite", f"it has NaN or infinite samples from {seconds:.0f} s on")
                levels.add(block)
            with audio.open_bytes(path) as file:
                file_hash = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
    except audio.AudioError as error:
        broke_off = bool(levels and levels.frames) or "lost sync" in error.cause
        return AudioInfo("truncated" if broke_off else "unreadable", error.cause)

    truncation = _truncation(source, levels.frames)
    if truncation:
        return AudioInfo("truncated", truncation)
    if not levels.frames:
        return AudioInfo("empty", "it has no samples")
    silence_before, silence_after = levels.silence_at_ends()
    return AudioInfo(
        digest=file_hash.hexdigest()[:DIGEST_CHARACTERS],
        sound=levels.samples_hash.hexdigest()[:DIGEST_CHARACTERS],
        frames=levels.frames,
        rate=source.rate,
        peak=levels.peak,
        clipped=levels.clipped_samples / levels.frames / source.channels,
        tags=_embedded_tags(path),
        channel=levels.channel_to_read_alone(),
        swing=levels.swing,
        silence_before=silence_before,
        silence_after=silence_after,
        gain=source.gain,
        stated_frames=source.stated_frames,
        tracks=[clean(name) for name in source.tracks],
    )


def _truncation(source: audio.Decoder, frames: int) -> str:
    """How a file that decoded to `frames` falls short of its container's word, or nothing."""
    seconds = frames / source.rate
    promised = source.promised_frames / source.rate
    falls_short = seconds < min(MIN_SHARE_OF_PROMISE * promised, promised - PADDING_SECONDS)
    if not (source.cut_off or falls_short):
        return ""
    if promised > seconds:
        return f"it breaks off after {seconds:.2f} s, though its header promises {promised:.2f} s"
    return f"it breaks off after {seconds:.2f} s"


def _embedded_tags(path: audio.AudioRef) -> dict[str, str]:
    try:
        if isinstance(path, audio.Member):
            embedded = TinyTag.get(file_obj=audio.open_bytes(path), duration=False).as_dict()
        else:
            embedded = TinyTag.get(path, duration=False).as_dict()
    except (TinyTagException, OSError):
        return {}  # Many formats have no tags, and the audio is sound.
    tags = {}
    for name, value in embedded.items():
        name = field_name(name).removeprefix("initial_")  # ID3 calls the key the initial key.
        tags[name] = clean(value)
    if ADVERT.search(tags.get("description", "")) or not tags.keys().isdisjoint(DOWNLOADER_TAGS):
        tags["description"] = ""
    if tags.get("genre", "").lower() in VIDEO_CATEGORIES:
        tags["genre"] = ""
    tags["artist"] = tags.get("artist", "").removesuffix(" - Topic")  # YouTube's name for an artist's channel.
    return {name: tags[name] for name in EMBEDDED_TAGS if tags.get(name) and not PLACEHOLDER.fullmatch(tags[name])}
