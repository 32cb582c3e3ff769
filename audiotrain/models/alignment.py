"""Where in its text a model looks at each frame. A diagonal shows that it has learnt to read."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from audiotrain.nn.attention import CrossAttention
from audiotrain.nn.context import Context
from audiotrain.nn.lm import LanguageModel
from audiotrain.utils.errors import UserError


def sharpest_attention(lm: LanguageModel, tokens: Tensor, context: Context | None) -> Tensor:
    """[S, T]: how each frame of [K, T] tokens attends to the text, in the head that does so most sharply."""
    heads = _attention_maps(lm, tokens, context)
    # Sharp along both axes: a head that stares at one symbol throughout is not an alignment.
    frame_sharpness = heads.amax(2).mean(1)
    symbol_sharpness = heads.amax(1).mean(1)
    sharpest = (frame_sharpness * symbol_sharpness).argmax()
    return heads[sharpest].T


def _attention_maps(lm: LanguageModel, tokens: Tensor, context: Context | None) -> Tensor:
    """[heads, T, S], for the heads of every layer."""
    maps: list[Tensor] = []

    def record(layer: Any, arguments: tuple[Any, ...]) -> None:
        maps.append(layer.weights(*arguments)[0])

    with ExitStack() as hooks:
        for layer in lm.modules():
            if isinstance(layer, CrossAttention):
                hooks.enter_context(layer.register_forward_pre_hook(record))
        lm.teacher_forced_logits(tokens[None], context)
    if context is None or not maps:
        raise UserError("This model does not read its text by cross-attention, so it has no alignment to show.")

    first = context.prefix_length + lm.delay_pattern.min_delay
    return torch.cat(maps)[:, first : first + tokens.shape[1]]
