"""What a training process asks of the machine it runs on."""

import ctypes
import os
import platform
import signal
from typing import Any

# Each of these saves a run and stops it. Windows has no SIGUSR1.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
FIRST_RANK = "AUDIOTRAIN_FIRST_RANK_PID"

# From Linux's prctl.h and glibc's malloc.h.
PR_SET_PDEATHSIG = 1
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def cluster_shape() -> dict[str, Any]:
    """`trainer.devices` and `trainer.num_nodes` as torchrun or Slurm has set them up, or nothing."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        ranks = int(os.environ["WORLD_SIZE"])
        nodes = ranks // int(os.environ["LOCAL_WORLD_SIZE"])
    elif _slurm_started_the_ranks():
        ranks = int(os.environ["SLURM_NTASKS"])
        nodes = int(os.environ.get("SLURM_NNODES", 1))
    else:
        return {}
    return {"devices": ranks // nodes, "num_nodes": nodes}


def is_first_rank() -> bool:
    """As far as can be told before there is a Trainer: torchrun and Slurm say so in the environment."""
    rank = os.environ.get("SLURM_PROCID") if _slurm_started_the_ranks() else None
    return int(os.environ.get("RANK", rank or 0)) == 0


def is_slurms_only_task() -> bool:
    """As under `--ntasks=1 --gres=gpu:4`, where the task must start a rank for each other GPU itself."""
    return os.environ.get("SLURM_NTASKS") == "1" and "TORCHELASTIC_RUN_ID" not in os.environ


def may_lack_srun() -> bool:
    """A batch script has its job's count of tasks too, but only srun starts them, and sets the step's id."""
    return _slurm_started_the_ranks() and not os.environ.keys() & {"SLURM_STEP_ID", "TORCHELASTIC_RUN_ID"}


def _slurm_started_the_ranks() -> bool:
    interactive = os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    return int(os.environ.get("SLURM_NTASKS", 1)) > 1 and not interactive


def end_with_first_rank() -> None:
    """A rank that the first one started dies with it, even while stopped or waiting, and so frees its GPU."""
    if FIRST_RANK not in os.environ or platform.system() != "Linux":
        return
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(os.environ[FIRST_RANK]):  # It died before we asked.
        os._exit(1)


def keep_freed_memory() -> None:
    """glibc gives a step's activations back to the system, and the next step faults every page in again.

    This cannot be undone, so it is for processes of our own: the command, and the ranks that a job starts.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
