"""What `evaluate` does not measure of an English tts/voice run: its speed, its controls and its aligner's audit.

python benchmarks/voice_figures.py speaking RUN   # time on one core, and a page of text
python benchmarks/voice_figures.py control RUN    # --speed and --pitch
python benchmarks/voice_figures.py prosody RUN    # questions, markup, punctuation and takes
python benchmarks/voice_figures.py audit DATA     # with a tenth of the transcripts swapped
"""

import sys
import tempfile
import time
import tomllib
from itertools import pairwise
from pathlib import Path

import jiwer
import numpy as np
import torch

import audiotrain
from audiotrain.audio.pitch import track_pitch
from audiotrain.corpus.load import load_corpus
from audiotrain.labelling.alignments import align_corpus
from audiotrain.metrics.speech import EvaluationASR, comparable, error_rates
from audiotrain.models.tts import TTSModel
from audiotrain.text.transcripts import language_of, to_symbols
from audiotrain.utils.cache_store import cache_folder

SENTENCES = (Path(__file__).parents[1] / "egs/voice/test.txt").read_text(encoding="utf-8").splitlines()
TUNING = (Path(__file__).parents[1] / "egs/voice/tuning.txt").read_text(encoding="utf-8").splitlines()
QUESTIONS = tomllib.loads(Path(__file__).with_name("questions.toml").read_text(encoding="utf-8"))
SENTENCES_AT_ONCE = 5  # In one of Whisper's windows.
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


def prosody(run: str) -> None:
    voice = audiotrain.load(run, device="cpu")
    for name in QUESTIONS:
        questions(voice, name)
    marks(voice)
    takes(voice)


def questions(voice: TTSModel, name: str) -> None:
    for kind, texts in QUESTIONS[name].items():
        wanted = "rises" if kind == "yes_no" else "falls"
        endings = [ending(sound) for sound in voice.generate(texts)]
        wrong = [f"{text} {found}" for text, found in zip(texts, endings, strict=True) if found != wanted]
        print(f"{name}, {kind}: {len(texts) - len(wrong)} of {len(texts)} {wanted[:-1]}", *wrong, sep="\n  ")


def ending(sound: np.ndarray) -> str:
    """The last voiced 50 ms must be a semitone beyond both the sentence's median and the voiced 250 ms before them."""
    track = voiced_semitones(sound)
    changes = np.median(track[-5:]) - np.array([np.median(track), np.median(track[-30:-5])])
    if changes.min() > 1:
        return "rises"
    return "falls" if changes.max() < -1 else f"is level: {changes.round(1)}"


def marks(voice: TTSModel) -> None:
    texts = [text[:-1] for text in TUNING if text.endswith(".")][:CONTROL_SENTENCES]
    for mark in (".", "!", "..."):
        sounds = voice.generate([text + mark for text in texts])
        tracks = list(map(voiced_semitones, sounds))
        end = np.median([np.median(track[-LAST_FRAMES:]) - np.median(track) for track in tracks])
        print(f"with {mark}: {summary(np.concatenate(sounds))}, ending {end:+.1f} semitones from the median")

    for name, template in (("plain", "{}"), ("stressed", "*{}*")):
        # Pauses show where the word is, and the word is cut out between them.
        words = [text.split() for text in texts]
        marked = [
            f"{' '.join(text[:3])} [pause] {template.format(text[3])} [pause] {' '.join(text[4:])}." for text in words
        ]
        sounds = [chunks[1].samples[chunks[1].pause_samples :] for chunks in map(list, map(voice.stream, marked))]
        print(f"the fourth word, {name}: {summary(np.concatenate(sounds))}")

    for place, template in (("in a sentence", "{} {} {}."), ("between sentences", "{}. {} {}.")):
        for seconds in (0.5, 2):
            paused = [template.format(first, f"[pause {seconds}s]", second) for first, second in pairwise(texts[:6])]
            found = [longest_silence(sound) for sound in voice.generate(paused)]
            print(f"[pause {seconds}s] {place}: silent for {min(found):.2f} to {max(found):.2f} s")


def takes(voice: TTSModel, seeds: tuple[int, ...] = (0, 1000, 2000, 3000)) -> None:
    whisper = listener()
    groups = [TUNING[start : start + SENTENCES_AT_ONCE] for start in range(0, len(TUNING), SENTENCES_AT_ONCE)]
    all_sounds = []
    for options in ({}, *({"temperature": 1, "seed": seed} for seed in seeds)):
        sounds = iter(spoken := voice.generate(TUNING, **options))
        gap = np.zeros(RATE // 2, np.float32)
        joined = [np.concatenate([part for _ in group for part in (next(sounds), gap)]) for group in groups]
        errors = error_rates([" ".join(group) for group in groups], whisper(joined, RATE), "en")["wer"]
        print(f"{options}: {errors:.1%} word errors")
        all_sounds.append(spoken)

    lengths, pitches = [], []
    for first, second in zip(*all_sounds[1:3], strict=True):
        lengths.append(abs(len(first) / len(second) - 1))
        tracks = [voiced_semitones(sound) for sound in (first, second)]
        stretched = [np.interp(np.linspace(0, len(track) - 1, 100), range(len(track)), track) for track in tracks]
        pitches.append(np.median(np.abs(stretched[0] - stretched[1])))
    print(f"two takes differ by {np.mean(lengths):.1%} in length, and by {np.mean(pitches):.1f} semitones at a moment")


def summary(sound: np.ndarray) -> str:
    decibels = 10 * np.log10(np.mean(sound**2))
    return f"{len(sound) / RATE:.1f} s at {np.median(voiced_hertz(sound)):.0f} Hz and {decibels:.1f} dB"


def longest_silence(sound: np.ndarray) -> float:
    """In seconds. Silence is 35 dB below the loudest 10 ms."""
    powers = (sound[: len(sound) // (RATE // 100) * (RATE // 100)].reshape(-1, RATE // 100) ** 2).mean(1)
    return (np.diff(np.flatnonzero(powers > powers.max() * 10**-3.5)).max() - 1) / 100


def audit(data: str) -> None:
    clips = load_corpus({"train": [data]}, cache_folder()).clips
    chosen = np.random.default_rng(1).choice(len(clips), len(clips) // 10, replace=False)
    # Each gets the words of a clip of about its length, so that its pace does not give it away.
    swapped = sorted(chosen, key=lambda index: clips[index].duration)
    texts = [clip.text for clip in clips]
    for index, other in zip(swapped, np.roll(swapped, 1), strict=True):
        texts[index] = clips[other].text
    with tempfile.TemporaryDirectory() as cache:
        alignments = align_corpus(clips, to_symbols(texts, language_of(clips), True), Path(cache), from_base=True)
    is_misfit = np.array([bool(alignment.misfit) for alignment in alignments])
    good = np.delete(is_misfit, swapped)
    print(f"found {is_misfit[swapped].sum()} of {len(swapped)} swapped, and dropped {good.sum()} of {len(good)} good")


def listener() -> EvaluationASR:
    return EvaluationASR("openai/whisper-base", "en", torch.device("cpu"))


def voiced_hertz(sound: np.ndarray) -> np.ndarray:
    track = track_pitch(sound, RATE, RATE // 100)
    return track.hertz[track.voiced]


def voiced_semitones(sound: np.ndarray) -> np.ndarray:
    return 12 * np.log2(voiced_hertz(sound))


if __name__ == "__main__":
    {"speaking": speaking, "control": control, "prosody": prosody, "audit": audit}[sys.argv[1]](sys.argv[2])
