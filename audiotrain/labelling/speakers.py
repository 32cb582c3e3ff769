"""Speaker embeddings, and clustering them into speakers."""

import io
import math
from collections.abc import Sequence

import numpy as np
import soxr
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain.utils.devices import preserve_random_state
from audiotrain.utils.hub import file_from_wheel

# Resemblyzer cannot be installed without a compiler, so only its weights are taken.
WEIGHTS = ("resemblyzer", "0.1.4", "resemblyzer/pretrained.pt")
WEIGHTS_SHA256 = "39373b86598fa3da9fcddee6142382efe09777e8d37dc9c0561f41f0070f134e"
# The architecture and features of those weights.
RATE = 16000
FFT = 400
HOP = 160
MELS = 40
WIDTH = 256
LAYERS = 3
LEVEL_DBFS = -30
WINDOW_FRAMES = 160
WINDOW_STEP_FRAMES = 77
LEAST_SHARE_OF_WINDOW = 0.75  # A last window with less speech than this is not used.

SILENCE_DB = 40  # Below the loudest block.
SILENCE_BLOCK = 512
BLOCKS_AVERAGED = 4

MIN_SECONDS_TO_CLUSTER = 1.6  # A shorter utterance can be as far from its own speaker as from another.
MOST_CLUSTERED = 600
SAME_SPEAKER = 0.83  # The minimum similarity at which two clusters are merged.
# A prior on the cosine between two utterances of one speaker, for clusters too small to estimate it.
ASSUMED_COSINE = 0.7
ASSUMED_COSINE_WEIGHT = 2


class SpeakerEncoder(nn.Module):
    """Resemblyzer's speaker-verification network (GE2E): an LSTM over overlapping windows of a mel spectrogram."""

    filters: Tensor

    def __init__(self, device: torch.device) -> None:
        from transformers.audio_utils import mel_filter_bank

        super().__init__()
        with preserve_random_state(device):
            self.lstm = nn.LSTM(MELS, WIDTH, LAYERS, batch_first=True)
            self.linear = nn.Linear(WIDTH, WIDTH)
        # The file predates the format that weights_only reads. Its checksum proves that it is the published file.
        content = io.BytesIO(file_from_wheel(*WEIGHTS, sha256=WEIGHTS_SHA256))
        stored = torch.load(content, map_location="cpu", weights_only=False)["model_state"]
        self.load_state_dict({name: stored[name] for name in self.state_dict()})
        filters = mel_filter_bank(FFT // 2 + 1, MELS, 0, RATE / 2, RATE, norm="slaney", mel_scale="slaney")
        self.register_buffer("filters", torch.from_numpy(filters).float())
        self.to(device).eval()

    @torch.no_grad()
    def forward(self, audio: np.ndarray, rate: int) -> np.ndarray:
        """1-D audio to a [WIDTH] unit vector, independent of level and pauses. Silence gives zeros."""
        samples = soxr.resample(audio, rate, RATE)
        if not samples.any():
            return np.zeros(WIDTH)
        speech = _without_pauses(samples / np.abs(samples).max())
        speech = speech * 10 ** (LEVEL_DBFS / 20) / np.sqrt(np.mean(speech**2))
        spare_frames = max(len(speech) / HOP - LEAST_SHARE_OF_WINDOW * WINDOW_FRAMES, 0)
        window_count = math.floor(spare_frames / WINDOW_STEP_FRAMES) + 1

        padded = F.pad(torch.from_numpy(speech), (0, WINDOW_FRAMES * HOP)).to(self.filters)
        taper = torch.hann_window(FFT, device=padded.device)
        spectrum = torch.stft(padded, FFT, HOP, window=taper, pad_mode="constant", return_complex=True)
        mels = spectrum.abs().square().T @ self.filters  # [frames, MELS]
        windows = mels.unfold(0, WINDOW_FRAMES, WINDOW_STEP_FRAMES)[:window_count].transpose(1, 2)
        outputs, _ = self.lstm(windows)
        embeddings = F.normalize(self.linear(outputs[:, -1]).relu(), dim=1)
        return F.normalize(embeddings.sum(0), dim=0).cpu().numpy()


def _without_pauses(samples: np.ndarray) -> np.ndarray:
    energies = np.add.reduceat(samples**2, np.arange(0, len(samples), SILENCE_BLOCK))
    # Each block is judged by the energy on both sides of its start.
    around = np.convolve(energies, np.ones(BLOCKS_AVERAGED))[BLOCKS_AVERAGED // 2 - 1 :][: len(energies)]
    is_speech = around > around.max() * 10 ** (-SILENCE_DB / 10)
    return samples[np.repeat(is_speech, SILENCE_BLOCK)[: len(samples)]]


def cluster_speakers(embeddings: Sequence[Sequence[float]], seconds: Sequence[float]) -> list[int]:
    """A speaker number for each utterance. Long utterances are clustered, and each joins the nearest cluster."""
    vectors = np.array(embeddings)
    long_enough = vectors[np.array(seconds) >= MIN_SECONDS_TO_CLUSTER]
    if not len(long_enough):
        return [0] * len(vectors)
    centroids = _centroids(long_enough[:: math.ceil(len(long_enough) / MOST_CLUSTERED)])
    return (vectors @ centroids.T).argmax(1).tolist()


def _centroids(vectors: np.ndarray) -> np.ndarray:
    """Agglomerative clustering of unit vectors. Returns a unit vector for each cluster.

    The similarity of two clusters is the mean cosine between them, over the geometric mean of the cosines within each.
    So an actor, whose voice varies more than a newsreader's, still forms one cluster.
    """
    sums = vectors.copy()
    sizes = np.ones(len(vectors))
    while len(sums) > 1:
        products = sums @ sums.T
        to_others = (np.diag(products) - sizes) / sizes  # A member's mean sum of cosines with the other members.
        within = (to_others + ASSUMED_COSINE_WEIGHT * ASSUMED_COSINE) / (sizes - 1 + ASSUMED_COSINE_WEIGHT)
        scales = sizes * np.sqrt(within)
        similarities = np.triu(products / np.outer(scales, scales), 1)
        kept, merged = np.unravel_index(similarities.argmax(), similarities.shape)
        if similarities[kept, merged] < SAME_SPEAKER:
            break
        sums[kept] += sums[merged]
        sizes[kept] += sizes[merged]
        sums, sizes = np.delete(sums, merged, axis=0), np.delete(sizes, merged)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)
