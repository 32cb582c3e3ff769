"""Keeping to the cores and memory that this process may use, and sharing the cores with other programs."""

import math
import os
import platform
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath

import loky
import psutil
import torch

from audiotrain.utils.threads import in_background

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")  # The first two are cgroup v2's.
SECONDS_BETWEEN_LOOKS = 0.5
CROWDING_CORES = 0.3  # How much of our cores others must take, for our threads to stop spinning.
PARALLEL_ELEMENTS = 1 << 17  # Enough for torch to start all its threads.


def usable_cores() -> int:
    """As the CPU affinity and any cgroup's quota limit them. torch and `os.cpu_count` miss the quota."""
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
    """The numbers in those of a cgroup's files that exist. "max" and -1, which mean no limit, are left out."""
    words = []
    for name in names:
        with suppress(OSError):
            words += (folder / name).read_text().split()
    return [int(word) for word in words if word.isdigit()]


def keep_to_quota() -> None:
    """Run no more threads than there are cores, unless the user has chosen a number."""
    is_chosen = "OMP_NUM_THREADS" in os.environ or "MKL_NUM_THREADS" in os.environ
    if not is_chosen and torch.get_num_threads() > usable_cores():
        torch.set_num_threads(usable_cores())


@contextmanager
def sharing_cores() -> Iterator[None]:
    """While other programs want our cores, torch's threads sleep between operations, where they would spin.

    A thread that spins while its fellow waits for a core makes a step several times slower. Always sleeping costs
    a sixth on an idle machine, and using fewer threads would change the rounding.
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
    load = _OthersLoad(cores)
    with ExitStack() as sleeping:
        while not finished.wait(SECONDS_BETWEEN_LOOKS):
            sleeping.close()  # Even if it is still crowded, since teams that start during `in_threads` are empty.
            if load.since_last_look() > spare_cores + CROWDING_CORES:
                teams = math.ceil((spare_cores + 1) / (threads - 1))
                sleeping.enter_context(in_background(_keep_an_idle_team, "idle team", teams))


def _keep_an_idle_team(dismissed: threading.Event) -> None:
    """GNU OpenMP reads its wait policy only once. But it hardly spins while it has more threads than cores."""
    torch.ones(PARALLEL_ELEMENTS)
    dismissed.wait()


class _OthersLoad:
    """How many of these cores other processes keep busy."""

    def __init__(self, cores: list[int]) -> None:
        self._cores = cores
        self._looked_at = time.monotonic()
        self._seconds = self._others_seconds()

    def since_last_look(self) -> float:
        now = time.monotonic()
        seconds = self._others_seconds()
        load = (seconds - self._seconds) / (now - self._looked_at)
        self._looked_at = now
        self._seconds = seconds
        return load

    def _others_seconds(self) -> float:
        ours = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores]
        return sum(times.user + times.nice + times.system for times in ours) - time.process_time()
