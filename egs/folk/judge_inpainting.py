"""Does an in-painted bar keep the key and the tempo, and how fast is the masked model?

    python judge_inpainting.py MASKED AUTOREGRESSIVE CLIPS [SPLIT]

Each whole bar of a clip is in-painted in turn, with the rest of the real clip round it. Only the new tokens are
decoded, so no real audio is judged. One bar often has too few notes to show a key, even in a real clip. So the bars
are judged alone, and also joined into a clip that is in-painted throughout. Every other row is cut in the same way.
"""

import itertools
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from judge import Clip, read_clips, round_trips
from render import RATE, SECONDS

import audiotrain
from audiotrain import audio
from audiotrain.metrics import musical
from audiotrain.models.base import AudioLM

FRAME_RATE = 50
BEATS_PER_BAR = 4
TIMED_BATCH = 8
TIMINGS = 3


def bars_of(clip: Clip) -> list[tuple[float, float]]:
    """The start and end of each whole bar in seconds, at the nearest frames. A clip starts on a beat."""
    bar = BEATS_PER_BAR * 60 / clip.bpm
    edges = [round(number * bar * FRAME_RATE) / FRAME_RATE for number in range(int(SECONDS / bar) + 1)]
    return list(itertools.pairwise(edges))


def cut_into_bars(sound: np.ndarray, clip: Clip) -> list[np.ndarray]:
    return [sound[round(start * RATE) : round(end * RATE)] for start, end in bars_of(clip)]


def inpainted(model: AudioLM, clip: Clip, text: str, seed: int) -> np.ndarray:
    bars = [
        model.generate_tokens(text, input=clip.path, inpaint=span, seed=10 * seed + number)
        for number, span in enumerate(bars_of(clip))
    ]
    return model.to_audio(torch.cat(bars, 1))


def from_other_clips(sounds: list[np.ndarray], clips: list[Clip]) -> list[np.ndarray]:
    """Each bar from another random sound. This control has the same joins, which could pass for a beat."""
    rng = np.random.default_rng(0)
    padded = [np.resize(sound, SECONDS * RATE) for sound in sounds]
    return [
        np.concatenate([cut_into_bars(padded[rng.integers(len(clips))], clip)[n] for n in range(len(bars_of(clip)))])
        for clip in clips
    ]


def keeps(sound: np.ndarray, clip: Clip) -> tuple[bool, bool]:
    """Whether a sound has the clip's key, and its tempo."""
    has_key = musical.estimate_scale(sound, RATE) == musical.scale_in_caption(clip.key)
    return has_key, musical.same_tempo(clip.bpm, musical.estimate_tempo(sound, RATE))


def print_row(title: str, sounds: list[np.ndarray], clips: list[Clip]) -> None:
    alone, joined, whole = [], [], []
    for sound, clip in zip(sounds, clips, strict=True):
        bars = cut_into_bars(sound, clip)
        alone += [keeps(bar, clip) for bar in bars]
        joined.append(keeps(np.concatenate(bars), clip))
        whole.append(keeps(sound, clip))
    is_whole = all(len(sound) == SECONDS * RATE for sound in sounds)
    shares = np.concatenate([np.mean(hits, 0) for hits in (alone, joined, whole)[: 2 + is_whole]])
    print(f"{title:40}" + "".join(f"{share:8.0%}" for share in shares), flush=True)


def cpu_seconds(work: Callable[[], object]) -> float:
    """The median of a few runs. Other programs on the machine change this less than they change the clock's time."""
    times = []
    for _ in range(TIMINGS):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return float(np.median(times))


def print_speed(title: str, model: AudioLM, clip: Clip) -> None:
    one = cpu_seconds(lambda: model.generate_tokens(clip.caption, duration=SECONDS))
    batch = cpu_seconds(lambda: model.generate_tokens([clip.caption] * TIMED_BATCH, duration=SECONDS))
    print(f"{title:40}{one:8.2f} s alone, {batch / TIMED_BATCH:.2f} s each in a batch of {TIMED_BATCH}")


def main(masked_run: Path, autoregressive_run: Path, folder: Path, split: str = "test") -> None:
    masked, autoregressive = (audiotrain.load(run, device="cpu") for run in (masked_run, autoregressive_run))
    clips = list({clip.caption: clip for clip in read_clips(folder, split)}.values())
    captions = [clip.caption for clip in clips]
    print(f"{len(clips)} clips, {sum(len(bars_of(clip)) for clip in clips)} bars")
    print(f"{'':40}{'each bar':>16}{'bars joined':>16}{'whole clip':>16}\n{'':40}" + f"{'key':>8}{'tempo':>8}" * 3)

    real = [audio.read(clip.path, RATE) for clip in clips]
    print_row("real", real, clips)
    print_row("round trip", round_trips(masked, real), clips)
    with_caption = [inpainted(masked, clip, clip.caption, seed) for seed, clip in enumerate(clips)]
    print_row("in-painted", with_caption, clips)
    print_row("in-painted, with no caption", [inpainted(masked, clip, "", n) for n, clip in enumerate(clips)], clips)
    print_row("control: in-painted bars of other clips", from_other_clips(with_caption, clips), clips)
    models = {"masked": masked, "autoregressive": autoregressive}
    for name, model in models.items():
        print_row(f"{name}, from the caption", list(model.generate(captions, duration=SECONDS, seed=0)), clips)

    print(f"CPU time on one thread for the tokens of {SECONDS} s:")
    torch.set_num_threads(1)
    for name, model in models.items():
        print_speed(name, model, clips[0])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:4]), *sys.argv[4:])
