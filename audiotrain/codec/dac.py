"""The Descript Audio Codec, through transformers."""

import math
import os
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from audiotrain.codec.base import TransformersCodec, convolution_batches
from audiotrain.utils.errors import UserError
from audiotrain.utils.hub import AUDIOCRAFT_DACS

ARCHITECTURE = (
    "encoder_hidden_size",
    "downsampling_ratios",
    "decoder_hidden_size",
    "n_codebooks",
    "codebook_size",
    "codebook_dim",
    "sampling_rate",
)
ADVICE = (
    "Set compression_model_checkpoint=FOLDER to a saved copy of DAC, or use codec=spectral, which needs no download."
)


class Dac(TransformersCodec):
    kind = "dac"
    model_name = "Dac"
    architecture = ARCHITECTURE
    context = 16  # DAC has only convolutions, which reach about 8 frames.

    def __init__(self, codebooks: int, model: Any = None, **architecture: Any) -> None:
        """Only the model's first `codebooks` are used."""
        super().__init__(model, architecture)
        config = self.model.config
        if codebooks > config.n_codebooks:
            raise UserError(f"codec.codebooks={codebooks} is more than this DAC's {config.n_codebooks}.")
        self.hop = math.prod(config.downsampling_ratios)  # config.hop_length can be wrong.
        self.codebooks = codebooks

    @classmethod
    def from_pretrained(cls, checkpoint: str, codebooks: int) -> Self:
        """Load a hub name or a folder. AudioCraft's names, such as //pretrained/dac_44khz, are understood."""
        checkpoint = checkpoint.removeprefix("//pretrained/")
        if checkpoint in AUDIOCRAFT_DACS and not os.path.exists(checkpoint):
            checkpoint = AUDIOCRAFT_DACS[checkpoint][0]
        return cls(codebooks, cls.load_model(checkpoint, ADVICE))

    @torch.no_grad()
    def encode(self, audio: Tensor) -> Tensor:
        outputs = (self.model.encode(batch, n_quantizers=self.codebooks) for batch in convolution_batches(audio))
        return torch.cat([output.audio_codes for output in outputs])

    @torch.no_grad()
    def decode(self, tokens: Tensor) -> Tensor:
        audio = self.model.decode(audio_codes=tokens).audio_values
        missing = tokens.shape[2] * self.hop - audio.shape[1]  # Odd strides lose a few samples.
        return F.pad(audio, (0, missing))

    @torch.no_grad()
    def code_vectors(self) -> Tensor:
        quantizers = self.model.quantizer.quantizers[: self.codebooks]
        return torch.stack([quantizer.out_proj(quantizer.codebook.weight.T).T for quantizer in quantizers])

    def fingerprint(self) -> str:
        """A hop other than 512 is included, to invalidate tokens that were cached with a wrong `hop_length`."""
        return super().fingerprint() + ("" if self.hop == 512 else f"-{self.hop}")

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"codebooks": self.codebooks}
