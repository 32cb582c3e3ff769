"""The data of a run, as Lightning asks for it."""

import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from audiotrain.corpus.clip import Clip
from audiotrain.data.batches import Batch, TrainingBatches
from audiotrain.model.conditioner import Prompt

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Example(NamedTuple):
    prompt: Prompt
    clip: Clip | None = None  # The real audio that has this prompt, if any does.


class DataModule(LightningDataModule):
    def __init__(
        self,
        batches: TrainingBatches,
        validation: Callable[[], Iterator[Batch]] | None,
        examples: list[Example],
        workers: int = 0,
        held_out: Sequence[Clip] = (),
    ) -> None:
        """`validation` yields this rank's validation batches, and `examples` are what samples are made from."""
        super().__init__()
        self.batches, self.validation, self.examples, self.workers = batches, validation, examples, workers
        self.held_out = held_out

    def train_dataloader(self) -> DataLoader[Any]:
        assert self.trainer is not None
        per_step = self.batches.share.micro_batches
        return DataLoader(
            self.batches,
            batch_size=None,
            sampler=range(self.trainer.global_step * per_step, self.trainer.max_steps * per_step),
            collate_fn=_as_it_is,
            num_workers=self.workers,
            worker_init_fn=_leave_signals_to_the_parent,
            pin_memory=self.trainer.strategy.root_device.type == "cuda",
        )


def _as_it_is(batch: Any) -> Any:
    return batch


def _leave_signals_to_the_parent(worker: int) -> None:
    """Terminals and schedulers signal every process, and a dead worker would end the run before it saves."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
