"""Protecting the user's files: recognising what audiotrain wrote, and checking output paths before any work starts.

audiotrain's own files and folders are recognised by their content, which also works for copies and for the output of
earlier releases. Any other file is replaced only with `--overwrite`, and a command's input is never replaced. The
`check_*` functions raise `UserError` and change nothing on disk.
"""

import hashlib
import os
import re
import stat
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

from tinytag import TinyTag, TinyTagException

from audiotrain.utils.errors import UserError, listing, shell_command
from audiotrain.utils.files import PARTIAL, StrPath

RUN_MARK = ".audiotrain-run"  # Identifies a run folder that has no other file yet.
MIRROR_MARK = ".audiotrain-mirror"
LABELS_TABLE = "metadata.csv"
LABELS_RECORD = ".audiotrain-labels.json"
RUN_FOLDERS = (
    "checkpoints", "clip_lists", "evaluations", "labels", "references", "samples", "superseded", "tensorboard",
)  # fmt: skip
RUN_CONFIG_KEYS = (b"run_dir:", b"callbacks:", b"transformer_lm:", b"classifier_free_guidance:")
CHECKPOINT = re.compile(r"step_\d+\.ckpt")
CACHE_VERSION = re.compile(r"v\d+")
CACHE_PARTS = (
    "alignments", "audit", "beats", "chroma", "cleaned", "codecs", "conditions", "demo", "labels", "phonemes", "rooms",
    "tokens",
)  # fmt: skip
SHARD = re.compile(r"\d{20}-[0-9a-f]{8}\.(data|index)")
CHECKED = re.compile(r"[0-9a-f]{32}\.checked")
DEMO_TUNE = re.compile(r"[a-z]+_[A-G]_\d+_\d+\.flac")
DEMO_HEADER = b"file_name,instrument,key,bpm"
LOCK = re.compile(r"\.lock\d*")
SYSTEM_FILES = (".DS_Store", "Thumbs.db", "desktop.ini", "lost+found")
AUDIO_COMMENT = "Made with audiotrain"  # The comment tag of generated audio. Streamed audio has only this.
BEFORE_CHECKSUM = f"{AUDIO_COMMENT}, checksum "  # In a file, a checksum of the audio follows this.
AUDIO_TAG = re.compile(f"{AUDIO_COMMENT}|{BEFORE_CHECKSUM}[0-9a-f]{{8}}")
REPORT_HAS_CHECKSUM = b'<meta name="checksum"'
CHECKSUM_BITS = 32
CHECKSUM_DIGITS = 8
BYTES_READ = 1 << 16
NAMES_LISTED = 3


def is_run(folder: StrPath) -> bool:
    """Whether a training run has been started in the folder."""
    checkpoints = names_in(os.path.join(folder, "checkpoints"))
    if any(CHECKPOINT.fullmatch(name) for name in checkpoints):
        return True
    is_marked = os.path.isfile(os.path.join(folder, RUN_MARK))
    config = os.path.join(folder, "config.yaml")
    if not os.path.lexists(config):
        return is_marked
    # A run's config alone may be a copy that the user keeps.
    has_run = is_marked or os.path.isfile(os.path.join(folder, "metrics.jsonl"))
    return has_run and all(key in _first_bytes(config) for key in RUN_CONFIG_KEYS)


def is_cache(folder: StrPath) -> bool:
    """Whether the folder is the version folder of a cache, such as ~/.cache/audiotrain/v1."""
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


def is_labels_folder(folder: StrPath) -> bool:
    """Whether `label` wrote the folder. A copy of the folder may lack the hidden record, so the table counts too."""
    has_record = os.path.exists(os.path.join(folder, LABELS_RECORD))
    return has_record or b"model-labelled by " in _first_bytes(os.path.join(folder, LABELS_TABLE))


def is_mirror(folder: StrPath) -> bool:
    """Whether the folder is the cache's copy of a remote source, which may hold files of any name."""
    return os.path.isfile(os.path.join(folder, MIRROR_MARK))


def is_report(path: Path) -> bool:
    """Whether the file is an unedited HTML report. Reports of earlier releases have no checksum."""
    start = _first_bytes(path)
    return b": audiotrain report</title>" in start and (REPORT_HAS_CHECKSUM not in start or has_checksum(path))


def is_generated_audio(path: StrPath) -> bool:
    """Whether the file's comment tag is audiotrain's. The same words anywhere else in the file do not count."""
    return bool(_audio_tag(path))


def is_unedited_audio(path: Path) -> bool:
    """Whether the file is generated audio, unchanged since. Audio editors keep tags, so the checksum is compared."""
    tag = _audio_tag(path)
    if not tag.startswith(BEFORE_CHECKSUM):
        return bool(tag)
    with open(path, "rb") as file:
        end = end_of_tag(file, tag)
        return end > 0 and tag == BEFORE_CHECKSUM + audio_checksum(file, end)


def end_of_tag(file: BinaryIO, tag: str) -> int:
    """The offset after a tag, or 0 if the file lacks it. In an MP4 file the tag follows megabytes of index."""
    file.seek(0)
    wanted, window = tag.encode(), b""
    while block := file.read(BYTES_READ):
        window = window[-len(wanted) :] + block
        if wanted in window:
            return file.tell() - len(window.partition(wanted)[2])
    return 0


def audio_checksum(file: BinaryIO, tag_end: int) -> str:
    """A checksum of the bytes after the tag. In an MP4 file it also covers the chapters and tags before the tag."""
    file.seek(0)
    digest = hashlib.sha256()
    if file.read(8).endswith(b"ftyp"):
        while block := file.read(min(BYTES_READ, tag_end - CHECKSUM_DIGITS - file.tell())):
            digest.update(block)
    file.seek(tag_end)
    return hashlib.file_digest(file, lambda: digest).hexdigest()[:CHECKSUM_DIGITS]  # type: ignore[call-overload]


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
    """Whether a file ends with a valid `with_checksum` tag."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return content == with_checksum(content[: -CHECKSUM_BITS - 1])


def names_in(folder: StrPath) -> list[str]:
    """The sorted names in a folder. Empty if the path is not a readable folder."""
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def without_system_files(names: Iterable[str]) -> list[str]:
    return [name for name in names if name not in SYSTEM_FILES and not name.startswith("._")]


def _belongs_in_cache(path: str) -> bool:
    folder, name = os.path.split(path)
    if not os.path.isfile(path):
        return False
    if not without_system_files([name]) or any(pattern.fullmatch(name) for pattern in (SHARD, CHECKED, LOCK, PARTIAL)):
        return True
    if os.path.basename(folder) != "demo":
        return False
    return bool(DEMO_TUNE.fullmatch(name)) or (name == "metadata.csv" and _first_bytes(path).startswith(DEMO_HEADER))


def _first_bytes(path: StrPath) -> bytes:
    if not os.path.isfile(path):  # Reading a pipe would wait for ever.
        return b""
    try:
        with open(path, "rb") as file:
            return file.read(BYTES_READ)
    except OSError:
        return b""


def check_file(
    target: Path, is_generated: Callable[[Path], bool], overwrite: bool, inputs: Iterable[StrPath] = ()
) -> None:
    """Check an output file. `is_generated` tells whether an existing file is audiotrain's own, unedited output."""
    _check_reachable(target)
    if not target.exists():
        return
    for source in inputs:
        if os.path.exists(source) and target.samefile(source):
            raise UserError(f"Writing {target} would replace {source}, which this command reads. Choose another name.")
    status = target.stat()
    if not stat.S_ISREG(status.st_mode):
        raise UserError(f"{target} already exists and is not an ordinary file. Choose another name.")
    if not status.st_mode & stat.S_IWUSR:
        raise UserError(f"{target} is read-only, so it is not replaced. Choose another name.")
    if status.st_size and not overwrite and not is_generated(target):
        raise UserError(
            f"{target} already exists, and audiotrain did not generate it or it has been edited since. "
            "Choose another name, or replace it with --overwrite (in Python, overwrite=True)."
        )


def check_new_folder(target: Path, data: Iterable[StrPath] = ()) -> None:
    """Check an output folder, which must be new or empty, and outside the folders of `data`.

    Hidden files are allowed, so that a model can be exported into a fresh git clone.
    """
    for source in data:
        check_outside(target, source)
    _check_reachable(target)
    if target.exists() and (not target.is_dir() or visible_names(target)):
        raise UserError(f"{target} already exists and is not an empty folder. Choose another name, or remove it.")


def check_labels_folder(target: Path, data: Iterable[StrPath]) -> None:
    """As `check_new_folder`, but a folder that `label` has written to is also accepted."""
    for source in data:
        check_outside(target, source)
    if not is_labels_folder(target):
        check_new_folder(target)


def check_outside(target: Path, source: StrPath) -> None:
    if target.resolve().is_relative_to(Path(source).resolve()):
        raise UserError(f"{target} lies inside {source}, and source data is never written to. Choose another place.")


def check_run_folder(target: Path, data: Sequence[str] = ()) -> None:
    """Check a run_dir, which must be a run folder, be empty, or hold nothing but other runs.

    The folder may also hold the subfolders named in `data`, from which the run reads its dataset.
    """
    _check_reachable(target)
    if not target.exists() or is_run(target):
        return
    if not target.is_dir():
        raise UserError(f"run_dir={target} is a file. Set run_dir to a new folder.")
    foreign = [name for name in _foreign_to_runs(target) if name not in data]
    if foreign:
        example = shell_command([f"run_dir={target / 'run'}"])
        raise UserError(
            f"{target} is not a run's folder, and holds {listing(foreign, NAMES_LISTED)}. A run writes only to an "
            f"empty folder or its own. Choose a new one, such as {example}."
        )


def check_cache_part(part: Path) -> None:
    """Check that a cache folder holds no user files, before it is cleared or filled with files of fixed names."""
    foreign = foreign_in_cache(part)
    if foreign:
        raise UserError(
            f"{part} is not only audiotrain's cache: it holds {listing(foreign, NAMES_LISTED)}. Nothing was changed. "
            "Check the cache's path, or move those away."
        )


def check_mounted(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise UserError(
            f"{path} is a link to {os.readlink(path)}, which is not there. Mount its disk, or repair the link."
        )


def _check_reachable(target: Path) -> None:
    try:
        target.lstat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot write {target}: {cause}. Choose another place.") from error

    absolute = target.absolute()
    check_mounted(absolute)
    if absolute.is_dir():
        return
    nearest = next(folder for folder in absolute.parents if os.path.lexists(folder))
    check_mounted(nearest)
    if not nearest.is_dir():
        raise UserError(f"Cannot write {target}: {nearest} is a file, not a folder. Choose another place.")
    if not os.access(nearest, os.W_OK):
        raise UserError(f"Cannot write {target}: {nearest} is read-only. Choose another place.")


def _foreign_to_runs(folder: Path) -> list[str]:
    """The names in a folder that are neither runs, nor folders with only runs or nothing in them."""
    foreign = []
    for name in visible_names(folder):
        path = folder / name
        check_mounted(path)
        if not path.is_dir():
            foreign.append(name)
        elif path.is_symlink():  # Do not descend into a link, which may form a cycle.
            foreign += [name] if visible_names(path) and not is_run(path) else []
        elif not is_run(path) and _foreign_to_runs(path):
            foreign.append(name)
    return foreign


def visible_names(folder: Path) -> list[str]:
    return [name for name in without_system_files(names_in(folder)) if not name.startswith(".")]
