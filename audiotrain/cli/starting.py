"""What every command that uses torch does first."""

from collections.abc import Iterator
from contextlib import contextmanager

from audiotrain.garbage_collection import importing_libraries


@contextmanager
def importing_torch() -> Iterator[None]:
    """Import it quickly, and then keep its threads to the cores that this process may use."""
    with importing_libraries():
        yield
        from audiotrain.cores import keep_to_quota

    keep_to_quota()
