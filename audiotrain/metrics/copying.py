"""How much of a sample is copied from the training set, by matching the first codebook's tokens.

A frame is copied if it lies in a second that agrees with a second of one training clip in 80% of its tokens.
Silence and held notes would match anything, so such a second must also have several different tokens.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

AGREEMENT = 0.8
SEED = 4  # Frames. At that agreement some run this long is exact, so only places that share one are compared.
FEWEST_DIFFERENT = 8


def copied_shares(samples: Sequence[np.ndarray], training: Iterable[np.ndarray], window: int) -> list[float]:
    """For each [T] sample, the share of its frames that are copied. `window` is the frames in a second."""
    places = defaultdict(list)
    for number, sample in enumerate(samples):
        for at, seed in zip(*_seeds(sample), strict=True):
            places[seed].append((number, at))
    known, copied = np.array(list(places), np.uint64), [np.zeros(len(sample), bool) for sample in samples]
    varied = [_varied(sample, window) for sample in samples]
    for clip in training:
        starts, seeds = _seeds(clip)
        found = np.isin(seeds, known)
        pairs = zip(starts[found].tolist(), seeds[found], strict=True)
        for number, shift in Counter((n, start - at) for start, seed in pairs for n, at in places[seed]):
            first, last = max(-shift, 0), min(len(samples[number]), len(clip) - shift)
            if last - first >= window:
                agreeing = np.convolve(
                    samples[number][first:last] == clip[first + shift : last + shift], np.ones(window), "valid"
                )
                for at in np.flatnonzero((agreeing >= AGREEMENT * window) & varied[number][first : last - window + 1]):
                    copied[number][first + at : first + at + window] = True
    return [float(frames.mean()) for frames in copied]


def _seeds(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of SEED tokens starts, and the run as one number. Runs of one token are left out."""
    if len(tokens) < SEED:
        return np.zeros(0, int), np.zeros(0, np.uint64)
    runs = sliding_window_view(tokens.astype(np.uint64), SEED)
    starts = np.flatnonzero((runs != runs[:, :1]).any(1))
    return starts, (runs[starts] << np.arange(0, 16 * SEED, 16, dtype=np.uint64)).sum(1, dtype=np.uint64)


def _varied(tokens: np.ndarray, window: int) -> np.ndarray:
    return np.array(
        [len(set(tokens[at : at + window])) >= FEWEST_DIFFERENT for at in range(len(tokens) - window + 1)], bool
    )
