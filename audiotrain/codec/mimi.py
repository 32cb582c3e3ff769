"""Kyutai's Mimi, a speech codec, through transformers."""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from audiotrain.codec.base import Codec
from audiotrain.utils.errors import UserError
from audiotrain.utils.pretrained import load_pretrained, transformers_quieted

# Only these pass from a stored model to transformers, whose other options can fetch code.
ARCHITECTURE = (
    "sampling_rate",
    "hidden_size",
    "num_filters",
    "num_residual_layers",
    "upsampling_ratios",
    "kernel_size",
    "last_kernel_size",
    "residual_kernel_size",
    "dilation_growth_rate",
    "use_causal_conv",
    "pad_mode",
    "compress",
    "trim_right_ratio",
    "use_conv_shortcut",
    "upsample_groups",
    "codebook_size",
    "codebook_dim",
    "vector_quantization_hidden_dimension",
    "num_quantizers",
    "num_semantic_quantizers",
    "num_hidden_layers",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "hidden_act",
    "attention_bias",
    "norm_eps",
    "rope_parameters",
    "sliding_window",
)
ADVICE = (
    "Set compression_model_checkpoint=FOLDER to a saved copy of Mimi, or use codec=spectral, which needs no download."
)


class Mimi(Codec):
    kind = "mimi"

    def __init__(self, codebooks: int, model: Any = None, **architecture: Any) -> None:
        """Wrap a loaded `MimiModel`, or build an empty one, and use its first `codebooks`."""
        super().__init__()
        if model is None:
            model = _empty_model(architecture)
        config = model.config
        fewest = config.num_semantic_quantizers
        if type(codebooks) is not int or not fewest <= codebooks <= config.num_quantizers:
            raise UserError(f"codec.codebooks must be from {fewest} to {config.num_quantizers}, not {codebooks!r}.")
        self.model = model
        self.sample_rate = config.sampling_rate
        self.hop = config.frame_size
        self.codebooks = codebooks
        self.codebook_size = config.codebook_size
        # Its transformers run at twice the frame rate, so this is two attention windows, or 20 s. Each layer reaches
        # a window further back, but ever more faintly: one window gives 9 in 10 of the tokens, and two 99 in 100.
        self.context = config.sliding_window

    @classmethod
    def create(cls, **options: Any) -> Self:
        return cls.from_pretrained(**options)

    @classmethod
    def from_pretrained(cls, checkpoint: str, codebooks: int = 8) -> Self:
        """Load a hub name or a folder."""
        from transformers import MimiModel

        return cls(codebooks, load_pretrained(MimiModel, checkpoint, advice=ADVICE))

    @torch.no_grad()
    def encode(self, audio: Tensor) -> Tensor:
        self._forget_derived_codebooks()
        # Row by row: a batch rounds differently, which is enough to change a token.
        outputs = (self.model.encode(row[None, None], num_quantizers=self.codebooks) for row in audio)
        return torch.cat([output.audio_codes for output in outputs])

    @torch.no_grad()
    def decode(self, tokens: Tensor) -> Tensor:
        self._forget_derived_codebooks()
        return self.model.decode(tokens).audio_values[:, 0]

    @torch.no_grad()
    def code_vectors(self) -> Tensor:
        """The semantic and the acoustic codebooks each have a projection into the decoder's one space."""
        self._forget_derived_codebooks()
        vectors: list[Tensor] = []
        for quantizer in self._quantizers():
            for layer in quantizer.layers[: self.codebooks - len(vectors)]:
                vectors.append(quantizer.output_proj(layer.codebook.embed.T).T)
        return torch.stack(vectors)

    def settings(self) -> dict[str, Any]:
        settings = {key: copy.deepcopy(getattr(self.model.config, key)) for key in ARCHITECTURE}
        settings["codebooks"] = self.codebooks
        return settings

    def _quantizers(self) -> list[Any]:
        both = self.model.quantizer
        return [both.semantic_residual_vector_quantizer, both.acoustic_residual_vector_quantizer]

    def _forget_derived_codebooks(self) -> None:
        """transformers keeps each from its first use, though the weights may since have been loaded or moved."""
        for quantizer in self._quantizers():
            for layer in quantizer.layers:
                layer.codebook._embed = None


@transformers_quieted()
def _empty_model(architecture: dict[str, Any]) -> Any:
    from transformers import MimiConfig, MimiModel

    config = MimiConfig(**{key: architecture[key] for key in ARCHITECTURE})
    return MimiModel(config)
