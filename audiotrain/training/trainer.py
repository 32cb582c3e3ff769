"""Lightning's Trainer, set up for exact resuming and with its chatter turned off."""

import inspect
import logging
import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy

from audiotrain import console
from audiotrain.errors import UserError, first_line, suggest
from audiotrain.files import atomic
from audiotrain.training import host
from audiotrain.training.callbacks.checkpoints import Checkpoints
from audiotrain.training.callbacks.precision import Precision
from audiotrain.training.sharding import ShardedStrategy
from audiotrain.training.solver import Solver

# Trainer options whose job one of our keys does.
INSTEAD = {
    "accumulate_grad_batches": "dataset.micro_batch_size",
    "callbacks": "callbacks",
    "default_root_dir": "run_dir",
    "enable_checkpointing": "checkpoint.every_steps",
    "log_every_n_steps": "logging.every_steps",
    "logger": "logger=csv, logger=wandb or loggers",
    "use_distributed_sampler": "dataset.batch_size",
    **dict.fromkeys(("gradient_clip_val", "gradient_clip_algorithm"), "optim.max_norm"),
    **dict.fromkeys(("max_epochs", "min_epochs", "min_steps", "limit_train_batches"), "optim.steps"),
    **dict.fromkeys(("fast_dev_run", "overfit_batches", "barebones", "plugins"), "optim.steps"),
    **dict.fromkeys(("val_check_interval", "check_val_every_n_epoch", "num_sanity_val_steps"), "valid.every_steps"),
    "limit_val_batches": "dataset.valid.num_samples",
}


class AtomicCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with atomic(Path(path)) as partial, open(partial, "wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # How torch reports a failed write.
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return torch.load(path, map_location="cpu", weights_only=True)


class Harness:
    """A Trainer, made early so that its devices are known and its options checked before any data is read."""

    def __init__(self, options: dict[str, Any], callbacks: list[Callback], steps: int, fsdp: bool = False) -> None:
        """`options` are the user's `trainer.*`. Its `max_steps` stops early and leaves the schedule as it is."""
        host.end_with_first_rank()
        self._callbacks = callbacks
        self.last_step = min(options.get("max_steps") or steps, steps)
        options = host.cluster_shape() | {name: value for name, value in options.items() if value != "auto"}
        trainer = _make_trainer(options | {"max_steps": self.last_step}, callbacks)
        self._sharded = fsdp and trainer.world_size > 1
        if self._sharded:
            trainer = _make_trainer(options | {"max_steps": self.last_step, "strategy": ShardedStrategy()}, callbacks)
        elif fsdp:
            console.note("fsdp.use=true needs several devices, so the model stays whole.")
        self._trainer = trainer
        self.rank, self.ranks, self.device = trainer.global_rank, trainer.world_size, trainer.strategy.root_device
        if self.rank:
            console.mute()
        self._dtype = "float32"
        for callback in callbacks:
            if isinstance(callback, Precision):
                callback.choose(self.device, options.get("precision"))
                self._dtype = callback.dtype
        if self._sharded and self._dtype == "float16":
            raise UserError("fsdp.use=true cannot scale float16 losses. Set autocast_dtype=bfloat16 or autocast=false.")

    def describe(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type
        several = f"{self.ranks} x {name} with {'FSDP' if self._sharded else 'DDP'}"
        return f"{several if self.ranks > 1 else name}, {self._dtype}"

    def start_other_ranks(self) -> None:
        """Now and not in `fit`, so that they help to build the cache. They only connect once it is built."""
        if launcher := self._trainer.strategy.launcher:
            if not self.rank and self.ranks > 1:
                os.environ[host.FIRST_RANK] = str(os.getpid())
            try:
                launcher.launch(lambda: None)
            except ValueError as error:
                raise UserError(f"The trainer.* settings do not fit this job: {first_line(error)}.") from error
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        else:
            host.keep_freed_memory()

    def fit(self, solver: Solver, checkpoint: Path | None, step: int, tensorboard: bool, loggers: list[Any]) -> int:
        """Train from `step`, which is the checkpoint's. Returns the signal that stopped the run, or 0."""
        trainer, batches = self._trainer, solver.data.batches
        trainer.accumulate_grad_batches = batches.share.micro_batches
        if self.device.type == "cuda":
            torch.set_float32_matmul_precision("high")  # TF32, for what autocast leaves in float32.
        if tensorboard:
            # Purging hides what an interrupted run logged after its checkpoint.
            board: dict[str, Any] = {"default_hp_metric": False, "purge_step": step + 1 if step else None}
            loggers = [TensorBoardLogger(solver.run.path, "tensorboard", "", **board), *loggers]
        trainer.loggers = loggers
        try:
            trainer.fit(solver, datamodule=solver.data, ckpt_path=checkpoint, weights_only=True)
        except (RuntimeError, MemoryError) as error:
            if self.ranks > 1 and re.search("Connection (closed|reset) by peer|Broken pipe", str(error)):
                raise RuntimeError("Another rank has died. The same command continues the run.") from error
            if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "t allocate memory" not in str(error):
                raise
            rows = -(-batches.sampler.batch_size // (self.ranks * batches.share.micro_batches))
            advice = (
                f"Try dataset.micro_batch_size={rows // 2}, which trains the same but holds less at once."
                if rows > 1
                else "dataset.micro_batch_size is already 1. Try transformer_lm.checkpointing=true, "
                "optim.ema.device=cpu, a shorter dataset.segment_duration or a smaller model."
            )
            raise UserError(f"Out of memory with {console.count(rows, 'segment')} at once. {advice}") from error
        return max((c.stopped_by for c in self._callbacks if isinstance(c, Checkpoints)), default=0)


def _make_trainer(options: dict[str, Any], callbacks: list[Callback]) -> Trainer:
    known = [f"trainer.{name}" for name in inspect.signature(Trainer.__init__).parameters]
    for name in options:
        if name in INSTEAD:
            raise UserError(f"trainer.{name} cannot be set, because audiotrain manages it. Use {INSTEAD[name]}.")
        if f"trainer.{name}" not in known:
            raise UserError(f"There is no key trainer.{name}.{suggest(f'trainer.{name}', known)}")
    _quiet()
    options = {"enable_model_summary": False} | options | {"enable_progress_bar": False, "precision": None}
    if options.get("accelerator", "auto") == "auto":
        options["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        trainer = Trainer(
            **options,
            callbacks=list(callbacks),
            plugins=AtomicCheckpointIO(),
            logger=False,
            enable_checkpointing=False,
            enable_autolog_hparams=False,
            use_distributed_sampler=False,
        )
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"The trainer.* settings cannot work here: {first_line(error)}.") from error
    if type(trainer.strategy) is DDPStrategy and trainer.strategy._start_method == "popen":
        trainer.strategy._ddp_kwargs |= {"broadcast_buffers": False, "gradient_as_bucket_view": True}
    elif trainer.world_size > 1 and not isinstance(trainer.strategy, ShardedStrategy):
        raise UserError(
            f"trainer.strategy={options.get('strategy')} is not supported. Leave it out for DDP, or set fsdp.use=true."
        )
    return trainer


def _quiet() -> None:
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # Each is advice that does not apply here.
    for message in (
        ".*does not have many workers",  # Batches from the cache take microseconds.
        ".*DataLoader will create",
        ".*setting `persistent_workers=True`",  # There is one pass over the loader.
        r".*module\(s\) in eval mode",  # The frozen codec and text encoder.
        ".*number of training batches",
        ".*isinstance.treespec, LeafSpec.",
        ".*available but not used",
        ".*code generation for complex operators",  # Rotary positions stay uncompiled.
        ".*overridden `transfer_batch_to_device`",
        ".*`srun` command is available",
    ):
        warnings.filterwarnings("ignore", message)
