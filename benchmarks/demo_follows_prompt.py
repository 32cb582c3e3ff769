"""Measure whether a model trained on `dset=demo` plays the key, tempo and instrument that it is asked for.

    python benchmarks/demo_follows_prompt.py runs/musicgen-mini-demo

It generates one clip for each of the 54 captions. The estimators see only audio, and are shown first on
fresh synthesised tunes and on their codec round trip. Unprompted clips are the control.
"""

import itertools
import sys

import numpy as np
import torch

import audiotrain
from audiotrain.corpus.demo import INSTRUMENTS, KEYS, MAJOR_SCALE, RATE, TEMPOS, tune

SECONDS = 4


def spectrogram(samples: np.ndarray, window: int, hop: int) -> np.ndarray:
    frames = np.lib.stride_tricks.sliding_window_view(samples, window)[::hop]
    return np.abs(np.fft.rfft(frames * np.hanning(window)))


def notes(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the louder frames: the MIDI number of the lowest strong partial, and the levels of its 8 harmonics."""
    spectra = spectrogram(samples, 4096, 640)
    spectra = spectra[spectra.max(1) >= np.median(spectra.max(1))]
    lowest = (spectra > 0.5 * spectra.max(1, keepdims=True)).argmax(1)
    peaks = np.array([low + row[low : low + 4].argmax() for row, low in zip(spectra, lowest, strict=True)]).clip(8, 240)
    levels = [
        [np.linalg.norm(row[n * peak - 2 - n : n * peak + 3 + n]) for n in range(1, 9)]
        for row, peak in zip(spectra, peaks, strict=True)
    ]
    return np.round(69 + 12 * np.log2(peaks * RATE / 4096 / 440)), np.array(levels)


def key(samples: np.ndarray) -> str:
    pitches = notes(samples)[0]
    return max(KEYS, key=lambda name: np.isin(pitches - KEYS[name], MAJOR_SCALE).mean())


def tempo(samples: np.ndarray) -> int:
    onsets = np.diff(np.sqrt(spectrogram(samples, 1024, 160)), axis=0).clip(0).sum(1)
    time = np.arange(len(onsets)) * 160 / RATE
    return max(TEMPOS, key=lambda bpm: abs(np.sum((onsets - onsets.mean()) * np.exp(2j * np.pi * time * bpm / 30))))


def instrument(samples: np.ndarray) -> str:
    levels = notes(samples)[1].mean(0)

    def likeness(name: str) -> float:
        harmonics = np.array(INSTRUMENTS[name][0])
        return float(levels[: len(harmonics)] @ harmonics / np.linalg.norm(harmonics))

    return max(INSTRUMENTS, key=likeness)


def main(run: str) -> None:
    model = audiotrain.load(run, device="cpu")
    asked = list(itertools.product(INSTRUMENTS, KEYS, TEMPOS))
    rng = np.random.default_rng(10_000)
    real = np.stack([tune(*one, rng)[: SECONDS * RATE] for one in asked])
    rows = {
        "synthesised": real,
        "codec round trip": model.to_audio(model.codec.encode(torch.from_numpy(real))),
        "generated": model.generate([f"{i}, {k} major, {t} bpm" for i, k, t in asked], duration=SECONDS, seed=0),
        "generated, no prompt": model.generate([""] * len(asked), duration=SECONDS, seed=0),
    }
    print(f"{'':22}{'instrument':>12}{'key':>12}{'tempo':>12}")
    for name, clips in rows.items():
        found = [(instrument(clip), key(clip), tempo(clip)) for clip in clips]
        shares = (np.array(found) == np.array(asked)).mean(0)
        print(f"{name:22}" + "".join(f"{share:12.0%}" for share in shares))
    print(f"{'chance':22}" + "".join(f"{1 / len(options):12.0%}" for options in (INSTRUMENTS, KEYS, TEMPOS)))


if __name__ == "__main__":
    main(sys.argv[1])
