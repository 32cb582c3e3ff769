"""Ending a job whose ranks have stopped making progress."""

import faulthandler
import sys
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from audiotrain.config.values import Flag, Positive


class Watchdog(Callback):
    """A rank that starts no batch for `timeout` seconds prints its stacks and exits, which ends the others."""

    def __init__(self, use: Flag = False, timeout: Positive = 600) -> None:
        self.use = use
        self.timeout = timeout
        self._armed = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._arm(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._arm(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._disarm()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._disarm()

    def _arm(self, trainer: Trainer) -> None:
        if self.use and trainer.world_size > 1 and sys.__stderr__:
            # Its timer is a C thread, so it fires even while Python is stuck inside a collective.
            faulthandler.dump_traceback_later(self.timeout, exit=True, file=sys.__stderr__)
            self._armed = True

    def _disarm(self) -> None:
        if self._armed:  # The process has one such timer, which may be the caller's.
            faulthandler.cancel_dump_traceback_later()
            self._armed = False
