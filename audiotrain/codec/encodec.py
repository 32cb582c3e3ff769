"""EnCodec, through transformers."""

from typing import Any, Self

import torch
from torch import Tensor

from audiotrain.codec.base import TransformersCodec, convolution_batches
from audiotrain.utils.errors import UserError

ARCHITECTURE = (
    "target_bandwidths",
    "sampling_rate",
    "hidden_size",
    "num_filters",
    "num_residual_layers",
    "upsampling_ratios",
    "norm_type",
    "kernel_size",
    "last_kernel_size",
    "residual_kernel_size",
    "dilation_growth_rate",
    "use_causal_conv",
    "pad_mode",
    "compress",
    "num_lstm_layers",
    "trim_right_ratio",
    "codebook_size",
    "codebook_dim",
    "use_conv_shortcut",
)
ADVICE = (
    "Set compression_model_checkpoint=FOLDER to a saved copy of EnCodec, "
    "or use codec=spectral, which needs no download."
)


class Encodec(TransformersCodec):
    kind = "encodec"
    model_name = "Encodec"
    architecture = ARCHITECTURE

    def __init__(self, model: Any = None, **architecture: Any) -> None:
        super().__init__(model, architecture)
        self.hop = int(self.model.config.hop_length)
        self._bandwidth = self.model.config.target_bandwidths[0]
        self.codebooks = self.model.quantizer.get_num_quantizers_for_bandwidth(self._bandwidth)
        self.context = round(self.frame_rate)  # The convolutions reach a few frames, but the LSTM needs a second.

    @classmethod
    def from_pretrained(cls, checkpoint: str, advice: str = ADVICE) -> Self:
        """Load a hub name or a folder. AudioCraft's `//pretrained/` prefix is understood."""
        model = cls.load_model(checkpoint.removeprefix("//pretrained/"), advice)
        config = model.config
        if config.audio_channels != 1 or config.normalize or config.chunk_length_s:
            raise UserError(f"{checkpoint} is a stereo or chunk-normalised EnCodec, which cannot be used. {advice}")
        return cls(model)

    @torch.no_grad()
    def encode(self, audio: Tensor) -> Tensor:
        outputs = (self.model.encode(batch, bandwidth=self._bandwidth) for batch in convolution_batches(audio))
        return torch.cat([output.audio_codes[0] for output in outputs])  # Each output holds a single chunk.

    @torch.no_grad()
    def decode(self, tokens: Tensor) -> Tensor:
        output = self.model.decode(tokens[None], audio_scales=[None])
        return output.audio_values[:, 0]

    def code_vectors(self) -> Tensor:
        quantizers = self.model.quantizer.layers[: self.codebooks]
        return torch.stack([quantizer.codebook.embed for quantizer in quantizers])
