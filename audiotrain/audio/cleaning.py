"""Removing noise and reverberation from speech, in two stages.

1. Weighted prediction error (WPE) predicts the late reverberation from earlier frames and subtracts it, which restores
   the harmonics and so the pitch. Its filter is fitted on many clips of one room, since a single clip is too short.
2. The network of `room` turns down the bands that still hold noise or reverberation.
"""

from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from audiotrain.audio.room import analyse, band_weights, samples_of, spectra_of

PREDICTED_BINS = 120  # Up to 4 kHz. Higher bins hold few harmonics, and their echo changes with any move of the head.
DELAY = 2  # In frames. A nearer frame overlaps the predicted one, and would predict the speech itself.
TAPS = 50
RIDGE = 30.0  # In frames' worth of evidence for no echo, so that a few seconds of audio give a weak filter.
LEAST_VARIANCE = 0.03  # As a share of the power that is heard.
NOISE_PERCENTILE = 20
LEAST_GAIN = 0.003
PIECE_SECONDS = 20  # Longer audio is cleaned in pieces, so that memory is bounded.
CONTEXT_SECONDS = 1
LOUDEST = 0.99


def fit_echo_filter(clips: Iterable[np.ndarray], rate: int) -> np.ndarray:
    """The [bins, TAPS] filter that predicts the late reverberation of these clips, which come from one room."""
    products = np.zeros((PREDICTED_BINS, TAPS, TAPS + 1), complex)  # Of the earlier frames, with them and the frame.
    for samples in clips:
        spectra = spectra_of(samples, rate)
        scales = _inverse_variances(spectra) ** 0.5
        for number, (values, earlier) in enumerate(zip(spectra.T, _earlier_frames(spectra), strict=False)):
            rows = np.column_stack([earlier, values]) * scales[:, number, None]
            products[number] += rows[:, :TAPS].conj().T @ rows
    return np.linalg.solve(products[..., :TAPS] + RIDGE * np.eye(TAPS), products[..., TAPS:])[..., 0].astype("c8")


def clean(samples: np.ndarray, rate: int, echo_filter: np.ndarray | None = None) -> np.ndarray:
    """Mono speech with less noise and reverberation, at the same length and rate."""
    step, context = PIECE_SECONDS * rate, CONTEXT_SECONDS * rate
    cleaned = np.zeros(len(samples), np.float32)
    for start in range(0, len(samples), step):
        first = max(start - context, 0)
        piece = samples[first : start + step + context]
        spectra = spectra_of(piece, rate)
        if echo_filter is not None:
            _subtract_echo(spectra, echo_filter)
        new = samples_of(spectra * _gains(spectra), rate, len(piece))[start - first :]
        old = cleaned[start : start + len(new)]
        fade_in = np.minimum(np.arange(len(new)) / (context / 2), 1) if start else 1
        old += fade_in * (new - old)
    return cleaned / max(np.abs(cleaned).max() / LOUDEST, 1)


def _gains(spectra: np.ndarray) -> np.ndarray:
    """[frames, bins]"""
    return np.exp(np.log(analyse(spectra)[0] + LEAST_GAIN) @ band_weights(spectra.shape[1]).T)


def _inverse_variances(spectra: np.ndarray) -> np.ndarray:
    """[frames, predicted bins]: WPE's weights. The echo shows best where the direct sound and the noise are weak."""
    powers = np.abs(spectra[:, :PREDICTED_BINS]) ** 2
    direct = powers * _gains(spectra)[:, :PREDICTED_BINS] ** 2
    noise = np.percentile(powers, NOISE_PERCENTILE, axis=0)
    # A clip that was cut or gated lacks the echo of its last word, which says nothing about the room.
    is_heard = powers.sum(1, keepdims=True) > 0.1 * noise.sum()
    return is_heard / (direct + LEAST_VARIANCE * powers + noise + 1e-6 * powers.mean() + 1e-20)


def _earlier_frames(spectra: np.ndarray) -> np.ndarray:
    """[predicted bins, frames, TAPS]: a view of the frames from which each frame's echo is predicted."""
    padded = np.pad(spectra[:, :PREDICTED_BINS].T, ((0, 0), (DELAY + TAPS - 1, 0)))
    return sliding_window_view(np.ascontiguousarray(padded), TAPS, 1)[:, : len(spectra)]


def _subtract_echo(spectra: np.ndarray, echo_filter: np.ndarray) -> None:
    """In place, and only as far as the prediction fits this clip, which may come from another room."""
    heard = spectra[:, :PREDICTED_BINS]
    echo = np.einsum("bft,bt->fb", _earlier_frames(spectra), echo_filter[: heard.shape[1]])
    weighted = echo.conj() * _inverse_variances(spectra)
    fit = (weighted * heard).real.sum() / ((weighted * echo).real.sum() + 1e-9)
    heard -= np.clip(fit, 0, 1) * echo
