"""The disk that a run's checkpoints take, stated and checked before its first step."""

import shutil
from pathlib import Path
from typing import NamedTuple

from audiotrain.checkpoints.folder import RunFolder
from audiotrain.config.settings import Settings
from audiotrain.training.footprint import Footprint
from audiotrain.utils import console
from audiotrain.utils.errors import UserError


class DiskPlan(NamedTuple):
    """In bytes. A new checkpoint is written before an old one goes, and the best is kept beside the last."""

    folder: Path
    checkpoint: int
    by_steps: int  # The most, if neither the clock nor a signal asks for a save.
    at_most: int
    still_needed: int  # Beyond what the run already takes, even if its best checkpoint is always among the last.
    may_be_needed: int
    free: int

    def describe(self) -> str:
        return (
            f"{console.size(self.checkpoint)} a checkpoint, and up to {console.size(self.at_most)} in all; "
            f"{console.size(self.free)} are free"
        )

    def check(self) -> None:
        advice = "Make room, lower checkpoint.keep_last, or set run_dir to a folder on a larger disk."
        if self.still_needed > self.free:
            raise UserError(
                f"The checkpoints in {self.folder} need {console.size(self.still_needed)} more, at "
                f"{console.size(self.checkpoint)} each, and its disk has {console.size(self.free)} free. {advice}",
                "If that disk reports its room wrongly, add checkpoint.check_disk=false.",
            )
        if self.may_be_needed > self.free:
            console.warn(f"the checkpoints may come to fill the disk of {self.folder}. {advice}")


def disk_plan(settings: Settings, footprint: Footprint, run: RunFolder, step: int, last_step: int) -> DiskPlan:
    """For a run that goes from `step` to `last_step`."""
    options = settings.checkpoint
    averaged_every = settings.optim.ema.updates
    is_always_between = bool(options.every_steps % averaged_every) and last_step > averaged_every
    usual = footprint.checkpoint(between_averages=is_always_between)
    largest = footprint.checkpoint(between_averages=averaged_every > 1)  # As the clock or a signal saves it.

    by_interval = _steps_due(options.every_steps, step, last_step)
    validated = _steps_due(settings.valid.every_steps, step, last_step)  # Any of these may be a new best.
    kept = [run.checkpoint(saved) for saved in run.steps() if saved <= step and run.checkpoint(saved).exists()]
    surely = len(kept) + len(by_interval)
    by_steps = at_most = len(kept) + len(by_interval | validated)
    if options.keep_last:
        surely = min(surely, options.keep_last + 1)
        by_steps = min(by_steps, options.keep_last + 2)
        at_most = options.keep_last + 2 if options.every_minutes else by_steps

    base = footprint.frozen if footprint.model.adapter else 0
    taken = sum(path.stat().st_size for path in [*kept, run.base] if path.exists())
    next_save = usual + (0 if run.base.exists() else base)
    return DiskPlan(
        folder=run.path,
        checkpoint=usual,
        by_steps=base + by_steps * largest,
        at_most=base + at_most * largest,
        still_needed=max(base + surely * usual - taken, next_save),
        may_be_needed=base + at_most * largest - taken,
        free=shutil.disk_usage(nearest_existing(run.checkpoints)).free,
    )


def _steps_due(every: int, step: int, last_step: int) -> set[int]:
    return {last_step, *(range(step - step % every + every, last_step, every) if every else ())}


def nearest_existing(path: Path) -> Path:
    path = path.absolute()
    return next(folder for folder in (path, *path.parents) if folder.exists())
