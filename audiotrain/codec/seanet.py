"""EnCodec's encoder, rearranged for a CPU. It computes what transformers' does, up to rounding.

The first convolutions take a short piece at a time, so their activations stay in the CPU's cache. All use a
channels-last layout, and weights with the weight norm folded in. The LSTM takes all rows at once, as it reads every
weight at every frame.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

CHUNK_FRAMES = 25

Layer = Callable[[Tensor], Tensor]  # On [B, time, channels].


class CpuEncoder:
    def __init__(self, model: Any) -> None:
        layers = list(model.encoder.layers)
        ends = [at for at, layer in enumerate(layers, 1) if hasattr(layer, "conv") and layer.conv.stride[0] > 1]
        # Later layers have larger weights and shorter inputs: they take a whole row, and the last ones all rows.
        split, last = ends[len(ends) // 2 - 1], ends[-2]
        self._early, self._middle, self._late = map(_chain, (layers[:split], layers[split:last], layers[last:]))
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
        return self._late(torch.cat([self._middle(self._in_chunks(row)) for row in audio])).mT

    def _in_chunks(self, row: Tensor) -> Tensor:
        parts = []
        for start in range(0, len(row), self._chunk):
            before = min(start, self._margin)
            x = self._early(row[None, start - before : start + self._chunk + self._margin, None])
            parts.append(x[:, before // self._stride : (before + self._chunk) // self._stride])
        return torch.cat(parts, 1)


def _chain(modules: Iterable[Any]) -> Layer:
    """transformers' layers as one function. Each ELU comes before a convolution, and becomes part of it."""
    layers, elu = [], False
    for module in modules:
        if hasattr(module, "conv"):
            layers.append(_convolution(module, elu))
        elif hasattr(module, "block"):
            layers.append(_residual(_chain(module.block), _chain([module.shortcut])))
        elif hasattr(module, "lstm"):
            layers.append(_residual(_lstm(module.lstm), _chain([])))
        elu = isinstance(module, nn.ELU)

    def through(x: Tensor) -> Tensor:
        for layer in layers:
            x = layer(x)
        return x

    return through


def _residual(branch: Layer, shortcut: Layer) -> Layer:
    return lambda x: branch(x).add_(shortcut(x))


def _convolution(module: Any, elu: bool) -> Layer:
    conv, total = module.conv, int(module.padding_total)
    weight = conv.weight[:, :, None].contiguous(memory_format=torch.channels_last)
    left = total if module.causal else total - total // 2

    def convolve(x: Tensor) -> Tensor:
        padded = x.new_empty(len(x), x.shape[1] + total, x.shape[2])
        inner, right = padded[:, left : left + x.shape[1]], total - left
        if elu:  # torch's own ELU takes over half as long again.
            torch.maximum(x, torch.clamp(x, max=0, out=inner).mul_(math.log2(math.e)).exp2_().sub_(1), out=inner)
        else:
            inner.copy_(x)
        if left:
            padded[:, :left] = F.pad(inner[:, : left + 1].mT, (left, 0), module.pad_mode).mT[:, :left]
        if right:
            padded[:, -right:] = F.pad(inner[:, -right - 1 :].mT, (0, right), module.pad_mode).mT[:, -right:]
        image = padded[:, None].permute(0, 3, 1, 2)
        return F.conv2d(image, weight, conv.bias, (1, *conv.stride), 0, (1, *conv.dilation))[:, :, 0].mT

    return convolve


def _lstm(lstm: Any) -> Layer:
    """On a few rows, torch's own takes twice as long."""

    def recur(x: Tensor) -> Tensor:
        x = x.transpose(0, 1).contiguous()
        for from_input, from_state, input_bias, state_bias in lstm.all_weights:
            product, state, cell = _packed(from_state, x.shape[1]), torch.zeros_like(x[0]), torch.zeros_like(x[0])
            inputs, x = F.linear(x, from_input, input_bias + state_bias), torch.empty_like(x)
            for given, output in zip(inputs, x, strict=True):
                gates = product(state).add_(given)
                enter, keep, _, show = gates.sigmoid().chunk(4, 1)
                cell.mul_(keep).addcmul_(enter, gates.chunk(4, 1)[2].tanh())
                state = torch.mul(show, cell.tanh(), out=output)
        return x.transpose(0, 1)

    return recur


def _packed(weight: Tensor, rows: int) -> Layer:
    """`F.linear` for this many rows, with the weight laid out once in the order that oneDNN reads it."""
    if not torch.backends.mkldnn.is_available():
        return lambda x: F.linear(x, weight)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")
