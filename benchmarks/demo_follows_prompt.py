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
from audiotrain.corpus.demo import A4_HERTZ, A4_MIDI, INSTRUMENTS, KEYS, MAJOR_SCALE, NOTES_PER_BEAT, RATE, TEMPOS, tune

SECONDS = 4
SEED = 10_000  # Far above the seeds of the training tunes.

# A long window resolves pitches, and a short one onsets.
PITCH_WINDOW = 4096
PITCH_HOP = 640
ONSET_WINDOW = 1024
ONSET_HOP = 160

HARMONICS = 8
LOWEST_BIN = 8
HIGHEST_BIN = 240  # Of a fundamental, so that all its harmonics are within the spectrum.

Labels = tuple[str, str, int]  # Instrument, key and bpm.


def spectrogram(samples: np.ndarray, window: int, hop: int) -> np.ndarray:
    """Magnitudes, [frames, bins]."""
    frames = np.lib.stride_tricks.sliding_window_view(samples, window)[::hop]
    return np.abs(np.fft.rfft(frames * np.hanning(window)))


def louder_spectra(samples: np.ndarray) -> np.ndarray:
    """The louder half of the frames, in which a note is sounding."""
    spectra = spectrogram(samples, PITCH_WINDOW, PITCH_HOP)
    peaks = spectra.max(axis=1)
    return spectra[peaks >= np.median(peaks)]


def fundamental_bin(spectrum: np.ndarray) -> int:
    """The peak of the lowest strong partial."""
    first_strong = np.argmax(spectrum > 0.5 * spectrum.max())
    peak = first_strong + spectrum[first_strong : first_strong + 4].argmax()
    return int(np.clip(peak, LOWEST_BIN, HIGHEST_BIN))


def harmonic_levels(spectrum: np.ndarray) -> list[float]:
    fundamental = fundamental_bin(spectrum)
    levels = []
    for harmonic in range(1, HARMONICS + 1):
        centre = harmonic * fundamental
        margin = 2 + harmonic  # The fundamental's rounding error grows with each harmonic.
        levels.append(np.linalg.norm(spectrum[centre - margin : centre + margin + 1]))
    return levels


def estimate_key(samples: np.ndarray) -> str:
    """The key whose scale holds the most notes."""
    bins = np.array([fundamental_bin(spectrum) for spectrum in louder_spectra(samples)])
    hertz = bins * RATE / PITCH_WINDOW
    pitches = np.round(A4_MIDI + 12 * np.log2(hertz / A4_HERTZ))

    def share_in_scale(key: str) -> float:
        return np.isin(pitches - KEYS[key], MAJOR_SCALE).mean()

    return max(KEYS, key=share_in_scale)


def estimate_tempo(samples: np.ndarray) -> int:
    """The tempo at whose note rate the spectral flux is strongest."""
    compressed = np.sqrt(spectrogram(samples, ONSET_WINDOW, ONSET_HOP))
    flux = np.diff(compressed, axis=0).clip(min=0).sum(axis=1)
    centred_flux = flux - flux.mean()
    seconds = np.arange(len(flux)) * ONSET_HOP / RATE

    def strength(bpm: int) -> float:
        notes_per_second = NOTES_PER_BEAT * bpm / 60
        return abs(np.sum(centred_flux * np.exp(2j * np.pi * notes_per_second * seconds)))

    return max(TEMPOS, key=strength)


def estimate_instrument(samples: np.ndarray) -> str:
    """The instrument whose harmonics are most like the clip's."""
    levels = np.mean([harmonic_levels(spectrum) for spectrum in louder_spectra(samples)], axis=0)

    def similarity(instrument: str) -> float:
        harmonics = np.array(INSTRUMENTS[instrument].harmonics)
        return float(levels[: len(harmonics)] @ harmonics / np.linalg.norm(harmonics))

    return max(INSTRUMENTS, key=similarity)


def accuracies(clips: np.ndarray, labels: list[Labels]) -> list[float]:
    """The shares of clips with the right instrument, key and tempo."""
    hits = []
    for clip, (instrument, key, bpm) in zip(clips, labels, strict=True):
        same_instrument = estimate_instrument(clip) == instrument
        same_key = estimate_key(clip) == key
        same_tempo = estimate_tempo(clip) == bpm
        hits.append([same_instrument, same_key, same_tempo])
    return np.mean(hits, axis=0).tolist()


def print_row(title: str, shares: list[float]) -> None:
    print(f"{title:22}" + "".join(f"{share:12.0%}" for share in shares))


def main(run: str) -> None:
    model = audiotrain.load(run, device="cpu")
    labels = list(itertools.product(INSTRUMENTS, KEYS, TEMPOS))
    captions = [f"{instrument}, {key} major, {bpm} bpm" for instrument, key, bpm in labels]

    rng = np.random.default_rng(SEED)
    tunes = [tune(instrument, key, bpm, rng) for instrument, key, bpm in labels]
    synthesised = np.stack([samples[: SECONDS * RATE] for samples in tunes])
    tokens = model.codec.encode(torch.from_numpy(synthesised))
    clips_by_title = {
        "synthesised": synthesised,
        "codec round trip": model.to_audio(tokens),
        "generated": model.generate(captions, duration=SECONDS, seed=0),
        "generated, no prompt": model.generate([""] * len(captions), duration=SECONDS, seed=0),
    }

    print(f"{'':22}{'instrument':>12}{'key':>12}{'tempo':>12}")
    for title, clips in clips_by_title.items():
        print_row(title, accuracies(clips, labels))
    print_row("chance", [1 / len(INSTRUMENTS), 1 / len(KEYS), 1 / len(TEMPOS)])


if __name__ == "__main__":
    main(sys.argv[1])
