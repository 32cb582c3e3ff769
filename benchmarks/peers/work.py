"""What both sides of the benchmark share: the shapes, the inputs and the clock. It needs only torch."""

import json
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

SIZES = {"tiny": (256, 4, 4), "small": (1024, 24, 16)}  # Width, layers and heads.
ROWS = {"tiny": 4, "small": 1}
FRAMES = 250  # To generate.
WARM_UP_STEPS, TIMED_STEPS = 3, 4  # The heap grows for three training steps, on both sides.
READY = "ready for a turn"
PROMPT = "calm orchestral music with strings and a slow piano"


def lm_inputs() -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens for 4 x 5 s, and text states. The last row has the null condition, as 30% do in training."""
    generator = torch.Generator().manual_seed(0)
    states = torch.randn(4, 16, 256, generator=generator)
    states[3] = 0
    return torch.randint(2048, (4, 4, 250), generator=generator), states


def timed(action: Callable[[], object], repeats: int, warm_up: Callable[[], object] | None = None) -> list[float]:
    (warm_up or action)()
    seconds = []
    for _ in range(repeats):
        print(f"\n{READY}", flush=True)
        sys.stdin.readline()  # Waits for this side's turn.
        began = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - began)
    return seconds


def serve(jobs: dict[str, Callable[..., dict[str, object]]]) -> None:
    """python SIDE.py FOLDER JOB [ARGUMENT]: the last line printed is the result."""
    folder, job, *arguments = sys.argv[1:]
    result = jobs[job](Path(folder), *arguments)
    print(
        "\n" + json.dumps(result | {"gigabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6}), flush=True
    )
