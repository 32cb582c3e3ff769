"""Compute what each model size needs on a GPU, without one.

    python benchmarks/memory_per_device.py

It runs the real forward pass on tensors that hold no data, under bfloat16 autocast, and adds up what is kept
for the backward pass. The allocator's slack and CUDA's own context come on top.
"""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from audiotrain.config.compose import compose_config
from audiotrain.config.targets import build
from audiotrain.model.context import Context
from audiotrain.model.lm import LanguageModel

BYTES_PER_WEIGHT = 4 * 5  # The weight, its gradient, AdamW's two moments and the average, all float32.
FROZEN_WEIGHTS = 109.6e6 + 56.9e6  # T5-base's encoder and EnCodec.
CAPTION_TOKENS = 64


def main(size: str) -> None:
    config = compose_config([f"model={size}"])
    rows, frames = config["dataset"]["micro_batch_size"], 50 * config["dataset"]["segment_duration"]
    kept = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage()._cdata] = tensor.untyped_storage().nbytes()
        return tensor

    with FakeTensorMode():
        lm = LanguageModel(build("transformer_lm", config["transformer_lm"]), 4, 2048, conditioned=True)
        states = torch.zeros(rows, CAPTION_TOKENS, lm.config.dim)
        with torch.autocast("cpu", torch.bfloat16), torch.autograd.graph.saved_tensors_hooks(keep, lambda kept: kept):
            lm.loss(torch.zeros(rows, 4, frames, dtype=torch.long), Context(states, states[..., 0] == 0))
    weights = sum(weight.numel() for weight in lm.parameters())
    state, activations = (weights * BYTES_PER_WEIGHT + 4 * FROZEN_WEIGHTS) / 1e9, sum(kept.values()) / 1e9
    print(f"{size:8}{weights / 1e6:8.0f} M{rows:7}{state:10.1f} GB{activations:10.1f} GB{state + activations:8.1f} GB")


if __name__ == "__main__":
    print(f"{'model':8}{'weights':>10}{'rows':>7}{'state':>13}{'activations':>13}{'sum':>11}")
    for name in ("tiny", "small", "medium", "large"):
        main(name)
