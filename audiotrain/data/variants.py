"""A clip's variants: its audio as the codec is given it, clean or augmented."""

from typing import NamedTuple

from audiotrain.corpus.clip import Clip
from audiotrain.data.augment import Augmentation
from audiotrain.utils.cache_store import key_of

SEED_BYTES = 7  # So that a seed fits a signed 64-bit integer.


class Variant(NamedTuple):
    clip: Clip
    speed: float = 1.0
    seed: int | None = None  # For the transforms. None is the clean audio.


class Segment(NamedTuple):
    """The run of frames that fills one row of a batch."""

    clip: int  # The clip's index among the batch source's clips.
    variant: int  # The variant's number.
    audio: Variant  # What those two stand for.
    first: int
    frames: int


def variant_of(clip: Clip, variant: int, augmentation: Augmentation) -> Variant:
    """A clip's cached variant by its number. 0 is clean, and the rest are seeded by the clip's content."""
    if variant == 0:
        return Variant(clip)
    clip_seed = int.from_bytes(key_of(clip.digest, clip.start)[:SEED_BYTES])
    seed = clip_seed + variant
    return Variant(clip, augmentation.speed(clip, seed), seed)
