"""Which clips a step trains on: a pure function of seed and step, whatever the devices."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import numbers_of
from audiotrain.utils.errors import UserError

BUCKET_RATIO = 1.12  # Of the longest to the shortest in a bucket, which pads about 5%.

Item = TypeVar("Item")


def evenly(items: list[Item], limit: int | None) -> list[Item]:
    """At most `limit` of the items, spread evenly through them. None or 0 keeps all."""
    if limit is None or not 0 < limit < len(items):
        return items
    return [items[n * len(items) // limit] for n in range(limit)]


class Sampler:
    """Draws each clip in proportion to its score: its duration times its weight, if those options are on."""

    def __init__(
        self,
        clips: Sequence[Clip],
        batch_size: int,
        seed: int,
        *,
        on_duration: bool = True,
        on_weight: bool = True,
        source_weights: Sequence[float] | None = None,
    ) -> None:
        """With `source_weights`, each source gets that share of the draws, however large it is."""
        scores = np.ones(len(clips))
        if on_duration:
            scores *= numbers_of(clips, "duration")
        if on_weight:
            scores *= numbers_of(clips, "weight")
        if source_weights:
            sources = numbers_of(clips, "source")
            totals = np.bincount(sources, scores, len(source_weights))
            for number, (total, weight) in enumerate(zip(totals, source_weights, strict=True), 1):
                if weight and not total:
                    raise UserError(f"Source {number} has no training clip to fill its share of datasource.weights.")
            scores *= (np.array(source_weights) / np.maximum(totals, 1e-12))[sources]
        if not scores.sum():
            raise UserError("Every training clip has weight 0. Fix the weights, or set dataset.sample_on_weight=false.")
        self.batch_size = batch_size
        self.seed = seed
        self.scores = scores
        self._cumulative_scores = np.cumsum(scores)

    def __call__(self, step: int) -> list[int]:
        """The clips of a step's global batch, drawn with replacement so that any corpus fills any batch."""
        rng = np.random.default_rng([self.seed, step])
        draws = rng.random(self.batch_size) * self._cumulative_scores[-1]
        return np.searchsorted(self._cumulative_scores, draws, "right").tolist()


class BucketSampler:
    """Draws variants of like length, so that little is padded. Each clip is drawn as often as `sampler` would."""

    def __init__(self, sampler: Sampler, frames: np.ndarray) -> None:
        """`frames` is [clips, variants]."""
        self._sampler = sampler
        self._variants = frames.shape[1]
        # The variants lie on a line, shortest first, and each takes up as much of it as its clip's score.
        lengths = frames.ravel()
        self._shortest_first = np.argsort(lengths, kind="stable")
        scores = sampler.scores[self._shortest_first // self._variants]
        self._edges = np.concatenate([[0], np.cumsum(scores)])
        self._buckets = (np.log(lengths[self._shortest_first]) / np.log(BUCKET_RATIO)).astype(int)

    def __call__(self, step: int) -> list[tuple[int, int]]:
        """The clip and variant of each row of a step's global batch."""
        rng = np.random.default_rng([self._sampler.seed, step])
        # One point on the line picks a bucket, and the batch is drawn from that bucket's stretch.
        bucket = self._buckets[self._positions_at(rng.random() * self._edges[-1])]
        bucket_positions = np.searchsorted(self._buckets, [bucket, bucket + 1])
        low, high = self._edges[bucket_positions]
        positions = self._positions_at(rng.uniform(low, high, self._sampler.batch_size))
        return [divmod(row, self._variants) for row in self._shortest_first[positions].tolist()]

    def _positions_at(self, points: float | np.ndarray) -> np.ndarray:
        return np.asarray(np.searchsorted(self._edges, points, "right") - 1)
