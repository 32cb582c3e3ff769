"""Signal processing for the built-in codecs: mel spectra, their inversion by Griffin-Lim, and k-means.

`taper` is an STFT's window function, and `step` is its hop in samples.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

MEL_CORNER_HZ = 700
UNMEL_ROUNDS = 60
CPU_SPECTRA_AT_ONCE = 128  # Small enough for the CPU's cache.
GPU_SPECTRA_AT_ONCE = 1 << 14
GRIFFIN_LIM_ROUNDS = 32
GRIFFIN_LIM_MOMENTUM = 0.99


def stft(audio: Tensor, taper: Tensor, step: int) -> Tensor:
    """[B, samples] to complex [B, spectra, bins]."""
    return torch.stft(audio, len(taper), step, window=taper, pad_mode="constant", return_complex=True).mT


def mel_filters(sample_rate: int, window: int, mels: int) -> Tensor:
    """[bins, mels]: triangles evenly spaced in mel, each averaging the bins under it."""
    nyquist = sample_rate / 2
    top_mel = math.log1p(nyquist / MEL_CORNER_HZ)
    edges = MEL_CORNER_HZ * torch.expm1(torch.linspace(0, top_mel, mels + 2))
    starts = edges[:-2]
    peaks = edges[1:-1]
    ends = edges[2:]
    frequencies = torch.linspace(0, nyquist, window // 2 + 1)[:, None]
    rising = (frequencies - starts) / (peaks - starts)
    falling = (ends - frequencies) / (ends - peaks)
    triangles = torch.minimum(rising, falling).clamp(min=0)
    return triangles / triangles.sum(0).clamp(min=1e-6)


def unmel(mel: Tensor, filters: Tensor) -> Tensor:
    """Invert the mel filters: [B, spectra, mels] to [B, spectra, bins] magnitudes.

    This uses multiplicative updates, which keep partials sharp where a pseudo-inverse would smear them.
    """
    to_mels = sparse_product(filters.T)
    to_bins = sparse_product(filters / filters.sum(1, keepdim=True).clamp(min=1e-9))
    spectra_at_once = CPU_SPECTRA_AT_ONCE if mel.is_cpu else GPU_SPECTRA_AT_ONCE
    magnitudes = []
    for chunk in mel.flatten(0, 1).split(spectra_at_once):
        target = chunk.T.contiguous()
        magnitude = to_bins(target)
        for _ in range(UNMEL_ROUNDS):
            ratio = target / to_mels(magnitude).add_(1e-9)
            # The floor avoids denormal numbers, which are very slow.
            magnitude.mul_(to_bins(ratio)).clamp_(min=1e-12)
        magnitudes.append(magnitude.T)
    return torch.cat(magnitudes).unflatten(0, mel.shape[:2])


def griffin_lim(magnitude: Tensor, taper: Tensor, step: int, samples: int) -> Tensor:
    """Fast Griffin-Lim: [B, spectra, bins] magnitudes to [B, samples] of audio."""
    _, spectra, bins = magnitude.shape
    inverse_stft = prepared_istft(taper, step, spectra, samples)
    # One fixed starting phase for all rows, so that equal tokens give equal audio.
    phase = torch.rand(bins, spectra, generator=torch.Generator().manual_seed(0)).T * 2 * math.pi
    spectrum = torch.polar(magnitude, phase.to(magnitude.device).expand_as(magnitude))

    # Complex numbers are handled as real pairs, because complex `abs` is several times slower.
    previous = torch.view_as_real(torch.zeros_like(spectrum))
    for _ in range(GRIFFIN_LIM_ROUNDS):
        consistent = torch.view_as_real(stft(inverse_stft(spectrum), taper, step))
        extrapolated = previous.lerp_(consistent, 1 + GRIFFIN_LIM_MOMENTUM)
        squares = extrapolated * extrapolated
        power = squares[..., 0] + squares[..., 1]
        scale = power.add_(1e-30).rsqrt_().mul_(magnitude)
        spectrum = torch.view_as_complex(extrapolated).mul_(scale)
        previous = consistent
    return inverse_stft(spectrum)


def prepared_istft(taper: Tensor, step: int, spectra: int, samples: int) -> Callable[[Tensor], Tensor]:
    """A faster `torch.istft` for repeated calls on one shape: the window envelope is computed only once."""
    window = len(taper)
    unpadded = slice(window // 2, window // 2 + samples)
    envelope = _overlap_add(taper.square().expand(1, spectra, -1), step)[:, unpadded]

    def inverse(spectrum: Tensor) -> Tensor:
        segments = torch.fft.irfft(spectrum, window).mul_(taper)
        return _overlap_add(segments, step)[:, unpadded] / envelope

    return inverse


def _overlap_add(segments: Tensor, step: int) -> Tensor:
    """Sum [B, N, window] segments that are `step` samples apart into [B, samples]."""
    rows, count, _ = segments.shape
    strips = segments.split(step, 2)
    total = segments.new_zeros(rows, count + len(strips), step)
    for shift, strip in enumerate(strips):
        total[:, shift : shift + count, : strip.shape[2]] += strip
    return total.flatten(1)


def sparse_product(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    """A fast `matrix @ x` for a sparse matrix such as the mel filters, which have at most two weights per bin."""
    rows, columns = matrix.nonzero(as_tuple=True)
    values = matrix[rows, columns]
    row_starts = torch.searchsorted(rows.contiguous(), torch.arange(len(matrix)).to(rows))

    def product(x: Tensor) -> Tensor:
        return F.embedding_bag(columns, x, row_starts, mode="sum", per_sample_weights=values)

    return product


KMEANS_ROUNDS = 15
POINTS_AT_ONCE = 2048  # Small enough that the scores fit the CPU's cache.


def nearest(points: Tensor, codes: Tensor) -> Tensor:
    """The index of the closest of [size, D] codes, for points of shape [..., D]."""
    # The closest code has the highest product with the point, less half its squared norm.
    bias = -0.5 * codes.square().sum(1)
    indices = []
    for chunk in points.reshape(-1, points.shape[-1]).split(POINTS_AT_ONCE):
        scores = torch.addmm(bias, chunk, codes.T)
        indices.append(scores.max(1).indices)
    return torch.cat(indices).view(points.shape[:-1])


def kmeans(points: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """[size, D] centroids of [N, D] points."""

    def random_points() -> Tensor:
        return points[torch.randint(len(points), (size,), generator=generator)]

    centroids = random_points()
    for _ in range(KMEANS_ROUNDS):
        clusters = nearest(points, centroids)
        counts = torch.bincount(clusters, minlength=size)[:, None]
        sums = torch.zeros_like(centroids).index_add_(0, clusters, points)
        means = sums / counts.clamp(min=1)
        centroids = torch.where(counts > 0, means, random_points())  # An empty cluster starts again.
    return centroids
