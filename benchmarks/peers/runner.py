"""The benchmark's processes: the jobs of ours.py and theirs.py, and the real training command."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from work import READY, SEGMENT_SECONDS, SIZES, TIMED_STEPS, WARM_UP_STEPS, Result

HERE = Path(__file__).parent
POLL_SECONDS = 0.05

# Every process runs on the CPU, and its allocator keeps the memory that it frees.
ENVIRONMENT = os.environ | {
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONDONTWRITEBYTECODE": "",  # Python keeps what it compiles, as it does for users.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 36),
}

Records = list[dict[str, float]]  # The rows of metrics.jsonl.


@dataclass
class Training:
    """What one training command took."""

    seconds: float
    seconds_to_first_step: float | None  # None if it ended before a step was seen.
    gigabytes: float
    records: Records


def has_a_step(records: Records) -> bool:
    return len(records) >= 1


def has_timed_steps(records: Records) -> bool:
    return len(records) >= WARM_UP_STEPS + TIMED_STEPS


def seconds_in_steps(records: Records) -> float:
    return sum(record["time/step"] for record in records)


class Runner:
    """Starts processes that work in one folder. A job is a function's name in a side's script, and its arguments."""

    def __init__(self, folder: Path, peers_environment: Path) -> None:
        self.folder = folder
        self.run_dir = folder / "run"
        self.cache = folder / "cache"
        self.peers_python = peers_environment / "bin/python"

    def prepare(self, data: str, with_models: bool) -> None:
        """Make the songs and the models that both sides use, unless the folder has them."""
        models = self.folder / "models.json"
        if with_models and not models.exists():
            models.write_text(json.dumps(self.run_alone("audiotrain", ["save_models"])))
        prepared = self.folder / "prepared.json"
        if not prepared.exists():
            prepared.write_text(json.dumps(self.run_alone("audiotrain", ["prepare", data])))
        self.seconds_of_music = json.loads(prepared.read_text())["seconds_of_music"]

    def musicgen(self, size: str) -> list[str]:
        """The overrides for the work that AudioCraft is given."""
        return [
            "solver=musicgen",
            "conditioners.beat.use=false",  # So that both libraries train the same model.
            f"model={size}",
            f"dset={self.folder}/songs",
            f"compression_model_checkpoint={self.folder}/encodec",
            "conditioners.description.t5.name=t5-small",
            f"dataset.batch_size={SIZES[size].batch_size}",
            f"dataset.segment_duration={SEGMENT_SECONDS}",
        ]

    def run_alone(self, side: str, job: list[str]) -> Result:
        *_, result = self._turns(side, job)
        assert result
        return result

    def take_turns(self, jobs_by_side: dict[str, list[str]], rounds: int) -> dict[str, list[float]]:
        """Each side's seconds. In a round all sides are loaded together, and one at a time makes one timing."""
        seconds = defaultdict(list)
        for _ in range(rounds):
            processes = [self._turns(side, job) for side, job in jobs_by_side.items()]
            *_, results = zip(*processes, strict=True)  # zip advances each in turn.
            for side, result in zip(jobs_by_side, results, strict=True):
                seconds[side] += result["seconds"]
        return seconds

    def train(self, overrides: list[str], until: Callable[[Records], bool] | None = None, **variables: str) -> Training:
        """Run the real command in a new run folder: to its end, or until its records satisfy `until`."""
        log_path = self.folder / "train.log"
        began = time.perf_counter()
        shutil.rmtree(self.run_dir, ignore_errors=True)
        with open(log_path, "w") as log:
            command = self._train_command(overrides)
            process = subprocess.Popen(command, env=ENVIRONMENT | variables, stdout=log, stderr=log)

        seconds_to_first_step = None
        while True:
            # Only wait4 gives the peak memory, so Popen's poll and kill must not reap the process first.
            has_ended, status, usage = os.wait4(process.pid, os.WNOHANG)
            if has_ended:
                break
            time.sleep(POLL_SECONDS if seconds_to_first_step is None else 10 * POLL_SECONDS)
            records = self._read_records()
            if not records:
                continue
            if seconds_to_first_step is None:
                seconds_to_first_step = time.perf_counter() - began - seconds_in_steps(records)
            if until and until(records):
                os.kill(process.pid, signal.SIGKILL)

        records = self._read_records()
        if status not in (0, signal.SIGKILL) or not records:
            sys.exit(log_path.read_text())
        seconds = time.perf_counter() - began
        gigabytes = usage.ru_maxrss / 1e6
        return Training(seconds, seconds_to_first_step, gigabytes, records)

    def trained(self, name: str, overrides: list[str]) -> Path:
        """A run that is trained to its end with the defaults, once."""
        run = self.folder / name
        command = [sys.executable, "-m", "audiotrain", *overrides, f"run_dir={run}", f"cache.path={run}_cache"]
        subprocess.run(command, env=ENVIRONMENT, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        return run

    def _train_command(self, overrides: list[str]) -> list[str]:
        common = [
            f"run_dir={self.run_dir}",
            f"cache.path={self.cache}",
            "logging.every_steps=1",
            "logging.log_tensorboard=false",
            "generate.every_steps=0",
            "checkpoint.check_disk=false",  # Most runs are ended before they save.
        ]
        return [sys.executable, "-m", "audiotrain", *common, *overrides]

    def _read_records(self) -> Records:
        path = self.run_dir / "metrics.jsonl"
        if not path.exists():
            return []
        whole_lines = path.read_text().split("\n")[:-1]  # The last may be half written.
        return [json.loads(line) for line in whole_lines]

    def _turns(self, side: str, job: list[str]) -> Iterator[Result | None]:
        """One side's process. It yields None as it pauses before each timing, and at last its result."""
        if side.startswith("audiotrain"):
            command = [sys.executable, HERE / "ours.py", self.folder, *job]
        else:
            command = [self.peers_python, HERE / "theirs.py", self.folder, *job]

        began = time.time()
        last_line = ""
        with tempfile.TemporaryFile("w+") as errors:
            with subprocess.Popen(
                command, env=ENVIRONMENT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True
            ) as process:
                for line in process.stdout:
                    last_line = line
                    if line.strip() == READY:
                        yield None
                        print(file=process.stdin, flush=True)  # Gives it its turn.
            if process.returncode:
                errors.seek(0)
                sys.exit(f"{side} failed at {' '.join(job)}:\n{errors.read()[-3000:]}")
        yield json.loads(last_line) | {"began": began}
