"""EnCodec, through transformers."""

from typing import Any, Self

import torch
from torch import Tensor

from audiotrain.codec.base import Codec, convolution_batches
from audiotrain.utils.errors import UserError
from audiotrain.utils.pretrained import load_pretrained, transformers_quieted

# Only these pass from a stored model to transformers, whose other options can fetch code.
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


class Encodec(Codec):
    kind = "encodec"

    def __init__(self, model: Any = None, **architecture: Any) -> None:
        """Wrap a loaded `EncodecModel`, or build an empty one of the given architecture."""
        super().__init__()
        if model is None:
            model = _empty_model(architecture)
        self.model = model
        self.sample_rate = model.config.sampling_rate
        self.hop = int(model.config.hop_length)
        self.codebook_size = model.config.codebook_size
        self._bandwidth = model.config.target_bandwidths[0]
        self.codebooks = model.quantizer.get_num_quantizers_for_bandwidth(self._bandwidth)
        # One second. The convolutions reach a few frames, and the rest lets the LSTM settle.
        self.context = round(self.frame_rate)

    @classmethod
    def create(cls, **options: Any) -> Self:
        return cls.from_pretrained(**options)

    @classmethod
    def from_pretrained(cls, checkpoint: str, advice: str = ADVICE) -> Self:
        """Load a hub name or a folder. AudioCraft's `//pretrained/` prefix is understood."""
        from transformers import EncodecModel

        model = load_pretrained(EncodecModel, checkpoint.removeprefix("//pretrained/"), advice=advice)
        config = model.config
        if config.audio_channels != 1 or config.normalize or config.chunk_length_s:
            raise UserError(f"{checkpoint} is a stereo or chunk-normalised EnCodec, which cannot be used. {advice}")
        return cls(model)

    @torch.no_grad()
    def encode(self, audio: Tensor) -> Tensor:
        outputs = (self.model.encode(batch, bandwidth=self._bandwidth) for batch in convolution_batches(audio))
        return torch.cat([output.audio_codes[0] for output in outputs])  # Each is one chunk.

    @torch.no_grad()
    def decode(self, tokens: Tensor) -> Tensor:
        output = self.model.decode(tokens[None], audio_scales=[None])
        return output.audio_values[:, 0]

    def code_vectors(self) -> Tensor:
        quantizers = self.model.quantizer.layers[: self.codebooks]
        return torch.stack([quantizer.codebook.embed for quantizer in quantizers])

    def settings(self) -> dict[str, Any]:
        settings = {}
        for key in ARCHITECTURE:
            value = getattr(self.model.config, key)
            settings[key] = list(value) if isinstance(value, tuple) else value
        return settings


@transformers_quieted()
def _empty_model(architecture: dict[str, Any]) -> Any:
    from transformers import EncodecConfig, EncodecModel

    config = EncodecConfig(**{key: architecture[key] for key in ARCHITECTURE})
    return EncodecModel(config)
