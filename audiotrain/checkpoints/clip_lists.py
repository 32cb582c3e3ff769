"""A run's record of its data: every clip with its text, its split and the digest of its file.

The file is gzipped JSON Lines. The first line has the format's version and the folders that the data was read from,
and each other line is a clip, without the fields that have their default.
"""

import gzip
import io
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from audiotrain import audio
from audiotrain.corpus.audio_info import with_audio_info
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import Corpus, disk_cached
from audiotrain.utils import console
from audiotrain.utils.errors import first_line

FORMAT = 1
CLIP_LISTS = "clip_lists"  # The subfolder of a run.
NAME_CHARACTERS = 16
IN_CACHE = ("stamp", "cleaned")  # The fields that depend on this machine, and are found again.
DEFAULTS = {field.name: getattr(Clip(""), field.name) for field in fields(Clip) if field.name not in IN_CACHE}
DIGEST_FIELDS = ("digest", "recording")


class ClipList(NamedTuple):
    layout: str
    folders: list[str]  # The sources' folders when the list was written.
    clips: list[Clip]
    rejected: list[Clip]  # Clips that a voice's aligner was fitted on, and then dropped.
    file_digests: dict[str, str]  # The hash of each file's bytes, by path.

    def moved_to(self, folders: Sequence[str]) -> "ClipList":
        """The same list for sources that now lie in these folders."""
        moves = [(old, new) for old, new in zip(self.folders, folders, strict=False) if old != new]
        if not moves:
            return self
        clips = [_moved(clip, moves) for clip in self.clips]
        rejected = [_moved(clip, moves) for clip in self.rejected]
        pairs = zip(self.clips + self.rejected, clips + rejected, strict=True)
        file_digests = {new.path: self.file_digests[old.path] for old, new in pairs}
        return ClipList(self.layout, list(folders), clips, rejected, file_digests)

    def as_corpus(self, cache: Path) -> Corpus | None:
        """The clips, ready to train on. None if any of their files is gone or has other content."""
        for clip, stamp, info in with_audio_info(self.clips + self.rejected, cache):
            if info.digest != self.file_digests[clip.path]:
                return None
            clip.stamp = stamp
        reviewed = [clip for clip in self.clips if clip.split != "test"] + self.rejected
        return Corpus(self.layout, self.clips, [], reviewed=reviewed)


def clip_list_path(run: Path, data_digest: str) -> Path:
    """A checkpoint finds its list by the data digest, so a run that was given new data has several lists."""
    return run / CLIP_LISTS / f"{data_digest[:NAME_CHARACTERS]}.jsonl.gz"


def encode_clip_list(corpus: Corpus, folders: Sequence[str], cache: Path) -> bytes:
    kept = set(map(id, corpus.clips)) if corpus.reviewed else set()
    rejected = [clip for clip in corpus.reviewed if id(clip) not in kept]
    return _encoded(corpus, rejected, list(folders), cache).tobytes()


def read_clip_list(checkpoint: Path, data_digest: str) -> ClipList | None:
    """The list of a checkpoint that is in a run's `checkpoints/` or `superseded/`, or None if there is no list."""
    candidates = [clip_list_path(folder, data_digest) for folder in checkpoint.absolute().parents[:3]]
    path = next(filter(Path.is_file, candidates), None)
    if path is None:
        return None
    try:
        with gzip.open(path) as lines:
            return _decoded(map(json.loads, lines))
    except (OSError, EOFError, ValueError, LookupError, TypeError) as error:
        console.warn(f"{path} cannot be read ({first_line(error)}), so it is ignored.")
        return None


@disk_cached
def _encoded(corpus: Corpus, rejected: list[Clip], folders: list[str], cache: Path) -> np.ndarray:
    """The file's bytes. They are an array so that `disk_cached` can store them."""
    content = io.BytesIO()
    with io.TextIOWrapper(gzip.GzipFile(fileobj=content, mode="wb", compresslevel=1, mtime=0), "ascii") as lines:
        print(json.dumps({"format": FORMAT, "layout": corpus.layout, "folders": folders}), file=lines)
        for clips, marks in ((corpus.clips, {}), (rejected, {"rejected": True})):
            for clip, _, info in with_audio_info(clips, cache):
                row = {name: value for name, default in DEFAULTS.items() if (value := getattr(clip, name)) != default}
                digests = {name: row.pop(name).hex() for name in DIGEST_FIELDS}
                row |= {name: digest for name, digest in digests.items() if digest != info.digest}
                print(json.dumps(row | {"file_digest": info.digest} | marks), file=lines)
    return np.frombuffer(content.getvalue(), np.uint8)


def _decoded(rows: Iterator[dict[str, Any]]) -> ClipList:
    header = next(rows, {})
    if header["format"] > FORMAT:
        raise ValueError("a newer audiotrain wrote it")
    stored = ClipList(header["layout"], header["folders"], [], [], {})
    for row in rows:
        file_digest = stored.file_digests[row["path"]] = row.pop("file_digest")
        clips = stored.rejected if row.pop("rejected", False) else stored.clips
        row |= {name: bytes.fromhex(row.get(name, file_digest)) for name in DIGEST_FIELDS}
        if "member" in row:
            row["member"] = audio.Member(*row["member"])
        clips.append(Clip(**row))
    return stored


def _moved(clip: Clip, moves: Sequence[tuple[str, str]]) -> Clip:
    """The clip at its new path. Audio outside a table's folder may have moved with the table, or stayed behind."""
    file = clip.member.shard if clip.member else clip.path
    inside = [(old, new) for old, new in moves if file.startswith(os.path.join(old, ""))]
    candidates = [os.path.normpath(os.path.join(new, os.path.relpath(file, old))) for old, new in inside or moves]
    fallback = candidates[0] if inside else file
    moved = next(filter(os.path.exists, candidates), fallback)
    if not clip.member:
        return replace(clip, path=moved)
    member = clip.member._replace(shard=moved)
    return replace(clip, path=str(member), member=member)
