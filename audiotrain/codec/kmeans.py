"""Vector quantisation by k-means."""

import torch
from torch import Tensor

KMEANS_ROUNDS = 15
POINTS_AT_ONCE = 2048  # Keeps their scores in the CPU's cache.


def nearest(points: Tensor, codes: Tensor) -> Tensor:
    """The index of the closest of [size, D] codes, for points of shape [..., D]."""
    # The closest code has the highest product with the point, less half its squared norm.
    bias = -0.5 * codes.square().sum(1)
    indices = []
    for chunk in points.reshape(-1, points.shape[-1]).split(POINTS_AT_ONCE):
        scores = torch.addmm(bias, chunk, codes.T)
        indices.append(scores.max(1).indices)
    return torch.cat(indices).view(points.shape[:-1])


def kmeans(points: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """[size, D] centroids of [N, D] points."""

    def random_points() -> Tensor:
        return points[torch.randint(len(points), (size,), generator=generator)]

    centroids = random_points()
    for _ in range(KMEANS_ROUNDS):
        clusters = nearest(points, centroids)
        counts = torch.bincount(clusters, minlength=size)[:, None]
        sums = torch.zeros_like(centroids).index_add_(0, clusters, points)
        means = sums / counts.clamp(min=1)
        centroids = torch.where(counts > 0, means, random_points())  # An empty cluster starts again.
    return centroids
