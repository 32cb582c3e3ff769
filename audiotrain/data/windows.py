"""From a clip's variant to windows of audio, and from windows to tokens."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from audiotrain import audio
from audiotrain.codec.base import Codec, encode_channels
from audiotrain.corpus.audio_info import stamp_of
from audiotrain.corpus.clip import Clip
from audiotrain.data.augment import Augmentation, stretch
from audiotrain.data.variants import Variant
from audiotrain.utils.cores import thread_map


@dataclass
class Window:
    """Audio to encode as `frames` frames, of which `keep` are wanted and the rest are context."""

    samples: Tensor  # [samples], or [2, samples]
    frames: int
    keep: range
    seed: int | None  # For the transforms. None is the clean audio.


class WindowBounds(NamedTuple):
    """Where a window lies in its file, in samples at the codec's rate. From `stop` to `end` it is silence."""

    start: int
    stop: int
    end: int
    frames: int
    keep: range

    def window(self, samples: np.ndarray, seed: int | None) -> Window:
        """The window, given the file's samples from `start` to `stop`."""
        padded = audio.silence(self.end - self.start, audio.channels_of(samples))
        padded[..., : samples.shape[-1]] = samples
        return Window(torch.from_numpy(padded), self.frames, self.keep, seed)


@dataclass(frozen=True)
class Framing:
    """A codec's timing, without its weights, and how many channels it is given."""

    sample_rate: int
    hop: int
    context: int
    channels: int = 1

    @classmethod
    def of(cls, codec: Codec, channels: int = 1) -> Self:
        return cls(codec.sample_rate, codec.hop, codec.context, channels)

    def frames(self, variant: Variant) -> int:
        samples = round(variant.clip.duration * self.sample_rate)
        hop = round(self.hop * variant.speed)
        return max(1, math.ceil(samples / hop))

    def true_speed(self, variant: Variant) -> float:
        """A frame is made of a whole number of samples, so this differs a little from the speed that was drawn."""
        return round(self.hop * variant.speed) / self.hop

    def bounds(self, variant: Variant, first: int, frames: int) -> WindowBounds:
        """The audio for a run of a variant's frames, with context on both sides but none from outside the clip."""
        hop = round(self.hop * variant.speed)
        clip_start = round(variant.clip.start * self.sample_rate)
        clip_stop = clip_start + round(variant.clip.duration * self.sample_rate)

        start_frame = max(first - self.context, 0)
        end_frame = min(first + frames + self.context, self.frames(variant))
        leading_context = first - start_frame
        end = clip_start + end_frame * hop
        return WindowBounds(
            start=clip_start + start_frame * hop,
            stop=min(end, clip_stop),
            end=end,
            frames=end_frame - start_frame,
            keep=range(leading_context, leading_context + frames),
        )

    def read(self, variant: Variant, first: int, frames: int) -> Window:
        bounds = self.bounds(variant, first, frames)
        start_seconds = bounds.start / self.sample_rate
        clip = variant.clip
        length = bounds.stop - bounds.start
        samples = audio.read(clip.ref, self.sample_rate, start_seconds, length, clip.channel, self.channels)
        check_unchanged(clip)
        return bounds.window(samples, variant.seed)


def check_unchanged(clip: Clip) -> None:
    if stamp_of(clip.ref) != clip.stamp:
        raise audio.AudioError(clip.path, "it changed after it was checked. Run the command again to check it anew")


@torch.no_grad()
def encode(windows: Sequence[Window], codec: Codec, augmentation: Augmentation, device: torch.device) -> list[Tensor]:
    """Each window's wanted tokens, [K, T], on the device.

    Only windows of one length share a batch. Padding would let a clip's neighbours change its tokens.
    """
    indices_by_length = defaultdict(list)
    for index, window in enumerate(windows):
        indices_by_length[window.samples.shape, window.frames].append(index)

    groups = list(indices_by_length.values())
    tokens: dict[int, Tensor] = {}
    to_tokens = partial(encode_channels, codec)
    with torch.autocast(device.type, enabled=False):
        batches = (_samples([windows[index] for index in group], codec, augmentation, device) for group in groups)
        encoded = thread_map(to_tokens, batches) if codec.encodes_in_threads else map(to_tokens, batches)
        for group, rows in zip(groups, encoded, strict=True):
            tokens.update(zip(group, rows, strict=True))
    return [tokens[index][:, window.keep.start : window.keep.stop] for index, window in enumerate(windows)]


def _samples(windows: Sequence[Window], codec: Codec, augmentation: Augmentation, device: torch.device) -> Tensor:
    """[B, channels, samples] for the codec, from windows of one length."""
    samples = torch.stack([torch.atleast_2d(window.samples) for window in windows]).to(device)
    channels = samples.shape[1]
    rows = stretch(samples.flatten(0, 1), windows[0].frames * codec.hop)
    # Channels share their seed, or a gain or a shift would move the sound to one side.
    seeds = [window.seed for window in windows for _ in range(channels)]
    return augmentation(rows, seeds, codec.sample_rate).unflatten(0, (-1, channels))
