"""One decoding step after another. A step is many tiny operations, so the fast ways save on starting them."""

from collections.abc import Callable

from torch import Tensor

from audiotrain.generation.cpu_step import CpuStep
from audiotrain.generation.graph_step import GraphStep
from audiotrain.model.context import Context
from audiotrain.model.kernels.linear import small_batch_linear
from audiotrain.model.kv_cache import LayerCache
from audiotrain.model.lm import LanguageModel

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
