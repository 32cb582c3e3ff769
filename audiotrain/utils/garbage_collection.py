"""Pausing Python's cyclic garbage collector while many long-lived objects are created."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collecting(wanted: bool) -> Iterator[None]:
    """Enable or disable the garbage collector during the block."""
    restore = gc.enable if gc.isenabled() else gc.disable
    if wanted:
        gc.enable()
    else:
        gc.disable()
    try:
        yield
    finally:
        restore()


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Speed up the first import of torch and other large libraries, and exclude their objects from later collections.

    The exclusion lasts for the rest of the process, so only the command line may use this, not library calls.
    """
    is_first_import = "torch" not in sys.modules
    with collecting(False):
        yield
        if is_first_import:
            gc.freeze()
