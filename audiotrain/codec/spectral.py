"""The built-in codec: compressed mel frames, PCA and residual k-means, decoded by Griffin-Lim.

It needs no download, and its tokens have EnCodec's shape. It keeps pitch, rhythm and rough timbre but no phase,
so it sounds like an old vocoder.
"""

import math
from collections.abc import Callable, Iterable
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from audiotrain.codec.base import Codec

SPECTRA_PER_FRAME = 2
COMPRESSION = 0.5  # On magnitudes, so 0.25 on power: distances then roughly follow loudness.


class Spectral(Codec):
    """Call `fit` once, or load fitted weights, before encoding."""

    kind = "spectral"
    taper: Tensor  # [window], the STFT's Hann window.
    filters: Tensor  # [bins, mels]
    mean: Tensor  # [features]
    basis: Tensor  # [features, dimensions], the principal axes.
    codes: Tensor  # [K, codebook_size, dimensions]

    def __init__(
        self,
        sample_rate: Annotated[int, Field(ge=1000, le=2**20)] = 32000,
        hop: Annotated[int, Field(gt=0, multiple_of=2)] = 640,
        window: PositiveInt = 2048,
        mels: PositiveInt = 160,
        dimensions: PositiveInt = 96,
        codebooks: PositiveInt = 4,
        codebook_size: PositiveInt = 512,
    ) -> None:
        super().__init__()
        if hop > window:
            raise ValueError("hop should be at most window")
        self.sample_rate = sample_rate
        self.hop = hop
        self.window = window
        self.mels = mels
        self.dimensions = dimensions
        self.codebooks = codebooks
        self.codebook_size = codebook_size
        self.context = math.ceil(window / 2 / hop)
        self._spectrum_step = hop // SPECTRA_PER_FRAME

        features = SPECTRA_PER_FRAME * mels
        self.register_buffer("taper", torch.hann_window(window), persistent=False)
        self.register_buffer("filters", mel_filters(sample_rate, window, mels))
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("basis", torch.zeros(features, dimensions))
        self.register_buffer("codes", torch.zeros(codebooks, codebook_size, dimensions))

    def fit(self, excerpts: Iterable[Tensor]) -> None:
        """Learn the projection and the codebooks from 1-D excerpts, each a whole number of frames long."""
        features = torch.cat([self._features(excerpt[None])[0] for excerpt in excerpts])
        self.mean = features.mean(0)
        features -= self.mean
        scatter = (features.T @ features).double()
        largest_axes_first = torch.linalg.eigh(scatter).eigenvectors.flip(1)
        self.basis = largest_axes_first[:, : self.dimensions].float().contiguous()

        residual = features @ self.basis
        generator = torch.Generator().manual_seed(0)
        for codebook in self.codes:
            codebook.copy_(kmeans(residual, self.codebook_size, generator))
            residual -= codebook[nearest(residual, codebook)]

    def encode(self, audio: Tensor) -> Tensor:
        return residual_tokens((self._features(audio) - self.mean) @ self.basis, self.codes)

    def decode(self, tokens: Tensor) -> Tensor:
        rows, _, frames = tokens.shape
        features = summed_codes(tokens, self.codes) @ self.basis.T + self.mean
        mel = features.clamp(min=0).pow(1 / COMPRESSION).view(rows, -1, self.mels)
        mel = torch.cat([mel, mel[:, -1:]], 1)  # Replaces the last spectrum, which `_features` drops.
        magnitude = unmel(mel, self.filters)
        return griffin_lim(magnitude, self.taper, self._spectrum_step, frames * self.hop, GRIFFIN_LIM_ROUNDS)

    def code_vectors(self) -> Tensor:
        return self.codes

    def _features(self, audio: Tensor) -> Tensor:
        """[B, T * hop] to [B, T, features]."""
        spectra = stft(audio, self.taper, self._spectrum_step)[:, :-1]  # The last is centred past the end.
        mel = spectra.abs() @ self.filters
        return mel.pow(COMPRESSION).reshape(len(audio), -1, SPECTRA_PER_FRAME * self.mels)


MEL_CORNER_HZ = 700  # The mel scale is linear below this, and logarithmic above.
UNMEL_ROUNDS = 60
CPU_SPECTRA_AT_ONCE = 128  # Small enough for the CPU's cache.
GPU_SPECTRA_AT_ONCE = 1 << 14
GRIFFIN_LIM_ROUNDS = 32
GRIFFIN_LIM_MOMENTUM = 0.99


# Below, `taper` is an STFT's window function, and `step` is its hop in samples.


def stft(audio: Tensor, taper: Tensor, step: int) -> Tensor:
    """[B, samples] to complex [B, spectra, bins]."""
    return torch.stft(audio, len(taper), step, window=taper, pad_mode="constant", return_complex=True).mT


def mel_filters(sample_rate: int, window: int, mels: int) -> Tensor:
    """[bins, mels]: triangles evenly spaced in mel, each averaging the bins under it."""
    nyquist = sample_rate / 2
    top_mel = math.log1p(nyquist / MEL_CORNER_HZ)
    edges = MEL_CORNER_HZ * torch.expm1(torch.linspace(0, top_mel, mels + 2))
    starts, peaks, ends = edges[:-2], edges[1:-1], edges[2:]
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


def griffin_lim(
    magnitude: Tensor, taper: Tensor, step: int, samples: int, rounds: int, start: Tensor | None = None
) -> Tensor:
    """Fast Griffin-Lim: [B, spectra, bins] magnitudes to [B, samples] of audio.

    The lowest bins may `start` from the phases of a complex [B, spectra, fewer bins] spectrogram.
    """
    _, spectra, bins = magnitude.shape
    unpadded = slice(len(taper) // 2, len(taper) // 2 + samples)
    envelope = _overlap_add(taper.square().expand(1, spectra, -1), step)[:, unpadded]

    def inverse_stft(spectrum: Tensor) -> Tensor:
        """Faster than `torch.istft`, which would compute the window's envelope in every round."""
        segments = torch.fft.irfft(spectrum, len(taper)).mul_(taper)
        return _overlap_add(segments, step)[:, unpadded] / envelope

    # One fixed starting phase for all rows, so that equal tokens give equal audio.
    phase = torch.rand(bins, spectra, generator=torch.Generator().manual_seed(0)).T * 2 * math.pi
    spectrum = torch.polar(magnitude, phase.to(magnitude.device).expand_as(magnitude))
    if start is not None:
        spectrum[..., : start.shape[2]] = start.sgn() * magnitude[..., : start.shape[2]]

    # Complex numbers are handled as real pairs, because complex `abs` is several times slower.
    previous = torch.view_as_real(torch.zeros_like(spectrum))
    for _ in range(rounds):
        consistent = torch.view_as_real(stft(inverse_stft(spectrum), taper, step))
        extrapolated = previous.lerp_(consistent, 1 + GRIFFIN_LIM_MOMENTUM)
        squares = extrapolated * extrapolated
        power = squares[..., 0] + squares[..., 1]
        scale = power.add_(1e-30).rsqrt_().mul_(magnitude)
        spectrum = torch.view_as_complex(extrapolated).mul_(scale)
        previous = consistent
    return inverse_stft(spectrum)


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
    return lambda x: F.embedding_bag(columns, x, row_starts, mode="sum", per_sample_weights=values)


KMEANS_ROUNDS = 15
POINTS_AT_ONCE = 2048  # Small enough that the scores fit the CPU's cache.


def nearest(points: Tensor, codes: Tensor) -> Tensor:
    """The index of the closest of [size, D] codes, for points of shape [..., D]."""
    # The closest code has the highest product with the point, less half its squared norm.
    bias = -0.5 * codes.square().sum(1)
    chunks = points.reshape(-1, points.shape[-1]).split(POINTS_AT_ONCE)
    indices = [torch.addmm(bias, chunk, codes.T).max(1).indices for chunk in chunks]
    return torch.cat(indices).view(points.shape[:-1])


def residual_tokens(latents: Tensor, codes: Tensor) -> Tensor:
    """[B, T, D] latents to [B, K, T] tokens. Each of the [K, size, D] codebooks quantises what those before it left."""
    streams = []
    for codebook in codes:
        streams.append(nearest(latents, codebook))
        latents = latents - codebook[streams[-1]]
    return torch.stack(streams, 1)


def summed_codes(tokens: Tensor, codes: Tensor) -> Tensor:
    """The [B, T, D] latents that [B, K, T] tokens stand for."""
    return torch.stack([codebook[tokens[:, k]] for k, codebook in enumerate(codes)]).sum(0)


def kmeans(points: Tensor, size: int, generator: torch.Generator, rounds: int = KMEANS_ROUNDS) -> Tensor:
    """[size, D] centroids of [N, D] points."""
    centroids = points[torch.randint(len(points), (size,), generator=generator)]
    for _ in range(rounds):
        clusters = nearest(points, centroids)
        counts = torch.bincount(clusters, minlength=size)[:, None]
        sums = torch.zeros_like(centroids).index_add_(0, clusters, points)
        means = sums / counts.clamp(min=1)
        restarts = points[torch.randint(len(points), (size,), generator=generator)]
        centroids = torch.where(counts > 0, means, restarts)  # An empty cluster starts again.
    return centroids
