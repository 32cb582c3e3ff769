"""Atomic file operations: a crash leaves the old content or the new, never a partial file.

Every write to disk goes through this module. A command first checks each output path that the user gave with
`destinations`, and then writes there with these functions.
"""

import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from audiotrain.utils.errors import UserError

StrPath = str | os.PathLike[str]

# The name of a file or folder that is still being written, or of the lock that its writer holds.
PARTIAL = re.compile(r"\.[0-9a-f]{32}(\.lock)?\.partial")
LOCK_SUFFIX = ".lock.partial"
NO_LOCK = (OSError, NotImplementedError)  # Another process holds the lock, or the file system has no locks.
NEW_LOCK_SECONDS = 60  # A lock file exists for a moment before its writer holds it.
CLEANUP_TIME_SHARE = 0.02  # A folder with very many files is not listed again for every write.

_next_cleanup: dict[Path, float] = {}


@contextmanager
def writing(target: StrPath) -> Iterator[None]:
    """Turn an OSError in the block into a `UserError` that names the target."""
    try:
        yield
    except BrokenPipeError:  # The reader has left, as after `| head`.
        raise
    except OSError as error:
        cause = error.strerror or error
        raise UserError(f"Cannot write {target}: {cause}. Free some space or choose another place.") from error


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. It is renamed to `target` if the block succeeds."""
    with writing(target), _partial_in(target.parent) as partial:
        yield partial
        with open(partial, "rb+") as file:
            os.fsync(file.fileno())
        os.replace(partial, target)


@contextmanager
def staged_folder(target: Path, last: str = "") -> Iterator[Path]:
    """Yield a temporary folder, whose files move to `target` if the block succeeds. The file `last` moves last."""
    with writing(target), _partial_in(Path(os.path.abspath(target)).parent) as staged:
        staged.mkdir()
        try:
            yield staged
        except UserError as error:
            if isinstance(error.__cause__, OSError):  # So that the message names the target, not the hidden folder.
                raise error.__cause__ from None
            raise
        for file in staged.iterdir():  # safetensors leaves files readable by their owner alone.
            file.chmod(staged.stat().st_mode & 0o666)
        if not target.exists():
            staged.rename(target)
            return
        for file in sorted(staged.iterdir(), key=lambda file: file.name == last):
            move(file, target / file.name)


@contextmanager
def binary_stdout() -> Iterator[BinaryIO]:
    """Standard output with its own buffer. Under `python -u`, `sys.stdout.buffer` silently accepts a short write."""
    with writing("to standard output"), open(sys.stdout.fileno(), "wb", closefd=False) as stdout:
        yield stdout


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
    """Replace a file's content from `offset` on, as when resuming a download. This is not atomic."""
    with writing(target), open(target, "ab") as file:
        file.truncate(offset)
        file.write(content)


def create(target: Path) -> BinaryIO:
    """Open a new file for writing. It must not exist yet."""
    make_folder(target.parent)
    with writing(target):
        return open(target, "xb")


def touch(target: Path) -> None:
    """Update a file's modification time, if it exists and is writable."""
    with suppress(OSError):
        os.utime(target)


def make_folder(target: Path) -> None:
    with writing(target):
        target.mkdir(parents=True, exist_ok=True)


def copy(source: StrPath, target: Path) -> None:
    with atomic(target) as partial:
        shutil.copyfile(source, partial)


def link(source: StrPath, target: Path) -> None:
    """Create a symbolic link, or a copy where the file system has no links."""
    _require_new(target)
    make_folder(target.parent)
    try:
        os.symlink(source, target)
    except OSError:  # Windows and some drives.
        copy(source, target)


def move(source: Path, target: Path) -> None:
    """Move a file or folder, possibly to another disk. The target must not exist."""
    _require_new(target)
    make_folder(target.parent)
    with writing(target):
        shutil.move(source, target)


def delete(path: Path) -> None:
    """Delete a file or an empty folder, if it exists. There is deliberately no recursive delete."""
    with writing(path):
        if path.is_dir() and not path.is_symlink():
            path.rmdir()
        else:
            path.unlink(missing_ok=True)


def _require_new(target: Path) -> None:
    if os.path.lexists(target):
        raise UserError(f"{target} already exists, and is not replaced. Move it away.")


@contextmanager
def _partial_in(folder: Path) -> Iterator[Path]:
    """Yield an unused hidden name in the target's own folder, because a rename is atomic only within a file system.

    The writer holds a lock, which the system releases if the process is killed. The next writer removes what is left.
    """
    folder.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(folder)
    partial = folder / f".{uuid.uuid4().hex}.partial"
    with ExitStack() as cleanup:
        cleanup.callback(_remove_partial, partial.with_suffix(LOCK_SUFFIX))  # Windows cannot delete it while open.
        with suppress(*NO_LOCK):
            cleanup.enter_context(_lock_of(partial))
        cleanup.callback(_remove_partial, partial)
        yield partial


def _lock_of(partial: Path) -> AbstractContextManager[object]:
    from filelock import FileLock  # It is slow to import, and `--help` imports this module.

    return FileLock(partial.with_suffix(LOCK_SUFFIX), timeout=0)


def _remove_abandoned(folder: Path) -> None:
    """Remove the partial files and folders whose writers are dead."""
    started = time.monotonic()
    if started < _next_cleanup.get(folder, started):
        return
    found = [path for path in folder.glob(".*.partial") if PARTIAL.fullmatch(path.name)]
    _next_cleanup[folder] = started + (time.monotonic() - started) / CLEANUP_TIME_SHARE
    for path in found:
        with suppress(*NO_LOCK):
            if path.name.endswith(LOCK_SUFFIX) and time.time() - path.stat().st_mtime < NEW_LOCK_SECONDS:
                continue
            partial = path.with_name(path.name.replace(LOCK_SUFFIX, ".partial"))
            with _lock_of(partial):
                _remove_partial(partial)
            _remove_partial(partial.with_suffix(LOCK_SUFFIX))


def _remove_partial(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
