import math

from torch import Tensor

import audiotrain


class MuLaw(audiotrain.Codec):
    """Each sample is one token, on a scale with finer steps for quiet sounds. A frame's samples are its codebooks."""

    def __init__(self, levels: int = 256, samples_in_a_frame: int = 8) -> None:
        super().__init__()
        self.sample_rate = 8000
        self.hop = samples_in_a_frame
        self.codebooks = samples_in_a_frame
        self.codebook_size = levels
        self.mu = levels - 1

    def encode(self, audio: Tensor) -> Tensor:
        audio = audio.clamp(-1, 1)
        compressed = audio.sign() * (self.mu * audio.abs()).log1p() / math.log1p(self.mu)
        tokens = ((compressed + 1) / 2 * self.mu).round().long()
        return tokens.unflatten(1, (-1, self.hop)).mT

    def decode(self, tokens: Tensor) -> Tensor:
        compressed = tokens.mT.flatten(1) / self.mu * 2 - 1
        return compressed.sign() * (compressed.abs() * math.log1p(self.mu)).expm1() / self.mu
