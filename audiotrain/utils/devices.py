"""Choosing a torch device, explaining why a GPU cannot be used, and scoping a device's global state."""

import os
import random
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch

from audiotrain.utils import console
from audiotrain.utils.errors import UserError, first_line

NVIDIA_SMI_SECONDS = 20
MIN_BFLOAT16_WIDTH = 256  # A narrower model spends much of a step outside matrix products, and casting takes time too.
TORCH_INSTALLS = "pytorch.org/get-started"
OUT_OF_MEMORY = ("t allocate memory", "out of memory", "ALLOC_FAILED")  # As the CPU, CUDA and its libraries say it.
APPLE_GPU = (
    "this Mac's GPU is not used, because audiotrain has never been run on one. To try it, see whether "
    "`python -m audiotrain doctor trainer.accelerator=mps` passes, and then give that setting, or --device mps."
)


def usable_device(name: str) -> torch.device:
    """Resolve a device name. "auto" is a CUDA GPU if usable, else the CPU, with a warning if a GPU is left idle."""
    if name == "auto":
        reason = unused_gpu()
        if reason:
            console.warn_once(reason)
        return torch.device("cuda" if has_cuda() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        reason = unused_gpu() if name.startswith("cuda") else None
        advice = f"Here {reason}" if reason else "Try cpu or auto."
        raise UserError(f"The device {name} cannot be used ({first_line(error)}). {advice}") from error


def has_cuda() -> bool:
    with warnings.catch_warnings(action="ignore"):  # `unused_gpu` gives a clearer message.
        return torch.cuda.is_available()


def unused_gpu() -> str | None:
    """Why this machine's GPU is left idle, with the fix. None if it is usable, hidden on purpose, or not there."""
    if has_cuda():
        return None
    if torch.backends.mps.is_available():
        return APPLE_GPU
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    nvidia_smi = shutil.which("nvidia-smi")
    return _nvidia_problem(nvidia_smi) if nvidia_smi else None


def _nvidia_problem(nvidia_smi: str) -> str | None:
    answered, answer = _query_gpu(nvidia_smi)
    if answer.startswith("No devices"):
        return None
    if not answered:
        return f"NVIDIA's driver does not answer ({answer}), so no GPU is used. Restart the machine, or reinstall it."
    card, _, driver = answer.partition(", ")
    if not torch.backends.cuda.is_built():
        return (
            f"the {card} is not used, because torch {torch.__version__} is built for CPUs only. "
            f"Install a CUDA build: see {TORCH_INSTALLS}."
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    also = f" CUDA_VISIBLE_DEVICES={visible} must name a GPU, too." if visible else ""
    return (
        f"the {card} is not used, because torch's CUDA {torch.version.cuda} does not start under the driver {driver}. "
        f"Update the driver, or install a torch built for the CUDA version that nvidia-smi shows.{also}"
    )


@cache
def _query_gpu(nvidia_smi: str) -> tuple[bool, str]:
    """Run nvidia-smi. Return whether it succeeded, and the first line of its output."""
    command = [nvidia_smi, "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=NVIDIA_SMI_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, first_line(error)
    printed = (result.stdout + result.stderr).strip()
    return result.returncode == 0, printed.partition("\n")[0].rstrip(". ")


def check_device_works(device: torch.device) -> None:
    """Run one small kernel. torch reports a GPU as available even if it is full, or this build does not support it."""
    try:
        torch.ones(2, device=device).sum().item()
    except RuntimeError as error:
        if is_out_of_memory(error):
            advice = "Another program holds its memory: see nvidia-smi."
        else:
            advice = f"Install a build of torch that supports this card: see {TORCH_INSTALLS}."
        raise UserError(f"torch {torch.__version__} cannot run on {device} ({first_line(error)}). {advice}") from error


def bfloat16_is_faster(device: torch.device, width: int) -> bool:
    """Whether this is a CPU that multiplies matrices of this width much faster in bfloat16, as Intel's AMX does.

    The answer follows the processor and not a timing, so that a machine always rounds alike.
    """
    return device.type == "cpu" and width >= MIN_BFLOAT16_WIDTH and has_amx()


def has_amx() -> bool:
    """A virtual machine may list AMX and still withhold it, and oneDNN's variable can turn it off."""
    allowed = os.environ.get("ONEDNN_MAX_CPU_ISA", "DEFAULT").upper()
    is_allowed = torch.backends.mkldnn.is_available() and ("AMX" in allowed or allowed in ("DEFAULT", "ALL"))
    return is_allowed and bool(torch.cpu.get_capabilities().get("amx_bf16")) and torch.cpu._init_amx()


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in OUT_OF_MEMORY)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Disable cuDNN attention. torch prefers it on newer GPUs, but it builds a new plan for every sequence length."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@contextmanager
def preserve_random_state(device: torch.device) -> Iterator[None]:
    """Restore Python's, NumPy's and torch's random state after the block, so that scoring cannot alter a run."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    gpus = [device] if device.type == "cuda" and has_cuda() else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed Python, NumPy, and torch on the CPU and `device`, for the block. `torch.manual_seed` seeds every GPU."""
    with preserve_random_state(device):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda" and has_cuda():
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Eval mode during the block. Each module then gets its own mode back, since a solver may hold a frozen teacher."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training
