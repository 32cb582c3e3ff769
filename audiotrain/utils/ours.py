"""Telling what audiotrain made from what a user did: by content, so that it holds for copies and for any release."""

import hashlib
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from tinytag import TinyTag, TinyTagException

from audiotrain.utils.files import PARTIAL, StrPath

RUN_MARK = ".audiotrain-run"  # For a run that has written nothing else yet.
MIRROR_MARK = ".audiotrain-mirror"
LABELS_TABLE = "metadata.csv"
LABELS_RECORD = ".audiotrain-labels.json"
RUN_FOLDERS = (
    "checkpoints", "clip_lists", "evaluations", "labels", "references", "samples", "superseded", "tensorboard",
)  # fmt: skip
RUN_CONFIG_KEYS = (b"run_dir:", b"callbacks:", b"transformer_lm:", b"classifier_free_guidance:")
CHECKPOINT = re.compile(r"step_\d+\.ckpt")
CACHE_VERSION = re.compile(r"v\d+")
CACHE_PARTS = ("alignments", "audit", "chroma", "codecs", "demo", "labels", "phonemes", "tokens")
SHARD = re.compile(r"\d{20}-[0-9a-f]{8}\.(data|index)")
CHECKED = re.compile(r"[0-9a-f]{32}\.checked")
DEMO_TUNE = re.compile(r"[a-z]+_[A-G]_\d+_\d+\.flac")
DEMO_HEADER = b"file_name,instrument,key,bpm"
LOCK = re.compile(r"\.lock\d*")
DEBRIS = (".DS_Store", "Thumbs.db", "desktop.ini", "lost+found")  # What systems put in any folder.
AUDIO_COMMENT = "Made with audiotrain"  # The comment tag of generated audio. A stream has no more than this.
BEFORE_CHECKSUM = f"{AUDIO_COMMENT}, checksum "  # In a file, it goes on with a checksum of all the bytes after it.
AUDIO_TAG = re.compile(f"{AUDIO_COMMENT}|{BEFORE_CHECKSUM}[0-9a-f]{{8}}")
REPORT_HAS_CHECKSUM = b'<meta name="checksum"'
CHECKSUM_BITS = 32
BYTES_READ = 1 << 16


def is_run(folder: StrPath) -> bool:
    """Whether a run has been started there."""
    checkpoints = names_in(os.path.join(folder, "checkpoints"))
    if any(CHECKPOINT.fullmatch(name) for name in checkpoints):
        return True
    is_marked = os.path.isfile(os.path.join(folder, RUN_MARK))
    config = os.path.join(folder, "config.yaml")
    if not os.path.lexists(config):
        return is_marked
    # A run's config alone may be a copy that the user keeps.
    has_run = is_marked or os.path.isfile(os.path.join(folder, "metrics.jsonl"))
    return has_run and all(key in _start_of(config) for key in RUN_CONFIG_KEYS)


def is_cache(folder: StrPath) -> bool:
    """Whether it is the `v1` of a cache."""
    if not CACHE_VERSION.fullmatch(os.path.basename(folder)):
        return False
    parts = [os.path.join(folder, name) for name in CACHE_PARTS]
    parts += [os.path.join(folder, "remote", name) for name in names_in(os.path.join(folder, "remote"))]
    return any(names_in(part) and not foreign_in_cache(part) for part in parts)


def foreign_in_cache(part: StrPath) -> list[str]:
    """The paths in a part of a cache that audiotrain did not put there."""
    if is_mirror(part):
        return []
    paths = (os.path.join(part, name) for name in names_in(part))
    return [path for path in paths if not _belongs_in_cache(path)]


def holds_labels(folder: StrPath) -> bool:
    """Whether `label` has written there. A copy of the folder may lack its hidden record."""
    has_record = os.path.exists(os.path.join(folder, LABELS_RECORD))
    return has_record or b"model-labelled by " in _start_of(os.path.join(folder, LABELS_TABLE))


def is_mirror(folder: StrPath) -> bool:
    """Whether it is the cache's copy of a remote source, which may hold files of any name."""
    return os.path.isfile(os.path.join(folder, MIRROR_MARK))


def is_report(path: Path) -> bool:
    """False once it has been edited. A report of an earlier release has no checksum."""
    start = _start_of(path)
    return b": audiotrain report</title>" in start and (REPORT_HAS_CHECKSUM not in start or has_checksum(path))


def is_generated_audio(path: StrPath) -> bool:
    """Whether the file's comment tag is audiotrain's. The same words anywhere else in the file do not count."""
    return bool(_audio_tag(path))


def is_unedited_audio(path: Path) -> bool:
    """Whether it is generated audio as it was written. Editors keep tags, so the tag alone does not show that."""
    tag = _audio_tag(path)
    if not tag.startswith(BEFORE_CHECKSUM):
        return bool(tag)
    with open(path, "rb") as file:
        place = file.read(BYTES_READ).find(tag.encode())
        return place >= 0 and tag == BEFORE_CHECKSUM + checksum_from(file, place + len(tag))


def checksum_from(file: BinaryIO, offset: int) -> str:
    """Eight hexadecimal digits, for the bytes from there to the end."""
    file.seek(offset)
    return hashlib.file_digest(file, "sha256").hexdigest()[:8]  # type: ignore[call-overload]


def _audio_tag(path: StrPath) -> str:
    if not os.path.isfile(path):
        return ""
    try:
        with open(path, "rb") as file:  # Without a name, tinytag goes by the content and not by the extension.
            tags = TinyTag.get(file_obj=file, duration=False)
    except (TinyTagException, OSError):
        return ""
    # FFmpeg writes an MP3's comment as a user-defined ID3 frame, which tinytag calls _comment.
    return next(filter(AUDIO_TAG.fullmatch, [tags.comment or "", *tags.other.get("_comment", [])]), "")


def with_checksum(text: bytes) -> bytes:
    """Add the tag that marks subtitles or a report as generated and unedited.

    SRT has no comments, so the tag is a blank last line, whose spaces and tabs spell a checksum of the rest.
    """
    bits = f"{zlib.crc32(text):0{CHECKSUM_BITS}b}"
    return text + bits.replace("0", " ").replace("1", "\t").encode() + b"\n"


def has_checksum(path: Path) -> bool:
    """Whether a file is as `with_checksum` left it."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return content == with_checksum(content[: -CHECKSUM_BITS - 1])


def names_in(folder: StrPath) -> list[str]:
    """Sorted. What is no folder, or cannot be read, has none."""
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def without_debris(names: Iterable[str]) -> list[str]:
    return [name for name in names if name not in DEBRIS and not name.startswith("._")]


def _belongs_in_cache(path: str) -> bool:
    folder, name = os.path.split(path)
    if not os.path.isfile(path):
        return False
    if not without_debris([name]) or any(pattern.fullmatch(name) for pattern in (SHARD, CHECKED, LOCK, PARTIAL)):
        return True
    if os.path.basename(folder) != "demo":
        return False
    return bool(DEMO_TUNE.fullmatch(name)) or (name == "metadata.csv" and _start_of(path).startswith(DEMO_HEADER))


def _start_of(path: StrPath) -> bytes:
    if not os.path.isfile(path):  # Reading a pipe would wait for ever.
        return b""
    try:
        with open(path, "rb") as file:
            return file.read(BYTES_READ)
    except OSError:
        return b""
