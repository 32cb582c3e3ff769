"""How far a variation is from its recording, for each `vary`.

    python benchmarks/variations.py MODEL FOLDER

It varies 8 s from a minute into each of the folder's recordings. The distance is the mean absolute difference
between the two mel spectrograms, in dB.
"""

import argparse
import tempfile
from pathlib import Path

import librosa
import numpy as np

import audiotrain
from audiotrain import audio

AMOUNTS = (0, 0.01, 0.1, 0.3, 0.5, 0.7, 1)
RATE = 44100
START_SECONDS = 60
SECONDS = 8


def spectrogram(samples: np.ndarray) -> np.ndarray:
    mels = librosa.feature.melspectrogram(y=audio.mixed_down(samples), sr=RATE, fmax=8000)
    return librosa.power_to_db(mels, amin=1e-4, top_db=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take only every Nth recording")
    args = parser.parse_args()
    model = audiotrain.load(args.model)
    paths = sorted(path for path in args.folder.rglob("*") if path.suffix.lower() in audio.EXTENSIONS)
    print("vary", *(f"{amount:5g}" for amount in AMOUNTS))
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for seed, path in enumerate(paths[:: args.every]):
            excerpt = Path(folder, f"{seed}.wav")
            audio.write(excerpt, audio.read(path, RATE, START_SECONDS, SECONDS * RATE, channels=2), RATE)
            own = spectrogram(audio.read(excerpt, RATE, channels=2))
            varied = (model.generate(input=excerpt, vary=amount, seed=seed) for amount in AMOUNTS)
            rows.append([np.abs(spectrogram(samples) - own).mean() for samples in varied])
            print("    ", *(f"{distance:5.1f}" for distance in rows[-1]), path.name)
    print("mean", *(f"{distance:5.1f}" for distance in np.mean(rows, 0)))


if __name__ == "__main__":
    main()
