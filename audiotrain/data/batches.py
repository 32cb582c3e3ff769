"""Batches for training and validation. Each is a pure function of its number, so any worker can make any."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import disk_cached, numbers_of
from audiotrain.data.augment import Augmentation
from audiotrain.data.cache import CachedTokens
from audiotrain.data.prompts import ConditionDropout, full_prompt
from audiotrain.data.sampler import BucketSampler, Sampler, evenly
from audiotrain.data.variants import Segment, Variant, variant_of
from audiotrain.data.windows import Framing, Window
from audiotrain.nn.conditioners.prompts import Conditions, Prompt, PromptEncoder, Prosody
from audiotrain.utils.errors import UserError

# A step's separate streams of random numbers.
SEGMENT_STREAM = 1
PROMPT_STREAM = 2
MODEL_STREAM = 3
SEED_LIMIT = 2**62


class Batch(NamedTuple):
    tokens: Tensor  # [B, K, T], padded. Without a cache it is all padding, to be filled by encoding `windows`.
    windows: list[Window]
    conditions: Conditions
    scored: int  # Real tokens in the whole step, over all micro-batches and ranks.
    seed: int = 0  # For dropout inside the model.
    transcripts: Tensor | None = None  # [B, S], whole even where the condition is dropped.
    prosody: Prosody | None = None  # For each phone of `conditions.text`, where the model is given its alignment.


@dataclass(frozen=True)
class RankShare:
    """One rank's part of each step."""

    rank: int = 0
    ranks: int = 1
    micro_batches: int = 1

    @classmethod
    def fitting(cls, batch_size: int, micro_batch_size: int, rank: int, ranks: int) -> Self:
        """The share with the fewest micro-batches that hold a global batch."""
        return cls(rank, ranks, math.ceil(batch_size / (ranks * micro_batch_size)))


@dataclass
class BatchSource:
    """Clips, and the means to turn segments of them into a batch."""

    clips: Sequence[Clip]
    tokens: CachedTokens | None  # None reads the audio for every batch.
    framing: Framing
    codebooks: int
    padding_token: int
    encode_prompts: PromptEncoder
    transcripts: Sequence[str] | None = None  # Each clip's words in the model's symbols, in place of its caption.
    end_token: int = 0  # How many streams are scored on an end token.
    default_caption: str = field(default="", kw_only=True)

    @property
    def whole_clips(self) -> bool:
        """Whether clips must not be cropped. A transcript is true only of a whole clip."""
        return bool(self.transcripts)

    @property
    def label_names(self) -> list[str]:
        return list(self.encode_prompts.rows)

    def transcript(self, segment: Segment) -> str:
        return self.transcripts[segment.clip] if self.transcripts else ""

    def full_prompt(self, segment: Segment) -> Prompt:
        clip = segment.audio.clip
        return full_prompt(clip, self.label_names, self.transcript(segment), segment.frames, self.default_caption)

    def training_prompt(self, segment: Segment, dropout: ConditionDropout, rng: np.random.Generator) -> Prompt:
        return dropout(segment, self.label_names, rng, self.transcript(segment), self.default_caption)

    def usable_frames(self, clip: int, variant: Variant) -> range:
        """The frames of a clip's variant that segments are taken from."""
        return range(self.framing.frames(variant))

    def crop(self, usable: range, window: int, rng: np.random.Generator) -> range:
        frames = min(len(usable), window)
        first = int(rng.integers(len(usable) - frames + 1))
        return usable[first : first + frames]

    def scored(self, segments: Sequence[Segment]) -> int:
        """How many tokens of these segments the loss is over."""
        end_tokens = len(segments) * self.end_token
        return self.codebooks * sum(segment.frames for segment in segments) + end_tokens

    def batch(self, segments: Sequence[Segment], prompts: Sequence[Prompt], scored: int, seed: int = 0) -> Batch:
        # Rows with the null condition come last and get no context, so that they skip cross-attention.
        order = sorted(range(len(prompts)), key=lambda row: prompts[row].null)
        segments = [segments[row] for row in order]
        conditioned = [prompt for prompt in prompts if not prompt.null]
        return Batch(
            tokens=self._padded_tokens(segments),
            windows=self._windows(segments),
            conditions=self.encode_prompts(conditioned or [Prompt()]),
            scored=scored,
            seed=seed,
            transcripts=self._transcript_ids(segments),
        )

    def _padded_tokens(self, segments: Sequence[Segment]) -> Tensor:
        # A rank with no segments still runs the model, on a row of padding, to keep in step with the others.
        rows = max(len(segments), 1)
        longest = max((segment.frames for segment in segments), default=1)
        tokens = np.full((rows, self.codebooks, longest), self.padding_token, np.int64)
        if self.tokens is not None:
            for row, segment in enumerate(segments):
                whole = self.tokens(segment.clip, segment.variant)
                tokens[row, :, : segment.frames] = whole[:, segment.first : segment.first + segment.frames]
        return torch.from_numpy(tokens)

    def _windows(self, segments: Sequence[Segment]) -> list[Window]:
        if self.tokens is not None:
            return []
        return [self.framing.read(segment.audio, segment.first, segment.frames) for segment in segments]

    def _transcript_ids(self, segments: Sequence[Segment]) -> Tensor | None:
        if not self.transcripts:
            return None
        prompts = [Prompt(self.transcript(segment)) for segment in segments]
        return self.encode_prompts(prompts or [Prompt()]).text


@dataclass(eq=False)
class TrainingBatches(torch.utils.data.Dataset[Batch | UserError]):
    """Item `step * share.micro_batches + n` is this rank's nth micro-batch of a step, counted from 0.

    `share` may be replaced at any time. It decides only which rows of a step are this rank's.
    """

    source: BatchSource
    sampler: Sampler
    window: int
    share: RankShare = field(default_factory=RankShare)
    dropout: ConditionDropout = field(default_factory=ConditionDropout)
    augmentation: Augmentation = field(default_factory=Augmentation)

    def __post_init__(self) -> None:
        if self.source.tokens is None:
            self._variants = len(self.augmentation.speeds)
        else:
            self._variants = self.source.tokens.places.shape[1]
        # Whole clips differ in length, so their batches are made of like lengths.
        self._buckets = BucketSampler(self.sampler, self._lengths()) if self.source.whole_clips else None
        self._latest_segments: dict[int, list[Segment]] = {}  # One step's, for its micro-batches to share.

    def __getitem__(self, item: int) -> Batch | UserError:
        share = self.share
        step, micro_batch = divmod(item, share.micro_batches)
        step_segments = self.segments(step)

        # The step's rows are dealt out in turn to every micro-batch of every rank.
        part = micro_batch * share.ranks + share.rank
        rows = range(part, len(step_segments), share.ranks * share.micro_batches)
        segments = [step_segments[row] for row in rows]
        prompts = [self._prompt(step_segments[row], step, row) for row in rows]
        seed = int(self._rng(step, MODEL_STREAM, part).integers(SEED_LIMIT))
        try:
            return self.source.batch(segments, prompts, self.source.scored(step_segments), seed)
        except UserError as error:
            return error  # Raised in a loader worker, it would reach the user wrapped in a traceback.

    @property
    def rows(self) -> int:
        """The most segments in one micro-batch."""
        return math.ceil(self.sampler.batch_size / (self.share.ranks * self.share.micro_batches))

    def longest(self, rows: int) -> Batch:
        """So many copies of the longest clean segment, to try the memory with."""
        segments = [self.longest_segment()] * rows
        prompts = [self.source.full_prompt(segment) for segment in segments]
        return self.source.batch(segments, prompts, self.source.scored(segments))

    def longest_segment(self) -> Segment:
        clip = int(numbers_of(self.source.clips, "duration").argmax())
        clean = Variant(self.source.clips[clip])
        usable = self.source.usable_frames(clip, clean)
        frames = len(usable) if self._buckets else min(len(usable), self.window)
        return Segment(clip, 0, clean, usable.start, frames)

    def segments(self, step: int) -> list[Segment]:
        """A step's whole batch. Every rank works it out, so none has to ask how many tokens the others have."""
        if step not in self._latest_segments:
            self._latest_segments = {step: self._draw_segments(step)}
        return self._latest_segments[step]

    def _draw_segments(self, step: int) -> list[Segment]:
        rng = self._rng(step, SEGMENT_STREAM)
        if self._buckets:
            drawn = self._buckets(step)
        else:
            drawn = [(clip, int(rng.integers(self._variants))) for clip in self.sampler(step)]

        segments = []
        for clip, number in drawn:
            seed = int(rng.integers(SEED_LIMIT))
            variant = _drawn(self.source.clips[clip], number, self.source.tokens is not None, seed, self.augmentation)
            usable = self.source.usable_frames(clip, variant)
            crop = self.source.crop(usable, len(usable) if self._buckets else self.window, rng)
            segments.append(Segment(clip, number, variant, crop.start, len(crop)))
        return segments

    def _lengths(self) -> np.ndarray:
        is_cached = self.source.tokens is not None
        return _frames_of(self.source.clips, self._variants, is_cached, self.source.framing, self.augmentation)

    def _prompt(self, segment: Segment, step: int, row: int) -> Prompt:
        rng = self._rng(step, PROMPT_STREAM, row)
        return self.source.training_prompt(segment, self.dropout, rng)

    def _rng(self, step: int, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.sampler.seed, step, *stream])


@disk_cached
def _frames_of(
    clips: Sequence[Clip], variants: int, is_cached: bool, framing: Framing, augmentation: Augmentation
) -> np.ndarray:
    """[clips, variants]"""
    drawn = (_drawn(clip, number, is_cached, 0, augmentation) for clip in clips for number in range(variants))
    return np.fromiter(map(framing.frames, drawn), int).reshape(-1, variants)


def _drawn(clip: Clip, number: int, is_cached: bool, seed: int, augmentation: Augmentation) -> Variant:
    """Without a cache, a variant's number is only a speed, and each draw is augmented anew from `seed`."""
    if is_cached:
        return variant_of(clip, number, augmentation)
    return Variant(clip, augmentation.speed(clip, number), seed)


def validation_batches(
    source: BatchSource, window: int, limit: int | None, size: int, share: RankShare
) -> Iterator[Batch]:
    """This rank's batches. Together the ranks hold each clean clip once, cut into windows, or `limit` of those."""
    all_segments = evenly(_clean_segments(source, window), limit)
    scored = source.scored(all_segments)
    shortest_first = sorted(all_segments, key=lambda segment: segment.frames)
    rank_segments = shortest_first[share.rank :: share.ranks]
    for start in range(0, len(rank_segments), size):
        segments = rank_segments[start : start + size]
        prompts = [source.full_prompt(segment) for segment in segments]
        yield source.batch(segments, prompts, scored)


def _clean_segments(source: BatchSource, window: int) -> list[Segment]:
    segments = []
    for index, clip in enumerate(source.clips):
        clean = Variant(clip)
        usable = source.usable_frames(index, clean)
        stride = len(usable) if source.whole_clips else window
        for first in usable[::stride]:
            segments.append(Segment(index, 0, clean, first, min(stride, usable.stop - first)))
    return segments
