"""How well `label` tells speakers apart, in interviews that are joined from real clips. No recogniser is run.

python benchmarks/label_speakers.py DATA OUT
"""

import argparse
from collections import Counter, defaultdict
from itertools import combinations
from pathlib import Path

import numpy as np
import torch

import audiotrain
from audiotrain import audio
from audiotrain.labelling.recordings import find_recordings
from audiotrain.labelling.speech import find_segments
from audiotrain.labelling.vad import RATE, SHORTEST_SECONDS
from audiotrain.utils import console

CORPORA = ("asterisk-en", "fillets-cs", "fsdd")
TURNS = 40  # Of each voice.
TURN_SECONDS = (2, 8)  # Shorter clips are joined to make a turn, and longer ones are not used.
PAUSE_SECONDS = (0.4, 1.0)
INTERVIEWS = ((12, 12), (20, 5))  # The turns of the main speaker, and of the second.
MONOLOGUES = (5, 10, 20, 40)

Turn = tuple[str, np.ndarray]


def turns_by_voice(data: Path, rng: np.random.Generator) -> dict[str, list[Turn]]:
    turns: dict[str, list[Turn]] = defaultdict(list)
    unfinished: dict[str, np.ndarray] = {}
    for corpus in CORPORA:
        clips = [clip for clip in audiotrain.check(data / corpus).clips if clip.duration < TURN_SECONDS[1]]
        for clip in (clips[index] for index in rng.permutation(len(clips))):
            if len(turns[clip.speaker]) < TURNS:
                sound = np.concatenate([unfinished.pop(clip.speaker, audio.silence(0)), clip.read(RATE)])
                if len(sound) < TURN_SECONDS[0] * RATE:
                    unfinished[clip.speaker] = sound
                else:
                    turns[clip.speaker].append((clip.speaker, sound / (2 * np.abs(sound).max())))
    return turns


def seconds_by_label(turns: list[Turn], out: Path, rng: np.random.Generator) -> Counter[tuple[str, bool]]:
    """The seconds of each true speaker that are given to the main voice, and to any other."""
    turns = [turns[index] for index in rng.permutation(len(turns))]
    sounds = [np.pad(sound, (round(rng.uniform(*PAUSE_SECONDS) * RATE), 0)) for _, sound in turns]
    ends = np.cumsum(list(map(len, sounds))) / RATE
    audio.write(out / "talk.wav", np.concatenate(sounds), RATE, overwrite=True)
    recordings = find_recordings(str(out / "talk.wav"), out / "cache")
    segments, _ = find_segments(recordings, SHORTEST_SECONDS, torch.device("cpu"), out / "cache")
    by_voice: Counter[int] = Counter()
    for segment in segments:
        by_voice[segment.voice] += segment.seconds
    ((main_voice, _),) = by_voice.most_common(1)

    seconds: Counter[tuple[str, bool]] = Counter()
    for (speaker, sound), end in zip(turns, ends, strict=True):
        for segment in segments:
            overlap = min(segment.phrase.end, end) - max(segment.phrase.start, end - len(sound) / RATE)
            seconds[speaker, segment.voice == main_voice] += max(overlap, 0)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)
    console.mute()
    voices = turns_by_voice(args.data, rng)

    def some(voice: str, count: int) -> list[Turn]:
        return [voices[voice][index] for index in rng.permutation(TURNS)[:count]]

    split = []
    for voice in voices:
        for count in MONOLOGUES:
            seconds = seconds_by_label(some(voice, count), args.out, rng)
            if seconds[voice, False]:
                split.append(f"{voice} in {count} turns: {seconds[voice, False] / seconds.total():.0%}")
    print(f"One voice: {len(split)} of {len(voices) * len(MONOLOGUES)} are split.", split, flush=True)

    pairs = list(combinations(voices, 2))
    for counts in INTERVIEWS:
        missed = []
        for pair in pairs:
            seconds = seconds_by_label(some(pair[0], counts[0]) + some(pair[1], counts[1]), args.out, rng)
            shares = [seconds[voice, True] / (seconds[voice, True] + seconds[voice, False]) for voice in pair]
            if min(shares) > 0.1 or max(shares) < 0.9:
                missed.append(f"{pair[0]} {shares[0]:.0%} and {pair[1]} {shares[1]:.0%}")
        print(f"Turns {counts}: {len(pairs) - len(missed)} of {len(pairs)} are told apart. Not:", missed, flush=True)


if __name__ == "__main__":
    main()
