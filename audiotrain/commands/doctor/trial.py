"""A few real steps of a job, on a few of its clips, in a folder of their own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from audiotrain.checkpoints.folder import RunFolder
from audiotrain.checkpoints.history import Record
from audiotrain.config.request import Request
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import Corpus, numbers_of, seconds_of
from audiotrain.data.augment import Augmentation
from audiotrain.training.build import job_for
from audiotrain.training.callbacks.measuring import Measuring
from audiotrain.training.footprint import SAVING_MEMORY, memory_of
from audiotrain.training.job import Job
from audiotrain.training.sources import Sources
from audiotrain.training.trainer import ManagedTrainer
from audiotrain.utils import console, files
from audiotrain.utils.devices import check_device_works
from audiotrain.utils.errors import UserError

SAVED_STEP = 3
LAST_STEP = 5  # Two on from there, so that the optimizer's restored state shows in a loss.
CLIPS = {"train": 6, "valid": 2}
SAMPLE_SECONDS = 2.0


class TrialJob(Job):
    """The model of the whole data, with batches from so few clips that little has to be encoded."""

    @property
    def trainer(self) -> ManagedTrainer:
        return self._trainer

    @property
    def augmentation(self) -> Augmentation:
        return self._augmentation

    def _keep_problems(self, lines: list[str]) -> None:
        """The real job's folder is only read."""

    def _check_disk(self) -> None:
        """The real job's is checked, and it needs more."""

    def _batched_corpus(self) -> Corpus:
        clips = [clip for split, most in CLIPS.items() for clip in _across_lengths(self.corpus.part(split), most)]
        if self.model.makes == "music":
            clips = [_opening(clip, self.config.dataset.segment_duration) for clip in clips]
        return replace(self.corpus, clips=clips)


def _across_lengths(clips: Sequence[Clip], most: int) -> list[Clip]:
    """From the longest down, so that the trial needs as much memory as the job will."""
    longest_first = np.argsort(-numbers_of(clips, "duration"), kind="stable")
    stride = max(len(clips) // most, 1)
    return [clips[int(row)] for row in longest_first[::stride][:most]]


def _opening(clip: Clip, seconds: float) -> Clip:
    if clip.duration <= seconds:
        return clip
    return replace(clip, end=clip.start + seconds, duration=seconds)


@dataclass
class Outcome:
    """Of one start of the trial."""

    rows: dict[int, Record]  # Of metrics.jsonl, by step.
    measured: Measuring
    validation_audio_seconds: float


class Trial:
    def __init__(self, request: Request, real: TrialJob, folder: Path) -> None:
        self._request = request
        self._real = real
        self.run_dir = folder / "run"

    def start(self) -> TrialJob:
        """The job for the first steps, with its model made."""
        job = self._job({"generate.every_steps": 0})
        check_device_works(job.trainer.device)
        _ = job.corpus
        _ = job.model
        _check_main_memory(job)
        return job

    def resume(self) -> TrialJob:
        """The job that goes on from the earlier of the first one's checkpoints, and also makes samples."""
        files.delete(RunFolder(self.run_dir).checkpoint(LAST_STEP))
        return self._job({"generate.lm.gen_duration": SAMPLE_SECONDS})

    def _job(self, more: dict[str, Any]) -> TrialJob:
        request = self._request.changed(self._overrides() | more)
        return cast(TrialJob, job_for(request, [Measuring()], TrialJob))

    def _overrides(self) -> dict[str, Any]:
        settings = self._real.config
        overrides: dict[str, Any] = {
            "run_dir": self.run_dir,
            "resume_from": None,
            "datasource.weights": None,
            "dataset.batch_size": self._batch_size(),
            "dataset.sample_on_weight": False,
            "optim.steps": max(settings.total_steps, LAST_STEP),
            "optim.patience": None,
            "trainer.max_steps": LAST_STEP,
            "checkpoint.every_steps": SAVED_STEP,
            "checkpoint.every_minutes": 0,
            "checkpoint.keep_last": 2,
            "valid.every_steps": LAST_STEP if settings.valid.every_steps else 0,
            "generate.every_steps": LAST_STEP if settings.generate.every_steps else 0,
            "logging.every_steps": 1,
            "evaluate.every_steps": 0,
            "profile": False,
        }
        overrides |= {f"loggers.{name}": None for name in settings.loggers}  # Or W&B would keep a run.
        if settings.resume_from:
            overrides["from_checkpoint"] = None
        if settings.datasource.minutes:
            overrides["datasource.minutes"] = settings.datasource.minutes
        labelled = Sources(settings).labelled
        if labelled:
            overrides["datasource.train"] = [labelled.get(path, path) for path in settings.datasource.paths("train")]
        return overrides

    def _batch_size(self) -> int:
        """More micro-batches would only repeat the work. On a GPU there is a second, which needs the most memory."""
        dataset = self._real.config.dataset
        if dataset.micro_batch_size == "auto":
            return dataset.batch_size
        trainer = self._real.trainer
        micro_batches = 1 if trainer.device.type == "cpu" else 2
        return min(dataset.batch_size, micro_batches * trainer.ranks * dataset.micro_batch_size)


def train(job: TrialJob) -> Outcome:
    run = job.train()
    rows: dict[int, Record] = {}
    for record in run.metrics:
        rows.setdefault(int(record["step"]), {}).update(record)
    if LAST_STEP not in rows:
        raise UserError(f"Training stopped before step {LAST_STEP}. Leave out the callback or limit that stopped it.")
    measured = next(callback for callback in job.callbacks if isinstance(callback, Measuring))
    return Outcome(rows, measured, seconds_of(job.datamodule.held_out))


def _check_main_memory(job: TrialJob) -> None:
    """Out of main memory, a process is killed with no error to explain."""
    device = job.trainer.device
    if device.type != "cpu":
        return
    rows = job.datamodule.batches.rows
    frames = job.datamodule.batches.longest_segment().frames
    needed = job.footprint.on_device(rows, frames) * job.trainer.ranks_on_this_node
    if needed > memory_of(device):
        advice = "Try dataset.micro_batch_size=auto." if rows > 1 else SAVING_MEMORY
        raise UserError(
            f"With {console.count(rows, 'segment')} at once it needs about {console.size(needed)} of memory, and "
            f"this machine has {console.size(memory_of(device))}. {advice}"
        )
