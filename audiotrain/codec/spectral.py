"""The built-in codec: compressed mel frames, PCA and residual k-means, decoded by Griffin-Lim.

It needs no download and has EnCodec's token shape. It keeps pitch, rhythm and rough timbre but no phase,
so it sounds like an old vocoder.
"""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from audiotrain.codec.base import Codec

STACK = 2  # Spectra in one frame of tokens.
COMPRESSION = 0.5  # On magnitudes, so 0.25 on power: distances then roughly follow loudness.
KMEANS_ROUNDS = 15
UNMEL_ROUNDS = 60
GRIFFIN_LIM_ROUNDS = 32
GRIFFIN_LIM_MOMENTUM = 0.99


class Spectral(Codec):
    """Call `fit` once, or load fitted weights, before encoding."""

    kind = "spectral"
    taper: Tensor
    filters: Tensor
    mean: Tensor
    basis: Tensor
    codes: Tensor

    def __init__(
        self,
        sample_rate: int = 32000,
        hop: int = 640,
        window: int = 2048,
        mels: int = 160,
        dimensions: int = 96,
        codebooks: int = 4,
        codebook_size: int = 512,
    ) -> None:
        super().__init__()
        self.sample_rate, self.hop, self.window = sample_rate, hop, window
        self.mels, self.dimensions = mels, dimensions
        self.codebooks, self.codebook_size = codebooks, codebook_size
        self.context = math.ceil(window / 2 / hop)
        self.register_buffer("taper", torch.hann_window(window), persistent=False)
        self.register_buffer("filters", mel_filters(sample_rate, window, mels))
        self.register_buffer("mean", torch.zeros(STACK * mels))
        self.register_buffer("basis", torch.zeros(STACK * mels, dimensions))
        self.register_buffer("codes", torch.zeros(codebooks, codebook_size, dimensions))

    def fit(self, excerpts: Iterable[Tensor]) -> None:
        """Learn the projection and the codebooks from 1-D excerpts, each a whole number of frames long."""
        features = torch.cat([self._features(excerpt[None])[0] for excerpt in excerpts])
        self.mean = features.mean(0)
        features -= self.mean
        axes = torch.linalg.eigh((features.T @ features).double()).eigenvectors
        self.basis = axes.flip(1)[:, : self.dimensions].float().contiguous()
        residual = features @ self.basis
        generator = torch.Generator().manual_seed(0)
        for codes in self.codes:
            codes.copy_(kmeans(residual, self.codebook_size, generator))
            residual -= codes[nearest(residual, codes)]

    def encode(self, audio: Tensor) -> Tensor:
        residual = (self._features(audio) - self.mean) @ self.basis
        tokens = []
        for codes in self.codes:
            tokens.append(nearest(residual, codes))
            residual = residual - codes[tokens[-1]]
        return torch.stack(tokens, 1)

    def decode(self, tokens: Tensor) -> Tensor:
        batch, _, frames = tokens.shape
        latent = torch.stack([codes[tokens[:, k]] for k, codes in enumerate(self.codes)]).sum(0)
        mel = (latent @ self.basis.T + self.mean).clamp(min=0).pow(1 / COMPRESSION).view(batch, -1, self.mels)
        magnitude = self._unmel(torch.cat([mel, mel[:, -1:]], 1))  # With the spectrum that `_features` drops.
        return self._griffin_lim(magnitude, frames * self.hop)

    def code_vectors(self) -> Tensor:
        return self.codes

    def _stft(self, audio: Tensor) -> Tensor:
        step = self.hop // STACK
        return torch.stft(audio, self.window, step, window=self.taper, pad_mode="constant", return_complex=True)

    def _features(self, audio: Tensor) -> Tensor:
        """[B, T * hop] to [B, T, STACK * mels]."""
        mel = self._stft(audio)[..., :-1].mT.abs() @ self.filters
        return mel.pow(COMPRESSION).reshape(len(audio), -1, STACK * self.mels)

    def _unmel(self, mel: Tensor) -> Tensor:
        """Magnitudes with these mel values. These updates keep partials sharp, where a pseudo-inverse smears them."""
        gather = _sparse_product(self.filters.T)
        spread = _sparse_product(self.filters / self.filters.sum(1, keepdim=True).clamp(min=1e-9))
        columns = []
        for some in mel.flatten(0, 1).split(128 if mel.is_cpu else 1 << 14):  # Keeps them in the CPU's cache.
            wanted = some.T.contiguous()
            magnitude = spread(wanted)
            for _ in range(UNMEL_ROUNDS):
                # The floor is against denormal numbers, which are very slow.
                magnitude.mul_(spread(wanted / gather(magnitude).add_(1e-9))).clamp_(min=1e-12)
            columns.append(magnitude.T)
        return torch.cat(columns).unflatten(0, mel.shape[:2])

    def _griffin_lim(self, magnitude: Tensor, samples: int) -> Tensor:
        """[B, spectra, bins] to [B, samples]."""
        step, spectra = self.hop // STACK, magnitude.shape[1]
        middle = slice(self.window // 2, self.window // 2 + samples)
        # `torch.istft` would work this out again in every round.
        cover = _overlap_add(self.taper.square().expand(1, spectra, -1), step)[:, middle]

        def waveform(spectrum: Tensor) -> Tensor:
            return _overlap_add(torch.fft.irfft(spectrum, self.window).mul_(self.taper), step)[:, middle] / cover

        # One fixed starting phase for all rows, so that equal tokens give equal audio.
        phase = torch.rand(magnitude.shape[:0:-1], generator=torch.Generator().manual_seed(0)).T * 2 * math.pi
        spectrum = torch.polar(magnitude, phase.to(magnitude.device).expand_as(magnitude))
        previous = torch.view_as_real(torch.zeros_like(spectrum))
        for _ in range(GRIFFIN_LIM_ROUNDS):
            # In real numbers, since the size of a complex one takes several times as long.
            rebuilt = torch.view_as_real(self._stft(waveform(spectrum)).mT)
            ahead = previous.lerp_(rebuilt, 1 + GRIFFIN_LIM_MOMENTUM)
            squares = ahead * ahead
            scale = (squares[..., 0] + squares[..., 1]).add_(1e-30).rsqrt_().mul_(magnitude)
            spectrum, previous = torch.view_as_complex(ahead).mul_(scale), rebuilt
        return waveform(spectrum)


def _sparse_product(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    """`matrix @`, for a matrix that is nearly all zeros: a bin lies under two filters at most."""
    rows, columns = matrix.nonzero(as_tuple=True)
    starts, values = torch.searchsorted(rows.contiguous(), torch.arange(len(matrix)).to(rows)), matrix[rows, columns]
    return lambda x: F.embedding_bag(columns, x, starts, mode="sum", per_sample_weights=values)


def _overlap_add(pieces: Tensor, step: int) -> Tensor:
    """[B, N, width] pieces, each `step` later than the one before, to their sum."""
    strips = pieces.split(step, 2)
    total = pieces.new_zeros(len(pieces), pieces.shape[1] + len(strips), step)
    for later, strip in enumerate(strips):
        total[:, later : later + strip.shape[1], : strip.shape[2]] += strip
    return total.flatten(1)


def mel_filters(sample_rate: int, window: int, mels: int) -> Tensor:
    """[bins, mels]: triangles evenly spaced in mel, each averaging the bins under it."""
    top = math.log1p(sample_rate / 2 / 700)
    edges = 700 * torch.expm1(torch.linspace(0, top, mels + 2))
    bins = torch.linspace(0, sample_rate / 2, window // 2 + 1)[:, None]
    rising = (bins - edges[:-2]) / (edges[1:-1] - edges[:-2])
    falling = (edges[2:] - bins) / (edges[2:] - edges[1:-1])
    triangles = torch.minimum(rising, falling).clamp(min=0)
    return triangles / triangles.sum(0).clamp(min=1e-6)


def nearest(points: Tensor, codes: Tensor) -> Tensor:
    """The index of the closest code, for points of shape [..., D]."""
    bias = -0.5 * codes.square().sum(1)
    rows = points.reshape(-1, points.shape[-1]).split(2048)  # Keeps the scores in the CPU's cache.
    return torch.cat([torch.addmm(bias, part, codes.T).max(1).indices for part in rows]).view(points.shape[:-1])


def kmeans(points: Tensor, size: int, generator: torch.Generator) -> Tensor:
    def draw() -> Tensor:
        return points[torch.randint(len(points), (size,), generator=generator)]

    centres = draw()
    for _ in range(KMEANS_ROUNDS):
        owner = nearest(points, centres)
        counts = torch.bincount(owner, minlength=size)[:, None]
        means = torch.zeros_like(centres).index_add_(0, owner, points) / counts.clamp(min=1)
        centres = torch.where(counts > 0, means, draw())  # A centre that owns nothing starts again.
    return centres
