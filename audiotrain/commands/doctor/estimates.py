"""From what a trial measured to what the whole job will take."""

import math
import statistics
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
import psutil

from audiotrain.commands.doctor.trial import LAST_STEP, SAMPLE_SECONDS, Outcome, TrialJob
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import numbers_of
from audiotrain.data.cache import CHUNK_SECONDS, TOKEN_DTYPE, CacheEntries
from audiotrain.data.windows import Framing, encode, variant_of
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.cores import in_background

TIMED_AUDIO_SECONDS = 30
MEMORY_POLL_SECONDS = 0.02


class Encoding(NamedTuple):
    """What the token cache still lacks."""

    seconds: float
    bytes: int


def encoding_to_do(job: TrialJob) -> Encoding:
    """For all the clips of a trial's corpus."""
    settings = job.config
    if not settings.cache.use:
        return Encoding(0, 0)
    audio_seconds = _unencoded_seconds(job, job.corpus.part("train"), settings.cache.variants)
    if settings.valid.every_steps:
        audio_seconds += _unencoded_seconds(job, job.corpus.part("valid"), 1)
    if not audio_seconds:
        return Encoding(0, 0)
    tokens = audio_seconds * job.model.codec.frame_rate * job.model.lm.codebooks
    seconds = audio_seconds * _seconds_to_encode_one(job) / job.trainer.ranks
    return Encoding(seconds, round(tokens * np.dtype(TOKEN_DTYPE).itemsize))


def _unencoded_seconds(job: TrialJob, clips: Sequence[Clip], variants: int) -> float:
    if not clips:
        return 0.0
    cache = cache_folder(job.config.cache.path)
    entries = CacheEntries(clips, variants, job.model.codec, job.augmentation, cache, job.model.channels)
    missing_variants = (~entries.tokens().is_stored).sum(1)
    return float(missing_variants @ numbers_of(clips, "duration"))


def _seconds_to_encode_one(job: TrialJob) -> float:
    """To read, augment and encode a second of audio."""
    device = job.trainer.device
    codec = job.model.codec.to(device)
    framing = Framing.of(codec, job.model.channels)
    clips = job.corpus.part("train")
    seconds = []
    for _ in range(2):  # The first time also starts the codec's kernels.
        began = time.perf_counter()
        windows = []
        for number, clip in enumerate(clips[:: max(len(clips) // TIMED_AUDIO_SECONDS, 1)]):
            variant = variant_of(clip, number % job.config.cache.variants, job.augmentation)
            windows.append(framing.read(variant, 0, min(framing.frames(variant), job.model.frames(CHUNK_SECONDS))))
            audio_seconds = sum(len(window.keep) for window in windows) / codec.frame_rate
            if audio_seconds >= TIMED_AUDIO_SECONDS:
                break
        for tokens in encode(windows, codec, job.augmentation, device):
            tokens.cpu()  # Waits for a GPU.
        seconds.append((time.perf_counter() - began) / audio_seconds)
    return min(seconds)


def step_seconds(real: TrialJob, first: Outcome) -> float:
    """The update takes as long in any step, and the rest follows the seconds of audio."""
    audio_seconds = real.config.dataset.batch_size * _usual_segment_seconds(real)
    rows = [row for step, row in first.rows.items() if step > 1]  # The first also grows the heap.
    scaled = []
    for row in rows:
        trial_audio_seconds = row["audio_seconds_per_second"] * row["time/step"]
        update = row["time/optimizer"]
        scaled.append(update + (row["time/step"] - update) * audio_seconds / trial_audio_seconds)
    return statistics.median(scaled)


def _usual_segment_seconds(real: TrialJob) -> float:
    dataset = real.config.dataset
    durations = numbers_of(real.corpus.part("train"), "duration")
    weights = durations if dataset.sample_on_duration else None
    return float(np.average(np.minimum(durations, dataset.segment_duration), weights=weights))


def seconds_by_part(real: TrialJob, first: Outcome, resumed: Outcome) -> dict[str, float]:
    """Of training itself. Only `resumed` made samples."""
    settings = real.config
    steps = steps_left(real)

    def times(every_steps: int) -> int:
        return math.ceil(steps / every_steps) if every_steps else 0

    stepping = steps * step_seconds(real, first)
    saves = times(settings.checkpoint.every_steps or steps)
    if settings.checkpoint.every_minutes:
        saves = max(saves, math.floor(stepping / 60 / settings.checkpoint.every_minutes))

    sampling = max(resumed.measured.saving_seconds - first.measured.saving_seconds, 0)
    if settings.task == "music":  # Else a sample is as long as its words.
        sampling *= (settings.generate.lm.gen_duration or settings.dataset.segment_duration) / SAMPLE_SECONDS
    validating = 0.0
    if first.validation_audio_seconds:
        validating = first.measured.validating_seconds * _validation_seconds(real) / first.validation_audio_seconds
    parts = {
        "steps": stepping,
        "validating": times(settings.valid.every_steps) * validating,
        "saving": saves * first.measured.saving_seconds,
        "samples": times(settings.generate.every_steps) * sampling,
    }
    if settings.compile and steps:
        seconds = [row["time/step"] for row in first.rows.values()]
        parts["compiling"] = sum(seconds) - LAST_STEP * min(seconds)
    return parts


def steps_left(real: TrialJob) -> int:
    return max(real.trainer.last_step - real.step, 0)


def _validation_seconds(real: TrialJob) -> float:
    """Of the audio that each validation reads."""
    dataset = real.config.dataset
    durations = numbers_of(real.corpus.part("valid"), "duration")
    segments = np.ceil(durations / dataset.segment_duration).sum()
    return float(durations.sum() * min((dataset.valid.num_samples or segments) / segments, 1))


class PeakMemory:
    """The most that this process holds within `watching`."""

    def __init__(self) -> None:
        self.bytes = 0

    def watching(self) -> AbstractContextManager[None]:
        return in_background(self._watch, "memory")

    def _watch(self, finished: threading.Event) -> None:
        process = psutil.Process()
        while not finished.wait(MEMORY_POLL_SECONDS):
            self.bytes = max(self.bytes, process.memory_info().rss)
