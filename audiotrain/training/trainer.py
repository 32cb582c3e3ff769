"""Lightning's Trainer, set up from the config for exact resuming: its devices, ranks, callbacks and loggers."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins import environments
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.accelerators import AcceleratorRegistry
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning.pytorch.trainer.connectors.accelerator_connector import _set_torch_flags
from lightning.pytorch.trainer.connectors.callback_connector import _validate_callbacks_list
from torch.nn.parallel import DistributedDataParallel

from audiotrain.checkpoints.folder import RunFolder
from audiotrain.config import targets
from audiotrain.config.settings import Config
from audiotrain.training import host, ranks
from audiotrain.training.callbacks.base import find_callback
from audiotrain.training.callbacks.optimization import Precision
from audiotrain.training.callbacks.run import Checkpoints, Reporting, Validation, in_running_order
from audiotrain.training.callbacks.schedule import make_schedule
from audiotrain.training.footprint import SAVING_MEMORY
from audiotrain.training.sharding import ShardedStrategy
from audiotrain.training.solver import Solver
from audiotrain.utils import console
from audiotrain.utils.devices import (
    bfloat16_is_faster,
    check_device_works,
    has_cuda,
    is_out_of_memory,
    unused_gpu,
    usable_device,
)
from audiotrain.utils.errors import UserError, first_line, suggest
from audiotrain.utils.files import atomic

# Options of Lightning's Trainer that a config may not set, and the key that does each one's job.
MANAGED_OPTIONS = {
    "accumulate_grad_batches": "dataset.micro_batch_size",
    "barebones": "optim.steps",
    "callbacks": "callbacks",
    "check_val_every_n_epoch": "valid.every_steps",
    "default_root_dir": "run_dir",
    "enable_checkpointing": "checkpoint.every_steps",
    "fast_dev_run": "optim.steps",
    "gradient_clip_algorithm": "optim.max_norm",
    "gradient_clip_val": "optim.max_norm",
    "limit_train_batches": "optim.steps",
    "limit_val_batches": "dataset.valid.num_samples",
    "log_every_n_steps": "logging.every_steps",
    "logger": "logger=csv, logger=wandb or loggers",
    "max_epochs": "optim.steps",
    "min_epochs": "optim.steps",
    "min_steps": "optim.steps",
    "num_sanity_val_steps": "valid.every_steps",
    "overfit_batches": "optim.steps",
    "plugins": "optim.steps",
    "use_distributed_sampler": "dataset.batch_size",
    "val_check_interval": "valid.every_steps",
}
LAUNCHERS = (
    environments.TorchElasticEnvironment,
    environments.SLURMEnvironment,
    environments.LSFEnvironment,
    environments.MPIEnvironment,
)


class ManagedTrainer(Trainer):
    """The Trainer that a config describes. A job constructs it once, before any data is read.

    So a mistake in `trainer.*` is reported at once, and the devices and this process's rank are known to every later
    stage. The number of steps and the callbacks can depend on the amount of data, so `configure` adds those later.
    """

    callbacks: list[Callback]

    def __init__(self, config: Config, added_callbacks: Sequence[Any] = ()) -> None:
        self.added_callbacks = _checked_callbacks(added_callbacks)
        self.folder = RunFolder(Path(config.run_dir).expanduser(), config.datasource.all_paths())
        _check_option_names(config.trainer)
        options: dict[str, Any] = host.cluster_shape()
        options |= {name: value for name, value in config.trainer.items() if value != "auto"}
        options["accelerator"] = _choose_accelerator(options.get("accelerator"))
        self.options = options
        self.dtype = "float32"  # Of the forward pass.
        self._local_environment: ranks.LocalEnvironment | None = None  # Set if this process starts the other ranks.
        self._workers: ranks.Workers | None = None
        try:
            fixed: dict[str, Any] = {
                "enable_model_summary": options.get("enable_model_summary", False),
                "max_steps": sys.maxsize,  # Without a limit, Lightning would set one of 1,000 epochs.
                "default_root_dir": self.folder.path,
                "precision": None,  # The `Precision` callback sets it.
                "logger": False,
                "enable_progress_bar": False,
                "enable_checkpointing": False,
                "enable_autolog_hparams": False,
                "num_sanity_val_steps": 0,
            }
            super().__init__(**options | fixed | self._distributed_options(config.fsdp.use))
        except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
            raise UserError(f"The trainer.* settings cannot work here: {first_line(error)}.") from error
        self.device = self.strategy.root_device
        self._check_devices()

    def _distributed_options(self, fsdp: bool) -> dict[str, Any]:
        """The Trainer's `strategy` and `plugins`."""
        options = self.options
        plugins: list[Any] = [AtomicCheckpointIO()]
        is_distributed = _count_devices(options) > 1 or options.get("num_nodes", 1) != 1
        # As Slurm's only task, Lightning would wait for Slurm to start the other ranks.
        if host.is_slurms_only_task() or (is_distributed and not any(launcher.detect() for launcher in LAUNCHERS)):
            plugins.append(ranks.LocalEnvironment())
            if is_distributed and "LOCAL_RANK" not in os.environ:
                self._local_environment = plugins[-1]
        if not is_distributed:
            if fsdp:
                console.warn("fsdp.use=true needs several devices, so the model is not sharded.")
            return {"plugins": plugins}
        if fsdp and _lacks_nccl(options["accelerator"]):
            raise UserError("fsdp.use=true needs NCCL, which torch lacks on Windows. Leave it out, or run in WSL.")
        strategy = ShardedStrategy() if fsdp else ddp_strategy(options.get("strategy", "ddp"), options["accelerator"])
        return {"plugins": plugins, "strategy": strategy}

    def _check_devices(self) -> None:
        if self.world_size > 1:
            try:
                self.strategy.cluster_environment.validate_settings(self.num_devices, self.num_nodes)  # type: ignore[attr-defined]
            except ValueError as error:
                raise UserError(f"The trainer.* settings do not fit this job: {first_line(error)}.") from error
        gpus = torch.cuda.device_count() if self.device.type == "cuda" and host.cluster_shape() else 0
        if gpus > self.num_devices:
            console.warn(
                f"each node has {gpus} GPUs, and {self.num_devices} of them will train. To use all, start a process "
                f"for each: --ntasks-per-node={gpus} under Slurm, or --nproc-per-node {gpus} under torchrun."
            )

    def configure(self, config: Config) -> None:
        """Set the run's length and callbacks. `trainer.max_steps` stops it early, and leaves the schedule as it is."""
        self.fit_loop.epoch_loop.max_steps = min(self.options.get("max_steps") or sys.maxsize, config.total_steps)
        configured = [
            make_schedule(config) if name == "schedule" else targets.build(f"callbacks.{name}", node)
            for name, node in config.callbacks.items()
            if node is not None
        ]
        callbacks = _checked_callbacks(configured) + self.added_callbacks
        self.callbacks = in_running_order([*callbacks, *self.callbacks])  # Lightning has added one for `max_time`.
        try:
            _validate_callbacks_list(self.callbacks)
        except RuntimeError as error:
            raise UserError(f"The callbacks cannot work together: {first_line(error)}.") from error
        reporting = find_callback(callbacks, Reporting)
        self.log_every_n_steps = reporting.every_steps if reporting else 0
        self.limit_val_batches = 1.0 if find_callback(callbacks, Validation) else 0

        precision = find_callback(callbacks, Precision)
        if precision:
            precision.choose(self.device, self.options.get("precision"))
            self.dtype = precision.dtype
        if self.is_sharded and self.dtype == "float16":
            raise UserError("fsdp.use=true cannot scale float16 losses. Set autocast_dtype=bfloat16 or autocast=false.")

    def use_matrix_units(self, width: int) -> None:
        """Settle `autocast_dtype=auto` on a CPU, where it depends on the language model's width."""
        precision = find_callback(self.callbacks, Precision)
        if precision and bfloat16_is_faster(self.device, width):
            precision.prefer_bfloat16()
            self.dtype = precision.dtype

    @property
    def is_sharded(self) -> bool:
        return isinstance(self.strategy, ShardedStrategy)

    def describe(self) -> str:
        """The devices and precision, such as "2 x cpu with DDP, float32"."""
        devices = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type
        if self.world_size > 1:
            devices = f"{self.world_size} x {devices} with {'FSDP' if self.is_sharded else 'DDP'}"
        return f"{devices}, {self.dtype}"

    @contextmanager
    def other_ranks(self, work: Callable[[], object], config: Config) -> Iterator[None]:
        """Take this rank's device. Unless a launcher has started the node's other ranks, start them to do `work`."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            check_device_works(self.device)
        if self._local_environment is None:
            yield
            return
        with ranks.start_workers(work, config.as_dict(), self._local_environment, self.num_devices) as self._workers:
            yield

    def run(self, solver: Solver, checkpoint: Path | None, loggers: list[Any]) -> int:
        """Fit the solver, from the checkpoint if there is one. Returns the signal that stopped the run, or 0."""
        if host.may_lack_srun():
            console.warn("waiting for Slurm's other tasks, which start only if srun runs this command.")
        ranks.signal_ready()
        if self._workers:
            self._workers.wait_until_ready()
        # Some of Lightning's callbacks refuse to run without a logger. What they log also goes to metrics.jsonl.
        self.loggers = loggers or [DummyLogger()]
        # The constructor set these too, but `audiotrain.build` has restored the process's settings since.
        _set_torch_flags(deterministic=self.options.get("deterministic"), benchmark=self.options.get("benchmark"))
        if self.device.type == "cuda":
            torch.set_float32_matmul_precision("high")  # TF32, for what autocast leaves in float32.
        with self._explain_failures(solver):
            self.fit(solver, datamodule=solver.data, ckpt_path=checkpoint, weights_only=True)
        checkpoints = find_callback(self.callbacks, Checkpoints)
        return checkpoints.stopped_by if checkpoints else 0

    @contextmanager
    def _explain_failures(self, solver: Solver) -> Iterator[None]:
        try:
            yield
        except SystemExit as error:
            if isinstance(error.__context__, KeyboardInterrupt):  # Lightning's exit would end the caller's program.
                raise error.__context__ from None
            raise
        except MisconfigurationException as error:
            raise UserError(f"A callback or trainer.* setting cannot work: {' '.join(str(error).split())}") from error
        except (RuntimeError, MemoryError) as error:
            message = str(error)
            if self.world_size > 1 and re.search("Connection (closed|reset) by peer|Broken pipe", message):
                raise RuntimeError(ranks.RANK_DIED) from error
            if is_out_of_memory(error):
                raise UserError(_out_of_memory_advice(solver)) from error
            if message.startswith("Early stopping conditioned on"):
                raise UserError(message) from error
            raise


def _out_of_memory_advice(solver: Solver) -> str:
    rows = solver.data.batches.rows
    if rows == 1:
        advice = f"dataset.micro_batch_size is already 1. {SAVING_MEMORY}"
    elif solver.automatic_optimization:
        advice = f"Try dataset.micro_batch_size={rows // 2}, which gives the same gradients with less memory."
    else:
        advice = "Lower dataset.batch_size or dataset.segment_duration."
    return f"Out of memory with {console.count(rows, 'segment')} at once. {advice}"


# Options and devices


def _check_option_names(names: Iterable[str]) -> None:
    known_keys = [f"trainer.{name}" for name in inspect.signature(Trainer.__init__).parameters]
    for name in names:
        key = f"trainer.{name}"
        if name in MANAGED_OPTIONS:
            raise UserError(f"{key} cannot be set, because audiotrain manages it. Use {MANAGED_OPTIONS[name]}.")
        if key not in known_keys:
            raise UserError(f"There is no key {key}.{suggest(key, known_keys)}")


def _checked_callbacks(callbacks: Sequence[Any]) -> list[Callback]:
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise UserError(f"{callback!r} is not a callback. Give an instance of a subclass of lightning.Callback.")
    return list(callbacks)


def _choose_accelerator(name: str | None) -> str:
    if name is None:
        return usable_device("auto").type
    if name == "gpu":
        name = "mps" if torch.backends.mps.is_available() else "cuda"
    if name == "cuda" and not has_cuda():
        reason = unused_gpu() or "no GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or leave it out."
        raise UserError(f"trainer.accelerator=cuda cannot work here: {reason}")
    return name


def _count_devices(options: dict[str, Any]) -> int:
    """How many devices Lightning will use on this node. The strategy depends on that, and must be chosen first."""
    if options["accelerator"] not in AcceleratorRegistry:
        return 1  # The Trainer refuses it, and lists the accelerators.
    accelerator = AcceleratorRegistry.get(options["accelerator"])
    if "devices" in options:
        return len(accelerator.get_parallel_devices(accelerator.parse_devices(options["devices"])))
    is_notebook = hasattr(sys, "ps1") or sys.flags.interactive
    options["devices"] = 1 if is_notebook else accelerator.auto_device_count()
    return options["devices"]


def _lacks_nccl(accelerator: str) -> bool:
    """True on Windows, where Lightning would still choose NCCL for any GPU."""
    return accelerator == "cuda" and not torch.distributed.is_nccl_available()


def ddp_strategy(name: Any, accelerator: str) -> DDPStrategy:
    """The DDP variant that `trainer.strategy` names, with our options. Any other strategy is refused."""
    registered = StrategyRegistry[name] if isinstance(name, str) and name in StrategyRegistry else {}
    if registered.get("strategy") is not DDPStrategy or registered["init_params"]["start_method"] != "popen":
        raise UserError(f"trainer.strategy={name} is not supported. Leave it out for DDP, or set fsdp.use=true.")
    # Sending buffers before each forward pass would stall ranks that validate different numbers of batches, so the
    # solver sends them after each update. torch 2.11 has only the second name for this option.
    has_new_name = "forward_sync_buffers" in inspect.signature(DistributedDataParallel.__init__).parameters
    options = {"forward_sync_buffers" if has_new_name else "broadcast_buffers": False, "gradient_as_bucket_view": True}
    backend = "gloo" if _lacks_nccl(accelerator) else None
    return DDPStrategy(process_group_backend=backend, **registered["init_params"] | options)


# Files


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes each checkpoint beside its destination and renames it, so that a kill never leaves half a file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with atomic(Path(path)) as partial, open(partial, "wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:
                if isinstance(error.__context__, OSError):  # This is how torch reports a failed write.
                    raise error.__context__ from None
                raise

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return torch.load(path, map_location="cpu", weights_only=True)


def make_loggers(config: Config, run: RunFolder, step: int, is_rank_zero: bool) -> list[Any]:
    """TensorBoard and the config's `loggers`, for a job that starts from `step`. By default they write into `run`."""
    nodes = {name: {"save_dir": str(run.path)} | node for name, node in config.loggers.items() if node}
    for node in nodes.values():
        is_wandb = str(node.get("_target_")).endswith(".WandbLogger")
        if is_wandb and not (node.keys() & {"id", "version"} or "WANDB_RUN_ID" in os.environ):
            node["id"] = run.logger_id(renew=not step) if is_rank_zero else None  # The same id continues W&B's run.
    loggers = targets.build_all("loggers", nodes)
    if not config.logging.log_tensorboard:
        return loggers
    folder = run.tensorboard
    if re.search("[\ud800-\udfff]", str(folder)):  # These stand for bytes that are not UTF-8.
        console.warn(f"TensorBoard cannot write to {folder}, whose name is not UTF-8. metrics.jsonl has the figures.")
        return loggers
    purge_step = step + 1 if step else None  # This hides what an interrupted run logged after its last checkpoint.
    return [TensorBoardLogger(folder.parent, folder.name, "", default_hp_metric=False, purge_step=purge_step), *loggers]
