"""CPU resources: the cores and memory that this process may use, thread pools, and sharing cores with others."""

import math
import os
import platform
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeVar

import loky
import psutil
import torch

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")  # The first two are cgroup v2's.
POLL_SECONDS = 0.5
CROWDING_CORES = 0.3  # The load from other programs, in cores, at which our threads stop spinning.
PARALLEL_ELEMENTS = 1 << 17  # Enough for torch to start all its threads.

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    """The number of cores allowed by CPU affinity and cgroup quotas. torch and `os.cpu_count` ignore the quotas."""
    limits = [int(loky.cpu_count())]
    for folder in _cgroups("cpu"):
        quota = _numbers_in(folder, "cpu.max") or _numbers_in(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:  # Without a quota, only the period is a number.
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def usable_memory() -> int:
    """The machine's memory in bytes, or the lowest limit that a container, Slurm or systemd has set."""
    limits = [limit for folder in _cgroups("memory") for limit in _numbers_in(folder, *MEMORY_LIMITS)]
    return min([int(psutil.virtual_memory().total), *limits])


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, in cgroup v1 and v2. Each one's limit applies."""
    lines = OWN_CGROUPS.read_text(errors="surrogateescape").splitlines() if OWN_CGROUPS.exists() else []
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):  # v2 lists no controllers.
            continue
        mount = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
        group = PurePosixPath(name.lstrip("/"))
        yield from (mount / folder for folder in (group, *group.parents))


def _numbers_in(folder: Path, *names: str) -> list[int]:
    """The numbers in the named cgroup files, where they exist. "max" and -1, which mean no limit, are skipped."""
    words = []
    for name in names:
        with suppress(OSError):
            words += (folder / name).read_text().split()
    return [int(word) for word in words if word.isdigit()]


def limit_threads() -> None:
    """Limit torch's threads to `usable_cores`, unless the user has set a thread count."""
    is_chosen = "OMP_NUM_THREADS" in os.environ or "MKL_NUM_THREADS" in os.environ
    if not is_chosen and torch.get_num_threads() > usable_cores():
        torch.set_num_threads(usable_cores())


@contextmanager
def sharing_cores() -> Iterator[None]:
    """During the block, make torch's threads sleep instead of spin-waiting whenever other programs load our cores.

    A thread that spins while another thread of its team waits for a core makes a step several times slower. Always
    sleeping would cost a sixth of the speed on an idle machine, and using fewer threads would change the rounding.
    """
    has_gnu_openmp = platform.system() == "Linux"
    is_chosen = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    if not has_gnu_openmp or is_chosen or torch.get_num_threads() == 1:
        yield
        return
    with in_background(partial(_watch, threads=torch.get_num_threads()), "cores"):
        yield


def _watch(finished: threading.Event, threads: int) -> None:
    cores = psutil.Process().cpu_affinity()
    spare_cores = max(len(cores) - threads, 0)

    def others_cpu_seconds() -> float:
        core_times = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in cores]
        return sum(times.user + times.nice + times.system for times in core_times) - time.process_time()

    polled_at, seconds = time.monotonic(), others_cpu_seconds()
    with ExitStack() as sleeping:
        while not finished.wait(POLL_SECONDS):
            sleeping.close()  # Restart the idle teams each time: any that started during `thread_map` are empty.
            earlier_poll, earlier_seconds = polled_at, seconds
            polled_at, seconds = time.monotonic(), others_cpu_seconds()
            busy_cores = (seconds - earlier_seconds) / (polled_at - earlier_poll)
            if busy_cores > spare_cores + CROWDING_CORES:
                teams = math.ceil((spare_cores + 1) / (threads - 1))
                sleeping.enter_context(in_background(_keep_an_idle_team, "idle team", teams))


def _keep_an_idle_team(dismissed: threading.Event) -> None:
    """Hold an idle OpenMP team. GNU OpenMP's wait policy is fixed, but it hardly spins with more threads than cores."""
    torch.ones(PARALLEL_ELEMENTS)
    dismissed.wait()


def thread_map(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map `work` over the items, in order, with one thread for each core that torch may use.

    torch is single-threaded within each thread, so results do not depend on the number of cores.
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
    """Run `work` in `count` threads during the block. `work` must return once its event is set, and is then joined."""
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
