"""What the README's quick start gives on real songs: its validation loss beside chance, and whether it drones.

python benchmarks/default_music.py RUN [TEXT]

A stretch of two seconds counts as still if its first codebook has at most four different tokens. A clip drones if most
of its stretches are still.
"""

import math
import sys

import numpy as np
import torch

import audiotrain
from audiotrain.utils import console

CLIPS = 24
CLIP_SECONDS = 12  # Three times the window of musicgen/mini.
STRETCH_SECONDS = 2
MOST_TOKENS_WHEN_STILL = 4


def still_stretches(tokens: torch.Tensor, frames: int) -> list[bool]:
    """For [K, T] tokens."""
    stretches = tokens[0].unfold(0, frames, frames)
    return [len(stretch.unique()) <= MOST_TOKENS_WHEN_STILL for stretch in stretches]


def main(path: str, text: str = "calm piano") -> None:
    run = audiotrain.Run(path)
    model = run.load(device="cpu")
    losses = {row["step"]: row["valid/ce"] for row in run.metrics if "valid/ce" in row}
    step = model.origin["step"]
    chance = math.log(model.codec.codebook_size)
    print(f"step {step} of {run.step}: validation loss {losses[step]:.2f}, and chance is {chance:.2f}")

    with console.muted():
        songs = [clip for clip in audiotrain.check(run.config["datasource"]["train"]).clips if clip.split == "train"]
        songs = [song for song in songs if song.duration > CLIP_SECONDS]
        generated = model.generate_tokens([text] * CLIPS, duration=CLIP_SECONDS, seed=list(range(CLIPS)))
    rng = np.random.default_rng(0)
    real = []
    for number in rng.integers(len(songs), size=CLIPS):
        start = rng.uniform(0, songs[number].duration - CLIP_SECONDS)
        real.append(model.to_tokens(songs[number].read(model.sample_rate, start, CLIP_SECONDS * model.sample_rate)))

    frames = model.frames(STRETCH_SECONDS)
    first_window = model.window // frames
    print(f"{'':10}{'still, first window':>22}{'still, later':>15}{'clips that drone':>19}")
    for name, clips in (("real", real), ("generated", generated)):
        still = np.array([still_stretches(tokens, frames) for tokens in clips])
        droning = f"{(still.mean(1) > 0.5).sum()} of {CLIPS}"
        print(f"{name:10}{still[:, :first_window].mean():22.0%}{still[:, first_window:].mean():15.0%}{droning:>19}")


if __name__ == "__main__":
    main(*sys.argv[1:])
