"""`train` and `build`."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from audiotrain import console
from audiotrain.config import defaults
from audiotrain.config.overrides import as_overrides
from audiotrain.config.request import Request
from audiotrain.config.settings import Settings
from audiotrain.files import StrPath
from audiotrain.jobs.check import Overrides
from audiotrain.jobs.job import Job
from audiotrain.jobs.run import Run
from audiotrain.jobs.sources import audited_corpus
from audiotrain.runs.folder import Resume, RunFolder
from audiotrain.tasks import TASKS
from audiotrain.training.global_state import borrowed_process
from audiotrain.training.host import is_first_rank


def train(
    solver: str | None = None,
    dset: StrPath | Sequence[StrPath] | None = None,
    overrides: Overrides = None,
    *,
    callbacks: Sequence[Any] = (),
    config_dir: StrPath | None = None,
    config_name: str | None = None,
) -> Run:
    """Train in this process, as `python -m audiotrain solver=... dset=...` does, and to the same weights.

    `overrides` maps config keys to values, such as {"optim.steps": 300}. `callbacks` are Lightning's.
    The same call again continues the run. `Job.train` says what signals do.
    """
    request = Request(as_overrides(solver, dset, overrides), config_dir, config_name)
    return job_for(request, callbacks).train()


def build(
    solver: str | None = None,
    dset: StrPath | Sequence[StrPath] | None = None,
    overrides: Overrides = None,
    *,
    callbacks: Sequence[Any] = (),
    config_dir: StrPath | None = None,
    config_name: str | None = None,
) -> Job:
    """All that `train` does short of training: read the data, make the model and fill the token cache."""
    request = Request(as_overrides(solver, dset, overrides), config_dir, config_name)
    job = job_for(request, callbacks)
    with borrowed_process():
        _ = job.solver  # Now, so that any mistake is raised here.
    return job


def job_for(request: Request, callbacks: Sequence[Any] = ()) -> Job:
    """A new run's job, or the one that continues the run in the request's folder."""
    settings = request.settings
    with borrowed_process(), nullcontext() if is_first_rank() else console.muted():
        run = RunFolder(Path(settings.run_dir).expanduser())
        if is_first_rank():  # The others may look while it is being filled.
            run.check_usable()
        resume = run.find_resume(settings.resume_from, settings.from_checkpoint)
        # A run keeps the defaults that it started with.
        started_with = defaults.current_defaults()
        if resume:
            started_with = resume.checkpoint["audiotrain"].get("defaults") or defaults.released_defaults()
            settings = request.settings_under(started_with)
        if TASKS[settings.task].sized_by_data and settings.datasource.minutes is None:
            settings = request.settings_for(_minutes(settings, resume), started_with)
        return Job(settings, resume, started_with, callbacks)


def _minutes(settings: Settings, resume: Resume | None) -> float:
    """Of training audio. A run keeps the figure that it started with, and so its size, even if it is given more."""
    if resume:
        stored = resume.checkpoint["audiotrain"]["config"]["datasource"].get("minutes")
        if stored:
            return stored
    seconds = sum(clip.duration for clip in audited_corpus(settings).part("train"))
    return max(round(seconds / 60, 1), 0.1)
