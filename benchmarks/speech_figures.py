"""On one corpus of speech: the spectral codec's cost in word errors, the padding, and a phoneme run's step time.

python benchmarks/speech_figures.py DATA FOLDER [codec|steps]
"""

import json
import statistics
import sys
from pathlib import Path

import numpy as np

import audiotrain
from audiotrain import audio
from audiotrain.data.sampler import BucketSampler, Sampler
from audiotrain.jobs.held_out import data_of
from audiotrain.metrics.intelligibility import Listener, error_rates

STEPS = 30


def train(data: str, run: Path, *overrides: str) -> float:
    brief = (f"optim.steps={STEPS}", "logging.every_steps=1", "generate.every_steps=0", "cache.variants=1")
    audiotrain.run(
        "solver=tts/mini", f"dset={data}", f"run_dir={run}", "datasource.valid_fraction=0.1", *brief, *overrides
    )
    return statistics.mean(
        json.loads(line)["time/step"] for line in (run / "metrics.jsonl").read_text().splitlines()[5:]
    )


def main(data: str, folder: Path, only: str = "") -> None:
    if only != "codec":
        steps = {
            name: train(data, folder / name, f"speech.phonemes={name == 'phonemes'}")
            for name in ("characters", "phonemes")
        }
        print("seconds a step:", steps)
    if only == "steps":
        return
    train(data, folder / "codec", "optim.steps=6")
    model = audiotrain.load(folder / "codec")
    held, _, trained_on, _ = data_of(model, None)
    frames = np.ceil([[50 * clip.duration / speed for speed in (0.9, 1, 1.1)] for clip in trained_on])
    sampler = BucketSampler(Sampler(trained_on, 16, 0, on_duration=False), frames)
    batches = np.array([[frames[take] for take in sampler(step)] for step in range(2000)])
    print(f"padding: {1 - batches.mean() / batches.max(1).mean():.1%}")
    listener, texts = (
        Listener("openai/whisper-base", model.speaking.language, model.device),
        [clip.text for clip in held],
    )
    real = [audio.read(clip.path, model.sample_rate) for clip in held]
    print(f"{len(held)} prompts that the codec was not fitted on, {len(' '.join(texts).split())} words")
    for title, sounds in {
        "real": real,
        "round trip": [model.to_audio(model.to_tokens(s)) for s in real],
    }.items():
        print(title, error_rates(texts, listener(sounds, model.sample_rate), model.speaking.language), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
