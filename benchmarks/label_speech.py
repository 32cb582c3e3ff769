"""Measure `label` on one long MP3, joined from a corpus whose clips and words are known.

    python benchmarks/label_speech.py DATA OUT [--speaker NAME] [--minutes 8] [--noise DB] [--script] [--asr NAME]

The clips follow each other with pauses of 0.25 to 1 s. Where their sounds lie is found by the voice trainer's aligner,
on the clean clips and their true words. With --script, the reader speaks headings, skips paragraphs and does retakes.
With --guest, every tenth clip is by that other speaker. OUT keeps the recording, its script and its labels.
"""

import argparse
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy.signal
import torch

import audiotrain
from audiotrain import audio
from audiotrain.corpus.clip import Clip
from audiotrain.labelling.alignments import align_corpus
from audiotrain.labelling.asr import fastest_dtype
from audiotrain.metrics.speech import EvaluationASR, error_rates
from audiotrain.text.phones import GAP
from audiotrain.text.transcripts import language_of, to_symbols
from audiotrain.utils.cache_store import cache_folder

RATE = 16000
CPU = torch.device("cpu")
PAUSE_SECONDS = (0.25, 1.0)
SENTENCES_IN_A_PARAGRAPH = 5
PARAGRAPHS_IN_A_CHAPTER = 6
RETAKE_SHARE = 0.6  # Of a sentence that is read before the reader starts it again.
GUEST_EVERY = 10
TOLERANCE_SECONDS = 0.02  # Two of the aligner's frames.


@dataclass
class Take:
    clip: Clip
    seconds: float
    is_wanted: bool = True  # A heading and a false start are not.
    start: float = 0.0

    @property
    def end(self) -> float:
        return self.start + self.seconds


def plan_reading(clips: list[Clip]) -> tuple[list[Take], str]:
    """The takes and the script. Each chapter has a spoken heading, a skipped paragraph and a retake."""
    takes = []
    paragraphs = []
    for number, first in enumerate(range(0, len(clips), SENTENCES_IN_A_PARAGRAPH)):
        paragraph = clips[first : first + SENTENCES_IN_A_PARAGRAPH]
        place = number % PARAGRAPHS_IN_A_CHAPTER
        if place == 0:
            heading = paragraph.pop(0)
            takes.append(Take(heading, heading.duration, is_wanted=False))
        paragraphs.append(" ".join(clip.text for clip in paragraph))
        if place == 2:
            continue
        longest = max(paragraph, key=lambda clip: clip.duration, default=None)
        for clip in paragraph:
            if place == 4 and clip is longest:
                takes.append(Take(clip, RETAKE_SHARE * clip.duration, is_wanted=False))
            takes.append(Take(clip, clip.duration))
    return takes, "\n\n".join(paragraphs)


def record(takes: list[Take], noise_db: float | None, rng: np.random.Generator) -> np.ndarray:
    """It sets each take's start. The noise falls with frequency, as a room's does."""
    parts = []
    for take in takes:
        parts.append(np.zeros(round(rng.uniform(*PAUSE_SECONDS) * RATE), np.float32))
        take.start = sum(map(len, parts)) / RATE
        parts.append(take.clip.read(RATE, samples=round(take.seconds * RATE)))
    level = np.concatenate(parts[1::2]).std()
    samples = np.concatenate([*parts, np.zeros(RATE, np.float32)])
    if noise_db is not None:
        noise = scipy.signal.lfilter([1], [1, -0.8], rng.standard_normal(len(samples)))
        samples += noise * level / noise.std() * 10 ** (-noise_db / 20)
    return 0.9 * samples / np.abs(samples).max()


def sounds_of(takes: list[Take], corpus: list[Clip], language: str) -> np.ndarray:
    """[sounds, 2]: when each phone of the takes starts and ends."""
    scripts = to_symbols([clip.text for clip in corpus], language, phonemes=True, cache=cache_folder())
    alignments = dict(zip(map(id, corpus), align_corpus(corpus, scripts, cache_folder()), strict=True))
    sounds = []
    for take in takes:
        alignment = alignments[id(take.clip)]
        phones = [phone for phone in alignment.phones if phone.symbol != GAP]
        for phone, start, end in zip(phones, alignment.edges, alignment.edges[1:], strict=False):
            if not phone.is_pause:
                sounds.append((take.start + start, take.start + end))
    return np.array(sounds)


def is_in_sound(times: np.ndarray, sounds: np.ndarray) -> np.ndarray:
    index = np.searchsorted(sounds[:, 0], times, "right") - 1
    return (index >= 0) & (times < sounds[index, 1] + 1e-6)


def passages(takes: list[Take], rows: list[dict[str, str]]) -> list[tuple[list[int], str]]:
    """The smallest runs of takes that hold whole rows: their indices, and the rows' text."""
    runs = [([index], "") for index in range(len(takes))]
    for row in rows:
        start, end = float(row["start"]), float(row["end"])
        shared = [min(end, take.end) - max(start, take.start) for take in takes]
        held = {index for index, seconds in enumerate(shared) if seconds >= min(max(shared), 0.25)}
        touched = [number for number, (indices, _) in enumerate(runs) if held & set(indices)]
        merged = runs[touched[0] : touched[-1] + 1]
        text = " ".join([*(text for _, text in merged), row["text"]])
        runs[touched[0] : touched[-1] + 1] = [([index for indices, _ in merged for index in indices], text)]
    return runs


def say_errors(title: str, texts: list[str], heard: list[str], language: str) -> None:
    rates = error_rates(texts, heard, language)
    print(f"{title:36}words {rates['wer']:6.1%}   characters {rates['cer']:6.1%}")


def say_cuts(rows: list[dict[str, str]], sounds: np.ndarray) -> None:
    spans = np.array([(float(row["start"]), float(row["end"])) for row in rows])
    cuts = spans.ravel()
    in_words = is_in_sound(cuts - TOLERANCE_SECONDS, sounds) & is_in_sound(cuts + TOLERANCE_SECONDS, sounds)
    kept = np.average(is_in_sound(sounds.mean(1), spans), weights=np.diff(sounds).ravel())
    lengths = np.diff(spans)
    print(f"{len(rows)} clips of {lengths.min():.1f} to {lengths.max():.1f} s")
    print(f"{'cuts inside a word':36}{in_words.mean():.1%}")
    print(f"{'speech kept':36}{kept:.1%}")


def say_flags(takes: list[Take], rows: list[dict[str, str]], guest: str) -> None:
    guests = np.array([(take.start, take.end) for take in takes if take.clip.speaker == guest])
    moments = [np.linspace(float(row["start"]), float(row["end"])) for row in rows]
    is_guest = np.array([is_in_sound(times, guests).mean() > 0.5 for times in moments])
    is_flagged = np.array([bool(row["flag"]) for row in rows])
    print(f"flagged: {is_flagged[is_guest].sum()} of the guest's {is_guest.sum()} clips", end=", ")
    print(f"and {is_flagged[~is_guest].sum()} of the other {(~is_guest).sum()}")


def chosen_clips(corpus: list[Clip], args: argparse.Namespace, rng: np.random.Generator) -> list[Clip]:
    """Settings were chosen on the odd clips of each corpus, and the figures are from the even ones."""
    own = [clip for clip in corpus if args.speaker in (None, clip.speaker)]
    half = {"odd": own[1::2], "even": own[::2], "all": own}[args.clips]
    shuffled = [half[index] for index in rng.permutation(len(half))]
    ends = np.cumsum([clip.duration for clip in shuffled])
    clips = shuffled[: np.searchsorted(ends, args.minutes * 60)]
    if args.guest:
        guests = [clip for clip in corpus if clip.speaker == args.guest]
        clips[::GUEST_EVERY] = [guests[index] for index in rng.permutation(len(guests))][: len(clips[::GUEST_EVERY])]
    return clips


def main(args: argparse.Namespace) -> None:
    rng = np.random.default_rng(0)
    corpus = audiotrain.check(args.data, "tts/voice").clips
    language = language_of(corpus)
    clips = chosen_clips(corpus, args, rng)
    takes, script = plan_reading(clips) if args.script else ([Take(clip, clip.duration) for clip in clips], "")
    recording = args.out / "reading.mp3"
    audio.write(recording, record(takes, args.noise, rng), RATE)
    (args.out / "script.txt").write_text(script, encoding="utf-8")

    began = time.perf_counter()
    script_file = args.out / "script.txt" if script else None
    rows = audiotrain.label(recording, args.out / "labels", asr=args.asr, script=script_file).rows
    print(f"\n{takes[-1].end / 60:.1f} minutes were labelled in {time.perf_counter() - began:.0f} s")
    say_cuts(rows, sounds_of([take for take in takes if take.is_wanted], corpus, language))
    if args.guest:
        say_flags(takes, rows, args.guest)

    runs = passages(takes, rows)
    texts = [" ".join(takes[index].clip.text for index in indices if takes[index].is_wanted) for indices, _ in runs]
    say_errors("errors of the labels", texts, [text for _, text in runs], language)
    comparison = [f"said:  {text}\nlabel: {label}\n\n" for text, (_, label) in zip(texts, runs, strict=True)]
    (args.out / "comparison.txt").write_text("".join(comparison), encoding="utf-8")
    if args.baseline:
        samples = audio.read(recording, RATE)
        true_clips = [samples[round(take.start * RATE) : round(take.end * RATE)] for take in takes]
        listener = EvaluationASR(args.asr, language, CPU)
        listener.dtype = fastest_dtype(CPU)
        listener.model.to(listener.dtype)  # As the labeller runs it.
        heard = listener(true_clips, RATE)
        by_run = [" ".join(heard[index] for index in indices) for indices, _ in runs]
        say_errors("errors on the true clips", texts, by_run, language)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--speaker")
    parser.add_argument("--guest", metavar="SPEAKER")
    parser.add_argument("--clips", choices=["odd", "even", "all"], default="even")
    parser.add_argument("--minutes", type=float, default=8, help="of clips, without the pauses")
    parser.add_argument("--noise", type=float, metavar="DB", help="below the speech")
    parser.add_argument("--script", action="store_true")
    parser.add_argument("--baseline", action="store_true", help="also transcribe the true clips, as `evaluate` does")
    parser.add_argument("--asr", default="openai/whisper-base")
    main(parser.parse_args())
