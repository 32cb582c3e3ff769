"""A frozen text encoder's states for the captions that it has lately seen."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

MAX_NUMBERS = 1 << 25  # 134 MB, or about 2,000 captions under T5-base.

Encode = Callable[[Tensor, Tensor], Tensor]  # From [B, S] ids and their mask to [B, S, D] states.
Caption = tuple[int, ...]


class KnownStates:
    """Call it in place of `encode`. The captions that were used longest ago make room for new ones."""

    def __init__(self) -> None:
        self._states: OrderedDict[Caption, Tensor] = OrderedDict()
        self._numbers = 0

    def __call__(self, encode: Encode, ids: Tensor, mask: Tensor) -> Tensor:
        """Padding comes last in each row, and its states are zeros."""
        rows = zip(ids.tolist(), mask.sum(1).tolist(), strict=True)
        captions = [tuple(row[:length]) for row, length in rows]
        unknown = {caption: row for row, caption in enumerate(captions) if caption not in self._states}
        if ids.is_cpu:
            # Alone, so that a resumed run gets the same bits, whichever captions it then meets together.
            for caption, row in unknown.items():
                alone = (slice(row, row + 1), slice(len(caption)))
                self._add(caption, encode(ids[alone], mask[alone])[0])
        elif unknown:
            encoded = encode(ids, mask)
            for caption, row in unknown.items():
                self._add(caption, encoded[row, : len(caption)].clone())

        states = pad_sequence([self._use(caption).to(ids.device) for caption in captions], batch_first=True)
        self._forget_the_oldest()
        return torch.nn.functional.pad(states, (0, 0, 0, ids.shape[1] - states.shape[1]))

    def _add(self, caption: Caption, states: Tensor) -> None:
        self._states[caption] = states
        self._numbers += states.numel()

    def _use(self, caption: Caption) -> Tensor:
        self._states.move_to_end(caption)
        return self._states[caption]

    def _forget_the_oldest(self) -> None:
        while self._numbers > MAX_NUMBERS:
            _, states = self._states.popitem(last=False)
            self._numbers -= states.numel()
