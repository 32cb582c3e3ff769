"""Pausing Python's collector of cycles, where it would walk many objects again and again for nothing."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collecting(wanted: bool) -> Iterator[None]:
    before = gc.isenabled()
    (gc.enable if wanted else gc.disable)()
    try:
        yield
    finally:
        (gc.enable if before else gc.disable)()


@contextmanager
def importing_libraries() -> Iterator[None]:
    """For a command's first import of torch and the rest. What they make lives until the end, so is never walked."""
    first = "torch" not in sys.modules
    with collecting(False):
        yield
        if first:
            gc.freeze()
