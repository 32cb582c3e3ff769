"""What `evaluate` does not measure of an English tts/voice run: its speed, its controls and its aligner's audit.

python benchmarks/voice_figures.py speaking RUN   # time on one core, and a page of text
python benchmarks/voice_figures.py control RUN    # --speed, --pitch and questions
python benchmarks/voice_figures.py audit DATA     # with a tenth of the transcripts swapped
"""

import sys
import tempfile
import time
from pathlib import Path

import jiwer
import numpy as np
import torch

import audiotrain
from audiotrain.audio.pitch import track_pitch
from audiotrain.corpus.load import load_corpus
from audiotrain.labelling.alignments import align_corpus
from audiotrain.metrics.speech import EvaluationASR, comparable, error_rates
from audiotrain.text.transcripts import language_of, to_symbols
from audiotrain.utils.cache_store import cache_folder

SENTENCES = (Path(__file__).parents[1] / "egs/voice/test.txt").read_text(encoding="utf-8").splitlines()
PAGE_SENTENCES = 50
CONTROL_SENTENCES = 20
RATE = 32000
LAST_FRAMES = 10  # Voiced ones, of 10 ms.


def speaking(run: str) -> None:
    torch.set_num_threads(1)
    voice = audiotrain.load(run, device="cpu")
    voice.generate("Ready.")
    began = time.perf_counter()
    samples = sum(len(voice.generate(sentence)) for sentence in SENTENCES[:CONTROL_SENTENCES])
    print(f"a sentence at a time: {samples / RATE / (time.perf_counter() - began):.1f} times real time")

    page = " ".join(SENTENCES[:PAGE_SENTENCES])
    began = time.perf_counter()
    stream = voice.stream(page)
    chunks = [next(stream).samples]
    print(f"a page's first sound: after {time.perf_counter() - began:.2f} s")
    sound = np.concatenate(chunks + [chunk.samples for chunk in stream])
    print(f"a page: {len(sound) / RATE / (time.perf_counter() - began):.1f} times real time")

    heard = jiwer.process_words(comparable(page, "en"), comparable(listener()([sound], RATE)[0], "en"))
    print(f"{len(heard.references[0])} words, of which these were heard as others:")
    for part in heard.alignments[0]:
        if part.type != "equal":
            written = heard.references[0][part.ref_start_idx : part.ref_end_idx]
            print(" ", part.type, written, heard.hypotheses[0][part.hyp_start_idx : part.hyp_end_idx])


def control(run: str) -> None:
    voice = audiotrain.load(run, device="cpu")
    whisper = listener()
    texts = SENTENCES[:CONTROL_SENTENCES]
    for options in ({}, {"speed": 0.5}, {"speed": 2}, {"pitch": -4}, {"pitch": 4}):
        sounds = voice.generate(texts, **options)
        errors = error_rates(texts, whisper(sounds, RATE), "en")["wer"]
        hertz = np.median(np.concatenate([voiced_hertz(sound) for sound in sounds]))
        print(f"{options}: {sum(map(len, sounds)) / RATE:.1f} s at {hertz:.0f} Hz, {errors:.1%} word errors")

    for mark in ".?":
        tracks = [voiced_hertz(sound) for sound in voice.generate([text[:-1] + mark for text in texts])]
        rises = [12 * np.log2(np.median(track[-LAST_FRAMES:]) / np.median(track)) for track in tracks]
        print(f"with {mark} a sentence ends {np.median(rises):+.1f} semitones from its median pitch")


def audit(data: str) -> None:
    clips = load_corpus({"train": [data]}, cache_folder()).clips
    chosen = np.random.default_rng(1).choice(len(clips), len(clips) // 10, replace=False)
    # Each gets the words of a clip of about its length, so that its pace does not give it away.
    swapped = sorted(chosen, key=lambda index: clips[index].duration)
    texts = [clip.text for clip in clips]
    for index, other in zip(swapped, np.roll(swapped, 1), strict=True):
        texts[index] = clips[other].text
    with tempfile.TemporaryDirectory() as cache:
        alignments = align_corpus(clips, to_symbols(texts, language_of(clips), True), Path(cache))
    is_misfit = np.array([bool(alignment.misfit) for alignment in alignments])
    good = np.delete(is_misfit, swapped)
    print(f"found {is_misfit[swapped].sum()} of {len(swapped)} swapped, and dropped {good.sum()} of {len(good)} good")


def listener() -> EvaluationASR:
    return EvaluationASR("openai/whisper-base", "en", torch.device("cpu"))


def voiced_hertz(sound: np.ndarray) -> np.ndarray:
    track = track_pitch(sound, RATE, RATE // 100)
    return track.hertz[track.voiced]


if __name__ == "__main__":
    {"speaking": speaking, "control": control, "audit": audit}[sys.argv[1]](sys.argv[2])
