"""The built-in codec: compressed mel frames, PCA and residual k-means, decoded by Griffin-Lim.

It needs no download and has EnCodec's token shape. It keeps pitch, rhythm and rough timbre but no phase,
so it sounds like an old vocoder.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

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
        magnitude = self._unmel(mel).mT
        magnitude = nn.functional.pad(magnitude, (0, 1), mode="replicate")  # The spectrum that `_features` drops.
        return self._griffin_lim(magnitude, frames * self.hop)

    def code_vectors(self) -> Tensor:
        return self.codes

    def settings(self) -> dict[str, Any]:
        names = ("sample_rate", "hop", "window", "mels", "dimensions", "codebooks", "codebook_size")
        return {name: getattr(self, name) for name in names}

    def _stft(self, audio: Tensor) -> Tensor:
        step = self.hop // STACK
        return torch.stft(audio, self.window, step, window=self.taper, pad_mode="constant", return_complex=True)

    def _features(self, audio: Tensor) -> Tensor:
        """[B, T * hop] to [B, T, STACK * mels]."""
        mel = self._stft(audio)[..., :-1].mT.abs() @ self.filters
        return mel.pow(COMPRESSION).reshape(len(audio), -1, STACK * self.mels)

    def _unmel(self, mel: Tensor) -> Tensor:
        """Magnitudes with these mel values. These updates keep partials sharp, where a pseudo-inverse smears them."""
        spread = self.filters.T / self.filters.sum(1).clamp(min=1e-9)
        magnitude = mel @ spread
        for _ in range(UNMEL_ROUNDS):
            magnitude = magnitude * ((mel / (magnitude @ self.filters + 1e-9)) @ spread)
            magnitude.clamp_(min=1e-12)  # Denormal numbers are very slow.
        return magnitude

    def _griffin_lim(self, magnitude: Tensor, samples: int) -> Tensor:
        def waveform(spectrum: Tensor) -> Tensor:
            return torch.istft(spectrum, self.window, self.hop // STACK, window=self.taper, length=samples)

        # One fixed starting phase for all rows, so that equal tokens give equal audio.
        phase = torch.rand(magnitude.shape[1:], generator=torch.Generator().manual_seed(0)) * 2 * math.pi
        spectrum = torch.polar(magnitude, phase.to(magnitude.device).expand_as(magnitude))
        previous = torch.zeros_like(spectrum)
        for _ in range(GRIFFIN_LIM_ROUNDS):
            rebuilt = self._stft(waveform(spectrum))
            # In real numbers, since the size of a complex one takes several times as long.
            ahead = torch.lerp(torch.view_as_real(previous), torch.view_as_real(rebuilt), 1 + GRIFFIN_LIM_MOMENTUM)
            real, imaginary = ahead.unbind(-1)
            scale = magnitude * torch.addcmul(real * real + 1e-30, imaginary, imaginary).rsqrt()
            spectrum = torch.complex(real * scale, imaginary * scale)
            previous = rebuilt
        return waveform(spectrum)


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
