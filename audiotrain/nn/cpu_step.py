"""A decoding step on a CPU, in a few kernels that numba compiles. Import it only to decode, since that takes a second.

A step multiplies a few rows by every matrix, so reading the weights sets its speed. torch's kernels are made for many
rows, and have no good form for integer weights. These read each weight once, as float32, int16 or int8, and compute in
float32. A row's result depends neither on the other rows nor on the number of threads.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor, nn

from audiotrain.nn.attention import LayerCache
from audiotrain.nn.context import Context
from audiotrain.nn.fast_decoding import Int8Linear
from audiotrain.nn.lora import LoraLinear
from audiotrain.nn.transformer import Block
from audiotrain.utils.cache_store import compiling_folder, locked
from audiotrain.utils.cores import usable_memory

if TYPE_CHECKING:
    from audiotrain.nn.lm import LanguageModel

MIN_INT16_WEIGHTS = 1 << 25  # Fewer are read largely from the CPU's cache.
MIN_WIDTH_WITHOUT_OPENMP = 512

_one_caller = threading.RLock()  # The threads that numba uses where it has no OpenMP serve one caller at a time.


def _kernel(function: Callable[..., None], parallel: bool = True) -> Any:
    """Compiled on first use, or loaded from numba's cache. Its sums may be reordered, to use vector instructions."""
    kernel: Any = numba.njit(parallel=parallel, fastmath={"reassoc", "contract"}, nogil=True)(function)
    with suppress(RuntimeError):  # No folder can be written to.
        kernel.enable_caching()
    compile_unlocked = kernel.compile

    def compile_in_turn(signature: Any) -> Any:
        with locked(compiling_folder(__file__), quietly=True):
            return compile_unlocked(signature)

    kernel.compile = compile_in_turn
    return kernel


@contextmanager
def _on_torchs_threads() -> Iterator[None]:
    threads = torch.get_num_threads()
    with _one_caller:
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        if torch.get_num_threads() != threads:  # numba's first call resets OpenMP, which it shares with torch.
            torch.set_num_threads(threads)
        yield


def _uses_threads(width: int) -> bool:
    """Without OpenMP, waking the threads takes longer than a narrow model's products do.

    A kernel that is not `threaded` stays out of numba's pool, which a forked process cannot use.
    """
    return torch.get_num_threads() > 1 and (width >= MIN_WIDTH_WITHOUT_OPENMP or numba.threading_layer() != "workqueue")


@_kernel
def _multiply(threaded: bool, x: np.ndarray, weights: np.ndarray, scales: np.ndarray, products: np.ndarray) -> None:
    """`x @ weights.T * scales`, for two rows and four outputs at a time, whose eight sums stay in registers.

    The outputs are a quarter of the matrix apart. Four long runs of memory are prefetched far better than short ones.
    """
    rows, width = x.shape
    outputs = len(weights)
    quarter = (outputs + 3) // 4

    def tile(a: Any) -> None:
        b = a + quarter if a + quarter < outputs else a
        c = b + quarter if b + quarter < outputs else b
        d = c + quarter if c + quarter < outputs else c
        for first in range(0, rows, 2):
            second = min(first + 1, rows - 1)
            a1 = b1 = c1 = d1 = a2 = b2 = c2 = d2 = np.float32(0)
            for i in range(width):
                wa, wb = np.float32(weights[a, i]), np.float32(weights[b, i])
                wc, wd = np.float32(weights[c, i]), np.float32(weights[d, i])
                x1, x2 = x[first, i], x[second, i]
                a1, b1, c1, d1 = a1 + x1 * wa, b1 + x1 * wb, c1 + x1 * wc, d1 + x1 * wd
                a2, b2, c2, d2 = a2 + x2 * wa, b2 + x2 * wb, c2 + x2 * wc, d2 + x2 * wd
            for output, sum1, sum2 in ((a, a1, a2), (b, b1, b2), (c, c1, c2), (d, d1, d2)):
                products[first, output] = sum1 * scales[output]
                products[second, output] = sum2 * scales[output]

    if threaded:
        for a in numba.prange(quarter):
            tile(np.int64(a))
    else:
        for a in range(quarter):
            tile(a)


@_kernel
def _round(threaded: bool, weights: np.ndarray, rounded: np.ndarray, scales: np.ndarray) -> None:
    """Each output's largest weight becomes the largest integer."""
    limit = np.float32(np.iinfo(rounded.dtype).max)
    bits = weights.view(np.int32)  # Magnitudes sort as their bits do, and only a search among integers is vectorised.

    def one_output(output: int) -> None:
        largest = np.int32(0)
        for i in range(weights.shape[1]):
            largest = max(largest, np.int32(bits[output, i] & 0x7FFFFFFF))
        scales[output] = max(np.int32(largest).view(np.float32), np.float32(1e-20)) / limit
        factor = np.float32(1) / scales[output]
        for i in range(weights.shape[1]):
            rounded[output, i] = np.int32(np.rint(weights[output, i] * factor))

    if threaded:
        for output in numba.prange(len(weights)):
            one_output(output)
    else:
        for output in range(len(weights)):
            one_output(output)


@partial(_kernel, parallel=False)
def _normalise(x: np.ndarray, gain: np.ndarray, bias: np.ndarray, epsilon: float, normalised: np.ndarray) -> None:
    rows, width = x.shape
    for row in range(rows):
        total = squares = np.float32(0)
        for i in range(width):
            total += x[row, i]
        mean = total / np.float32(width)
        for i in range(width):
            squares += (x[row, i] - mean) ** 2
        factor = np.float32(1 / math.sqrt(squares / width + epsilon))
        for i in range(width):
            normalised[row, i] = (x[row, i] - mean) * factor * gain[i] + bias[i]


@_kernel
def _attend(
    threaded: bool,
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    visible: np.ndarray,
    length: int,
    attended: np.ndarray,
) -> None:
    """Each row starts with its query's heads, and sees those of its first `length` keys that are `visible`."""
    rows, heads, _, width = keys.shape

    def one_head(row: int, head: int) -> None:
        query = queries[row, head * width : (head + 1) * width]
        result = attended[row, head * width : (head + 1) * width]
        scores = np.empty(length, np.float32)
        highest = np.float32(-np.inf)
        for step in range(length):
            score = np.float32(0)
            for i in range(width):
                score += query[i] * keys[row, head, step, i]
            scores[step] = score * np.float32(width**-0.5) if visible[row, step] else -np.inf
            highest = max(highest, scores[step])
        total = np.float32(0)
        for step in range(length):
            scores[step] = math.exp(scores[step] - highest)
            total += scores[step]
        for i in range(width):
            result[i] = 0
        for step in range(length):
            weight = scores[step] / total
            for i in range(width):
                result[i] += weight * values[row, head, step, i]

    if threaded:
        for task in numba.prange(rows * heads):
            one_head(task // heads, task % heads)
    else:
        for task in range(rows * heads):
            one_head(task // heads, task % heads)


class Matrix(NamedTuple):
    """[outputs, D] weights, with a scale for each output."""

    weights: np.ndarray
    scales: np.ndarray

    @classmethod
    def of(cls, weight: Tensor, dtype: type = np.float32) -> Matrix:
        """Integers are a rounded copy of the weight, and float32 is the weight itself."""
        exact = _array(weight.float())
        scales = np.ones(len(exact), np.float32)
        if dtype is np.float32:
            return cls(exact, scales)
        rounded: np.ndarray = np.empty(exact.shape, dtype)
        with _on_torchs_threads():
            _round(_uses_threads(exact.shape[1]), exact, rounded, scales)
        return cls(rounded, scales)

    def multiply(self, x: Tensor) -> Tensor:
        """`F.linear`, without a gradient."""
        products = torch.empty(*x.shape[:-1], len(self.weights))
        width = x.shape[-1]
        with _on_torchs_threads():
            rows = _array(x).reshape(-1, width)
            _multiply(_uses_threads(width), rows, *self, products.numpy().reshape(-1, len(self.weights)))
        return products


class CpuStep:
    """[B, K, 1] tokens to their [B, D] states. It takes over a cache that holds the first steps, and bypasses hooks.

    Unless `lm.exact`, a large float32 model is read from an int16 copy, which lasts only as long as this object.
    """

    def __init__(self, lm: LanguageModel, context: Context | None, cache: list[LayerCache], rows: int) -> None:
        weights = sum(weight.numel() for weight in lm.parameters())
        has_room = 2 * weights * torch.float32.itemsize <= usable_memory()
        dtype = np.int16 if not lm.exact and weights >= MIN_INT16_WEIGHTS and has_room else np.float32

        def matrix(layer: Any) -> Matrix:
            if isinstance(layer, Int8Linear):
                return layer.matrix
            return Matrix.of((layer.merged() if isinstance(layer, LoraLinear) else layer).weight, dtype)

        self.heads = matrix(lm.heads).multiply
        self._embed = lm.frozen_embedding()
        self._final_norm = _norm(lm.transformer.norm)
        layers: Iterable[tuple[Any, LayerCache]] = zip(lm.transformer.blocks, cache, strict=True)
        with _on_torchs_threads():
            self._blocks = [_Block(block, matrix, layer_cache, rows) for block, layer_cache in layers]

        added, rotary, visible = lm.transformer.later_steps(rows, context, cache[0])
        self._added = _array(added)
        self._rotations = [None if one is None else _array(one.movedim(-2, 0)) for one in rotary[:2]]
        self._visible = _array(visible)
        self._visible_text = None if context is None else _array(context.mask)
        self._first_slot = self._slot = cache[0].length

    def __call__(self, tokens: Tensor) -> Tensor:
        step = self._slot - self._first_slot
        x = _array(self._embed(tokens)) + self._added[:, step]
        rotations, text_rotations = (None if one is None else one[step] for one in self._rotations)
        with _on_torchs_threads():
            for block in self._blocks:
                block.add_self_attention(x, self._slot, self._visible, rotations)
                block.add_cross_attention(x, self._visible_text, text_rotations)
                block.add_feed_forward(x)
        _normalise(x, *self._final_norm, x)
        self._slot += 1
        return torch.from_numpy(x)


class _Block:
    """A `Block` for one step. Each method updates the [B, D] residual stream in place."""

    def __init__(self, block: Block, matrix: Callable[[nn.Module], Matrix], cache: LayerCache, rows: int) -> None:
        assert cache.past is not None
        dim, heads = block.config.dim, block.config.num_heads
        self._multiply, self._attend = (partial(kernel, _uses_threads(dim)) for kernel in (_multiply, _attend))
        self._past = tuple(map(_array, cache.past))
        self._self_norm, self._feed_norm = _norm(block.self_norm), _norm(block.feed_norm)
        self._qkv, self._out = matrix(block.self_attention.qkv), matrix(block.self_attention.out)
        self._up, self._down = matrix(block.up), matrix(block.down)
        self._text = cache.context and tuple(map(_array, cache.context))
        if self._text:
            layer = block.cross_attention
            self._cross_norm, self._q, self._cross_out = _norm(block.cross_norm), matrix(layer.q), matrix(layer.out)
            self._anchor = 0 if layer.anchor is None else _array(layer.anchor)

        # Buffers and their views are made once, since making them takes as long as using them.
        self._inputs, self._outputs = np.empty((2, rows, dim), np.float32)
        self._projected = np.empty((rows, 3 * dim), np.float32)
        self._by_head = self._projected.reshape(rows, 3, heads, -1).swapaxes(0, 1)
        self._hidden = np.empty((rows, len(self._up.weights)), np.float32)
        # Transposed, because torch gives a contiguous tensor to oneDNN, which is slow to start.
        self._hidden_tensor = torch.from_numpy(self._hidden).view(2, -1).T

    def add_self_attention(self, x: np.ndarray, slot: int, visible: np.ndarray, rotations: np.ndarray | None) -> None:
        _normalise(x, *self._self_norm, self._inputs)
        self._multiply(self._inputs, *self._qkv, self._projected)
        if rotations is not None:
            self._by_head[:2].view(np.complex64)[...] *= rotations
        keys, values = self._past
        keys[:, :, slot], values[:, :, slot] = self._by_head[1], self._by_head[2]
        self._attend(self._projected, keys, values, visible, slot + 1, self._inputs)
        self._multiply(self._inputs, *self._out, self._outputs)
        x += self._outputs

    def add_cross_attention(self, x: np.ndarray, visible: np.ndarray | None, rotations: np.ndarray | None) -> None:
        """Only to the rows that have a text."""
        if not self._text:
            return
        rows, heads, length, _ = self._text[0].shape
        x, inputs, outputs = x[:rows], self._inputs[:rows], self._outputs[:rows]
        _normalise(x, *self._cross_norm, inputs)
        self._multiply(inputs, *self._q, outputs)
        if rotations is not None:  # Progress positions.
            outputs += self._anchor
            outputs.reshape(rows, heads, -1).view(np.complex64)[...] *= rotations
        self._attend(outputs, *self._text, visible, length, inputs)
        self._multiply(inputs, *self._cross_out, outputs)
        x += outputs

    def add_feed_forward(self, x: np.ndarray) -> None:
        _normalise(x, *self._feed_norm, self._inputs)
        self._multiply(self._inputs, *self._up, self._hidden)
        torch.ops.aten.gelu_.default(self._hidden_tensor)
        self._multiply(self._hidden, *self._down, self._outputs)
        x += self._outputs


def _norm(norm: nn.LayerNorm) -> tuple[np.ndarray, np.ndarray, np.float32]:
    return _array(norm.weight), _array(norm.bias), np.float32(norm.eps)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()
