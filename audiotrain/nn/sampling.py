"""Drawing a token from logits."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from audiotrain.utils.errors import UserError

Generators = torch.Generator | list[torch.Generator]  # One for the whole batch, or one for each of its rows.
MAX_GUIDANCE = 1000
MIN_TEMPERATURE = 1e-6  # Below it, as at 0, the likeliest token is taken.


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 always takes the likeliest token.
    top_k: int = 250  # 0 keeps all.
    top_p: float = 0.0  # 0 keeps all.
    guidance: float = 3.0  # Classifier-free. 1 is none.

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
    """5.0 is 5."""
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
        probabilities = _with_own_chance_of_holding(probabilities, own_probabilities, is_held)
    cumulative = probabilities.cumsum(-1)

    # One random number a row, where `multinomial` draws one a token and waits for the GPU to check them.
    uniform = _uniform([*logits.shape[:-1], 1], generator, logits.device)
    threshold = uniform * cumulative[..., -1:]
    ranks = (cumulative < threshold).sum(-1, keepdim=True)
    return top_tokens.gather(-1, ranks)[..., 0]


def _with_own_chance_of_holding(sharpened: Tensor, own: Tensor, is_held: Tensor) -> Tensor:
    """Sharpening then chooses what comes next, and not how soon.

    In music the likeliest token is nearly always the last one again. Favouring it at every frame stretches each note,
    and a model that has heard one note for long expects more of it: it drones.
    """
    holding = (own * is_held).sum(-1, keepdim=True)
    return _summing_to(holding, sharpened * is_held) + _summing_to(1 - holding, sharpened * ~is_held)


def _summing_to(total: Tensor, weights: Tensor) -> Tensor:
    return total * (weights / weights.sum(-1, keepdim=True).clamp(min=torch.finfo(weights.dtype).tiny))


def _uniform(shape: list[int], generator: Generators, device: torch.device) -> Tensor:
    if isinstance(generator, list):
        return torch.stack([torch.rand(shape[1:], generator=one, device=device) for one in generator])
    return torch.rand(shape, generator=generator, device=device)


def _is_finite(value: Any) -> bool:
    return isinstance(value, Integral) or (isinstance(value, Real) and math.isfinite(value))
