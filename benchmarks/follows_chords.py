"""How often each bar has the chord that `--chords` asked for, beside the same seeds without chords.

python benchmarks/follows_chords.py MODEL

A bar's chord is the one of the 24 major and minor triads that best fits its chroma, so chance is 4%.
The strongest pitch class is one of a triad's notes by chance 25% of the time.
"""

import sys
from itertools import product

import librosa
import numpy as np

import audiotrain
from audiotrain.models.melody import pitch_classes_of
from audiotrain.text.chords import OCTAVE, parse_chords

PROGRESSIONS = ("Am F C G", "D A Bm G", "Cm Ab Eb Bb", "Em C G D", "F Dm Gm C", "F#m D A E")
TEMPOS = (90, 124)
TRIADS = [{root, (root + third) % OCTAVE, (root + 7) % OCTAVE} for third in (3, 4) for root in range(OCTAVE)]


def triad_of(samples: np.ndarray, rate: int) -> set[int]:
    chroma = librosa.feature.chroma_cqt(y=samples, sr=rate, tuning=0, fmin=librosa.note_to_hz("C2"), n_octaves=5)
    return max(TRIADS, key=lambda triad: chroma[list(triad)].sum())


def main(path: str) -> None:
    model = audiotrain.load(path, device="cpu")
    rate = model.sample_rate
    for title, is_given in (("with --chords", True), ("without", False)):
        right, chord_notes = [], []
        for seed, (progression, bpm) in enumerate(product(PROGRESSIONS, TEMPOS)):
            bars = parse_chords(progression)
            chords = progression if is_given else None
            samples = model.generate(chords=chords, bpm=bpm, bars=len(bars), seed=seed)
            for bar, (chord,) in zip(np.array_split(samples, len(bars)), bars, strict=True):
                right.append(triad_of(bar, rate) == set(chord))
                chord_notes.append(np.isin(pitch_classes_of(bar, rate), chord).mean())
        print(
            f"{title}: {np.mean(right):.0%} of {len(right)} bars, on its notes {np.mean(chord_notes):.0%} of the time"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
