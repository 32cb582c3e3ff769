import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from helpers import finish, train_command

from audiotrain.utils import cores
from audiotrain.utils.cores import sharing_cores, usable_cores, usable_memory

pytestmark = pytest.mark.skipif(sys.platform != "linux" or usable_cores() < 2, reason="it needs Linux and two cores")
# In a mount namespace of its own, so that nothing else sees the quota.
WITH_ONE_CORE = 'mount -t tmpfs none /sys/fs/cgroup && echo "100000 100000" > /sys/fs/cgroup/cpu.max && exec "$@"'
PRINTS_THREADS = """
import sys, torch, lightning, audiotrain
class Threads(lightning.Callback):
    def on_train_start(self, *_):
        print("training on", torch.get_num_threads())
before = torch.get_num_threads()
audiotrain.train(overrides=sys.argv[1:], callbacks=[Threads()])
assert torch.get_num_threads() == before
"""


@pytest.mark.slow
def test_training_keeps_to_a_containers_quota(songs):
    container = ["unshare", "--mount", "--map-root-user", "sh", "-c", WITH_ONE_CORE, "sh"]
    if not shutil.which("unshare") or subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("no mount namespace can be made here")
    variables = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [*container, sys.executable, "-c", PRINTS_THREADS, *train_command(songs, "run")]
    process = subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert "training on 1\n" in finish(process)


@pytest.fixture
def cgroups(monkeypatch):
    """Put this process in made-up cgroups, which have these files."""

    def enter(own, files):
        for name, content in {"own": own, **files}.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(f"{content}\n")
        monkeypatch.setattr(cores, "OWN_CGROUPS", Path("own"))
        monkeypatch.setattr(cores, "CGROUP_ROOT", Path())

    return enter


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/slurm/job/step", {"slurm/job/memory.max": 10**9, "slurm/job/step/memory.max": "max"}),
        ("0::/user.slice/a:b.scope", {"user.slice/a:b.scope/memory.high": 10**9, "other/memory.max": 1}),
        ("4:memory:/job/step\n3:pids:/other\n0::/", {"memory/job/memory.limit_in_bytes": 10**9}),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 10**9}),
    ],
)
def test_the_memory_limit_of_the_own_cgroup_or_an_ancestor_is_found(cgroups, own, files):
    cgroups(own, files)
    assert usable_memory() == 10**9


def test_a_model_too_large_for_the_jobs_memory_limit_is_refused(cgroups, train, monkeypatch):
    cgroups("0::/job/step", {"job/memory.max": 10**9})
    monkeypatch.setattr(psutil, "swap_memory", lambda: psutil.virtual_memory()._replace(total=0))
    assert "may use 1 GB" in train("transformer_lm={dim:2048,num_layers:10}", code=2)


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/job/step", {"job/cpu.max": "50000 100000", "job/step/cpu.max": "max 100000"}),
        ("2:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": 100000, "cpu/job/cpu.cfs_period_us": 100000}),
    ],
)
def test_the_cpu_quota_of_the_own_cgroup_or_an_ancestor_is_found(cgroups, own, files):
    cgroups(own, files)
    assert usable_cores() == 1


def test_a_cgroup_without_limits_limits_nothing(cgroups):
    files = {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000, "memory.max": "max"}
    cgroups("2:cpu:/\n0::/", files)
    assert usable_cores() >= 2
    assert usable_memory() == psutil.virtual_memory().total


def idle_teams():
    return [thread for thread in threading.enumerate() if thread.name == "idle team"]


@pytest.mark.slow
def test_beside_busy_processes_threads_stop_spinning_and_results_stay_the_same():
    matrix = torch.randn(300, 300)
    torch.set_num_threads(2)
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in psutil.Process().cpu_affinity()]
    try:
        alone = (matrix @ matrix).sum()
        with sharing_cores():
            deadline = time.monotonic() + 60
            while not idle_teams():
                assert time.monotonic() < deadline
                time.sleep(0.05)
            assert torch.equal((matrix @ matrix).sum(), alone)
        assert not idle_teams()
    finally:
        torch.set_num_threads(1)
        for process in busy:
            process.kill()
            process.wait()
