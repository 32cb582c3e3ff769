"""The process that training runs in: what a cluster's launcher tells it, its allocator, and its global state."""

import ctypes
import logging
import os
import platform
import random
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

import numpy as np
import torch
from lightning.fabric.utilities.rank_zero import rank_zero_only

from audiotrain.utils.cores import limit_threads

# Each of these saves a checkpoint and stops the run. Windows has no SIGUSR1.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]

# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3

LIGHTNING_LOGGERS = ("lightning", "lightning.pytorch", "lightning.fabric")
# Advice from Lightning and torch that does not apply here.
IGNORED_WARNINGS = (
    ".*does not have many workers",  # Batches from the token cache take microseconds.
    ".*DataLoader will create",
    ".*setting `persistent_workers=True`",  # There is only one pass over the loader.
    r".*module\(s\) in eval mode",  # The frozen codec and text encoder.
    ".*number of training batches",
    ".*isinstance.treespec, LeafSpec.",
    ".*available but not used",
    ".*code generation for complex operators",  # Rotary positions stay uncompiled.
    ".*overridden `transfer_batch_to_device`",
    ".*`srun` command is available",
)


# Clusters


def cluster_shape() -> dict[str, int]:
    """`trainer.devices` and `trainer.num_nodes` as torchrun or Slurm has set them up. Empty without a launcher."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        ranks = int(os.environ["WORLD_SIZE"])
        nodes = ranks // int(os.environ["LOCAL_WORLD_SIZE"])
    elif _slurm_has_several_tasks():
        ranks = int(os.environ["SLURM_NTASKS"])
        nodes = int(os.environ.get("SLURM_NNODES", 1))
    else:
        return {}
    return {"devices": ranks // nodes, "num_nodes": nodes}


def is_first_rank() -> bool:
    """Whether this is rank 0, going by the environment that torchrun or Slurm sets. It needs no Trainer."""
    rank = os.environ.get("SLURM_PROCID") if _slurm_has_several_tasks() else None
    return int(os.environ.get("RANK", rank or 0)) == 0


def is_slurms_only_task() -> bool:
    """True under `--ntasks=1 --gres=gpu:4`, where the one task must start a rank for each other GPU itself."""
    return os.environ.get("SLURM_NTASKS") == "1" and "TORCHELASTIC_RUN_ID" not in os.environ


def may_lack_srun() -> bool:
    """A batch script sees its job's task count too, but only srun starts the tasks, and only srun sets a step id."""
    return _slurm_has_several_tasks() and not os.environ.keys() & {"SLURM_STEP_ID", "TORCHELASTIC_RUN_ID"}


def _slurm_has_several_tasks() -> bool:
    interactive = os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    return int(os.environ.get("SLURM_NTASKS", 1)) > 1 and not interactive


# Memory


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's activations to the system, only to fault every page in again.

    This cannot be undone, so audiotrain calls it only in its own processes: the command, and the ranks that it starts.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)


# Signals and global state


def pass_on_signal(number: int, is_rank_zero: bool) -> NoReturn:
    """Once a stopped run has saved, call the handler that the signal would have reached, and then exit."""
    if not is_rank_zero:  # A launcher may kill every rank as soon as one fails, so only rank 0 gives an exit code.
        raise SystemExit(0)
    handler = signal.getsignal(number)
    if callable(handler):
        handler(number, None)
    raise SystemExit(128 + number)


@contextmanager
def restore_global_state() -> Iterator[None]:
    """Silence Lightning's info messages, and afterwards restore every process-wide setting that training changes."""
    with ExitStack() as undo:
        undo.callback(_restore_environment, dict(os.environ))
        undo.callback(setattr, rank_zero_only, "rank", rank_zero_only.rank)  # type: ignore[attr-defined]
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                handler = signal.getsignal(number)
                if handler is not None:  # None is a handler that Python did not install, and cannot install again.
                    undo.callback(signal.signal, number, handler)

        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        undo.enter_context(torch.random.fork_rng(gpus))
        undo.enter_context(_restore_torch_settings())

        for logger in map(logging.getLogger, LIGHTNING_LOGGERS):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        undo.enter_context(warnings.catch_warnings())
        for message in IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", message)
        limit_threads()
        yield


def _restore_environment(saved: dict[str, str]) -> None:
    for name in os.environ.keys() - saved.keys():
        del os.environ[name]
    os.environ.update(saved)


@contextmanager
def _restore_torch_settings() -> Iterator[None]:
    threads = torch.get_num_threads()
    matmul_precision = torch.get_float32_matmul_precision()
    benchmark = torch.backends.cudnn.benchmark
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul_precision)
        torch.backends.cudnn.benchmark = benchmark
        if torch.get_num_threads() != threads:  # Setting it at all stops MKL from choosing for itself.
            torch.set_num_threads(threads)
        if torch.are_deterministic_algorithms_enabled() != deterministic:  # Setting it at all imports the compiler.
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        if gpu is not None:
            torch.cuda.set_device(gpu)
