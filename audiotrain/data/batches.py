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
from audiotrain.data.sampler import BucketSampler, Sampler, evenly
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
    transcripts: Tensor | None = None  # [B, S] for speech, whole even where the condition is dropped.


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
    length_jitter: float = 0.0  # Generating can only guess how long speech will take, so training is told it roughly.

    def __call__(self, segment: Segment, names: Sequence[str], rng: np.random.Generator, spoken: str = "") -> Prompt:
        clip = segment.take.clip
        if rng.random() < self.whole:
            return Prompt()
        labels = {name: clip.label(name) for name in names if clip.label(name) and rng.random() >= self.label}
        if spoken:  # A transcript is given whole or not at all.
            return Prompt(spoken, labels, max(1, round(segment.frames * rng.lognormal(0, self.length_jitter))))
        return Prompt("" if labels and rng.random() < self.label else self.caption(clip.text, clip.tags, rng), labels)


def full_prompt(clip: Clip, names: Sequence[str], spoken: str = "", frames: int = 1) -> Prompt:
    labels = {name: clip.label(name) for name in names if clip.label(name)}
    return Prompt(spoken or caption(clip.text, clip.tags), labels, frames)


@dataclass
class Source:
    """Clips, and the means to turn segments of them into a batch."""

    clips: Sequence[Clip]
    tokens: Tokens | None  # None reads the audio for every batch.
    framing: Framing
    codebooks: int
    filler: int
    encode_prompts: PromptEncoder
    transcripts: Sequence[str] | None = None  # For speech, each clip's text in the model's symbols.
    end_token: bool = False

    def spoken(self, segment: Segment) -> str:
        return self.transcripts[segment.clip] if self.transcripts else ""

    def scored(self, segments: Sequence[Segment]) -> int:
        return sum(self.codebooks * segment.frames + self.end_token for segment in segments)

    @property
    def label_names(self) -> list[str]:
        return list(self.encode_prompts.rows)

    def batch(self, segments: Sequence[Segment], prompts: Sequence[Prompt], scored: int, seed: int = 0) -> Batch:
        # Rows with the null condition come last and get no context, so that they skip cross-attention.
        order = sorted(range(len(prompts)), key=lambda row: prompts[row].null)
        segments, prompts = [segments[row] for row in order], [prompts[row] for row in order]
        # A rank with no segments still runs the model, on a row of padding, to keep in step with the others.
        shape = (max(len(segments), 1), self.codebooks, max((s.frames for s in segments), default=1))
        tokens, windows = np.full(shape, self.filler, np.int64), []
        for row, s in enumerate(segments):
            if self.tokens is None:
                windows.append(self.framing.read(s.take, s.first, s.frames))
            else:
                tokens[row, :, : s.frames] = self.tokens(s.clip, s.variant)[:, s.first : s.first + s.frames]
        given = [prompt for prompt in prompts if not prompt.null]
        batch = Batch(torch.from_numpy(tokens), windows, self.encode_prompts(given or [Prompt()]), scored, seed)
        if self.transcripts:
            whole = [Prompt(self.spoken(segment)) for segment in segments]
            batch = batch._replace(transcripts=self.encode_prompts(whole or [Prompt()]).text)
        return batch


@dataclass(eq=False)
class TrainingBatches(torch.utils.data.Dataset[Batch | UserError]):
    """Item `step * share.micro_batches + n` is this rank's nth micro-batch of a step, counted from 0."""

    source: Source
    sampler: Sampler
    window: int
    share: Share = field(default_factory=Share)
    dropout: ConditionDropout = field(default_factory=ConditionDropout)
    augmentation: Augmentation = field(default_factory=Augmentation)

    def __post_init__(self) -> None:
        source, self._buckets = self.source, None
        self._variants = len(self.augmentation.speeds) if source.tokens is None else source.tokens.places.shape[1]
        if source.transcripts:  # Speech is never cropped, so its batches are made of like lengths.
            takes = (self._take(clip, n, 0) for clip in range(len(source.clips)) for n in range(self._variants))
            frames = np.fromiter(map(source.framing.frames, takes), int).reshape(-1, self._variants)
            self._buckets = BucketSampler(self.sampler, frames)

    def __getitem__(self, item: int) -> Batch | UserError:
        step, micro_batch = divmod(item, self.share.micro_batches)
        segments = self.segments(step)
        part = micro_batch * self.share.ranks + self.share.rank
        rows = range(part, len(segments), self.share.ranks * self.share.micro_batches)
        source, mine = self.source, [segments[row] for row in rows]
        prompts = [
            self.dropout(segment, source.label_names, self._rng(step, 2, row), source.spoken(segment))
            for row, segment in zip(rows, mine, strict=True)
        ]
        try:
            return source.batch(mine, prompts, source.scored(segments), int(self._rng(step, 3, part).integers(1 << 62)))
        except UserError as error:
            return error  # Raised in a loader worker, it would reach the user wrapped in a traceback.

    @lru_cache(1)  # noqa: B019 - one step is kept, for its micro-batches to share.
    def segments(self, step: int) -> list[Segment]:
        """A step's whole batch. Every rank works it out, so none has to ask how many tokens the others have."""
        rng = self._rng(step, 1)
        if self._buckets:
            drawn = self._buckets(step)
        else:
            drawn = [(clip, int(rng.integers(self._variants))) for clip in self.sampler(step)]
        segments = []
        for clip, variant in drawn:
            take = self._take(clip, variant, int(rng.integers(1 << 62)))
            length = self.source.framing.frames(take)
            frames = length if self._buckets else min(length, self.window)
            segments.append(Segment(clip, variant, take, int(rng.integers(length - frames + 1)), frames))
        return segments

    def _take(self, index: int, variant: int, seed: int) -> Take:
        """Without a cache, a variant is only a speed, and each draw is augmented anew from `seed`."""
        clip = self.source.clips[index]
        if self.source.tokens is None:
            return Take(clip, self.augmentation.speed(clip, variant), seed)
        return variant_of(clip, variant, self.augmentation)

    def _rng(self, step: int, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.sampler.seed, step, *purpose])


def validation_batches(source: Source, window: int, most: int | None, size: int, share: Share) -> Iterator[Batch]:
    """This rank's batches. Together the ranks hold each clean clip once, cut into windows, or `most` of those."""
    segments = []
    for index, clip in enumerate(source.clips):
        length = source.framing.frames(Take(clip))
        step = length if source.transcripts else window
        segments += [Segment(index, 0, Take(clip), at, min(step, length - at)) for at in range(0, length, step)]
    segments = evenly(segments, most)
    mine = sorted(segments, key=lambda segment: segment.frames)[share.rank :: share.ranks]
    for start in range(0, len(mine), size):
        part = mine[start : start + size]
        prompts = [full_prompt(s.take.clip, source.label_names, source.spoken(s), s.frames) for s in part]
        yield source.batch(part, prompts, source.scored(segments))
