"""Batches for training and validation. Each is a pure function of its number, so any worker can make any batch."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import disk_cached, numbers_of
from audiotrain.data.augment import Augmentation
from audiotrain.data.cache import CachedTokens
from audiotrain.data.features import ClipFeatures
from audiotrain.data.sampler import BucketSampler, Sampler, evenly
from audiotrain.data.windows import Framing, Segment, Variant, Window, variant_of
from audiotrain.nn.conditioners import ABSENT, Conditioner, Conditions, Prompt, PromptEncoder
from audiotrain.nn.phones import Prosody
from audiotrain.text.captions import CaptionDropout, caption
from audiotrain.utils.errors import UserError

if TYPE_CHECKING:
    from audiotrain.labelling.alignments import Alignment

# A step's separate streams of random numbers.
SEGMENT_STREAM = 1
PROMPT_STREAM = 2
MODEL_STREAM = 3
SEED_LIMIT = 2**62
CONTEXT_PHONES = 6  # To either side of an aligned crop: as far as the phone encoder and the prosody predictor look.


class Batch(NamedTuple):
    """One micro-batch. Rows with the null condition come last, and `conditions` covers only the others."""

    tokens: Tensor  # [B, K, T], padded. Without a cache it is all padding, to be filled by encoding `windows`.
    windows: list[Window]
    conditions: Conditions
    scored: int  # The real tokens in the whole step, over all micro-batches and ranks.
    seed: int = 0  # For dropout inside the model.
    transcripts: Tensor | None = None  # [B, S] ids, padded with -1. They are whole even where the condition is dropped.
    prosody: Prosody | None = None  # For each phone of `conditions.text`, if the model is given its alignment.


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


@dataclass(frozen=True)
class ConditionDropout:
    """The probabilities with which training drops a prompt, or parts of it."""

    whole: float = 0.0  # Everything. That gives the null condition, which guidance needs.
    label: float = 0.0  # Each label, and the caption where a label remains, so that either can be given alone.
    caption: CaptionDropout = field(default_factory=CaptionDropout)
    length_jitter: float = 0.0  # Generation can only guess how long a transcript takes, so training's length is rough.
    features: Mapping[str, float] = field(default_factory=dict)  # Each frame conditioner's features, by its name.


def full_prompt(
    clip: Clip, names: Sequence[str], transcript: str = "", frames: int = 1, default_caption: str = ""
) -> Prompt:
    """The transcript or else the clip's caption, with those of the named labels that the clip has."""
    text = transcript or caption(clip.text_or(default_caption), clip.tags)
    return Prompt(text, {name: clip.label(name) for name in names if clip.label(name)}, frames)


@dataclass
class BatchSource:
    """Clips, and all that turns segments of them into a batch. It holds no model, so it can go to loader workers.

    A model family fills in the optional fields through its `batch_options`.
    """

    clips: Sequence[Clip]
    tokens: CachedTokens | None  # None reads the audio for every batch.
    framing: Framing
    codebooks: int
    padding_token: int
    end_tokens: int  # How many streams are scored on an end token.
    encode_prompts: PromptEncoder
    default_caption: str = ""
    features: Mapping[str, ClipFeatures] = field(default_factory=dict)
    mutes: bool = False  # Whether the null condition is a muted prompt, and not an empty one.
    transcripts: Sequence[str] | None = None  # Each clip's words in the model's symbols, in place of its caption.
    with_transcript_ids: bool = False  # Whether a batch also holds its `transcripts`, for a loss to read.
    fixed_labels: Callable[[Clip], dict[str, str]] | None = None  # Labels that every prompt has, and never drops.
    # With these, any part of a clip can be cut out with its own phones.
    alignments: Sequence["Alignment"] = ()
    phone_ids: Sequence[np.ndarray] = ()  # For each clip, an id for each of its alignment's intervals.

    @property
    def whole_clips(self) -> bool:
        """Whether clips must not be cropped. Without an alignment, a transcript is true only of a whole clip."""
        return bool(self.transcripts) and not self.alignments

    # Segments

    def usable_frames(self, clip: int, variant: Variant) -> range:
        """The frames of a variant that segments are taken from. An alignment leaves out the silence at its ends."""
        frames = self.framing.frames(variant)
        if not self.alignments:
            return range(frames)
        edges = self._phone_edges(clip, variant)
        stop = max(min(math.ceil(edges[-1]), frames), 1)
        return range(min(int(edges[0]), stop - 1), stop)

    def crop(self, usable: range, window: int, rng: np.random.Generator) -> range:
        """A random run of at most `window` frames."""
        frames = min(len(usable), window)
        last_start = len(usable) - frames
        # Aligned crops may overhang an end and are then moved inside, or a sentence's ends would hardly ever be seen.
        overhang = frames // 2 if self.alignments else 0
        first = min(max(int(rng.integers(-overhang, last_start + overhang + 1)), 0), last_start)
        return usable[first : first + frames]

    def scored(self, segments: Sequence[Segment]) -> int:
        """How many tokens of these segments the loss is over."""
        return self.codebooks * sum(segment.frames for segment in segments) + len(segments) * self.end_tokens

    # Prompts

    def full_prompt(self, segment: Segment) -> Prompt:
        """A segment's prompt with nothing dropped."""
        features = {name: of_clips(segment) for name, of_clips in self.features.items()}
        return self._completed(self._text_prompt(segment), segment, features)

    def training_prompt(self, segment: Segment, dropout: ConditionDropout, rng: np.random.Generator) -> Prompt:
        if rng.random() < dropout.whole:
            return replace(self._text_prompt(segment), muted=True) if self.mutes else Prompt()
        for of_clips in self.features.values():
            rng.random(of_clips.reader.unused_draws)
        prompt = self._partly_dropped(segment, dropout, rng)
        kept = [name for name in self.features if rng.random() >= dropout.features.get(name, 0)]
        prompt = self._completed(prompt, segment, {name: self.features[name](segment) for name in kept})
        return replace(prompt, muted=True) if self.mutes and prompt.null else prompt

    def _text_prompt(self, segment: Segment) -> Prompt:
        names = self.encode_prompts.label_names
        return full_prompt(segment.audio.clip, names, self._transcript(segment), segment.frames, self.default_caption)

    def _partly_dropped(self, segment: Segment, dropout: ConditionDropout, rng: np.random.Generator) -> Prompt:
        clip = segment.audio.clip
        names = [name for name in self.encode_prompts.label_names if clip.label(name)]
        labels = {name: clip.label(name) for name in names if rng.random() >= dropout.label}
        transcript = self._transcript(segment)
        if transcript:  # It is given whole or not at all.
            rough_frames = round(segment.frames * rng.lognormal(0, dropout.length_jitter))
            return Prompt(transcript, labels, max(1, rough_frames))
        if labels and rng.random() < dropout.label:
            return Prompt("", labels)
        return Prompt(dropout.caption(clip.text_or(self.default_caption), clip.tags, rng), labels)

    def _completed(self, prompt: Prompt, segment: Segment, features: dict[str, np.ndarray]) -> Prompt:
        if self.fixed_labels:
            prompt = replace(prompt, labels={**prompt.labels, **self.fixed_labels(segment.audio.clip)})
        return replace(prompt, features=features) if features else prompt

    def _transcript(self, segment: Segment) -> str:
        return self.transcripts[segment.clip] if self.transcripts else ""

    # Batches

    def batch(self, segments: Sequence[Segment], prompts: Sequence[Prompt], scored: int, seed: int = 0) -> Batch:
        # Rows with the null condition come last and get no context, so that they skip cross-attention.
        order = sorted(range(len(prompts)), key=lambda row: prompts[row].null)
        segments = [segments[row] for row in order]
        conditioned = [prompt for prompt in prompts if not prompt.null]

        phone_ids, prosody = self._phones(segments[: len(conditioned)]) if self.alignments else (None, None)
        conditions = self.encode_prompts(conditioned or [Prompt()], phone_ids)
        transcripts = None
        if self.with_transcript_ids:
            transcripts = self.encode_prompts.text_ids([self._transcript(segment) for segment in segments] or [""])

        # A rank with no segments still runs the model, on a row of padding, to keep in step with the other ranks.
        longest = max((segment.frames for segment in segments), default=1)
        tokens = np.full((max(len(segments), 1), self.codebooks, longest), self.padding_token, np.int64)
        windows = []
        for row, (clip, number, variant, first, frames) in enumerate(segments):
            if self.tokens is None:
                windows.append(self.framing.read(variant, first, frames))
            else:
                tokens[row, :, :frames] = self.tokens(clip, number)[:, first : first + frames]
        return Batch(torch.from_numpy(tokens), windows, conditions, scored, seed, transcripts, prosody)

    def _phones(self, segments: Sequence[Segment]) -> tuple[Tensor, Prosody]:
        """The [B, S] ids of the phones that are spoken in and around each segment, and their prosody."""
        rows = []
        for segment in segments:
            edges = self._phone_edges(segment.clip, segment.audio) - segment.first
            first, stop = np.searchsorted(edges, [0, segment.frames])
            kept = slice(max(first - 1 - CONTEXT_PHONES, 0), stop + CONTEXT_PHONES)
            semitones = self.alignments[segment.clip].semitones + 12 * math.log2(segment.audio.speed)
            columns = (self.phone_ids[segment.clip], edges[:-1], np.diff(edges), semitones)
            rows.append([torch.from_numpy(column[kept]) for column in columns])
        no_phones = [torch.tensor([ABSENT]), *torch.zeros(3, 1)]
        ids, *prosody = map(list, zip(*rows or [no_phones], strict=True))
        return pad_sequence(ids, True, ABSENT), Prosody(*(pad_sequence(values, True).float() for values in prosody))

    def _phone_edges(self, clip: int, variant: Variant) -> np.ndarray:
        """The boundaries of a clip's phones, in the variant's frames."""
        return self.alignments[clip].edges * self.framing.sample_rate / self.framing.hop / variant.speed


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
        source = self.source
        self._is_cached = source.tokens is not None
        self._variants = len(self.augmentation.speeds) if source.tokens is None else source.tokens.places.shape[1]
        self._buckets = None
        if source.whole_clips:  # They differ in length, so each batch is drawn from clips of similar length.
            frames = _frames_of(source.clips, self._variants, self._is_cached, source.framing, self.augmentation)
            self._buckets = BucketSampler(self.sampler, frames)
        self._latest_segments: dict[int, list[Segment]] = {}  # One step's, for its micro-batches to share.

    def __getitem__(self, item: int) -> Batch | UserError:
        share = self.share
        step, micro_batch = divmod(item, share.micro_batches)
        step_segments = self.segments(step)

        # The step's rows are dealt out in turn to every micro-batch of every rank.
        part = micro_batch * share.ranks + share.rank
        rows = range(part, len(step_segments), share.ranks * share.micro_batches)
        segments = [step_segments[row] for row in rows]
        seed = int(self._rng(step, MODEL_STREAM, part).integers(SEED_LIMIT))
        try:
            prompts = [self._prompt(step_segments[row], step, row) for row in rows]
            return self.source.batch(segments, prompts, self.source.scored(step_segments), seed)
        except UserError as error:
            return error  # Raised in a loader worker, it would reach the user wrapped in a traceback.

    @property
    def rows(self) -> int:
        """The most segments in one micro-batch."""
        return math.ceil(self.sampler.batch_size / (self.share.ranks * self.share.micro_batches))

    def longest(self, rows: int) -> Batch:
        """A batch of `rows` copies of the longest clean segment, to test whether it fits in memory."""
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
        """A step's global batch. Every rank works it out, so that no rank has to ask for the others' token counts."""
        if step in self._latest_segments:
            return self._latest_segments[step]
        rng = self._rng(step, SEGMENT_STREAM)
        if self._buckets:
            drawn = self._buckets(step)
        else:
            drawn = [(clip, int(rng.integers(self._variants))) for clip in self.sampler(step)]

        segments = []
        for clip, number in drawn:
            seed = int(rng.integers(SEED_LIMIT))
            variant = _drawn(self.source.clips[clip], number, self._is_cached, seed, self.augmentation)
            usable = self.source.usable_frames(clip, variant)
            crop = self.source.crop(usable, len(usable) if self._buckets else self.window, rng)
            segments.append(Segment(clip, number, variant, crop.start, len(crop)))
        self._latest_segments = {step: segments}
        return segments

    def _prompt(self, segment: Segment, step: int, row: int) -> Prompt:
        return self.source.training_prompt(segment, self.dropout, self._rng(step, PROMPT_STREAM, row))

    def _rng(self, step: int, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.sampler.seed, step, *stream])


@disk_cached
def _frames_of(
    clips: Sequence[Clip], variants: int, is_cached: bool, framing: Framing, augmentation: Augmentation
) -> np.ndarray:
    """[clips, variants]: the length of each variant."""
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
    all_segments = []
    for index, clip in enumerate(source.clips):
        clean = Variant(clip)
        usable = source.usable_frames(index, clean)
        stride = len(usable) if source.whole_clips else window
        for first in usable[::stride]:
            all_segments.append(Segment(index, 0, clean, first, min(stride, usable.stop - first)))
    all_segments = evenly(all_segments, limit)
    scored = source.scored(all_segments)
    shortest_first = sorted(all_segments, key=lambda segment: segment.frames)
    rank_segments = shortest_first[share.rank :: share.ranks]
    for start in range(0, len(rank_segments), size):
        segments = rank_segments[start : start + size]
        prompts = [source.full_prompt(segment) for segment in segments]
        yield source.batch(segments, prompts, scored)


# Batches of raw audio, for a solver that states a `sample_rate`. They are drawn and augmented as token batches are.

# Segments start at multiples of this many samples. It is prime, so they meet a model's own frames at every offset,
# and large enough to express a speed to within half a percent.
HOP = 101


class AudioBatch(NamedTuple):
    """One micro-batch. Every batch has the same number of samples: `dataset.segment_duration` at the solver's rate."""

    audio: Tensor  # [B, C, samples], float32. C is the config's `channels`. Short clips are padded with zeros.
    lengths: Tensor  # [B]: the real samples of each row. A rank that has no segment gets one row of length 0.
    scored: int  # The real samples of all channels in the whole step, over all micro-batches and ranks.
    seed: int
    clips: list[Clip]  # The clip of each real row, with its text and tags.

    @property
    def mask(self) -> Tensor:
        """[B, 1, samples]: True where the audio is real."""
        return torch.arange(self.audio.shape[2], device=self.lengths.device) < self.lengths[:, None, None]

    def to(self, device: torch.device) -> Self:
        return self._replace(audio=self.audio.to(device, non_blocking=True), lengths=self.lengths.to(device))


class AudioSource(BatchSource):
    """A `BatchSource` whose batches are `AudioBatch`es. It has no codec and no prompts."""

    def __init__(
        self, clips: Sequence[Clip], sample_rate: int, channels: int, seconds: float, augmentation: Augmentation
    ) -> None:
        no_prompts = Conditioner(1, None, {}).encode_prompts
        super().__init__(clips, None, Framing(sample_rate, HOP, 0, channels), 0, 0, 0, no_prompts)
        self.samples = max(round(seconds * sample_rate), 1)
        self.window = math.ceil(self.samples / HOP)
        self.augmentation = augmentation

    def usable_frames(self, clip: int, variant: Variant) -> range:
        """A clip that is long enough leaves out its last partial hop, so that none of its segments is padded."""
        whole_hops = self._samples_in(variant) // HOP
        return range(whole_hops if whole_hops >= self.window else self.framing.frames(variant))

    def scored(self, segments: Sequence[Segment]) -> int:
        return self.framing.channels * sum(map(self._length, segments))

    def training_prompt(self, segment: Segment, dropout: ConditionDropout, rng: np.random.Generator) -> Prompt:
        return Prompt()

    def batch(self, segments: Sequence[Segment], prompts: Sequence[Prompt], scored: int, seed: int = 0) -> Any:
        from scipy.fft import next_fast_len  # It would add a third of a second to the start of every command.

        lengths = [self._length(segment) for segment in segments] or [0]
        audio = torch.zeros(len(lengths), self.framing.channels, self.samples)
        for row, segment in enumerate(segments):
            # A change of speed takes an FFT, which is several times slower if its length has a large prime factor.
            window = self.framing.read(segment.audio, segment.first, next_fast_len(segment.frames, real=True))
            samples = self.framing.augmented([window], self.augmentation, audio.device)[0]
            audio[row, :, : lengths[row]] = samples[:, : lengths[row]]
        return AudioBatch(audio, torch.tensor(lengths), scored, seed, [segment.audio.clip for segment in segments])

    def _length(self, segment: Segment) -> int:
        return max(min(self._samples_in(segment.audio) - segment.first * HOP, segment.frames * HOP, self.samples), 1)

    def _samples_in(self, variant: Variant) -> int:
        return round(variant.clip.duration * self.framing.sample_rate / self.framing.true_speed(variant))
