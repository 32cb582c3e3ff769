"""Train codec language models on a folder of audio, and generate from them.

    run = audiotrain.train(solver="musicgen/mini", dset="~/songs", overrides={"optim.steps": 300})
    samples = run.load().generate("calm piano")

Every function works in the caller's process, and raises `UserError` for a mistake that the caller can fix.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from audiotrain.utils.errors import UserError
from audiotrain.utils.registry import register

if TYPE_CHECKING:
    from audiotrain import nn
    from audiotrain.checkpoints.exporting import export
    from audiotrain.checkpoints.folder import Run
    from audiotrain.checkpoints.loading import load, load_codec
    from audiotrain.codec.base import Codec, TrainableCodec
    from audiotrain.commands.check import check
    from audiotrain.commands.compare import compare
    from audiotrain.commands.doctor.examination import doctor
    from audiotrain.commands.evaluate import evaluate
    from audiotrain.corpus.clip import Clip
    from audiotrain.corpus.layouts import Layout
    from audiotrain.labelling.label import label
    from audiotrain.metrics.base import Metric
    from audiotrain.models.losses import Loss
    from audiotrain.nn.conditioners import FrameConditioner
    from audiotrain.nn.text_encoders import TextEncoder
    from audiotrain.text.transcripts import spell_out
    from audiotrain.training.build import Job, build, train
    from audiotrain.training.solver import Solver

__version__ = "0.1.0"
__all__ = [
    "Clip",
    "Codec",
    "FrameConditioner",
    "Job",
    "Layout",
    "Loss",
    "Metric",
    "Run",
    "Solver",
    "TextEncoder",
    "TrainableCodec",
    "UserError",
    "build",
    "check",
    "compare",
    "doctor",
    "evaluate",
    "export",
    "label",
    "load",
    "load_codec",
    "nn",
    "register",
    "run",
    "spell_out",
    "train",
]

# Each is imported when it is first used, so that `--help` and `check` do not wait for torch.
_MODULE_OF = {
    "Clip": "corpus.clip",
    "Codec": "codec.base",
    "FrameConditioner": "nn.conditioners",
    "Job": "training.build",
    "Layout": "corpus.layouts",
    "Loss": "models.losses",
    "Metric": "metrics.base",
    "Run": "checkpoints.folder",
    "Solver": "training.solver",
    "TextEncoder": "nn.text_encoders",
    "TrainableCodec": "codec.base",
    "build": "training.build",
    "check": "commands.check",
    "compare": "commands.compare",
    "doctor": "commands.doctor.examination",
    "evaluate": "commands.evaluate",
    "export": "checkpoints.exporting",
    "label": "labelling.label",
    "load": "checkpoints.loading",
    "load_codec": "checkpoints.loading",
    "spell_out": "text.transcripts",
    "train": "training.build",
}


def __getattr__(name: str) -> Any:
    if name == "nn":
        return importlib.import_module(f"{__name__}.nn")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def run(*arguments: str | os.PathLike[str]) -> None:
    """Run any command as `python -m audiotrain` would, in a process of its own, and show what it prints."""
    import subprocess  # It would add a tenth to the time of `--help`.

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
