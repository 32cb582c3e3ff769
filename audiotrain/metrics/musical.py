"""Whether audio has the key and tempo that its caption asks for. The estimators need librosa, which is an extra."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from audiotrain.errors import UserError

NOTES = {"C": 0, "D": 2, "E": 4, "F": 5, "G": 7, "A": 9, "B": 11}
KEY = re.compile(r"\b([A-G])(#|♯|b|♭|[ -]sharp|[ -]flat)?[ -]?((?i:maj(?:or)?|min(?:or)?)|m)\b")
TEMPO = re.compile(r"(\d+(?:\.\d+)?) ?(?:bpm\b|beats (?:per|a) minute)", re.IGNORECASE)
# The notes of a major scale, with its tonic chord counting for more.
SCALE = np.array([1.4, 0, 1, 0, 1.2, 1, 0, 1.3, 0, 1, 0, 0.9])
TEMPO_TOLERANCE = 0.04
SHORTEST_SECONDS = 2


def asked_scale(caption: str) -> int | None:
    """The pitch class of the major key with the caption's key signature. A minor key counts as its relative major."""
    if not (found := KEY.search(caption)):
        return None
    shift = 0 if not found[2] else 1 if found[2][-1] in "#♯p" else -1
    return (NOTES[found[1]] + shift + 3 * (not found[3].lower().startswith("maj"))) % 12


def asked_tempo(caption: str) -> float | None:
    return float(found[1]) if (found := TEMPO.search(caption)) and float(found[1]) else None


def heard_scale(samples: np.ndarray, rate: int) -> int:
    """The best of the 12 scales for the power from 200 to 2,000 Hz, with every moment counting alike."""
    librosa, window = _librosa(), 1 << round(np.log2(rate / 8))
    power = np.abs(librosa.stft(np.pad(samples, (0, window)), n_fft=window, hop_length=window // 4)) ** 2
    hertz = librosa.fft_frequencies(sr=rate, n_fft=window)
    # Tilted toward the low end, where the fundamentals are.
    power *= (((hertz > 200) & (hertz < 2000)) / np.maximum(hertz, 200) ** 2 * 200**2)[:, None]
    chroma = librosa.feature.chroma_stft(S=power, sr=rate, n_fft=window, tuning=0)
    weights = np.sqrt((chroma**4).sum(1))
    return int(np.argmax([weights @ np.roll(SCALE, tonic) for tonic in range(12)]))


def heard_tempo(samples: np.ndarray, rate: int) -> float:
    """The beat at which onsets best repeat after a half, one, two and four beats. It suits duple time."""
    librosa, window, hop = _librosa(), 1 << round(np.log2(rate / 16)), rate // 100
    mel = librosa.feature.melspectrogram(
        y=np.pad(samples, (0, window)), sr=rate, n_fft=window, hop_length=hop, fmax=4000
    )
    onsets = librosa.onset.onset_strength(S=mel**0.25, sr=rate, lag=3)
    likeness = librosa.autocorrelate(onsets - onsets.mean())
    tempos = np.arange(80, 160.5, 0.5)  # One octave: `same_tempo` allows the others.
    lags = 60 / tempos[:, None] * rate / hop * np.array([0.5, 1, 2, 4])
    return float(tempos[np.interp(lags, np.arange(len(likeness)), likeness).sum(1).argmax()])


def same_tempo(asked: float, heard: float) -> bool:
    """Half and double count too, since listeners also differ on which pulse is the beat."""
    return any(abs(heard * factor / asked - 1) <= TEMPO_TOLERANCE for factor in (0.5, 1, 2))


def matches(captions: Sequence[str], sounds: Sequence[np.ndarray], rate: int) -> dict[str, float]:
    """The share of clips in the right `key` and at the right `tempo`, among those whose caption states one."""
    hits: dict[str, list[bool]] = {}
    for caption, sound in zip(captions, sounds, strict=True):
        if len(sound) < SHORTEST_SECONDS * rate:
            continue
        if (scale := asked_scale(caption)) is not None:
            hits.setdefault("key", []).append(heard_scale(sound, rate) == scale)
        if tempo := asked_tempo(caption):
            hits.setdefault("tempo", []).append(same_tempo(tempo, heard_tempo(sound, rate)))
    return {name: float(np.mean(own)) for name, own in hits.items()}


def _librosa() -> Any:
    try:
        import librosa
    except ImportError as error:
        raise UserError("Key and tempo need librosa: pip install librosa") from error
    return librosa
