"""Lightning's Trainer, set up for exact resuming."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelSummary, ProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy

from audiotrain.training import host, ranks
from audiotrain.training.callbacks.base import find_callback
from audiotrain.training.callbacks.checkpoints import Checkpoints
from audiotrain.training.callbacks.precision import Precision
from audiotrain.training.callbacks.reporting import Reporting
from audiotrain.training.callbacks.validation import Validation
from audiotrain.training.ddp import lacks_nccl, tuned_strategy
from audiotrain.training.footprint import SAVING_MEMORY
from audiotrain.training.sharding import ShardedStrategy
from audiotrain.training.solver import Solver
from audiotrain.training.trainer_options import check_trainer_options
from audiotrain.utils import console
from audiotrain.utils.devices import check_device_works, has_cuda, is_out_of_memory, unused_gpu, usable_device
from audiotrain.utils.errors import UserError, first_line
from audiotrain.utils.files import atomic


class AtomicCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with atomic(Path(path)) as partial, open(partial, "wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:
                if isinstance(error.__context__, OSError):  # How torch reports a failed write.
                    raise error.__context__ from None
                raise

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return torch.load(path, map_location="cpu", weights_only=True)


class ManagedTrainer:
    """The Trainer that a config describes. Its options are checked, and its devices known, before any data is read."""

    def __init__(self, options: dict[str, Any], callbacks: list[Callback], steps: int, fsdp: bool = False) -> None:
        """`options` are the user's `trainer.*`. Its `max_steps` stops early and leaves the schedule as it is."""
        check_trainer_options(options)
        self.last_step = min(options.get("max_steps") or steps, steps)
        self._callbacks = callbacks
        self._options = host.cluster_shape() | {name: value for name, value in options.items() if value != "auto"}
        self._choose_accelerator()
        self._sharded = False
        self._shares_gradients = False
        self._own_ranks: ranks.OwnRanks | None = None  # Unless there is one rank, or a cluster has started them.
        self._other_ranks: ranks.OtherRanks | None = None

        trainer = self._make_trainer()
        self.device = trainer.strategy.root_device
        if trainer.world_size > 1:
            self._plan_for_several_devices(trainer, fsdp)
            trainer = self._make_trainer()
        elif fsdp:
            console.warn("fsdp.use=true needs several devices, so the model stays whole.")
        self.rank = trainer.global_rank
        self.ranks = trainer.world_size
        self.ranks_on_this_node = trainer.num_devices
        self._check_strategy(trainer)
        self.dtype = self._choose_precision()
        self._note_idle_gpus(trainer)

    @property
    def shards(self) -> int:
        """Among how many ranks the weights are shared out."""
        return self.ranks if self._sharded else 1

    def describe(self) -> str:
        """Such as "2 x cpu with DDP, float32"."""
        devices = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type
        if self.ranks > 1:
            devices = f"{self.ranks} x {devices} with {'FSDP' if self._sharded else 'DDP'}"
        return f"{devices}, {self.dtype}"

    @contextmanager
    def all_ranks(self, work: Callable[[], object]) -> Iterator[None]:
        """Start any ranks that are not yet running, and have each call `work`.

        This is apart from `fit` so that they help to build the cache. They only connect once it is built.
        """
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            check_device_works(self.device)
        if self._own_ranks is None:
            yield
            return
        with ranks.other_ranks(work, self._own_ranks, self.ranks_on_this_node) as others:
            self._other_ranks = others
            yield

    def fit(self, solver: Solver, checkpoint: Path | None, step: int, tensorboard: bool, loggers: list[Any]) -> int:
        """Train from `step`, which is the checkpoint's. Returns the signal that stopped the run, or 0."""
        if tensorboard:
            loggers = [*_tensorboard(solver.run.tensorboard, step), *loggers]
        # Some of Lightning's callbacks refuse to run without a logger. What they log also goes to metrics.jsonl.
        trainer = self._make_trainer(logger=loggers or DummyLogger(), default_root_dir=solver.run.path)
        if self.device.type == "cuda":
            torch.set_float32_matmul_precision("high")  # TF32, for what autocast leaves in float32.
        if host.may_lack_srun():
            console.warn("waiting for Slurm's other tasks, which start only if srun runs this command.")
        ranks.say_ready()
        if self._other_ranks:
            self._other_ranks.wait_until_ready()
        with _explaining_failures(trainer, solver):
            trainer.fit(solver, datamodule=solver.data, ckpt_path=checkpoint, weights_only=True)
        checkpoints = find_callback(self._callbacks, Checkpoints)
        return checkpoints.stopped_by if checkpoints else 0

    def _choose_accelerator(self) -> None:
        if "accelerator" not in self._options:
            self._options["accelerator"] = usable_device("auto").type
        if self._options["accelerator"] == "cuda" and not has_cuda():
            reason = unused_gpu() or "no GPU is to be seen. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or leave it out."
            raise UserError(f"trainer.accelerator=cuda cannot work here: {reason}")

    def _note_idle_gpus(self, trainer: Trainer) -> None:
        if self.device.type != "cuda" or not host.cluster_shape():
            return
        gpus = torch.cuda.device_count()
        if gpus > trainer.num_devices:
            console.warn(
                f"each node has {gpus} GPUs, and {trainer.num_devices} of them will train. To use all, start a process "
                f"for each: --ntasks-per-node={gpus} under Slurm, or --nproc-per-node {gpus} under torchrun."
            )

    def _plan_for_several_devices(self, trainer: Trainer, fsdp: bool) -> None:
        if fsdp and lacks_nccl(self.device):
            raise UserError("fsdp.use=true needs NCCL, which torch lacks on Windows. Leave it out, or run in WSL.")
        self._sharded = fsdp
        self._shares_gradients = True
        self._options.setdefault("strategy", "ddp")  # In a notebook, Lightning would choose to fork.
        environment = trainer.strategy.cluster_environment  # type: ignore[attr-defined]
        if type(environment) is LightningEnvironment and not environment.creates_processes_externally:
            self._own_ranks = ranks.OwnRanks()

    def _make_trainer(self, **for_this_run: Any) -> Trainer:
        reporting = find_callback(self._callbacks, Reporting)
        options = {
            "logger": False,
            "enable_model_summary": self._has(ModelSummary),
            **self._options,
            "max_steps": self.last_step,
            "callbacks": list(self._callbacks),
            "plugins": [AtomicCheckpointIO()],
            "precision": None,  # The `Precision` callback sets it.
            "enable_progress_bar": self._has(ProgressBar),
            "enable_checkpointing": self._has(Checkpoint),
            "enable_autolog_hparams": False,
            "log_every_n_steps": reporting.every_steps if reporting else 0,
            "limit_val_batches": 1.0 if self._has(Validation) else 0,
            "num_sanity_val_steps": 0,
            **for_this_run,
        }
        if self._own_ranks:
            options["plugins"].append(self._own_ranks)
        elif host.is_slurms_only_task():  # Lightning would wait for Slurm to start the other ranks.
            options["plugins"].append(LightningEnvironment())
        if self._sharded:
            options["strategy"] = ShardedStrategy()
        elif self._shares_gradients:
            options["strategy"] = tuned_strategy(options["strategy"], self.device)
        try:
            trainer = Trainer(**options)
        except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
            raise UserError(f"The trainer.* settings cannot work here: {first_line(error)}.") from error
        return trainer

    def _has(self, kind: type[Callback]) -> bool:
        return find_callback(self._callbacks, kind) is not None

    def _check_strategy(self, trainer: Trainer) -> None:
        strategy = trainer.strategy
        plain_ddp = type(strategy) is DDPStrategy and strategy._start_method == "popen"
        if self.ranks > 1 and not plain_ddp and not self._sharded:
            raise UserError(
                f"trainer.strategy={self._options['strategy']} is not supported. "
                "Leave it out for DDP, or set fsdp.use=true."
            )
        if self.ranks > 1:
            try:
                strategy.cluster_environment.validate_settings(trainer.num_devices, trainer.num_nodes)  # type: ignore[attr-defined]
            except ValueError as error:
                raise UserError(f"The trainer.* settings do not fit this job: {first_line(error)}.") from error

    def _choose_precision(self) -> str:
        precision = find_callback(self._callbacks, Precision)
        if precision is None:
            return "float32"
        precision.choose(self.device, self._options.get("precision"))
        if self._sharded and precision.dtype == "float16":
            raise UserError("fsdp.use=true cannot scale float16 losses. Set autocast_dtype=bfloat16 or autocast=false.")
        return precision.dtype


def _tensorboard(folder: Path, step: int) -> list[TensorBoardLogger]:
    if re.search("[\ud800-\udfff]", str(folder)):  # These stand for bytes that are not UTF-8.
        console.warn(f"TensorBoard cannot write to {folder}, whose name is not UTF-8. metrics.jsonl has the figures.")
        return []
    # Purging hides what an interrupted run logged after its checkpoint.
    purge_step = step + 1 if step else None
    return [TensorBoardLogger(folder.parent, folder.name, "", default_hp_metric=False, purge_step=purge_step)]


@contextmanager
def _explaining_failures(trainer: Trainer, solver: Solver) -> Iterator[None]:
    try:
        yield
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # Lightning's answer to it would end the caller too.
            raise error.__context__ from None
        raise
    except MisconfigurationException as error:
        raise UserError(f"A callback or trainer.* setting cannot work: {' '.join(str(error).split())}") from error
    except (RuntimeError, MemoryError) as error:
        message = str(error)
        if trainer.world_size > 1 and re.search("Connection (closed|reset) by peer|Broken pipe", message):
            raise RuntimeError(ranks.RANK_DIED) from error
        if is_out_of_memory(error):
            raise UserError(_out_of_memory(solver)) from error
        if message.startswith("Early stopping conditioned on"):
            raise UserError(message) from error
        raise


def _out_of_memory(solver: Solver) -> str:
    rows = solver.data.batches.rows
    if rows > 1:
        advice = f"Try dataset.micro_batch_size={rows // 2}, which trains the same but holds less at once."
    else:
        advice = f"dataset.micro_batch_size is already 1. {SAVING_MEMORY}"
    return f"Out of memory with {console.count(rows, 'segment')} at once. {advice}"
