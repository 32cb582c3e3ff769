"""A run's folder, and where in it training carries on."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from audiotrain import console
from audiotrain.errors import UserError
from audiotrain.files import write_text, writing
from audiotrain.runs.checkpoints import checkpoints_in, find_checkpoint, newest_checkpoint

BASE_FILE = "base.safetensors"  # In a LoRA run's folder: the frozen weights, which its checkpoints leave out.
LOCK_WAIT_SECONDS = 6  # A killed run's loader workers hold its lock for up to 5.


class Resume(NamedTuple):
    path: Path
    checkpoint: dict[str, Any]

    @property
    def step(self) -> int:
        return int(self.checkpoint["global_step"])


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.samples = path / "samples"
        self.metrics = path / "metrics.jsonl"
        self.base = path / BASE_FILE

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step_{step:06d}.ckpt"

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other jobs out."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock")
            try:
                lock.acquire(timeout=LOCK_WAIT_SECONDS)
            except Timeout:
                raise UserError(
                    f"Another job is training in {self.path}. Wait for it, or set another run_dir."
                ) from None
        try:
            yield
        finally:
            lock.release()

    def find_resume(self, resume_from: str | None) -> Resume | None:
        """The newest checkpoint, unless `resume_from` names one that this run has not already gone on from."""
        newest = newest_checkpoint(self.checkpoints)
        if not resume_from or (newest and newest[1]["audiotrain"]["config"]["resume_from"] == resume_from):
            return Resume(*newest) if newest else None
        chosen = Resume(*find_checkpoint(Path(resume_from).expanduser()))
        if newest and not chosen.path.resolve().is_relative_to(self.path.resolve()):
            raise UserError(f"{self.path} holds another run than {resume_from}. Set run_dir to a new folder.")
        return chosen

    def rewind(self, step: int) -> None:
        """Make the folder end at `step`. Later checkpoints are set aside, never deleted."""
        with writing(self.path):
            for leftover in filter(Path.is_file, self.path.rglob(".*.partial")):
                leftover.unlink()
            if later := [path for at, path in checkpoints_in(self.checkpoints).items() if at > step]:
                aside = self.path / "superseded" / str(len(list(self.path.glob("superseded/*"))) + 1)
                aside.mkdir(parents=True, exist_ok=True)
                if self.metrics.exists():
                    shutil.copy(self.metrics, aside)
                made = [*self.samples.glob("step_[0-9]*"), *self.path.glob("evaluations/step_[0-9]*")]
                for path in later + [p for p in made if int(p.stem.split("_")[1]) > step]:
                    path.rename(aside / path.name)
                console.note(f"what this run had saved after step {step} is now in {aside}.")
        write_text(self.metrics, "".join(json.dumps(r) + "\n" for r in self.records() if r["step"] <= step))

    def records(self) -> Iterator[dict[str, Any]]:
        for line in self.metrics.read_text().splitlines() if self.metrics.exists() else []:
            try:
                yield json.loads(line)
            except ValueError:
                continue  # A kill can tear the last line.

    def log(self, record: dict[str, float]) -> None:
        with writing(self.metrics), open(self.metrics, "a") as file:
            file.write(json.dumps(record) + "\n")

    def best(self) -> int | None:
        """The step of the checkpoint with the lowest validation loss."""
        saved = checkpoints_in(self.checkpoints)
        losses = {r["step"]: r["valid/ce"] for r in self.records() if "valid/ce" in r and r["step"] in saved}
        return min(losses, key=losses.__getitem__, default=None)

    def prune(self, keep_last: int) -> None:
        best = self.best()
        for step, path in list(checkpoints_in(self.checkpoints).items())[:-keep_last]:
            if step != best:
                path.unlink()
