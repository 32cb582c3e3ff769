"""The language model over codec tokens: K summed embeddings, the transformer, K heads."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain.nn.config import TransformerConfig
from audiotrain.nn.context import Context
from audiotrain.nn.delay import DelayPattern
from audiotrain.nn.kernels.cross_entropy import UNSCORED, cross_entropy
from audiotrain.nn.kv_cache import LayerCache
from audiotrain.nn.transformer import Transformer
from audiotrain.utils.errors import UserError


class LanguageModel(nn.Module):
    """Token `codebook_size` is the padding token, which also starts a sequence.

    - `conditioned`: whether the blocks have cross-attention. Give it `Conditioner.needs_cross_attention`.
    - `end_token`: the delay pattern's leading stream predicts padding once, to end the sequence. Without it, padding
      is never predicted.
    - `ctc_symbols`: one more head reads a transcript of this many symbols back from the states, for an extra loss.
    - `delay_pattern`: a delay for each codebook. By default codebook k runs k steps late.
    """

    def __init__(
        self,
        config: TransformerConfig,
        codebooks: int,
        codebook_size: int,
        conditioned: bool,
        end_token: bool = False,
        ctc_symbols: int = 0,
        delay_pattern: DelayPattern | Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.codebooks = codebooks
        self.codebook_size = codebook_size
        self.padding_token = codebook_size
        self.conditioned = conditioned
        self.end_token = end_token
        self.ctc_symbols = ctc_symbols
        self.delay_pattern = _pattern_for(codebooks, delay_pattern)

        self._make_layers()

    @property
    def table_size(self) -> int:
        """The tokens that each stream can read."""
        return self.codebook_size + 1

    @property
    def head_size(self) -> int:
        """The tokens that each stream has a logit for."""
        return self.table_size if self.end_token else self.codebook_size

    @property
    def start_token(self) -> int:
        return self.padding_token

    @property
    def ending_streams(self) -> Sequence[int]:
        """Those that are scored on an end token."""
        return [self.delay_pattern.leader] if self.end_token else []

    def _make_layers(self) -> None:
        dim = self.config.dim
        # The K tables lie end to end, as do the K heads, so each is one operation.
        self.embedding: nn.Embedding | nn.Linear = nn.Embedding(self.codebooks * self.table_size, dim)
        self.transformer = Transformer(self.config, cross_attention=self.conditioned)
        self.heads = nn.Linear(dim, self.codebooks * self.head_size, bias=False)
        if self.ctc_symbols:
            self.ctc = nn.Linear(dim, self.ctc_symbols + 1)  # The last is the blank.
        nn.init.normal_(self.embedding.weight, std=dim**-0.5)

    def settings(self) -> dict[str, Any]:
        """The constructor's optional arguments, as a stored model keeps them. The default pattern is left out."""
        settings: dict[str, Any] = {"end_token": self.end_token, "ctc_symbols": self.ctc_symbols}
        if self.delay_pattern != DelayPattern.staggered(self.codebooks):
            settings["delay_pattern"] = list(self.delay_pattern.delays)
        return settings

    @torch.no_grad()
    def start_from_codes(self, vectors: Tensor | None) -> None:
        """Start the embeddings as a random projection of the codec's [K, size, D] vectors, if it has any.

        Tokens that sound alike then begin alike, which the model would otherwise spend its first hours learning.
        """
        if vectors is None:
            return
        centred = vectors - vectors.mean(1, keepdim=True)
        by_channel = self.embedding.weight.view(len(vectors), -1, self.table_size, self.config.dim)
        for channel in range(by_channel.shape[1]):  # Each has its own projection, or their sum would hide the side.
            projected = centred @ torch.randn(vectors.shape[-1], self.config.dim, device=vectors.device)
            by_channel[:, channel, : self.codebook_size] += projected / projected[0].std().clamp(min=1e-8)

    def set_dropout(self, share: float) -> None:
        self.config = replace(self.config, dropout=share)
        self.transformer.config = self.config
        for layer in self.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = share

    def forward(self, tokens: Tensor, context: Context | None, cache: list[LayerCache] | None = None) -> Tensor:
        """Delayed tokens [B, K, T] to logits [B, T, K, size] for the step after each."""
        return self.logits(self.states(tokens, context, cache))

    def states(self, tokens: Tensor, context: Context | None, cache: list[LayerCache] | None) -> Tensor:
        """Delayed tokens [B, K, T] to the final states, [B, T, D]."""
        return self.transformer(self.embed(tokens), context, cache=cache)

    def embed(self, tokens: Tensor) -> Tensor:
        """[B, K, T] to [B, T, D]."""
        return self.embedding(tokens + self.table_offsets(tokens.device)).sum(1)

    def frozen_embedding(self) -> Callable[[Tensor], Tensor]:
        """`embed` from [B, K, 1] to [B, D], for many calls between which the model does not change."""
        table = self.embedding.weight
        offsets = self.table_offsets(table.device)
        return lambda tokens: F.embedding(tokens + offsets, table).sum((1, 2))

    def logits(self, states: Tensor) -> Tensor:
        """[..., D] to [..., K, size]."""
        return self.scores(self.heads(states))

    def scores(self, head_outputs: Tensor) -> Tensor:
        """What `heads` gave, as [..., K, size] logits."""
        return head_outputs.unflatten(-1, (self.codebooks, -1))

    def frozen_scores(self) -> Callable[[Tensor], Tensor]:
        """`scores` for many calls, between which the model does not change."""
        return self.scores

    def table_offsets(self, device: torch.device) -> Tensor:
        """[K, 1]: the row of `embedding` at which each codebook's table starts."""
        return torch.arange(self.codebooks, device=device)[:, None] * self.table_size

    def teacher_forced_logits(self, tokens: Tensor, context: Context | None) -> Tensor:
        """[B, K, T] frames to [B, K, T, size]: the prediction of each token, given the true tokens before it."""
        pattern = self.delay_pattern
        delayed = pattern.apply(tokens, self.padding_token, self.start_token)
        logits = self(pattern.inputs(delayed, self.start_token), context)
        return pattern.undo(logits.transpose(1, 2))

    def loss(self, tokens: Tensor, context: Context | None) -> Tensor:
        """Cross-entropy summed over every real token of [B, K, T] frames. Padding is not scored."""
        return self.losses(tokens, context)[0]

    def losses(self, tokens: Tensor, context: Context | None, transcripts: Tensor | None = None) -> Tensor:
        """[2]: `loss`, and the summed CTC loss for [B, S] `transcripts`, padded with negative ids, or else 0."""
        lengths = (tokens[:, 0] != self.padding_token).sum(1)
        if self.end_token:
            tokens = F.pad(tokens, (0, 1), value=self.padding_token)  # Room for the longest row to end.
        delayed = self.delay_pattern.apply(tokens, self.padding_token, self.start_token)
        states = self.states(self.delay_pattern.inputs(delayed, self.start_token), context, None)

        targets = self._targets(delayed, lengths)
        token_loss = self._cross_entropy(states.flatten(0, 1), targets.mT.flatten(0, 1))
        if transcripts is None or not self.ctc_symbols:
            return torch.stack([token_loss, torch.zeros_like(token_loss)])
        return torch.stack([token_loss, self._ctc_loss(states, lengths, transcripts)])

    def _cross_entropy(self, states: Tensor, targets: Tensor) -> Tensor:
        """The sum over [N, K] targets, from [N, D] states."""
        return cross_entropy(states, self.heads.weight, targets)

    def _targets(self, delayed: Tensor, lengths: Tensor) -> Tensor:
        targets = delayed.masked_fill(delayed >= self.padding_token, UNSCORED)
        if self.end_token:
            end_targets = torch.where(lengths > 0, self.padding_token, UNSCORED)  # An empty row has no end.
            for stream in self.ending_streams:
                end_steps = lengths + self.delay_pattern.delays[stream]
                targets[:, stream].scatter_(1, end_steps[:, None], end_targets[:, None])
        return targets

    def _ctc_loss(self, states: Tensor, lengths: Tensor, transcripts: Tensor) -> Tensor:
        log_probabilities = self.ctc(states).float().log_softmax(-1).transpose(0, 1)
        return F.ctc_loss(
            log_probabilities[self.delay_pattern.min_delay :],
            transcripts.clamp(min=0),
            input_lengths=lengths,
            target_lengths=(transcripts >= 0).sum(1),
            blank=self.ctc_symbols,
            reduction="sum",
            zero_infinity=True,  # A text longer than its audio has no alignment, and adds nothing.
        )


def _pattern_for(codebooks: int, given: DelayPattern | Sequence[int] | None) -> DelayPattern:
    if given is None:
        return DelayPattern.staggered(codebooks)
    pattern = given if isinstance(given, DelayPattern) else DelayPattern(tuple(given))
    if len(pattern.delays) != codebooks:
        raise UserError(f"The delay pattern {list(pattern.delays)} must have a delay for each of {codebooks} streams.")
    return pattern
