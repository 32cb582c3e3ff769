"""Choosing which pauses to cut in."""

import math
from collections.abc import Sequence

from audiotrain.labelling.speech.phrases import Phrase

SHORTEST_SECONDS = 2.0
LONGEST_SECONDS = 15.0
MAX_PAUSE_SECONDS = 2.0  # Within a clip.
SENTENCE_PAUSE_SECONDS = 0.3  # Most pauses within a sentence are shorter, and most between two are longer.
# What it costs that a clip is too short, where its silence can make up for that and where it cannot.
PADDING_COST = 10
LOSS_COST = 100


def grouped(phrases: Sequence[Phrase], gains: Sequence[float], shortest: float = SHORTEST_SECONDS) -> list[range]:
    """The best division of phrases into clips. `gains` has the worth of a cut after each, which may be negative."""
    best = [0.0] + [-math.inf] * len(phrases)  # For the phrases before each index.
    last_cut = [0] * len(best)
    for stop in range(1, len(best)):
        for first in reversed(range(stop)):
            if first < stop - 1 and not _may_join(phrases[first], phrases[stop - 1]):
                break
            score = best[first] + gains[stop - 1] - _cost(joined(phrases[first:stop]), shortest)
            if score > best[stop]:
                best[stop] = score
                last_cut[stop] = first

    groups = []
    stop = len(phrases)
    while stop:
        groups.append(range(last_cut[stop], stop))
        stop = last_cut[stop]
    return groups[::-1]


def cut_at_long_pauses(phrases: Sequence[Phrase], shortest: float) -> list[Phrase]:
    """Before the words are known, a pause's length is the best sign of a sentence's end."""
    gains = [min(phrase.pause_after, 1.0) - SENTENCE_PAUSE_SECONDS for phrase in phrases]
    return [joined(phrases[group.start : group.stop]) for group in grouped(phrases, gains, shortest)]


def joined(phrases: Sequence[Phrase]) -> Phrase:
    return phrases[-1]._replace(start=phrases[0].start, earliest=phrases[0].earliest)


def padded(phrase: Phrase) -> Phrase:
    """With as much of its silence as brings it up to the shortest length."""
    lacking = SHORTEST_SECONDS + 0.01 - (phrase.end - phrase.start)
    if lacking <= 0:
        return phrase
    end = min(phrase.end + max(lacking / 2, lacking - (phrase.start - phrase.earliest)), phrase.latest)
    start = max(end - SHORTEST_SECONDS - 0.01, phrase.earliest)
    return phrase._replace(start=round(start, 2), end=round(end, 2))


def _may_join(first: Phrase, last: Phrase) -> bool:
    """Whether `first` may be put before a clip that runs from the next phrase to `last`."""
    return first.joins_next and first.pause_after <= MAX_PAUSE_SECONDS and last.end - first.start < LONGEST_SECONDS


def _cost(clip: Phrase, shortest: float) -> float:
    if clip.end - clip.start >= shortest:
        return 0
    return PADDING_COST if clip.latest - clip.earliest > shortest else LOSS_COST
