"""How many times faster than real time a codec encodes and decodes, on one thread.

python benchmarks/codec_speed.py CODEC RECORDING
"""

import sys
import time

import torch

import audiotrain
from audiotrain import audio

SECONDS = 30
REPEATS = 3


@torch.no_grad()
def main(location: str, recording: str) -> None:
    torch.set_num_threads(1)
    codec = audiotrain.load_codec(location)
    samples = torch.from_numpy(audio.read(recording, codec.sample_rate, samples=SECONDS * codec.sample_rate))
    samples = samples[None, : len(samples) // codec.hop * codec.hop]
    seconds = samples.shape[1] / codec.sample_rate
    for _ in range(REPEATS):
        began = time.perf_counter()
        tokens = codec.encode(samples)
        encoded = time.perf_counter()
        codec.decode(tokens)
        decoded = time.perf_counter()
        spans = {"encoding": encoded - began, "decoding": decoded - encoded, "both": decoded - began}
        print(", ".join(f"{name} {seconds / span:.0f}" for name, span in spans.items()))


if __name__ == "__main__":
    main(*sys.argv[1:])
