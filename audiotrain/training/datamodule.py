"""The data of a run, as Lightning asks for it."""

import math
import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lightning.pytorch import LightningDataModule
from loky.backend.context import LokyContext
from torch.utils.data import DataLoader, DistributedSampler

from audiotrain.corpus.clip import Clip
from audiotrain.data.batches import Batch, TrainingBatches
from audiotrain.nn.conditioners import Prompt
from audiotrain.training.host import STOP_SIGNALS


class Example(NamedTuple):
    """What a sample is made from."""

    prompt: Prompt
    clip: Clip | None = None  # The real audio that has this prompt, if any does.


class DataModule(LightningDataModule):
    """A batch is a pure function of the seed and the step, so any Trainer, on any devices, sees the same ones.

    Under `Trainer(max_steps=N)` the whole run is one epoch. Under `max_epochs`, an epoch is `epoch_steps` updates.
    """

    def __init__(
        self,
        batches: TrainingBatches,
        validation: Callable[[], Iterator[Batch]] | None,
        examples: list[Example],
        workers: int = 0,
        held_out: Sequence[Clip] = (),
        epoch_steps: int = 1000,
    ) -> None:
        """`validation` yields this rank's validation batches, which are made from the `held_out` clips."""
        super().__init__()
        self.batches = batches
        self.validation = validation
        self.examples = examples
        self.workers = workers
        self.held_out = held_out
        self.epoch_steps = epoch_steps

    def setup(self, stage: str) -> None:
        """Divide each step's batch among the Trainer's ranks, and among as many micro-batches as memory needs."""
        trainer = self.trainer
        assert trainer is not None
        planned = self.batches.share
        if trainer.accumulate_grad_batches == 1:
            trainer.accumulate_grad_batches = math.ceil(planned.ranks * planned.micro_batches / trainer.world_size)
        self.batches.share = replace(
            planned, rank=trainer.global_rank, ranks=trainer.world_size, micro_batches=trainer.accumulate_grad_batches
        )
        if self.validation is None:
            trainer.limit_val_batches = 0

    def train_dataloader(self) -> DataLoader[Any]:
        steps = self._steps_in_an_epoch()
        micro_batches = self.batches.share.micro_batches

        def items() -> range:
            first_step = self.trainer.global_step if self.trainer else 0
            return range(first_step * micro_batches, (first_step + steps) * micro_batches)

        return DataLoader(
            self.batches,
            batch_size=None,
            sampler=_ThisRanksItems(items),
            collate_fn=_unchanged,
            num_workers=self.workers,
            multiprocessing_context=_worker_context() if self.workers else None,
            worker_init_fn=_leave_signals_to_the_parent,
            pin_memory=self.trainer is not None and self.trainer.strategy.root_device.type == "cuda",
        )

    def val_dataloader(self) -> DataLoader[Any]:
        batches: Any = self._validation_batches()
        sampler = _ThisRanksItems(lambda: range(len(batches)))
        return DataLoader(batches, batch_size=None, sampler=sampler, collate_fn=_unchanged)

    def _steps_in_an_epoch(self) -> int:
        trainer = self.trainer
        if trainer and trainer.max_steps > 0 and trainer.max_epochs in (None, -1):
            return max(trainer.max_steps - trainer.global_step, 0)
        return self.epoch_steps

    def _validation_batches(self) -> list[Batch]:
        if self.validation is None:
            return []
        batches = list(self.validation())
        if not batches:  # Lightning would let this rank skip validation, and the others would wait for it.
            batches = [self.batches.source.batch([], [], scored=1)]
        if self.trainer is None:
            return batches
        # Tokens are small, so they stay on the device. Without a cache, that saves encoding them each time.
        solver = self.trainer.lightning_module
        return [solver.transfer_batch_to_device(batch, solver.device, 0) for batch in batches]


class _ThisRanksItems(DistributedSampler[int]):
    """Items that already differ from rank to rank. Lightning would divide any other kind of sampler again."""

    def __init__(self, items: Callable[[], range]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[int]:
        return iter(self._items())

    def __len__(self) -> int:
        return len(self._items())


def _worker_context() -> Any:
    """Python's spawn and forkserver run the user's script again in each worker. loky starts workers without it."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return multiprocessing.get_context("fork") if method == "fork" else LokyContext()


def _unchanged(batch: Any) -> Any:
    return batch


def _leave_signals_to_the_parent(worker: int) -> None:
    """Terminals and schedulers signal every process, and a dead worker would end the run before it saves."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
