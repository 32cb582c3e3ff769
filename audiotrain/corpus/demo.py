"""`dset=demo`: short synthesised tunes whose instrument, key and tempo are known."""

import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from audiotrain import audio
from audiotrain.utils import console
from audiotrain.utils.destinations import check_cache_part
from audiotrain.utils.files import write_text


class Instrument(NamedTuple):
    harmonics: tuple[float, ...]  # The amplitude of each harmonic.
    attack_seconds: float
    decay_rate: float


RATE = 32000
SECONDS = 6
TUNES_OF_EACH = 4
INSTRUMENTS = {
    "flute": Instrument((1.0, 0.15, 0.05), attack_seconds=0.03, decay_rate=1.5),
    "piano": Instrument((1.0, 0.6, 0.25, 0.2, 0.08, 0.05), attack_seconds=0.005, decay_rate=7.0),
    "organ": Instrument((0.8, 0.8, 0.0, 0.7, 0.0, 0.0, 0.0, 0.6), attack_seconds=0.01, decay_rate=0.0),
}
KEYS = {"C": 60, "D": 62, "E": 64, "F": 65, "G": 67, "A": 69}  # The tonic's MIDI number.
TEMPOS = (90, 120, 150)
MAJOR_SCALE = (0, 2, 4, 5, 7, 9, 11, 12)

A4_MIDI = 69
A4_HERTZ = 440
NOTES_PER_BEAT = 2
MAX_LEAP = 3  # In degrees of the scale.
RELEASE_SECONDS = 0.06
VOLUME = 0.6


def ensure(cache: Path) -> Path:
    """The demo's folder, written if it is not yet there."""
    folder = cache / "demo"
    check_cache_part(folder)
    tunes = list(itertools.product(INSTRUMENTS, KEYS, TEMPOS, range(TUNES_OF_EACH)))
    rows = ["file_name,instrument,key,bpm"]
    with console.progress("Making the demo tunes", len(tunes)) as advance:
        for seed, (instrument, key, bpm, number) in enumerate(tunes):
            path = folder / f"{instrument}_{key}_{bpm}_{number}.flac"
            rows.append(f"{path.name},{instrument},{key} major,{bpm}")
            if not path.exists():
                samples = tune(instrument, key, bpm, np.random.default_rng(seed))
                audio.write(path, samples, RATE)
            advance(1)
    write_text(folder / "metadata.csv", "\n".join(rows) + "\n")
    return folder


def tune(instrument: str, key: str, bpm: int, rng: np.random.Generator) -> np.ndarray:
    """A random walk on a major scale."""
    note_samples = round(RATE * 60 / (NOTES_PER_BEAT * bpm))
    harmonics, attack_seconds, decay_rate = INSTRUMENTS[instrument]
    time = np.arange(note_samples) / RATE
    attack = np.minimum(time / attack_seconds, 1)
    release = np.minimum((time[-1] - time) / RELEASE_SECONDS, 1)
    envelope = attack * np.exp(-decay_rate * time) * release
    scale = []
    for semitones in MAJOR_SCALE:
        hertz = A4_HERTZ * 2 ** ((KEYS[key] + semitones - A4_MIDI) / 12)
        wave = sum(level * np.sin(2 * np.pi * hertz * multiple * time) for multiple, level in enumerate(harmonics, 1))
        scale.append(VOLUME * envelope * wave / sum(harmonics))

    degrees = [int(rng.integers(len(scale)))]
    while len(degrees) * note_samples < SECONDS * RATE:
        within_reach = [degree for degree in range(len(scale)) if 0 < abs(degree - degrees[-1]) <= MAX_LEAP]
        degrees.append(rng.choice(within_reach))
    samples = np.concatenate([scale[degree] for degree in degrees])
    return samples[: SECONDS * RATE].astype(np.float32)
