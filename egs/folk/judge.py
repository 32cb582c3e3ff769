"""Do generated clips have the key, tempo and instrument of their captions? python judge.py RUN [SPLIT]

Key and tempo come from `audiotrain.metrics.musical`, which knows nothing of this corpus. The instrument comes from a
classifier of MFCC statistics, fitted on real training clips and their round trips. The model plays each caption of
the split once, with its own defaults.
"""

import csv
import sys
from pathlib import Path

import librosa
import numpy as np
from render import RATE, SECONDS, held_out
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import audiotrain
from audiotrain import audio
from audiotrain.metrics import musical

FITTED_ON = 120


def timbre(sound: np.ndarray) -> np.ndarray:
    mfcc = librosa.feature.mfcc(y=sound / sound.std(), sr=RATE, n_mfcc=16)
    return np.concatenate([mfcc.mean(1), mfcc.std(1), np.abs(np.diff(mfcc)).mean(1)])


def main(run: Path, split: str = "test") -> None:
    model, rng = audiotrain.load(run), np.random.default_rng(0)
    rows = list(csv.DictReader((run / "clips/metadata.csv").read_text().splitlines()))
    train, test = ([row for row in rows if row["split"] == name] for name in ("train", split))
    train = train[:: max(1, len(train) // FITTED_ON)]

    def real_and_round_trip(some: list[dict[str, str]]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        real = [audio.read(run / "clips" / row["file_name"], RATE) for row in some]
        return real, [model.to_audio(model.to_tokens(sound)) for sound in real]

    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    features = [timbre(sound) for sounds in real_and_round_trip(train) for sound in sounds]
    classifier.fit(features, [row["instrument"] for row in train] * 2)

    def hear(sounds: list[np.ndarray]) -> list[tuple[int, float, str]]:
        played = classifier.predict([timbre(sound) for sound in sounds])
        return [
            (musical.heard_scale(s, RATE), musical.heard_tempo(s, RATE), n) for s, n in zip(sounds, played, strict=True)
        ]

    def line(title: str, heard: list[tuple[int, float, str]], pairs: list[tuple[int, int]]) -> None:
        hits = [
            (
                scale == musical.asked_scale(row["key"]),
                musical.same_tempo(int(row["bpm"]), tempo),
                name == row["instrument"],
            )
            for (scale, tempo, name), row in ((heard[sound], test[caption]) for sound, caption in pairs)
        ]
        if hits:
            print(f"{title:44}{len(dict(pairs)):6}" + "".join(f"{share:12.0%}" for share in np.mean(hits, 0)))

    real, round_trip = map(hear, real_and_round_trip(test))
    captions = [f"{row['instrument']}, {row['key']}, {row['bpm']} bpm" for row in test]
    made = hear(list(model.generate(captions, duration=SECONDS, seed=0)))
    every = [(n, n) for n in range(len(test))]
    unseen = [(n, n) for n, row in enumerate(test) if held_out(row["instrument"], row["key"][0], int(row["bpm"]))]
    print(f"{'':44}{'clips':>6}{'key':>12}{'tempo':>12}{'instrument':>12}")
    line("real", real, every)
    line("round trip", round_trip, every)
    line("generated", made, every)
    line("round trip, combinations never trained on", round_trip, unseen)
    line("generated, combinations never trained on", made, unseen)
    line(
        "generated, against shuffled captions",
        made,
        [p for _ in range(20) for p in enumerate(rng.permutation(len(test)))],
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
