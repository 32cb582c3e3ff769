"""Starting a job's other ranks as worker processes, with the caller's process as rank 0.

Lightning would run the caller's whole program again for each rank, or fork it. Here each worker is a new process that
is sent one function to call. So a script needs no `__main__` guard, and the rest of the script runs only once.
"""

import ctypes
import os
import pickle
import platform
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from lightning.fabric.plugins.environments import LightningEnvironment

from audiotrain.config.keys import targets_in
from audiotrain.training.host import keep_freed_memory
from audiotrain.utils import console, registry
from audiotrain.utils.errors import UserError, first_line
from audiotrain.utils.files import write_bytes, write_text

# Environment variables of a worker.
SHARED_FOLDER = "AUDIOTRAIN_RANKS_FOLDER"  # It holds the pickled function, and each worker's "ready" or "error" file.
PARENT_PID = "AUDIOTRAIN_FIRST_RANK_PID"

WORKER_PROGRAM = """
from audiotrain.utils.importing import importing_libraries
with importing_libraries():
    from audiotrain.training.ranks import run_worker
run_worker()
"""
RANK_DIED = "Another rank has died. The same command continues the run."
POLL_SECONDS = 0.02
GRACE_SECONDS = 60  # For rank 0 to notice by itself that a worker has died.
PR_SET_PDEATHSIG = 1  # From Linux's prctl.h.


class LocalEnvironment(LightningEnvironment):
    """Lightning's environment for a machine without a launcher, except that Lightning starts no process in it."""

    @property
    def creates_processes_externally(self) -> bool:
        return True


# In rank 0


class Workers:
    """The processes of this node's other ranks."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.processes: list[subprocess.Popen[bytes]] = []
        self.done = threading.Event()

    def start(self, variables: dict[str, str]) -> None:
        # -P keeps the working folder off the import path, which must be exactly the caller's.
        command = [sys.executable, "-P", "-c", WORKER_PROGRAM]
        self.processes.append(subprocess.Popen(command, env=os.environ | variables, stdin=subprocess.DEVNULL))

    def wait_until_ready(self) -> None:
        """Call this before connecting, which cannot be interrupted and would wait half an hour for a dead worker."""
        while len(list(self.folder.glob("ready_*"))) < len(self.processes):
            if any(process.poll() is not None for process in self.processes):
                raise RuntimeError(RANK_DIED)
            time.sleep(POLL_SECONDS)
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        """On GPUs, a rank never learns that another has died. Ending this process is then the only way out."""
        while not self.done.wait(1):
            failed = any(process.poll() for process in self.processes)
            if failed and not self.done.wait(GRACE_SECONDS):
                print(f"Error: {RANK_DIED}", file=sys.stderr, flush=True)
                self.kill()
                os._exit(1)

    def kill(self) -> None:
        for process in self.processes:
            process.kill()
            process.wait()


@contextmanager
def start_workers(
    work: Callable[[], object], config: dict[str, Any], environment: LightningEnvironment, devices: int
) -> Iterator[Workers]:
    """Call `work` in a new process for each of this node's devices but the first. No worker outlives the block."""
    with tempfile.TemporaryDirectory(prefix="audiotrain-ranks-") as folder:
        write_bytes(Path(folder, "work"), _pickle_work(work, config))
        if "OMP_NUM_THREADS" not in os.environ:  # Each rank gets its share of the cores.
            torch.set_num_threads(max(1, torch.get_num_threads() // devices))
        variables = {
            SHARED_FOLDER: folder,
            PARENT_PID: str(os.getpid()),
            "MASTER_ADDR": environment.main_address,
            "MASTER_PORT": str(environment.main_port),
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(torch.get_num_threads())),
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        }
        workers = Workers(Path(folder))
        try:
            for local_rank in range(1, devices):
                workers.start(variables | {"LOCAL_RANK": str(local_rank)})
            yield workers
            _disconnect()
            for process in workers.processes:
                process.wait()
        except RuntimeError as error:
            for path in sorted(Path(folder).glob("error_*")):  # A worker's UserError is the real cause.
                raise UserError(*path.read_text(encoding="utf-8", errors="surrogateescape").splitlines()) from error
            raise
        finally:
            workers.done.set()
            workers.kill()
            _disconnect()


def _pickle_work(work: Callable[[], object], config: dict[str, Any]) -> bytes:
    """The function, with the plug-ins and the `_target_=__main__.NAME` classes that only this process has."""
    names = {path.split(".")[1] for _, path in targets_in(config) if path.startswith("__main__.")}
    from_main = {name: getattr(sys.modules["__main__"], name) for name in names}
    try:
        # Unlike pickle, cloudpickle carries the classes that a script or a notebook defines.
        return cloudpickle.dumps((work, registry.REGISTERED, from_main))
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(
            f"Each device needs its own copy of your callbacks and plug-ins, and one cannot be copied "
            f"({first_line(error)}). Open files and connections in a callback's `setup`, not in its constructor."
        ) from error


def _disconnect() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


# In a worker


def run_worker() -> None:
    """A worker's main function."""
    if platform.system() == "Linux":  # Die with rank 0, even while stopped or waiting, and so free the GPU.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != int(os.environ[PARENT_PID]):  # Rank 0 died before that call.
            os._exit(1)
    keep_freed_memory()
    console.mute()
    try:
        work, plug_ins, from_main = pickle.loads(Path(os.environ[SHARED_FOLDER], "work").read_bytes())
        for group, classes in plug_ins.items():
            for kind, cls in classes.items():  # An installed class is pickled by name, so it arrives without its kind.
                registry.register(group, kind)(cls)
        vars(sys.modules["__main__"]).update(from_main)
        work()
    except UserError as error:
        _tell_rank_zero("error", str(error))
        sys.exit(2)
    except KeyboardInterrupt:  # Rank 0 got it too.
        sys.exit(128 + signal.SIGINT)


def signal_ready() -> None:
    """In a worker, tell rank 0 that the data is loaded and it is about to connect. Elsewhere, do nothing."""
    if SHARED_FOLDER in os.environ:
        _tell_rank_zero("ready", "")


def _tell_rank_zero(subject: str, message: str) -> None:
    write_text(Path(os.environ[SHARED_FOLDER], f"{subject}_{os.environ['LOCAL_RANK']}"), message)
