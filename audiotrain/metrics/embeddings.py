"""Fréchet audio distance and text-audio similarity, from a pretrained encoder's embeddings."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from audiotrain.labelling.music.scorer import Scorer

__all__ = ["Scorer", "frechet", "similarity"]


def frechet(a: Tensor, b: Tensor) -> float:
    """Between the Gaussians of two sets of [N, D] vectors. It falls as N grows, so compare only at equal N."""
    factor_a = _covariance_factor(a)
    factor_b = _covariance_factor(b)
    between_means = (a.mean(0) - b.mean(0)).square().sum()
    trace_a = factor_a.square().sum()
    trace_b = factor_b.square().sum()
    # The trace of the root of the covariances' product, which stays exact with fewer rows than dimensions.
    trace_of_root = torch.linalg.svdvals(factor_a @ factor_b.T).sum()
    return max(float(between_means + trace_a + trace_b - 2 * trace_of_root), 0.0)


def _covariance_factor(vectors: Tensor) -> Tensor:
    """[N, D] rows F such that F.T @ F is the vectors' covariance."""
    return (vectors - vectors.mean(0)) / (len(vectors) - 1) ** 0.5


def similarity(audio: Tensor, text: Tensor) -> float:
    """The mean cosine between matching rows of two [N, D] tensors."""
    return float((normalize(audio) * normalize(text)).sum(1).mean())
