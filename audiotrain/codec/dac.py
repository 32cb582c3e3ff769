"""The Descript Audio Codec, through transformers."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from audiotrain.codec.base import Codec, few_rows
from audiotrain.errors import UserError
from audiotrain.pretrained import load_pretrained, quiet_transformers

# Only these pass from a stored model to transformers, whose other options can fetch code.
ARCHITECTURE = (
    *("encoder_hidden_size", "downsampling_ratios", "decoder_hidden_size", "n_codebooks"),
    *("codebook_size", "codebook_dim", "sampling_rate"),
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
            from transformers import DacConfig, DacModel

            quiet_transformers()
            model = DacModel(DacConfig(**{key: architecture[key] for key in ARCHITECTURE}))
        if codebooks > model.config.n_codebooks:
            raise UserError(f"codec.codebooks={codebooks} is more than this DAC's {model.config.n_codebooks}.")
        self.model = model.requires_grad_(False).eval()
        self.sample_rate, self.hop = model.config.sampling_rate, int(model.config.hop_length)
        self.codebooks, self.codebook_size = codebooks, model.config.codebook_size

    @classmethod
    def from_pretrained(cls, checkpoint: str, codebooks: int) -> "Dac":
        from transformers import DacModel

        return cls(codebooks, load_pretrained(DacModel, checkpoint, advice=ADVICE))

    @torch.no_grad()
    def encode(self, audio: Tensor) -> Tensor:
        return torch.cat([self.model.encode(rows, n_quantizers=self.codebooks).audio_codes for rows in few_rows(audio)])

    @torch.no_grad()
    def decode(self, tokens: Tensor) -> Tensor:
        audio = self.model.decode(audio_codes=tokens).audio_values
        return pad(audio, (0, tokens.shape[2] * self.hop - audio.shape[1]))  # Odd strides lose a few samples.

    @torch.no_grad()
    def code_vectors(self) -> Tensor:
        layers = self.model.quantizer.quantizers[: self.codebooks]
        return torch.stack([layer.out_proj(layer.codebook.weight.T).T for layer in layers])

    def settings(self) -> dict[str, Any]:
        values = {key: getattr(self.model.config, key) for key in ARCHITECTURE}
        return values | {"downsampling_ratios": list(values["downsampling_ratios"]), "codebooks": self.codebooks}
