"""Sampling tokens, and the autoregressive decoding loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional as F

from audiotrain.nn.context import Context
from audiotrain.nn.fast_decoding import GraphStep, suits_cpu_step
from audiotrain.utils import console
from audiotrain.utils.errors import UserError

if TYPE_CHECKING:
    from audiotrain.nn.lm import LanguageModel

Generators = torch.Generator | list[torch.Generator]  # One for the whole batch, or one for each of its rows.

MAX_GUIDANCE = 1000
MIN_TEMPERATURE = 1e-6  # Below it, as at 0, the likeliest token is taken.
UNDECIDED = -1
PROBED_STEPS = 4  # The cached steps that are compared with a whole pass, for a model with custom classes.
# How far two ways of computing logits may differ by rounding, as a share of the logits' size.
FLOAT32_TOLERANCE = 1e-4
LOW_PRECISION_TOLERANCE = 3e-2


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. A model stores the first four values as its defaults."""

    temperature: float = 1.0  # 0 always takes the likeliest token.
    top_k: int = 250  # 0 keeps all.
    top_p: float = 0.0  # 0 keeps all.
    guidance: float = 3.0  # Classifier-free guidance. 1 is none.
    held_frames: int = 0  # A low temperature does not favour the tokens that a stream has had in so many last frames.
    min_frames: tuple[float, ...] = ()  # With an end token: the frames that each row must have before it may end.
    max_frames: tuple[int, ...] = ()  # Each row is padded after so many frames, and so ends as it would alone.

    def __post_init__(self) -> None:
        for name in ("temperature", "top_k", "guidance"):
            value = getattr(self, name)
            if not _is_finite(value) or value < 0:
                raise UserError(f"{name} must be 0 or more, not {value}.")
        if not _is_finite(self.top_p) or not 0 <= self.top_p <= 1:
            raise UserError(f"top_p must be from 0 to 1, not {self.top_p}.")
        if self.guidance > MAX_GUIDANCE:
            raise UserError(f"guidance must be at most {MAX_GUIDANCE}, not {self.guidance}. Around 3 is usual.")
        object.__setattr__(self, "top_k", whole_number("top_k", self.top_k))


def whole_number(name: str, value: Any) -> int:
    """The value as an int. A float such as 5.0 is accepted."""
    if not _is_finite(value) or value != int(value):
        raise UserError(f"{name} must be a whole number, not {value!r}.")
    return int(value)


def sample(logits: Tensor, sampling: Sampling, generator: Generators, held: Tensor | None = None) -> Tensor:
    """Draw one token from each row of [..., size]. A temperature below 1 does not favour the `held` ones, [..., N]."""
    if sampling.temperature < MIN_TEMPERATURE:
        return logits.argmax(-1)
    size = logits.shape[-1]
    top_k = min(sampling.top_k, size) if sampling.top_k else size
    top_logits, top_tokens = logits.topk(top_k)
    probabilities = ((top_logits - top_logits[..., :1]) / sampling.temperature).softmax(-1)
    if sampling.top_p:
        in_nucleus = probabilities.cumsum(-1) - probabilities < sampling.top_p
        probabilities = probabilities * in_nucleus
    if held is not None and sampling.temperature < 1:
        own_probabilities = (top_logits - logits.logsumexp(-1, keepdim=True)).exp()
        is_held = (top_tokens[..., None] == held[..., None, :]).any(-1)
        probabilities = _keep_probability_of_held(probabilities, own_probabilities, is_held)
    cumulative = probabilities.cumsum(-1)

    # One random number a row, where `multinomial` draws one a token and waits for the GPU to check them.
    threshold = uniform([*logits.shape[:-1], 1], generator, logits.device) * cumulative[..., -1:]
    ranks = (cumulative < threshold).sum(-1, keepdim=True)
    return top_tokens.gather(-1, ranks)[..., 0]


def uniform(shape: Sequence[int], generator: Generators, device: torch.device) -> Tensor:
    """Random numbers from 0 to below 1. With a list of generators, each row is drawn from its own."""
    if isinstance(generator, list):
        return torch.stack([torch.rand(shape[1:], generator=one, device=device) for one in generator])
    return torch.rand(shape, generator=generator, device=device)


def _keep_probability_of_held(sharpened: Tensor, own: Tensor, is_held: Tensor) -> Tensor:
    """Rescale so that the held tokens together have the model's own probability. Temperature acts within each group.

    In music the likeliest token is nearly always the previous one again. Favouring it at every frame stretches each
    note, and a model that has heard one note for long expects more of it, so the music drones.
    """
    holding = (own * is_held).sum(-1, keepdim=True)
    return _summing_to(holding, sharpened * is_held) + _summing_to(1 - holding, sharpened * ~is_held)


def _summing_to(total: Tensor, weights: Tensor) -> Tensor:
    return total * (weights / weights.sum(-1, keepdim=True).clamp(min=torch.finfo(weights.dtype).tiny))


def _is_finite(value: Any) -> bool:
    return isinstance(value, Integral) or (isinstance(value, Real) and math.isfinite(value))


def next_frames(
    lm: LanguageModel, prefix: Tensor, frames: int, context: Context | None, sampling: Sampling, generator: Generators
) -> Iterator[Tensor]:
    """The frames of `lm.generate`, one by one as [B, K, 1]. Those of a user's own method are checked."""
    if not lm.overrides("generate"):
        return iter(lm.generate(prefix, frames, context, sampling, generator))
    return _checked_frames(lm, prefix, frames, context, sampling, generator)


@torch.no_grad()
def _checked_frames(lm: LanguageModel, prefix: Tensor, frames: int, *arguments: Any) -> Iterator[Tensor]:
    method = f"{lm.built_class.__name__}.generate"
    runs = lm.generate(prefix, frames, *arguments)
    made = 0
    for run in [runs] if isinstance(runs, Tensor) else runs:
        if not isinstance(run, Tensor) or run.ndim != 3 or run.shape[:2] != prefix.shape[:2] or run.dtype != torch.long:
            found = f"{run.dtype} {list(run.shape)}" if isinstance(run, Tensor) else f"a {type(run).__name__}"
            raise UserError(f"{method} must yield int64 tokens of the shape [B, K, frames], and it gave {found}.")
        if ((run < 0) | (run >= lm.codebook_size + lm.end_token)).any():
            raise UserError(f"{method} gave a token that the codec lacks: its codes are 0 to {lm.codebook_size - 1}.")
        made += run.shape[2]
        if made > frames:
            break
        yield from run.split(1, 2)
    if made != frames and not (lm.end_token and 0 < made < frames):
        raise UserError(f"{method} was asked for {frames} frames and gave {made}. Yield only the new frames.")


def continue_tokens(lm: LanguageModel, prefix: Tensor, frames: int, *arguments: Any) -> Tensor:
    """All of `next_frames`, padded to [B, K, frames]."""
    tokens = torch.cat(list(next_frames(lm, prefix, frames, *arguments)), 2)
    return F.pad(tokens, (0, frames - tokens.shape[2]), value=lm.padding_token)


@torch.no_grad()
def decode_autoregressively(
    lm: LanguageModel, prefix: Tensor, frames: int, context: Context | None, sampling: Sampling, generator: Generators
) -> Iterator[Tensor]:
    """Extend [B, K, P] tokens step by step, and yield each new frame as [B, K, 1] once all its streams are drawn."""
    pattern = lm.delay_pattern
    sequence = _DelayedSequence(lm, prefix, frames, sampling.max_frames)
    is_stock = lm.is_stock
    stepper = Stepper(lm, context, sequence.length) if is_stock else CustomStepper(lm, context, sequence.length)
    guidance = 1 if context is None else sampling.guidance
    min_frames = torch.tensor(sampling.min_frames).to(prefix.device) if sampling.min_frames else None
    # On a CPU, inference mode starts each operation sooner. On a GPU it would stop autocast from keeping its casts.
    stepping = torch.inference_mode if is_stock and lm.fast and prefix.is_cpu else nullcontext

    for steps_taken in range(frames + pattern.max_delay):
        with stepping():
            logits = stepper.guided_logits(sequence.unread(), guidance)
            if lm.end_token:
                _restrict_ending(lm, logits, steps_taken - pattern.min_delay, min_frames)
            held = sequence.latest(sampling.held_frames) if sampling.held_frames else None
            sequence.append(sample(logits, sampling, generator, held))

        if steps_taken >= pattern.max_delay:
            frame = sequence.last_whole_frame()
            if lm.end_token and bool((frame == lm.padding_token).all()):
                return
            yield frame


class Stepper:
    """Runs a model of stock classes on a key-value cache with room for `capacity` steps of tokens.

    With `lm.fast`, the steps after the first bypass the modules and their hooks where a faster way applies.
    """

    def __init__(self, lm: LanguageModel, context: Context | None, capacity: int) -> None:
        self._lm = lm
        self._context = context
        self._cache = lm.transformer.new_cache(capacity + (0 if context is None else context.prefix_length))
        self._heads: Callable[[Tensor], Tensor] = lm.heads
        self._fast_step: Callable[[Tensor], Tensor] | None = None
        self._awaits_fast_step = lm.fast

    def __call__(self, tokens: Tensor) -> Tensor:
        """The [B, K, T] tokens that are new since the last call, to the [B, D] states of the last of them."""
        if self._awaits_fast_step and self._cache[0].length:
            self._awaits_fast_step = False
            if tokens.is_cuda:
                self._fast_step = GraphStep(self._lm, self._context, self._cache, tokens)
            elif suits_cpu_step(self._lm):
                from audiotrain.nn.cpu_step import CpuStep

                self._fast_step = CpuStep(self._lm, self._context, self._cache, len(tokens))
                self._heads = self._fast_step.heads
        if self._fast_step:
            return self._fast_step(tokens)
        return self._lm.states(tokens, self._context, self._cache)[:, -1]

    def guided_logits(self, tokens: Tensor, guidance: float) -> Tensor:
        """Float32 [B, K, V] logits for the step after the new tokens."""
        # The heads are linear, so guiding the states is the same as guiding the logits, at half the heads' cost.
        states = _guided(self, tokens, guidance)  # First, since the step may replace `_heads`.
        return self._lm.scores(self._heads(states)).float()


class CustomStepper:
    """As `Stepper`, for a model with a user's classes. Every step calls the model's own `forward`.

    It uses a key-value cache only if that gives the same logits as a whole pass. Otherwise each step is a whole pass.
    """

    def __init__(self, lm: LanguageModel, context: Context | None, capacity: int) -> None:
        self._lm = lm
        self._context = context
        self._cache = None
        self._tokens: list[Tensor] = []  # All so far, if there is no cache.
        if _cache_equals_whole_pass(lm, context, capacity):
            self._cache = lm.transformer.new_cache(capacity + (0 if context is None else context.prefix_length))
        else:
            names = " or ".join(spec.cls.__name__ for spec in lm.custom_classes().values())
            console.warn_once(
                f"{names} gives other results with the key-value cache than in a whole pass, so each step recomputes "
                "the whole sequence. That is correct but slow. help(audiotrain.nn.Attention) says how to use the cache."
            )

    def guided_logits(self, tokens: Tensor, guidance: float) -> Tensor:
        return _guided(self._logits, tokens, guidance)

    def _logits(self, tokens: Tensor) -> Tensor:
        if self._cache is not None:
            return self._lm(tokens, self._context, self._cache)[:, -1].float()
        self._tokens.append(tokens)
        return self._lm(torch.cat(self._tokens, 2), self._context)[:, -1].float()


def _guided(step: Callable[[Tensor], Tensor], tokens: Tensor, guidance: float) -> Tensor:
    """A step's result under classifier-free guidance."""
    if guidance == 1:
        return step(tokens)
    # The copies lie past the context's rows, so they have the null condition.
    conditioned, null = step(torch.cat([tokens, tokens])).chunk(2)
    return torch.lerp(null, conditioned, guidance)


def _cache_equals_whole_pass(lm: LanguageModel, context: Context | None, steps: int) -> bool:
    """Compare the two on one random row. It is as long as the real sequence, so a mistaken window or offset shows."""
    context = None if context is None else context.first_row()
    tokens = _random_tokens(lm, 1, steps)
    first_probed = max(steps - PROBED_STEPS, 1)
    expected = lm(tokens, context)[:, first_probed - 1 :]
    cache = lm.transformer.new_cache(steps + (0 if context is None else context.prefix_length))
    try:
        runs = tokens.tensor_split(list(range(first_probed, steps)), 2)
        found = torch.stack([lm(run, context, cache)[:, -1] for run in runs], 1)
    except (RuntimeError, ValueError, IndexError, TypeError):  # Its shapes or its signature assume a whole sequence.
        return False
    return _agree(lm, found, expected)


@torch.no_grad()
def sees_the_future(lm: LanguageModel, steps: int = 24) -> bool:
    """Whether changing later tokens changes earlier states, as it must not. The model must be in evaluation mode."""
    tokens, others = _random_tokens(lm, 2, steps).chunk(2)
    kept = steps // 2 + 1  # An odd number, so that attention within blocks of steps is cut inside a block.
    changed = torch.cat([tokens[..., :kept], others[..., kept:]], 2)
    results = []
    for row in (tokens, changed):
        torch.manual_seed(0)  # For layers that draw random numbers even in evaluation mode.
        results.append(lm.states(row, None, None)[:, :kept])
    return not _agree(lm, *results)


def _random_tokens(lm: LanguageModel, rows: int, steps: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(lm.codebook_size, (rows, lm.codebooks, steps), generator=generator).to(lm.device)


def _agree(lm: LanguageModel, found: Tensor, expected: Tensor) -> bool:
    """Whether two results differ only by rounding. Autocast, int8 weights and a GPU's TF32 all round coarsely."""
    is_exact = found.is_cpu and lm.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_exact = is_exact and not any(buffer.dtype == torch.int8 for buffer in lm.buffers())
    found, expected = (result.float().nan_to_num(neginf=0) for result in (found, expected))
    size = (expected - expected.mean(-1, keepdim=True)).norm()
    return bool((found - expected).norm() <= (FLOAT32_TOLERANCE if is_exact else LOW_PRECISION_TOLERANCE) * size)


class _DelayedSequence:
    """The steps of a sequence being decoded: a step to start from, and then the delayed frames."""

    def __init__(self, lm: LanguageModel, prefix: Tensor, frames: int, max_frames: tuple[int, ...]) -> None:
        self._pattern = lm.delay_pattern
        self._padding = lm.padding_token
        self._can_end = lm.end_token
        undecided = F.pad(prefix, (0, frames), value=UNDECIDED)
        for row, limit in enumerate(max_frames):
            undecided[row, :, prefix.shape[2] + limit :] = self._padding
        delayed = self._pattern.apply(undecided, self._padding, lm.start_token)
        self._tokens = F.pad(delayed, (1, 0), value=lm.start_token)
        self.length = self._tokens.shape[2]
        self._decided = 1 + prefix.shape[2]  # The steps that are whole.
        self._read = 0  # The steps that the model has seen.

        delays = torch.tensor(self._pattern.delays).to(prefix.device)
        self._frame_index = delays[:, None].expand(len(prefix), -1, -1)
        self._lags = delays - self._pattern.min_delay  # How far each stream is behind the leader.

    def unread(self) -> Tensor:
        """[B, K, steps]: what was decided since the last call."""
        tokens = self._tokens[..., self._read : self._decided]
        self._read = self._decided
        return tokens

    def append(self, sampled: Tensor) -> None:
        """Take [B, K] tokens as the next step, except where the prefix, the delays or an ended row fix the token."""
        step = self._tokens.select(2, self._decided)
        step.copy_(torch.where(step == UNDECIDED, sampled, step))
        if self._can_end:
            self._pad_ended_streams(step)
        self._decided += 1

    def latest(self, steps: int) -> Tensor:
        """[B, K, at most `steps`]"""
        return self._tokens[..., max(self._decided - steps, 0) : self._decided]

    def last_whole_frame(self) -> Tensor:
        """[B, K, 1]: the frame that the latest stream has just reached."""
        span = self._pattern.max_delay + 1
        return self._tokens.narrow(2, self._decided - span, span).gather(2, self._frame_index)

    def _pad_ended_streams(self, step: Tensor) -> None:
        """Once the leader has ended it stays so, and every other stream ends at the same frame."""
        leader = self._tokens[:, self._pattern.leader]
        is_past_first_frame = self._decided > 1 + self._pattern.min_delay
        if is_past_first_frame:
            had_ended = leader[:, self._decided - 1] == self._padding
            leader[:, self._decided].masked_fill_(had_ended, self._padding)
        leader_at_same_frame = leader.index_select(1, (self._decided - self._lags).clamp_(min=0))
        step.masked_fill_(leader_at_same_frame == self._padding, self._padding)


def _restrict_ending(lm: LanguageModel, logits: Tensor, new_frames: int, min_frames: Tensor | None) -> None:
    """Only the leading stream may end a row, and only once it has a new frame, and its `min_frames`."""
    logits[..., lm.padding_token + 1 :] = -math.inf  # Any later tokens stand for no sound.
    end_logits = logits[..., lm.padding_token]
    leader = lm.delay_pattern.leader
    end_logits[:, :leader] = -math.inf
    end_logits[:, leader + 1 :] = -math.inf
    if new_frames <= 0:
        end_logits[:, leader] = -math.inf
    elif min_frames is not None:
        end_logits[:, leader].masked_fill_(new_frames < min_frames, -math.inf)
