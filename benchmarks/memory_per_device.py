"""Compute what each model size needs on a GPU, without one.

    python benchmarks/memory_per_device.py

It runs the real forward pass on tensors that hold no data, under bfloat16 autocast, and adds up what is kept
for the backward pass. The allocator's slack and CUDA's own context come on top.
"""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks

from audiotrain.config.compose import compose_settings
from audiotrain.nn.context import Context
from audiotrain.nn.lm import LanguageModel
from audiotrain.training.models import transformer_config

SIZES = ("tiny", "small", "medium", "large")
FLOAT32_BYTES = 4
BYTES_PER_TRAINED_WEIGHT = 5 * FLOAT32_BYTES  # The weight, its gradient, AdamW's two moments and the average.
FROZEN_WEIGHTS = 109.6e6 + 56.9e6  # T5-base's encoder and EnCodec.
CAPTION_TOKENS = 64

# EnCodec's, at 32 kHz.
FRAME_RATE = 50
CODEBOOKS = 4
CODEBOOK_SIZE = 2048


def activation_bytes(lm: LanguageModel, batch_size: int, frames: int) -> int:
    """The size of all that one forward pass saves for the backward pass."""
    bytes_by_storage: dict[int, int] = {}  # Views of one storage count once.

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        bytes_by_storage[storage._cdata] = storage.nbytes()
        return tensor

    def unpack(tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    tokens = torch.zeros(batch_size, CODEBOOKS, frames, dtype=torch.long)
    states = torch.zeros(batch_size, CAPTION_TOKENS, lm.config.dim)
    mask = torch.ones(batch_size, CAPTION_TOKENS, dtype=torch.bool)
    with torch.autocast("cpu", torch.bfloat16), saved_tensors_hooks(pack, unpack):
        lm.loss(tokens, Context(states, mask))
    return sum(bytes_by_storage.values())


def print_row(size: str) -> None:
    settings = compose_settings([f"model={size}"])
    batch_size = settings.dataset.micro_batch_size
    if batch_size == "auto":  # The least that it can choose.
        batch_size = 1
    frames = round(FRAME_RATE * settings.dataset.segment_duration)
    with FakeTensorMode():
        lm = LanguageModel(transformer_config(settings), CODEBOOKS, CODEBOOK_SIZE, conditioned=True)
        activations = activation_bytes(lm, batch_size, frames) / 1e9

    weights = sum(weight.numel() for weight in lm.parameters())
    state = (weights * BYTES_PER_TRAINED_WEIGHT + FROZEN_WEIGHTS * FLOAT32_BYTES) / 1e9
    total = state + activations
    print(f"{size:8}{weights / 1e6:8.0f} M{batch_size:7}{state:10.1f} GB{activations:10.1f} GB{total:8.1f} GB")


def main() -> None:
    print(f"{'model':8}{'weights':>10}{'rows':>7}{'state':>13}{'activations':>13}{'sum':>11}")
    for size in SIZES:
        print_row(size)


if __name__ == "__main__":
    main()
