"""The generation engine: a `GenerationRequest` goes in, and `Chunk`s of tokens and samples come out.

A model family supplies three methods, and every way of generating is built on them:

1. `check_options` turns a caller's keyword arguments into `GenerationOptions`.
2. `make_request` plans a text as `TextChunk`s, each of which the language model decodes as one row of a batch.
3. `decode_batch` decodes some rows, which may come from one request or from several.

`decode` and `perform` choose the rows for each batch and hand the new tokens to their requests. A request keeps its
tokens until `read` turns them into audio. Every row has its own random generator, so apart from rounding a request's
tokens do not depend on how its rows are batched.
"""

from __future__ import annotations

import math
import secrets
import sys
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from audiotrain import audio
from audiotrain.audio.tags import TempoTags
from audiotrain.audio.writing import USUAL_SUBTYPE, levelled, limited
from audiotrain.codec.base import LOOKAHEAD, ChunkDecoder, fade_from
from audiotrain.models.timing import Timing
from audiotrain.nn.conditioners import Prompt
from audiotrain.nn.decoding import Sampling, whole_number
from audiotrain.utils import console
from audiotrain.utils.errors import UserError

if TYPE_CHECKING:
    from audiotrain.models.base import AudioLM
    from audiotrain.models.inpainting import Edit
    from audiotrain.models.tts import TTSModel

SEEDS = 2**63
TYPEABLE_SEEDS = 1_000_000  # A seed that is drawn and shown to the user is below this.
SEED_STRIDE = 0x9E3779B97F4A7C15  # Between a text's chunks, so that requests with consecutive seeds share no numbers.
STREAMED_SECONDS = 1.0  # The default length of a chunk of streamed music.
FADE_SAMPLES = 320
EARLY_GROWTH = 3  # How many times as long an unfinished first sentence must have become, to be decoded again.


class Chunk(NamedTuple):
    """A part of a stream."""

    samples: np.ndarray  # Float32 [samples], or [2, samples] in stereo, at the request's `sample_rate`.
    tokens: Tensor  # [K, T]
    pause_samples: int = 0  # Speech: how many of the first samples are a pause, which has no tokens.
    sentences: tuple[str, ...] = ()  # Speech: the written sentences that begin in this chunk.


@dataclass(frozen=True, eq=False)
class GenerationOptions:
    """The options of `generate`, checked, with any files read. The requests for a list of texts share them."""

    sampling: Sampling
    prefix: Tensor  # [K, P]: the tokens to continue, which are left out of the result. P may be 0.
    frames: int = sys.maxsize  # The length of music, or the most that speech may take.
    labels: Mapping[str, str] = field(default_factory=dict)  # Also the text of each conditioner that reads a column.
    features: Mapping[str, np.ndarray] = field(default_factory=dict)  # [steps, dim], for each frame conditioner.
    feature_frames: Mapping[str, int] = field(default_factory=dict)  # How long each of those lasts.
    lead_in: Mapping[str, np.ndarray] = field(default_factory=dict)  # The prefix's features, where they are known.
    timing: Timing = field(default_factory=Timing)  # Only for music.
    edit: Edit | None = None  # Only for music: the recording to change.

    # Only for speech.
    prefix_symbols: str = ""  # What the prefix says, and then a space.
    lexicon: Mapping[str, str] = field(default_factory=dict)  # Added to the voice's own.
    speed: float = 1.0
    pitch: float = 0.0
    markup: bool = True


class TextChunk(NamedTuple):
    """A part of a text that is decoded as one row. Music has one for the whole text."""

    prompt: Prompt  # For speech, its symbols and planned frames both count those of the prefix.
    pause: float = 0.0  # The silence before it, in seconds.
    sentences: tuple[str, ...] = ()  # The written sentences that begin in it.
    pause_after: float = 0.0  # Only the last chunk of a text has one.
    decibels: np.ndarray | None = None  # Once it is decoded: a gain for each frame.


class DecodedFrames(NamedTuple):
    """What `decode_batch` yields. A method that decodes in one go yields once."""

    tokens: Tensor  # [B, K, N]: the next frames of every row. Those past a row's length are ignored.
    lengths: Sequence[int]  # How many frames each row has in all.


@dataclass(eq=False)
class Row:
    """A `TextChunk` that is being decoded."""

    chunk: TextChunk
    seed: int
    is_complete: bool = False
    runs: list[Tensor] = field(default_factory=list)  # For speech, its [K, N] tokens so far.


class GenerationRequest(ABC):
    """One text on its way to audio. `AudioLM.take` makes it.

    `plan` may be lazy, as a book's is. `size` and `progress` are in frames for music, and in letters for speech.
    """

    tags: TempoTags | None = None  # What a file of this audio should say of its tempo.
    keeps_level = False  # Whether the audio has a user's own level, which loudness normalisation must not change.
    subtype = USUAL_SUBTYPE  # How a lossless file should store the samples, by libsndfile's name.

    def __init__(
        self, model: AudioLM, plan: Iterable[TextChunk], options: GenerationOptions, seed: int, size: int
    ) -> None:
        self.model = model
        self.sample_rate = model.sample_rate  # An edited recording keeps its own rate and channels.
        self.channels = model.channels
        self.options = options
        self.seed = seed
        self.size = size
        self.progress = 0
        self._plan = iter(plan)
        self._next_chunk = next(self._plan, None)
        self._rows_started = 0
        self._rows: deque[Row] = deque()  # Those in progress, in order.

    @property
    def finished(self) -> bool:
        """Whether all the tokens are decoded."""
        return self._next_chunk is None and not self._rows

    @property
    def batch_key(self) -> Hashable:
        """Requests to one model with equal keys can be decoded in one batch."""
        prefix = self.options.prefix
        return self.options.sampling, id(prefix) if prefix.shape[1] else None

    def pop_chunk(self) -> TextChunk | None:
        """Take the next chunk out of the plan, if one is left."""
        chunk = self._next_chunk
        if chunk:
            self._next_chunk = next(self._plan, None)
        return chunk

    def start_rows(self, limit: int) -> list[Row]:
        """Take up to `limit` more chunks from the plan."""
        if self._rows:
            raise UserError("This request was left in the middle of a batch and cannot go on. Make a new one.")
        rows: list[Row] = []
        while len(rows) < limit and (chunk := self.pop_chunk()):
            rows.append(Row(chunk, (self.seed + SEED_STRIDE * self._rows_started) % SEEDS))
            self._rows_started += 1
        self._rows.extend(rows)
        return rows

    @abstractmethod
    def add(self, row: Row, tokens: Tensor) -> None:
        """Keep a row's next [K, N] tokens. `row.is_complete` says whether they are its last."""

    @abstractmethod
    def tokens(self) -> Tensor:
        """All the [K, T] tokens of a finished request that has not been read."""

    @abstractmethod
    def read(self, seconds: float = STREAMED_SECONDS) -> Iterator[Chunk]:
        """The chunks that are ready and not yet read: `seconds` of music at a time, or speech as it was planned."""

    def read_samples(self) -> np.ndarray:
        """All the audio that can be heard by now and is not yet read. It may be empty."""
        return np.concatenate([audio.silence(0, self.channels), *(chunk.samples for chunk in self.read())], -1)


class MusicRequest(GenerationRequest):
    """One row of `options.frames` frames, whose audio can be read while it is decoded."""

    def __init__(
        self, model: AudioLM, prompt: Prompt, options: GenerationOptions, seed: int, samples: int = sys.maxsize
    ) -> None:
        """`samples` ends the audio inside its last frame."""
        super().__init__(model, [TextChunk(prompt)], options, seed, size=options.frames)
        self._samples_left = samples
        self._decoder = ChunkDecoder(model.codec)
        self._feature_names = frozenset(prompt.features)

    @property
    def batch_key(self) -> Hashable:
        lead_in = tuple(features.tobytes() for features in self.options.lead_in.values())
        return super().batch_key, self.options.frames, self._feature_names, lead_in

    def add(self, row: Row, tokens: Tensor) -> None:
        self._decoder.add(tokens)
        self.progress += tokens.shape[1]
        if row.is_complete:
            self._rows.clear()

    def tokens(self) -> Tensor:
        return self._decoder.pending_tokens()

    def read(self, seconds: float = STREAMED_SECONDS) -> Iterator[Chunk]:
        for tokens, samples in self._decoder.read(self.model.frames(seconds), is_end=self.finished):
            kept = samples[..., : self._samples_left]
            self._samples_left -= kept.shape[-1]
            yield Chunk(kept, tokens)


class SpeechRequest(GenerationRequest):
    """A row for each chunk of a text. Rows may end in any order, and are read in the text's."""

    model: TTSModel
    loudness: float | None = None  # If set, each chunk is brought to these LUFS, before any directed change of volume.

    def __init__(
        self, model: TTSModel, plan: Iterable[TextChunk], options: GenerationOptions, seed: int, size: int
    ) -> None:
        super().__init__(model, plan, options, seed, size)
        self._ready: deque[tuple[TextChunk, Tensor]] = deque()
        self._frames_left = options.frames
        self._frames_heard = 0  # Of the first chunk, before it was complete.
        self._overlap = audio.silence(0)  # The samples after those, to fade from.

    def add(self, row: Row, tokens: Tensor) -> None:
        row.runs.append(tokens)
        while self._rows and self._rows[0].is_complete:
            first = self._rows.popleft()
            self._finish_chunk(first.chunk, torch.cat(first.runs, 1))

    def tokens(self) -> Tensor:
        return torch.cat([tokens for _, tokens in self._ready], 1)

    def read(self, seconds: float = STREAMED_SECONDS) -> Iterator[Chunk]:
        while self._ready:
            chunk, tokens = self._ready.popleft()
            samples = self._unheard_samples(chunk, tokens, tokens.shape[1]) if tokens.shape[1] else audio.silence(0)
            self._frames_heard = 0
            pause = round(chunk.pause * self.model.sample_rate)
            yield Chunk(np.pad(samples, (pause, 0)), tokens, pause, chunk.sentences)

    def read_samples(self) -> np.ndarray:
        """A listener waits only for the first chunk, so that one is also read before it is complete."""
        if self._rows_started > 1 or not self._rows or not self._rows[0].runs:
            return super().read_samples()
        first = self._rows[0]
        chunk, tokens = self.model.postprocess(first.chunk, torch.cat(first.runs, 1))[0]
        frames = min(tokens.shape[1], self._frames_left) - LOOKAHEAD
        # The chunk is decoded from its start each time to keep its phase, so this must not happen often.
        if frames <= EARLY_GROWTH * self._frames_heard or chunk.pause:
            return audio.silence(0)
        return self._unheard_samples(chunk, tokens, frames)

    def _finish_chunk(self, chunk: TextChunk, tokens: Tensor) -> None:
        """Make a decoded chunk ready to read, as far as it fits into the duration with its pause."""
        self.model.warn_if_unended(chunk.prompt, self.options, tokens)
        self.progress += sum(map(count_letters, chunk.sentences))
        parts = self.model.postprocess(chunk, tokens)
        if chunk.pause_after:
            parts.append((TextChunk(chunk.prompt, chunk.pause_after), tokens[:, :0]))
        for part, part_tokens in parts:
            room = self._frames_left - math.ceil(part.pause * self.model.codec.frame_rate)
            if room <= 0 and self._frames_left == self.options.frames:  # An opening pause fills the duration.
                silence = TextChunk(part.prompt, self._frames_left / self.model.codec.frame_rate, part.sentences)
                self._ready.append((silence, part_tokens[:, :0]))
            self._frames_left = room - part_tokens.shape[1]
            if room > 0:
                self._ready.append((part, part_tokens[:, :room]))
        if self._frames_left < 0:
            console.warn("the speech reached the length cap that duration sets, so its end is cut off.")
            self._next_chunk = None
            self._rows.clear()

    def _unheard_samples(self, chunk: TextChunk, tokens: Tensor, frames: int) -> np.ndarray:
        """The audio of a chunk's tokens, from where the listener is up to `frames`."""
        whole = self.model.to_audio(tokens)
        if self.loudness is not None:
            whole = levelled(whole, self.model.sample_rate, self.loudness)
        if chunk.decibels is not None and chunk.decibels.any():
            times = np.arange(len(whole)) / self.model.codec.hop - 0.5
            gains = np.interp(times, np.arange(len(chunk.decibels)), 10 ** (chunk.decibels / 20))
            whole = limited(whole * gains.astype(np.float32), self.model.sample_rate)
        end = frames * self.model.codec.hop
        samples = whole[self._frames_heard * self.model.codec.hop : end]
        fade_from(self._overlap[: len(samples)], samples)
        self._overlap = whole[end : end + FADE_SAMPLES]
        self._frames_heard = frames
        return samples


Batch = list[tuple[GenerationRequest, Row]]


def decode(requests: Sequence[GenerationRequest], batch_size: int, first_alone: bool = False) -> Iterator[None]:
    """Decode one model's requests to their end, in order and `batch_size` rows at a time. Yields after each step.

    With `first_alone` the first row is a batch of its own, so that a stream starts as soon as it can.
    """
    limit = 1 if first_alone else batch_size
    while requests := [request for request in requests if not request.finished]:
        key = requests[0].batch_key
        batch: Batch = []
        for request in requests:
            if len(batch) < limit and request.batch_key == key:
                batch += [(request, row) for row in request.start_rows(limit - len(batch))]
        for _ in _decode_batch(batch):
            yield
        limit = batch_size


def finish(requests: Sequence[GenerationRequest], batch_size: int, first_alone: bool = False) -> None:
    """`decode` with a progress bar. The requests are then ready for `read` or `tokens`."""
    shown = 0
    with console.progress("Generating", sum(request.size for request in requests)) as advance:
        for _ in decode(requests, batch_size, first_alone):
            progress = sum(request.progress for request in requests)
            if progress > shown:
                advance(progress - shown)
                shown = progress


def stream(
    request: GenerationRequest, batch_size: int, first_alone: bool, seconds: float = STREAMED_SECONDS
) -> Iterator[Chunk]:
    """A request's chunks as they are decoded, in constant memory."""
    for _ in decode([request], batch_size, first_alone):
        yield from request.read(seconds)


def perform(requests: Sequence[GenerationRequest]) -> Iterator[tuple[GenerationRequest, np.ndarray]]:
    """Decode the next row of each request, and yield a request with its new samples, which may be none.

    Little work lies between two items, so a caller can stop or turn to other work at any of them.
    """
    batches: dict[Hashable, Batch] = defaultdict(list)
    for request in requests:
        batches[request.batch_key] += [(request, row) for row in request.start_rows(1)]
    for batch in filter(None, batches.values()):
        for advanced in _decode_batch(batch):
            for request in advanced:
                yield request, request.read_samples()


def _decode_batch(batch: Batch) -> Iterator[list[GenerationRequest]]:
    """Give the rows' tokens to their requests. After each step, yield the requests that got some."""
    model, options = batch[0][0].model, batch[0][0].options
    generators = [torch.Generator(model.device).manual_seed(row.seed) for _, row in batch]
    prompts = [row.chunk.prompt for _, row in batch]
    frames_done = 0
    for tokens, lengths in model.decode_batch(prompts, options, generators if len(batch) > 1 else generators[0]):
        advanced = []
        for (request, row), row_tokens, length in zip(batch, tokens, lengths, strict=True):
            if not row.is_complete:
                frames_left = length - frames_done
                row.is_complete = frames_left <= tokens.shape[2]
                request.add(row, row_tokens[:, :frames_left] if row.is_complete else row_tokens)
                advanced.append(request)
        frames_done += tokens.shape[2]
        yield advanced


def seeds_for(texts: int, seed: Any) -> list[int]:
    """A seed for each text: those of a list, or `seed` and the numbers after it. None draws a new seed."""
    if isinstance(seed, list):
        if len(seed) != texts:
            raise UserError(f"There are {len(seed)} seeds for {texts} texts. Give one seed, or one for each.")
        return [seeds_for(1, one)[0] for one in seed]
    first = secrets.randbelow(SEEDS) if seed is None else whole_number("seed", seed)
    return list(range(first, first + texts))


def typeable_seed(seed: int | None) -> int:
    """`seed`, or for None a new one that is short enough to type again."""
    return secrets.randbelow(TYPEABLE_SEEDS) if seed is None else seed


def count_letters(text: str) -> int:
    return sum(map(str.isalnum, text))
