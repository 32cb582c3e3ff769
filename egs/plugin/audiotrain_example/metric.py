import numpy as np

import audiotrain


class Brightness(audiotrain.Metric):
    """The mean spectral centroid, in Hz. A model that hisses is far above the real audio."""

    def __call__(self, sounds: list[np.ndarray], texts: list[str], sample_rate: int) -> float:
        return float(np.mean([_centroid(sound, sample_rate) for sound in sounds]))


def _centroid(sound: np.ndarray, sample_rate: int) -> float:
    magnitudes = np.abs(np.fft.rfft(sound)) + 1e-9
    return np.average(np.fft.rfftfreq(len(sound), 1 / sample_rate), weights=magnitudes)
