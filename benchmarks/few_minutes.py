"""How good is a voice from a few minutes? Train voices with the defaults on random clips of a speaker, and judge them.

    python benchmarks/few_minutes.py DATA OUT [--minutes N] [--draws N ...] [--room] [KEY=VALUE ...]

DATA has a metadata.csv. An English voice says egs/voice/test.txt, and any other the texts of clips that are held out.
Speaker similarity is to the speaker's original clips of at least 2 s, also for a voice that was trained in a room.
`--second-judges` adds wav2vec 2.0's WER and DNSMOS (P.808), and needs: pip install onnxruntime speechmos librosa
"""

import argparse
import csv
import json
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from statistics import fmean

import numpy as np
import soundfile
import soxr
import torch
from simulate_room import in_room
from transformers import pipeline

import audiotrain
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.load import load_corpus
from audiotrain.labelling.embeddings import SpeakerEncoder
from audiotrain.metrics.speech import EvaluationASR, MosPredictor, SpeakerReferences, error_rates
from audiotrain.text.transcripts import language_of
from audiotrain.utils.cache_store import cache_folder

SENTENCES = (Path(__file__).parents[1] / "egs/voice/test.txt").read_text(encoding="utf-8").splitlines()
RATE = 16000
CPU = torch.device("cpu")
HELD_OUT_CLIPS = 32
SENTENCE_SECONDS = (2, 8)  # Of the clips that are held out, or that are references for similarity.
LONGEST_DRAWN_SECONDS = 20
RATED = 40  # The sentences whose MOS and similarity are measured.


def draw(clips: Sequence[Clip], minutes: float | None, seed: int) -> list[Clip]:
    """Random clips that add up to at most these minutes."""
    if minutes is None:
        return list(clips)
    drawn, left = [], 60 * minutes
    for row in np.random.default_rng(seed).permutation(len(clips)):
        if clips[row].duration <= min(left, LONGEST_DRAWN_SECONDS):
            drawn.append(clips[row])
            left -= clips[row].duration
    return drawn


def write_dataset(clips: Sequence[Clip], folder: Path, language: str, room: int | None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rows = [("file_name", "text", "language")]
    for number, clip in enumerate(clips):
        samples = clip.read(clip.sample_rate)
        samples = samples if room is None else in_room(samples, clip.sample_rate, seed=room)
        soundfile.write(folder / f"{number}.flac", samples, clip.sample_rate)
        rows.append((f"{number}.flac", clip.text, language))
    with open(folder / "metadata.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


def train(folder: Path, overrides: Sequence[str]) -> None:
    """Run the whole command with an empty cache."""
    paths = [f"dset={folder / 'data'}", f"run_dir={folder / 'run'}", f"cache.path={folder / 'cache'}"]
    with open(folder / "train.log", "a") as log:
        command = [sys.executable, "-m", "audiotrain", "solver=tts/voice", *paths, *overrides]
        if subprocess.run(command, stdout=log, stderr=log).returncode:
            raise SystemExit(f"Training failed: see {log.name}")


@cache
def first_judges(language: str) -> tuple[EvaluationASR, MosPredictor]:
    size = "base" if language == "en" else "small"
    return EvaluationASR(f"openai/whisper-{size}", language, CPU), MosPredictor(CPU)


def judge(sounds: list[np.ndarray], texts: list[str], language: str, references: SpeakerReferences) -> dict[str, float]:
    asr, mos = first_judges(language)
    return error_rates(texts, asr(sounds, RATE), language) | {
        "mos": fmean(mos(sound, RATE) for sound in sounds[:RATED]),
        "similarity": fmean(references.similarity(sound, RATE, "") for sound in sounds[:RATED]),
    }


def judge_again(sounds: list[np.ndarray], texts: list[str], language: str) -> dict[str, float]:
    from speechmos import dnsmos

    scores = {"dnsmos": fmean(dnsmos.run(sound.clip(-1, 1), RATE)["p808_mos"] for sound in sounds[: RATED // 2])}
    if language == "en":  # This recogniser has no language model to guess words with.
        asr = pipeline("automatic-speech-recognition", "facebook/wav2vec2-base-960h", device=CPU)
        scores["wav2vec2_wer"] = error_rates(texts, [asr(sound)["text"] for sound in sounds], language)["wer"]
    return scores


def report(name: str, scores: dict[str, float]) -> None:
    print(name, json.dumps({measure: round(float(score), 3) for measure, score in scores.items()}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--minutes", type=float, help="by default all the audio")
    parser.add_argument("--draws", type=int, nargs="*", default=[0, 1, 2], help="a seed for each draw of the clips")
    parser.add_argument("--speaker", help="by default the first")
    parser.add_argument("--room", action="store_true", help="train on the clips as simulate_room.py changes them")
    parser.add_argument("--real", action="store_true", help="also judge real clips")
    parser.add_argument("--second-judges", action="store_true")
    options = parser.parse_intermixed_args()

    clips = list(load_corpus({"train": [options.data]}, cache_folder(), valid_fraction=0).clips)
    clips = [clip for clip in clips if clip.speaker == (options.speaker or clips[0].speaker)]
    language = language_of(clips)
    sentences = [clip for clip in clips if SENTENCE_SECONDS[0] <= clip.duration <= SENTENCE_SECONDS[1]]
    sentences = [sentences[row] for row in np.random.default_rng(0).permutation(len(sentences))]
    held_out, others = sentences[:HELD_OUT_CLIPS], sentences[HELD_OUT_CLIPS:]
    for clip in clips:
        clip.speaker = ""
    references = SpeakerReferences(SpeakerEncoder(CPU), others)

    def scores_of(sounds: list[np.ndarray], texts: list[str]) -> dict[str, float]:
        second = judge_again(sounds, texts, language) if options.second_judges else {}
        return judge(sounds, texts, language, references) | second

    texts = [clip.text for clip in held_out]
    if options.real:
        report("real", scores_of([clip.read(RATE) for clip in held_out], texts))
    if language == "en":
        texts = SENTENCES
    else:
        clips = [clip for clip in clips if clip.text not in texts]

    results = []
    for seed in options.draws:
        folder = options.out / f"draw_{seed}"
        write_dataset(draw(clips, options.minutes, seed), folder / "data", language, seed if options.room else None)
        train(folder, options.overrides)
        voice = audiotrain.load(folder / "run")
        sounds = [soxr.resample(sound, voice.sample_rate, RATE) for sound in voice.generate(texts)]
        results.append(scores_of(sounds, texts))
        report(f"draw {seed}", results[-1])
    if len(results) > 1:
        report("mean", {measure: fmean(result[measure] for result in results) for measure in results[0]})


if __name__ == "__main__":
    main()
