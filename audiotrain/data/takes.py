"""A take is a clip as the codec hears it, clean or augmented. Here takes become windows, and windows tokens."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from audiotrain import audio
from audiotrain.codec.base import Codec
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.facts import stamp_of
from audiotrain.data.augment import Augmentation, stretch


class Take(NamedTuple):
    clip: Clip
    speed: float = 1.0
    seed: int | None = None  # For the transforms; None is the clean audio.


@dataclass
class Window:
    """Audio to encode as `frames` frames, of which `keep` are wanted and the rest are context."""

    samples: Tensor
    frames: int
    keep: range
    seed: int | None


class Cut(NamedTuple):
    """Where a window lies in its file, in samples at the codec's rate. From `stop` to `end` it is silence."""

    start: int
    stop: int
    end: int
    frames: int
    keep: range

    def window(self, samples: np.ndarray, seed: int | None) -> Window:
        padded = np.zeros(self.end - self.start, np.float32)
        padded[: len(samples)] = samples
        return Window(torch.from_numpy(padded), self.frames, self.keep, seed)


@dataclass(frozen=True)
class Framing:
    """A codec's timing, without its weights."""

    sample_rate: int
    hop: int
    context: int

    @classmethod
    def of(cls, codec: Codec) -> "Framing":
        return cls(codec.sample_rate, codec.hop, codec.context)

    def frames(self, take: Take) -> int:
        return max(1, -(-round(take.clip.duration * self.sample_rate) // round(self.hop * take.speed)))

    def cut(self, take: Take, first: int, frames: int) -> Cut:
        """The audio for a run of a take's frames, with context on both sides but none from outside the clip."""
        hop = round(self.hop * take.speed)
        origin = round(take.clip.start * self.sample_rate)
        low, high = max(first - self.context, 0), min(first + frames + self.context, self.frames(take))
        stop = origin + min(high * hop, round(take.clip.duration * self.sample_rate))
        return Cut(origin + low * hop, stop, origin + high * hop, high - low, range(first - low, first - low + frames))

    def read(self, take: Take, first: int, frames: int) -> Window:
        cut = self.cut(take, first, frames)
        samples = audio.read(take.clip.path, self.sample_rate, cut.start / self.sample_rate, cut.stop - cut.start)
        check_unchanged(take.clip)
        return cut.window(samples, take.seed)


def check_unchanged(clip: Clip) -> None:
    if stamp_of(clip.path) != clip.stamp:
        raise audio.AudioError(clip.path, "it changed after it was checked. Run the command again to check it anew")


@torch.no_grad()
def encode(windows: Sequence[Window], codec: Codec, augmentation: Augmentation, device: torch.device) -> list[Tensor]:
    """Each window's wanted tokens, [K, T], on the device.

    Only windows of one length share a batch. Padding would let a clip's neighbours change its tokens.
    """
    groups = defaultdict(list)
    for place, window in enumerate(windows):
        groups[len(window.samples), window.frames].append(place)
    tokens: dict[int, Tensor] = {}
    with torch.autocast(device.type, enabled=False):
        for (_, frames), places in groups.items():
            batch = stretch(torch.stack([windows[place].samples for place in places]).to(device), frames * codec.hop)
            batch = augmentation(batch, [windows[place].seed for place in places], codec.sample_rate)
            for place, row in zip(places, codec.encode(batch), strict=True):
                tokens[place] = row[:, windows[place].keep.start : windows[place].keep.stop]
    return [tokens[place] for place in range(len(windows))]
