"""How closely a round trip matches its original. Each measure takes the two as 1-D samples at RATE."""

import math

import numpy as np
import soxr
import torch
from torch import Tensor

from audiotrain.audio.beats import import_librosa
from audiotrain.codec.base import Codec
from audiotrain.utils.errors import UserError

RATE = 32000  # The same for every codec, so that their scores are comparable.
SHORTEST_SAMPLES = 4096  # The longest window of any measure.
SILENCE = 1e-4  # From the lowest sample to the highest.
SI_SNR_LIMIT_DB = 100
STFT_RESOLUTIONS = ((1024, 120, 600), (2048, 240, 1200), (512, 50, 240))  # The FFT's size, the hop and the window.
LEAST_POWER = 1e-7
EPSILON = torch.finfo(torch.float32).eps


def round_trip(codec: Codec, original: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """`Codec.round_trip` from and to RATE, whatever the codec's own rate."""
    tokens, decoded = codec.round_trip(_resampled(original, RATE, codec.sample_rate))
    if not np.isfinite(decoded).all():
        raise UserError("The codec decodes to numbers that are not finite. Check its weights.")
    restored = _resampled(decoded, codec.sample_rate, RATE)[: len(original)]
    return tokens, np.pad(restored, (0, len(original) - len(restored)))


def is_silent(samples: np.ndarray) -> bool:
    return bool(np.ptp(samples) < SILENCE)


def si_snr(original: np.ndarray, restored: np.ndarray) -> float:
    """The scale-invariant signal-to-noise ratio in dB, within SI_SNR_LIMIT_DB of 0."""
    signal_share = _correlation(original, restored) ** 2  # Of the round trip's power.
    floor = 10 ** (-SI_SNR_LIMIT_DB / 10)
    return 10 * math.log10(max(signal_share, floor) / max(1 - signal_share, floor))


def stft_distance(original: np.ndarray, restored: np.ndarray) -> float:
    """The mean of the two `stft_errors`. It is 0 for equal magnitudes, whatever the phases."""
    return float(stft_errors(torch.tensor(_padded(restored)), torch.tensor(_padded(original))).mean())


def stft_errors(estimate: Tensor, target: Tensor) -> Tensor:
    """Spectral convergence and the L1 distance between log magnitudes, each a mean over STFT_RESOLUTIONS."""
    errors = []
    for size, hop, window in STFT_RESOLUTIONS:
        taper = torch.hann_window(window, device=target.device)
        spectra = (torch.stft(x, size, hop, window, taper, return_complex=True) for x in (estimate, target))
        ours, theirs = ((one.real.square() + one.imag.square()).clamp(min=LEAST_POWER).sqrt() for one in spectra)
        convergence = (theirs - ours).norm() / (theirs.norm() + EPSILON)
        log_distance = ((theirs + EPSILON) / (ours + EPSILON)).log().abs().mean()
        errors.append(torch.stack([convergence, log_distance]))
    return torch.stack(errors).mean(0)


def onset_correlation(original: np.ndarray, restored: np.ndarray) -> float:
    """Pearson's r between the onset envelopes. It falls when attacks are smeared or late."""
    envelope = import_librosa().onset.onset_strength
    return _correlation(
        *(envelope(y=_padded(sound), sr=RATE, n_fft=1024, hop_length=320, n_mels=128) for sound in (original, restored))
    )


def chroma_correlation(original: np.ndarray, restored: np.ndarray) -> float:
    """Pearson's r between the chromagrams. It falls when notes are blurred or out of tune."""
    chroma = import_librosa().feature.chroma_stft
    return _correlation(
        *(chroma(y=_padded(sound), sr=RATE, n_fft=4096, hop_length=1024, tuning=0.0) for sound in (original, restored))
    )


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Pearson's r over all the values, or 0 if either array is constant."""
    first, second = (values.ravel() - values.mean(dtype=np.float64) for values in (first, second))
    scale = np.linalg.norm(first) * np.linalg.norm(second)
    return float(first @ second / scale) if scale else 0.0


def _padded(samples: np.ndarray) -> np.ndarray:
    return np.pad(samples, (0, max(SHORTEST_SAMPLES - len(samples), 0)))


def _resampled(samples: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    return samples if rate == new_rate else soxr.resample(samples, rate, new_rate)
