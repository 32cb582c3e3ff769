"""The Descript Audio Codec, through transformers."""

import math
import os
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from audiotrain.codec.base import Codec, convolution_batches
from audiotrain.utils.errors import UserError
from audiotrain.utils.pretrained import AUDIOCRAFT_DACS, load_pretrained, transformers_quieted

# Only these pass from a stored model to transformers, whose other options can fetch code.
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


class Dac(Codec):
    kind = "dac"
    context = 16  # It has only convolutions, which reach about 8 frames.

    def __init__(self, codebooks: int, model: Any = None, **architecture: Any) -> None:
        """Wrap a loaded `DacModel`, or build an empty one, and use its first `codebooks`."""
        super().__init__()
        if model is None:
            model = _empty_model(architecture)
        if codebooks > model.config.n_codebooks:
            raise UserError(f"codec.codebooks={codebooks} is more than this DAC's {model.config.n_codebooks}.")
        self.model = model
        self.sample_rate = model.config.sampling_rate
        self.hop = math.prod(model.config.downsampling_ratios)  # config.hop_length can be wrong.
        self.codebooks = codebooks
        self.codebook_size = model.config.codebook_size

    @classmethod
    def create(cls, **options: Any) -> Self:
        return cls.from_pretrained(**options)

    @classmethod
    def from_pretrained(cls, checkpoint: str, codebooks: int) -> Self:
        """Load a hub name or a folder. AudioCraft's names, such as //pretrained/dac_44khz, are understood."""
        from transformers import DacModel

        checkpoint = checkpoint.removeprefix("//pretrained/")
        if checkpoint in AUDIOCRAFT_DACS and not os.path.exists(checkpoint):
            checkpoint = AUDIOCRAFT_DACS[checkpoint][0]
        return cls(codebooks, load_pretrained(DacModel, checkpoint, advice=ADVICE))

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
        """A token cache without the hop in its name may have been cut at the config's hop_length."""
        return super().fingerprint() + ("" if self.hop == 512 else f"-{self.hop}")

    def settings(self) -> dict[str, Any]:
        settings = {key: getattr(self.model.config, key) for key in ARCHITECTURE}
        settings["downsampling_ratios"] = list(settings["downsampling_ratios"])
        settings["codebooks"] = self.codebooks
        return settings


@transformers_quieted()
def _empty_model(architecture: dict[str, Any]) -> Any:
    from transformers import DacConfig, DacModel

    config = DacConfig(**{key: architecture[key] for key in ARCHITECTURE})
    return DacModel(config)
