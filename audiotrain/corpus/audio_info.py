"""Measuring an audio file by decoding all of it. The result is cached until the file changes."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tinytag import TinyTag, TinyTagException

from audiotrain import audio
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import clean, field_name
from audiotrain.utils import console
from audiotrain.utils.cache_store import Store, key_of
from audiotrain.utils.importing import collecting

VERSION = 3  # Part of the cache key. Raise it when `inspect` changes, so that files are measured again.
BATCH_SIZE = 256
MAX_THREADS = 16
DIGEST_CHARACTERS = 32
# An encoder's padding makes a header's length slightly wrong. A truncated file falls short by more than both of these.
MIN_SHARE_OF_STATED_LENGTH = 0.98
PADDING_SECONDS = 0.2

FULL_SCALE = 0.999
CANCELLED_SHARE = 0.3  # Of the power that a mix of unrelated channels would have.
WINDOW_SECONDS = 0.02
CLICK_WINDOWS = 5  # This many of the loudest windows may be clicks, and do not set the level.
SILENCE_DB = 45  # A window this far below the loudest sound is silence.
OVER_NOISE_DB = 8  # So is a window this close to the noise floor,
SOFT_SPEECH_DB = 30  # unless it is this close to the loudest sound.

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
    """The measurements of one file. The cache stores them as a JSON list, so their order is fixed."""

    fault: str = ""  # The reason why the file cannot be used, if it cannot.
    detail: str = ""
    digest: str = ""  # A hash of the file's bytes.
    sound: str = ""  # A hash of its samples, which is the same for copies with other tags.
    frames: int = 0
    rate: int = 0
    peak: float = 0.0  # Of the mean of the channels.
    clipped: float = 0.0  # The share of samples at full scale.
    tags: dict[str, str] | None = None
    channel: int | None = None  # The only channel to read, if the mean of the channels cancels.
    swing: float = 0.0  # The peak of the signal that is read, without any DC offset.
    silence_before: float = 0.0  # In seconds.
    silence_after: float = 0.0
    gain: float = 1.0  # These three are as in `audio.Decoder`.
    stated_frames: int = 0
    tracks: Sequence[str] = ()

    @property
    def seconds(self) -> float:
        return self.frames / self.rate


def stamp_of(path: audio.AudioRef) -> bytes:
    """A key that changes whenever the file may have. It includes the ctime, because no program can set that back."""
    if isinstance(path, audio.Member):
        return key_of(stamp_of(path.shard), path.place, path.size, path.column)
    try:
        stat = os.stat(path)
    except OSError:
        return b""
    return key_of(VERSION, os.fspath(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def check_unchanged(clip: Clip) -> None:
    if stamp_of(clip.ref) != clip.stamp:
        raise audio.AudioError(clip.path, "it changed after it was checked. Run the command again to check it anew")


def audio_info_of(paths: Sequence[audio.AudioRef], cache: Path) -> Iterator[tuple[bytes, AudioInfo]]:
    """Each file's stamp and measurements, in order. Only files that are not in the cache are decoded."""
    store = Store(cache / "audit")
    stamps = [stamp_of(path) for path in paths]
    places = store.locate(stamps)
    faulty: dict[int, AudioInfo] = {}
    if unknown := np.flatnonzero(places["shard"] < 0).tolist():
        with (
            store.appending() as put,
            console.progress("Checking audio", len(unknown)) as advance,
            collecting(True),  # Decoders make reference cycles that hold files open.
            ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as pool,
        ):
            for start in range(0, len(unknown), BATCH_SIZE):
                rows = unknown[start : start + BATCH_SIZE]
                for row, info in zip(rows, pool.map(inspect, [paths[row] for row in rows]), strict=True):
                    if info.fault:  # Never cached, since the cause may pass, as with a share that was not mounted.
                        faulty[row] = info
                    else:
                        put({stamps[row]: json.dumps(info).encode()})
                    advance(1)
        places = store.locate(stamps)
    for start in range(0, len(stamps), BATCH_SIZE):
        values = [
            store.read(place) if place[0] >= 0 else b"[]" for place in places[start : start + BATCH_SIZE].tolist()
        ]
        # One JSON array parses several times as fast as its items do one by one.
        for row, fields in enumerate(json.loads(b"[" + b",".join(values) + b"]"), start):
            yield stamps[row], faulty.get(row) or AudioInfo(*fields)


def with_audio_info(clips: Sequence[Clip], cache: Path) -> Iterator[tuple[Clip, bytes, AudioInfo]]:
    """Each clip with its file's stamp and measurements. Consecutive clips of one file share a lookup."""
    by_file = attrgetter("ref")
    files = audio_info_of([ref for ref, _ in groupby(clips, by_file)], cache)
    for (_, file_clips), (stamp, info) in zip(groupby(clips, by_file), files, strict=True):
        for clip in file_clips:
            yield clip, stamp, info


def inspect(path: audio.AudioRef) -> AudioInfo:
    """Decode a whole file. Anything wrong with it is returned as a `fault`, and not raised."""
    file = path.shard if isinstance(path, audio.Member) else path
    if not os.path.isfile(file):
        return AudioInfo("missing", "it is not there, or is a link to nothing")
    if not os.path.getsize(file):
        return AudioInfo("empty", "it has no bytes")
    mixed = _measure(path, channel=None)
    if mixed.channel is None:
        return mixed
    return _measure(path, mixed.channel)._replace(peak=mixed.peak, channel=mixed.channel)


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

    seconds, stated = levels.frames / source.rate, source.promised_frames / source.rate
    if source.cut_off or seconds < min(MIN_SHARE_OF_STATED_LENGTH * stated, stated - PADDING_SECONDS):
        header = f", though its header promises {stated:.2f} s" if stated > seconds else ""
        return AudioInfo("truncated", f"it breaks off after {seconds:.2f} s{header}")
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


def _embedded_tags(path: audio.AudioRef) -> dict[str, str]:
    try:
        if isinstance(path, audio.Member):
            embedded = TinyTag.get(file_obj=audio.open_bytes(path), duration=False).as_dict()
        else:
            embedded = TinyTag.get(path, duration=False).as_dict()
    except (TinyTagException, OSError):
        return {}  # Many formats have no tags, and the audio itself has already decoded.
    # ID3 calls the musical key the initial key.
    tags = {field_name(name).removeprefix("initial_"): clean(value) for name, value in embedded.items()}
    if ADVERT.search(tags.get("description", "")) or not tags.keys().isdisjoint(DOWNLOADER_TAGS):
        tags["description"] = ""
    if tags.get("genre", "").lower() in VIDEO_CATEGORIES:
        tags["genre"] = ""
    tags["artist"] = tags.get("artist", "").removesuffix(" - Topic")  # YouTube's name for an artist's channel.
    return {name: tags[name] for name in EMBEDDED_TAGS if tags.get(name) and not PLACEHOLDER.fullmatch(tags[name])}


class Levels:
    """Running statistics of the mono signal that training reads: the mean of the channels, or one `channel`."""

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
        self._window = max(round(WINDOW_SECONDS * rate), 1)
        self._leftover = np.zeros(0, np.float32)  # Samples that do not yet fill a window.
        self._window_powers = [np.zeros(0, np.float32)]

    def add(self, block: np.ndarray) -> None:
        """`block` is [frames, channels]."""
        mono = audio.to_mono(block, self._channel)
        self.frames += len(block)
        self.clipped_samples += int(np.count_nonzero(np.abs(block) >= FULL_SCALE))
        self.samples_hash.update(mono.tobytes())
        self._lowest = float(mono.min(initial=self._lowest))
        self._highest = float(mono.max(initial=self._highest))
        if block.shape[1] > 1:
            self._mono_energy += float(mono @ mono)
            self._channel_energies += [channel @ channel for channel in block.T]

        samples = np.concatenate([self._leftover, mono])
        whole = len(samples) - len(samples) % self._window
        self._window_powers.append(samples[:whole].reshape(-1, self._window).var(1))
        self._leftover = samples[whole:]

    @property
    def peak(self) -> float:
        return max(-self._lowest, self._highest)

    @property
    def swing(self) -> float:
        """The peak without any DC offset, which makes no sound."""
        return (self._highest - self._lowest) / 2

    def channel_to_read_alone(self) -> int | None:
        """The loudest channel, if mixing the channels would cancel most of the sound."""
        energies = self._channel_energies
        cancels = self._mono_energy < CANCELLED_SHARE * energies.sum() / len(energies) ** 2
        return int(energies.argmax()) if cancels else None

    def silence_at_ends(self) -> tuple[float, float]:
        """The seconds before the first sound, and after the last."""
        decibels = 10 * np.log10(np.concatenate(self._window_powers) + 1e-14)
        if len(decibels) <= CLICK_WINDOWS:
            return 0.0, 0.0
        ordered = np.sort(decibels)
        loudest = ordered[-CLICK_WINDOWS]
        over_noise = min(ordered[len(ordered) // 10] + OVER_NOISE_DB, loudest - SOFT_SPEECH_DB)
        sounding = np.flatnonzero(decibels >= max(loudest - SILENCE_DB, over_noise))
        if not len(sounding):
            return 0.0, 0.0
        seconds = self._window / self._rate
        return round(float(sounding[0] * seconds), 3), round(float((len(decibels) - 1 - sounding[-1]) * seconds), 3)
