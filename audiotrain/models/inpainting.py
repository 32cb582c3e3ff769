"""In-painting and variations, for any language model that has `infill`.

A span of a recording is encoded with its surroundings, and the model draws some or all of the span's frames anew. Only
the span's audio comes from the codec. The rest of the result is the recording's own samples.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from audiotrain.audio.reading import in_blocks
from audiotrain.audio.recording import Recording, converted, level_of, spooled
from audiotrain.audio.tags import TempoTags
from audiotrain.audio.writing import LIMITER_SECONDS, limited, peak_of
from audiotrain.codec.base import LOOKAHEAD, decode_stream
from audiotrain.models.base import DECODED_SECONDS, AudioLM
from audiotrain.models.generation import STREAMED_SECONDS, Chunk, GenerationOptions, MusicRequest
from audiotrain.models.loops import crossfade
from audiotrain.nn.conditioners import Prompt
from audiotrain.nn.context import Context
from audiotrain.nn.decoding import Generators, Sampling
from audiotrain.text.captions import is_tempo
from audiotrain.utils.errors import UserError

FADE_SECONDS = 0.02  # At each end of the span, and inside it.
SHORTEST_SECONDS = 0.05
END_TOLERANCE = 0.1  # Seconds by which a span may pass the recording's end, since players show rounded lengths.
SURROUNDING_SECONDS = 2.0  # On each side. New audio gets their level.
SILENT_LEVEL = 1e-4  # RMS.
MODEL_LEVELS = (0.03, 0.3)  # The RMS of usual music. A recording outside this range is encoded at the nearer end.
VARIED_SECONDS = 0.25  # A variation redraws runs of this length. The model would only restore much shorter runs.

TIME = r"((?:\d+:){0,2}(?:\d+(?:[.,]\d*)?|[.,]\d+))\s*(?:s|secs?|seconds?)?"
SPAN = re.compile(rf"{TIME}\s*(?:[-\u2010-\u2015\u2212]+|\.\.|to)\s*(?:{TIME}|end)", re.IGNORECASE)


def parse_span(span: Any) -> tuple[float, float]:
    """The start and end in seconds of "4-6", "1:04.5 - 1:06" or (4, 6). In "4-end" the end is infinite."""
    if isinstance(span, str) and (match := SPAN.fullmatch(span.strip())):
        start, end = _seconds(match[1]), _seconds(match[2]) if match[2] else math.inf
    elif isinstance(span, tuple | list) and len(span) == 2 and all(_is_number(time) and time >= 0 for time in span):
        start, end = map(float, span)
    else:
        raise UserError(f"inpaint must be one span of seconds, such as 4-6, 1:04.5-1:06 or 4-end, not {span!r}.")
    if end <= start:
        raise UserError(f"The span to inpaint starts at {start:g} s and ends at {end:g} s. Give its start first.")
    return start, end


def _seconds(time: str) -> float:
    parts = [float(part) for part in time.replace(",", ".").split(":")]
    if any(part >= 60 for part in parts[1:]):
        raise UserError(f"{time} is not a time to inpaint: a number after a colon must be under 60.")
    return sum(part * 60**place for place, part in enumerate(reversed(parts)))


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _samples_in(span: tuple[float, float], recording: Recording, path: Any) -> range:
    start, end = span
    if start >= recording.seconds or recording.seconds + END_TOLERANCE < end < math.inf:
        raise UserError(
            f"{path} lasts {recording.seconds:.2f} s, and the span to inpaint goes past its end. Give an earlier "
            "span, or START-end to reach the end."
        )
    samples = range(round(start * recording.rate), round(min(end, recording.seconds) * recording.rate))
    if len(samples) + 1 < SHORTEST_SECONDS * recording.rate:
        seconds = len(samples) / recording.rate
        raise UserError(f"That is only {seconds:.3f} s of {path}. Give at least {SHORTEST_SECONDS} s to change.")
    return samples


@dataclass(frozen=True, eq=False)
class Edit:
    """What `input`, `inpaint` and `vary` ask for. Samples and frames count from the recording's start."""

    recording: Recording
    span: range  # The samples to replace.
    vary: float | None  # The share of the span's frames to draw anew. None is in-painting, which draws all.
    frames: range  # Those that cover the span.
    tokens: Tensor  # [K, T]: the span, with up to a window of its surroundings on each side.
    first_frame: int  # Of `tokens`.
    tags: TempoTags | None  # The recording's own, which the result keeps.

    @classmethod
    def checked(cls, model: AudioLM, path: Any, inpaint: Any, vary: Any, loop: bool) -> Self:
        if not model.lm.can_infill:
            raise UserError(
                "--input, --inpaint and --vary need a masked model, from solver=magnet/mini or solver=magnet. This "
                "model is autoregressive, so it can only continue a recording, with --prompt-audio."
            )
        if not isinstance(path, str | os.PathLike):
            raise UserError(
                "--inpaint and --vary change a recording. Give its file's path as --input, not its samples."
            )
        if inpaint is None and vary is None:
            raise UserError("Say how to change --input: with a span such as --inpaint 4-6, or with --vary 0.3.")
        if vary is not None and not (_is_number(vary) and 0 <= vary <= 1):
            raise UserError(f"vary must be a number from 0 to 1, such as 0.3, not {vary!r}.")
        seconds = (0.0, math.inf) if inpaint is None else parse_span(inpaint)

        recording = Recording.read(Path(path).expanduser())
        span = _samples_in(seconds, recording, path)
        per_frame = recording.rate / model.codec.frame_rate
        frames = range(int(span.start / per_frame), math.ceil(span.stop / per_frame))
        last = min(frames.stop + model.window, math.ceil(recording.length / per_frame))
        encoded = range(max(frames.start - model.window, 0), last)
        tags = recording.tempo
        if tags and not is_tempo(tags.bpm):
            tags = None
        if loop:
            tags = (tags or TempoTags(None))._replace(loop=True)
        return cls(recording, span, vary, frames, _tokens_of(model, recording, encoded), encoded.start, tags)

    @property
    def in_tokens(self) -> slice:
        """Where the span lies in `tokens`."""
        return slice(self.frames.start - self.first_frame, self.frames.stop - self.first_frame)

    def masked_frames(self, generator: torch.Generator) -> Tensor:
        """[T] booleans. With one seed, a higher `vary` masks the same frames as a lower `vary`, and more."""
        masked = torch.zeros_like(self.tokens[0], dtype=torch.bool)
        frames = len(self.frames)
        runs = math.ceil(len(self.span) / self.recording.rate / VARIED_SECONDS)
        turns = torch.randperm(runs, generator=generator, device=masked.device)
        order = turns[torch.arange(frames, device=masked.device) * runs // frames].argsort(stable=True)
        masked[self.in_tokens][order[: frames if self.vary is None else math.ceil(self.vary * frames)]] = True
        return masked

    def target_level(self) -> np.ndarray:
        """[channels, 1]: the RMS of the surroundings, or for a variation and amid silence that of the span itself."""
        samples, start, stop = self.recording.samples, self.span.start, self.span.stop
        reach = round(SURROUNDING_SECONDS * self.recording.rate)
        around = level_of(samples[:, max(start - reach, 0) : start], samples[:, stop : stop + reach])
        return around if self.vary is None and around.max() > SILENT_LEVEL else level_of(samples[:, start:stop])


def _tokens_of(model: AudioLM, recording: Recording, frames: range) -> Tensor:
    """[K, T] tokens of a run of a recording's frames, encoded piece by piece."""
    per_frame, hop = recording.rate / model.codec.frame_rate, model.codec.hop
    own = recording.samples[:, round(frames.start * per_frame) : round(frames.stop * per_frame)]
    level = float(level_of(own).mean())
    gain = np.clip(level, *MODEL_LEVELS) / level if level > SILENT_LEVEL else 1
    samples = spooled(converted(in_blocks(own), recording.rate, model.sample_rate, model.channels), model.channels)

    pieces = []
    piece_frames = model.frames(DECODED_SECONDS)
    for first in range(0, len(frames), piece_frames):
        before = min(first, model.codec.context)
        wanted = before + min(piece_frames + model.codec.context, len(frames) - first)
        piece = gain * _excerpt(samples, (first - before) * hop, wanted * hop)
        pieces.append(model.to_tokens(_squeezed(piece))[:, before : before + piece_frames])
    return torch.cat(pieces, 1)


def _excerpt(samples: np.ndarray, start: int, length: int) -> np.ndarray:
    """[channels, length], with silence past the end."""
    excerpt = samples[:, start : start + length]
    return np.pad(excerpt, ((0, 0), (0, length - excerpt.shape[1])))


def _squeezed(samples: np.ndarray) -> np.ndarray:
    return samples[0] if len(samples) == 1 else samples


def infilled(
    model: AudioLM,
    edit: Edit,
    context_from: Callable[[int], Context | None],
    sampling: Sampling,
    generator: Generators,
) -> Iterator[Tensor]:
    """The span's new [B, K, N] tokens. `context_from` gives the context of a window that starts at a frame.

    The span is made in stretches of at most half a window, each in the middle of its window. What the model draws
    after a stretch is drawn again with the next stretch.
    """
    generators = generator if isinstance(generator, list) else [generator]
    tokens = edit.tokens.repeat(len(generators), 1, 1)
    # Each codebook refines the codebooks before it, so a frame is masked in all of them or in none.
    masked = torch.stack([edit.masked_frames(one) for one in generators])[:, None].repeat(1, tokens.shape[1], 1)
    stretches = math.ceil(len(edit.frames) / max(model.window // 2, 1))
    edges = np.linspace(edit.in_tokens.start, edit.in_tokens.stop, stretches + 1).round().astype(int).tolist()
    for start, stop in pairwise(edges):
        first = max(min((start + stop - model.window) // 2, tokens.shape[2] - model.window), 0)
        window = slice(first, first + model.window)
        if masked.any():
            known, unknown = tokens[..., window], masked[..., window]
            with torch.no_grad():
                drawn = model.lm.infill(
                    known.clone(), unknown.clone(), context_from(edit.first_frame + first), sampling, generator
                )
            _check_drawn(model, drawn, known)
            tokens[..., start:stop] = drawn.where(unknown, known)[..., start - first : stop - first]
            masked[..., start:stop] = False
        yield tokens[..., start:stop]


def _check_drawn(model: AudioLM, drawn: Any, given: Tensor) -> None:
    has_form = isinstance(drawn, Tensor) and (drawn.shape, drawn.dtype) == (given.shape, given.dtype)
    if not has_form or ((drawn < 0) | (drawn >= model.lm.codebook_size)).any():
        raise UserError(
            f"{model.lm.built_class.__name__}.infill must return int64 tokens from 0 to {model.lm.codebook_size - 1}, "
            f"in the shape that it was given, here {list(given.shape)}."
        )


class EditRequest(MusicRequest):
    """Its tokens are the span's, and its audio is the whole recording. It can be read only once it is finished."""

    keeps_level = True

    def __init__(self, model: AudioLM, prompt: Prompt, options: GenerationOptions, seed: int, edit: Edit) -> None:
        super().__init__(model, prompt, options, seed)
        self.edit = edit
        self.tags = edit.tags
        self.sample_rate, self.subtype = edit.recording.rate, edit.recording.subtype
        self.channels = len(edit.recording.samples)
        self._is_read = False

    @property
    def batch_key(self) -> Hashable:
        return super().batch_key, self.edit

    def read(self, seconds: float = STREAMED_SECONDS) -> Iterator[Chunk]:
        if not self.finished or self._is_read:
            return
        self._is_read = True
        own, span, tokens = self.edit.recording.samples, self.edit.span, self.tokens()
        new = None if self.edit.vary == 0 else _Patch(self.edit, self._new_audio(tokens))
        frames = self.model.frames(seconds)
        per_frame = self.sample_rate / self.model.codec.frame_rate
        for frame in range(0, math.ceil(own.shape[1] / per_frame), frames):
            start = round(frame * per_frame)
            samples = own[:, start : round((frame + frames) * per_frame)].copy()
            changed = range(max(start, span.start), min(start + samples.shape[1], span.stop))
            if new and changed:
                samples[:, changed.start - start : changed.stop - start] = new.between(changed.start, changed.stop)
            first, last = (max(edge - self.edit.frames.start, 0) for edge in (frame, frame + frames))
            yield Chunk(_squeezed(samples), tokens[:, first:last])

    def _new_audio(self, tokens: Tensor) -> np.ndarray:
        """[channels, samples]: the span at the recording's rate, decoded along with the frames next to it."""
        model, edit, span = self.model, self.edit, self.edit.in_tokens
        before = edit.tokens[:, : span.start][:, -max(model.codec.context, LOOKAHEAD) :]
        runs = [before, tokens, edit.tokens[:, span.stop : span.stop + LOOKAHEAD]]
        blocks = (samples for _, samples in decode_stream(model.codec, runs, model.frames(DECODED_SECONDS)))
        samples = spooled(converted(blocks, model.sample_rate, self.sample_rate, self.channels), self.channels)
        start = round((edit.frames.start - before.shape[1]) * self.sample_rate / model.codec.frame_rate)
        return samples[:, edit.span.start - start : edit.span.stop - start]


class _Patch:
    """A span's new audio at the recording's level, with a crossfade wherever it meets the recording's own samples."""

    def __init__(self, edit: Edit, samples: np.ndarray) -> None:
        self._edit = edit
        self._samples = samples
        target = edit.target_level()
        is_silent = edit.vary is None and target.max() <= SILENT_LEVEL  # Then the model's own level is all there is.
        self._gain = np.ones(1) if is_silent else target / level_of(samples).clip(min=SILENT_LEVEL)
        self._full_scale = max(1, *map(peak_of, in_blocks(edit.recording.samples)))  # Floats may pass 1.

        own, span = edit.recording.samples, edit.span
        length = round(FADE_SECONDS * edit.recording.rate)
        self._fades = {}  # By their first sample.
        is_loop = edit.tags and edit.tags.loop  # Its own first and last samples keep its seam.
        if span.start or is_loop:
            head = range(span.start, span.start + length)
            self._fades[head.start] = crossfade(own[:, head], self._levelled(head.start, head.stop))
        if span.stop < edit.recording.length or is_loop:
            tail = range(span.stop - length, span.stop)
            self._fades[tail.start] = crossfade(self._levelled(tail.start, tail.stop), own[:, tail])

    def between(self, start: int, stop: int) -> np.ndarray:
        samples = self._levelled(start, stop)
        for first, fade in self._fades.items():
            shared = np.arange(max(start, first), min(stop, first + fade.shape[1]))
            samples[:, shared - start] = fade[:, shared - first]
        return samples

    def _levelled(self, start: int, stop: int) -> np.ndarray:
        """A limiter lowers the peaks. It sees past both ends, so that neighbouring runs of samples join exactly."""
        rate, offset = self._edit.recording.rate, start - self._edit.span.start
        margin = round(2 * LIMITER_SECONDS * rate)
        before = min(margin, offset)
        samples = _excerpt(self._samples, offset - before, before + stop - start + margin) * self._gain
        levelled = np.stack([limited(channel / self._full_scale, rate) for channel in samples]) * self._full_scale
        return levelled[:, before : before + stop - start]
