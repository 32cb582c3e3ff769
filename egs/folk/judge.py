"""Do generated clips have the key, tempo and instrument of their captions?

    python judge.py RUN [SPLIT]

Key and tempo come from `audiotrain.metrics.musical`, which knows nothing of this corpus. The instrument comes from a
classifier of MFCC statistics, fitted on real training clips and their round trips. The model plays each caption of
the split once, with its own defaults.
"""

import csv
import sys
from pathlib import Path
from typing import NamedTuple

import librosa
import numpy as np
from render import RATE, SECONDS, is_held_out
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import audiotrain
from audiotrain import audio
from audiotrain.metrics import musical
from audiotrain.models.base import AudioLM

CLASSIFIER_CLIPS = 120
SHUFFLES = 20


class Clip(NamedTuple):
    path: Path
    instrument: str
    key: str  # Such as "D major".
    bpm: int

    @property
    def caption(self) -> str:
        return f"{self.instrument}, {self.key}, {self.bpm} bpm"

    @property
    def is_unseen(self) -> bool:
        """Whether its combination of instrument, key and tempo was kept out of training."""
        tonic = self.key.split()[0]
        return is_held_out(self.instrument, tonic, self.bpm)


class Estimate(NamedTuple):
    scale: int
    tempo: float
    instrument: str


def read_clips(folder: Path, split: str) -> list[Clip]:
    clips = []
    for row in csv.DictReader((folder / "metadata.csv").read_text().splitlines()):
        if row["split"] == split:
            clips.append(Clip(folder / row["file_name"], row["instrument"], row["key"], int(row["bpm"])))
    return clips


def round_trips(model: AudioLM, waveforms: list[np.ndarray]) -> list[np.ndarray]:
    return [model.to_audio(model.to_tokens(waveform)) for waveform in waveforms]


def timbre_features(waveform: np.ndarray) -> np.ndarray:
    """Each MFCC's mean, spread and rate of change."""
    mfcc = librosa.feature.mfcc(y=waveform / waveform.std(), sr=RATE, n_mfcc=16)
    changes = np.abs(np.diff(mfcc))
    return np.concatenate([mfcc.mean(axis=1), mfcc.std(axis=1), changes.mean(axis=1)])


def fit_instrument_classifier(model: AudioLM, training_clips: list[Clip]) -> Pipeline:
    stride = max(1, len(training_clips) // CLASSIFIER_CLIPS)
    clips = training_clips[::stride]
    real = [audio.read(clip.path, RATE) for clip in clips]
    features = [timbre_features(waveform) for waveform in real + round_trips(model, real)]
    instruments = [clip.instrument for clip in clips]
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    return classifier.fit(features, instruments + instruments)


def estimate_all(waveforms: list[np.ndarray], classifier: Pipeline) -> list[Estimate]:
    instruments = classifier.predict([timbre_features(waveform) for waveform in waveforms])
    estimates = []
    for waveform, instrument in zip(waveforms, instruments, strict=True):
        scale = musical.estimate_scale(waveform, RATE)
        tempo = musical.estimate_tempo(waveform, RATE)
        estimates.append(Estimate(scale, tempo, instrument))
    return estimates


def matches(estimates: list[Estimate], clips: list[Clip]) -> np.ndarray:
    """[clips, 3]: whether each estimate has its clip's key, tempo and instrument."""
    rows = []
    for estimate, clip in zip(estimates, clips, strict=True):
        same_key = estimate.scale == musical.scale_in_caption(clip.key)
        same_tempo = musical.same_tempo(clip.bpm, estimate.tempo)
        same_instrument = estimate.instrument == clip.instrument
        rows.append([same_key, same_tempo, same_instrument])
    return np.array(rows)


def matches_by_chance(estimates: list[Estimate], clips: list[Clip]) -> np.ndarray:
    """[clips, 3]: how often each estimate matches the caption that a shuffle gives it."""
    rng = np.random.default_rng(0)
    trials = []
    for _ in range(SHUFFLES):
        shuffled = [clips[index] for index in rng.permutation(len(clips))]
        trials.append(matches(estimates, shuffled))
    return np.stack(trials, axis=1).mean(axis=1)


def print_row(title: str, hits: np.ndarray) -> None:
    if len(hits) == 0:  # The validation split has no unseen combinations.
        return
    accuracies = "".join(f"{accuracy:12.0%}" for accuracy in hits.mean(axis=0))
    print(f"{title:44}{len(hits):6}{accuracies}")


def main(run: Path, split: str = "test") -> None:
    model = audiotrain.load(run)
    classifier = fit_instrument_classifier(model, read_clips(run / "clips", "train"))

    clips = read_clips(run / "clips", split)
    real_audio = [audio.read(clip.path, RATE) for clip in clips]
    real = estimate_all(real_audio, classifier)
    round_trip = estimate_all(round_trips(model, real_audio), classifier)
    generated_audio = model.generate([clip.caption for clip in clips], duration=SECONDS, seed=0)
    generated = estimate_all(list(generated_audio), classifier)

    unseen = np.array([clip.is_unseen for clip in clips])
    print(f"{'':44}{'clips':>6}{'key':>12}{'tempo':>12}{'instrument':>12}")
    print_row("real", matches(real, clips))
    print_row("round trip", matches(round_trip, clips))
    print_row("generated", matches(generated, clips))
    print_row("round trip, combinations never trained on", matches(round_trip, clips)[unseen])
    print_row("generated, combinations never trained on", matches(generated, clips)[unseen])
    print_row("generated, against shuffled captions", matches_by_chance(generated, clips))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
