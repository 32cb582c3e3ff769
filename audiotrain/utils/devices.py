"""Which device to use, and why a GPU that is there cannot be."""

import os
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from audiotrain.utils import console
from audiotrain.utils.errors import UserError, first_line

NVIDIA_SMI_SECONDS = 20
TORCH_INSTALLS = "pytorch.org/get-started"
OUT_OF_MEMORY = ("t allocate memory", "out of memory", "ALLOC_FAILED")  # As the CPU, CUDA and its libraries say it.
APPLE_GPU = (
    "this Mac's GPU is not used, because audiotrain has never been run on one. To try it, see whether "
    "`python -m audiotrain doctor trainer.accelerator=mps` passes, and then give that setting, or --device mps."
)


def usable_device(name: str) -> torch.device:
    """For "auto", a CUDA GPU if torch can use one, and else the CPU, with a note if that leaves a GPU idle."""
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
    with warnings.catch_warnings(action="ignore"):  # `unused_gpu` says it better.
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
    return _why_not_nvidia(nvidia_smi) if nvidia_smi else None


def _why_not_nvidia(nvidia_smi: str) -> str | None:
    answered, answer = _ask(nvidia_smi)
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
def _ask(nvidia_smi: str) -> tuple[bool, str]:
    """Whether it worked, and the first line that it printed."""
    command = [nvidia_smi, "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=NVIDIA_SMI_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, first_line(error)
    printed = (result.stdout + result.stderr).strip()
    return result.returncode == 0, printed.partition("\n")[0].rstrip(". ")


def check_runs(device: torch.device) -> None:
    """torch calls a GPU available even if it is full, or is of a generation that this build has no code for."""
    try:
        torch.ones(2, device=device).sum().item()
    except RuntimeError as error:
        if is_out_of_memory(error):
            advice = "Another program holds its memory: see nvidia-smi."
        else:
            advice = f"Install a build of torch that supports this card: see {TORCH_INSTALLS}."
        raise UserError(f"torch {torch.__version__} cannot run on {device} ({first_line(error)}). {advice}") from error


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in OUT_OF_MEMORY)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """On newer GPUs torch prefers cuDNN's attention, which makes a new plan for every length that it meets."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
