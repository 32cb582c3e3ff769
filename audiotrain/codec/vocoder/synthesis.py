"""From pitch, envelope and aperiodicity to speech: a pulse and a burst of noise for each period, filtered."""

import functools
import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from audiotrain.codec.vocoder.analysis import APERIODICITY_POINTS, ENVELOPE_POINTS, Features
from audiotrain.codec.vocoder.bands import triangles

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
