"""Training in someone else's process, and leaving that process as it was."""

import logging
import os
import random
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from lightning.fabric.utilities.rank_zero import rank_zero_only

from audiotrain.training.host import STOP_SIGNALS
from audiotrain.utils.cores import limit_threads

LIGHTNING_LOGGERS = ("lightning", "lightning.pytorch", "lightning.fabric")
# Each is advice that does not apply here.
NEEDLESS_WARNINGS = (
    ".*does not have many workers",  # Batches from the cache take microseconds.
    ".*DataLoader will create",
    ".*setting `persistent_workers=True`",  # There is one pass over the loader.
    r".*module\(s\) in eval mode",  # The frozen codec and text encoder.
    ".*number of training batches",
    ".*isinstance.treespec, LeafSpec.",
    ".*available but not used",
    ".*code generation for complex operators",  # Rotary positions stay uncompiled.
    ".*overridden `transfer_batch_to_device`",
    ".*`srun` command is available",
)


@contextmanager
def restore_global_state() -> Iterator[None]:
    """Quiet Lightning's chatter, and afterwards put back all that it, torch and we set for the whole process."""
    with ExitStack() as undo:
        undo.callback(_restore_environment, dict(os.environ))
        undo.callback(setattr, rank_zero_only, "rank", rank_zero_only.rank)  # type: ignore[attr-defined]
        _save_signal_handlers(undo)
        _save_random_state(undo)
        _save_torch_settings(undo)
        _quiet_lightning(undo)
        limit_threads()
        yield


def _restore_environment(saved: dict[str, str]) -> None:
    for name in os.environ.keys() - saved.keys():
        del os.environ[name]
    os.environ.update(saved)


def _save_signal_handlers(undo: ExitStack) -> None:
    if threading.current_thread() is not threading.main_thread():
        return
    for number in STOP_SIGNALS:
        handler = signal.getsignal(number)
        if handler is not None:  # None is a handler that Python did not set, and cannot set again.
            undo.callback(signal.signal, number, handler)


def _save_random_state(undo: ExitStack) -> None:
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    undo.enter_context(torch.random.fork_rng(gpus))


def _save_torch_settings(undo: ExitStack) -> None:
    undo.callback(_restore_threads, torch.get_num_threads())
    undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
    undo.callback(
        _restore_determinism,
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    if torch.cuda.is_initialized():
        undo.callback(torch.cuda.set_device, torch.cuda.current_device())


def _restore_threads(threads: int) -> None:
    if torch.get_num_threads() != threads:  # Setting it at all stops MKL from choosing for itself.
        torch.set_num_threads(threads)


def _restore_determinism(enabled: bool, warn_only: bool) -> None:
    if torch.are_deterministic_algorithms_enabled() != enabled:  # Setting it at all imports the compiler.
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


def _quiet_lightning(undo: ExitStack) -> None:
    for name in LIGHTNING_LOGGERS:
        logger = logging.getLogger(name)
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.WARNING)
    undo.enter_context(warnings.catch_warnings())
    for message in NEEDLESS_WARNINGS:
        warnings.filterwarnings("ignore", message)
