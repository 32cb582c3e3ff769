"""Batches whose prompts hold each crop's own tune, and the cache of the clips' chroma."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from audiotrain import audio
from audiotrain.codec import chroma
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import disk_cached
from audiotrain.data.augment import Augmentation
from audiotrain.data.batches import BatchSource
from audiotrain.data.places import checked_places
from audiotrain.data.prompts import ConditionDropout
from audiotrain.data.variants import Segment, variant_of
from audiotrain.data.windows import Framing, check_unchanged
from audiotrain.nn.conditioners.melody import MelodyPrompt
from audiotrain.nn.conditioners.prompts import Prompt
from audiotrain.utils import console
from audiotrain.utils.cache_store import Store, key_of, locked

METHOD = 1  # Raise it when `chroma_of` changes its output.


@dataclass
class CachedChroma:
    store: Store
    places: np.ndarray  # [clips, variants]

    def __call__(self, clip: int, variant: int) -> np.ndarray:
        """A pitch class for each step of the whole variant."""
        return np.frombuffer(self.store.read_checked(self.places[clip, variant]), np.uint8)


@dataclass(kw_only=True)
class MelodySource(BatchSource):
    chroma: CachedChroma | None  # None reads the audio for every batch.
    steps: int  # Of a prompt's tune. Where a crop is shorter, the tune goes on past it, as it does in generating.
    melody_dropout: float
    mutes: bool  # Whether the null condition is a muted prompt, and not an empty one.

    def full_prompt(self, segment: Segment) -> Prompt:
        return MelodyPrompt.of(super().full_prompt(segment), self._tune(segment))

    def training_prompt(self, segment: Segment, dropout: ConditionDropout, rng: np.random.Generator) -> Prompt:
        if rng.random() < dropout.whole:
            return MelodyPrompt.of(super().full_prompt(segment), muted=True) if self.mutes else Prompt()
        prompt = super().training_prompt(segment, dropout.in_part(), rng)
        if rng.random() >= self.melody_dropout:
            return MelodyPrompt.of(prompt, self._tune(segment))
        return MelodyPrompt.of(prompt, muted=self.mutes and prompt.null)

    def _tune(self, segment: Segment) -> np.ndarray:
        start = segment.first * self.framing.hop / self.framing.sample_rate
        if self.chroma is None:
            speed = self.framing.true_speed(segment.audio)
            return chroma_of_clip(segment.audio.clip, speed, start, self.steps / chroma.STEPS_PER_SECOND)[: self.steps]
        whole = self.chroma(segment.clip, segment.variant)
        first = min(round(start * chroma.STEPS_PER_SECOND), len(whole) - 1)
        return whole[first : first + self.steps]


def chroma_of_clip(clip: Clip, speed: float = 1.0, start: float = 0.0, seconds: float = np.inf) -> np.ndarray:
    """Of a clip as it sounds at that speed, which also changes its pitch. The times are those at that speed."""
    samples = round(min(seconds, clip.duration / speed - start) * chroma.RATE)
    rate = round(chroma.RATE / speed)
    with closing(audio.stream(clip.ref, rate, clip.start + start * speed, clip.channel)) as blocks:
        found = chroma.chroma_of(_first(samples, blocks))
    check_unchanged(clip)
    return found


def cached_chroma(
    clips: Sequence[Clip], variants: int, framing: Framing, augmentation: Augmentation, cache: Path
) -> CachedChroma:
    """The chroma of each variant, working out whatever the cache lacks. Variants of one speed share theirs."""
    store = Store(cache / "chroma")
    keys = _keys(clips, variants, framing, augmentation)
    places = checked_places(store, keys)
    if (places["shard"] < 0).any():
        with locked(store.folder):
            rows = np.flatnonzero(store.locate(keys)["shard"] < 0)  # Another rank may just have made them.
            missing = {keys[row]: divmod(row, variants) for row in rows.tolist()}
            if missing:
                _store_chroma(store, missing, clips, framing, augmentation)
        places = checked_places(store, keys)
    return CachedChroma(store, places.reshape(len(clips), variants))


def _store_chroma(
    store: Store,
    missing: dict[bytes, tuple[int, int]],
    clips: Sequence[Clip],
    framing: Framing,
    augmentation: Augmentation,
) -> None:
    with store.appending() as put, console.progress("Finding tunes", len(missing)) as advance, audio.reading_forward():
        for key, (clip, number) in missing.items():
            speed = framing.true_speed(variant_of(clips[clip], number, augmentation))
            put({key: chroma_of_clip(clips[clip], speed).tobytes()})
            advance(1)


@disk_cached
def _keys(clips: Sequence[Clip], variants: int, framing: Framing, augmentation: Augmentation) -> np.ndarray:
    keys = []
    for clip in clips:
        for number in range(variants):
            speed = framing.true_speed(variant_of(clip, number, augmentation))
            keys.append(key_of(METHOD, clip.digest, clip.start, clip.duration, speed))
    return np.array(keys, "S16")


def _first(samples: int, blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    for block in blocks:
        if samples <= 0:
            return
        yield block[:samples]
        samples -= len(block)
