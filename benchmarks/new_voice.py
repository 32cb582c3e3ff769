"""Does fine-tuning move a voice to a new speaker, and keep its words? Run after stage 2 of the FSDD recipe:

    python benchmarks/new_voice.py RUN_DIR/strings FOLDER [SPEAKER]

It trains on the other five speakers, unless FOLDER/five is there, and fine-tunes on SPEAKER. The speaker measure shares
nothing with the model: a Gaussian mixture of MFCCs for each of the six, fitted on real training strings and their
codec round trips.
"""

import sys
from pathlib import Path

import librosa
import numpy as np
from sklearn.mixture import GaussianMixture

import audiotrain
from audiotrain import audio
from audiotrain.corpus.load import load_corpus
from audiotrain.metrics.speech import EvaluationASR, error_rates
from audiotrain.models.tts import TTSModel
from audiotrain.utils.cache_store import cache_folder

RECIPE_CONFIGS = Path(__file__).parent.parent / "egs/fsdd/conf"
RATE = 8000
BASE_STEPS = 2500
FINE_TUNING_STEPS = 400
MIXTURE_CLIPS = 25  # For each speaker.
MIXTURE_COMPONENTS = 16
TEST_CLIPS = 20


def split_by_speaker(strings: Path, folder: Path, speaker: str) -> None:
    """Write a table of the speaker's strings to FOLDER/sixth, and one of all the rest to FOLDER/others."""
    header, *rows = (strings / "metadata.csv").read_text().splitlines()
    tables = {"others": [header], "sixth": [header]}
    for row in rows:
        name = "sixth" if f",{speaker}," in row else "others"
        tables[name].append(f"{strings.absolute()}/{row}")  # A row starts with its file's name.
    for name, lines in tables.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / "metadata.csv").write_text("\n".join(lines))


def train(data: Path, run: Path, steps: int, *overrides: str) -> None:
    audiotrain.run(
        "--config-dir",
        RECIPE_CONFIGS,
        "solver=fsdd",
        f"dset={data}",
        f"run_dir={run}",
        f"optim.steps={steps}",
        "generate.every_steps=0",
        *overrides,
    )


def speaker_features(waveform: np.ndarray) -> np.ndarray:
    """[frames, MFCCs] for the louder half of the frames, without the first MFCC, which is their level."""
    mfcc = librosa.feature.mfcc(y=waveform, sr=RATE, n_mfcc=20, n_fft=256, hop_length=80, n_mels=32)
    levels = mfcc[0]
    return mfcc[1:, levels > np.median(levels)].T


def fit_speaker_mixture(clips: list[audiotrain.Clip], model: TTSModel) -> GaussianMixture:
    """Round trips are included so that the codec's own sound tells nothing of the speaker."""
    features = []
    for clip in clips:
        real = audio.read(clip.path, RATE)
        round_trip = model.to_audio(model.to_tokens(real))
        features.append(speaker_features(real))
        features.append(speaker_features(round_trip))
    mixture = GaussianMixture(MIXTURE_COMPONENTS, covariance_type="diag", random_state=0)
    return mixture.fit(np.concatenate(features))


def identify_speaker(waveform: np.ndarray, mixtures: dict[str, GaussianMixture]) -> str:
    features = speaker_features(waveform)
    return max(mixtures, key=lambda speaker: mixtures[speaker].score(features))


def say_with_each_voice_in_turn(model: TTSModel, texts: list[str]) -> list[np.ndarray]:
    waveforms = []
    for number, text in enumerate(texts):
        speaker = model.speakers[number % len(model.speakers)]
        waveforms.append(model.generate(text, speaker=speaker, seed=number))
    return waveforms


def main(strings: Path, folder: Path, speaker: str = "nicolas") -> None:
    split_by_speaker(strings, folder, speaker)
    if not (folder / "five").exists():
        train(folder / "others", folder / "five", BASE_STEPS)
    train(folder / "sixth", folder / "tuned", FINE_TUNING_STEPS, f"init_from={folder}/five")
    base = audiotrain.load(folder / "five")
    tuned = audiotrain.load(folder / "tuned")

    corpus = load_corpus({"train": [str(strings)]}, cache_folder())
    mixtures = {}
    for name in tuned.speakers:
        clips = [clip for clip in corpus.part("train") if clip.speaker == name]
        mixtures[name] = fit_speaker_mixture(clips[:MIXTURE_CLIPS], base)

    test_clips = [clip for clip in corpus.part("test") if clip.speaker == speaker][:TEST_CLIPS]
    texts = [clip.text for clip in test_clips]
    listener = EvaluationASR("openai/whisper-base", "en", base.device)
    waveforms_by_title = {
        f"real {speaker}": [audio.read(clip.path, RATE) for clip in test_clips],
        "before: its five voices": say_with_each_voice_in_turn(base, texts),
        f"after: {speaker}": tuned.generate(texts, speaker=speaker, seed=0),
    }
    for title, waveforms in waveforms_by_title.items():
        hits = sum(identify_speaker(waveform, mixtures) == speaker for waveform in waveforms)
        transcripts = listener(waveforms, RATE)
        wer = error_rates(texts, transcripts, "en")["wer"]
        print(f"{title:26} taken for {speaker}: {hits} of {len(waveforms)}   WER {wer:.1%}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
