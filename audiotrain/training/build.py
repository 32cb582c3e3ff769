"""From a config to a trained run, in the order that things happen.

1. `plan_job`: the config, the Trainer, the checkpoint to resume from, and the corpus.
2. `Job.build_solver`: the solver and its model. A new codec is fitted here.
3. `Job.build_batches`: the data module. The token cache is filled here.
4. `Job.train`: Lightning fits. The other ranks start between 2 and 3, so that they help to fill the cache.
"""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from audiotrain import __version__, migrate
from audiotrain.checkpoints.clip_lists import encode_clip_list
from audiotrain.checkpoints.folder import Resume, Run
from audiotrain.checkpoints.reading import read_checkpoint
from audiotrain.config import targets
from audiotrain.config.compose import Composition, to_yaml
from audiotrain.config.overrides import Overrides, as_overrides
from audiotrain.config.settings import Config
from audiotrain.corpus import summary
from audiotrain.corpus.clip_table import Corpus, seconds_of
from audiotrain.data.augment import code_of
from audiotrain.data.batches import RankShare
from audiotrain.training import finetuning, host, messages, models, parts, resume_checks, training_state
from audiotrain.training.callbacks.base import find_callback
from audiotrain.training.callbacks.diagnostics import MicroBatchTrial
from audiotrain.training.callbacks.run import Patience, RunStart
from audiotrain.training.callbacks.schedule import check_schedule_arguments
from audiotrain.training.datamodule import make_augmentation, make_datamodule
from audiotrain.training.footprint import DiskPlan, Footprint, plan_disk
from audiotrain.training.optimizers import check_optimizer_arguments
from audiotrain.training.raw_sources import label_if_needed
from audiotrain.training.run_data import RunData, SavedRun, data_record, read_run_data
from audiotrain.training.solver import Bookkeeping, Solver, check_solver
from audiotrain.training.sources import Sources
from audiotrain.training.trainer import ManagedTrainer, make_loggers
from audiotrain.utils import console
from audiotrain.utils.cores import sharing_cores
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import StrPath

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
    job = plan_job(Composition(as_overrides(solver, dset, overrides), config_dir, config_name), callbacks)
    with host.restore_global_state():
        job.build_solver()
        job.build_batches()
    return job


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
    return plan_job(Composition(as_overrides(solver, dset, overrides), config_dir, config_name), callbacks).train()


def plan_job(composition: Composition, callbacks: Sequence[Any] = (), trial_clips: TrialClips | None = None) -> "Job":
    """A job that has no model yet. If the config's run_dir holds a run, the job continues it."""
    with host.restore_global_state(), nullcontext() if host.is_first_rank() else console.muted():
        # Whatever can be refused without reading the data is refused first.
        config = composition.settings
        targets.check_importable(config)
        check_optimizer_arguments(config)
        check_schedule_arguments(config)
        if config.solver.get("_target_"):
            targets.check_names("solver", *targets.class_and_arguments("solver", config.solver, Solver))
        trainer = ManagedTrainer(config, callbacks)
        folder = trainer.folder
        if trainer.is_global_zero:  # Other ranks may look while the folder is being filled.
            folder.check_usable()

        resume = folder.find_resume(config.resume_from, config.from_checkpoint)
        if resume:  # The run keeps the defaults that it started with, and the audio and the device that decided them.
            stored = resume.checkpoint["audiotrain"]
            minutes = config.datasource.minutes or stored["config"]["datasource"].get("minutes")
            on_cpu = stored["config"].get("cpu_defaults") if config.cpu_defaults is None else config.cpu_defaults
            composition = composition.with_defaults(migrate.stored_defaults(stored))
            composition = composition.with_values({"datasource.minutes": minutes, "cpu_defaults": on_cpu})
            data = read_run_data(label_if_needed(composition.settings, folder, resume), SavedRun(resume.path, stored))
            composition = resume_checks.with_continued_schedule(composition, resume, data)
        else:
            if config.cpu_defaults is None and config.init_from:
                composition = composition.with_values({"cpu_defaults": trainer.device.type == "cpu"})
            data = read_run_data(label_if_needed(config, folder, None))
            if config.datasource.minutes is None:
                composition = composition.for_audio(seconds_of(data.corpus.part("train")))

        job = Job(composition.settings, composition.defaults, trainer, resume, data, trial_clips)
        if not trial_clips:  # `doctor` makes this a check of its own.
            job.check_data()
        return job


class Job:
    """Everything that training needs. `audiotrain.build` makes one.

    Call `train`, or give `solver`, `datamodule` and perhaps `callbacks` to a `lightning.Trainer` of your own.
    If the run folder has a checkpoint, the model holds its weights, and `checkpoint` and `step` say which it is.
    """

    def __init__(
        self,
        config: Config,
        defaults: dict[str, Any],
        trainer: ManagedTrainer,
        resume: Resume | None,
        data: RunData,
        trial_clips: TrialClips | None = None,
    ) -> None:
        """`config` is final. `defaults` are the built-in values that it was composed with."""
        trainer.configure(config)
        self.config = config
        self.corpus = data.corpus
        self.trainer = trainer
        self.callbacks = trainer.callbacks
        self.folder = trainer.folder
        self.checkpoint = resume.path if resume else None
        self.step = resume.step if resume else 0

        self._defaults = defaults
        self._data = data
        self._trial_clips = trial_clips
        self._augmentation = make_augmentation(config)
        self._resume = resume  # Only until the model is built, since it maps a file that may be pruned.
        self._saved_steps = self.folder.steps()  # So as to notice another job's checkpoints.
        self._changes = resume_checks.config_changes(config.as_dict(), resume) if resume else []  # For the summary.
        other_validation = resume is not None and resume_checks.changes_validation(config.as_dict(), resume)
        self._restarts_validation = other_validation or bool(data.change) or data.was_read_otherwise

    def __repr__(self) -> str:
        return f"<Job in {self.folder.path}, from step {self.step:,} to {self.trainer.max_steps:,}>"

    def check_data(self) -> None:
        """Print the data's summary. Refuse data that is mostly unusable, or has changed without the user's consent."""
        sources, change = self._data.sources, self._data.change
        may_write = self.trainer.is_global_zero and not self._trial_clips
        messages.print_data(self.config, self.corpus, self.folder if may_write else None)
        refusal = summary.refusal(self.corpus, sources.limits)
        if refusal:
            raise UserError(refusal)
        if self.checkpoint and change and not self.config.datasource.allow_change:
            advice = [f"A new run has your corrections only with dset={table}." for table in sources.labelled.values()]
            raise UserError(*change.refusal(self.checkpoint).args, *advice)

    def build_solver(self) -> None:
        """Set `solver` and `model`, with the weights of any checkpoint that the run resumes from."""
        config, trainer, resume, changes = self.config, self.trainer, self._resume, self._changes
        clips, new_data = self.corpus.part("train"), self._data.change
        torch.manual_seed(config.seed)  # Every rank needs the same weights.
        solver: Solver = targets.build("solver", config.solver) if config.solver.get("_target_") else Solver()
        solver.config, solver.run, solver.resume = config, self.folder, resume

        # A new schedule for new data starts from the run's best weights, since its last may have overfitted.
        if resume and new_data and config.schedule.cosine.start == self.step:
            best, solver.replaced_state = training_state.best_earlier_state(self.folder, self.step)
            resume.checkpoint.update(solver.replaced_state)
            changes += [f"weights: back to those of step {best:,}, the best in validation"] if best else []

        solver.model = solver.build_model(config, clips)
        check_solver(solver, trainer.is_sharded)
        model = solver.language_model
        if model is None and solver.sample_rate is None:
            solver.build_codec(config, clips)
        if resume:
            training_state.load_and_check(solver, resume)
            changes += model.refresh_text(config) if model else []
        solver.resume = self._resume = None

        if new_data:
            changes += [f"data: {line}" for line in (new_data.summary, *new_data.files)]
            if model and not model.adapter and not config.fsdp.use:  # A LoRA's tables are frozen; FSDP loads shards.
                changes += [f"model: {line}" for line in finetuning.grow_for(config, model, clips)]
        if model:
            models.prepare_for_training(config, model)
            if not (resume and resume_checks.was_left_in_float32(resume)):
                trainer.use_matrix_units(model.lm.config.dim)

        messages.print_model(solver, clips, trainer.describe())
        resuming = f", resuming from step {self.step:,}" if self.step else ""
        messages.print_section("Run", [f"{self.folder.path}{resuming}", *(f"changed {line}" for line in changes)])
        if model and new_data:
            messages.warn_of_unknown_words(model, config, clips)
        self.solver, self.model = solver, solver.model
        shards = trainer.world_size if trainer.is_sharded else 1
        self.footprint = Footprint(solver, trainer.device, trainer.dtype, shards)

    def build_batches(self) -> None:
        """Set `datamodule`, and add the callbacks and the checkpoints' records that depend on the data."""
        config, trainer, solver, corpus = self.config, self.trainer, self.solver, self.corpus
        batched = self._trial_clips(corpus, solver) if self._trial_clips else corpus
        share = RankShare(trainer.global_rank, trainer.world_size)
        self.datamodule = solver.data = make_datamodule(solver, batched, self._augmentation, share, trainer.device)

        batches = self.datamodule.batches
        if config.dataset.micro_batch_size == "auto" and solver.language_model and solver.automatic_optimization:
            rows = self.footprint.rows_that_fit(batches.longest_segment().frames, trainer.num_devices)
            batches.share = RankShare.fitting(config.dataset.batch_size, rows, share.rank, share.ranks)
            self.callbacks.append(MicroBatchTrial(self.footprint))

        sources = self._data.sources
        record = data_record(sources, corpus) | {"transform_code": code_of(self._augmentation.transforms)}
        solver.provenance = {
            "config": config.as_dict(),
            "defaults": self._defaults,
            "data": record,
            "dtype": trainer.dtype,
            "version": __version__,
            "folder": os.getcwd(),  # Where the config's relative paths start.
        }
        run_start = RunStart(
            run=self.folder,
            step=self.step,
            saved_steps=self._saved_steps,
            config=to_yaml(config.as_dict()),
            data_report=messages.data_report(corpus),
            clip_list=(record["digest"], encode_clip_list(corpus, sources.folders, sources.cache)),
            restarts_validation=self._restarts_validation,
        )
        self.callbacks[:0] = [Bookkeeping(), run_start]
        corpus.release()

    def plan_disk(self, footprint: Footprint) -> DiskPlan:
        """The disk that the rest of the run takes, for a model with this footprint."""
        steps = range(self.step, self.trainer.max_steps)
        return plan_disk(self.config, footprint, self.folder, steps, self._restarts_validation)

    def train(self) -> Run:
        """Train to the last step, on every device that the config names.

        Ctrl-C, SIGTERM and SIGUSR1 save a checkpoint first. They then reach the caller's own handler, so Ctrl-C raises
        KeyboardInterrupt. With no handler, they raise SystemExit with 128 plus the signal's number.
        """
        if self.trainer.state.fn:
            raise UserError("A job trains once. To continue the run, call audiotrain.train or audiotrain.build again.")
        config, trainer, folder = self.config, self.trainer, self.folder
        is_built = hasattr(self, "datamodule")
        began = time.monotonic()
        locked_or_muted = folder.locked() if trainer.is_global_zero else console.muted()
        with host.restore_global_state(), sharing_cores(), locked_or_muted:
            if self._is_finished():
                return Run(folder.path, parts.plugins_of(config))
            if not is_built:  # Before there are other ranks, so that errors print once and a codec is fitted once.
                self.build_solver()
            if trainer.is_global_zero and not self._trial_clips:
                disk = self.plan_disk(self.footprint)
                messages.print_section("Disk", [disk.describe()])
                if config.checkpoint.check_disk:
                    disk.check()
            loggers = make_loggers(config, folder, self.step, trainer.is_global_zero)

            arguments = (config, self._defaults, self.checkpoint, trainer.added_callbacks, self._trial_clips)
            with trainer.other_ranks(partial(_train_on_another_rank, *arguments), config):
                if not is_built:
                    self.build_batches()
                stopped_by = trainer.run(self.solver, self.checkpoint, loggers)
            messages.print_outcome(self.solver, stopped_by, time.monotonic() - began, self.corpus.part("train")[0])
        if stopped_by:
            host.pass_on_signal(stopped_by, trainer.is_global_zero)
        return Run(folder.path, parts.plugins_of(config))

    def _is_finished(self) -> bool:
        """Whether the run has nothing left to do. If so, this prints why."""
        if not self.checkpoint:
            return False
        patience = find_callback(self.callbacks, Patience)
        if self.step >= self.trainer.max_steps:
            reason = f"is already at step {self.step:,}. To train further, raise optim.steps."
        elif patience and not self._restarts_validation and patience.stopped_at(self.folder, self.step):
            reason = "is where the validation loss had stopped falling. To train further, raise optim.patience."
        else:
            return False
        console.info(f"{self.checkpoint} {reason}")
        if self._resume and self._resume.checkpoint["audiotrain"]["model"]:
            model = self.folder.path if self._saved_steps else self.checkpoint  # `resume_from` may lie outside the run.
            messages.print_generate_command(model, "--text", "TEXT")
        return True


def _train_on_another_rank(
    config: Config,
    defaults: dict[str, Any],
    checkpoint: Path | None,
    callbacks: Sequence[Any],
    trial_clips: TrialClips | None,
) -> None:
    """A worker takes the final config and the verified checkpoint from rank 0, and builds the same job."""
    with host.restore_global_state():
        trainer = ManagedTrainer(config, callbacks)
        resume = Resume(checkpoint, read_checkpoint(checkpoint, verify=False)) if checkpoint else None
        saved = SavedRun(resume.path, resume.checkpoint["audiotrain"]) if resume else None
        job = Job(config, defaults, trainer, resume, read_run_data(Sources(config), saved), trial_clips)
    del resume  # Only the job may hold it, so that the checkpoint's file is unmapped once the model is built.
    job.train()
