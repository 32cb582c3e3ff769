"""Kill a run with SIGKILL at random moments, and compare its end with that of a run that was left alone.

    python benchmarks/soak.py FOLDER [KILLS] [STEPS] [KEY=VALUE ...]

The run that is left alone also shows whether memory stays flat. It is kept in FOLDER for another time.
"""

import json
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch

SETTINGS = [
    *(
        "solver=musicgen/mini",
        "dset=demo",
        "transformer_lm={dim:32,num_layers:1,dropout:0.1}",
        "codec.codebook_size=32",
    ),
    *("conditioners.description.builtin.dim=16", "dataset={batch_size:4,micro_batch_size:2,segment_duration:0.5}"),
    *("dataset.num_workers=1", "dataset.valid.num_samples=4", "dataset.generate.num_samples=1", "optim.ema.updates=3"),
    *("logging.every_steps=1", "checkpoint.every_steps=20", "valid.every_steps=30", "generate.every_steps=50"),
]


def start(folder: Path, overrides: list[str]) -> subprocess.Popen[str]:
    places = [f"run_dir={folder / 'run'}", f"cache.path={folder / 'cache'}"]
    command = [sys.executable, "-m", "audiotrain", *SETTINGS, *places, *overrides]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)


def records(folder: Path) -> list[str]:
    path = folder / "run/metrics.jsonl"
    return path.read_text().splitlines() if path.exists() else []


def outcome(folder: Path) -> tuple[dict[str, torch.Tensor], list[tuple[object, ...]]]:
    last = torch.load(max(folder.glob("run/checkpoints/*.ckpt")), weights_only=True)
    logged = [
        tuple(record.get(key) for key in ("step", "train/ce", "valid/ce"))
        for record in map(json.loads, records(folder))
    ]
    return last["state_dict"] | last["ema"], logged


def main(root: Path, kills: int, steps: int, overrides: list[str]) -> None:
    shutil.rmtree(root / "killed", ignore_errors=True)
    overrides, rng, memory = [f"optim.steps={steps}", *overrides], random.Random(0), {}
    process = start(root / "alone", overrides)
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text().partition("VmRSS:")[2].split()
        if status and 0 < (step := len(records(root / "alone"))) < steps:
            memory[step] = int(status[0]) / 1000
        time.sleep(1)
    for tenth in (1, 5, 10) if memory else ():
        step = min(memory, key=lambda at: abs(at - tenth * steps / 10))
        print(f"memory at step {step:,}: {memory[step]:.0f} MB")
    reached = []
    for _ in range(kills):
        process = start(root / "killed", overrides)
        # Most of a start is spent importing, so a kill is timed from the start-up summary or from a validation.
        line = "Data" if len(reached) < 3 or rng.random() < 0.1 else "Step"
        next((printed for printed in process.stdout or () if printed.startswith(line)), None)
        time.sleep(rng.uniform(0, 1) ** 2 * (8 if line == "Data" and len(reached) < 3 else 1.5))
        if process.poll() is not None:
            sys.exit(f"The run ended by itself, with code {process.returncode}. If that is 0, give more STEPS.")
        process.kill()
        process.wait()
        reached.append(len(records(root / "killed")))
    start(root / "killed", overrides).communicate()
    (weights, logged), (expected, wanted) = outcome(root / "killed"), outcome(root / "alone")
    same = all(torch.equal(weights[name], expected[name]) for name in expected)
    print(
        f"killed at steps {reached}\nraw and averaged weights identical: {same}\nlosses identical: {logged == wanted}"
    )
    sys.exit(not (same and logged == wanted and len(logged) == steps))


if __name__ == "__main__":
    numbers = [int(word) for word in sys.argv[2:] if word.isdigit()]
    kills, steps = [*numbers, *(50, 5000)[len(numbers) :]]
    main(Path(sys.argv[1]), kills, steps, [word for word in sys.argv[2:] if "=" in word])
