"""One decoding step after another. A step is many tiny operations, so the fast ways save on starting them."""

from collections.abc import Callable

import torch
from torch import Tensor

from audiotrain import console
from audiotrain.errors import first_line
from audiotrain.generation.cpu_step import LeanStep, few_rows_product
from audiotrain.model.kv_cache import LayerCache
from audiotrain.model.lm import LanguageModel
from audiotrain.model.transformer import Context


class Stepper:
    """Call it with the [B, K, T] tokens that are new since the last call, for the last one's [B, D] states.

    With `fast`, the steps after the first run as a CUDA graph on a GPU, and as a `LeanStep` on a CPU.
    """

    def __init__(self, lm: LanguageModel, context: Context | None, capacity: int, fast: bool) -> None:
        self._lm, self._context, self._fast = lm, context, fast
        self._cache = lm.transformer.new_cache(capacity)
        self._quick: Callable[[Tensor], Tensor] | None = None
        self._heads = few_rows_product(lm.heads) if fast and lm.embedding.weight.is_cpu else lm.heads

    def logits(self, states: Tensor) -> Tensor:
        """[B, D] to [B, K, size], in float32."""
        return self._heads(states).unflatten(1, (self._lm.codebooks, -1)).float()

    def __call__(self, tokens: Tensor) -> Tensor:
        if self._fast and self._cache[0].length and self._quick is None:
            if tokens.is_cuda:
                self._quick = FixedStep(self._lm, self._context, self._cache, tokens)
            elif tokens.is_cpu and LeanStep.suits(self._lm, self._context):
                self._quick = LeanStep(self._lm, self._context, self._cache)
        return self._quick(tokens) if self._quick else self._lm.states(tokens, self._context, self._cache)[:, -1]


class FixedStep:
    """A step whose shapes and addresses never change, so that a CUDA graph can replay it."""

    def __init__(self, lm: LanguageModel, context: Context | None, cache: list[LayerCache], like: Tensor) -> None:
        self._tokens, self._position = like.clone(), like.new_full((1,), cache[0].length)
        for layer in cache:
            layer.position = self._position

        def step() -> Tensor:
            """Running it twice changes nothing, so the graph's warm-up is harmless."""
            return lm.states(self._tokens, context, cache)[:, -1]

        self._replay = _captured(step, like.device) if like.is_cuda else step

    def __call__(self, tokens: Tensor) -> Tensor:
        self._tokens.copy_(tokens)
        states = self._replay().clone()
        self._position += 1
        return states


def _captured(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    try:
        with torch.cuda.device(device):
            side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                step()
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(graph, stream=side):
                output = step()
    except (RuntimeError, AssertionError) as error:
        console.note(f"decoding is slower, because it cannot run as a CUDA graph here: {first_line(error)}.")
        return step

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
