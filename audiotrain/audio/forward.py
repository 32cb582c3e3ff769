"""Reading many stretches of one long file in order, without decoding it from its start for each.

An MP3 or M4A cannot be sought to the sample, so each read would otherwise cost as much as all the audio before it.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace

import numpy as np

from audiotrain.audio.decoding import Decoder, decode, failures_named
from audiotrain.audio.members import AudioRef

BLOCKS_KEPT = 4  # A read runs a block or two past its end, and the next may start a little before that.


class _Tape:
    """An open file, and the last blocks that were decoded from it."""

    def __init__(self, ref: AudioRef, decoder: Decoder) -> None:
        self.ref = ref
        self._decoder = decoder
        self._recent: deque[np.ndarray] = deque(maxlen=BLOCKS_KEPT)
        self._position = 0

    @property
    def earliest_frame(self) -> int:
        return self._position - sum(map(len, self._recent))

    def decoder(self) -> Decoder:
        """For one read, which starts at the earliest frame."""
        first = self.earliest_frame
        return replace(self._decoder, blocks=self._blocks(), seek=lambda frame: first)

    def _blocks(self) -> Iterator[np.ndarray]:
        yield from list(self._recent)
        for block in self._decoder.blocks:
            self._recent.append(block)
            self._position += len(block)
            yield block


class _Deck(ExitStack):
    tape: _Tape | None = None


_deck: ContextVar[_Deck | None] = ContextVar("deck", default=None)


@contextmanager
def reading_forward() -> Iterator[None]:
    """Within this, a read that starts later in the same file carries on from the one before. Samples are the same."""
    outer = _deck.get()
    with _Deck() as deck:
        _deck.set(deck)
        try:
            yield
        finally:
            _deck.set(outer)


@contextmanager
def decode_from(ref: AudioRef, seconds: float) -> Iterator[Decoder]:
    """As `decode`, for a read that will seek to that time."""
    deck = _deck.get()
    if deck is None:
        with decode(ref) as decoder:
            yield decoder
        return

    tape = deck.tape
    if tape and tape.ref == ref and tape.earliest_frame <= round(seconds * tape.decoder().rate):
        decoder = tape.decoder()
    else:
        deck.close()
        decoder = deck.enter_context(decode(ref))
        deck.tape = None if decoder.can_seek else _Tape(ref, decoder)
        decoder = deck.tape.decoder() if deck.tape else decoder
    with failures_named(ref):
        yield decoder
