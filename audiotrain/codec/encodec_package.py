"""EnCodec 24 kHz, through Meta's `encodec` package."""

import os
import warnings
from typing import Any, Self

import torch
from torch import Tensor

from audiotrain.codec.base import Codec, convolution_batches
from audiotrain.utils.errors import UserError, first_line
from audiotrain.utils.hub import import_without

DOWNLOAD = "encodec_24khz"  # This checkpoint name makes the package download its weights.
BITS_PER_TOKEN = 10
ADVICE = (
    "Set compression_model_checkpoint=FILE to a copy of encodec_24khz-d7cc33bc.th, "
    "or use codec=spectral, which needs no download."
)


class PackagedEncodec(Codec):
    kind = "encodec_24khz"
    sample_rate = 24000
    hop = 320
    codebook_size = 2**BITS_PER_TOKEN
    context = 75  # One second, which the LSTM needs to settle.

    def __init__(self, bandwidth: float, download: bool = False) -> None:
        """`bandwidth` is in kbit/s, and sets the number of codebooks."""
        super().__init__()
        self.model = _new_model(download)
        if bandwidth not in self.model.target_bandwidths:
            raise UserError(f"codec.bandwidth={bandwidth} cannot work: it must be in {self.model.target_bandwidths}.")
        self.model.set_target_bandwidth(bandwidth)
        self.codebooks = round(bandwidth * 1000 / (BITS_PER_TOKEN * self.frame_rate))

    @classmethod
    def create(cls, **options: Any) -> Self:
        return cls.from_pretrained(**options)

    @classmethod
    def from_pretrained(cls, checkpoint: str, bandwidth: float) -> Self:
        """`checkpoint` is "encodec_24khz" to download the weights, or the path of their file."""
        if checkpoint == DOWNLOAD:
            return cls(bandwidth, download=True)
        codec = cls(bandwidth)
        try:
            weights = torch.load(os.path.expanduser(checkpoint), "cpu", weights_only=True)
            codec.model.load_state_dict(weights)
        except Exception as error:  # A damaged file raises many kinds of error.
            raise UserError(f"{checkpoint} is not EnCodec 24 kHz ({first_line(error)}).", ADVICE) from error
        return codec

    @torch.no_grad()
    def encode(self, audio: Tensor) -> Tensor:
        # The model returns a list of (tokens, scale) segments, and at 24 kHz that list has one item.
        return torch.cat([self.model.encode(batch)[0][0] for batch in convolution_batches(audio)])

    @torch.no_grad()
    def decode(self, tokens: Tensor) -> Tensor:
        unscaled_segment = (tokens, None)
        return self.model.decode([unscaled_segment])[:, 0]

    def code_vectors(self) -> Tensor:
        quantizers = self.model.quantizer.vq.layers[: self.codebooks]
        return torch.stack([quantizer.codebook for quantizer in quantizers])

    def settings(self) -> dict[str, Any]:
        return {"bandwidth": float(self.model.bandwidth)}


def _new_model(download: bool) -> Any:
    try:
        model_class = import_without("encodec", unused="torchaudio").EncodecModel
    except ImportError as error:
        raise UserError("EnCodec 24 kHz needs the non-commercial encodec package: pip install encodec") from error
    try:
        with warnings.catch_warnings(action="ignore"):  # The package uses torch's deprecated weight norm.
            return model_class.encodec_model_24khz(pretrained=download)
    except (OSError, RuntimeError) as error:
        raise UserError(f"Cannot download EnCodec 24 kHz ({first_line(error)}).", ADVICE) from error
