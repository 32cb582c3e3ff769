"""Speaker diarisation with no trained model: which stretches of speech share a voice.

Each frame of a stretch is matched to the nearest frame of another stretch, by their mel cepstra. The closest matches
are between the same speech sounds, so their distance depends on the voices more than on the words. Stretches are
clustered by that distance, and two clusters count as two speakers only if they lie well apart.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.fft import dct, rfft

from audiotrain.labelling.speech.activity import RATE

WINDOW = 640
STEP = 160
FFT = 1024
MELS = 60
CEPSTRA = 30
FLOOR = 1e-4  # Of the mean power. It keeps background noise out of the cepstra.
SPEECH_DB = 22  # Frames that are further below a stretch's loud ones are pauses.
FRAMES_KEPT = 70
# A stretch's mean cepstrum shows both the voice and the microphone, so only this share of it is removed.
MEAN_REMOVED = 0.3

MOST_CLUSTERED = 300  # Stretches. The others are given to the nearest cluster, as are those that are too short.
MOST_SPEAKERS = 10
# Two clusters are two speakers if they pass two tests, on log distances. First, the mean distance between them exceeds
# the mean within them by this much, and by the allowance over the smaller's size, since a few stretches prove little.
MIN_SEPARATION = 0.1
SMALL_CLUSTER_ALLOWANCE = 0.6
# Second, the smaller's stretches are this much further from their nearest neighbours in the larger than the larger's
# own stretches are. One speaker's takes of the same words are a tight cluster too, but they fail this test.
MIN_NEIGHBOUR_GAP = 0.35
NEIGHBOUR_SHARE = 0.2


def voice_frames(samples: np.ndarray) -> np.ndarray:
    """[at most FRAMES_KEPT, CEPSTRA], from across the speech in the samples. They do not depend on its level."""
    padded = np.pad(samples, (0, max(WINDOW - len(samples), 0)))
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::STEP]
    power = np.abs(rfft((frames - frames.mean(1, keepdims=True)) * np.hanning(WINDOW), FFT)) ** 2 + 1e-20
    decibels = 10 * np.log10(power.sum(1))
    mels = np.log1p(np.fft.rfftfreq(FFT, 1 / RATE) / 700)
    filters = np.maximum(1 - np.abs((mels / mels[-1] * (MELS + 1) - 1)[:, None] - np.arange(MELS)), 0)
    bands = power[decibels > np.percentile(decibels, 95) - SPEECH_DB] @ filters
    cepstra = dct(np.log(bands + FLOOR * bands.mean()), norm="ortho")[:, 1 : CEPSTRA + 1]
    cepstra -= MEAN_REMOVED * cepstra.mean(0)
    return cepstra[_spread(len(cepstra), FRAMES_KEPT)].astype(np.float32)


def speakers_of(stretches: Sequence[np.ndarray]) -> list[int]:
    """A number for the speaker of each stretch, from its `voice_frames`."""
    long_enough = np.flatnonzero([len(frames) == FRAMES_KEPT for frames in stretches])
    if len(long_enough) < 3:
        return [0] * len(stretches)
    chosen = long_enough[_spread(len(long_enough), MOST_CLUSTERED)]
    references = np.stack([stretches[index] for index in chosen])
    scale = np.sqrt(references.var(1).mean(0)) + 1e-6
    references = references / scale
    among_chosen = np.stack([_distances(frames, references) for frames in references])
    among_chosen = (among_chosen + among_chosen.T) / 2
    clusters = _clusters(among_chosen)
    if len(clusters) == 1:
        return [0] * len(stretches)

    speakers = {int(chosen[member]): number for number, cluster in enumerate(clusters) for member in cluster}
    spreads = np.array([_within(among_chosen, cluster, clusters[0]) for cluster in clusters])
    for index in set(range(len(stretches))) - speakers.keys():
        distances = _distances(stretches[index] / scale, references)
        speakers[index] = int(np.argmin([distances[cluster].mean() for cluster in clusters] - spreads / 2))
    return [speakers[index] for index in range(len(stretches))]


def _spread(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _distances(frames: np.ndarray, references: np.ndarray) -> np.ndarray:
    """For each reference stretch, the log of the mean squared distance of the frames that match it best."""
    others = references.reshape(-1, CEPSTRA)
    squares = (others**2).sum(1)[:, None] - 2 * others @ frames.T + (frames**2).sum(1)
    nearest = squares.reshape(len(references), FRAMES_KEPT, len(frames)).min(1)
    return np.log(np.sort(nearest)[:, : max(len(frames) // 3, 1)].mean(1).clip(1e-3))


def _clusters(distances: np.ndarray) -> list[np.ndarray]:
    """The indices of each speaker's stretches, the largest cluster first. Too many are made, and then merged."""
    filled = distances.copy()
    np.fill_diagonal(filled, np.inf)
    np.fill_diagonal(filled, filled.min(1))
    profiles = filled - filled.mean(1, keepdims=True)
    numbers = fcluster(linkage(profiles, "ward"), min(MOST_SPEAKERS, len(distances) // 3 + 1), "maxclust")
    clusters = [np.flatnonzero(numbers == number) for number in np.unique(numbers)]
    while True:
        alike = {}
        for pair in combinations(range(len(clusters)), 2):
            margins = _margins(distances, *sorted((clusters[index] for index in pair), key=len))
            if min(margins) <= 0:
                alike[pair] = sum(margins)
        if not alike:
            return sorted(clusters, key=len, reverse=True)
        first, second = min(alike, key=alike.__getitem__)
        clusters[first] = np.concatenate([clusters[first], clusters.pop(second)])


def _margins(distances: np.ndarray, smaller: np.ndarray, larger: np.ndarray) -> tuple[float, float]:
    """By how much two clusters pass each of the two tests for being two speakers."""
    if len(larger) == 1:
        return 0.0, 0.0
    between = distances[np.ix_(smaller, larger)]
    within = (_within(distances, larger, larger) + _within(distances, smaller, larger)) / 2
    separation = between.mean() - within - SMALL_CLUSTER_ALLOWANCE / len(smaller)
    count = max(int(NEIGHBOUR_SHARE * len(larger)), 1)
    own_neighbours = np.sort(distances[np.ix_(larger, larger)])[:, 1 : count + 1]  # The nearest of all is itself.
    gap = np.sort(between)[:, :count].mean() - own_neighbours.mean()
    return separation - MIN_SEPARATION, gap - MIN_NEIGHBOUR_GAP


def _within(distances: np.ndarray, cluster: np.ndarray, larger: np.ndarray) -> float:
    """The mean distance between a cluster's stretches.

    A single stretch has none, and two may be close only because they have the same words. Such a cluster is taken to
    be at least as wide as a `larger` one.
    """
    clusters = [cluster] if len(cluster) > 2 else [cluster, larger]
    blocks = [distances[np.ix_(members, members)] for members in clusters if len(members) > 1]
    return max(float(block[np.triu_indices(len(block), 1)].mean()) for block in blocks)
