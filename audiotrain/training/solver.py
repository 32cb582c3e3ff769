"""The LightningModule: a model, its losses and its optimizer. Everything else is a callback."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn

from audiotrain.checkpoints.folder import RunFolder
from audiotrain.codec.rebuildable import is_built_in
from audiotrain.data.batches import Batch
from audiotrain.data.windows import encode
from audiotrain.models.base import AudioLM
from audiotrain.models.description import to_config
from audiotrain.nn.context import to_device
from audiotrain.nn.lora import narrow_lora_base
from audiotrain.training.datamodule import DataModule
from audiotrain.training.sharding import ShardedStrategy, unsharded
from audiotrain.utils import console
from audiotrain.utils.errors import UserError


class Solver(LightningModule):
    """Trains under any `lightning.Trainer`, with our callbacks or without.

    It logs `train/NAME` for each of the model's losses once in every update, and `valid/ce` after each validation.
    All are in nats per token, over every micro-batch and rank. A family may add `valid/error`.
    """

    def __init__(
        self,
        model: AudioLM,
        data: DataModule,
        make_optimizer: Callable[[dict[str, nn.Parameter], bool], torch.optim.Optimizer],
        run: RunFolder,
        provenance: dict[str, Any],
        bfloat16_base: bool = False,
    ) -> None:
        """`provenance` goes into every checkpoint, and must hold plain types only. `bfloat16_base` is a LoRA's."""
        super().__init__()
        self.model = model
        self.data = data
        self.run = run
        self.bfloat16_base = bfloat16_base
        self._make_optimizer = make_optimizer
        self._provenance = provenance
        self.strict_loading = False  # The model is built from the checkpoint, which may leave out a LoRA's base.

        self.step_losses = torch.zeros(2)  # This rank's part of each loss, over the current step's micro-batches.
        self.metrics: dict[str, float] = {}  # The current step's row of metrics.jsonl.
        self.latest: dict[str, float] = {}  # The losses of the last step, for the model card.
        self.idle_since = 0.0  # When the last batch was done with, and the wait for the next began.
        self.writes_to_loggers = False  # Whether `record` does that for our metrics, in place of Lightning.
        self.replaced_state: dict[str, Any] = {}  # Parts to use in place of the next loaded checkpoint's own.
        self._loss_names: list[str] = []
        self._validating = ExitStack()

    # Setting up

    def configure_model(self) -> None:
        if self.bfloat16_base:  # Only now, since the run folder has been given the exact weights.
            narrow_lora_base(self.model)
        if isinstance(self.trainer.strategy, ShardedStrategy):
            self.trainer.strategy.shard(self.model)
        has_custom_loss = not all(is_built_in(type(loss)) for loss in self.model.losses.values())
        if isinstance(self.trainer.strategy, DDPStrategy) and (self.model.custom_parts() or has_custom_loss):
            # A user's class may leave weights unused, such as the stock layers that it replaces or an idle expert.
            self.trainer.strategy._ddp_kwargs.setdefault("find_unused_parameters", True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Under float16 a fused optimizer unscales gradients itself, too late for clipping to see their size.
        # Lightning's own clipping refuses one under any autocast.
        fused = self.trainer.precision != "16-mixed" and not self.trainer.gradient_clip_val
        return self._make_optimizer(self.model.trainable(), fused)

    def transfer_batch_to_device(self, batch: Batch | UserError, device: torch.device, dataloader_idx: int) -> Batch:
        """Without a cache, this is also where the batch's audio is augmented and encoded."""
        if isinstance(batch, UserError):
            raise batch
        encoded = encode(batch.windows, self.model.codec, self.data.batches.augmentation, device)
        batch = to_device(batch._replace(windows=[]), device, non_blocking=True)
        for row, tokens in enumerate(encoded):
            batch.tokens[row, :, : tokens.shape[1]] = tokens
        return batch

    # Training

    def named_losses(self, batch: Batch) -> dict[str, Tensor]:
        """Each of the model's losses, as this batch's part of the mean over all the tokens of its step."""
        return {name: total / batch.scored for name, total in self.model.compute_losses(batch).items()}

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        torch.manual_seed(batch.seed)  # Lightning restores no random state, so none is relied on.
        losses = self.named_losses(batch)
        detached = {name: loss.detach() for name, loss in losses.items()}
        self._add_to_step(detached, batch_idx)

        total = torch.stack([self.model.loss_weights[name] * loss for name, loss in losses.items()]).sum()
        # The parts must add up, but Lightning averages over micro-batches and DDP over ranks.
        parts = self.trainer.accumulate_grad_batches * self.trainer.world_size
        return {"loss": total * parts, **detached}

    def _add_to_step(self, losses: dict[str, Tensor], batch_idx: int) -> None:
        micro_batch = batch_idx % self.trainer.accumulate_grad_batches
        earlier = self.step_losses if micro_batch else 0
        self.step_losses = torch.stack(list(losses.values())) + earlier
        self._loss_names = list(losses)
        self._step_is_whole = micro_batch == self.trainer.accumulate_grad_batches - 1

    def on_after_backward(self) -> None:
        """Losses are logged here and not in `training_step`, where reading them would stall the backward pass."""
        if not self._step_is_whole:
            return
        if isinstance(self.trainer.strategy, ShardedStrategy):
            self.trainer.strategy.average_scalar_gradients()
        totals = self.sum_over_ranks(self.step_losses)
        losses = {f"train/{name}": total for name, total in zip(self._loss_names, totals, strict=True)}
        self.log_metrics(losses, prog_bar=True)
        self.latest = {"train/ce": losses["train/ce"]}

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        self.idle_since = time.perf_counter()  # Here because a module's hook runs after every callback's.

    # Validating

    def on_validation_start(self) -> None:
        self._validating.enter_context(self.running_alone())
        self._validation_sums = torch.zeros(3, dtype=torch.float64)  # Of cross-entropy, of error, and of tokens.

    def validation_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        torch.manual_seed(batch.seed)  # So that a model that masks tokens at random is always judged on the same ones.
        output = self.model(batch)
        total = output.cross_entropy()
        tokens = int(output.mask.sum())
        error = self.model.validation_error(batch)
        sums = [total.item(), 0 if error is None else error.item(), tokens]
        self._validation_sums += torch.tensor(sums, dtype=torch.float64)
        return {"ce": total / max(tokens, 1)}

    def on_validation_epoch_end(self) -> None:
        self._validating.close()
        total, error, tokens = self.sum_over_ranks(self._validation_sums)
        loss = {"valid/ce": total / tokens} | ({"valid/error": error / tokens} if error else {})
        if not self.trainer.sanity_checking:
            self.latest |= loss
            self.log_metrics(loss, prog_bar=True, sync_dist=True)  # The ranks already agree, but Lightning would warn.

    def on_validation_end(self) -> None:
        self.idle_since = time.perf_counter()

    @contextmanager
    def running_alone(self) -> Iterator[None]:
        """Each rank may run the model as often as it needs, on any length. Every rank must enter this."""
        with ExitStack() as stack:
            stack.enter_context(unsharded(self))
            if any(module._compiled_call_impl for module in self.modules()):
                # Every new length would be compiled anew.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    # Logging

    def log_metrics(self, metrics: Mapping[str, float], **options: Any) -> None:
        """`self.log` each value, and keep it for this step's row of metrics.jsonl."""
        self.metrics |= metrics
        if self.writes_to_loggers:
            options["logger"] = False
        # Lightning would make each number a tensor on the GPU, and wait for that. Only syncing needs it there.
        device = self.device if options.get("sync_dist") and self.trainer.world_size > 1 else "cpu"
        for name, value in metrics.items():
            self.log(name, torch.tensor(value, dtype=torch.float64, device=device), **options)

    def record(self, step: int, metrics: dict[str, float], foreign: Mapping[str, float] | None = None) -> None:
        """Write a row to metrics.jsonl and the loggers. `foreign` metrics reach the loggers through Lightning."""
        with console.log_errors(f"step {step} could not be logged"):
            self.run.log({"step": step} | _finite(foreign or {}) | _finite(metrics))
            for logger in self.trainer.loggers:
                logger.log_metrics(_finite(metrics), step)

    def sum_over_ranks(self, values: Tensor) -> list[float]:
        if self.trainer.world_size == 1:  # So float64 stays on the CPU. An Apple GPU has none.
            return values.tolist()
        return self.trainer.strategy.reduce(values.to(self.device, copy=True), reduce_op="sum").tolist()

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["audiotrain"] = {"model": to_config(self.model), "metrics": self.latest, **self._provenance}
        if self.model.adapter:  # The run folder holds a LoRA's base once.
            for name in self.model.adapter["frozen"]:
                del checkpoint["state_dict"][f"model.{name}"]
        # The step alone says where a run is. Lightning's batch counts would tie it to one device count.
        del checkpoint["loops"]
        checkpoint["epoch"] = 0

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        step = checkpoint["global_step"]
        loop = self.trainer.fit_loop.epoch_loop
        updates = loop.automatic_optimization.optim_progress.optimizer.step.total  # What `global_step` reads.
        updates.ready = step
        updates.completed = step
        loop._batches_that_stepped = step  # What Lightning gives its loggers.
        checkpoint.update(self.replaced_state)
        self.replaced_state.clear()
        self._keep_grown_tables(checkpoint)

    def _keep_grown_tables(self, checkpoint: dict[str, Any]) -> None:
        """Tables that have grown for new data stay as they are. Their average starts again."""
        stored = checkpoint.get("state_dict", {})
        for key, tensor in self.state_dict().items():
            if key not in stored or stored[key].shape == tensor.shape:
                continue
            stored[key] = tensor
            name = key.removeprefix("model.")
            for averages in (checkpoint.get("ema", {}), checkpoint.get("ema_at_last_update", {})):
                if name in averages:
                    averages[name] = tensor.clone()


def _finite(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if math.isfinite(value)}
