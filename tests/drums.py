"""A synthesised band whose beats are known."""

import numpy as np

from audiotrain import audio

RATE = 32000
ROOTS = (220.0, 174.6, 261.6, 196.0)  # A chord for each bar.


def steady(bpm, seconds, start=0.0):
    return np.arange(start, seconds, 60 / bpm)


def band(beats, seconds, meter=4, first_place=0, rate=RATE, seed=0):
    """A drum on each beat, a kick and a new chord on each downbeat, and a quiet hi-hat between the beats."""
    rng = np.random.default_rng(seed)
    samples = np.zeros(round((seconds + 4) * rate))

    def add(start, sound):
        samples[round(start * rate) :][: len(sound)] += sound

    time = np.arange(round(0.15 * rate)) / rate
    for number, (beat, period) in enumerate(zip(beats, np.gradient(beats), strict=True), first_place):
        add(beat, 0.25 * rng.standard_normal(len(time)) * np.exp(-40 * time))
        add(beat + period / 2, 0.03 * np.diff(rng.standard_normal(len(time) + 1)) * np.exp(-90 * time))
        held = np.arange(round(period * rate)) / rate
        root = ROOTS[number // meter % len(ROOTS)]
        add(beat, 0.05 * sum(np.sin(2 * np.pi * root * ratio * held) for ratio in (1, 1.5, 2)))
        if number % meter == 0:
            add(beat, 0.4 * np.sin(2 * np.pi * 60 * time) * np.exp(-20 * time))
    return samples[: round(seconds * rate)].clip(-1, 1).astype(np.float32)


def make_album(folder, tempos=(90, 105, 120, 135), seconds=8):
    folder.mkdir(parents=True)
    for bpm in tempos:
        audio.write(folder / f"{bpm}.wav", band(steady(bpm, seconds), seconds, seed=bpm), RATE)
        (folder / f"{bpm}.txt").write_text("drums")
    return folder


def distances(found, expected):
    """From each expected time to the nearest that was found."""
    return np.abs(np.asarray(expected)[:, None] - found).min(1)
