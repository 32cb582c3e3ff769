"""The language model over codec tokens: K summed embeddings, the transformer, K heads."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain.model.delay import delay
from audiotrain.model.transformer import Context, LayerCache, Transformer, TransformerConfig


class LanguageModel(nn.Module):
    """Token `codebook_size` is the filler: it starts a sequence and pads it, and is never predicted."""

    def __init__(self, config: TransformerConfig, codebooks: int, codebook_size: int, conditioned: bool) -> None:
        super().__init__()
        self.config = config
        self.codebooks, self.codebook_size = codebooks, codebook_size
        self.filler = codebook_size
        # The K tables lie end to end, as do the K heads, so each is one operation.
        self.embedding = nn.Embedding(codebooks * (codebook_size + 1), config.dim)
        self.transformer = Transformer(config, cross_attention=conditioned)
        self.heads = nn.Linear(config.dim, codebooks * codebook_size, bias=False)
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

    def forward(self, tokens: Tensor, context: Context | None, cache: list[LayerCache] | None = None) -> Tensor:
        """Delayed tokens [B, K, T] to logits [B, T, K, size] for the step after each."""
        offsets = torch.arange(self.codebooks, device=tokens.device)[:, None] * (self.codebook_size + 1)
        states = self.transformer(self.embedding(tokens + offsets).sum(1), context, cache=cache)
        return self.heads(states).unflatten(-1, (self.codebooks, self.codebook_size))

    def loss(self, tokens: Tensor, context: Context | None) -> Tensor:
        """Cross-entropy summed over every real token of [B, K, T]. Padding is `filler`, and is not scored."""
        targets = delay(tokens, self.filler)
        logits = self(F.pad(targets[..., :-1], (1, 0), value=self.filler), context)
        return F.cross_entropy(
            logits.flatten(0, 2).float(), targets.mT.flatten(), ignore_index=self.filler, reduction="sum"
        )
