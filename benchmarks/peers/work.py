"""What both sides of the benchmark share: the shapes, the inputs and the clock. It needs only torch."""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

Result = dict[str, Any]
Rows = dict[str, Result]  # Of the report, by title.


class Size(NamedTuple):
    dim: int
    layers: int
    heads: int
    batch_size: int  # In training.
    generation_repeats: int


SIZES = {
    "tiny": Size(dim=256, layers=4, heads=4, batch_size=4, generation_repeats=3),
    "small": Size(dim=1024, layers=24, heads=16, batch_size=1, generation_repeats=1),
}

# EnCodec's, at 32 kHz.
FRAME_RATE = 50
CODEBOOKS = 4
CODEBOOK_SIZE = 2048

SEGMENT_SECONDS = 5  # To train on, and to generate.
FRAMES = SEGMENT_SECONDS * FRAME_RATE

# Both sides of step_codec train MusicGen's codec at its full size. The k-means start comes before the timed steps.
CODEC_RECIPE = ("solver=compression/encodec_musicgen_32khz", "dataset.batch_size=2", "rvq.kmeans_iters=1")

MAGNET = "solver=magnet/magnet_32khz"  # AudioCraft's.
MAGNET_FRAMES = 498  # Ten seconds, in whole spans of 3.

WARM_UP_STEPS = 3  # The heap grows for three training steps, on both sides.
TIMED_STEPS = 4
LM_REPEATS = 20
TEXT_TOKENS = 16
CONDITIONED_ROWS = 3

PROMPT = "calm orchestral music with strings and a slow piano"
GUIDANCE = 3.0
TOP_K = 250

SENTENCES = (Path(__file__).parents[2] / "egs/voice/test.txt").read_text(encoding="utf-8").splitlines()
SPEAKING_REPEATS = 2

READY = "ready for a turn"


def lm_inputs() -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens [B, K, T] and text states [B, S, D]. The last row has the null condition, as 30% do in training."""
    size = SIZES["tiny"]
    generator = torch.Generator().manual_seed(0)
    states = torch.randn(size.batch_size, TEXT_TOKENS, size.dim, generator=generator)
    states[CONDITIONED_ROWS:] = 0
    tokens = torch.randint(CODEBOOK_SIZE, (size.batch_size, CODEBOOKS, FRAMES), generator=generator)
    return tokens, states


def compare(our_seconds: list[float], seconds_by_peer: dict[str, list[float]]) -> Result:
    """Medians in seconds, against the faster peer."""
    fastest = min(seconds_by_peer, key=lambda name: statistics.median(seconds_by_peer[name]))
    peer_seconds = seconds_by_peer[fastest]
    ours = statistics.median(our_seconds)
    peer = statistics.median(peer_seconds)
    return {
        "ours": ours,
        "peer": peer,
        "ratio": peer / ours,
        "against": fastest,
        "spread": {
            "ours": [min(our_seconds), max(our_seconds)],
            "peer": [min(peer_seconds), max(peer_seconds)],
        },
    }


def wait_for_turn() -> None:
    # The first newline ends any line that a library has left open.
    print(f"\n{READY}", flush=True)
    sys.stdin.readline()


def timed(action: Callable[[], object], repeats: int, warm_up: Callable[[], object] | None = None) -> list[float]:
    """The seconds of each repeat. One untimed call comes first: of `warm_up`, or else of `action`."""
    warm_up = warm_up or action
    warm_up()
    seconds = []
    for _ in range(repeats):
        wait_for_turn()
        began = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - began)
    return seconds


def timed_speech(say: Callable[[str], Any], rate: int, path: Path) -> Result:
    """Every sentence alone, from its text to its samples. The last sounds are kept at `path`, for the judges."""
    sounds = []

    def say_all() -> None:
        sounds[:] = map(say, SENTENCES)

    seconds = timed(say_all, SPEAKING_REPEATS, warm_up=lambda: say("Ready."))
    torch.save({"rate": rate, "sounds": [torch.from_numpy(sound) for sound in sounds]}, path)
    return {"seconds": seconds}


def serve(jobs: list[Callable[..., Result]]) -> None:
    """Run the job that `python SIDE.py FOLDER JOB [ARGUMENT ...]` names. The last line printed is its result."""
    folder, name, *arguments = sys.argv[1:]
    jobs_by_name = {job.__name__: job for job in jobs}
    result = jobs_by_name[name](Path(folder), *arguments)
    result["gigabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"\n{json.dumps(result)}", flush=True)
