"""A training run, as Python code sees it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import audiotrain
from audiotrain.checkpoints.folder import RunFolder
from audiotrain.checkpoints.reading import Which

if TYPE_CHECKING:
    from audiotrain.models.base import AudioLM


class Run(os.PathLike[str]):
    """A run's folder, finished or not. It can be given wherever a path can.

    It holds only the path, so what it tells is read from the folder each time.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()

    @property
    def step(self) -> int:
        """The step of the newest checkpoint, or 0 before the first."""
        return max(RunFolder.existing(self.path).steps(), default=0)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl, such as {"step": 200, "train/ce": 3.1, "valid/ce": 3.2}."""
        return list(RunFolder.existing(self.path).records())

    @property
    def config(self) -> dict[str, Any]:
        """The settings, as nested plain values."""
        return RunFolder.existing(self.path).read_config()

    def load(self, checkpoint: Which = None, **options: Any) -> AudioLM:
        """The model at "best", which is the default, "last" or a step. The options are those of `audiotrain.load`."""
        return audiotrain.load(self.path, checkpoint=checkpoint, **options)

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        steps = RunFolder(self.path).steps()
        progress = f"at step {steps[-1]:,}" if steps else "with no checkpoint"
        return f"<Run {self.path}, {progress}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other.path == self.path

    def __hash__(self) -> int:
        return hash(self.path)
