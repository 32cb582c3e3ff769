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

DEFAULT_KILLS = 50
DEFAULT_STEPS = 5000
EARLY_KILLS = 3  # These wait longer after the start-up summary, to land while the cache is being built.

# A very small model, with all that makes resuming hard: dropout, accumulation, a loader worker and a weight average.
SETTINGS = [
    "solver=musicgen/mini",
    "dset=demo",
    "transformer_lm={dim:32,num_layers:1,dropout:0.1}",
    "codec.codebook_size=32",
    "conditioners.description.builtin.dim=16",
    "dataset={batch_size:4,micro_batch_size:2,segment_duration:0.5}",
    "dataset.num_workers=1",
    "dataset.valid.num_samples=4",
    "dataset.generate.num_samples=1",
    "optim.ema.updates=3",
    "logging.every_steps=1",
    "checkpoint.every_steps=20",
    "valid.every_steps=30",
    "generate.every_steps=50",
]


def start(folder: Path, overrides: list[str]) -> subprocess.Popen[str]:
    paths = [f"run_dir={folder / 'run'}", f"cache.path={folder / 'cache'}"]
    command = [sys.executable, "-m", "audiotrain", *SETTINGS, *paths, *overrides]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)


def metrics_lines(folder: Path) -> list[str]:
    path = folder / "run/metrics.jsonl"
    if not path.exists():
        return []
    return path.read_text().splitlines()


def logged_steps(folder: Path) -> int:
    return len(metrics_lines(folder))


def logged_losses(folder: Path) -> list[tuple[float | None, ...]]:
    """`Run.metrics` would skip a line that a kill has torn, and none may remain in a finished run."""
    records = [json.loads(line) for line in metrics_lines(folder)]
    return [(record.get("step"), record.get("train/ce"), record.get("valid/ce")) for record in records]


def final_weights(folder: Path) -> dict[str, torch.Tensor]:
    """The raw weights and the averaged ones."""
    newest = max(folder.glob("run/checkpoints/*.ckpt"))
    checkpoint = torch.load(newest, weights_only=True)
    raw = {f"raw/{name}": weight for name, weight in checkpoint["state_dict"].items()}
    averaged = {f"averaged/{name}": weight for name, weight in checkpoint["ema"].items()}
    return raw | averaged


def resident_megabytes(pid: int) -> float | None:
    """None for a process that has ended."""
    for line in Path(f"/proc/{pid}/status").read_text().splitlines():
        if line.startswith("VmRSS:"):
            kilobytes = int(line.split()[1])
            return kilobytes / 1000
    return None


def train_undisturbed(folder: Path, overrides: list[str], steps: int) -> dict[int, float]:
    """Returns the megabytes in use by step, sampled every second. A run that had already finished gives none."""
    megabytes_by_step = {}
    process = start(folder, overrides)
    while process.poll() is None:
        megabytes = resident_megabytes(process.pid)
        step = logged_steps(folder)
        if megabytes is not None and 0 < step < steps:
            megabytes_by_step[step] = megabytes
        time.sleep(1)
    return megabytes_by_step


def print_memory(megabytes_by_step: dict[int, float], steps: int) -> None:
    if not megabytes_by_step:
        return
    for tenths in (1, 5, 10):
        wanted_step = tenths * steps / 10
        step = min(megabytes_by_step, key=lambda sampled_step: abs(sampled_step - wanted_step))
        print(f"memory at step {step:,}: {megabytes_by_step[step]:.0f} MB")


def wait_for_line(process: subprocess.Popen[str], prefix: str) -> None:
    assert process.stdout
    for line in process.stdout:
        if line.startswith(prefix):
            return


def wait_for_random_moment(process: subprocess.Popen[str], is_early: bool, rng: random.Random) -> None:
    """Most of a start is spent importing, so a kill is timed from the start-up summary or from a validation."""
    if is_early or rng.random() < 0.1:
        wait_for_line(process, "Data")
    else:
        wait_for_line(process, "Step")
    longest_wait = 8 if is_early else 1.5
    time.sleep(rng.uniform(0, 1) ** 2 * longest_wait)


def train_with_kills(folder: Path, overrides: list[str], kills: int) -> list[int]:
    """Returns the step that the run had logged at each kill."""
    rng = random.Random(0)
    killed_at = []
    for number in range(kills):
        process = start(folder, overrides)
        wait_for_random_moment(process, number < EARLY_KILLS, rng)
        if process.poll() is not None:
            sys.exit(f"The run ended by itself, with code {process.returncode}. If that is 0, give more STEPS.")
        process.kill()
        process.wait()
        killed_at.append(logged_steps(folder))
    start(folder, overrides).communicate()
    return killed_at


def main(root: Path, kills: int, steps: int, overrides: list[str]) -> None:
    alone = root / "alone"
    killed = root / "killed"
    shutil.rmtree(killed, ignore_errors=True)
    overrides = [f"optim.steps={steps}", *overrides]

    megabytes_by_step = train_undisturbed(alone, overrides, steps)
    print_memory(megabytes_by_step, steps)
    killed_at = train_with_kills(killed, overrides, kills)

    weights = final_weights(killed)
    same_weights = all(torch.equal(weights[name], expected) for name, expected in final_weights(alone).items())
    losses = logged_losses(killed)
    same_losses = losses == logged_losses(alone)
    print(f"killed at steps {killed_at}")
    print(f"raw and averaged weights identical: {same_weights}")
    print(f"losses identical: {same_losses}")
    if not (same_weights and same_losses and len(losses) == steps):
        sys.exit(1)


if __name__ == "__main__":
    arguments = sys.argv[2:]
    numbers = [int(argument) for argument in arguments if argument.isdigit()]
    if len(numbers) > 2:
        sys.exit(__doc__)
    main(
        Path(sys.argv[1]),
        kills=numbers[0] if numbers else DEFAULT_KILLS,
        steps=numbers[1] if len(numbers) > 1 else DEFAULT_STEPS,
        overrides=[argument for argument in arguments if "=" in argument],
    )
