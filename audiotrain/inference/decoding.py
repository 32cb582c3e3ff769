"""Sampling tokens from the language model, with a KV cache and classifier-free guidance."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from audiotrain.errors import UserError
from audiotrain.model.delay import delay, undelay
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
            if not (math.isfinite(value) and 0 <= value <= most):
                raise UserError(f"{name} must be {'from 0 to 1' if most == 1 else '0 or more'}, not {value}.")


def sample(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> Tensor:
    """Draw one token from each row of [..., size]."""
    if sampling.temperature == 0:
        return logits.argmax(-1)
    size = logits.shape[-1]
    best, tokens = logits.topk(min(sampling.top_k or size, size))
    chances = ((best - best[..., :1]) / sampling.temperature).softmax(-1)
    if sampling.top_p:
        chances = chances * (chances.cumsum(-1) - chances < sampling.top_p)
    choice = torch.multinomial(chances.flatten(0, -2), 1, generator=generator)
    return tokens.gather(-1, choice.view(*logits.shape[:-1], 1))[..., 0]


@torch.no_grad()
def continue_tokens(
    lm: LanguageModel,
    prefix: Tensor,
    frames: int,
    context: Context | None,
    sampling: Sampling,
    generator: torch.Generator,
    on_step: Callable[[], None] = lambda: None,
) -> Tensor:
    """Extend [B, K, P] tokens, where P may be 0, by `frames` and return the new ones.

    For guidance, `context` has 2B rows: the prompts, then as many null conditions.
    A row that ends early, by the end token, is padded with the filler.
    """
    batch, _, known = prefix.shape
    guided = context is not None and len(context.states) == 2 * batch
    sequence = pad(delay(pad(prefix, (0, frames), value=UNDECIDED), lm.filler), (1, 0), value=lm.filler)
    cache = lm.transformer.new_cache(sequence.shape[2])
    for step in range(known + 1, sequence.shape[2]):
        fresh = sequence[..., cache[0].length : step]
        logits = lm(fresh.repeat(2, 1, 1) if guided else fresh, context, cache)[:, -1].float()
        if guided:
            logits = torch.lerp(logits[batch:], logits[:batch], sampling.guidance)
        column = sequence[..., step]
        if lm.end_token:
            logits[:, int(step > known + 1) :, lm.filler] = -math.inf  # Only the first codebook ends, and not at once.
            if step > 1:  # Each codebook ends one step after the codebook before it.
                before = sequence[:, [0, *range(lm.codebooks - 1)], step - 1]
                column[:, :step].masked_fill_(before[:, :step] == lm.filler, lm.filler)
        column.copy_(torch.where(column == UNDECIDED, sample(logits, sampling, generator), column))
        on_step()
        if lm.end_token and bool((column == lm.filler).all()):
            sequence[..., step:] = lm.filler
            break
    return undelay(sequence[..., 1:])[..., known:]
