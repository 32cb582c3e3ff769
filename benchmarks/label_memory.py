"""Measure the memory of `label` on a short MP3 and on a long one.

    python benchmarks/label_memory.py RECORDING FOLDER

Half a minute of the recording comes every five minutes, with faint noise between, so that Whisper has little to do.
"""

import sys
from pathlib import Path

import numpy as np
from data_scale import measure

from audiotrain import audio

RATE = 16000
MINUTES = (20, 180)
PERIOD_MINUTES = 5
EXCERPT_SECONDS = 30


def main(recording: Path, folder: Path) -> None:
    period = np.random.default_rng(0).normal(0, 1e-4, PERIOD_MINUTES * 60 * RATE).astype(np.float32)
    excerpt = audio.read(recording, RATE, samples=EXCERPT_SECONDS * RATE)
    period[: len(excerpt)] = excerpt
    for minutes in MINUTES:
        path = folder / f"{minutes}.mp3"
        audio.write_blocks(path, list(period.reshape(-1, RATE)) * (minutes // PERIOD_MINUTES), RATE)
        command = ["label", str(path), str(folder / f"labels-{minutes}"), "--cache", str(folder / "cache")]
        measure(f"{minutes} minutes", [*command, "--asr", "openai/whisper-tiny"])


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
