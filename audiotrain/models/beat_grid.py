"""The beat grid: the built-in frame conditioner that tells each frame its place in the bar.

A grid is [frames, 3]: the beats since the bar began, the beats in a bar, and the tempo in BPM. A frame with no clear
beat has zeros. The model can tell those from a grid that is left out, or with no tempo it would play only the music
that has no beat.
"""

import math
from functools import cached_property
from pathlib import Path

import numpy as np
import soxr
import torch
from torch import Tensor, nn

from audiotrain import audio
from audiotrain.audio import beats as tracking
from audiotrain.corpus.clip import Clip
from audiotrain.data.augment import Augmentation
from audiotrain.data.beats import STORE, beat_entry, beat_key, beats_in, beats_of
from audiotrain.data.features import FeatureReader
from audiotrain.data.windows import Variant
from audiotrain.nn.conditioners import Conditioner, FrameConditioner

BEAT = "beat"  # Its name among a model's conditioners.
CYCLES_PER_BEAT = (0.5, 1, 2, 3, 4, 6, 8)
SUBDIVISIONS = (1, 2, 4)  # Beats, eighths and sixteenths.
DECAY_SECONDS = (0.025, 0.1)
WIDTH = 128


def grid_at(beats: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The grid of tracked beats at these times."""
    if not len(beats):
        return np.zeros((len(times), BeatGrid.dim), np.float32)
    latest = beats[(np.searchsorted(beats["time"], times, "right") - 1).clip(min=0)]
    fractions = (times - latest["time"]) / latest["period"]
    grid = np.stack([(latest["place"] + fractions) % latest["meter"], latest["meter"], 60 / latest["period"]], 1)
    # The grid reaches a beat before the first, and half a beat past the end of a stretch.
    return (grid * ((fractions > -1) & (fractions < 1.5))[:, None]).astype(np.float32)


def steady_grid(times: np.ndarray, bpm: float, beats_per_bar: float, first_beat: float = 0.0) -> np.ndarray:
    """The grid of a steady tempo. At time 0 the bar is `first_beat` beats old."""
    places = (first_beat + times * bpm / 60) % beats_per_bar
    return np.stack(np.broadcast_arrays(places, beats_per_bar, bpm), 1).astype(np.float32)


class GridReader(FeatureReader):
    """The cache holds a clip's beats in seconds, so all its variants and all codecs share one entry."""

    cache_name = STORE
    always_cached = True

    @cached_property
    def cache_key_parts(self) -> list[object]:
        return [self.cache_name, tracking.METHOD]

    def cache_key(self, variant: Variant, augmentation: Augmentation) -> bytes:
        return beat_key(variant.clip)

    def cache_entry(self, variant: Variant, augmentation: Augmentation) -> bytes:
        return beat_entry(variant.clip)

    def crop_entry(
        self, entry: bytes | memoryview, variant: Variant, augmentation: Augmentation, first: int, frames: int
    ) -> np.ndarray:
        speed = self.framing.true_speed(variant)
        times = self.times(first, frames + self.max_delay) - augmentation.delay(variant.seed)
        grid = grid_at(beats_in(entry), times * speed)
        grid[:, 2] *= speed
        return grid

    def of_clip(self, clip: Clip, first: int, frames: int, cache: Path) -> np.ndarray:
        return grid_at(beats_of([clip], cache)[0], self.times(first, frames + self.max_delay))

    def times(self, first: int, frames: int) -> np.ndarray:
        """When each of a run of frames begins, in seconds."""
        return np.arange(first, first + frames) / self.framing.frame_rate


class BeatGrid(FrameConditioner):
    """Turns a grid into sinusoids and decaying pulses, which a small network mixes."""

    kind = "beat_grid"
    dim = 3
    output_dim = WIDTH
    reader_class = GridReader

    def __init__(self) -> None:
        super().__init__()
        inputs = 2 * (len(CYCLES_PER_BEAT) + 1) + len(SUBDIVISIONS) * len(DECAY_SECONDS) + 1
        self.mix = nn.Linear(inputs, WIDTH)
        nn.init.normal_(self.mix.weight, std=2 * inputs**-0.5)

    def extract(self, samples: Tensor, sample_rate: int, frames: int) -> Tensor:
        times = np.arange(frames) * len(samples) / frames / sample_rate
        return torch.from_numpy(grid_at(beats_of_samples(samples.numpy(), sample_rate), times))

    def forward(self, features: Tensor) -> Tensor:
        place, beats_per_bar, bpm = features.float().split(1, -1)
        has_beat = bpm > 0
        beats_per_bar, bpm = beats_per_bar.clamp(min=0.25), bpm.clamp(min=1)
        angles = 2 * math.pi * torch.cat([place / beats_per_bar, *(place * cycles for cycles in CYCLES_PER_BEAT)], -1)
        # A drum's decay takes the same time at any tempo, so the pulses are in seconds.
        since = torch.cat([place % (1 / parts) for parts in SUBDIVISIONS], -1) * 60 / bpm
        pulses = [2 * (-since / seconds).exp() for seconds in DECAY_SECONDS]
        tempo = (bpm / tracking.USUAL_BPM).log2()
        return nn.functional.gelu(self.mix(has_beat * torch.cat([angles.sin(), angles.cos(), *pulses, tempo], -1)))


def has_beat_grid(conditioner: Conditioner) -> bool:
    return isinstance(conditioner.named.get(BEAT), BeatGrid)


def beats_of_samples(samples: np.ndarray, rate: int, bpm: float | None = None, meter: int | None = None) -> np.ndarray:
    """`track_beats` for [samples] or [2, samples] at any rate."""
    return tracking.track_beats([soxr.resample(audio.mixed_down(samples), rate, tracking.RATE)], bpm, meter)
