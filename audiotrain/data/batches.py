"""Batches for training and validation. Each is a pure function of its number, so any worker can make any."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from audiotrain.corpus.clip import Clip
from audiotrain.data.augment import Augmentation
from audiotrain.data.cache import Tokens, variant_of
from audiotrain.data.sampler import Sampler
from audiotrain.data.takes import Framing, Take, Window
from audiotrain.errors import UserError
from audiotrain.model.conditioner import Conditions, Prompt, PromptEncoder
from audiotrain.text.captions import CaptionDropout, caption


class Segment(NamedTuple):
    clip: int
    variant: int
    take: Take
    first: int
    frames: int


class Batch(NamedTuple):
    tokens: Tensor  # [B, K, T], padded with the filler. Without a cache it is all filler, to be made from `windows`.
    windows: list[Window]
    conditions: Conditions
    scored: int  # Real tokens in the whole step, over all micro-batches and ranks.
    seed: int = 0  # For dropout inside the model.


@dataclass(frozen=True)
class Share:
    """One rank's part of each step."""

    rank: int = 0
    ranks: int = 1
    micro_batches: int = 1

    @classmethod
    def fitting(cls, batch_size: int, micro_batch_size: int, rank: int, ranks: int) -> "Share":
        return cls(rank, ranks, -(-batch_size // (ranks * micro_batch_size)))


@dataclass(frozen=True)
class ConditionDropout:
    whole: float = 0.0  # The null condition, which guidance needs.
    label: float = 0.0  # Each label, and the caption beside one, so that either can be given alone.
    caption: CaptionDropout = field(default_factory=CaptionDropout)

    def __call__(self, clip: Clip, names: Sequence[str], rng: np.random.Generator) -> Prompt:
        if rng.random() < self.whole:
            return Prompt()
        labels = {name: clip.label(name) for name in names if clip.label(name) and rng.random() >= self.label}
        return Prompt("" if labels and rng.random() < self.label else self.caption(clip.text, clip.tags, rng), labels)


def full_prompt(clip: Clip, names: Sequence[str]) -> Prompt:
    return Prompt(caption(clip.text, clip.tags), {name: clip.label(name) for name in names if clip.label(name)})


@dataclass
class Source:
    """Clips, and the means to turn segments of them into a batch."""

    clips: Sequence[Clip]
    tokens: Tokens | None  # None reads the audio for every batch.
    framing: Framing
    codebooks: int
    filler: int
    encode_prompts: PromptEncoder

    @property
    def label_names(self) -> list[str]:
        return list(self.encode_prompts.rows)

    def batch(self, segments: Sequence[Segment], prompts: Sequence[Prompt], scored: int, seed: int = 0) -> Batch:
        # A rank with no segments still runs the model, on a row of padding, to keep in step with the others.
        shape = (max(len(segments), 1), self.codebooks, max((s.frames for s in segments), default=1))
        tokens, windows = np.full(shape, self.filler, np.int64), []
        for row, s in enumerate(segments):
            if self.tokens is None:
                windows.append(self.framing.read(s.take, s.first, s.frames))
            else:
                tokens[row, :, : s.frames] = self.tokens(s.clip, s.variant)[:, s.first : s.first + s.frames]
        return Batch(torch.from_numpy(tokens), windows, self.encode_prompts(prompts or [Prompt()]), scored, seed)


@dataclass(eq=False)
class TrainingBatches(torch.utils.data.Dataset[Batch | UserError]):
    """Item `step * share.micro_batches + n` is this rank's nth micro-batch of a step, counted from 0."""

    source: Source
    sampler: Sampler
    window: int
    share: Share = field(default_factory=Share)
    dropout: ConditionDropout = field(default_factory=ConditionDropout)
    augmentation: Augmentation = field(default_factory=Augmentation)

    def __getitem__(self, item: int) -> Batch | UserError:
        step, micro_batch = divmod(item, self.share.micro_batches)
        segments = self.segments(step)
        part = micro_batch * self.share.ranks + self.share.rank
        rows = range(part, len(segments), self.share.ranks * self.share.micro_batches)
        names = self.source.label_names
        prompts = [self.dropout(segments[row].take.clip, names, self._rng(step, 2, row)) for row in rows]
        scored = self.source.codebooks * sum(segment.frames for segment in segments)
        seed = int(self._rng(step, 3, part).integers(1 << 62))
        try:
            return self.source.batch([segments[row] for row in rows], prompts, scored, seed)
        except UserError as error:
            return error  # Raised in a loader worker, it would reach the user wrapped in a traceback.

    @lru_cache(1)  # noqa: B019 - one step is kept, for its micro-batches to share.
    def segments(self, step: int) -> list[Segment]:
        """A step's whole batch. Every rank works it out, so none has to ask how many tokens the others have."""
        rng = self._rng(step, 1)
        segments = []
        for index in self.sampler(step):
            clip, variant = self.source.clips[index], 0
            if self.source.tokens is None:
                seed = int(rng.integers(1 << 62))
                take = Take(clip, self.augmentation.speed(clip, seed), seed)
            else:
                variant = int(rng.integers(self.source.tokens.places.shape[1]))
                take = variant_of(clip, variant, self.augmentation)
            length = self.source.framing.frames(take)
            frames = min(length, self.window)
            segments.append(Segment(index, variant, take, int(rng.integers(length - frames + 1)), frames))
        return segments

    def _rng(self, step: int, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.sampler.seed, step, *purpose])


def validation_batches(source: Source, window: int, most: int | None, size: int, share: Share) -> Iterator[Batch]:
    """This rank's batches. Together the ranks hold each clean clip once, cut into windows, or `most` of those."""
    segments = []
    for index, clip in enumerate(source.clips):
        length = source.framing.frames(Take(clip))
        segments += [Segment(index, 0, Take(clip), at, min(window, length - at)) for at in range(0, length, window)]
    if most and len(segments) > most:
        segments = [segments[n * len(segments) // most] for n in range(most)]
    scored = source.codebooks * sum(segment.frames for segment in segments)
    mine = sorted(segments, key=lambda segment: segment.frames)[share.rank :: share.ranks]
    for start in range(0, len(mine), size):
        part = mine[start : start + size]
        yield source.batch(part, [full_prompt(segment.take.clip, source.label_names) for segment in part], scored)
