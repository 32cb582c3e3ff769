"""Writing files so that a crash leaves the old content or the new, never a part."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from audiotrain.errors import UserError

StrPath = str | os.PathLike[str]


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
    # Beside the target, because a rename is atomic only within one file system.
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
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


def write_text(target: Path, text: str) -> None:
    """Write UTF-8 text atomically, and make its folder if need be."""
    with atomic(target) as partial:
        partial.write_text(text, encoding="utf-8")
