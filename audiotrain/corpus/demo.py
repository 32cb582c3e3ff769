"""`dset=demo`: short synthesised tunes whose instrument, key and tempo are known."""

import itertools
from pathlib import Path

import numpy as np

from audiotrain import audio, console
from audiotrain.files import write_text

RATE = 32000
SECONDS = 6
TUNES_OF_EACH = 4
# The strength of each harmonic, the attack in seconds, and how fast a note fades.
INSTRUMENTS = {
    "flute": ((1.0, 0.15, 0.05), 0.03, 1.5),
    "piano": ((1.0, 0.6, 0.25, 0.2, 0.08, 0.05), 0.005, 7.0),
    "organ": ((0.8, 0.8, 0.0, 0.7, 0.0, 0.0, 0.0, 0.6), 0.01, 0.0),
}
KEYS = {"C": 60, "D": 62, "E": 64, "F": 65, "G": 67, "A": 69}  # The tonic's MIDI number.
TEMPOS = (90, 120, 150)
MAJOR_SCALE = (0, 2, 4, 5, 7, 9, 11, 12)


def ensure(cache: Path) -> Path:
    """The demo's folder, written if it is not yet there."""
    folder = cache / "demo"
    plan = list(itertools.product(INSTRUMENTS, KEYS, TEMPOS, range(TUNES_OF_EACH)))
    rows = ["file_name,instrument,key,bpm"]
    with console.progress("Making the demo tunes", len(plan)) as advance:
        for seed, (instrument, key, bpm, take) in enumerate(plan):
            name = f"{instrument}_{key}_{bpm}_{take}.flac"
            rows.append(f"{name},{instrument},{key} major,{bpm}")
            if not (folder / name).exists():
                audio.write(folder / name, tune(instrument, key, bpm, np.random.default_rng(seed)), RATE)
            advance(1)
    write_text(folder / "metadata.csv", "\n".join(rows) + "\n")
    return folder


def tune(instrument: str, key: str, bpm: int, rng: np.random.Generator) -> np.ndarray:
    """A walk on a major scale, two notes to a beat."""
    harmonics, attack, fade = INSTRUMENTS[instrument]
    time = np.arange(round(RATE * 30 / bpm)) / RATE
    envelope = np.minimum(time / attack, 1) * np.exp(-fade * time) * np.minimum((time[-1] - time) / 0.06, 1)
    notes = []
    for semitones in MAJOR_SCALE:
        pitch = 440 * 2 ** ((KEYS[key] + semitones - 69) / 12)
        wave = sum(level * np.sin(2 * np.pi * pitch * n * time) for n, level in enumerate(harmonics, 1))
        notes.append(0.6 * envelope * wave / sum(harmonics))
    degrees = [int(rng.integers(len(notes)))]
    while len(degrees) * len(time) < SECONDS * RATE:
        near = [degree for degree in range(len(notes)) if 0 < abs(degree - degrees[-1]) <= 3]
        degrees.append(rng.choice(near))
    return np.concatenate([notes[degree] for degree in degrees])[: SECONDS * RATE].astype(np.float32)
