"""The base class of callbacks that count optimizer updates, where Lightning's hooks count micro-batches."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from lightning.pytorch import Callback, LightningModule, Trainer

if TYPE_CHECKING:
    from audiotrain.training.solver import Solver

Kind = TypeVar("Kind", bound=Callback)


class StepCallback(Callback):
    """A step is one update of the weights, followed by a validation if one is due. Both hooks run on every rank."""

    solver: Solver
    trainer: Trainer
    _awaits_validation = False

    def after_update(self, step: int) -> None:
        """Called once `step` updates are done, before any validation."""

    def after_step(self, step: int) -> None:
        """Called once `step` updates are done, after any validation."""

    def due(self, every: int) -> bool:
        """True every `every` steps and at the last step. Never true if `every` is 0."""
        step = self.trainer.global_step
        return every > 0 and (step % every == 0 or step == self.last_step)

    @property
    def last_step(self) -> int:
        if self.trainer.max_steps > 0:
            return self.trainer.max_steps
        return cast(int, self.trainer.estimated_stepping_batches)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.trainer = trainer
        self.solver = cast("Solver", pl_module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not ends_an_update(trainer, batch_idx):
            return
        self.after_update(trainer.global_step)
        # Lightning has no hook after both a batch and its validation, so ask what it is about to ask itself.
        fetcher = trainer.fit_loop._data_fetcher
        assert fetcher is not None
        self._awaits_validation = trainer.fit_loop.epoch_loop._should_check_val_fx(fetcher)
        if not self._awaits_validation:
            self.after_step(trainer.global_step)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._awaits_validation:
            self._awaits_validation = False
            self.after_step(trainer.global_step)


def ends_an_update(trainer: Trainer, batch_idx: int) -> bool:
    """Whether a micro-batch is the last of its step."""
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0


def find_callback(callbacks: Iterable[Callback], kind: type[Kind]) -> Kind | None:
    return next((callback for callback in callbacks if isinstance(callback, kind)), None)
