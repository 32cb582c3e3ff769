"""What commands set for their whole process."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from audiotrain.utils.garbage_collection import importing_libraries


@contextmanager
def importing_torch() -> Iterator[None]:
    """Import it quickly, and then keep its threads to the cores that this process may use."""
    with importing_libraries():
        yield
        from audiotrain.utils.cores import limit_threads

    limit_threads()


@contextmanager
def sigterm_as_ctrl_c() -> Iterator[None]:
    """So that what a command has half made is removed, where SIGTERM would end it on the spot."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
