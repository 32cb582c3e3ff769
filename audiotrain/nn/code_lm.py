"""A language model that knows its tokens only by the codec's vectors, and so learns from minutes of audio."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain.nn.config import TransformerConfig
from audiotrain.nn.delay import DelayPattern
from audiotrain.nn.kernels.code_entropy import code_cross_entropy
from audiotrain.nn.lm import LanguageModel
from audiotrain.nn.transformer import Transformer

MAX_LOG_PRECISION = 7.0


class CodeLanguageModel(LanguageModel):
    """It reads a projection of the code vectors. Each head predicts a vector, and a token's logit is its nearness.

    So what is learnt about one token holds for those that sound like it. There is no end token, and no table.
    """

    codes: Tensor  # [K, size + 1, code_width]. The padding token's vector is zeros.

    def __init__(
        self,
        config: TransformerConfig,
        codebooks: int,
        codebook_size: int,
        conditioned: bool,
        code_width: int,
        input_noise: float = 0.0,
        delay_pattern: DelayPattern | Sequence[int] | None = None,
    ) -> None:
        """`input_noise` is added to the vectors in training, or the model would mostly repeat the frame before."""
        self.code_width = code_width
        self.input_noise = input_noise
        super().__init__(config, codebooks, codebook_size, conditioned, delay_pattern=delay_pattern)

    def _make_layers(self) -> None:
        self.embedding = nn.Linear(self.codebooks * self.code_width, self.config.dim)
        self.transformer = Transformer(self.config, cross_attention=self.conditioned)
        # For each codebook, a vector and the logarithm of how sure the model is of it.
        self.heads = nn.Linear(self.config.dim, self.codebooks * (self.code_width + 1), bias=False)
        nn.init.zeros_(self.heads.weight)
        self.register_buffer("codes", torch.zeros(self.codebooks, self.codebook_size + 1, self.code_width))

    def settings(self) -> dict[str, Any]:
        delays = list(self.delay_pattern.delays)
        return {"code_width": self.code_width, "input_noise": self.input_noise, "delay_pattern": delays}

    @torch.no_grad()
    def start_from_codes(self, vectors: Tensor | None) -> None:
        """Take the codec's [K, size, code_width] vectors, at a scale where their components are about 1."""
        assert vectors is not None
        centred = vectors - vectors.mean(1, keepdim=True)
        self.codes[:, : self.codebook_size] = centred / centred[centred != 0].std()

    def embed(self, tokens: Tensor) -> Tensor:
        vectors = F.embedding(tokens + self.table_offsets(tokens.device), self.codes.flatten(0, 1))
        if self.training and self.input_noise:
            vectors = vectors + self.input_noise * torch.randn_like(vectors)
        return self.embedding(vectors.transpose(1, 2).flatten(2))

    def frozen_embedding(self) -> Callable[[Tensor], Tensor]:
        codes = self.codes.flatten(0, 1)
        offsets = self.table_offsets(codes.device)
        project = self.embedding.forward
        return lambda tokens: project(torch.embedding(codes, tokens + offsets).flatten(1))

    def scores(self, head_outputs: Tensor) -> Tensor:
        return self._scores(self._keys().mT, head_outputs)

    def frozen_scores(self) -> Callable[[Tensor], Tensor]:
        return partial(self._scores, self._keys().mT.contiguous())

    def _scores(self, keys: Tensor, head_outputs: Tensor) -> Tensor:
        with _in_float32(head_outputs):
            logits = torch.bmm(self._queries(head_outputs.flatten(0, -2)), keys)
        return logits.transpose(0, 1).view(*head_outputs.shape[:-1], self.codebooks, -1)

    def _cross_entropy(self, states: Tensor, targets: Tensor) -> Tensor:
        head_outputs = self.heads(states)
        with _in_float32(head_outputs):
            return code_cross_entropy(self._queries(head_outputs), self._keys(), targets.T)

    # A query times a key is minus half of the squared distance, times the precision, but for a term that all share.

    def _queries(self, head_outputs: Tensor) -> Tensor:
        """[N, outputs] to [K, N, code_width + 1]."""
        outputs = head_outputs.float().reshape(-1, self.codebooks, self.code_width + 1).transpose(0, 1)
        vectors, log_precisions = outputs.split_with_sizes([self.code_width, 1], 2)
        precisions = log_precisions.clamp(max=MAX_LOG_PRECISION).exp()
        return torch.cat([precisions * vectors, precisions], 2)

    def _keys(self) -> Tensor:
        """[K, size, code_width + 1]"""
        codes = self.codes[:, : self.codebook_size].float()
        return torch.cat([codes, -0.5 * codes.square().sum(2, keepdim=True)], 2)


def _in_float32(like: Tensor) -> AbstractContextManager[Any]:
    """Near codes differ by less than 16 bits can hold."""
    if not torch.is_autocast_enabled(like.device.type):
        return nullcontext()  # It is entered at every decoding step, and autocast is slow to enter.
    return torch.autocast(like.device.type, enabled=False)
