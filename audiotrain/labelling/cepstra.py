"""What the aligner hears: mel cepstra and their rates of change, every 10 ms."""

from functools import cache

import numpy as np
from scipy.fft import dct, rfft

RATE = 16000
STEP = 160
WINDOW = 400
FFT = 512
MELS = 32
CEPSTRA = 13
FRAMES_PER_SECOND = RATE // STEP
PRE_EMPHASIS = 0.97
RANGE_DB = 65  # Anything quieter than this, below a clip's loudest, is the same silence.
SPEECH_DB = 30  # Anything louder than this, below its loudest frame, is no pause.
OVER_NOISE_DB = 6  # Unless it is this near to the clip's noise.


def cepstra_of(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[frames, 3 * CEPSTRA] features that do not depend on the clip's level, and which frames are loud."""
    emphasised = samples - PRE_EMPHASIS * np.roll(samples, 1)
    padded = np.pad(emphasised, (WINDOW - STEP) // 2)
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::STEP]
    power = np.abs(rfft(frames * np.hanning(WINDOW).astype(np.float32), FFT)) ** 2 @ _mel_filters()
    power /= max(power.max(), 1e-20)

    cepstra = dct(np.log(power + 10 ** (-RANGE_DB / 10)), norm="ortho")[:, :CEPSTRA]
    slopes = _slope(cepstra)
    decibels = 10 * np.log10(power.sum(1) + 1e-12)
    over_noise = min(np.percentile(decibels, 5) + OVER_NOISE_DB, decibels.max() - SPEECH_DB / 2)
    is_loud = decibels >= max(decibels.max() - SPEECH_DB, over_noise)
    return np.hstack([cepstra, slopes, _slope(slopes)]).astype(np.float32), is_loud


def _slope(values: np.ndarray) -> np.ndarray:
    padded = np.pad(values, ((2, 2), (0, 0)), mode="edge")
    return (2 * (padded[4:] - padded[:-4]) + padded[3:-1] - padded[1:-3]) / 10


@cache
def _mel_filters() -> np.ndarray:
    """[bins, MELS]"""
    mels = np.log1p(np.fft.rfftfreq(FFT, 1 / RATE) / 700)
    places = mels / mels[-1] * (MELS + 1) - 1
    return np.maximum(1 - np.abs(places[:, None] - np.arange(MELS)), 0).astype(np.float32)
