"""EnCodec 24 kHz, through Meta's `encodec` package."""

import os
import sys
import types
import warnings
from typing import Any

import torch
from torch import Tensor

from audiotrain.codec.base import Codec, convolution_batches
from audiotrain.errors import UserError, first_line

DOWNLOAD = "encodec_24khz"
ADVICE = (
    "Set compression_model_checkpoint=FILE to a copy of encodec_24khz-d7cc33bc.th, "
    "or use codec=spectral, which needs no download."
)


class PackagedEncodec(Codec):
    kind = "encodec_24khz"
    sample_rate, hop, codebook_size, context = 24000, 320, 1024, 75

    def __init__(self, bandwidth: float, download: bool = False) -> None:
        super().__init__()
        model_class = _import_model()
        try:
            with warnings.catch_warnings(action="ignore"):  # It uses torch's older weight norm.
                self.model = model_class.encodec_model_24khz(pretrained=download).requires_grad_(False).eval()
        except (OSError, RuntimeError) as error:
            raise UserError(f"Cannot download EnCodec 24 kHz ({first_line(error)}).\n{ADVICE}") from error
        if bandwidth not in self.model.target_bandwidths:
            raise UserError(f"codec.bandwidth={bandwidth} cannot work: it must be in {self.model.target_bandwidths}.")
        self.model.set_target_bandwidth(bandwidth)
        self.codebooks = round(bandwidth * 1000 / (10 * self.frame_rate))

    @classmethod
    def from_pretrained(cls, checkpoint: str, bandwidth: float) -> "PackagedEncodec":
        codec = cls(bandwidth, download=checkpoint == DOWNLOAD)
        if checkpoint != DOWNLOAD:
            try:
                codec.model.load_state_dict(torch.load(os.path.expanduser(checkpoint), "cpu", weights_only=True))
            except Exception as error:  # Damage shows as any of a dozen kinds.
                raise UserError(f"{checkpoint} is not EnCodec 24 kHz ({first_line(error)}).\n{ADVICE}") from error
        return codec

    @torch.no_grad()
    def encode(self, audio: Tensor) -> Tensor:
        return torch.cat([self.model.encode(rows)[0][0] for rows in convolution_batches(audio)])

    @torch.no_grad()
    def decode(self, tokens: Tensor) -> Tensor:
        return self.model.decode([(tokens, None)])[:, 0]

    def code_vectors(self) -> Tensor:
        return torch.stack([layer.codebook for layer in self.model.quantizer.vq.layers[: self.codebooks]])

    def settings(self) -> dict[str, Any]:
        return {"bandwidth": float(self.model.bandwidth)}


def _import_model() -> Any:
    # The package imports torchaudio only for its own file handling, and torchaudio fails beside many torch builds.
    stand_in = types.ModuleType("torchaudio")
    sys.modules.setdefault("torchaudio", stand_in)
    try:
        from encodec import EncodecModel
    except ImportError as error:
        raise UserError(
            "EnCodec 24 kHz needs the encodec package, which is non-commercial: pip install encodec"
        ) from error
    finally:
        if sys.modules["torchaudio"] is stand_in:
            del sys.modules["torchaudio"]
    return EncodecModel
