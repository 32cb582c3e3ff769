"""Which clips a step trains on: a pure function of seed and step, whatever the devices."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from audiotrain.corpus.clip import Clip
from audiotrain.errors import UserError

BUCKET_RATIO = 1.12  # Of the longest to the shortest in a bucket, which pads about 5%.

Item = TypeVar("Item")


def evenly(items: list[Item], most: int | None) -> list[Item]:
    """At most `most` of the items, spread evenly through them. None or 0 keeps all."""
    if most is None or not 0 < most < len(items):
        return items
    return [items[n * len(items) // most] for n in range(most)]


class Sampler:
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
        self.batch_size, self.seed = batch_size, seed
        scores = np.array([(c.duration if on_duration else 1.0) * (c.weight if on_weight else 1.0) for c in clips])
        if source_weights:
            sources = np.array([clip.source for clip in clips])
            totals = np.bincount(sources, scores, len(source_weights))
            for index, (total, weight) in enumerate(zip(totals, source_weights, strict=True), 1):
                if weight and not total:
                    raise UserError(f"Source {index} has no training clip to fill its share of datasource.weights.")
            scores *= (np.array(source_weights) / np.maximum(totals, 1e-12))[sources]
        if not scores.sum():
            raise UserError(
                "Every training clip has weight 0. Mend the weights, or set dataset.sample_on_weight=false."
            )
        self.scores, self._bounds = scores, np.cumsum(scores)

    def __call__(self, step: int) -> list[int]:
        """The clips of a step's global batch, drawn with replacement so that any corpus fills any batch."""
        draws = np.random.default_rng([self.seed, step]).random(self.batch_size)
        return np.searchsorted(self._bounds, draws * self._bounds[-1], "right").tolist()


class BucketSampler:
    """Draws takes of like length, so that little is padded. Each clip is drawn as often as `sampler` would."""

    def __init__(self, sampler: Sampler, frames: np.ndarray) -> None:
        """`frames` is [clips, variants]."""
        self._sampler, self._variants = sampler, frames.shape[1]
        self._order = np.argsort(frames.ravel(), kind="stable")
        self._buckets = (np.log(frames.ravel()[self._order]) / np.log(BUCKET_RATIO)).astype(int)
        self._bounds = np.concatenate([[0], np.cumsum(sampler.scores[self._order // self._variants])])

    def __call__(self, step: int) -> list[tuple[int, int]]:
        """The clip and variant of each row of a step's global batch."""
        rng = np.random.default_rng([self._sampler.seed, step])
        bucket = self._buckets[np.searchsorted(self._bounds, rng.random() * self._bounds[-1], "right") - 1]
        low, high = self._bounds[np.searchsorted(self._buckets, [bucket, bucket + 1])]
        drawn = np.searchsorted(self._bounds, rng.uniform(low, high, self._sampler.batch_size), "right") - 1
        return [divmod(take, self._variants) for take in self._order[drawn].tolist()]
