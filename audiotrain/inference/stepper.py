"""One decoding step after another: plainly, or as a CUDA graph, which saves launching every kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

from audiotrain import console
from audiotrain.errors import first_line
from audiotrain.model.lm import LanguageModel
from audiotrain.model.transformer import Context


class Stepper:
    """Call it with the [B, K, T] tokens that are new since the last call, for the next step's logits."""

    def __init__(self, lm: LanguageModel, context: Context | None, capacity: int, fixed: bool) -> None:
        """With `fixed`, all steps after the first have the same shapes and addresses."""
        self._lm, self._context, self._fixed = lm, context, fixed
        self._cache = lm.transformer.new_cache(capacity)
        self._replay: Callable[[], Tensor] | None = None

    def __call__(self, tokens: Tensor) -> Tensor:
        if not self._fixed or not self._cache[0].length:
            return self._lm.next_logits(tokens, self._context, self._cache)
        if self._replay is None:
            self._tokens, self._position = tokens.clone(), tokens.new_full((1,), self._cache[0].length)
            for layer in self._cache:
                layer.position = self._position
            self._replay = _captured(self._step, tokens.device) if tokens.is_cuda else self._step
        self._tokens.copy_(tokens)
        logits = self._replay().clone()
        self._position += 1
        return logits

    def _step(self) -> Tensor:
        """Running it twice changes nothing, so the graph's warm-up is harmless."""
        return self._lm.next_logits(self._tokens, self._context, self._cache)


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
