"""Train codec language models on a folder of audio, and generate from them."""

from __future__ import annotations

import os
import subprocess
import sys
from typing import TYPE_CHECKING

from audiotrain import compat
from audiotrain.errors import UserError
from audiotrain.registry import register

if TYPE_CHECKING:
    from audiotrain.bundle.base import Bundle

__version__ = "0.1.0"
__all__ = ["UserError", "load", "register", "run"]

compat.install()


def load(
    model: str | os.PathLike[str],
    *,
    device: str = "auto",
    weights: str | None = None,
    precision: str = "float32",
    base: str | os.PathLike[str] | None = None,
) -> Bundle:
    """Open a run folder, a checkpoint, an export or a MusicGen, ready to `generate`.

    `weights` is "ema" or "raw"; by default the average is used where the run kept one. `precision` may be "bfloat16",
    which is faster on a GPU, or "int8", which is faster on a CPU. `base` says where a LoRA's base model has moved to.
    """
    # Imported late so that `--help` does not wait for torch.
    from audiotrain.jobs.loading import load_bundle

    return load_bundle(model, device=device, weights=weights, precision=precision, base=base)


def run(*arguments: str | os.PathLike[str]) -> None:
    """Run a command as `python -m audiotrain` would, in a process of its own, and show what it prints.

    The process is what lets a notebook train on several devices, and save when it is interrupted.
    """
    command = [sys.executable, "-m", "audiotrain", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8") as process:
        assert process.stdout
        try:
            for line in process.stdout:
                print(line, end="")
        except KeyboardInterrupt:
            process.terminate()
            print(process.stdout.read(), end="")
            raise
    if process.returncode:
        raise UserError(f"The command ended with code {process.returncode}. Its message is above.")
