"""What a training process asks of the machine it runs on."""

import ctypes
import os
import platform
import signal
from typing import Any

FIRST_RANK = "AUDIOTRAIN_FIRST_RANK_PID"
PR_SET_PDEATHSIG, M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = 1, -1, -3


def cluster_shape() -> dict[str, Any]:
    """`trainer.devices` and `trainer.num_nodes` as torchrun or Slurm has set them up, or nothing."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        ranks, nodes = int(env["WORLD_SIZE"]), int(env["WORLD_SIZE"]) // int(env["LOCAL_WORLD_SIZE"])
    elif int(env.get("SLURM_NTASKS", 1)) > 1 and env.get("SLURM_JOB_NAME") not in ("bash", "interactive"):
        ranks, nodes = int(env["SLURM_NTASKS"]), int(env.get("SLURM_NNODES", 1))
    else:
        return {}
    return {"devices": ranks // nodes, "num_nodes": nodes}


def end_with_first_rank() -> None:
    """A rank that the first one started dies with it, even while stopped or waiting, and so frees its GPU."""
    if FIRST_RANK in os.environ and platform.system() == "Linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != int(os.environ[FIRST_RANK]):
            os._exit(1)


def keep_freed_memory() -> None:
    """glibc gives a step's activations back to the system, and the next step faults every page in again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)
