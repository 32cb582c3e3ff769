"""Residual vector quantisation in training: k-means to start with, then moving averages and dead-code replacement."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain.codec.spectral import kmeans, nearest

DECAY_WARMUP_STEPS = 10
NEW_CODE_USAGE = 0.5  # A replaced code starts with this share of the mean usage, so that it has time to find its place.


class CodebookLearner(nn.Module):
    """Quantises latents with a codec's [K, V, D] code vectors, and works out how those should move after each step.

    A step's statistics are summed over its micro-batches and ranks, so the codebooks do not depend on that split.
    Only the vectors that replace dead codes do, since they are drawn from the first rank's last micro-batch.
    """

    usage: Tensor  # [K, V]: a moving average of how often a step uses each code.

    def __init__(self, codebooks: int, size: int, decay: float, dead_code_share: float) -> None:
        """A code is dead once its usage is below `dead_code_share` of the mean."""
        super().__init__()
        self.decay = decay
        self.dead_code_share = dead_code_share
        self.register_buffer("usage", torch.zeros(codebooks, size))
        self._sums: Tensor | None = None  # [K, V, D + 1]: of the vectors that chose each code, and their number.
        self._candidates: Tensor | None = None  # [K, N, D]: the vectors that each codebook was given.

    def initial_codes(self, latents: Tensor, rounds: int) -> Tensor:
        """Fit each codebook by k-means to what the codebooks before it leave of [N, D] latents."""
        generator = torch.Generator().manual_seed(0)
        codebooks = []
        for usage in self.usage:
            codebooks.append(kmeans(latents, len(usage), generator, rounds))
            tokens = nearest(latents, codebooks[-1])
            usage.copy_(torch.bincount(tokens, minlength=len(usage)))
            latents = latents - codebooks[-1][tokens]
        return torch.stack(codebooks)

    def forward(self, latents: Tensor, codes: Tensor, to_learn: Tensor | None) -> tuple[Tensor, Tensor]:
        """The quantised [B, T, D] latents, through which gradients pass unchanged, and the commitment loss.

        The frames at which the [B, T] `to_learn` is True count towards the next `updated_codes`.
        """
        residual, inputs, choices, errors = latents, [], [], []
        for codebook in codes:
            inputs.append(residual.detach())
            choices.append(nearest(inputs[-1], codebook))
            residual = residual - codebook[choices[-1]]
            errors.append(residual.square().mean())
        if to_learn is not None:
            self._count(torch.stack(inputs)[:, to_learn], torch.stack(choices)[:, to_learn])
        return latents - residual.detach(), torch.stack(errors).mean()

    def _count(self, vectors: Tensor, tokens: Tensor) -> None:
        if self._sums is None:
            self._sums = vectors.new_zeros(*self.usage.shape, vectors.shape[2] + 1)
        for sums, of_codebook, chosen in zip(self._sums, F.pad(vectors, (0, 1), value=1), tokens, strict=True):
            sums.index_add_(0, chosen, of_codebook)
        if vectors.shape[1]:
            self._candidates = vectors

    def updated_codes(
        self, codes: Tensor, sum_over_ranks: Callable[[Tensor], Tensor], age: int | None = None
    ) -> Tensor:
        """Move each code towards the vectors that chose it in this step. Every rank must call this.

        A new encoder changes fast and would leave its codes behind, so the decay starts low at an `age` of 0 steps.
        """
        decay = self.decay if age is None else min(self.decay, (age + 1) / (age + DECAY_WARMUP_STEPS))
        assert self._sums is not None
        totals, candidates = sum_over_ranks(self._sums), self._candidates
        self._sums = self._candidates = None
        if not totals.isfinite().all():  # The optimizer skips this step too.
            return codes
        sums, counts = totals[..., :-1], totals[..., -1]
        if not self.usage.any():  # The codes are a trained codec's, so each starts as well used.
            self.usage += counts.mean()
        self.usage.lerp_(counts, 1 - decay)
        rate = (1 - decay) / self.usage.clamp(min=1e-12)
        codes = codes + rate[..., None] * (sums - counts[..., None] * codes)
        if candidates is None:  # This rank had no audio, and will be sent the codes of the first rank.
            return codes

        mean_usage = self.usage.mean(1, keepdim=True)
        is_dead = self.usage < self.dead_code_share * mean_usage
        self.usage.copy_(torch.where(is_dead, NEW_CODE_USAGE * mean_usage, self.usage))
        drawn = torch.randint(candidates.shape[1], (codes.shape[1],), device=codes.device)
        return torch.where(is_dead[..., None], candidates[:, drawn], codes)
