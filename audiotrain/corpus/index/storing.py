"""Writing a corpus's index, and opening it while it is true of the files."""

import functools
import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from audiotrain import audio
from audiotrain.corpus.clip import Clip, Corpus, Problem
from audiotrain.corpus.facts import inspect
from audiotrain.corpus.index.arrays import Mapped, packed
from audiotrain.corpus.index.freshness import Fingerprint, fingerprint_of, folders_behind, last_listing_change
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.walking import is_audio
from audiotrain.utils import registry
from audiotrain.utils.cache_store import Store, empty, ignore_cache_errors, key_of, locked

FEWEST_CLIPS = 5000  # Fewer are read again in well under a second.
HEADER = key_of("header")
MAY_PASS = ("unreadable", "truncated")  # As faults of a disk or a share do.


class Index:
    """There is one for each way of reading some sources. A change to their files replaces it."""

    def __init__(self, cache: Path, *how_it_is_read: object) -> None:
        self.folder = cache / "index" / key_of(how_it_is_read).hex()[:16]
        self._rules = key_of(_source_code(), registry.plug_in_kinds("layout")).hex()

    def open(self) -> Corpus | None:
        """None where there is none, or the files have changed."""
        stored = Store(self.folder).get(HEADER)
        header = json.loads(bytes(stored)) if stored else {}
        if header.get("rules") != self._rules or fingerprint_of(header["folders"]).digest != header["fingerprint"]:
            return None
        if header["working_folder"] not in (None, os.getcwd()):
            return None
        if not all(inspect(path).fault for path in header["faulty"]):
            return None
        return self._corpus(header)

    def store(self, corpus: Corpus, paths: Sequence[str], reading: Reading, began: int) -> Corpus:
        """Returns the corpus as it is mapped, or as it was if it gets no index. `began` is when it was read."""
        is_built_in = all(kind in registry.BUILT_IN["layout"] for kind in corpus.layout.split(" + "))
        if len(corpus.clips) < FEWEST_CLIPS or not is_built_in:  # A plug-in may read from anywhere.
            return corpus
        folders = folders_behind(corpus, paths, reading)
        fingerprint = fingerprint_of(folders)
        # What changed while the corpus was being read may or may not be in it.
        audio_folders = {os.path.dirname(clip.path) for clip in corpus.clips}
        last_change = max(fingerprint.last_change, last_listing_change(audio_folders))
        if not Fingerprint(fingerprint.digest, last_change).is_older_than(began):
            return corpus

        faulty = [problem.path for problem in corpus.problems if problem.reason in MAY_PASS]
        header = {
            "rules": self._rules,
            "folders": folders,
            "fingerprint": fingerprint.digest,
            "faulty": [path for path in faulty if is_audio(path) and os.path.isfile(path)],
            "working_folder": os.getcwd() if reading.working_folder_counts else None,
            "layout": corpus.layout,
            "notes": corpus.notes,
            "began": began,
        }
        with ignore_cache_errors():
            with locked(self.folder):
                made_meanwhile = self.open()  # By another rank.
                if made_meanwhile:
                    return made_meanwhile
                self._write(header, corpus)
        mapped = self._corpus(header) or corpus
        if isinstance(mapped.clips, Mapped):
            mapped.clips.held.extend(corpus.clips)
        return mapped

    def _write(self, header: dict[str, Any], corpus: Corpus) -> None:
        empty(self.folder)
        store = Store(self.folder)
        store.put(_key(header, "clips"), packed(map(_clip_record, corpus.clips)))
        store.put(_key(header, "problems"), packed(map(_problem_record, corpus.problems)))
        store.put(_key(header, "unread"), packed(corpus.unread.items()))
        store.put(HEADER, json.dumps(header).encode())  # Last, so that a kill leaves no index.

    def _corpus(self, header: dict[str, Any]) -> Corpus | None:
        parts: dict[str, Mapped[Any]] = {}
        for name, item_from in (("clips", _clip_from), ("problems", _problem_from), ("unread", tuple)):
            key = _key(header, name)
            content = Store(self.folder).get(key)
            if content is None:
                return None
            parts[name] = Mapped(self.folder, key, item_from, key, opened=content)
        unread = _Unread(parts["unread"])
        return Corpus(header["layout"], parts["clips"], parts["problems"], header["notes"], unread=unread)


class _Unread(Mapping[str, str]):
    """It is read only if it is asked about."""

    def __init__(self, pairs: Sequence[tuple[str, str]]) -> None:
        self._pairs = pairs

    @functools.cached_property
    def _reasons(self) -> dict[str, str]:
        return dict(self._pairs)

    def __getitem__(self, path: str) -> str:
        return self._reasons[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._reasons)

    def __len__(self) -> int:
        return len(self._pairs)


def _key(header: dict[str, Any], part: str) -> bytes:
    return key_of(header["fingerprint"], header["began"], part)


def _clip_record(clip: Clip) -> list[Any]:
    described = [clip.path, clip.text, clip.speaker, clip.tags, clip.split, clip.weight, clip.start, clip.end]
    digests = [clip.digest.hex(), "" if clip.recording == clip.digest else clip.recording.hex(), clip.stamp.hex()]
    return [*described, clip.duration, clip.sample_rate, clip.source, *digests, clip.channel, clip.member]


def _clip_from(record: list[Any]) -> Clip:
    *plain, digest, recording, stamp, channel, member = record
    clip = Clip(*plain)
    clip.digest = bytes.fromhex(digest)
    clip.recording = bytes.fromhex(recording or digest)
    clip.stamp = bytes.fromhex(stamp)
    clip.channel = channel
    clip.member = audio.Member(*member) if member else None
    return clip


def _problem_record(problem: Problem) -> list[Any]:
    return [problem.path, problem.reason, problem.detail, problem.dropped]


def _problem_from(record: list[Any]) -> Problem:
    return Problem(*record)


@functools.cache
def _source_code() -> str:
    """An index, and all that is remembered with it, is what this very code made of the files."""
    digest = hashlib.blake2b(digest_size=16)
    package = Path(audio.__file__).parents[1]
    for path in sorted([*package.rglob("*.py"), *package.rglob("*.toml")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()
