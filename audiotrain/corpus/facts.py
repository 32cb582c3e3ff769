"""What is true of an audio file, found by decoding all of it once and then remembered."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tinytag import TinyTag, TinyTagException

from audiotrain import audio, console
from audiotrain.cache_store import Store, key_of
from audiotrain.corpus.fields import clean, field_name
from audiotrain.garbage_collection import collecting

METHOD = 1  # Raise it when `inspect` changes, so that files are read again.
FILES_AT_ONCE = 256
EMBEDDED_TAGS = ("title", "artist", "album", "genre", "bpm", "key", "moods", "instrument", "keywords", "description")


class Facts(NamedTuple):
    fault: str = ""  # Why the file cannot be used: a problem's reason, or empty.
    detail: str = ""
    digest: str = ""  # Of the file's bytes.
    sound: str = ""  # Of its samples, which copies with other tags share.
    frames: int = 0
    rate: int = 0
    peak: float = 0.0  # Of the channels' mean, which is what training hears.
    clipped: float = 0.0  # The share of samples at full scale.
    tags: dict[str, str] | None = None


def stamp_of(path: str) -> bytes:
    """Changes whenever the file may have. Its change time counts because no program can set that back."""
    try:
        stat = os.stat(path)
    except OSError:
        return b""
    return key_of(METHOD, path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def facts_of(paths: Sequence[str], cache: Path) -> Iterator[tuple[bytes, Facts]]:
    """Each file's stamp and facts, in order."""
    store = Store(cache / "audit")
    stamps = [stamp_of(path) for path in paths]
    places = store.locate(stamps)
    unread = np.flatnonzero(places["shard"] < 0)
    fleeting: dict[int, Facts] = {}
    if len(unread):
        threads = min(os.cpu_count() or 1, 16)
        with store.appending() as put, console.progress("Checking audio", len(unread)) as advance:
            with collecting(True), ThreadPoolExecutor(threads) as pool:  # Decoders make cycles that hold open files.
                for start in range(0, len(unread), FILES_AT_ONCE):
                    rows = unread[start : start + FILES_AT_ONCE].tolist()
                    for row, facts in zip(rows, pool.map(inspect, [paths[row] for row in rows]), strict=True):
                        if facts.fault:  # It may be a passing one, such as a share that was not mounted.
                            fleeting[row] = facts
                        else:
                            put({stamps[row]: json.dumps(facts).encode()})
                        advance(1)
        places = store.locate(stamps)
    for start in range(0, len(stamps), FILES_AT_ONCE):  # Parsed together, which is several times as fast.
        values = (
            store.read(place) if place[0] >= 0 else b"[]" for place in places[start : start + FILES_AT_ONCE].tolist()
        )
        for row, stored in enumerate(json.loads(b"[" + b",".join(values) + b"]"), start):
            yield stamps[row], fleeting.get(row) or Facts(*stored)


def inspect(path: str) -> Facts:
    if not os.path.isfile(path):
        return Facts("missing", "it is not there, or is a link to nothing")
    if not os.path.getsize(path):
        return Facts("empty", "it has no bytes")
    frames = loud = 0
    peak, sound = 0.0, hashlib.sha256()
    try:
        with audio.decode(path) as source:
            for block in source.blocks:
                if not np.isfinite(block).all():
                    return Facts("not finite", f"it has NaN or infinite samples from {frames / source.rate:.0f} s on")
                mono = audio.to_mono(block)
                frames += len(block)
                peak = max(peak, float(np.abs(mono).max(initial=0)))
                loud += int(np.count_nonzero(np.abs(block) >= 0.999))
                sound.update(mono.tobytes())
            with open(path, "rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except audio.AudioError as error:
        return Facts("truncated" if frames or "lost sync" in error.cause else "unreadable", error.cause)
    seconds, promised = frames / source.rate, source.promised_frames / source.rate
    # Encoders' padding makes honest headers differ by a little.
    if source.cut_off or seconds < min(0.98 * promised, promised - 0.2):
        expected = f", though its header promises {promised:.2f} s" if promised > seconds else ""
        return Facts("truncated", f"it breaks off after {seconds:.2f} s{expected}")
    if not frames:
        return Facts("empty", "it has no samples")
    clipped = loud / frames / source.channels
    return Facts("", "", digest, sound.hexdigest()[:32], frames, source.rate, peak, clipped, _embedded_tags(path))


def _embedded_tags(path: str) -> dict[str, str]:
    try:
        found = TinyTag.get(path, duration=False).as_dict()
    except (TinyTagException, OSError):
        return {}  # Many formats have no tags, and the audio is sound.
    tags = {field_name(name).removeprefix("initial_"): clean(value) for name, value in found.items()}
    return {name: tags[name] for name in EMBEDDED_TAGS if tags.get(name)}
