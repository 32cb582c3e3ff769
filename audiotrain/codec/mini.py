"""The codec of `solver=compression/mini`: a small autoencoder of two spectrograms, which trains in minutes on a CPU.

A long window resolves pitch, and a short window the attacks. The decoder predicts both spectrograms and no phase, so it
needs no discriminator. Griffin-Lim makes audio from the long spectrogram, and the short one then reshapes that in time.
"""

import math

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain.codec.base import TrainableCodec
from audiotrain.codec.spectral import griffin_lim, mel_filters, residual_tokens, stft, summed_codes, unmel

LONG_WINDOW = 2048
LONG_STEP = 320
MELS = 160
SHORT_WINDOW = 512
SHORT_STEP = 160
BANDS = 32
# Below about 600 Hz the short window mostly measures how partials beat, and following that would put them out of tune.
LOW_BANDS = 6

# The networks see magnitudes to these powers, so that a squared error roughly follows loudness.
LONG_POWER = 0.4
SHORT_POWER = 0.3
SHORT_WEIGHT = 1.5  # More keeps attacks better, and pitch worse.

ENCODER_BLOCKS = 2
DECODER_BLOCKS = 3
DECODER_KERNEL = 5
# Griffin-Lim takes most of the decoding time. Pitch needs many rounds, but only below 4 kHz, where they cost a quarter.
DECIMATION = 4
LOW_ROUNDS = 16
FULL_ROUNDS = 2
RESHAPING_ROUNDS = 2
MAX_GAIN = 4.0
TINY = 1e-5


class Mini(TrainableCodec):
    kind = "mini"
    sample_rate = 32000
    hop = 640
    context = math.ceil(LONG_WINDOW / 2 / hop)
    decoder_weights = ("decoder.",)
    predicts_audio = False
    long_taper: Tensor
    short_taper: Tensor
    long_filters: Tensor  # [bins, MELS]
    short_filters: Tensor  # [bins, BANDS]
    codes: Tensor  # [K, codebook_size, dimensions]

    def __init__(
        self,
        codebooks: PositiveInt = 4,
        codebook_size: PositiveInt = 512,
        dimensions: PositiveInt = 64,
        width: PositiveInt = 256,
    ) -> None:
        super().__init__()
        self.codebooks = codebooks
        self.codebook_size = codebook_size
        self._sizes = [self.hop // LONG_STEP * MELS, self.hop // SHORT_STEP * (BANDS - LOW_BANDS)]
        # The encoder sees one frame. With more, a note's tokens depend on its neighbours, and are harder to predict.
        self.encoder = _Network(sum(self._sizes), width, dimensions, ENCODER_BLOCKS, kernel=1)
        self.decoder = _Network(dimensions, width, sum(self._sizes), DECODER_BLOCKS, DECODER_KERNEL)
        self.register_buffer("codes", torch.zeros(codebooks, codebook_size, dimensions))
        for name, window, bands in (("long", LONG_WINDOW, MELS), ("short", SHORT_WINDOW, BANDS)):
            self.register_buffer(f"{name}_taper", torch.hann_window(window), persistent=False)
            self.register_buffer(f"{name}_filters", mel_filters(self.sample_rate, window, bands), persistent=False)

    @torch.no_grad()
    def encode(self, audio: Tensor) -> Tensor:
        return residual_tokens(self.to_latents(self.features(audio)), self.codes)

    @torch.no_grad()
    def decode(self, tokens: Tensor) -> Tensor:
        rows, _, frames = tokens.shape
        latents = summed_codes(tokens, self.codes)
        long, short = self.from_latents(latents).float().clamp(min=0).split(self._sizes, 2)
        mel = _with_last_spectrum(long.pow(1 / LONG_POWER).reshape(rows, -1, MELS))
        envelopes = _with_last_spectrum(
            (short / SHORT_WEIGHT).pow(1 / SHORT_POWER).reshape(rows, -1, BANDS - LOW_BANDS)
        )
        audio = self._from_magnitudes(unmel(mel, self.long_filters), frames * self.hop)
        for _ in range(RESHAPING_ROUNDS):
            audio = self._reshaped(audio, envelopes)
        return audio

    def features(self, audio: Tensor) -> Tensor:
        """[B, T * hop] to [B, T, features]. The last spectra are centred past the end, and are dropped."""
        mel = stft(audio, self.long_taper, LONG_STEP)[:, :-1].abs() @ self.long_filters
        envelopes = self._envelopes(stft(audio, self.short_taper, SHORT_STEP)[:, :-1])
        parts = (mel.pow(LONG_POWER), SHORT_WEIGHT * envelopes.pow(SHORT_POWER))
        return torch.cat([part.reshape(len(audio), audio.shape[1] // self.hop, -1) for part in parts], 2)

    def to_latents(self, features: Tensor) -> Tensor:
        return self.encoder(features)

    def from_latents(self, latents: Tensor) -> Tensor:
        return self.decoder(latents)

    def code_vectors(self) -> Tensor:
        return self.codes

    def set_code_vectors(self, vectors: Tensor) -> None:
        self.codes.copy_(vectors)

    def _from_magnitudes(self, magnitude: Tensor, samples: int) -> Tensor:
        taper, step = self.long_taper[::DECIMATION], LONG_STEP // DECIMATION
        low = griffin_lim(
            magnitude[..., : len(taper) // 2 + 1].contiguous(), taper, step, samples // DECIMATION, LOW_ROUNDS
        )
        return griffin_lim(magnitude, self.long_taper, LONG_STEP, samples, FULL_ROUNDS, start=stft(low, taper, step))

    def _envelopes(self, spectra: Tensor) -> Tensor:
        """The level of each high band, from complex [B, spectra, bins]."""
        return ((spectra.real.square() + spectra.imag.square()) @ self.short_filters[:, LOW_BANDS:]).sqrt()

    def _reshaped(self, audio: Tensor, envelopes: Tensor) -> Tensor:
        """Scale each high band of each short spectrum to the level that the decoder has predicted."""
        spectra = stft(audio, self.short_taper, SHORT_STEP)
        gains = ((envelopes + TINY) / (self._envelopes(spectra) + TINY)).clamp(max=MAX_GAIN)
        to_bins = self.short_filters / self.short_filters.sum(1, keepdim=True).clamp(min=TINY)
        gains = 1 + (gains - 1) @ to_bins[:, LOW_BANDS:].T
        return torch.istft(
            (spectra * gains).mT, SHORT_WINDOW, SHORT_STEP, window=self.short_taper, length=audio.shape[1]
        )


def _with_last_spectrum(spectra: Tensor) -> Tensor:
    return torch.cat([spectra, spectra[:, -1:]], 1)


class _Network(nn.Module):
    """[B, T, inputs] to [B, T, outputs]. Muon trains the matrices under the name `blocks`."""

    def __init__(self, inputs: int, width: int, outputs: int, blocks: int, kernel: int) -> None:
        super().__init__()
        residual = [_Block(width, kernel) for _ in range(blocks)]
        self.blocks = nn.Sequential(nn.Linear(inputs, width), *residual, nn.Linear(width, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks(x)


class _Block(nn.Module):
    """ConvNeXt's block, without the normalisation that would hide the level. It starts as the identity."""

    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.over_time = nn.Conv1d(width, width, kernel, padding=kernel // 2, groups=width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)
        nn.init.zeros_(self.down.weight)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(x + self.over_time(x.mT).mT)))
