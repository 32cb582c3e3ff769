"""The checks in their order. Each ends in a finding, and one that the rest depend on ends the examination."""

import gc
import io
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import cast

import numpy as np
import torch

from audiotrain.checkpoints.folder import RunFolder
from audiotrain.checkpoints.loading import load
from audiotrain.commands.check import Overrides
from audiotrain.commands.doctor import estimates, machine, trial
from audiotrain.commands.doctor.failures import failure
from audiotrain.commands.doctor.fast_paths import NO_FIX, fast_paths
from audiotrain.commands.doctor.findings import Diagnosis, Estimate, Finding
from audiotrain.commands.doctor.raw_recordings import Excerpt, labelled_excerpt
from audiotrain.commands.doctor.round_trip import round_trip
from audiotrain.commands.doctor.trial import LAST_STEP, SAMPLE_SECONDS, SAVED_STEP, Outcome, Trial, TrialJob
from audiotrain.config.overrides import Override, as_overrides
from audiotrain.config.request import Request
from audiotrain.corpus import summary
from audiotrain.corpus.addresses import public_addresses
from audiotrain.corpus.load import DEMO
from audiotrain.models.base import AudioLM
from audiotrain.nn.conditioners import Prompt
from audiotrain.training.build import as_minutes, job_for
from audiotrain.training.disk import DiskPlan, disk_plan, nearest_existing
from audiotrain.training.global_state import restore_global_state
from audiotrain.training.host import cluster_shape
from audiotrain.training.job import make_loggers
from audiotrain.training.parts import plugins_of
from audiotrain.training.raw_sources import check_may_label, unlabelled_sources
from audiotrain.training.sources import Sources
from audiotrain.utils import console
from audiotrain.utils.devices import unused_gpu
from audiotrain.utils.errors import UserError, listing
from audiotrain.utils.files import StrPath, writing

RESUMED_LOSS_TOLERANCE = {"cpu": 1e-5, "gpu": 2e-2}  # In nats. A GPU's kernels add in another order each time.
SURVIVED = "training goes on"  # In the note of an error that a run outlives.
SURVIVED_FIX = "Run again with AUDIOTRAIN_TRACEBACKS=FILE to see where that arose, and mend it there."
MEMORY_MARGIN = 1.2  # A heap goes on growing after a trial's few steps, and whole samples are longer.
COMPILER_FIX = "Install a C++ compiler and Python's headers, or leave out compile=true."


def doctor(
    solver: str | None = None,
    dset: StrPath | Sequence[StrPath] | None = None,
    overrides: Overrides = None,
    *,
    config_dir: StrPath | None = None,
    config_name: str | None = None,
    on_finding: Callable[[Finding], None] | None = None,
) -> Diagnosis:
    """Try the job that `train` would run with these arguments, and estimate it. No run is made or changed.

    With no data it takes the demo's, and with no solver either, `musicgen/mini`. What fails is reported, not raised.
    """
    examination = _Examination(on_finding)
    with restore_global_state(), suppress(_CannotGoOn):
        examination.run(as_overrides(solver, dset, overrides), config_dir, config_name)
    return examination.diagnosis


class _CannotGoOn(Exception):
    pass


class _Examination:
    def __init__(self, on_finding: Callable[[Finding], None] | None) -> None:
        self.diagnosis = Diagnosis(machine.versions(), machine.devices())
        self._on_finding = on_finding
        self._notes_seen = {unused_gpu()}  # The devices' finding says it.
        self._memory = estimates.PeakMemory()
        self._excerpt: Excerpt | None = None

    def run(self, overrides: list[str], config_dir: StrPath | None, config_name: str | None) -> None:
        self._add(machine.describe_versions(self.diagnosis.versions))
        with ExitStack() as stack:
            with self._checking("settings"):
                request = _request(overrides, config_dir, config_name)
                # Beside the real run, so that its disk is the one that is tried.
                parent = nearest_existing(Path(request.settings.run_dir).expanduser().absolute().parent)
                with writing(parent):
                    scratch = tempfile.TemporaryDirectory(prefix=".audiotrain-doctor-", dir=parent)
                folder = Path(stack.enter_context(scratch))
            is_chosen = request.settings.trainer.get("accelerator", "auto") != "auto"
            self._add(machine.describe_devices(self.diagnosis.devices, is_chosen))
            self._examine(self._with_transcripts(request, folder), folder)

    def _examine(self, request: Request, folder: Path) -> None:
        real = self._read_data(request, folder)
        steps = Trial(request, real, folder)
        with self._memory.watching():
            job, disk = self._make_model(steps, real)
            with self._checking("codec") as findings:
                encoding = estimates.encoding_to_do(job)
                clips = job.corpus.part("valid") or job.corpus.part("train")
                findings.append(round_trip(job.model.codec, clips[0], job.trainer.device))
            first = self._train(job)
        gpu_memory = torch.cuda.max_memory_reserved(job.trainer.device) if job.trainer.device.type == "cuda" else None
        prompt = job.datamodule.examples[0].prompt if job.datamodule.examples else Prompt()
        del job
        resumed = self._resume(steps, real, first)
        self._estimate(real, first, resumed, encoding, disk, gpu_memory)

        model = self._generate(steps.run_dir, real, prompt)
        if real.trainer.device.type == "cuda":
            torch.set_float32_matmul_precision("high")  # As in training.
        for path in fast_paths(model, prompt, getattr(torch, real.trainer.dtype), real.config.compile):
            with suppress(_CannotGoOn), self._checking(path.name, path.fix) as findings:
                findings.append(path.check())

    def _with_transcripts(self, request: Request, folder: Path) -> Request:
        """The request itself, unless its recordings would be labelled first."""
        with self._checking("data"):
            data = Sources(request.settings)
            sources = unlabelled_sources(data)
            run = RunFolder(Path(request.settings.run_dir).expanduser())
            for source, labels in sources.items():
                check_may_label(data, source, labels, run.find_resume(None))
        if not sources:
            return request
        with self._checking("labelling") as findings:
            self._excerpt = excerpt = labelled_excerpt(request.settings, sources, folder)
            detail = (
                f"{console.span(excerpt.all_seconds)} are to be cut and transcribed, so the job is tried on an excerpt"
            )
            detail += f" of {console.span(excerpt.seconds)}\nthe estimate leaves out fitting the codec and aligning"
            findings.append(Finding("labelling", "ok", detail))
        overrides = {
            "datasource.train": excerpt.table,
            "datasource.minutes": request.settings.datasource.minutes or as_minutes(excerpt.all_seconds),
            "cache.path": folder / "cache",
            "run_dir": folder / "new" if run.steps() else run.path,  # An excerpt continues no run.
        }
        return request.changed(overrides)

    def _read_data(self, request: Request, folder: Path) -> TrialJob:
        with self._checking("settings") as findings:
            real = cast(TrialJob, job_for(request, job_class=TrialJob))
            make_loggers(real.config, RunFolder(folder), lambda: None)  # The trial has none. Making one starts nothing.
            steps = f"from step {real.step:,} to {real.trainer.last_step:,}"
            findings.append(Finding("settings", "ok", f"the run {request.settings.run_dir} would go {steps}"))
        with self._checking("data") as findings:
            corpus = real.corpus
            paths = [
                "the demo" if path == DEMO else public_addresses(path) for path in real.config.datasource.paths("train")
            ]
            source = "the excerpt" if self._excerpt else listing(paths)
            detail = f"{summary.size(corpus.part('train'))} to train on, from {source}"
            dropped = sum(problem.dropped for problem in corpus.problems)
            if dropped and not self._excerpt:
                fix = "`python -m audiotrain check` with the same data lists them, and what to do."
                findings.append(Finding("data", "warning", f"{detail}; {dropped:,} left out", fix))
            else:
                findings.append(Finding("data", "ok", detail))
        return real

    def _make_model(self, steps: Trial, real: TrialJob) -> tuple[TrialJob, DiskPlan]:
        with self._checking("model") as findings:
            job = steps.start()
            weights = sum(weight.numel() for weight in job.model.trainable().values())
            detail = f"{weights:,} trainable weights over the {job.model.codec.kind} codec, on {job.trainer.describe()}"
            findings.append(Finding("model", "ok", detail))
        plan = disk_plan(real.config, job.footprint, real.folder, real.step, real.trainer.last_step)
        with suppress(_CannotGoOn), self._checking("disk") as findings:
            if real.config.checkpoint.check_disk:
                plan.check()
            findings.append(Finding("disk", "ok", plan.describe()))
        if plan.free < 2 * plan.checkpoint and not self.diagnosis.ok:  # The trial saves two.
            raise _CannotGoOn
        return job, plan

    def _train(self, job: TrialJob) -> Outcome:
        with self._checking("training", COMPILER_FIX if job.config.compile else NO_FIX) as findings:
            outcome = trial.train(job)
            losses = [row.get("train/ce", math.nan) for row in outcome.rows.values()]
            if not all(map(math.isfinite, losses)):
                raise UserError("A loss is not finite. Try autocast=false, or a lower optim.lr.")
            rows = console.count(job.datamodule.batches.rows, "segment")
            found = ", as auto chose" if job.config.dataset.micro_batch_size == "auto" else ""
            detail = f"{LAST_STEP} steps with {rows} at once{found}; the loss is {losses[0]:.3f}, then {losses[-1]:.3f}"
            findings.append(Finding("training", "ok", detail))
        return outcome

    def _resume(self, steps: Trial, real: TrialJob, first: Outcome) -> Outcome:
        gc.collect()  # Or two models would be held at once.
        with self._checking("saving and resuming") as findings:
            resumed = trial.train(steps.resume())
            before, after = (outcome.rows[LAST_STEP].get("train/ce", math.nan) for outcome in (first, resumed))
            tolerance = RESUMED_LOSS_TOLERANCE["cpu" if real.trainer.device.type == "cpu" else "gpu"]
            detail = f"from step {SAVED_STEP}, step {LAST_STEP} has a loss of {after:.5f}, and unbroken {before:.5f}"
            if abs(after - before) <= tolerance:
                findings.append(Finding("saving and resuming", "ok", detail))
            else:
                fix = "A plug-in or callback of yours may keep state that it does not save. Try without it."
                findings.append(Finding("saving and resuming", "failed", detail, fix))
        return resumed

    def _generate(self, run_dir: Path, real: TrialJob, prompt: Prompt) -> AudioLM:
        gc.collect()
        with self._checking("generating") as findings:
            model = load(run_dir, device=str(real.trainer.device), plugins=plugins_of(real.config))
            began = time.perf_counter()
            sound = model.to_audio(model.sample_previews([prompt], SAMPLE_SECONDS, seed=0)[0])
            if not np.isfinite(sound).all():
                raise UserError("The codec decodes to numbers that are not finite. Check its weights.")
            made = console.span(sound.shape[-1] / model.sample_rate)
            findings.append(Finding("generating", "ok", f"{made} of sound in {time.perf_counter() - began:.2f} s"))
        return model

    def _estimate(
        self,
        real: TrialJob,
        first: Outcome,
        resumed: Outcome,
        encoding: estimates.Encoding,
        disk: DiskPlan,
        gpu_memory: int | None,
    ) -> None:
        if not estimates.steps_left(real):
            detail = f"{real.folder.path} has had all its {real.step:,} steps"
            self._add(Finding("estimate", "warning", detail, "Raise optim.steps, or set run_dir to a new folder."))
        if "time/step" not in first.rows[LAST_STEP]:
            self._add(Finding("estimate", "warning", "steps are not timed", "Leave callbacks.timing as it is."))
            return
        scale = self._excerpt.scale if self._excerpt else 1
        parts = {"labelling": scale * self._excerpt.labelling_seconds} if self._excerpt else {}
        parts |= {"encoding": scale * encoding.seconds} | estimates.seconds_by_part(real, first, resumed)
        cache_bytes = round(scale * encoding.bytes)
        every_minutes = real.config.checkpoint.every_minutes
        saves_by_the_clock = every_minutes and parts["steps"] > 60 * every_minutes
        checkpoints_bytes = disk.at_most if saves_by_the_clock else disk.by_steps
        self.diagnosis.estimate = Estimate(
            steps=estimates.steps_left(real),
            seconds_per_step=estimates.step_seconds(real, first),
            seconds_by_part=parts,
            memory_bytes=round(MEMORY_MARGIN * self._memory.bytes),
            gpu_memory_bytes=gpu_memory,
            checkpoint_bytes=disk.checkpoint,
            cache_bytes=cache_bytes,
            disk_bytes=checkpoints_bytes + cache_bytes,
        )

    @contextmanager
    def _checking(self, name: str, fix: str = NO_FIX) -> Iterator[list[Finding]]:
        """Yields a list for findings. An error becomes one too, with `fix` unless it has its own, and so do notes."""
        findings: list[Finding] = []
        has_raised = False
        # Training's own lines are dropped. Progress, such as a download's, goes to standard error and is seen.
        with redirect_stdout(io.StringIO()), console.collect_warnings() as notes:
            try:
                yield findings
            except Exception as error:
                findings.append(failure(name, error, fix))
                has_raised = True
        for finding in findings:
            self._add(finding)
        for note in notes:
            if note in self._notes_seen:
                continue
            self._notes_seen.add(note)
            if SURVIVED in note:
                self._add(Finding("samples and logs", "failed", note, SURVIVED_FIX))
            else:
                self._add(Finding(name, "warning", note))
        if has_raised:
            raise _CannotGoOn

    def _add(self, finding: Finding) -> None:
        self.diagnosis.checks.append(finding)
        if self._on_finding:
            self._on_finding(finding)


def _request(overrides: list[str], config_dir: StrPath | None, config_name: str | None) -> Request:
    if cluster_shape():
        raise UserError("Each of a launcher's processes would make a trial of its own. Run doctor as a single task.")
    request = Request(overrides, config_dir, config_name)
    if request.settings.datasource.train:
        return request
    names_a_solver = config_name or any(Override.parse(override).key == "solver" for override in overrides)
    defaults = ["dset=demo"] if names_a_solver else ["solver=musicgen/mini", "dset=demo"]
    return Request([*defaults, *overrides], config_dir, config_name)
