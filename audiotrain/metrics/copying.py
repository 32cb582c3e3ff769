"""How much of a sample is copied from the training set, by matching the first codebook's tokens.

A frame is copied if it lies in a second that agrees with a second of one training clip in 80% of its tokens.
Silence and held notes would match anything, so such a second must also have several different tokens.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

AGREEMENT = 0.8
MIN_DISTINCT_TOKENS = 8
NGRAM_FRAMES = 4  # At that agreement some run this long is exact, so only places that share one are compared.
TOKEN_BITS = 16
ALIGNMENTS_PER_BATCH = 2048  # Repetitive music has millions.
# Neither is a token, and they differ, so padding agrees with nothing.
SAMPLE_PADDING = -1
CLIP_PADDING = -2


def copied_shares(samples: Sequence[np.ndarray], training: Iterable[np.ndarray], window: int) -> list[float]:
    """For each [T] sample, the share of its frames that are copied. `window` is the frames in a second."""
    longest = max(map(len, samples), default=0)
    if longest < window:
        return [0.0 for _ in samples]
    padded = np.full((len(samples), longest), SAMPLE_PADDING, np.int32)
    for number, sample in enumerate(samples):
        padded[number, : len(sample)] = sample

    index = _NgramIndex(samples)
    matched = np.zeros((len(samples), longest - window + 1), bool)  # By each window's first frame.
    for clip in training:
        _mark_matches(matched, padded, clip, index, window)
    return [_covered_share(sample, starts, window) for sample, starts in zip(samples, matched, strict=True)]


class _NgramIndex:
    """Where the samples have each n-gram, sorted by n-gram for binary search."""

    def __init__(self, samples: Sequence[np.ndarray]) -> None:
        starts, ngrams = zip(*map(_ngrams, samples), strict=True)
        numbers = np.repeat(np.arange(len(samples)), list(map(len, ngrams)))
        all_ngrams = np.concatenate(ngrams)
        order = np.argsort(all_ngrams)
        self._ngrams = all_ngrams[order]
        self._starts = np.concatenate(starts)[order]
        self._numbers = numbers[order]
        self._sample_count = len(samples)

    def alignments(self, clip: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Two [N] arrays: a sample's number, and where in the clip it would start for the two to share an n-gram."""
        clip_starts, ngrams = _ngrams(clip)
        first = np.searchsorted(self._ngrams, ngrams, "left")
        counts = np.searchsorted(self._ngrams, ngrams, "right") - first
        # Each n-gram's range of hits, first to first + count, laid end to end.
        range_offsets = counts.cumsum() - counts
        hits = np.arange(counts.sum()) + np.repeat(first - range_offsets, counts)
        shifts = np.repeat(clip_starts, counts) - self._starts[hits]
        # Packed into one integer each, the pairs are quick to rid of repeats.
        pairs = np.unique(shifts * self._sample_count + self._numbers[hits])
        shifts, numbers = np.divmod(pairs, self._sample_count)
        return numbers, shifts


def _mark_matches(matched: np.ndarray, samples: np.ndarray, clip: np.ndarray, index: _NgramIndex, window: int) -> None:
    """Set `matched` at the start of each window of the [N, T] samples that agrees with a window of the clip."""
    length = samples.shape[1]
    padded_clip = np.pad(clip.astype(np.int32), length, constant_values=CLIP_PADDING)
    shifted_clips = sliding_window_view(padded_clip, length)
    all_numbers, all_shifts = index.alignments(clip)
    for first in range(0, len(all_numbers), ALIGNMENTS_PER_BATCH):
        numbers = all_numbers[first : first + ALIGNMENTS_PER_BATCH]
        shifts = all_shifts[first : first + ALIGNMENTS_PER_BATCH]
        agreeing = _window_sums(samples[numbers] == shifted_clips[length + shifts], window)
        rows, starts = np.nonzero(agreeing >= AGREEMENT * window)
        starts_in_clip = starts + shifts[rows]
        inside = (starts_in_clip >= 0) & (starts_in_clip + window <= len(clip))
        matched[numbers[rows[inside]], starts[inside]] = True


def _window_sums(flags: np.ndarray, window: int) -> np.ndarray:
    """[N, T] to [N, T - window + 1]: how many flags are set in the window that starts at each frame."""
    running = np.pad(flags, ((0, 0), (1, 0))).cumsum(1, dtype=np.int32)
    return running[:, window:] - running[:, :-window]


def _covered_share(sample: np.ndarray, matched: np.ndarray, window: int) -> float:
    """The share of a sample's frames that lie in a matched window with enough different tokens."""
    copied = np.zeros(len(sample), bool)
    for start in np.flatnonzero(matched):
        tokens = sample[start : start + window]
        if len(tokens) == window and len(set(tokens)) >= MIN_DISTINCT_TOKENS:
            copied[start : start + window] = True
    return float(copied.sum() / max(len(sample), 1))


def _ngrams(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each n-gram starts, and the n-gram packed into one number. Those that repeat one token are left out."""
    if len(tokens) < NGRAM_FRAMES:
        return np.zeros(0, int), np.zeros(0, np.uint64)
    ngrams = sliding_window_view(tokens.astype(np.uint64), NGRAM_FRAMES)
    starts = np.flatnonzero((ngrams != ngrams[:, :1]).any(1))
    bit_offsets = np.arange(0, TOKEN_BITS * NGRAM_FRAMES, TOKEN_BITS, dtype=np.uint64)
    return starts, (ngrams[starts] << bit_offsets).sum(1, dtype=np.uint64)
