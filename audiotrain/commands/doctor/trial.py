"""A trial of a job: a few real steps on a few of its clips in a scratch folder, and what that predicts for the job."""

import math
import statistics
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from audiotrain import audio
from audiotrain.checkpoints.folder import RunFolder
from audiotrain.checkpoints.history import Record, loss_name
from audiotrain.config.compose import Composition
from audiotrain.config.settings import Config
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import Corpus, as_heard, numbers_of, seconds_of
from audiotrain.data.cache import CHUNK_SECONDS, TOKEN_DTYPE, CacheEntries
from audiotrain.data.windows import encode, variant_of
from audiotrain.labelling.label import label
from audiotrain.labelling.recordings import find_recordings
from audiotrain.training.build import Job, plan_job
from audiotrain.training.callbacks.diagnostics import Measuring
from audiotrain.training.footprint import SAVING_MEMORY, memory_of
from audiotrain.training.solver import Solver
from audiotrain.training.sources import Sources
from audiotrain.utils import console, files
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.cores import in_background
from audiotrain.utils.devices import check_device_works
from audiotrain.utils.errors import UserError

SAVED_STEP = 3
LAST_STEP = 5  # Two steps later, so that the optimizer's restored state affects a loss.
CLIPS = {"train": 6, "valid": 2}
SAMPLE_SECONDS = 2.0
EXCERPT_SECONDS = 120
EXCERPT_RATE = 32000
TIMED_AUDIO_SECONDS = 30
MEMORY_POLL_SECONDS = 0.02


def trial_clips(corpus: Corpus, solver: Solver) -> Corpus:
    """So few clips that little has to be encoded. The model is still that of the whole corpus."""
    clips = [clip for split, most in CLIPS.items() for clip in _across_lengths(corpus.part(split), most)]
    if solver.language_model is None or solver.language_model.makes == "music":  # A transcript needs its whole clip.
        cut = solver.config.dataset.segment_duration
        clips = [replace(clip, end=clip.start + cut, duration=cut) if clip.duration > cut else clip for clip in clips]
    return replace(corpus, clips=clips)


def _across_lengths(clips: Sequence[Clip], most: int) -> list[Clip]:
    """Clips spread over all lengths. They include the longest, so the trial needs as much memory as the job will."""
    longest_first = np.argsort(-numbers_of(clips, "duration"), kind="stable")
    stride = max(len(clips) // most, 1)
    return [clips[int(row)] for row in longest_first[::stride][:most]]


class Outcome(NamedTuple):
    """What one training of the trial measured."""

    rows: dict[int, Record]  # The records of metrics.jsonl, by step.
    validating_seconds: float
    saving_seconds: float
    validation_audio_seconds: float

    def loss(self, step: int) -> float:
        """The training loss. It is NaN if the step logged none, as happens when it is not finite."""
        logged = sorted({name for row in self.rows.values() for name in row if name.startswith("train/")})
        main = loss_name(self.rows.values(), "train")
        # A solver that steps its own optimizers may log several losses and no total, or no loss at all.
        names = [main] if main in logged else logged or ["grad_norm"]
        return sum(self.rows[step].get(name, math.nan) for name in names)


def build_trial(composition: Composition, real: Job, run_dir: Path, resumes: bool = False) -> Job:
    """A short job in `run_dir` that stands for the `real` one. It trains from scratch up to LAST_STEP.

    If it `resumes`, it instead continues that trial from SAVED_STEP, and also generates samples.
    """
    settings, dataset = real.config, real.config.dataset
    batch_size = dataset.batch_size
    if dataset.micro_batch_size != "auto":
        # One micro-batch for each rank, or two on a GPU, where memory peaks in the second. More would add nothing.
        micro_batches = 1 if real.trainer.device.type == "cpu" else 2
        batch_size = min(batch_size, micro_batches * real.trainer.world_size * dataset.micro_batch_size)
    overrides: dict[str, Any] = {
        "run_dir": run_dir,
        "resume_from": None,
        "datasource.weights": None,
        "dataset.batch_size": batch_size,
        "dataset.sample_on_weight": False,
        "optim.steps": max(settings.total_steps, LAST_STEP),
        "optim.patience": None,
        "trainer.max_steps": LAST_STEP,
        "checkpoint.every_steps": SAVED_STEP,
        "checkpoint.every_minutes": 0,
        "checkpoint.keep_last": 2,
        "valid.every_steps": LAST_STEP if settings.valid.every_steps else 0,
        "generate.every_steps": LAST_STEP if settings.generate.every_steps and resumes else 0,
        "logging.every_steps": 1,
        "evaluate.every_steps": 0,
        "profile": False,
    }
    overrides |= {f"loggers.{name}": None for name in settings.loggers}  # Otherwise W&B would record a run.
    if settings.resume_from:
        overrides["from_checkpoint"] = None
    if settings.datasource.minutes:
        overrides["datasource.minutes"] = settings.datasource.minutes
    labelled = Sources(settings).labelled
    if labelled:
        overrides["datasource.train"] = [labelled.get(path, path) for path in settings.datasource.paths("train")]
    if resumes:
        overrides["generate.lm.gen_duration"] = SAMPLE_SECONDS
        files.delete(RunFolder(run_dir).checkpoint(LAST_STEP))

    job = plan_job(composition.with_values(overrides), [Measuring()], trial_clips)
    check_device_works(job.trainer.device)
    job.build_solver()
    job.build_batches()
    _check_main_memory(job)
    return job


def train(job: Job) -> Outcome:
    run = job.train()
    rows: dict[int, Record] = {}
    for record in run.metrics:
        rows.setdefault(int(record["step"]), {}).update(record)
    if LAST_STEP not in rows:
        raise UserError(f"Training stopped before step {LAST_STEP}. Leave out the callback or limit that stopped it.")
    measured = next(callback for callback in job.callbacks if isinstance(callback, Measuring))
    # Only its figures are kept, since the callback holds the model, which must be freed before the next is built.
    return Outcome(rows, measured.validating_seconds, measured.saving_seconds, seconds_of(job.datamodule.held_out))


def _check_main_memory(job: Job) -> None:
    """Raise now if a step would not fit in RAM. The system would kill the process without any message."""
    device = job.trainer.device
    if device.type != "cpu":
        return
    rows = job.datamodule.batches.rows
    frames = job.datamodule.batches.longest_segment().frames
    needed = job.footprint.on_device(rows, frames) * job.trainer.num_devices
    if needed > memory_of(device):
        advice = "Try dataset.micro_batch_size=auto." if rows > 1 else SAVING_MEMORY
        raise UserError(
            f"With {console.count(rows, 'segment')} at once it needs about {console.size(needed)} of memory, and "
            f"this machine has {console.size(memory_of(device))}. {advice}"
        )


class Excerpt(NamedTuple):
    """A transcribed sample of recordings that have no transcripts."""

    table: Path  # The folder of its labels.
    seconds: float
    all_seconds: float  # The length of all the recordings.
    labelling_seconds: float

    @property
    def scale(self) -> float:
        return self.all_seconds / self.seconds


def labelled_excerpt(config: Config, sources: Iterable[str], folder: Path) -> Excerpt:
    """Cut and transcribe EXCERPT_SECONDS from the start of the longest recordings."""
    recordings = [clip for source in sources for clip in find_recordings(source, cache_folder(config.cache.path))]
    seconds = 0.0
    for number, recording in enumerate(sorted(recordings, key=lambda clip: -clip.duration)):
        taken = min(recording.duration, EXCERPT_SECONDS - seconds)
        if taken < 1 and seconds:
            break
        samples = recording.read(EXCERPT_RATE, samples=round(taken * EXCERPT_RATE))
        audio.write(folder / "excerpt" / f"{number}.wav", samples, EXCERPT_RATE)
        seconds += taken

    began = time.perf_counter()
    label(
        folder / "excerpt",
        folder / "labels",
        task="speech",
        language=config.speech.language,
        asr=config.datasource.label.asr,
        device="cpu" if config.trainer.get("accelerator") == "cpu" else "auto",
        cache=folder / "cache",
    )
    return Excerpt(folder / "labels", seconds, seconds_of(recordings), time.perf_counter() - began)


class Encoding(NamedTuple):
    """The time and disk needed to fill the token cache."""

    seconds: float
    bytes: int


def encoding_to_do(job: Job) -> Encoding:
    """Estimate the encoding of every clip of the dataset that is not cached yet."""
    settings = job.config
    source = job.datamodule.batches.source
    if source.tokens is None:  # There is no cache, or the solver takes audio.
        return Encoding(0, 0)
    audio_seconds = _unencoded_seconds(job, job.corpus.part("train"), settings.cache.variants)
    if settings.valid.every_steps:
        audio_seconds += _unencoded_seconds(job, job.corpus.part("valid"), 1)
    if not audio_seconds:
        return Encoding(0, 0)
    tokens = audio_seconds * source.framing.sample_rate / source.framing.hop * source.codebooks
    seconds = audio_seconds * _time_per_audio_second(job) / job.trainer.world_size
    return Encoding(seconds, round(tokens * np.dtype(TOKEN_DTYPE).itemsize))


def _unencoded_seconds(job: Job, clips: Sequence[Clip], variants: int) -> float:
    if not clips:
        return 0.0
    cache = cache_folder(job.config.cache.path)
    batches, codec = job.datamodule.batches, job.solver.token_codec
    assert codec
    entries = CacheEntries(
        as_heard(clips), variants, codec, batches.augmentation, cache, batches.source.framing.channels
    )
    missing_variants = (~entries.tokens().is_stored).sum(1)
    return float(missing_variants @ numbers_of(clips, "duration"))


def _time_per_audio_second(job: Job) -> float:
    """Measure the time to read, augment and encode one second of audio."""
    device = job.trainer.device
    assert job.solver.token_codec
    codec = job.solver.token_codec.to(device)
    framing = job.datamodule.batches.source.framing
    clips = job.corpus.part("train")
    seconds = []
    for _ in range(2):  # The first pass includes warm-up.
        began = time.perf_counter()
        windows = []
        for number, clip in enumerate(clips[:: max(len(clips) // TIMED_AUDIO_SECONDS, 1)]):
            variant = variant_of(clip, number % job.config.cache.variants, job.datamodule.batches.augmentation)
            windows.append(
                framing.read(variant, 0, min(framing.frames(variant), round(CHUNK_SECONDS * codec.frame_rate)))
            )
            audio_seconds = sum(len(window.keep) for window in windows) / codec.frame_rate
            if audio_seconds >= TIMED_AUDIO_SECONDS:
                break
        for tokens in encode(windows, codec, job.datamodule.batches.augmentation, device):
            tokens.cpu()  # Waits for a GPU.
        seconds.append((time.perf_counter() - began) / audio_seconds)
    return min(seconds)


def step_seconds(real: Job, first: Outcome) -> float:
    """The time of a full step. The optimizer's part is constant, and the rest scales with the batch's audio."""
    dataset = real.config.dataset
    durations = numbers_of(real.corpus.part("train"), "duration")
    weights = durations if dataset.sample_on_duration else None
    segment_seconds = float(np.average(np.minimum(durations, dataset.segment_duration), weights=weights))
    scaled = []
    for row in (row for step, row in first.rows.items() if step > 1):  # The first step includes warm-up.
        scale = dataset.batch_size * segment_seconds / (row["audio_seconds_per_second"] * row["time/step"])
        scaled.append(row["time/optimizer"] + scale * (row["time/step"] - row["time/optimizer"]))
    return statistics.median(scaled)


def seconds_by_part(real: Job, first: Outcome, resumed: Outcome) -> dict[str, float]:
    """The time that each part of training will take. Only `resumed` generated samples."""
    settings = real.config
    steps = steps_left(real)

    def times(every_steps: int) -> int:
        return math.ceil(steps / every_steps) if every_steps else 0

    stepping = steps * step_seconds(real, first)
    saves = times(settings.checkpoint.every_steps or steps)
    if settings.checkpoint.every_minutes:
        saves = max(saves, math.floor(stepping / 60 / settings.checkpoint.every_minutes))

    sampling = max(resumed.saving_seconds - first.saving_seconds, 0)
    if settings.task == "music":  # A speech sample's length depends on its text instead.
        sampling *= (settings.generate.lm.gen_duration or settings.dataset.segment_duration) / SAMPLE_SECONDS
    validating = 0.0
    if first.validation_audio_seconds:
        durations = numbers_of(real.corpus.part("valid"), "duration")
        segments = np.ceil(durations / settings.dataset.segment_duration).sum()
        audio_seconds = float(durations.sum() * min((settings.dataset.valid.num_samples or segments) / segments, 1))
        validating = first.validating_seconds * audio_seconds / first.validation_audio_seconds
    parts = {
        "steps": stepping,
        "validating": times(settings.valid.every_steps) * validating,
        "saving": saves * first.saving_seconds,
        "samples": times(settings.generate.every_steps) * sampling,
    }
    if settings.compile and steps:
        seconds = [row["time/step"] for row in first.rows.values()]
        parts["compiling"] = sum(seconds) - LAST_STEP * min(seconds)
    return parts


def steps_left(real: Job) -> int:
    return max(real.trainer.max_steps - real.step, 0)


class PeakMemory:
    """The peak resident memory of this process during `watching`."""

    def __init__(self) -> None:
        self.bytes = 0

    def watching(self) -> AbstractContextManager[None]:
        return in_background(self._watch, "memory")

    def _watch(self, finished: threading.Event) -> None:
        process = psutil.Process()
        while not finished.wait(MEMORY_POLL_SECONDS):
            self.bytes = max(self.bytes, process.memory_info().rss)
