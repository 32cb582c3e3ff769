"""EnCodec's encoder, rearranged for a CPU. It computes what transformers' does, up to rounding.

The convolutions take one second at a time, so their activations stay in the CPU's cache. They use a channels-last
layout, and weights with the weight norm folded in. The LSTM takes all rows at once, as it reads every weight at every
frame.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

CHUNK_FRAMES = 50

Layer = Callable[[Tensor], Tensor]  # On [1, channels, 1, samples].


class CpuEncoder:
    def __init__(self, model: Any) -> None:
        layers = list(model.encoder.layers)
        strided = [at for at, layer in enumerate(layers) if hasattr(layer, "conv") and layer.conv.stride[0] > 1]
        # The last strides have large weights and short inputs, so they gain nothing from chunks.
        split = strided[len(strided) // 2 - 1] + 1
        self._early = [_fast(layer) for layer in layers[:split]]
        self._middle = [_fast(layer) for layer in layers[split : strided[-1] + 1]]
        self._late = layers[strided[-1] + 1 :]
        self._chunk = CHUNK_FRAMES * int(model.config.hop_length)
        self._stride, reach = 1, 0
        for conv in (part for layer in layers[:split] for part in layer.modules() if isinstance(part, nn.Conv1d)):
            reach += (conv.kernel_size[0] - 1) * conv.dilation[0] * self._stride
            self._stride *= conv.stride[0]
        self._margin = -(-reach // self._stride) * self._stride

    @staticmethod
    def suits(model: Any, audio: Tensor) -> bool:
        """Other norms look at the whole clip, and a very short clip is padded in another way."""
        config = model.config
        long = audio.shape[1] >= 8 * config.hop_length
        return audio.is_cpu and long and config.norm_type == "weight_norm" and len(config.upsampling_ratios) > 1

    def __call__(self, audio: Tensor) -> Tensor:
        """[B, T * hop] samples to [B, D, T] vectors."""
        x = torch.cat([self._convolve(row) for row in audio])[:, :, 0]
        for layer in self._late:
            x = layer(x)
        return x

    def _convolve(self, row: Tensor) -> Tensor:
        parts = []
        for start in range(0, len(row), self._chunk):
            before = min(start, self._margin)
            x = _through(self._early, row[None, None, None, start - before : start + self._chunk + self._margin])
            parts.append(x[..., before // self._stride : (before + self._chunk) // self._stride])
        return _through(self._middle, torch.cat(parts, 3))


def _through(layers: list[Layer], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


def _elu(x: Tensor) -> Tensor:
    """torch's own uses expm1, which takes several times as long as exp."""
    below = x.clamp(max=0).exp_().sub_(1)
    return torch.maximum(x, below, out=below)


def _fast(layer: Any) -> Layer:
    if isinstance(layer, nn.ELU):
        return _elu
    if isinstance(layer, nn.Identity):
        return layer
    if hasattr(layer, "block"):
        block, shortcut = [_fast(part) for part in layer.block], _fast(layer.shortcut)
        return lambda x: _through(block, x).add_(shortcut(x))
    conv, total = layer.conv, int(layer.padding_total)
    weight = conv.weight[:, :, None].contiguous(memory_format=torch.channels_last)
    left = total if layer.causal else total - total // 2

    def convolve(x: Tensor) -> Tensor:
        if total:
            x = _padded(x, left, total - left, layer.pad_mode)
        return F.conv2d(x, weight, conv.bias, (1, *conv.stride), 0, (1, *conv.dilation))

    return convolve


def _padded(x: Tensor, left: int, right: int, mode: str) -> Tensor:
    """As `F.pad`, in one plain copy that keeps the layout."""
    rows = x[0, :, 0].T
    head = F.pad(rows[: left + 1].T, (left, 0), mode)[:, :left]
    tail = F.pad(rows[-right - 1 :].T, (0, right), mode)[:, right + 1 :]
    return torch.cat([head.T.contiguous(), rows, tail.T.contiguous()])[None, None].permute(0, 3, 1, 2)
