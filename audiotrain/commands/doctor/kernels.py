"""Each fast kernel beside the plain arithmetic that it stands for, on random inputs of a model's sizes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain.codec.dsp import prepared_istft, sparse_product, stft
from audiotrain.nn import kernels
from audiotrain.nn.fast_decoding import Int8Linear
from audiotrain.nn.lm import CodeLanguageModel, LanguageModel
from audiotrain.training.optimizers import OptimizerConfig
from audiotrain.utils.devices import without_cudnn_attention

ROWS = 2
STEPS = 150  # Several blocks of queries.
FFT = 512

Pair = tuple[Sequence[Tensor], Sequence[Tensor]]  # The fast path's results, and the plain one's.


class Kernels:
    """Each method gives a `Pair`. The fast side runs on the device as training does, and the plain one in float64."""

    def __init__(self, lm: LanguageModel, device: torch.device, dtype: torch.dtype) -> None:
        self._lm = lm
        self._size = lm.config
        self._device = device
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(0)

    def self_attention(self) -> Pair:
        shape = (ROWS, self._size.num_heads, STEPS, self._size.head_dim)
        is_visible = torch.ones(STEPS, STEPS, dtype=torch.bool).tril()

        def plain(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            return _attend(queries, keys, values, is_visible)

        return self._with_gradients(kernels.causal_attention, plain, shape, shape, shape)

    def cross_attention(self) -> Pair:
        dim = self._size.dim
        heads = self._size.num_heads
        text_length = max(self._size.head_dim // 2, 1)  # The longest that is folded.
        text = (ROWS, heads, text_length, self._size.head_dim)
        mask = torch.ones(ROWS, text_length, dtype=torch.bool)
        mask[0, 1 + text_length // 2 :] = False
        to_queries = self._layer(dim, dim)
        to_output = self._layer(dim, dim)

        def fast(x: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            return kernels.cross_attention(x, keys, values, mask.to(x.device), to_queries, to_output)

        def plain(x: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            queries = (x @ _exact(to_queries.weight).T).unflatten(2, (heads, -1)).transpose(1, 2)
            attended = _attend(queries, keys, values, mask[:, None, None])
            return attended.transpose(1, 2).flatten(2) @ _exact(to_output.weight).T

        return self._with_gradients(fast, plain, (ROWS, STEPS, dim), text, text)

    def loss(self) -> Pair:
        lm = self._lm
        if isinstance(lm, CodeLanguageModel):
            return self._loss_over_codes(lm)
        targets = torch.randint(lm.head_size, (STEPS, lm.codebooks), generator=self._generator)
        scale = self._size.dim**-0.5

        def fast(states: Tensor, heads: Tensor) -> Tensor:
            return kernels.cross_entropy(states * scale, heads, targets.to(states.device))

        def plain(states: Tensor, heads: Tensor) -> Tensor:
            logits = (states * scale @ heads.T).view(targets.numel(), -1)
            return F.cross_entropy(logits, targets.flatten(), reduction="sum")

        return self._with_gradients(fast, plain, (STEPS, self._size.dim), (lm.codebooks * lm.head_size, self._size.dim))

    def optimizer(self) -> Pair:
        start = self._random(self._size.dim, self._size.dim)
        gradients = [self._random(*start.shape) for _ in range(3)]

        def change(weight: nn.Parameter, fused: bool) -> Tensor:
            optimizer = OptimizerConfig(lr=0.1)({"weight": weight}, fused)
            for gradient in gradients:
                weight.grad = gradient.to(weight)
                optimizer.step()
            return weight.detach().cpu() - start

        fused = change(nn.Parameter(start.to(self._device, copy=True)), fused=True)
        return [fused], [change(nn.Parameter(start.double()), fused=False)]

    @torch.no_grad()
    def few_rows(self) -> Pair:
        layer = self._layer(self._size.dim, self._size.hidden_scale * self._size.dim)
        x = self._random(ROWS, self._size.dim)
        return [kernels.small_batch_linear(layer)(x.to(self._device))], [x.double() @ _exact(layer.weight).T]

    @torch.no_grad()
    def int8(self) -> Pair:
        layer = Int8Linear(self._random(self._size.dim, self._size.dim))
        x = self._random(ROWS, self._size.dim)
        return [layer(x)], [x.double() @ _exact(layer.weight).T]

    def spectral_decoder(self) -> Pair:
        sound = self._random(1, 16 * FFT)
        taper = torch.hann_window(FFT, device=self._device)
        spectrum = stft(sound.to(self._device), taper, FFT // 4)
        restored = prepared_istft(taper, FFT // 4, spectrum.shape[1], sound.shape[1])(spectrum)
        matrix = self._random(FFT, FFT).tril(1).triu()
        columns = self._random(FFT, STEPS)
        product = sparse_product(matrix.to(self._device))(columns.to(self._device))
        return [restored, product], [sound, matrix.double() @ columns.double()]

    def _loss_over_codes(self, lm: CodeLanguageModel) -> Pair:
        targets = torch.randint(lm.codebook_size, (lm.codebooks, STEPS), generator=self._generator)
        keys = self._random(lm.codebooks, lm.codebook_size, lm.code_width)

        def fast(queries: Tensor) -> Tensor:
            with torch.autocast(queries.device.type, enabled=False):
                return kernels.code_cross_entropy(queries, keys.to(queries.device), targets.to(queries.device))

        def plain(queries: Tensor) -> Tensor:
            return F.cross_entropy((queries @ keys.double().mT).flatten(0, 1), targets.flatten(), reduction="sum")

        return self._with_gradients(fast, plain, (lm.codebooks, STEPS, lm.code_width))

    def _with_gradients(self, fast: Callable[..., Tensor], plain: Callable[..., Tensor], *shapes: Any) -> Pair:
        inputs = [self._random(*shape) for shape in shapes]
        fast_inputs = [x.to(self._device, copy=True).requires_grad_() for x in inputs]
        plain_inputs = [x.double().requires_grad_() for x in inputs]
        with autocasting(self._device, self._dtype), without_cudnn_attention():
            fast_output = fast(*fast_inputs)
        plain_output = plain(*plain_inputs)

        direction = self._random(*plain_output.shape)
        fast_gradients = torch.autograd.grad(fast_output, fast_inputs, direction.to(fast_output))
        plain_gradients = torch.autograd.grad(plain_output, plain_inputs, direction.double())
        return [fast_output, *fast_gradients], [plain_output, *plain_gradients]

    def _layer(self, inputs: int, outputs: int) -> nn.Linear:
        layer = nn.Linear(inputs, outputs, bias=False, device="meta")
        layer.weight = nn.Parameter(self._random(outputs, inputs).to(self._device) * inputs**-0.5)
        return layer

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)


def autocasting(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    is_mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_mixed else None, enabled=is_mixed)


def difference(pair: Pair) -> float:
    """The largest, as a share of the plain result's size. It is infinite where a result is not finite."""
    shares = []
    for fast, plain in zip(*pair, strict=True):
        gap = float((_exact(fast) - _exact(plain)).norm())
        shares.append(gap / max(float(_exact(plain).norm()), 1e-30) if math.isfinite(gap) else math.inf)
    return max(shares)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, is_visible: Tensor) -> Tensor:
    scores = queries @ keys.mT * queries.shape[-1] ** -0.5
    return scores.masked_fill(~is_visible, -math.inf).softmax(-1) @ values


def _exact(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()
