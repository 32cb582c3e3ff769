import os
import shutil
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
from helpers import finish, train_command

from audiotrain.cores import sharing_cores, usable_cores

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


def test_training_keeps_to_a_containers_quota(songs):
    container = ["unshare", "--mount", "--map-root-user", "sh", "-c", WITH_ONE_CORE, "sh"]
    if not shutil.which("unshare") or subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("no mount namespace can be made here")
    variables = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [*container, sys.executable, "-c", PRINTS_THREADS, *train_command(songs, "run")]
    process = subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert "training on 1\n" in finish(process)


def idle_teams():
    return [thread for thread in threading.enumerate() if thread.name == "idle team"]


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
