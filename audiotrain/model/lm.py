"""The language model over codec tokens: K summed embeddings, the transformer, K heads."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain.model.delay import delay, inputs_for
from audiotrain.model.kernels.cross_entropy import UNSCORED, cross_entropy
from audiotrain.model.kv_cache import LayerCache
from audiotrain.model.transformer import Context, Transformer, TransformerConfig


class LanguageModel(nn.Module):
    """Token `codebook_size` is the filler: it starts a sequence and pads it.

    With `end_token`, the first codebook predicts the filler once, to end the sequence. Otherwise it is never
    predicted. With `ctc_symbols`, one more head reads the transcript back from the states, for an extra loss.
    """

    def __init__(
        self,
        config: TransformerConfig,
        codebooks: int,
        codebook_size: int,
        conditioned: bool,
        end_token: bool = False,
        ctc_symbols: int = 0,
    ) -> None:
        super().__init__()
        self.config = config
        self.codebooks, self.codebook_size = codebooks, codebook_size
        self.filler, self.end_token, self.ctc_symbols = codebook_size, end_token, ctc_symbols
        # The K tables lie end to end, as do the K heads, so each is one operation.
        self.embedding = nn.Embedding(codebooks * (codebook_size + 1), config.dim)
        self.transformer = Transformer(config, cross_attention=conditioned)
        self.heads = nn.Linear(config.dim, codebooks * (codebook_size + end_token), bias=False)
        if ctc_symbols:
            self.ctc = nn.Linear(config.dim, ctc_symbols + 1)  # The last is the blank.
        nn.init.normal_(self.embedding.weight, std=config.dim**-0.5)

    @torch.no_grad()
    def start_from_codes(self, vectors: Tensor) -> None:
        """Start the embeddings as a random projection of the codec's [K, size, D] vectors.

        Tokens that sound alike then begin alike, which the model would otherwise spend its first hours learning.
        """
        vectors = vectors - vectors.mean(1, keepdim=True)
        projected = vectors @ torch.randn(vectors.shape[-1], self.config.dim, device=vectors.device)
        tables = self.embedding.weight.view(self.codebooks, -1, self.config.dim)
        tables[:, :-1] += projected / projected[0].std().clamp(min=1e-8)

    def set_dropout(self, share: float) -> None:
        self.config = self.transformer.config = replace(self.config, dropout=share)
        for layer in self.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = share

    def forward(self, tokens: Tensor, context: Context | None, cache: list[LayerCache] | None = None) -> Tensor:
        """Delayed tokens [B, K, T] to logits [B, T, K, size] for the step after each."""
        return self.logits(self.states(tokens, context, cache))

    def logits(self, states: Tensor) -> Tensor:
        """[..., D] to [..., K, size]."""
        return self.heads(states).unflatten(-1, (self.codebooks, -1))

    def loss(self, tokens: Tensor, context: Context | None) -> Tensor:
        """Cross-entropy summed over every real token of [B, K, T]. Padding is `filler`, and is not scored."""
        return self.losses(tokens, context)[0]

    def losses(self, tokens: Tensor, context: Context | None, transcripts: Tensor | None = None) -> Tensor:
        """[2]: `loss`, and the summed CTC loss for [B, S] `transcripts`, padded with negative ids, or else 0."""
        delayed = delay(F.pad(tokens, (0, int(self.end_token)), value=self.filler), self.filler)
        states = self.states(inputs_for(delayed, self.filler), context, None)
        targets = delayed.masked_fill(delayed == self.filler, UNSCORED)
        frames = (tokens[:, 0] != self.filler).sum(1, keepdim=True)
        if self.end_token:
            targets[:, 0].scatter_(1, frames, torch.where(frames > 0, self.filler, UNSCORED))
        entropy = cross_entropy(states.flatten(0, 1), self.heads.weight, targets.mT.flatten(0, 1))
        if transcripts is None or not self.ctc_symbols:
            return torch.stack([entropy, torch.zeros_like(entropy)])
        # Lengths come from these very tensors. A text longer than its audio has no alignment, and adds nothing.
        chances = self.ctc(states).float().log_softmax(-1).transpose(0, 1)
        lengths = frames[:, 0], (transcripts >= 0).sum(1)
        ctc = F.ctc_loss(chances, transcripts.clamp(min=0), *lengths, self.ctc_symbols, "sum", zero_infinity=True)
        return torch.stack([entropy, ctc])

    def states(self, tokens: Tensor, context: Context | None, cache: list[LayerCache] | None) -> Tensor:
        offsets = torch.arange(self.codebooks, device=tokens.device)[:, None] * (self.codebook_size + 1)
        return self.transformer(self.embedding(tokens + offsets).sum(1), context, cache=cache)
