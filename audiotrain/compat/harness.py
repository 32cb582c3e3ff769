"""The released `Harness`, whose other ranks run the whole program again."""

import os
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher

from audiotrain import console
from audiotrain.training import host
from audiotrain.training.trainer import ManagedTrainer


class Harness(ManagedTrainer):
    def __init__(self, options: dict[str, Any], callbacks: list[Callback], steps: int, fsdp: bool = False) -> None:
        host.end_with_first_rank()
        super().__init__(options, callbacks, steps, fsdp)
        if self.rank:
            console.mute()

    def start_other_ranks(self) -> None:
        if self._own_ranks:
            os.environ[host.FIRST_RANK] = str(os.getpid())
            self._own_ranks = None
            launcher = self._make_trainer().strategy.launcher
            assert isinstance(launcher, _SubprocessScriptLauncher)
            launcher.launch(lambda: None)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        else:
            host.keep_freed_memory()
