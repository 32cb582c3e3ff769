"""Changing files so that a crash leaves the old content or the new, never a part."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from audiotrain.errors import UserError

StrPath = str | os.PathLike[str]

PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial")  # The name of whatever is still being written.


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Turn a failure to write into an error that names the place."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise UserError(f"Cannot write {target}: {cause}. Free some space or choose another place.") from error


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes `target` when the block ends well."""
    partial = _partial_beside(target)
    try:
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            with open(partial, "rb+") as file:
                os.fsync(file.fileno())
            os.replace(partial, target)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def staged_folder(target: Path, last: str = "") -> Iterator[Path]:
    """Yield a folder to write to, whose files become `target`'s when the block ends well. `last` arrives last."""
    staged = _partial_beside(Path(os.path.abspath(target)))
    try:
        with writing(target):
            staged.mkdir(parents=True)
            yield staged
            for file in staged.iterdir():  # safetensors leaves files readable by their owner alone.
                file.chmod(staged.stat().st_mode & 0o666)
            if not target.exists():
                staged.rename(target)
                return
            for file in sorted(staged.iterdir(), key=lambda file: file.name == last):
                move(file, target / file.name)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def write_text(target: Path, text: str) -> None:
    """Write UTF-8 text atomically, and make its folder if need be. A file name's undecodable bytes are escaped."""
    write_bytes(target, text.encode(errors="backslashreplace"))


def write_bytes(target: Path, content: bytes) -> None:
    with atomic(target) as partial:
        partial.write_bytes(content)


def append_text(target: Path, text: str) -> None:
    with writing(target), open(target, "a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)


def write_at(target: Path, offset: int, content: bytes) -> None:
    """For a file that arrives in pieces. Whatever it held from `offset` on is replaced."""
    with writing(target), open(target, "ab") as file:
        file.truncate(offset)
        file.write(content)


def create(target: Path) -> BinaryIO:
    """Open a file that must be new."""
    make_folder(target.parent)
    with writing(target):
        return open(target, "xb")


def touch(target: Path) -> None:
    """Mark a file as changed, if it is there and may be written."""
    with suppress(OSError):
        os.utime(target)


def make_folder(target: Path) -> None:
    with writing(target):
        target.mkdir(parents=True, exist_ok=True)


def copy(source: StrPath, target: Path) -> None:
    with atomic(target) as partial:
        shutil.copyfile(source, partial)


def link(source: StrPath, target: Path) -> None:
    """A new link to a file, or a copy of it where the system has no links."""
    _require_new(target)
    make_folder(target.parent)
    try:
        os.symlink(source, target)
    except OSError:  # Windows and some drives.
        copy(source, target)


def move(source: Path, target: Path) -> None:
    """To a new name, which may be on another disk."""
    _require_new(target)
    make_folder(target.parent)
    with writing(target):
        shutil.move(source, target)


def delete(path: Path) -> None:
    """A file or an empty folder, if it is there. Nothing deletes a folder with whatever it holds."""
    with writing(path):
        if path.is_dir() and not path.is_symlink():
            path.rmdir()
        else:
            path.unlink(missing_ok=True)


def _require_new(target: Path) -> None:
    if os.path.lexists(target):
        raise UserError(f"{target} already exists, and is not replaced. Move it away.")


def _partial_beside(target: Path) -> Path:
    """Because a rename is atomic only within one file system."""
    return target.with_name(f".{uuid.uuid4().hex}.partial")
