"""`Solver`, the LightningModule: a model, its losses and its optimizer. Everything else in training is a callback.

One step, for each of its micro-batches:
1. `Bookkeeping.on_train_batch_start` seeds the random generators from the batch.
2. `Solver.training_step` calls `compute_losses`, and `total_loss` normalises, weights and adds them.
3. Lightning runs the backward pass. After the last one, `Bookkeeping.on_after_backward` logs the step's losses.
Then the callbacks clip the gradients, Lightning steps the optimizer, and the callbacks average, validate and save.
"""

import math
import random
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from audiotrain.checkpoints.folder import Resume, RunFolder
from audiotrain.checkpoints.history import MONITORED
from audiotrain.checkpoints.loading import language_model, model_from_checkpoint
from audiotrain.codec.base import Codec
from audiotrain.config.settings import Config
from audiotrain.corpus.clip import Clip
from audiotrain.data.batches import Batch
from audiotrain.data.fitting import fit_codec
from audiotrain.data.windows import encode
from audiotrain.models.base import LOSSES_PREFIX, AudioLM
from audiotrain.models.description import to_config
from audiotrain.nn.context import to_device
from audiotrain.nn.lora import narrow_lora_base
from audiotrain.training import base_voice, finetuning, models, parts, training_state
from audiotrain.training.callbacks.base import StepCallback, ends_an_update, find_callback
from audiotrain.training.callbacks.schedule import check_schedule
from audiotrain.training.datamodule import DataModule
from audiotrain.training.optimizers import check_optimizer, make_optimizer
from audiotrain.training.sharding import ShardedStrategy, unsharded
from audiotrain.utils import console, registry
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.errors import UserError, listing
from audiotrain.utils.rebuildable import is_built_in


class Solver(LightningModule):
    """Trains the configured language model. Name a subclass with `solver._target_` to train in another way.

    Keys beside `solver._target_` are the subclass's keyword arguments. Override as little as you need:

    - `compute_losses`, for another objective;
    - `build_model`, for a model of your own, and set `sample_rate` if it takes audio and not tokens. If that
      model is a `Codec`, the run has samples, can be evaluated and exported, and gives other solvers their codec;
    - `configure_optimizers`, `training_step` or `validation_step`, as in any LightningModule. With
      `automatic_optimization = False`, each `training_step` is one step of the run, however many optimizers it steps.

    Precision, clipping, the schedule, EMA, validation, checkpoints and exact resuming work for every subclass. One that
    overrides `configure_model`, `transfer_batch_to_device`, `on_save_checkpoint` or `on_load_checkpoint` must call
    `super()`. A solver also trains under your own `lightning.Trainer`, with our callbacks or without.
    """

    # If set, batches are `AudioBatch`es at this rate and no codec is loaded. Otherwise they are `Batch`es of tokens.
    sample_rate: int | None = None
    # Multipliers by loss name. Other losses have the weight that the config gives them, or else 1.
    loss_weights: Mapping[str, float] = {}
    # The keys that a `build_model` of your own reads, of init_from, lora.rank, freeze, compile and losses.
    reads_keys: Sequence[str] = ()

    # `audiotrain.build` sets these after the constructor has run. `config` and `run` are set before `build_model`.
    config: Config
    run: RunFolder
    model: Any
    data: DataModule

    def __init__(self) -> None:
        super().__init__()
        self.strict_loading = False  # `build` has checked the checkpoint, which may leave out a LoRA's base.
        self.frozen_codec: Codec | None = None  # The codec of a model that takes tokens and is not an `AudioLM`.
        self.resume: Resume | None = None  # The checkpoint that the run continues from, while the model is built.
        self.provenance: dict[str, Any] = {}  # Plain values that go into every checkpoint.
        self.replaced_state: dict[str, Any] = {}  # Parts to load in place of the next checkpoint's own.

        self.metrics: dict[str, float] = {}  # The current step's row of metrics.jsonl.
        self.last_losses: dict[str, float] = {}  # The latest backward pass's, over all micro-batches and ranks.
        self.idle_since = 0.0  # When the last batch was finished, and the wait for the next began.
        self.writes_to_loggers = False  # Whether `record` sends our metrics to the loggers, in place of Lightning.
        self._unlogged_losses: dict[str, Tensor] = {}  # This rank's part of each, over the step's micro-batches so far.
        # For each metric, its sum and the number of values in that sum.
        self._validation_sums: dict[str, Tensor] = defaultdict(partial(torch.zeros, 2, dtype=torch.float64))

    # What a subclass may override

    def build_model(self, config: Config, clips: Sequence[Clip]) -> nn.Module:
        """The module that becomes `self.model`, for these training clips. torch is seeded with `config.seed`.

        This builds the configured `AudioLM`: new, from `init_from`, or from the run's checkpoint. An override may
        return any untrained module, and a resumed run then loads the checkpoint's weights into it.
        """
        if "model" in self._modules:  # The constructor has made it.
            return self.model
        stored_losses = None
        with registry.providing(parts.plugins_of(config)):
            if self.resume and self.resume.checkpoint["audiotrain"]["model"]:
                model = language_model(model_from_checkpoint(*self.resume, weights="raw"), self.resume.path)
                stored_losses = training_state.weights_under(f"model.{LOSSES_PREFIX}", self.resume.checkpoint)
            elif config.init_from:
                model = finetuning.inherited_model(config, clips)
            else:
                model = models.new_model(config, clips)
                base_voice.initialise(config, model)
        finetuning.freeze(model, config.freeze)
        parts.attach_losses(config, model, stored_losses)
        return model

    def compute_losses(self, batch: Any) -> dict[str, Tensor]:
        """Each loss by name, summed over the micro-batch and not averaged. Return the same names for every batch.

        The solver divides each by `batch.scored`, the tokens or samples in the whole step, and logs it as `train/NAME`.
        So the gradient does not depend on how a step is split over micro-batches and ranks.
        """
        return self.model.compute_losses(batch)

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        sums = self._checked_losses(batch)
        loss = self.total_loss(sums, batch)
        return {name: total.detach() / batch.scored for name, total in sums.items()} | {"loss": loss}

    def validation_step(self, batch: Any, batch_idx: int) -> Any:
        """Add a batch to the validation's sums. The best step has the lowest `valid/ce`, or else `valid/loss`.

        An override should `self.log("valid/loss", ..., batch_size=..., sync_dist=True)`.
        """
        model = self.language_model
        measured: dict[str, tuple[Tensor, int]] = {}  # Each metric's sum, and the number of values in that sum.
        if model is None or self.overrides("compute_losses"):
            sums, count = self._checked_losses(batch), self.data.count_scored(batch)
            sums = sums if "ce" in sums else sums | {"loss": self._weighted_sum(sums)}
            measured = {name: (total, count) for name, total in sums.items()}
        # A masked model scores only some of the tokens, and its valid/ce must not depend on the solver.
        if model and (not measured or ("ce" in measured and model.lm.overrides("compute_predictions"))):
            torch.manual_seed(batch.seed)
            output = model(batch)
            measured["ce"] = (output.cross_entropy(), int(output.mask.sum()))
        if model and "ce" in measured and (error := model.validation_error(batch)) is not None:
            measured["error"] = (error, measured["ce"][1])
        for name, (total, count) in measured.items():
            self._validation_sums[name] += torch.tensor([total.item(), count], dtype=torch.float64)
        return {name: total / max(count, 1) for name, (total, count) in measured.items()}

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return self.make_optimizer(self.parameters())

    # What a subclass may call

    def build_codec(self, config: Config, clips: Sequence[Clip]) -> Codec:
        """The frozen codec that makes the batches' tokens, for a `build_model` that needs its sizes."""
        if self.frozen_codec is None:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(config.seed)
                self.frozen_codec = parts.make_codec(config)
                if not self.resume:  # A resumed run loads the codec's weights from its checkpoint.
                    cache = cache_folder(config.cache.path)
                    fit_codec(self.frozen_codec, clips, cache, parts.check_if_plug_in, config.channels)
        return self.frozen_codec

    def make_optimizer(self, parameters: Iterable[nn.Parameter], **arguments: Any) -> torch.optim.Optimizer:
        """The optimizer that `optim.*` configures, for those of these parameters that train.

        `arguments` replace the config's. With `lr=`, the schedule has the same shape and peaks at that rate.
        """
        wanted = set(parameters)
        weights = {name: weight for name, weight in self.trainable().items() if weight in wanted}
        # Under float16 a fused optimizer unscales gradients itself, too late for clipping to see their size.
        # Lightning's own clipping refuses a fused optimizer under any autocast.
        fused = self.trainer.precision != "16-mixed" and not self.trainer.gradient_clip_val
        return make_optimizer(self.config, weights, fused, **arguments)

    def total_loss(self, sums: Mapping[str, Tensor], batch: Any) -> Tensor:
        """The scalar to backpropagate for losses that are summed over a micro-batch. It also logs each of them."""
        for name, total in sums.items():
            if not isinstance(total, Tensor) or total.ndim:
                raise UserError(f"The loss {name} of {type(self).__name__} must be one number in a tensor. Add .sum().")
            if torch.is_grad_enabled() and not total.requires_grad:
                console.warn_once(f"the loss {name} has no gradient, so it is logged but does not train the model.")
        losses = {name: total / batch.scored for name, total in sums.items()}
        total = self._weighted_sum(losses)
        if "ce" not in losses and self.automatic_optimization:
            losses["loss"] = total
        for name, loss in losses.items():
            self._unlogged_losses[name] = loss.detach() + self._unlogged_losses.get(name, 0)
        # The parts must add up, but Lightning averages over micro-batches and DDP over ranks.
        return total * (self.trainer.accumulate_grad_batches * self.trainer.world_size)

    def _checked_losses(self, batch: Any) -> dict[str, Tensor]:
        sums = self.compute_losses(batch)
        if not isinstance(sums, Mapping):
            raise UserError(f'{type(self).__name__}.compute_losses must return a dict, such as {{"my_loss": loss}}.')
        return sums

    def _weighted_sum(self, losses: Mapping[str, Tensor]) -> Tensor:
        weights = {**(self.model.loss_weights if self.language_model else {}), **self.loss_weights}
        return torch.stack([weights.get(name, 1.0) * loss for name, loss in losses.items()]).sum()

    # What the callbacks use

    @property
    def language_model(self) -> AudioLM | None:
        """The model if it is an `AudioLM`, which samples, evaluation and export need."""
        return self.model if isinstance(self.model, AudioLM) else None

    @property
    def trained_codec(self) -> Codec | None:
        """The model if it is a codec."""
        return self.model if isinstance(self.model, Codec) else None

    @property
    def token_codec(self) -> Codec | None:
        """The codec that makes the batches' tokens. None if the batches are audio."""
        return self.model.codec if self.language_model else self.frozen_codec

    @property
    def has_named_losses(self) -> bool:
        return self.overrides("compute_losses") or hasattr(self.model, "compute_losses")

    def overrides(self, *methods: str) -> bool:
        """Whether a subclass has replaced any of these methods."""
        return any(getattr(type(self), name) is not getattr(Solver, name) for name in methods)

    def trainable(self) -> dict[str, nn.Parameter]:
        """The weights that train, by name. The model's have the names that they have in the model."""
        return {name.removeprefix("model."): weight for name, weight in self.named_parameters() if weight.requires_grad}

    def training_buffers(self) -> list[Tensor]:
        """The checkpointed buffers that training may change, such as BatchNorm's statistics or an EMA codebook."""
        frozen = set(self.token_codec.modules()) if self.token_codec else set()
        return [
            buffer
            for module in self.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if module not in frozen and name not in module._non_persistent_buffers_set
        ]

    @contextmanager
    def running_alone(self) -> Iterator[None]:
        """Within the block, each rank may run the model as often as it needs. Every rank must enter the block."""
        with ExitStack() as stack:
            stack.enter_context(unsharded(self))
            if any(module._compiled_call_impl for module in self.modules()):
                stack.enter_context(torch.compiler.set_stance("force_eager"))  # Or each new length would be compiled.
            yield

    def log_metrics(self, metrics: Mapping[str, float], **options: Any) -> None:
        """`self.log` each value, and keep it for this step's row of metrics.jsonl."""
        self.metrics |= metrics
        if self.writes_to_loggers:
            options["logger"] = False
        # Lightning would make each number a tensor on the GPU, and wait for that. Only syncing needs it there.
        device = self.device if options.get("sync_dist") and self.trainer.world_size > 1 else "cpu"
        for name, value in metrics.items():
            self.log(name, torch.tensor(value, dtype=torch.float64, device=device), **options)

    def record(self, step: int, metrics: dict[str, float], others: Mapping[str, float] | None = None) -> None:
        """Write a row to metrics.jsonl and the loggers. Lightning itself sends the `others` to the loggers."""
        with console.log_errors(f"step {step} could not be logged"):
            self.run.log({"step": step} | _finite(others or {}) | _finite(metrics))
            for logger in self.trainer.loggers:
                logger.log_metrics(_finite(metrics), step)

    # Lightning's hooks

    def configure_callbacks(self) -> list[Callback]:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        if not find_callback(callbacks, Bookkeeping):  # A user's own Trainer without `job.callbacks`.
            callbacks.insert(0, Bookkeeping())  # It must be first, and Lightning would add a returned callback last.
        return []

    def configure_model(self) -> None:
        if self.language_model and self.config.lora.has_narrow_base(self.trainer.precision == "bf16-mixed"):
            narrow_lora_base(self.model)  # Only now, since the run folder has been given the exact weights.
        if isinstance(self.trainer.strategy, ShardedStrategy):
            self.trainer.strategy.shard(self.model)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Without a token cache, this is also where the batch's audio is augmented and encoded."""
        if isinstance(batch, UserError):
            raise batch
        if not isinstance(batch, Batch):
            return batch.to(device)
        assert self.token_codec
        encoded = encode(batch.windows, self.token_codec, self.data.batches.augmentation, device)
        batch = to_device(batch._replace(windows=[]), device, non_blocking=True)
        for row, tokens in enumerate(encoded):
            batch.tokens[row, :, : tokens.shape[1]] = tokens
        return batch

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.idle_since = time.perf_counter()  # Here, because a module's hook runs after every callback's.

    def on_validation_end(self) -> None:
        self.idle_since = time.perf_counter()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        model = self.language_model
        reported = ("train/ce", "train/loss", *MONITORED)  # On a model card.
        checkpoint["audiotrain"] = {
            "model": to_config(model) if model else None,
            **({} if model else {"built_by": registry.display_name(type(self))}),
            **({"codec": to_config(self.trained_codec)} if self.trained_codec else {}),
            "metrics": {name: self.metrics[name] for name in reported if name in self.metrics},
            **self.provenance,
        }
        if model and model.adapter:  # The run folder holds a LoRA's base once.
            for name in model.adapter["frozen"]:
                del checkpoint["state_dict"][f"model.{name}"]
        # The step alone says where a run is. Lightning's batch counts would tie the run to one number of devices.
        del checkpoint["loops"]
        checkpoint["epoch"] = 0

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        _set_global_step(self.trainer, checkpoint["global_step"])
        self.trainer.fit_loop.epoch_loop._batches_that_stepped = checkpoint["global_step"]  # The loggers' step.
        checkpoint.update(self.replaced_state)
        self.replaced_state = {}
        training_state.keep_grown_tables(checkpoint, self.state_dict())


def check_solver(solver: Solver, is_sharded: bool) -> None:
    """Refuse a solver, optimizer or schedule that cannot train the model. Warn of keys that nothing will read."""
    name = registry.display_name(type(solver))
    config, model, rate = solver.config, solver.language_model, solver.sample_rate
    if not isinstance(solver.model, nn.Module):
        raise UserError(f"{name}.build_model must return a torch.nn.Module, not {solver.model!r}.")
    if not solver.automatic_optimization and not solver.overrides("training_step"):
        raise UserError(f"{name} sets automatic_optimization = False, so it needs a training_step of its own.")
    if rate is not None and (model or type(rate) is not int or rate <= 0):
        raise UserError(
            f"{name}.sample_rate={rate!r} cannot work. For batches of audio, set it to a whole number of Hz and "
            "override build_model. For batches of tokens, leave it as None."
        )
    if not (solver.has_named_losses or solver.overrides("training_step")):
        raise UserError(f"{name} builds its own model, so it must also override compute_losses or training_step.")
    is_all_in_model = len(list(solver.parameters())) == len(list(solver.model.parameters()))
    if is_sharded and not (model and is_all_in_model and solver.automatic_optimization):
        raise UserError(
            f"fsdp.use=true shards only the built-in language model, and {name} has weights or optimizers of its own. "
            "Leave it out, to train with DDP."
        )
    keys = {"init_from": config.init_from, "lora.rank": config.lora.rank, "freeze": config.freeze}
    keys |= {"compile": config.compile, "losses": any(config.losses.values())}
    unread = listing(key for key, value in keys.items() if value and key not in solver.reads_keys)
    if model is None and unread:
        console.warn(f"{name} builds its own model, so these keys have no effect unless it reads them: {unread}.")
    if not solver.overrides("configure_optimizers"):
        check_optimizer(config, solver.trainable())
    check_schedule(config, solver.trainable())


class Bookkeeping(StepCallback):
    """The first callback of every Trainer that runs a `Solver`: it seeds, counts steps and logs losses.

    This is a callback so that it still runs when a subclass replaces the solver's hooks without calling `super()`.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._validating = ExitStack()
        if isinstance(trainer.strategy, DDPStrategy) and _has_custom_code(self.solver):
            trainer.strategy._ddp_kwargs.setdefault("find_unused_parameters", True)
        if not pl_module.automatic_optimization:  # Lightning would count the steps of each optimizer.
            loop: Any = trainer.fit_loop.epoch_loop.manual_optimization
            loop._on_before_step = loop._on_after_step = lambda: None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._sends_buffers = trainer.world_size > 1 and _has_custom_code(self.solver)
        # Lightning's schedulers step once an epoch by default, and it sees a whole run as one epoch.
        self._epoch_schedulers = []
        if pl_module.automatic_optimization and self.solver.data.run_is_one_epoch:
            self._epoch_schedulers = [config for config in trainer.lr_scheduler_configs if config.interval != "step"]
        for config in self._epoch_schedulers:
            config.interval = "updates_per_epoch"  # So that Lightning leaves it to `after_step`.

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        _seed(batch.seed)  # Lightning restores no random state, so none is relied on.
        if batch_idx % trainer.accumulate_grad_batches == 0:
            self.solver.metrics = {}
            self.solver.last_losses = {}
            self.solver._unlogged_losses = {}
            self._returned_losses: list[Tensor] = []
        self._is_last_micro_batch = ends_an_update(trainer, batch_idx)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Losses are logged here and not in `training_step`, where reading them would stall the backward pass."""
        if not self._is_last_micro_batch:
            return
        if isinstance(trainer.strategy, ShardedStrategy):
            trainer.strategy.average_scalar_gradients()
        losses, self.solver._unlogged_losses = self.solver._unlogged_losses, {}
        if losses:
            totals = self._sum_over_ranks(torch.stack(list(losses.values())))
            self.solver.last_losses = {f"train/{name}": total for name, total in zip(losses, totals, strict=True)}
            self.solver.log_metrics(self.solver.last_losses, prog_bar=True)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not pl_module.automatic_optimization:
            _set_global_step(trainer, trainer.global_step + 1)
        if outputs and "loss" in outputs:
            self._returned_losses.append(outputs["loss"].detach())  # Already divided by the number of micro-batches.
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def after_update(self, step: int) -> None:
        if self._returned_losses and not self.solver.last_losses:  # A `training_step` that does not use `total_loss`.
            (total,) = self._sum_over_ranks(torch.stack(self._returned_losses).sum().reshape(1))
            self.solver.log_metrics({"train/loss": total / self.trainer.world_size}, prog_bar=True)
        if self._sends_buffers:
            self._broadcast_buffers()
        configured = [name for name, node in self.solver.config.losses.items() if node and self.solver.language_model]
        for name in configured:
            if f"train/{name}" not in self.solver.metrics:
                raise UserError(
                    f"losses.{name} is set, but {type(self.solver).__name__} does not compute it. Remove the key, or "
                    "add `self.model.compute_losses(batch)` to the losses that the solver's compute_losses returns."
                )

    def _broadcast_buffers(self) -> None:
        """Give every rank the buffers of rank 0, which a checkpoint holds. Otherwise resuming would not be exact."""
        by_dtype = defaultdict(list)
        for buffer in self.solver.training_buffers():
            by_dtype[buffer.dtype].append(buffer.detach())
        for buffers in by_dtype.values():
            flat = torch.cat([buffer.flatten() for buffer in buffers])
            torch.distributed.broadcast(flat, src=0)
            for buffer, values in zip(buffers, flat.split([buffer.numel() for buffer in buffers]), strict=True):
                buffer.copy_(values.view(buffer.shape))

    def after_step(self, step: int) -> None:
        for config in self._epoch_schedulers:
            metric = self.trainer.callback_metrics.get(config.monitor or "")
            if config.reduce_on_plateau:  # It steps after each validation, since that is when its metric is new.
                is_due = metric is not None and self.trainer.validating
            else:
                is_due = step % (self.solver.data.epoch_steps * config.frequency) == 0
            if is_due:
                self.solver.lr_scheduler_step(config.scheduler, metric if config.reduce_on_plateau else None)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Not `on_validation_start`, where `EMA` has yet to swap the weights while they are sharded."""
        self._validating.enter_context(self.solver.running_alone())
        self.solver._validation_sums.clear()

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        _seed(batch.seed)  # So that a model that masks tokens at random is always validated on the same masks.

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validating.close()
        sums = self.solver._validation_sums
        if not sums:  # A subclass has its own `validation_step`.
            return
        totals = self._sum_over_ranks(torch.cat(list(sums.values())))
        if not trainer.sanity_checking:
            losses = {f"valid/{name}": totals[2 * index] / totals[2 * index + 1] for index, name in enumerate(sums)}
            self.solver.log_metrics(losses, prog_bar=True, sync_dist=True)  # The ranks agree, but Lightning would warn.

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if hasattr(self, "_validating"):
            self._validating.close()

    def _sum_over_ranks(self, values: Tensor) -> list[float]:
        if self.trainer.world_size == 1:  # So float64 stays on the CPU. An Apple GPU has no float64.
            return values.tolist()
        return self.trainer.strategy.reduce(values.to(self.solver.device, copy=True), reduce_op="sum").tolist()


def _has_custom_code(solver: Solver) -> bool:
    """Custom code may leave weights unused or change buffers. The built-in language models do neither."""
    model = solver.language_model
    if model is None or type(solver) is not Solver:
        return True
    return bool(model.custom_parts()) or not all(is_built_in(type(loss)) for loss in model.losses.values())


def _set_global_step(trainer: Trainer, step: int) -> None:
    loop = trainer.fit_loop.epoch_loop
    automatic = loop.automatic_optimization.optim_progress.optimizer.step.total
    for counter in (automatic, loop.manual_optimization.optim_step_progress.total):
        counter.ready = counter.completed = step


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def _finite(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if math.isfinite(value)}
