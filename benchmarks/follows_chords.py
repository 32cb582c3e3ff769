"""How often each bar has the chord that `--chords` asked for, beside the same seeds without chords.

python benchmarks/follows_chords.py MODEL

A bar's chord is the one of the 24 major and minor triads that best fits its chroma, so chance is 4%.
"""

import sys

import librosa
import numpy as np

import audiotrain
from audiotrain.text.chords import OCTAVE, parse_chords

PROGRESSIONS = ("Am F C G", "D A Bm G", "Cm Ab Eb Bb", "Em C G D", "F Dm Gm C", "F#m D A E")
TEMPOS = (90, 124)
TRIADS = [{root, (root + third) % OCTAVE, (root + 7) % OCTAVE} for third in (3, 4) for root in range(OCTAVE)]


def triad_of(samples: np.ndarray, rate: int) -> set[int]:
    chroma = librosa.feature.chroma_cqt(y=samples, sr=rate, tuning=0, fmin=librosa.note_to_hz("C2"), n_octaves=5)
    return max(TRIADS, key=lambda triad: chroma[list(triad)].sum())


def main(path: str) -> None:
    model = audiotrain.load(path, device="cpu")
    for title, is_given in (("with --chords", True), ("without", False)):
        common = []
        for seed, progression in enumerate(PROGRESSIONS):
            bars = parse_chords(progression)
            for bpm in TEMPOS:
                samples = model.generate(chords=progression if is_given else None, bpm=bpm, bars=len(bars), seed=seed)
                heard = [triad_of(bar, model.sample_rate) for bar in np.array_split(samples, len(bars))]
                common += [len(triad & set(bar[0])) for triad, bar in zip(heard, bars, strict=True)]
        same, near = (np.mean(np.array(common) >= notes) for notes in (3, 2))
        print(f"{title}: of {len(common)} bars, {same:.0%} have the chord, and {near:.0%} at least two of its notes")


if __name__ == "__main__":
    main(*sys.argv[1:])
