"""Speaker similarity: how near a sound's voice is to real recordings of the speaker whom it should sound like."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from audiotrain.corpus.clip import Clip
from audiotrain.data.sampler import evenly
from audiotrain.labelling.speech.voices import RATE, SpeakerEncoder

REFERENCE_CLIPS = 10


class References:
    """What each speaker really sounds like, from a few clips spread through theirs. Unnamed speakers count as one."""

    def __init__(self, encoder: SpeakerEncoder, clips: Sequence[Clip]) -> None:
        self._encoder = encoder
        self._clips: dict[str, list[Clip]] = defaultdict(list)
        for clip in clips:
            self._clips[clip.speaker].append(clip)
        self._embeddings: dict[tuple[str, float, float], np.ndarray] = {}

    def others(self, speaker: str, without: Clip | None) -> list[Clip]:
        """The speaker's clips to compare with. None of them shares any audio with `without`."""
        chosen = evenly(self._clips[speaker], REFERENCE_CLIPS + 1)  # One is spare, for when it is being scored.
        others = [clip for clip in chosen if without is None or not _share_audio(clip, without)]
        return others[:REFERENCE_CLIPS]

    def similarity(self, sound: np.ndarray, rate: int, speaker: str, without: Clip | None = None) -> float:
        """The cosine between a sound and the mean of those `others`."""
        centroid = np.mean([self._embedding(clip) for clip in self.others(speaker, without)], axis=0)
        length = np.linalg.norm(centroid) or 1
        return float(self._encoder(sound, rate) @ centroid / length)

    def _embedding(self, clip: Clip) -> np.ndarray:
        key = (clip.path, clip.start, clip.duration)
        if key not in self._embeddings:
            sound = clip.read(RATE)
            self._embeddings[key] = self._encoder(sound, RATE)
        return self._embeddings[key]


def _share_audio(a: Clip, b: Clip) -> bool:
    """Whether they overlap in one file, or in copies of it."""
    same_file = a.path == b.path or (bool(a.digest) and a.digest == b.digest)
    return same_file and a.start < b.start + b.duration and b.start < a.start + a.duration
