"""What the rest of audiotrain needs from a codec."""

import hashlib
import json
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from audiotrain.codec.rebuildable import Rebuildable

FINGERPRINT_DIGITS = 32
CPU_BATCH_SAMPLES = 500_000


class Codec(Rebuildable):
    """A frozen mono codec: from audio to K streams of tokens, and back.

    A subclass sets `sample_rate`, `hop`, `codebooks` and `codebook_size`, and writes `encode` and `decode`:

        @audiotrain.register("codec", "pcm")
        class Pcm(audiotrain.Codec):
            def __init__(self, levels: int = 256):
                super().__init__()
                self.sample_rate = 8000
                self.hop = 4
                self.codebooks = 4
                self.codebook_size = levels

            def encode(self, audio):
                levels = (audio.clamp(-1, 1) + 1) / 2 * (self.codebook_size - 1)
                return levels.round().long().unflatten(1, (-1, self.hop)).mT

            def decode(self, tokens):
                return tokens.mT.flatten(1) / (self.codebook_size - 1) * 2 - 1

    A stored model keeps the codec's kind, `settings()` and `state_dict()`. So the constructor takes plain values and
    builds only the shape, and all that is loaded or learnt lives in parameters and buffers. Pretrained weights are
    loaded in `create`, and a codec that learns from the training audio has a `fit`.

    The codec is frozen as soon as it is built, and always stays in evaluation mode.
    """

    sample_rate: int
    hop: int  # Samples in a frame.
    codebooks: int  # K, the tokens in a frame.
    codebook_size: int  # Tokens are from 0 to one less than this. At most 65,535.
    context: int = 0  # Frames to either side that a chunk needs, to be encoded as it would be in one piece.
    encodes_in_threads: bool = False  # Whether `encode` is safe in several threads, and too small to fill the cores.
    independent_codebooks: bool = False  # Or else each refines those before it, as residual codebooks do.

    @classmethod
    def create(cls, **options: Any) -> Self:
        """The codec for a new run: `codec=KIND codec.x=1` calls `create(x=1)`. Load pretrained weights here."""
        return cls(**options)

    @abstractmethod
    def encode(self, audio: Tensor) -> Tensor:
        """[B, T * hop] float32 samples to [B, K, T] int64 tokens. Rows must not affect each other."""

    @abstractmethod
    def decode(self, tokens: Tensor) -> Tensor:
        """[B, K, T] int64 tokens to [B, T * hop] float32 samples."""

    def fit(self, excerpts: Iterable[Tensor]) -> None:
        """Optional: learn from 1-D excerpts of the training audio, each a whole number of frames long.

        It is called once, before anything is encoded. To learn by gradients, call `self.requires_grad_()` first.
        """

    def code_vectors(self) -> Tensor | None:
        """Optional: [K, codebook_size, D], the vector that each token stands for.

        The language model's embeddings start from these, or at random where there are none.
        """
        return None

    @property
    def needs_fitting(self) -> bool:
        return type(self).fit is not Codec.fit

    @property
    def frame_rate(self) -> float:
        return self.sample_rate / self.hop

    def fingerprint(self) -> str:
        """A hash of everything that decides the tokens."""
        return fingerprint_of(self.state_dict(), [self.kind, self.settings()])

    def freeze(self) -> Self:
        return self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def _after_init(self) -> None:
        self.freeze()


def fingerprint_of(weights: Mapping[str, Tensor], settings: Any = None) -> str:
    """A hash of the bytes of some weights, in the order of their names, and of plain settings."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for name in sorted(weights):
        flat = weights[name].detach().cpu().contiguous().reshape(-1)
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()[:FINGERPRINT_DIGITS]


def convolution_batches(audio: Tensor) -> tuple[Tensor, ...]:
    """[B, samples] as batches of [rows, 1, samples]. On a CPU, large batches of convolutions only cost memory."""
    rows, samples = audio.shape
    if audio.is_cpu:
        rows = max(1, CPU_BATCH_SAMPLES // samples)
    return audio[:, None].split(rows)
