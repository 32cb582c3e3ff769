"""From a clip's variants, clean or augmented, to windows of audio, and from those windows to tokens."""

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
from audiotrain.corpus.audio_info import check_unchanged
from audiotrain.corpus.clip import Clip
from audiotrain.data.augment import Augmentation, stretch
from audiotrain.utils.cache_store import key_of
from audiotrain.utils.cores import thread_map

SEED_BYTES = 7  # So that a seed fits a signed 64-bit integer.


class Variant(NamedTuple):
    """A clip as the codec hears it: clean, or with one draw of the augmentations."""

    clip: Clip
    speed: float = 1.0
    seed: int | None = None  # For the transforms. None is the clean audio.


class Segment(NamedTuple):
    """The run of frames that fills one row of a batch."""

    clip: int  # The clip's index among the batch source's clips.
    variant: int  # The variant's number.
    audio: Variant  # The variant itself.
    first: int
    frames: int


def variant_of(clip: Clip, variant: int, augmentation: Augmentation) -> Variant:
    """A clip's cached variant by its number. 0 is clean, and the rest are seeded by the clip's content."""
    if variant == 0:
        return Variant(clip)
    clip_seed = int.from_bytes(key_of(clip.digest, clip.start)[:SEED_BYTES])
    seed = clip_seed + variant
    return Variant(clip, augmentation.speed(clip, seed), seed)


class Window(NamedTuple):
    """Audio to encode as `frames` frames, of which `keep` are wanted and the rest are context."""

    # Where it lies in its file, in samples at the codec's rate. From `stop` to `end` it is silence.
    start: int
    stop: int
    end: int
    frames: int
    keep: range
    seed: int | None  # For the transforms. None is the clean audio.
    samples: Tensor = torch.zeros(0)  # [samples] or [2, samples], once it is read.

    def filled(self, samples: np.ndarray) -> "Window":
        """This window with its audio, given the file's samples from `start` to `stop`."""
        padded = audio.silence(self.end - self.start, audio.channels_of(samples))
        padded[..., : samples.shape[-1]] = samples
        return self._replace(samples=torch.from_numpy(padded))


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

    @property
    def frame_rate(self) -> float:
        return self.sample_rate / self.hop

    def frames(self, variant: Variant) -> int:
        samples = round(variant.clip.duration * self.sample_rate)
        hop = round(self.hop * variant.speed)
        return max(1, math.ceil(samples / hop))

    def true_speed(self, variant: Variant) -> float:
        """A frame is made of a whole number of samples, so this differs a little from the speed that was drawn."""
        return round(self.hop * variant.speed) / self.hop

    def locate(self, variant: Variant, first: int, frames: int) -> Window:
        """The unread window for a run of a variant's frames. It has context on both sides, but only from the clip."""
        hop = round(self.hop * variant.speed)
        clip_start = round(variant.clip.start * self.sample_rate)
        clip_stop = clip_start + round(variant.clip.duration * self.sample_rate)

        start_frame = max(first - self.context, 0)
        end_frame = min(first + frames + self.context, self.frames(variant))
        leading_context = first - start_frame
        end = clip_start + end_frame * hop
        return Window(
            start=clip_start + start_frame * hop,
            stop=min(end, clip_stop),
            end=end,
            frames=end_frame - start_frame,
            keep=range(leading_context, leading_context + frames),
            seed=variant.seed,
        )

    def read(self, variant: Variant, first: int, frames: int) -> Window:
        window = self.locate(variant, first, frames)
        clip = variant.clip
        start_seconds = window.start / self.sample_rate
        length = window.stop - window.start
        samples = audio.read(clip.ref, self.sample_rate, start_seconds, length, clip.channel, self.channels)
        check_unchanged(clip)
        return window.filled(samples)

    def augmented(self, windows: Sequence[Window], augmentation: Augmentation, device: torch.device) -> Tensor:
        """The [B, channels, frames * hop] samples that the codec hears, from windows of one length."""
        samples = torch.stack([torch.atleast_2d(window.samples) for window in windows]).to(device)
        channels = samples.shape[1]
        rows = stretch(samples.flatten(0, 1), windows[0].frames * self.hop)
        # Channels share their seed, or a gain or a shift would move the sound to one side.
        seeds = [window.seed for window in windows for _ in range(channels)]
        return augmentation(rows, seeds, self.sample_rate).unflatten(0, (-1, channels))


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
    framing = Framing.of(codec)
    to_tokens = partial(encode_channels, codec)
    with torch.autocast(device.type, enabled=False):
        batches = (framing.augmented([windows[index] for index in group], augmentation, device) for group in groups)
        encoded = thread_map(to_tokens, batches) if codec.encodes_in_threads else map(to_tokens, batches)
        for group, rows in zip(groups, encoded, strict=True):
            tokens.update(zip(group, rows, strict=True))
    return [tokens[index][:, window.keep.start : window.keep.stop] for index, window in enumerate(windows)]
