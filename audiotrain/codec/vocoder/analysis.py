"""From speech to its pitch, spectral envelope and aperiodicity, every few milliseconds."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from audiotrain.audio.pitch import track_pitch
from audiotrain.codec.vocoder.bands import averaging

ENVELOPE_POINTS = 80
APERIODICITY_POINTS = 6
ENVELOPE_FFT = 2048  # Holds three periods of the lowest pitch at 32 kHz.
APERIODICITY_FFT = 1024
UNVOICED_WINDOW_HZ = 200.0  # An unvoiced frame is windowed as if it had this pitch.
POWER_FLOOR = 1e-10  # About the noise of 16-bit audio.
SHARPENING = 0.15  # Undoes the blur that smoothing gave the formants.
CHANCE_COHERENCE = 0.25  # What noise scores in a band.
# Jitter, glides and onsets lower the coherence too. Without this, harmonics that are clear would drown in noise.
APERIODICITY_EXPONENT = 2
FRAMES_AT_ONCE = 256  # Keeps their spectra in the CPU's cache.


class Features(NamedTuple):
    hertz: Tensor  # [frames]
    envelope: Tensor  # [frames, ENVELOPE_POINTS], the logarithm of the amplitude.
    aperiodicity: Tensor  # [frames, APERIODICITY_POINTS], noise's share of the amplitude: 1 where it is unvoiced.


def analyse(samples: Tensor, rate: int, step: int, top_hertz: float) -> Features:
    """The features in the middle of every `step` of these mono samples, up to `top_hertz`."""
    track = track_pitch(samples.numpy(), rate, step)
    hertz = torch.from_numpy(track.hertz).float()
    voiced = torch.from_numpy(track.voiced)

    frames = _frames(samples, ENVELOPE_FFT, step)
    periods = rate / torch.where(voiced, hertz, UNVOICED_WINDOW_HZ)
    to_points = averaging(ENVELOPE_POINTS, top_hertz, ENVELOPE_FFT, rate)
    batches = zip(frames.split(FRAMES_AT_ONCE), periods.split(FRAMES_AT_ONCE), strict=True)
    envelope = torch.cat([_log_envelope(*batch) @ to_points for batch in batches])

    coherence = _coherence(
        samples, rate / hertz, step, averaging(APERIODICITY_POINTS, top_hertz, APERIODICITY_FFT, rate)
    )
    periodic_share = ((coherence - CHANCE_COHERENCE) / (1 - CHANCE_COHERENCE)).clamp(0, 1) * voiced[:, None]
    return Features(hertz, envelope, (1 - periodic_share) ** APERIODICITY_EXPONENT)


def _frames(samples: Tensor, length: int, step: int) -> Tensor:
    margin = (length - step) // 2
    return F.pad(samples, (margin, margin)).unfold(0, length, step)


def _log_envelope(frames: Tensor, periods: Tensor) -> Tensor:
    """[frames, bins], with no trace of the harmonics. The method is Morise's CheapTrick."""
    periods = periods[:, None]
    # Under a Hann window of three periods, the power does not depend on where the pulses fall.
    offsets = (torch.arange(ENVELOPE_FFT) - ENVELOPE_FFT / 2) / (1.5 * periods)
    window = F.normalize(1 + torch.cos(math.pi * offsets.clamp(-1, 1)), dim=1)
    mean = (frames * window).sum(1, keepdim=True) / window.sum(1, keepdim=True)
    spectra = torch.fft.rfft((frames - mean) * window)
    power = spectra.real.square() + spectra.imag.square()

    pitch_bins = ENVELOPE_FFT / periods
    bins = torch.arange(power.shape[1]).expand_as(power)
    # There is nothing below the first harmonic, and the gap would pull the envelope down at it.
    power = power + (bins < pitch_bins) * _interpolate(power, pitch_bins - bins)
    running_sum = power.double().cumsum(1)  # Float32 would lose the quiet bins beside the loud ones.
    upper = (bins + pitch_bins / 3).clamp(max=power.shape[1] - 1)
    lower = (bins - pitch_bins / 3).clamp(min=0)
    smoothed = (_interpolate(running_sum, upper) - _interpolate(running_sum, lower)).float() / (upper - lower)

    cepstra = torch.fft.irfft(torch.log(smoothed + POWER_FLOOR) / 2)
    quefrency = torch.fft.fftfreq(ENVELOPE_FFT, 1 / ENVELOPE_FFT) / periods
    lifter = torch.sinc(quefrency) * (1 + 2 * SHARPENING * (1 - torch.cos(2 * math.pi * quefrency)))
    return torch.fft.rfft(cepstra * lifter).real


def _coherence(samples: Tensor, periods: Tensor, step: int, to_points: Tensor) -> Tensor:
    """[frames, points]: how alike each band is half a period before and half a period after, from 0 to 1."""
    half_periods = F.interpolate(periods[None, None], scale_factor=step, mode="linear")[0, 0] / 2
    times = torch.arange(len(samples), dtype=torch.float64)
    window = torch.hann_window(APERIODICITY_FFT)

    def spectra_at(places: Tensor) -> Tensor:
        shifted = _interpolate(samples, places)
        return torch.fft.rfft(_frames(shifted, APERIODICITY_FFT, step) * window)

    before = spectra_at(times - half_periods)
    after = spectra_at(times + half_periods)
    # Each bin counts alike, or a band would be judged by its one strongest formant.
    weights = 1 / (F.avg_pool1d((before.abs() + after.abs())[None], 17, 1, 8)[0] + 1e-7)
    before = before * weights
    after = after * weights
    # By magnitude, since a small error in the period only turns the phase.
    shared = ((before * after.conj()) @ to_points.to(before.dtype)).abs()
    powers = (before.abs().square() @ to_points) * (after.abs().square() @ to_points)
    return shared / (powers.sqrt() + 1e-9)


def _interpolate(values: Tensor, places: Tensor) -> Tensor:
    """Along the last axis, at fractional places. Beyond its ends, it holds their values."""
    last = values.shape[-1] - 1
    places = places.clamp(0, last)
    below = places.long().clamp(max=last - 1)
    fractions = (places - below).to(values.dtype)
    return torch.lerp(values.gather(-1, below), values.gather(-1, below + 1), fractions)
