"""`build` and `train`: from a config to a trained run, in the order that things happen.

1. `plan_run`: the config, the Trainer, the checkpoint to resume from, the corpus and the callbacks.
2. `build_solver`: the solver and its model. A new codec is fitted here.
3. `attach_data`: the batches. The token cache is filled here.
4. `train_plan`: the other ranks start between 2 and 3, so that they help to fill the cache. Then Lightning fits.
"""

import math
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from lightning.pytorch import Callback

from audiotrain import __version__, migrate
from audiotrain.checkpoints.clip_lists import encode_clip_list
from audiotrain.checkpoints.folder import Resume, Run, RunFolder
from audiotrain.checkpoints.reading import read_checkpoint
from audiotrain.config import targets
from audiotrain.config.compose import Composition, to_yaml
from audiotrain.config.overrides import Overrides, as_overrides
from audiotrain.config.settings import Settings, total_steps
from audiotrain.corpus import summary
from audiotrain.corpus.clip_table import Corpus, seconds_of
from audiotrain.data.augment import Augmentation, code_of
from audiotrain.data.batches import RankShare
from audiotrain.training import finetuning, messages, models, parts, ranks, resume_checks, training_state
from audiotrain.training.callbacks.base import find_callback
from audiotrain.training.callbacks.diagnostics import MicroBatchTrial
from audiotrain.training.callbacks.run import Patience, RunStart
from audiotrain.training.callbacks.schedule import check_schedule, check_schedule_arguments, make_schedule
from audiotrain.training.datamodule import make_augmentation, make_datamodule
from audiotrain.training.footprint import DiskPlan, Footprint, plan_disk
from audiotrain.training.host import is_first_rank, may_lack_srun, restore_global_state
from audiotrain.training.optimizers import check_optimizer, check_optimizer_arguments
from audiotrain.training.raw_sources import label_if_needed
from audiotrain.training.run_data import RunData, SavedRun, data_record, read_run_data
from audiotrain.training.solver import Bookkeeping, Solver
from audiotrain.training.sources import Sources
from audiotrain.training.trainer import ManagedTrainer, tensorboard_loggers
from audiotrain.utils import console, registry
from audiotrain.utils.cores import sharing_cores
from audiotrain.utils.devices import check_device_works
from audiotrain.utils.errors import UserError, listing
from audiotrain.utils.files import StrPath

# After its data has changed, a run gets a new run's steps times the fraction of new audio, or at least times this.
LEAST_SHARE_OF_STEPS = 0.25

# For `doctor`: picks the few clips that a trial's batches are drawn from.
TrialClips = Callable[[Corpus, Solver], Corpus]


def build(
    solver: str | None = None,
    dset: StrPath | Sequence[StrPath] | None = None,
    overrides: Overrides = None,
    *,
    callbacks: Sequence[Any] = (),
    config_dir: StrPath | None = None,
    config_name: str | None = None,
) -> "Job":
    """Everything that `train` does short of training: read the data, make the model and fill the token cache."""
    composition = Composition(as_overrides(solver, dset, overrides), config_dir, config_name)
    with restore_global_state():
        plan = plan_run(composition, callbacks)
        module = build_solver(plan)
        attach_data(plan, module)
    return Job(plan, module)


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
    return train_plan(plan_run(composition, callbacks))


class Job:
    """Everything that training needs. `audiotrain.build` makes one.

    Call `train`, or give `solver`, `datamodule` and perhaps `callbacks` to a `lightning.Trainer` of your own.
    If the run folder has a checkpoint, the model holds its weights, and `checkpoint` and `step` say which it is.
    """

    def __init__(self, plan: "RunPlan", solver: Solver) -> None:
        self.config = plan.config
        self.corpus = plan.corpus
        self.model = solver.model
        self.datamodule = solver.data
        self.solver = solver
        self.trainer = plan.trainer
        self.callbacks = plan.trainer.callbacks
        self.folder = plan.folder
        self.checkpoint = plan.checkpoint
        self.step = plan.step
        self.footprint = plan.footprint(solver)
        self._plan = plan

    def __repr__(self) -> str:
        return f"<Job in {self.folder.path}, from step {self.step:,} to {self.trainer.max_steps:,}>"

    def train(self) -> Run:
        """Train to the last step, on every device that the config names.

        Ctrl-C, SIGTERM and SIGUSR1 save a checkpoint first. They then reach the caller's own handler, so Ctrl-C raises
        KeyboardInterrupt. With no handler, they raise SystemExit with 128 plus the signal's number.
        """
        if self.trainer.state.fn:
            raise UserError("A job trains once. To continue the run, call audiotrain.train or audiotrain.build again.")
        return train_plan(self._plan, self.solver)


# 1. The config, the Trainer and the corpus


@dataclass
class RunPlan:
    """What is known about a job before it has a model."""

    config: Settings
    defaults: dict[str, Any]  # The built-in values that the config was composed with.
    trainer: ManagedTrainer
    folder: RunFolder
    saved_steps: list[int]  # The folder's checkpoints, so as to notice another job's.
    checkpoint: Path | None
    step: int
    resume: Resume | None  # Only until the model is built, since it maps a file that may be pruned.
    changes: list[str]  # What differs from the checkpoint's run, for the summary.
    restarts_validation: bool  # Whether the validation losses so far were measured on other audio.
    data: RunData
    augmentation: Augmentation
    added_callbacks: Sequence[Callback]
    trial_clips: TrialClips | None

    @property
    def corpus(self) -> Corpus:
        return self.data.corpus

    def footprint(self, solver: Solver) -> Footprint:
        trainer = self.trainer
        return Footprint(solver, trainer.device, trainer.dtype, trainer.world_size if trainer.is_sharded else 1)

    def disk(self, footprint: Footprint) -> DiskPlan:
        steps = range(self.step, self.trainer.max_steps)
        return plan_disk(self.config, footprint, self.folder, steps, self.restarts_validation)


def plan_run(composition: Composition, callbacks: Sequence[Any] = (), trial_clips: TrialClips | None = None) -> RunPlan:
    """Plan a new run, or the continuation of the run in the config's run_dir."""
    with restore_global_state(), nullcontext() if is_first_rank() else console.muted():
        config = composition.settings
        _check_classes(config, callbacks)
        folder = _run_folder(config)
        trainer = ManagedTrainer(config.trainer, folder.path, config.fsdp.use)

        if trainer.is_global_zero:  # Other ranks may look while the folder is being filled.
            folder.check_usable()
        resume = folder.find_resume(config.resume_from, config.from_checkpoint)
        if resume:
            composition, data = _continued(composition, folder, resume)
        else:
            data = read_run_data(label_if_needed(config, folder, None))
            if config.datasource.minutes is None:  # Some defaults depend on the amount of audio.
                composition = composition.with_values({"datasource.minutes": _minutes(data.corpus)})
        plan = _complete_plan(composition.settings, composition.defaults, trainer, resume, data, callbacks, trial_clips)
        if not trial_clips:  # `doctor` makes this a check of its own.
            check_data(plan)
        return plan


def check_data(plan: RunPlan) -> None:
    """Print the data's summary. Refuse data that is mostly unusable, or that has changed without the user's consent."""
    data = plan.data
    may_write = plan.trainer.is_global_zero and not plan.trial_clips
    messages.print_data(plan.config, data.corpus, plan.folder if may_write else None)
    refusal = summary.refusal(data.corpus, data.sources.limits)
    if refusal:
        raise UserError(refusal)
    if plan.checkpoint and data.change and not plan.config.datasource.allow_change:
        advice = [f"A new run has your corrections only with dset={table}." for table in data.sources.labelled.values()]
        raise UserError(*data.change.refusal(plan.checkpoint).args, *advice)


def plan_from_config(
    config: Settings,
    defaults: dict[str, Any],
    checkpoint: Path | None,
    callbacks: Sequence[Callback] = (),
    trial_clips: TrialClips | None = None,
) -> RunPlan:
    """The plan for a config that is already final and a checkpoint that is already verified, as rank 0's are."""
    with restore_global_state():
        trainer = ManagedTrainer(config.trainer, _run_folder(config).path, config.fsdp.use)
        resume = Resume(checkpoint, read_checkpoint(checkpoint, verify=False)) if checkpoint else None
        data = read_run_data(
            Sources(config), SavedRun(resume.path, resume.checkpoint["audiotrain"]) if resume else None
        )
        return _complete_plan(config, defaults, trainer, resume, data, callbacks, trial_clips)


def _complete_plan(
    config: Settings,
    defaults: dict[str, Any],
    trainer: ManagedTrainer,
    resume: Resume | None,
    data: RunData,
    callbacks: Sequence[Callback],
    trial_clips: TrialClips | None,
) -> RunPlan:
    """The part of planning that every rank does, once the config is final."""
    folder = _run_folder(config)
    trainer.configure(config.total_steps, [*_make_callbacks(config), *callbacks])
    augmentation = make_augmentation(config)
    changes = resume_checks.config_changes(config.as_dict(), resume) if resume else []
    other_validation = resume is not None and resume_checks.changes_validation(config.as_dict(), resume)
    return RunPlan(
        config=config,
        defaults=defaults,
        trainer=trainer,
        folder=folder,
        saved_steps=folder.steps(),
        checkpoint=resume.path if resume else None,
        step=resume.step if resume else 0,
        resume=resume,
        changes=changes,
        restarts_validation=other_validation or bool(data.change) or data.was_read_otherwise,
        data=data,
        augmentation=augmentation,
        added_callbacks=callbacks,
        trial_clips=trial_clips,
    )


def _run_folder(config: Settings) -> RunFolder:
    return RunFolder(Path(config.run_dir).expanduser(), config.datasource.all_paths())


def _check_classes(config: Settings, added_callbacks: Sequence[Any]) -> None:
    """Everything about the config's classes and their arguments that can be checked without data or a model."""
    targets.check_importable(config)
    check_optimizer_arguments(config)
    check_schedule_arguments(config)
    if config.solver.get("_target_"):
        parts.check_names("solver", *parts.class_and_arguments("solver", config.solver, Solver))
    _check_callbacks(added_callbacks)


def _check_callbacks(callbacks: Sequence[Any]) -> None:
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise UserError(f"{callback!r} is not a callback. Give an instance of a subclass of lightning.Callback.")


def _make_callbacks(config: Settings) -> list[Callback]:
    callbacks = [
        make_schedule(config) if name == "schedule" else targets.build(f"callbacks.{name}", node)
        for name, node in config.callbacks.items()
        if node is not None
    ]
    _check_callbacks(callbacks)
    return callbacks


def _continued(composition: Composition, run: RunFolder, resume: Resume) -> tuple[Composition, RunData]:
    """A resumed run keeps the defaults that it started with, and the minutes of audio that decided its size.

    If its data has changed, it is given enough steps to learn the new data, with a schedule that starts again.
    """
    stored = resume.checkpoint["audiotrain"]
    minutes = composition.settings.datasource.minutes or stored["config"]["datasource"].get("minutes")
    composition = composition.with_defaults(migrate.stored_defaults(stored))
    composition = composition.with_values({"datasource.minutes": minutes})
    settings = composition.settings
    data = read_run_data(label_if_needed(settings, run, resume), SavedRun(resume.path, stored))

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


def _minutes(corpus: Corpus) -> float:
    return as_minutes(seconds_of(corpus.part("train")))


def as_minutes(seconds: float) -> float:
    """As `datasource.minutes` holds them."""
    return max(round(seconds / 60, 1), 0.1)


# 2. The solver and its model


def build_solver(plan: RunPlan) -> Solver:
    """The configured solver with its model, which holds the weights of any checkpoint that the run resumes from."""
    config, resume, change = plan.config, plan.resume, plan.data.change
    clips = plan.corpus.part("train")
    torch.manual_seed(config.seed)  # Every rank needs the same weights.
    solver: Solver = targets.build("solver", config.solver) if config.solver.get("_target_") else Solver()
    solver.config = config
    solver.run = plan.folder

    # A new schedule for new data starts from the run's best weights, since its last may have overfitted.
    if resume and change and config.schedule.cosine.start == plan.step:
        best, solver.replaced_state = training_state.best_earlier_state(plan.folder, plan.step)
        resume.checkpoint.update(solver.replaced_state)
        plan.changes += [f"weights: back to those of step {best:,}, the best in validation"] if best else []

    solver.resume = resume
    solver.model = solver.build_model(config, clips)
    _check_solver(solver, plan.trainer)
    model = solver.language_model
    if model is None and solver.sample_rate is None:
        solver.build_codec(config, clips)
    if not solver.overrides("configure_optimizers"):
        check_optimizer(config, solver.trainable())
    check_schedule(config, solver.trainable())
    if resume:
        training_state.load_and_check(solver, resume)
    solver.resume = plan.resume = None

    if model and resume:
        plan.changes += model.refresh_text(config)
    if change:
        plan.changes += [f"data: {line}" for line in (change.summary, *change.files)]
    if model:
        if change and not model.adapter and not config.fsdp.use:  # A LoRA's tables are frozen, and FSDP loads shards.
            plan.changes += [f"model: {line}" for line in finetuning.grow_for(config, model, clips)]
        models.apply_settings(config, model)
        if config.compile:
            model.lm.transformer.compile_blocks()
        model.train()

    messages.print_model(solver, clips, plan.trainer.describe())
    messages.print_run(plan.folder, plan.step, plan.changes)
    if model and change:
        messages.warn_of_unknown_words(model, config, clips)
    return solver


def _check_solver(solver: Solver, trainer: ManagedTrainer) -> None:
    """Refuse a subclass that cannot train as configured, and warn of keys that only the language model reads."""
    name = registry.display_name(type(solver))
    config, model, rate = solver.config, solver.language_model, solver.sample_rate
    if not isinstance(solver.model, torch.nn.Module):
        raise UserError(f"{name}.build_model must return a torch.nn.Module, not {solver.model!r}.")
    if not solver.automatic_optimization and not solver.overrides("training_step"):
        raise UserError(f"{name} sets automatic_optimization = False, so it needs a training_step of its own.")
    if rate is not None and (model or type(rate) is not int or rate <= 0):
        raise UserError(
            f"{name}.sample_rate={rate!r} cannot work. For batches of audio, set it to a whole number of Hz and "
            "override build_model. For batches of tokens, leave it as None."
        )
    if not (solver.has_named_losses or solver.overrides("training_step")):
        raise UserError(f"{name} builds its own model, so it must also override compute_losses or training_step.")
    is_all_in_model = len(list(solver.parameters())) == len(list(solver.model.parameters()))
    if trainer.is_sharded and not (model and is_all_in_model and solver.automatic_optimization):
        raise UserError(
            f"fsdp.use=true shards only the built-in language model, and {name} has weights or optimizers of its own. "
            "Leave it out, to train with DDP."
        )
    keys = {"init_from": config.init_from, "lora.rank": config.lora.rank, "freeze": config.freeze}
    keys |= {"compile": config.compile, "losses": any(config.losses.values())}
    if model is None and any(keys.values()):
        unread = listing(key for key, value in keys.items() if value)
        console.warn(f"{name} builds its own model, so these keys have no effect unless it reads them: {unread}.")


# 3. The batches


def attach_data(plan: RunPlan, solver: Solver) -> None:
    """Give the solver its data module, and the Trainer the callbacks that depend on the data."""
    config, trainer, corpus, sources = plan.config, plan.trainer, plan.corpus, plan.data.sources
    batched = plan.trial_clips(corpus, solver) if plan.trial_clips else corpus
    share = RankShare(trainer.global_rank, trainer.world_size)
    solver.data = make_datamodule(solver, batched, plan.augmentation, share, trainer.device)

    batch_size, rows = config.dataset.batch_size, config.dataset.micro_batch_size
    whole_share = math.ceil(batch_size / trainer.world_size)
    if not solver.automatic_optimization:
        if rows != "auto" and rows < whole_share:
            console.warn(
                f"{type(solver).__name__} steps its own optimizers, so gradients are not accumulated, and each device "
                f"takes {console.count(whole_share, 'segment')} at once despite dataset.micro_batch_size={rows}."
            )
        rows = whole_share
    elif rows == "auto" and solver.language_model:
        footprint = plan.footprint(solver)
        rows = footprint.rows_that_fit(solver.data.batches.longest_segment().frames, trainer.num_devices)
        trainer.callbacks.append(MicroBatchTrial(footprint))
    elif rows == "auto":
        rows = whole_share
    solver.data.batches.share = RankShare.fitting(batch_size, rows, share.rank, share.ranks)

    record = data_record(sources, corpus) | {"transform_code": code_of(plan.augmentation.transforms)}
    solver.provenance = {
        "config": config.as_dict(),
        "defaults": plan.defaults,
        "data": record,
        "version": __version__,
        "folder": os.getcwd(),  # Where the config's relative paths start.
    }
    run_start = RunStart(
        run=plan.folder,
        step=plan.step,
        saved_steps=plan.saved_steps,
        config=to_yaml(config.as_dict()),
        data_report=messages.data_report(corpus),
        clip_list=(record["digest"], encode_clip_list(corpus, sources.folders, sources.cache)),
        restarts_validation=plan.restarts_validation,
    )
    trainer.callbacks[:0] = [Bookkeeping(), run_start]
    corpus.release()


# 4. Training


def train_plan(plan: RunPlan, built: Solver | None = None) -> Run:
    """Train on every rank. Unless a solver is already `built` with its data, this builds it."""
    config, trainer, folder = plan.config, plan.trainer, plan.folder
    began = time.monotonic()
    with restore_global_state(), sharing_cores(), folder.locked() if trainer.is_global_zero else console.muted():
        if _is_finished(plan):
            return Run(folder.path, parts.plugins_of(config))
        # Before there are other ranks, so that a mistake is reported once and a codec is fitted once.
        solver = built or build_solver(plan)
        if trainer.is_global_zero and not plan.trial_clips:
            disk = plan.disk(plan.footprint(solver))
            messages.print_section("Disk", [disk.describe()])
            if config.checkpoint.check_disk:
                disk.check()
        loggers = tensorboard_loggers(folder.tensorboard, plan.step) if config.logging.log_tensorboard else []
        run_id = partial(folder.logger_id, renew=not plan.step) if trainer.is_global_zero else lambda: None
        loggers += make_loggers(config, folder, run_id)

        with _other_ranks(plan) as workers:
            if not built:
                attach_data(plan, solver)
            if may_lack_srun():
                console.warn("waiting for Slurm's other tasks, which start only if srun runs this command.")
            ranks.signal_ready()
            if workers:
                workers.wait_until_ready()
            stopped_by = trainer.run(solver, plan.checkpoint, loggers)

        step = trainer.global_step
        if stopped_by:
            name = signal.Signals(stopped_by).name
            console.info(f"Stopped by {name} and saved {folder.checkpoint(step)}. The same command continues.")
        else:
            if step < trainer.max_steps:
                console.info(f"Stopped early, at step {step:,} of {trainer.max_steps:,}.")
            console.info(
                f"Done in {console.format_duration(time.monotonic() - began)}. Saved {folder.checkpoint(step)}"
            )
            messages.print_next_steps(solver, plan.corpus.part("train")[0])
    if stopped_by:
        _pass_on_signal(stopped_by, trainer.is_global_zero)
    return Run(folder.path, parts.plugins_of(config))


def _is_finished(plan: RunPlan) -> bool:
    """Whether the run has nothing left to do. If so, this says why."""
    if not plan.checkpoint:
        return False
    patience = find_callback(plan.trainer.callbacks, Patience)
    if plan.step >= plan.trainer.max_steps:
        reason = f"is already at step {plan.step:,}. To train further, raise optim.steps."
    elif patience and not plan.restarts_validation and patience.stopped_at(plan.folder, plan.step):
        reason = "is where the validation loss had stopped falling. To train further, raise optim.patience."
    else:
        return False
    console.info(f"{plan.checkpoint} {reason}")
    if plan.resume and plan.resume.checkpoint["audiotrain"]["model"]:
        # `resume_from` may name a checkpoint that lies outside the run.
        messages.print_generate_command(plan.folder.path if plan.saved_steps else plan.checkpoint, "--text", "TEXT")
    return True


def make_loggers(config: Settings, run: RunFolder, run_id: Callable[[], str | None]) -> list[Any]:
    """The config's `loggers`. Each writes into the run folder, unless it is given another."""
    nodes = {name: {"save_dir": str(run.path)} | node for name, node in config.loggers.items() if node}
    for node in nodes.values():
        is_wandb = str(node.get("_target_")).endswith(".WandbLogger")
        if is_wandb and not (node.keys() & {"id", "version"} or "WANDB_RUN_ID" in os.environ):
            node["id"] = run_id()  # With the same id, W&B continues its run.
    return targets.build_all("loggers", nodes)


@contextmanager
def _other_ranks(plan: RunPlan) -> Iterator[ranks.Workers | None]:
    """Take this rank's device, and start the node's other ranks unless a launcher has."""
    trainer = plan.trainer
    if trainer.device.type == "cuda":
        torch.cuda.set_device(trainer.device)
        check_device_works(trainer.device)
    if trainer.local_environment is None:
        yield None
        return
    work = partial(_train_worker, plan.config, plan.defaults, plan.checkpoint, plan.added_callbacks, plan.trial_clips)
    with ranks.start_workers(work, plan.config.as_dict(), trainer.local_environment, trainer.num_devices) as workers:
        yield workers


def _train_worker(*arguments: Any) -> None:
    """What each other rank runs."""
    train_plan(plan_from_config(*arguments))


def _pass_on_signal(number: int, is_rank_zero: bool) -> NoReturn:
    if not is_rank_zero:  # A launcher may kill every rank as soon as one fails, so only rank 0 gives an exit code.
        raise SystemExit(0)
    handler = signal.getsignal(number)
    if callable(handler):
        handler(number, None)
    raise SystemExit(128 + number)
