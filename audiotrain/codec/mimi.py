"""Kyutai's Mimi, a speech codec, through transformers."""

from typing import Any, Self

import torch
from torch import Tensor

from audiotrain.codec.base import TransformersCodec
from audiotrain.utils.errors import UserError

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


class Mimi(TransformersCodec):
    kind = "mimi"
    model_name = "Mimi"
    architecture = ARCHITECTURE

    def __init__(self, codebooks: int, model: Any = None, **architecture: Any) -> None:
        """Only the model's first `codebooks` are used."""
        super().__init__(model, architecture)
        config = self.model.config
        fewest = config.num_semantic_quantizers
        if type(codebooks) is not int or not fewest <= codebooks <= config.num_quantizers:
            raise UserError(f"codec.codebooks must be from {fewest} to {config.num_quantizers}, not {codebooks!r}.")
        self.hop = config.frame_size
        self.codebooks = codebooks
        # Mimi's transformers run at twice the frame rate, so this is two attention windows, or 20 s. Deeper layers see
        # further back, but faintly: one window of context reproduces 90% of the tokens, and two reproduce 99%.
        self.context = config.sliding_window

    @classmethod
    def from_pretrained(cls, checkpoint: str, codebooks: int = 8) -> Self:
        """Load a hub name or a folder."""
        return cls(codebooks, cls.load_model(checkpoint, ADVICE))

    @torch.no_grad()
    def encode(self, audio: Tensor) -> Tensor:
        self._clear_codebook_caches()
        # Row by row: a batch rounds differently, which is enough to change a token.
        outputs = (self.model.encode(row[None, None], num_quantizers=self.codebooks) for row in audio)
        return torch.cat([output.audio_codes for output in outputs])

    @torch.no_grad()
    def decode(self, tokens: Tensor) -> Tensor:
        self._clear_codebook_caches()
        return self.model.decode(tokens).audio_values[:, 0]

    @torch.no_grad()
    def code_vectors(self) -> Tensor:
        """The semantic and acoustic codebooks are each projected into the decoder's input space."""
        self._clear_codebook_caches()
        vectors: list[Tensor] = []
        for quantizer in self._quantizers():
            for layer in quantizer.layers[: self.codebooks - len(vectors)]:
                vectors.append(quantizer.output_proj(layer.codebook.embed.T).T)
        return torch.stack(vectors)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"codebooks": self.codebooks}

    def _quantizers(self) -> list[Any]:
        both = self.model.quantizer
        return [both.semantic_residual_vector_quantizer, both.acoustic_residual_vector_quantizer]

    def _clear_codebook_caches(self) -> None:
        """transformers caches each codebook on first use, even if the weights are later loaded or moved."""
        for quantizer in self._quantizers():
            for layer in quantizer.layers:
                layer.codebook._embed = None
