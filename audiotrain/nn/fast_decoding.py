"""Faster decoding for a model of stock classes: a step as a CUDA graph, and narrower weights.

`cpu_step.py` has the step for a CPU. Tests hold each equal to the modules' own forward pass.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain.nn.attention import LayerCache
from audiotrain.nn.context import Context
from audiotrain.nn.kernels import is_plain_linear
from audiotrain.nn.lora import LoraLinear
from audiotrain.utils import console
from audiotrain.utils.errors import UserError, first_line

if TYPE_CHECKING:
    from audiotrain.nn.cpu_step import Matrix
    from audiotrain.nn.lm import LanguageModel

PRECISIONS = ("auto", "float32", "bfloat16", "int8")
MAX_INT8_ROWS = 64  # For more, converting the weights to float32 takes less time than it saves.
MATRIX_LAYERS = ("qkv", "q", "kv", "out", "up", "down", "heads")  # Layers that a subclass adds are never rounded.


def suits_cpu_step(lm: LanguageModel) -> bool:
    """Whether the model computes in float32 on a CPU, and each layer that `CpuStep` reads is only a matrix."""
    if lm.device.type != "cpu" or lm.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return False
    layers = [layer for name, layer in lm.named_modules() if name.rpartition(".")[2] in MATRIX_LAYERS]
    return all(
        type(one) in (nn.Linear, LoraLinear, Int8Linear) and getattr(one, "bias", None) is None for one in layers
    )


class GraphStep:
    """A step whose shapes and addresses never change, so that a CUDA graph can replay it.

    It takes over a cache that holds the first steps, for tokens shaped `like` those given. Off a GPU there is no graph.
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
        console.warn_exception(error, line)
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


class Int8Linear(nn.Module):
    """Weights rounded to 8 bits, with a scale for each output. Inputs are not quantised, since theirs have outliers."""

    rounded: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor) -> None:
        from audiotrain.nn.cpu_step import Matrix

        super().__init__()
        self.out_features, self.in_features = weight.shape
        rounded, scales = map(torch.from_numpy, Matrix.of(weight, np.int8))
        self.register_buffer("rounded", rounded)
        self.register_buffer("scales", scales)

    @property
    def matrix(self) -> Matrix:
        from audiotrain.nn.cpu_step import Matrix

        return Matrix(self.rounded.numpy(), self.scales.numpy())

    @property
    def weight(self) -> Tensor:
        return self.rounded * self.scales[:, None]

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() > MAX_INT8_ROWS * self.in_features or x.requires_grad:
            return F.linear(x, self.weight)
        return self.matrix.multiply(x.float())


def set_precision(lm: LanguageModel, precision: str) -> None:
    """Convert a float32 model in place. A decoding step reads every weight once, so their size sets its speed."""
    if precision not in PRECISIONS:
        raise UserError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision}.")
    lm.exact = precision != "auto"
    if precision == "bfloat16":
        lm.to(torch.bfloat16)
    elif precision == "int8":
        if lm.device.type != "cpu":
            raise UserError("int8 is for generating on a CPU. On a GPU use bfloat16, or add --device cpu.")
        for name, layer in list(lm.named_modules()):
            if is_plain_linear(layer) and name.rpartition(".")[2] in MATRIX_LAYERS:
                lm.set_submodule(name, Int8Linear(layer.weight.detach()))
