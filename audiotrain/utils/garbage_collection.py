"""Pausing Python's collector of cycles, where it would walk many objects again and again for nothing."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collecting(wanted: bool) -> Iterator[None]:
    """Turn the collector on or off for a while, and then put it back as it was."""
    was_enabled = gc.isenabled()
    _set_enabled(wanted)
    try:
        yield
    finally:
        _set_enabled(was_enabled)


@contextmanager
def importing_libraries() -> Iterator[None]:
    """For a command's first import of torch and the rest. What they make lives until the end, so is never walked.

    That lasts for the rest of the process, so this is for the command line and not for library calls.
    """
    is_first_import = "torch" not in sys.modules
    with collecting(False):
        yield
        if is_first_import:
            gc.freeze()


def _set_enabled(enabled: bool) -> None:
    if enabled:
        gc.enable()
    else:
        gc.disable()
