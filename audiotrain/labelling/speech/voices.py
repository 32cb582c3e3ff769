"""Telling voices apart."""

import warnings
from collections.abc import Sequence

import numpy as np
import soxr
import torch

from audiotrain.errors import UserError, first_line
from audiotrain.pretrained import import_without
from audiotrain.randomness import random_state_kept

RATE = 16000
TRAINED_AT_DBFS = -30
SILENCE_DB = 40  # Under the sound's loudest frame.
# Its requirements include a voice detector that needs a compiler, and is not used here.
INSTALL = "pip install librosa && pip install --no-deps resemblyzer"

ROUNDS = 5
MIN_SECONDS_TO_JUDGE = 1.6  # In less, a voice is as far from its own mean as another is.
# A clip is another voice's if its cosine with the main voice's mean is this far below those of that voice's own
# clips. So an actor, who varies more than a newsreader, is allowed more.
OWN_CLIPS_PERCENTILE = 75
MAX_SHORTFALL = 0.15
SHORT_CLIP_ALLOWANCE = 0.12  # Divided by its seconds, since a short clip shows less of a voice.


class MissingEncoder(UserError):
    """Resemblyzer is not installed."""


class SpeakerEncoder:
    """Resemblyzer's speaker-verification network (GE2E), whose package carries its weights."""

    def __init__(self, device: torch.device) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):  # It imports from SciPy by an old name.
                resemblyzer = import_without("resemblyzer", unused="webrtcvad")
        except ImportError as error:
            raise MissingEncoder(f"Speaker similarity needs Resemblyzer ({first_line(error)}): {INSTALL}") from error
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


def other_voices(embeddings: Sequence[Sequence[float]], seconds: Sequence[float]) -> list[bool]:
    """For each clip, whether its voice is another than the one that speaks most."""
    vectors = np.array(embeddings)
    lengths = np.array(seconds)
    is_main = np.ones(len(vectors), bool)
    for _ in range(ROUNDS):  # The nearer half draws the mean away from any other voice.
        mean = lengths[is_main] @ vectors[is_main]
        similarities = vectors @ mean / (np.linalg.norm(mean) or 1)
        is_main = similarities >= np.median(similarities)
    shortfalls = np.percentile(similarities, OWN_CLIPS_PERCENTILE) - similarities
    is_far = shortfalls > MAX_SHORTFALL + SHORT_CLIP_ALLOWANCE / lengths
    return (is_far & (lengths >= MIN_SECONDS_TO_JUDGE)).tolist()
