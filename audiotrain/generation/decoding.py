"""Sampling tokens from the language model, with a KV cache and classifier-free guidance."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from audiotrain.errors import UserError
from audiotrain.generation.stepper import Stepper
from audiotrain.model.delay import delay
from audiotrain.model.lm import LanguageModel
from audiotrain.model.transformer import Context

UNDECIDED = -1


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 always takes the likeliest token.
    top_k: int = 250  # 0 keeps all.
    top_p: float = 0.0  # 0 keeps all.
    guidance: float = 3.0  # 1 is none.

    def __post_init__(self) -> None:
        for name, most in (("temperature", math.inf), ("top_k", math.inf), ("top_p", 1), ("guidance", math.inf)):
            value = getattr(self, name)
            if not (isinstance(value, Real) and math.isfinite(value) and 0 <= float(value) <= most):
                raise UserError(f"{name} must be {'from 0 to 1' if most == 1 else '0 or more'}, not {value}.")


def sample(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> Tensor:
    """Draw one token from each row of [..., size]."""
    if sampling.temperature == 0:
        return logits.argmax(-1)
    size = logits.shape[-1]
    best, tokens = logits.topk(min(sampling.top_k or size, size))
    chances = ((best - best[..., :1]) / sampling.temperature).softmax(-1)
    totals = chances.cumsum(-1)
    if sampling.top_p:
        totals = (chances * (totals - chances < sampling.top_p)).cumsum(-1)
    # One random number a row, where `multinomial` draws one a token and waits for the GPU to check them.
    drawn = torch.rand(*logits.shape[:-1], 1, generator=generator, device=logits.device) * totals[..., -1:]
    return tokens.gather(-1, (totals < drawn).sum(-1, keepdim=True))[..., 0]


@torch.no_grad()
def next_frames(
    lm: LanguageModel,
    prefix: Tensor,
    frames: int,
    context: Context | None,
    sampling: Sampling,
    generator: torch.Generator,
    *,
    fewest: Tensor | None = None,
    fast: bool = False,
) -> Iterator[Tensor]:
    """Extend [B, K, P] tokens, where P may be 0, and yield each new frame as [B, K, 1] once it is whole.

    With an end token, a row may end once it has its `fewest` frames. It is then padded with the filler, until all
    rows have ended. `fast` is for a model that is not being trained: see `Stepper`.
    """
    batch, books, known = prefix.shape
    guided = context is not None and sampling.guidance != 1
    sequence = pad(delay(pad(prefix, (0, frames), value=UNDECIDED), lm.filler), (1, 0), value=lm.filler)
    stepper = Stepper(lm, context, sequence.shape[2], fast)
    for made, step in enumerate(range(known + 1, sequence.shape[2])):
        fresh = sequence[..., step - 1 if made else 0 : step]
        # The copies lie past the context's rows, so they have the null condition.
        states = stepper(torch.cat([fresh, fresh]) if guided else fresh)
        if guided:  # The heads are linear, so guiding before them is the same at half their cost.
            states = torch.lerp(states[batch:], states[:batch], sampling.guidance)
        logits = stepper.logits(states)
        column = sequence[..., step]
        if lm.end_token:
            logits[:, int(made > 0) :, lm.filler] = -math.inf  # Only the first codebook ends, and not at once.
            if fewest is not None:
                logits[:, 0, lm.filler].masked_fill_(made < fewest, -math.inf)
            if step > 1:  # Each codebook ends one step after the codebook before it.
                before = torch.cat([sequence[:, :1, step - 1], sequence[:, :-1, step - 1]], 1)
                column[:, :step].masked_fill_(before[:, :step] == lm.filler, lm.filler)
        column.copy_(torch.where(column == UNDECIDED, sample(logits, sampling, generator), column))
        if lm.end_token and bool((column == lm.filler).all()):
            return
        if made >= books - 1:
            yield sequence[..., step - books + 1 : step + 1].diagonal(0, 1, 2)[..., None]


def continue_tokens(lm: LanguageModel, prefix: Tensor, frames: int, *arguments: Any, **options: Any) -> Tensor:
    """All of `next_frames`, as [B, K, frames]."""
    made = list(next_frames(lm, prefix, frames, *arguments, **options))
    return pad(torch.cat(made, 2), (0, frames - len(made)), value=lm.filler)
