from torch import Tensor, nn

import audiotrain


class Letters(audiotrain.TextEncoder):
    """Each byte of a caption, seen together with its neighbours."""

    def __init__(self, dim: int = 64, neighbours: int = 2) -> None:
        super().__init__()
        self.dim = dim
        self.embedding = nn.Embedding(256, dim)
        self.convolution = nn.Conv1d(dim, dim, 2 * neighbours + 1, padding=neighbours)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        states = self.embedding(ids) * mask[..., None]  # So that padding does not reach its neighbours.
        return self.convolution(states.mT).mT
