"""The released functions of the delay pattern, which knew only MusicGen's."""

from torch import Tensor

from audiotrain.model.delay import DelayPattern


def delay(tokens: Tensor, filler: int) -> Tensor:
    return DelayPattern.staggered(tokens.shape[1]).apply(tokens, filler)


def undelay(delayed: Tensor) -> Tensor:
    return DelayPattern.staggered(delayed.shape[1]).undo(delayed)
