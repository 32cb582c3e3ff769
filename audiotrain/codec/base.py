"""What the rest of audiotrain needs from a codec."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn


class Codec(nn.Module, ABC):
    """A frozen mono codec. `type(codec)(**codec.settings())` builds its shape again, without weights."""

    kind: ClassVar[str]  # Its name in stored models.
    sample_rate: int
    hop: int  # Samples in a frame.
    codebooks: int
    codebook_size: int
    context: int  # Frames to either side that a chunk needs to be encoded as in one piece.

    @abstractmethod
    def encode(self, audio: Tensor) -> Tensor:
        """[B, T * hop] samples to [B, K, T] tokens. Rows do not affect each other."""

    @abstractmethod
    def decode(self, tokens: Tensor) -> Tensor:
        """[B, K, T] tokens to [B, T * hop] samples."""

    @abstractmethod
    def code_vectors(self) -> Tensor:
        """[K, codebook_size, D]: the vector that each token stands for."""

    @abstractmethod
    def settings(self) -> dict[str, Any]: ...

    @property
    def frame_rate(self) -> float:
        return self.sample_rate / self.hop

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def fingerprint(self) -> str:
        """A hash of everything that decides the tokens."""
        return fingerprint_of(self.state_dict(), [self.kind, self.settings()])


def fingerprint_of(weights: Mapping[str, Tensor], settings: Any = None) -> str:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for _, tensor in sorted(weights.items()):
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def few_rows(audio: Tensor) -> tuple[Tensor, ...]:
    """[B, samples] as batches of [rows, 1, samples]. On a CPU, large batches of convolutions only cost memory."""
    return audio[:, None].split(max(1, 500_000 // audio.shape[1]) if audio.is_cpu else len(audio))
