"""The built-in codec: compressed mel frames, PCA and residual k-means, decoded by Griffin-Lim.

It needs no download, and its tokens have EnCodec's shape. It keeps pitch, rhythm and rough timbre but no phase,
so it sounds like an old vocoder.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from audiotrain.codec.base import Codec
from audiotrain.codec.dsp import griffin_lim, kmeans, mel_filters, nearest, stft, unmel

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
        sample_rate: int = 32000,
        hop: int = 640,
        window: int = 2048,
        mels: int = 160,
        dimensions: int = 96,
        codebooks: int = 4,
        codebook_size: int = 512,
    ) -> None:
        super().__init__()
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
        residual = (self._features(audio) - self.mean) @ self.basis
        streams = []
        for codebook in self.codes:
            tokens = nearest(residual, codebook)
            residual = residual - codebook[tokens]
            streams.append(tokens)
        return torch.stack(streams, 1)

    def decode(self, tokens: Tensor) -> Tensor:
        rows, _, frames = tokens.shape
        vectors = [codebook[tokens[:, k]] for k, codebook in enumerate(self.codes)]
        features = torch.stack(vectors).sum(0) @ self.basis.T + self.mean
        mel = features.clamp(min=0).pow(1 / COMPRESSION).view(rows, -1, self.mels)
        mel = torch.cat([mel, mel[:, -1:]], 1)  # Replaces the last spectrum, which `_features` drops.
        magnitude = unmel(mel, self.filters)
        return griffin_lim(magnitude, self.taper, self._spectrum_step, frames * self.hop)

    def code_vectors(self) -> Tensor:
        return self.codes

    def _features(self, audio: Tensor) -> Tensor:
        """[B, T * hop] to [B, T, features]."""
        spectra = stft(audio, self.taper, self._spectrum_step)[:, :-1]  # The last is centred past the end.
        mel = spectra.abs() @ self.filters
        return mel.pow(COMPRESSION).reshape(len(audio), -1, SPECTRA_PER_FRAME * self.mels)
