"""Writes release_10f4733: half-finished runs on data that later releases split otherwise, and where each run ends.

Run it once, with that release on PYTHONPATH. The files are never written again.
"""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import soundfile
import torch
from audiotrain.cli.main import main
from helpers import SMALL_CODEC, checkpoint, train_command

RATE = 8000
LENGTHS = {"four": [9, 9, 9, 9], "uneven": [2, 2, 2, 2, 2, 2, 9]}


def write_songs(folder, lengths):
    folder.mkdir()
    for number, seconds in enumerate(lengths):
        pitches = np.random.default_rng([len(lengths), number]).choice([250, 400, 500, 800], 4 * seconds)
        wave = np.sin(2 * np.pi * np.repeat(pitches, RATE // 4) * np.arange(seconds * RATE) / RATE)
        soundfile.write(folder / f"{number}.flac", 0.1 * wave, RATE, "PCM_S8")
        (folder / f"{number}.txt").write_text(["low beeps", "high beeps"][number % 2])


folder = Path(__file__).with_name("release_10f4733")
folder.mkdir()
commands, weights = {}, {}
with chdir(folder):
    for name, lengths in LENGTHS.items():
        write_songs(Path(f"{name}_songs"), lengths)
        settings = (*SMALL_CODEC, "optim.steps=6", "valid.every_steps=2", "cache.path=cache")
        commands[name] = train_command(f"{name}_songs", name, *settings)
        main([*commands[name], "trainer.max_steps=3"])
        shutil.copytree(name, "ended")
        main([*commands[name], "run_dir=ended"])
        weights[name] = checkpoint("ended")["ema"]
        shutil.rmtree("ended")
        for hidden in Path(name).glob(".*"):
            hidden.unlink()
    shutil.rmtree("cache")
    Path("runs.json").write_text(json.dumps(commands, indent=1))
    torch.save(weights, "expected.pt")
