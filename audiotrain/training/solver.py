"""The LightningModule: a bundle, its loss and its optimizer. Everything else is a callback."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from audiotrain import console
from audiotrain.bundle.base import Bundle
from audiotrain.bundle.description import describe
from audiotrain.data.batches import Batch
from audiotrain.data.takes import encode
from audiotrain.errors import UserError
from audiotrain.model.conditioner import Conditions
from audiotrain.runs.folder import RunFolder
from audiotrain.training.datamodule import DataModule
from audiotrain.training.sharding import ShardedStrategy

# What the command decides, even when an optimizer's state comes from a checkpoint.
OPTIMIZER_SETTINGS = ("betas", "eps", "weight_decay", "momentum", "fused", "foreach")


class Solver(LightningModule):
    def __init__(
        self,
        model: Bundle,
        data: DataModule,
        make_optimizer: Callable[[dict[str, nn.Parameter], bool], torch.optim.Optimizer],
        run: RunFolder,
        provenance: dict[str, Any],
        ctc_weight: float = 0.0,
    ) -> None:
        """`provenance` goes into every checkpoint, and must hold plain types only."""
        super().__init__()
        self.model, self.data, self.run = model, data, run
        self._make_optimizer, self._provenance = make_optimizer, provenance
        self.ctc_weight = ctc_weight
        self.step_losses = torch.zeros(2)  # This rank's part of the current step's cross-entropy and CTC loss.
        self.metrics: dict[str, float] = {}  # The current step's, which callbacks add to and read.
        self.latest: dict[str, float] = {}  # The losses of the last step, for the model card.
        self.strict_loading = False  # The model is built from the checkpoint, which may leave out a LoRA's base.
        self.idle_since = 0.0  # When the last batch was done with, and the wait for the next began.

    def configure_model(self) -> None:
        if isinstance(self.trainer.strategy, ShardedStrategy):
            self.trainer.strategy.shard(self.model)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Under float16 a fused optimizer unscales gradients itself, too late for clipping to see their size.
        optimizer = self._make_optimizer(self.model.trainable(), self.trainer.precision != "16-mixed")
        self._settings = [{key: g[key] for key in OPTIMIZER_SETTINGS if key in g} for g in optimizer.param_groups]
        return optimizer

    def on_train_start(self) -> None:
        for group, settings in zip(self.trainer.optimizers[0].param_groups, self._settings, strict=True):
            group.update(settings)

    def transfer_batch_to_device(self, batch: Batch | UserError, device: torch.device, dataloader_idx: int) -> Batch:
        if isinstance(batch, UserError):
            raise batch
        tokens = batch.tokens.to(device, non_blocking=True)
        for row, made in enumerate(encode(batch.windows, self.model.codec, self.data.batches.augmentation, device)):
            tokens[row, :, : made.shape[1]] = made
        conditions = Conditions(*(ids.to(device, non_blocking=True) for ids in batch.conditions))
        transcripts = None if batch.transcripts is None else batch.transcripts.to(device, non_blocking=True)
        return batch._replace(tokens=tokens, conditions=conditions, windows=[], transcripts=transcripts)

    def losses(self, batch: Batch) -> Tensor:
        """Cross-entropy and CTC loss, as this batch's part of the mean over all the tokens of its step."""
        context = self.model.conditioner(batch.conditions)
        return self.model.lm.losses(batch.tokens, context, batch.transcripts) / batch.scored

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        torch.manual_seed(batch.seed)  # Lightning restores no random state, so none is relied on.
        losses = self.losses(batch)
        micro_batches = self.trainer.accumulate_grad_batches
        self.step_losses = losses.detach() + (self.step_losses if batch_idx % micro_batches else 0)
        # The parts must add up, but Lightning averages over micro-batches and DDP over ranks.
        return (losses[0] + self.ctc_weight * losses[1]) * (micro_batches * self.trainer.world_size)

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        self.idle_since = time.perf_counter()  # Here because this hook runs after every callback's.

    def record(self, step: int, metrics: dict[str, float]) -> None:
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        with console.not_worth_a_run(f"step {step} could not be logged"):
            self.run.log({"step": step} | finite)
            for logger in self.trainer.loggers:
                logger.log_metrics(finite, step)

    def sum_over_ranks(self, values: Tensor) -> list[float]:
        return self.trainer.strategy.reduce(values.clone(), reduce_op="sum").tolist()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["audiotrain"] = {"model": describe(self.model), "metrics": self.latest, **self._provenance}
        for name in self.model.adapter["frozen"] if self.model.adapter else ():
            del checkpoint["state_dict"][f"model.{name}"]
        # The step alone says where a run is. Lightning's batch counts would tie it to one device count.
        del checkpoint["loops"]
        checkpoint["epoch"] = 0

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        updates = self.trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total
        updates.ready = updates.completed = checkpoint["global_step"]  # What `trainer.global_step` reads.
