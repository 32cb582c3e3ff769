"""A decoding step as a CUDA graph, which starts all of its kernels at once."""

from collections.abc import Callable

import torch
from torch import Tensor

from audiotrain import console
from audiotrain.errors import first_line
from audiotrain.model.context import Context
from audiotrain.model.kv_cache import LayerCache
from audiotrain.model.lm import LanguageModel


class GraphStep:
    """A step whose shapes and addresses never change, so that a CUDA graph can replay it.

    It takes over from a cache that has begun, for tokens `like` those given. On other devices it runs without a graph.
    """

    def __init__(self, lm: LanguageModel, context: Context | None, cache: list[LayerCache], like: Tensor) -> None:
        self._tokens = like.clone()
        self._position = like.new_full((1,), cache[0].length)
        for layer_cache in cache:
            layer_cache.position = self._position

        def step() -> Tensor:
            """Running it twice changes nothing, so the graph's warm-up is harmless."""
            return lm.states(self._tokens, context, cache)[:, -1]

        self._run = _graphed_if_possible(step, like.device) if like.is_cuda else step

    def __call__(self, tokens: Tensor) -> Tensor:
        self._tokens.copy_(tokens)
        states = self._run().clone()  # The next replay overwrites the graph's output.
        self._position += 1
        return states


def _graphed_if_possible(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    try:
        with torch.cuda.device(device):
            return _graphed(step)
    except (RuntimeError, AssertionError) as error:
        line = f"decoding is slower, because it cannot run as a CUDA graph here: {first_line(error)}."
        console.carry_on(error, line)
        return step


def _graphed(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    # Capturing needs a warm-up first, on a side stream.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)

    graph = torch.cuda.CUDAGraph()
    # By default any thread's call into CUDA spoils a capture, and a loader's and NCCL's threads make such calls.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
