"""Taking hold of the run folder, and writing what a run begins with."""

from contextlib import ExitStack
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from audiotrain.checkpoints.folder import RunFolder
from audiotrain.checkpoints.native import write_tensors
from audiotrain.training.callbacks.base import StepCallback
from audiotrain.utils.errors import UserError


class RunStart(StepCallback):
    """A callback, so that a run folder is whole and safe under a Trainer of the user's own too."""

    def __init__(self, run: RunFolder, step: int, config: str) -> None:
        """`step` is where the job carries on from, and `config` is its config as YAML."""
        self.run = run
        self.step = step
        self.config = config
        self.data_report: dict[str, Any] = {}
        self.clip_list: tuple[str, bytes] | None = None  # The data's digest, and the file's content.
        self.restarts_validation = False  # Whether the losses so far were measured on other audio.
        self._saved_steps = run.steps()
        self._holding = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit" or not trainer.is_global_zero:
            return
        self._holding.enter_context(self.run.locked())
        if self.run.steps() != self._saved_steps:
            raise UserError(
                f"Another job has trained in {self.run.path} since this one was built. Build or run this one again."
            )
        self._write_lora_base()  # Now, since the weights may be sharded next.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Not `on_fit_start`: a sharded run reads its checkpoint only after that."""
        if trainer.global_step < self.step:
            raise UserError(
                f"The run {self.run.path} is at step {self.step:,}, and this Trainer would start it again. "
                "To carry on, give `fit` ckpt_path=job.checkpoint. To start anew, set run_dir to a new folder."
            )
        if trainer.is_global_zero:
            self.run.rewind(trainer.global_step)
            self.run.write_config(self.config)
            self.run.write_data_report(self.data_report)
            if self.clip_list:
                self.run.write_clip_list(*self.clip_list)
            if self.restarts_validation:
                self.run.restart_validation(trainer.global_step)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # So that the same Trainer may fit again.
        self.step = trainer.global_step
        self.restarts_validation = False
        self._saved_steps = self.run.steps()
        self._holding.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._holding.close()

    def _write_lora_base(self) -> None:
        """Checkpoints leave these frozen weights out."""
        model = self.solver.model
        if not model.adapter or (self.step and self.run.base.exists()):
            return
        state = model.state_dict()
        write_tensors(self.run.base, {name: state[name] for name in model.adapter["frozen"]})
