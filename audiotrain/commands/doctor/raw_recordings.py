"""Recordings with no transcripts: labelling only an excerpt, to try the job on."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from audiotrain import audio
from audiotrain.config.settings import Settings
from audiotrain.corpus.clip_table import seconds_of
from audiotrain.labelling.label import label
from audiotrain.labelling.recordings import find_recordings
from audiotrain.utils.cache_store import cache_folder

EXCERPT_SECONDS = 120
EXCERPT_RATE = 32000


class Excerpt(NamedTuple):
    table: Path  # The folder of its labels.
    seconds: float
    all_seconds: float  # Of all the recordings.
    labelling_seconds: float

    @property
    def scale(self) -> float:
        return self.all_seconds / self.seconds


def labelled_excerpt(settings: Settings, sources: Iterable[str], folder: Path) -> Excerpt:
    """The opening of the longest recordings."""
    recordings = [clip for source in sources for clip in find_recordings(source, cache_folder(settings.cache.path))]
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
        language=settings.speech.language,
        asr=settings.datasource.label.asr,
        device="cpu" if settings.trainer.get("accelerator") == "cpu" else "auto",
        cache=folder / "cache",
    )
    return Excerpt(folder / "labels", seconds, seconds_of(recordings), time.perf_counter() - began)
