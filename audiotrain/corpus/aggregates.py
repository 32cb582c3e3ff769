"""A field of every clip, or its total."""

from collections.abc import Iterable, Sequence

import numpy as np

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.index.remembering import disk_cached, disk_cached_texts


@disk_cached
def numbers_of(clips: Sequence[Clip], field: str) -> np.ndarray:
    return np.array([getattr(clip, field) for clip in clips])


@disk_cached_texts
def texts_of(clips: Sequence[Clip]) -> Iterable[str]:
    return (clip.text for clip in clips)


@disk_cached
def seconds_of(clips: Sequence[Clip]) -> float:
    return sum(clip.duration for clip in clips)


@disk_cached
def count_captioned(clips: Sequence[Clip]) -> int:
    return sum(clip.captioned for clip in clips)
