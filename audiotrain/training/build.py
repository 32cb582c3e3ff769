"""`train` and `build`."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from audiotrain import migrate
from audiotrain.checkpoints.folder import Resume, Run, RunFolder
from audiotrain.commands.check import Overrides
from audiotrain.config import targets
from audiotrain.config.compose import Composition
from audiotrain.config.overrides import as_overrides
from audiotrain.config.settings import Settings, total_steps
from audiotrain.corpus.addresses import public_addresses
from audiotrain.corpus.clip_table import Corpus, seconds_of
from audiotrain.training.callbacks.schedule import check_schedule_arguments
from audiotrain.training.global_state import restore_global_state
from audiotrain.training.host import is_first_rank
from audiotrain.training.job import Job
from audiotrain.training.optimizers import check_optimizer_arguments
from audiotrain.training.raw_sources import check_may_label, note_unused_recogniser, script_of, unlabelled_sources
from audiotrain.training.resume_checks import config_changes
from audiotrain.training.run_data import RunData, SavedRun, read_run_data
from audiotrain.training.sources import Sources
from audiotrain.utils import console
from audiotrain.utils.cache_store import cache_folder, locked
from audiotrain.utils.files import StrPath

# After its data has changed, a run gets a new run's steps times the fraction of new audio, or at least times this.
LEAST_SHARE_OF_STEPS = 0.25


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
    composition = Composition(as_overrides(solver, dset, overrides), config_dir, config_name)
    return job_for(composition, callbacks).train()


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
    composition = Composition(as_overrides(solver, dset, overrides), config_dir, config_name)
    job = job_for(composition, callbacks)
    with restore_global_state():
        _ = job.solver  # Now, so that any mistake is raised here.
    return job


def job_for(composition: Composition, callbacks: Sequence[Any] = (), job_class: type[Job] = Job) -> Job:
    """The job that starts a new run, or that continues the run in the config's run_dir."""
    settings = composition.settings
    with restore_global_state(), nullcontext() if is_first_rank() else console.muted():
        targets.check_importable(settings)
        check_optimizer_arguments(settings)
        check_schedule_arguments(settings)
        run = RunFolder(Path(settings.run_dir).expanduser(), settings.datasource.all_paths())
        if is_first_rank():  # The other ranks may look while the first is filling the folder.
            run.check_usable()
        resume = run.find_resume(settings.resume_from, settings.from_checkpoint)
        if resume:
            composition, data = _continued(composition, run, resume)
        else:
            data = read_run_data(_labelled_sources(settings, run, None))
            if settings.datasource.minutes is None:
                composition = composition.with_values({"datasource.minutes": _minutes(data.corpus)})
        return job_class(composition.settings, resume, composition.defaults, callbacks, data)


def _continued(composition: Composition, run: RunFolder, resume: Resume) -> tuple[Composition, RunData]:
    """A resumed run keeps the defaults that it started with, and the minutes of audio that decided its size.

    If its data has changed, it is given enough steps to learn the new data, with a schedule that starts again.
    """
    stored = resume.checkpoint["audiotrain"]
    minutes = composition.settings.datasource.minutes or stored["config"]["datasource"].get("minutes")
    composition = composition.with_defaults(migrate.stored_defaults(stored))
    composition = composition.with_values({"datasource.minutes": minutes})
    settings = composition.settings
    data = read_run_data(_labelled_sources(settings, run, resume), SavedRun(resume.path, stored))

    # If new data has restarted the schedule before, that schedule holds, unless optim.steps reaches past its start.
    start = stored["config"]["schedule"]["cosine"].get("start", 0)
    last_step = settings.total_steps
    if start and (settings.optim.steps or 0) <= start:
        last_step = max(last_step, total_steps(stored["config"]))
    if data.change and settings.datasource.allow_change and (settings.optim.steps or 0) <= resume.step:
        as_new = composition.with_values({"datasource.minutes": _minutes(data.corpus)}).settings
        needed = math.ceil(as_new.total_steps * max(data.change.new_share, LEAST_SHARE_OF_STEPS))
        if last_step - resume.step < needed:
            start, last_step = resume.step, resume.step + needed
    if start:
        composition = composition.with_values({"schedule.cosine.start": start, "optim.steps": last_step})
    return composition, data


def _labelled_sources(settings: Settings, run: RunFolder, resume: Resume | None) -> Sources:
    """The run's sources, after labelling those that have no transcripts."""
    sources = Sources(settings)
    note_unused_recogniser(sources)
    options = settings.datasource.label
    cache = cache_folder(settings.cache.path)
    unlabelled = unlabelled_sources(sources)
    for source, folder in unlabelled.items():
        check_may_label(sources, source, folder, resume)
    if resume:
        config_changes(settings.as_dict(), resume)  # Another model is refused before any audio is worked on.
    for source, folder in unlabelled.items():
        from audiotrain.labelling.label import label

        with locked(cache / "labels"):  # Ranks that a cluster starts together wait for the first.
            if source in unlabelled_sources(Sources(settings)):
                console.info(
                    f"{public_addresses(source)} is cut and transcribed first. "
                    "datasource.label.use=false turns that off."
                )
                run.claim()
                device = "cpu" if settings.trainer.get("accelerator") == "cpu" else "auto"
                label(
                    source,
                    folder,
                    task="speech",
                    language=settings.speech.language,
                    asr=options.asr,
                    script=script_of(sources, source),
                    device=device,
                    cache=cache.parent,
                )
    return Sources(settings) if unlabelled else sources


def _minutes(corpus: Corpus) -> float:
    return as_minutes(seconds_of(corpus.part("train")))


def as_minutes(seconds: float) -> float:
    """As `datasource.minutes` holds them."""
    return max(round(seconds / 60, 1), 0.1)
