"""`train` and `build`."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from audiotrain import console
from audiotrain.cache_store import cache_folder, locked
from audiotrain.config import defaults
from audiotrain.config.overrides import as_overrides
from audiotrain.config.request import Request
from audiotrain.config.settings import Settings
from audiotrain.corpus.aggregates import seconds_of
from audiotrain.files import StrPath
from audiotrain.jobs.check import Overrides
from audiotrain.jobs.job import Job
from audiotrain.jobs.own_labels import labelled_sources
from audiotrain.jobs.raw_sources import check_may_label, note_unused_recogniser, unlabelled_sources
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


def job_for(request: Request, callbacks: Sequence[Any] = (), job_class: type[Job] = Job) -> Job:
    """A new run's job, or the one that continues the run in the request's folder."""
    settings = request.settings
    with borrowed_process(), nullcontext() if is_first_rank() else console.muted():
        run = RunFolder(Path(settings.run_dir).expanduser(), settings.datasource.all_paths())
        if is_first_rank():  # The others may look while it is being filled.
            run.check_usable()
        resume = run.find_resume(settings.resume_from, settings.from_checkpoint)
        # A run keeps the defaults that it started with.
        started_with = defaults.current_defaults()
        if resume:
            started_with = resume.checkpoint["audiotrain"].get("defaults") or defaults.released_defaults()
            settings = request.settings_under(started_with)
        _label_if_needed(settings, run, resume)
        if TASKS[settings.task].sized_by_data and settings.datasource.minutes is None:
            settings = request.settings_for(_minutes(settings, resume), started_with)
        return job_class(settings, resume, started_with, callbacks)


def _label_if_needed(settings: Settings, run: RunFolder, resume: Resume | None) -> None:
    note_unused_recogniser(settings)
    options = settings.datasource.label
    cache = cache_folder(settings.cache.path)
    for source, folder in unlabelled_sources(settings).items():
        check_may_label(settings, source, resume)
        from audiotrain.jobs.label import label

        with locked(cache / "labels"):  # Ranks that a cluster starts together wait for the first.
            if source not in labelled_sources(settings):
                console.say(f"{source} is cut and transcribed first. datasource.label.use=false turns that off.")
                run.claim()
                device = "cpu" if settings.trainer.get("accelerator") == "cpu" else "auto"
                heard_as = {"language": settings.speech.language, "asr": options.asr, "script": options.script}
                label(source, folder, task="speech", device=device, cache=cache.parent, **heard_as)


def _minutes(settings: Settings, resume: Resume | None) -> float:
    """Of training audio. A run keeps the figure that it started with, and so its size, even if it is given more."""
    if resume:
        stored = resume.checkpoint["audiotrain"]["config"]["datasource"].get("minutes")
        if stored:
            return stored
    return as_minutes(seconds_of(audited_corpus(settings).part("train")))


def as_minutes(seconds: float) -> float:
    """As `datasource.minutes` holds them."""
    return max(round(seconds / 60, 1), 0.1)
