"""Starting a job's other ranks, with the caller's process as the first.

Lightning would run the caller's whole program again for each rank, or fork it. Here each rank is a new process that
is handed the one function to call. So a script needs no guard, and what it does before and after happens once.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import cloudpickle
import torch
from lightning.fabric.plugins.environments import LightningEnvironment

from audiotrain.training import host
from audiotrain.utils import console
from audiotrain.utils.errors import UserError, first_line
from audiotrain.utils.files import write_bytes, write_text

MEETING_FOLDER = "AUDIOTRAIN_RANKS_FOLDER"  # It holds the work, and what each rank has to say to the first.
RANK_DIED = "Another rank has died. The same command continues the run."
POLL_SECONDS = 0.02
GRACE_SECONDS = 60  # For the first rank to notice by itself that another has died.


class OwnRanks(LightningEnvironment):
    """Tells Lightning not to start any process."""

    @property
    def creates_processes_externally(self) -> bool:
        return True


class OtherRanks:
    """The processes that the first rank of a node has started."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.processes: list[subprocess.Popen[bytes]] = []
        self.done = threading.Event()

    def start(self, variables: dict[str, str]) -> None:
        # -P keeps the working folder off the import path, which is to be the caller's exactly.
        command = [sys.executable, "-P", "-m", "audiotrain.training.rank_process"]
        self.processes.append(subprocess.Popen(command, env=os.environ | variables, stdin=subprocess.DEVNULL))

    def wait_until_ready(self) -> None:
        """Connecting cannot be interrupted, and would wait half an hour for a rank that has died."""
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

    def mistake(self) -> str | None:
        """The message of a `UserError` that ended one of them."""
        for path in sorted(self.folder.glob("error_*")):
            return path.read_text(encoding="utf-8", errors="surrogateescape")
        return None


@contextmanager
def other_ranks(work: Callable[[], object], environment: LightningEnvironment, devices: int) -> Iterator[OtherRanks]:
    """Call `work` in a new process for each of this node's other devices. None outlives the block."""
    with tempfile.TemporaryDirectory(prefix="audiotrain-ranks-") as folder:
        write_bytes(Path(folder, "work"), _pickled(work))
        variables = {
            MEETING_FOLDER: folder,
            host.FIRST_RANK: str(os.getpid()),
            "MASTER_ADDR": environment.main_address,
            "MASTER_PORT": str(environment.main_port),
            "OMP_NUM_THREADS": _share_threads(devices),
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        }
        ranks = OtherRanks(Path(folder))
        try:
            for local_rank in range(1, devices):
                ranks.start(variables | {"LOCAL_RANK": str(local_rank)})
            yield ranks
            _disconnect()
            for process in ranks.processes:
                process.wait()
        except RuntimeError as error:
            mistake = ranks.mistake()
            if mistake:
                raise UserError(*mistake.splitlines()) from error
            raise
        finally:
            ranks.done.set()
            ranks.kill()
            _disconnect()


def say_ready() -> None:
    """In a rank that `other_ranks` started: it has its data, and is about to connect."""
    if MEETING_FOLDER in os.environ:
        write_text(_own_file("ready"), "")


def run_rank() -> None:
    """The whole life of a rank that `other_ranks` started."""
    host.end_with_first_rank()
    host.keep_freed_memory()
    console.mute()
    try:
        work = pickle.loads(Path(os.environ[MEETING_FOLDER], "work").read_bytes())
        work()
    except UserError as error:
        write_text(_own_file("error"), str(error))
        sys.exit(2)
    except KeyboardInterrupt:  # The first rank had it too.
        sys.exit(128 + signal.SIGINT)


def _own_file(name: str) -> Path:
    return Path(os.environ[MEETING_FOLDER], f"{name}_{os.environ['LOCAL_RANK']}")


def _pickled(work: Callable[[], object]) -> bytes:
    try:
        return cloudpickle.dumps(work)  # Unlike pickle, it carries the classes of a script or a notebook.
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(
            f"Each device needs its own copy of your callbacks and plug-ins, and one cannot be copied "
            f"({first_line(error)}). Open files and connections in a callback's `setup`, not in its constructor."
        ) from error


def _share_threads(devices: int) -> str:
    """Give this rank its share of the cores, unless the user has chosen. Returns the number for the others."""
    if "OMP_NUM_THREADS" in os.environ:
        return os.environ["OMP_NUM_THREADS"]
    threads = max(1, torch.get_num_threads() // devices)
    torch.set_num_threads(threads)
    return str(threads)


def _disconnect() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
