"""Does fine-tuning move a voice to a new speaker, and keep its words? Run after stage 2 of the FSDD recipe:

    python benchmarks/new_voice.py RUN_DIR/strings FOLDER [SPEAKER]

It trains on the other five speakers, unless FOLDER/five is there, and fine-tunes on SPEAKER. The speaker measure shares
nothing with the model: a Gaussian mixture of MFCCs for each of the six, fitted on real training strings and their
codec round trips.
"""

import sys
from collections import Counter
from pathlib import Path

import librosa
import numpy as np
from sklearn.mixture import GaussianMixture

import audiotrain
from audiotrain import audio
from audiotrain.cache_store import cache_folder
from audiotrain.corpus.load import load_corpus
from audiotrain.metrics.intelligibility import Listener, error_rates

RECIPE = ("--config-dir", Path(__file__).parent.parent / "egs/fsdd/conf", "solver=fsdd", "generate.every_steps=0")
RATE, FITTED_ON, TEXTS = 8000, 25, 20


def features(sound: np.ndarray) -> np.ndarray:
    """Of the louder frames, without their level."""
    mfcc = librosa.feature.mfcc(y=sound, sr=RATE, n_mfcc=20, n_fft=256, hop_length=80, n_mels=32)
    return mfcc[1:, mfcc[0] > np.median(mfcc[0])].T


def main(strings: Path, folder: Path, speaker: str = "nicolas") -> None:
    header, *rows = (strings / "metadata.csv").read_text().splitlines()
    for name, wanted in (("others", False), ("sixth", True)):
        (folder / name).mkdir(parents=True, exist_ok=True)
        own = [f"{strings.absolute()}/{row}" for row in rows if (f",{speaker}," in row) == wanted]
        (folder / name / "metadata.csv").write_text("\n".join([header, *own]))
    if not (folder / "five").exists():
        audiotrain.run(*RECIPE, f"dset={folder}/others", f"run_dir={folder}/five", "optim.steps=2500")
    audiotrain.run(
        *RECIPE, f"dset={folder}/sixth", f"run_dir={folder}/tuned", f"init_from={folder}/five", "optim.steps=400"
    )

    base, tuned = audiotrain.load(folder / "five"), audiotrain.load(folder / "tuned")
    corpus, mixtures = load_corpus({"train": [str(strings)]}, cache_folder()), {}
    for name in tuned.speakers:
        real = [
            audio.read(clip.path, RATE) for clip in [c for c in corpus.part("train") if c.speaker == name][:FITTED_ON]
        ]
        frames = [features(sound) for one in real for sound in (one, base.to_audio(base.to_tokens(one)))]
        mixtures[name] = GaussianMixture(16, covariance_type="diag", random_state=0).fit(np.concatenate(frames))

    test = [clip for clip in corpus.part("test") if clip.speaker == speaker][:TEXTS]
    texts, listener = [clip.text for clip in test], Listener("openai/whisper-base", "en", base.device)
    sounds = {
        f"real {speaker}": [audio.read(clip.path, RATE) for clip in test],
        "before: its five voices": [
            base.generate(text, speaker=base.speakers[n % 5], seed=n) for n, text in enumerate(texts)
        ],
        f"after: {speaker}": tuned.generate(texts, speaker=speaker, seed=0),
    }
    for title, own in sounds.items():
        heard = Counter(max(mixtures, key=lambda name: mixtures[name].score(frames)) for frames in map(features, own))
        wer = error_rates(texts, listener(own, RATE), "en")["wer"]
        print(f"{title:26} taken for {speaker}: {heard[speaker]} of {len(own)}   WER {wer:.1%}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
