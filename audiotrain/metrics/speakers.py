"""Speaker similarity: how near a sound's voice is to real recordings of the speaker whom it should sound like."""

import warnings
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import soxr
import torch

from audiotrain.corpus.clip import Clip
from audiotrain.data.sampler import evenly
from audiotrain.errors import UserError, first_line
from audiotrain.pretrained import import_without
from audiotrain.randomness import random_state_kept

REFERENCE_CLIPS = 10
RATE = 16000
TRAINED_AT_DBFS = -30
SILENCE_DB = 40  # Under the sound's loudest frame.
# Its requirements include a voice detector that needs a compiler, and is not used here.
INSTALL = "pip install librosa && pip install --no-deps resemblyzer"


class SpeakerEncoder:
    """Resemblyzer's speaker-verification network (GE2E), whose package carries its weights."""

    def __init__(self, device: torch.device) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):  # It imports from SciPy by an old name.
                resemblyzer = import_without("resemblyzer", unused="webrtcvad")
        except ImportError as error:
            raise UserError(f"Speaker similarity needs Resemblyzer ({first_line(error)}): {INSTALL}") from error
        with random_state_kept(device):
            self._model = resemblyzer.VoiceEncoder(device, verbose=False).eval()

    def __call__(self, sound: np.ndarray, rate: int) -> np.ndarray:
        """A unit vector, which depends on neither the sound's level nor its pauses. Silence gives zeros."""
        import librosa

        samples = soxr.resample(sound, rate, RATE)
        if not samples.any():
            return np.zeros(self._model.linear.out_features)
        samples = samples / np.abs(samples).max()
        stretches = librosa.effects.split(samples, top_db=SILENCE_DB)
        speech = np.concatenate([samples[start:end] for start, end in stretches])
        gain = 10 ** (TRAINED_AT_DBFS / 20) / np.sqrt(np.mean(speech**2))
        return self._model.embed_utterance(gain * speech)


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
