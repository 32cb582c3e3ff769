"""Stopping a run that overfits."""

from lightning.pytorch import LightningModule, Trainer

from audiotrain.checkpoints.folder import RunFolder
from audiotrain.config.values import NonNegativeInt
from audiotrain.training.callbacks.base import StepCallback
from audiotrain.utils import console


class Patience(StepCallback):
    """Stops after `validations` in a row without a new lowest loss, or never for None.

    It counts in metrics.jsonl and keeps no state, so a resumed run stops where an unbroken one would.
    """

    def __init__(self, validations: NonNegativeInt | None = None) -> None:
        self.validations = validations

    def stopped_at(self, run: RunFolder, step: int) -> bool:
        """Whether the run's last validation is of this step, and is one too many."""
        if self.validations is None or max(run.validation_losses(), default=None) != step:
            return False
        return run.validations_since_best() >= self.validations

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.validations and self.solver.data.validation is None:
            console.warn("optim.patience has no effect, because there are no validation clips.")

    def after_step(self, step: int) -> None:
        if not self.validations or not self.trainer.validating:
            return
        has_run_out = self.trainer.is_global_zero and self.stopped_at(self.solver.run, step)
        if self.trainer.strategy.broadcast(has_run_out):
            self.trainer.should_stop = True
            validations = console.count(self.validations, "validation")
            console.info(f"Step {step:,}: stopping, after {validations} without a new best (optim.patience).")
