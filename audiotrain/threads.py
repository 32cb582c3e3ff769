"""Spreading many small jobs over the cores."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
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
