"""Points on the mel scale, at which a spectrum is kept."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from audiotrain.audio.pitch import track_pitch

MEL_BREAK_HZ = 700  # The scale is linear below this, and logarithmic above.
BAND_FFT = 1024
EMPTY_BELOW_PEAK_DB = 72  # Resampling and lossy coding leave less than this, and microphones more.
NARROWEST_HZ = 3000.0


def triangles(points: int, top_hertz: float, fft: int, rate: int) -> Tensor:
    """[points, bins]: weights that interpolate from points, evenly spaced in mels from 0 to `top_hertz`, to bins.

    Bins above the top get the last point's value.
    """
    hertz = torch.fft.rfftfreq(fft, 1 / rate)
    places = (points - 1) * (_mels(hertz) / _mels(torch.tensor(top_hertz))).clamp(max=1)
    return (1 - (places - torch.arange(points)[:, None]).abs()).clamp(min=0)


def averaging(points: int, top_hertz: float, fft: int, rate: int) -> Tensor:
    """[bins, points]: the other way, from the bins below the top to their mean around each point."""
    weights = triangles(points, top_hertz, fft, rate) * (torch.fft.rfftfreq(fft, 1 / rate) <= top_hertz)
    return (weights / weights.sum(1, keepdim=True)).T


def occupied_band(excerpts: list[Tensor], rate: int) -> float:
    """The highest frequency that the recordings really have, in Hz."""
    window = torch.kaiser_window(BAND_FFT, True, 12.0)  # Its leakage is far below what counts as empty.
    power = torch.zeros(BAND_FFT // 2 + 1)
    for excerpt in excerpts:
        spectra = torch.stft(excerpt, BAND_FFT, window=window, pad_mode="constant", return_complex=True)
        # Without the ends, where cutting the excerpt has made a click.
        power += spectra[:, 3:-3].abs().square().sum(1)
    occupied = power >= power.max() * 10 ** (-EMPTY_BELOW_PEAK_DB / 10)
    highest = torch.fft.rfftfreq(BAND_FFT, 1 / rate)[occupied].max()
    return max(float(highest), NARROWEST_HZ)


def _mels(hertz: Tensor) -> Tensor:
    return torch.log1p(hertz / MEL_BREAK_HZ)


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


FFT = 2048  # Holds the longest period, and the filter's ringing after it.
LEAD = 64  # Samples before a pulse, for the ringing of its mix with the noise.
PERIODS_AT_ONCE = 256
RUMBLE_HZ = 45.0  # A train of pulses has an offset, which speech lacks.
KNEE = 0.8  # Where the limiter starts.
EDGE_HZ = 100.0  # Over which the top of the band fades out.


def synthesise(features: Features, rate: int, step: int, top_hertz: float) -> Tensor:
    """`step` samples for each frame. The same features always give the same samples."""
    length = len(features.hertz) * step
    times = _pulse_times(features.hertz, rate, step)
    to_log_amplitudes, to_phases, aperiodicity_to_bins = _from_points_to_bins(top_hertz, rate)

    generator = torch.Generator().manual_seed(0)
    samples = torch.zeros(length + FFT)
    for starts, ends in zip(times[:-1].split(PERIODS_AT_ONCE), times[1:].split(PERIODS_AT_ONCE), strict=True):
        places = starts / step - 0.5
        envelope = _between_frames(features.envelope, places)
        filters = _polar((envelope @ to_log_amplitudes).exp(), envelope @ to_phases)
        noise_gains = _between_frames(features.aperiodicity, places).clamp(0, 1) @ aperiodicity_to_bins
        pulse_gains = (1 - noise_gains.square()).clamp(min=0).sqrt()
        excitation = pulse_gains * _pulses(starts, ends) + noise_gains * _noise(starts, ends, generator)
        responses = torch.fft.irfft(excitation * filters)
        samples.index_add_(0, (starts.long()[:, None] + torch.arange(FFT)).flatten(), responses.flatten())
    return _limited(_band_pass(samples, rate, top_hertz)[LEAD : LEAD + length])


@functools.lru_cache(4)
def _from_points_to_bins(top_hertz: float, rate: int) -> tuple[Tensor, Tensor, Tensor]:
    log_filter = _minimum_phase(triangles(ENVELOPE_POINTS, top_hertz, FFT, rate))
    aperiodicity = triangles(APERIODICITY_POINTS, top_hertz, FFT, rate)
    return log_filter.real.contiguous(), log_filter.imag.contiguous(), aperiodicity


def _polar(amplitudes: Tensor, phases: Tensor) -> Tensor:
    """`torch.polar` is not vectorised, and takes several times as long."""
    return torch.complex(amplitudes * phases.cos(), amplitudes * phases.sin())


def _pulse_times(hertz: Tensor, rate: int, step: int) -> Tensor:
    """In samples: where each period starts, and where the last one ends."""
    cycles = np.concatenate([[0], np.cumsum(hertz.double().numpy() * step / rate)])
    frame_edges = np.arange(len(cycles)) * step
    return torch.from_numpy(np.interp(np.arange(math.ceil(cycles[-1]) + 1), cycles, frame_edges))


def _between_frames(values: Tensor, places: Tensor) -> Tensor:
    places = places.clamp(0, len(values) - 1)
    return torch.lerp(values[places.floor().long()], values[places.ceil().long()], places.frac().float()[:, None])


def _minimum_phase(log_amplitudes: Tensor) -> Tensor:
    """The complex logarithm of the causal filter with each of these amplitudes. It is linear in them."""
    cepstra = torch.fft.irfft(log_amplitudes)
    causal = F.pad(torch.full((FFT // 2 - 1,), 2.0), (1, 1), value=1.0)
    return torch.fft.rfft(cepstra[:, : FFT // 2 + 1] * causal, FFT)


def _pulses(starts: Tensor, ends: Tensor) -> Tensor:
    """The spectra of pulses that fall between samples, and have a power of 1 over their periods."""
    delays = (LEAD + starts.frac()).float()[:, None]
    phases = -2 * math.pi * torch.fft.rfftfreq(FFT) * delays
    return _polar((ends - starts).float().sqrt()[:, None], phases)


def _noise(starts: Tensor, ends: Tensor, generator: torch.Generator) -> Tensor:
    """The spectra of white noise, cut into these periods."""
    lengths = ends.long() - starts.long()
    longest = int(lengths.max())
    noise = torch.randn(len(starts), longest, generator=generator) * (torch.arange(longest) < lengths[:, None])
    return torch.fft.rfft(F.pad(noise, (LEAD, 0)), FFT)


def _band_pass(samples: Tensor, rate: int, top_hertz: float) -> Tensor:
    fft = 2 ** math.ceil(math.log2(len(samples)))
    hertz = torch.fft.rfftfreq(fft, 1 / rate)
    gains = (hertz / RUMBLE_HZ).clamp(max=1) ** 4 * ((top_hertz - hertz) / EDGE_HZ).clamp(0, 1)
    return torch.fft.irfft(torch.fft.rfft(samples, fft) * gains)


def _limited(samples: Tensor) -> Tensor:
    """Within full scale. Pulses of minimum phase peak higher than those of the recording did."""
    excess = (samples.abs() - KNEE).clamp(min=0)
    return samples.clamp(-KNEE, KNEE) + samples.sign() * (1 - KNEE) * torch.tanh(excess / (1 - KNEE))
