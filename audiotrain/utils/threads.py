"""Spreading many small jobs over the cores, and working beside the caller."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`work` on each item, in order, with a thread for each core that torch may use.

    Within a thread torch uses one core. So cores are not oversubscribed, and results do not depend on their number.
    """
    cores = torch.get_num_threads()
    if cores == 1:
        return [work(item) for item in items]
    try:
        with ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            return list(pool.map(work, items))
    finally:
        torch.set_num_threads(cores)  # The threads' setting is also the default of any later thread.


@contextmanager
def in_background(work: Callable[[threading.Event], None], name: str, count: int = 1) -> Iterator[None]:
    """Run `work` in so many threads during the block. It must return once its event is set, and is waited for."""
    finished = threading.Event()
    threads = [threading.Thread(target=work, args=(finished,), name=name, daemon=True) for _ in range(count)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        finished.set()
        for thread in threads:
            thread.join()
