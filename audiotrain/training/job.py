"""One training job: an object to build, look into and run."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

from audiotrain import __version__
from audiotrain.checkpoints import history
from audiotrain.checkpoints.clip_lists import encode_clip_list
from audiotrain.checkpoints.folder import Resume, Run, RunFolder
from audiotrain.checkpoints.loading import model_from_checkpoint
from audiotrain.checkpoints.reading import read_checkpoint
from audiotrain.config import targets
from audiotrain.config.compose import to_yaml
from audiotrain.config.settings import Settings
from audiotrain.corpus import summary
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import Corpus
from audiotrain.data.augment import code_of
from audiotrain.data.batches import RankShare
from audiotrain.models.base import LOSSES_PREFIX, AudioLM
from audiotrain.models.description import check_finite, opening
from audiotrain.training import briefing, finetuning, models, parts, resume_checks
from audiotrain.training.batches import make_augmentation, make_datamodule, prompt_of
from audiotrain.training.callbacks.base import find_callback
from audiotrain.training.callbacks.micro_batches import MicroBatchTrial
from audiotrain.training.callbacks.order import in_running_order
from audiotrain.training.callbacks.patience import Patience
from audiotrain.training.callbacks.run_start import RunStart
from audiotrain.training.callbacks.schedule import check_schedule, make_schedule
from audiotrain.training.datamodule import DataModule, Example
from audiotrain.training.disk import disk_plan
from audiotrain.training.footprint import Footprint
from audiotrain.training.global_state import restore_global_state
from audiotrain.training.optimizers import check_optimizer, make_optimizer, state_bytes
from audiotrain.training.other_ranks import WorkerSpec
from audiotrain.training.run_data import Change, RunData, SavedRun, data_record, read_run_data
from audiotrain.training.solver import Solver
from audiotrain.training.sources import Sources
from audiotrain.training.stored_state import check_training_state
from audiotrain.training.trainer import ManagedTrainer
from audiotrain.utils import console, registry
from audiotrain.utils.cores import sharing_cores
from audiotrain.utils.errors import UserError

TRAINED_STATE = ("state_dict", "ema", "ema_at_last_update", "optimizer_states")  # Parts of a checkpoint.


class Job:
    """All that training needs. `audiotrain.build` makes one.

    Call `train`, or give `solver`, `datamodule` and perhaps `callbacks` to a `lightning.Trainer` of your own.
    Where the run folder has a checkpoint, the model holds its weights, and `checkpoint` and `step` say which.

    The settings are checked at once. `corpus`, `model`, `datamodule` and `solver` are each made when first needed.
    """

    def __init__(
        self,
        config: Settings,
        resume: Resume | None,
        defaults: dict[str, Any],
        callbacks: Sequence[Any] = (),
        data: RunData | None = None,
    ) -> None:
        """`defaults` are the built-in values that `config` was composed with. Without `data`, the job reads it."""
        self.config = config
        self.folder = RunFolder(Path(config.run_dir).expanduser(), config.datasource.all_paths())
        self.checkpoint = resume.path if resume else None
        self.step = resume.step if resume else 0
        self._run_start = RunStart(self.folder, self.step, to_yaml(config.as_dict()))
        self.callbacks = [self._run_start, *make_callbacks(config, callbacks)]
        self._micro_batch_trial = MicroBatchTrial()
        if config.dataset.micro_batch_size == "auto":
            self.callbacks.append(self._micro_batch_trial)

        self._trainer = ManagedTrainer(config.trainer, self.callbacks, config.total_steps, config.fsdp.use)
        self._augmentation = make_augmentation(config)
        self._changes = resume_checks.config_changes(config.as_dict(), resume) if resume else []
        if resume:
            self._run_start.restarts_validation = resume_checks.changes_validation(config.as_dict(), resume)
        self._data = data
        self._sources = data.sources if data else Sources(config)
        self._data_change: Change | None = None
        self._stored = resume.checkpoint["audiotrain"] if resume else None
        self._resume = resume
        self._best_state: dict[str, Any] = {}
        self._defaults = defaults
        self._added_callbacks = callbacks
        self._has_trained = False

    def __repr__(self) -> str:
        return f"<Job in {self.folder.path}, from step {self.step:,} to {self._trainer.last_step:,}>"

    @cached_property
    def corpus(self) -> Corpus:
        """The audited data. Raises if too much of it is unusable."""
        saved = SavedRun(self.checkpoint, self._stored) if self.checkpoint and self._stored else None
        data = self._data or read_run_data(self._sources, saved)
        corpus = data.corpus
        unshown_problems = briefing.say_data(self.config, corpus)
        if unshown_problems and self._trainer.rank == 0:
            self._keep_problems(unshown_problems)
        refusal = summary.refusal(corpus, self._sources.limits)
        if refusal:
            raise UserError(refusal)

        if self.checkpoint and data.change and not self.config.datasource.allow_change:
            tables = self._sources.labelled.values()
            keeping = [f"A new run has your corrections only with dset={folder}." for folder in tables]
            raise UserError(*data.change.refusal(self.checkpoint).args, *keeping)
        self._data_change = data.change
        self._run_start.restarts_validation |= bool(data.change) or data.was_read_otherwise
        return corpus

    def _keep_problems(self, lines: list[str]) -> None:
        self.folder.write_problems(lines)
        briefing.print_section("", [f"all of them are in {self.folder.problems}"])

    @cached_property
    def model(self) -> AudioLM:
        clips = self.corpus.part("train")
        stored_losses = None
        with registry.providing(parts.plugins_of(self.config)):
            if self._resume:
                self._go_back_to_best_weights(self._resume)
                model = model_from_checkpoint(self._resume.path, self._resume.checkpoint, weights="raw")
                prefix, state = f"model.{LOSSES_PREFIX}", self._resume.checkpoint["state_dict"]
                stored_losses = {name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)}
            elif self.config.init_from:
                model = finetuning.inherited_model(self.config, clips)
            else:
                model = models.new_model(self.config, clips)
        finetuning.freeze(model, self.config.freeze)
        parts.attach_losses(self.config, model, stored_losses)
        check_optimizer(self.config, model.trainable())
        check_schedule(self.config, model.trainable())
        if self._resume:
            self._take_up(model, self._resume, clips)
            self._resume = None  # It maps a file that may be pruned.
        models.apply_settings(self.config, model)
        if self.config.compile:
            model.lm.transformer.compile_blocks()
        briefing.say_model(self.config, model, clips, self._trainer.describe())
        briefing.say_run(self.folder, self.step, self._changes)
        if self._data_change:
            briefing.note_unknown_to(model, self.config, clips)
        return model.train()

    def _go_back_to_best_weights(self, resume: Resume) -> None:
        """A new schedule for new data starts from the run's best weights, since its last may have overfitted."""
        if not self._data_change or self.config.schedule.cosine.start != self.step:
            return
        records = history.up_to(self.folder.records(), self.step)
        best = history.best_step(history.validation_losses(records), self.folder.steps())
        if best is None or best == self.step:
            return
        stored = read_checkpoint(self.folder.checkpoint(best))
        self._best_state = {part: stored.get(part, {}) for part in TRAINED_STATE}
        resume.checkpoint.update(self._best_state)
        self._changes.append(f"weights: back to those of step {best:,}, the best in validation")

    def _take_up(self, model: AudioLM, resume: Resume, clips: Sequence[Clip]) -> None:
        with opening(resume.path):
            check_finite(model)
            check_training_state(resume.checkpoint, model.trainable(), self.config)
        self._changes += model.refresh_text(self.config)
        if not self._data_change:
            return
        self._changes += [f"data: {line}" for line in (self._data_change.summary, *self._data_change.files)]
        if not model.adapter and not self.config.fsdp.use:  # A LoRA's tables are frozen, and FSDP loads shards.
            self._changes += [f"model: {line}" for line in finetuning.grow_for(self.config, model, clips)]

    @property
    def _optimizer(self) -> Callable[..., Any]:
        return partial(make_optimizer, self.config)

    @cached_property
    def datamodule(self) -> DataModule:
        """Making it encodes whatever the token cache lacks."""
        dataset = self.config.dataset
        trainer = self._trainer
        share = RankShare(trainer.rank, trainer.ranks)
        data = make_datamodule(
            self.config, self._batched_corpus(), self.model, self._augmentation, share, trainer.device
        )
        rows = dataset.micro_batch_size
        if rows == "auto":
            frames = data.batches.longest_segment().frames
            rows = self.footprint.rows_within(trainer.device, frames, trainer.ranks_on_this_node)
            self._micro_batch_trial.footprint = self.footprint
        data.batches.share = RankShare.fitting(dataset.batch_size, rows, trainer.rank, trainer.ranks)
        return data

    def _batched_corpus(self) -> Corpus:
        return self.corpus

    @cached_property
    def footprint(self) -> Footprint:
        """The memory and disk that it takes."""
        ema = self.config.optim.ema
        average = None
        if ema.use and ema.decay is not None:
            is_apart = ema.device == "cpu" and self._trainer.device.type != "cpu"
            average = "cpu" if is_apart else "device"
        moments = state_bytes(self.config, self.model.trainable())
        return Footprint(self.model, moments, average, self._trainer.dtype, self._trainer.shards, self._bfloat16_base)

    @property
    def _bfloat16_base(self) -> bool:
        return bool(self.config.lora.rank) and self.config.lora.base_dtype == "bfloat16"

    @cached_property
    def solver(self) -> Solver:
        self._run_start.data_report = briefing.data_report(self.corpus)
        record = data_record(self._sources, self.corpus) | {"transform_code": code_of(self._augmentation.transforms)}
        clip_list = encode_clip_list(self.corpus, self._sources.folders, self._sources.cache)
        self._run_start.clip_list = (record["digest"], clip_list)
        provenance = {
            "config": self.config.as_dict(),
            "defaults": self._defaults,
            "data": record,
            "version": __version__,
            "folder": os.getcwd(),  # Where the config's relative paths start.
        }
        solver = Solver(self.model, self.datamodule, self._optimizer, self.folder, provenance, self._bfloat16_base)
        solver.replaced_state = self._best_state
        self.corpus.release()
        return solver

    def train(self) -> Run:
        """Train to the last step, on every device that the config names.

        Ctrl-C, SIGTERM and SIGUSR1 save a checkpoint first. They then reach the caller's own handler, so Ctrl-C raises
        KeyboardInterrupt. With no handler, they raise SystemExit with 128 plus the signal's number.
        """
        if self._has_trained:
            raise UserError("A job trains once. To go on, call audiotrain.train or audiotrain.build again.")
        with ExitStack() as stack:
            stack.enter_context(restore_global_state())
            stack.enter_context(sharing_cores())
            stack.enter_context(self.folder.locked() if self._trainer.rank == 0 else console.muted())
            stopped_by = self._train()
        if stopped_by:
            self._pass_on(stopped_by)
        return Run(self.folder.path, parts.plugins_of(self.config))

    def _train(self) -> int:
        """Returns the signal that stopped the run, or 0."""
        began = time.monotonic()
        _ = self.corpus  # Changed data is refused even where there is nothing left to do.
        if self._say_if_finished():
            return 0
        _ = self.model  # Before there are other ranks, so that a mistake is told once and a codec is fitted once.
        if self._trainer.rank == 0:
            self._check_disk()
        loggers = make_loggers(self.config, self.folder, self._run_id)
        orders = WorkerSpec(type(self), self.config, self.checkpoint, self._defaults, self._added_callbacks)
        with self._trainer.all_ranks(orders.run):
            self._has_trained = True
            tensorboard = self.config.logging.log_tensorboard
            stopped_by = self._trainer.fit(self.solver, self.checkpoint, self.step, tensorboard, loggers)

        saved = self.folder.checkpoint(self.solver.global_step)
        if stopped_by:
            console.info(f"Stopped by {signal.Signals(stopped_by).name} and saved {saved}. The same command continues.")
        else:
            if self.solver.global_step < self._trainer.last_step:
                console.info(f"Stopped early, at step {self.solver.global_step:,} of {self._trainer.last_step:,}.")
            console.info(f"Done in {console.format_duration(time.monotonic() - began)}. Saved {saved}")
            briefing.say_next_steps(self.config, self.folder, self.model, self._examples())
        return stopped_by

    def _check_disk(self) -> None:
        plan = disk_plan(self.config, self.footprint, self.folder, self.step, self._trainer.last_step)
        briefing.print_section("Disk", [plan.describe()])
        if self.config.checkpoint.check_disk:
            plan.check()

    def _run_id(self) -> str | None:
        """Only the first rank logs, and only it may write."""
        return self.folder.logger_id(renew=not self.step) if self._trainer.rank == 0 else None

    def _examples(self) -> list[Example]:
        """The prompts of the run's samples, and then one that it has trained on."""
        clip = self.corpus.part("train")[0]
        return [*self.datamodule.examples, Example(prompt_of(self.config, self.model, clip), clip)]

    def _say_if_finished(self) -> bool:
        if not self.checkpoint:
            return False
        patience = find_callback(self.callbacks, Patience)
        if self.step >= self._trainer.last_step:
            reason = f"is already at step {self.step:,}. To train further, raise optim.steps."
            briefing.say_nothing_to_do(self.checkpoint, reason, self._trained_model)
            return True
        if patience and not self._run_start.restarts_validation and patience.stopped_at(self.folder, self.step):
            reason = "is where the validation loss had stopped falling. To train further, raise optim.patience."
            briefing.say_nothing_to_do(self.checkpoint, reason, self._trained_model)
            return True
        return False

    @property
    def _trained_model(self) -> Path:
        """The run, unless `resume_from` names a checkpoint that lies elsewhere."""
        assert self.checkpoint
        return self.folder.path if self.folder.steps() else self.checkpoint

    def _pass_on(self, number: int) -> NoReturn:
        if self._trainer.rank:  # A launcher may kill every rank as soon as one fails, so only the first gives a code.
            raise SystemExit(0)
        handler = signal.getsignal(number)
        if callable(handler):
            handler(number, None)
        raise SystemExit(128 + number)


def make_callbacks(settings: Settings, added: Sequence[Any]) -> list[Any]:
    """Those of the config, and then the `added` objects."""
    configured = [
        make_schedule(settings) if name == "schedule" else targets.build(f"callbacks.{name}", node)
        for name, node in settings.callbacks.items()
        if node is not None
    ]
    return in_running_order([*configured, *added])


def make_loggers(settings: Settings, run: RunFolder, run_id: Callable[[], str | None]) -> list[Any]:
    """Each writes into the run folder, unless it is given another."""
    nodes = {name: {"save_dir": str(run.path)} | node for name, node in settings.loggers.items() if node}
    for node in nodes.values():
        is_wandb = str(node.get("_target_")).endswith(".WandbLogger")
        if is_wandb and not (node.keys() & {"id", "version"} or "WANDB_RUN_ID" in os.environ):
            node["id"] = run_id()  # With it, W&B carries on the run that it has.
    return targets.build_all("loggers", nodes)
