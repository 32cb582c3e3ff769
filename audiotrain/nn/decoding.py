"""One decoding step after another. A step is many tiny operations, so the fast ways save on starting them."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from audiotrain.nn.context import Context
from audiotrain.nn.fast_decoding import CpuStep, GraphStep
from audiotrain.nn.kernels.linear import small_batch_linear
from audiotrain.nn.kv_cache import LayerCache
from audiotrain.nn.lm import LanguageModel
from audiotrain.nn.sampling import Generators, Sampling, sample

Step = Callable[[Tensor], Tensor]  # From [B, K, T] new tokens to the last one's [B, D] states.


class Stepper:
    """Call it with the [B, K, T] tokens that are new since the last call, for the last one's [B, D] states.

    It has room for `capacity` steps of tokens. With `fast`, the steps after the first may bypass the modules and their
    hooks: see `choose_step`.
    """

    def __init__(self, lm: LanguageModel, context: Context | None, capacity: int, fast: bool) -> None:
        self._lm = lm
        self._context = context
        prefix_length = 0 if context is None else context.prefix_length
        self._cache = lm.transformer.new_cache(prefix_length + capacity)
        self._heads = small_batch_linear(lm.heads) if fast else lm.heads
        self._scores = lm.frozen_scores()
        self._step = plain_step(lm, context, self._cache)
        self._awaits_fast_step = fast

    def __call__(self, tokens: Tensor) -> Tensor:
        if self._awaits_fast_step and self._cache[0].length:
            self._step = choose_step(self._lm, self._context, self._cache, tokens)
            self._awaits_fast_step = False
        return self._step(tokens)

    def logits(self, states: Tensor) -> Tensor:
        """[B, D] to [B, K, size], in float32."""
        return self._scores(self._heads(states)).float()


def choose_step(lm: LanguageModel, context: Context | None, cache: list[LayerCache], like: Tensor) -> Step:
    """The fastest way to go on from a cache that has begun, one step of tokens `like` these at a time."""
    if like.is_cuda:
        return GraphStep(lm, context, cache, like)
    if like.is_cpu and CpuStep.supports(lm, context):
        return CpuStep(lm, context, cache)
    return plain_step(lm, context, cache)


def plain_step(lm: LanguageModel, context: Context | None, cache: list[LayerCache]) -> Step:
    def step(tokens: Tensor) -> Tensor:
        return lm.states(tokens, context, cache)[:, -1]

    return step


UNDECIDED = -1


@torch.no_grad()
def next_frames(
    lm: LanguageModel,
    prefix: Tensor,
    frames: int,
    context: Context | None,
    sampling: Sampling,
    generator: Generators,
    *,
    min_frames: Tensor | None = None,
    fast: bool = False,
    held_frames: int = 0,
) -> Iterator[Tensor]:
    """Extend [B, K, P] tokens, where P may be 0, and yield each new frame as [B, K, 1] once it is whole.

    With an end token, a row may end once it has its `min_frames`, [B]. It is then padded until all rows have ended.
    `fast` is for a model that is not being trained: see `Stepper`. A low temperature does not make a stream
    repeat the tokens of its last `held_frames` more often than the model expects.
    """
    pattern = lm.delay_pattern
    sequence = _DelayedSequence(lm, prefix, frames)
    stepper = Stepper(lm, context, sequence.length, fast)
    guidance = 1 if context is None else sampling.guidance
    # On a CPU, that mode starts each operation sooner. Elsewhere it would only stop autocast from keeping its casts.
    stepping = torch.inference_mode if fast and prefix.is_cpu else nullcontext

    for steps_taken in range(frames + pattern.max_delay):
        with stepping():
            logits = _guided_logits(stepper, sequence.unread(), guidance)
            if lm.end_token:
                _restrict_ending(lm, logits, steps_taken - pattern.min_delay, min_frames)
            held = sequence.latest(held_frames) if held_frames else None
            sequence.append(sample(logits, sampling, generator, held))

        if steps_taken >= pattern.max_delay:
            frame = sequence.last_whole_frame()
            if lm.end_token and bool((frame == lm.padding_token).all()):
                return
            yield frame


def continue_tokens(lm: LanguageModel, prefix: Tensor, frames: int, *arguments: Any, **options: Any) -> Tensor:
    """All of `next_frames`, padded to [B, K, frames]."""
    tokens = torch.cat(list(next_frames(lm, prefix, frames, *arguments, **options)), 2)
    return F.pad(tokens, (0, frames - tokens.shape[2]), value=lm.padding_token)


class _DelayedSequence:
    """The steps of a sequence being decoded: a step to start from, and then the delayed frames."""

    def __init__(self, lm: LanguageModel, prefix: Tensor, frames: int) -> None:
        self._pattern = lm.delay_pattern
        self._padding = lm.padding_token
        self._can_end = lm.end_token
        undecided = F.pad(prefix, (0, frames), value=UNDECIDED)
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
        """Take [B, K] tokens as the next step, apart from those that the prefix, a corner or an end settles."""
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


def _guided_logits(stepper: Stepper, tokens: Tensor, guidance: float) -> Tensor:
    """[B, K, size] for the step after these tokens."""
    if guidance == 1:
        return stepper.logits(stepper(tokens))
    # The copies lie past the context's rows, so they have the null condition.
    conditioned, null = stepper(torch.cat([tokens, tokens])).chunk(2)
    # The heads are linear, so guiding before them is the same at half their cost.
    return stepper.logits(torch.lerp(null, conditioned, guidance))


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
