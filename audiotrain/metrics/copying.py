"""How much of a sample is copied from the training set, by matching the first codebook's tokens.

A frame is copied if it lies in a second that agrees with a second of one training clip in 80% of its tokens.
Silence and held notes would match anything, so such a second must also have several different tokens.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

AGREEMENT = 0.8
SEED = 4  # Frames. At that agreement some run this long is exact, so only places that share one are compared.
FEWEST_DIFFERENT = 8
AT_ONCE = 2048  # Alignments. Repetitive music has millions.


def copied_shares(samples: Sequence[np.ndarray], training: Iterable[np.ndarray], window: int) -> list[float]:
    """For each [T] sample, the share of its frames that are copied. `window` is the frames in a second."""
    if (longest := max(map(len, samples), default=0)) < window:
        return [0.0] * len(samples)
    table, varied = np.full((len(samples), longest), -1, np.int32), np.zeros((len(samples), longest - window + 1), bool)
    for number, sample in enumerate(samples):
        table[number, : len(sample)] = sample
        for at in range(len(sample) - window + 1):
            varied[number, at] = len(set(sample[at : at + window])) >= FEWEST_DIFFERENT
    index, copied = _Index(samples), np.zeros_like(varied)  # By each second's first frame.
    for clip in training:
        aligned = sliding_window_view(np.pad(clip.astype(np.int32), longest, constant_values=-2), longest)
        alignments = index.alignments(clip)
        for first in range(0, alignments.shape[1], AT_ONCE):
            numbers, shifts = alignments[:, first : first + AT_ONCE]
            same = np.pad(table[numbers] == aligned[longest + shifts], ((0, 0), (1, 0))).cumsum(1, dtype=np.int32)
            rows, starts = np.nonzero(same[:, window:] - same[:, :-window] >= AGREEMENT * window)
            inside = (starts + shifts[rows] >= 0) & (starts + shifts[rows] + window <= len(clip))
            copied[numbers[rows[inside]], starts[inside]] = True
    covered = [np.convolve(starts, np.ones(window)) > 0 for starts in copied & varied]
    return [float(frames.sum() / max(len(sample), 1)) for frames, sample in zip(covered, samples, strict=True)]


class _Index:
    """Where the samples have each run of SEED tokens."""

    def __init__(self, samples: Sequence[np.ndarray]) -> None:
        starts, seeds = zip(*map(_seeds, samples), strict=True)
        order = np.argsort(np.concatenate(seeds))
        self._seeds, self._starts = np.concatenate(seeds)[order], np.concatenate(starts)[order]
        self._numbers, self._count = np.repeat(np.arange(len(samples)), list(map(len, seeds)))[order], len(samples)

    def alignments(self, clip: np.ndarray) -> np.ndarray:
        """[2, N]: a sample's number, and where in the clip it would start for the two to share a run."""
        starts, seeds = _seeds(clip)
        first = np.searchsorted(self._seeds, seeds)
        counts = np.searchsorted(self._seeds, seeds, "right") - first
        hits = np.arange(counts.sum()) + np.repeat(first + counts - counts.cumsum(), counts)
        shifts = np.repeat(starts, counts) - self._starts[hits]
        return np.stack(np.divmod(np.unique(shifts * self._count + self._numbers[hits]), self._count)[::-1])


def _seeds(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of SEED tokens starts, and the run as one number. Runs of one token are left out."""
    if len(tokens) < SEED:
        return np.zeros(0, int), np.zeros(0, np.uint64)
    runs = sliding_window_view(tokens.astype(np.uint64), SEED)
    starts = np.flatnonzero((runs != runs[:, :1]).any(1))
    return starts, (runs[starts] << np.arange(0, 16 * SEED, 16, dtype=np.uint64)).sum(1, dtype=np.uint64)
