"""`doctor`: the checks in their order, and what they report.

Each check ends in a `Finding`. An error in a check that later ones depend on ends the examination.
"""

import gc
import io
import math
import platform
import re
import sysconfig
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from types import FrameType
from typing import Any, Literal

import numpy as np
import torch

from audiotrain import __version__
from audiotrain.checkpoints.folder import RunFolder
from audiotrain.checkpoints.loading import load, load_codec
from audiotrain.codec.base import Codec
from audiotrain.commands.doctor import trial
from audiotrain.commands.doctor.fast_paths import NO_FIX, FastPath, fast_paths
from audiotrain.commands.doctor.trial import LAST_STEP, SAVED_STEP, Encoding, Excerpt, Outcome, build_trial
from audiotrain.config.compose import Composition
from audiotrain.config.keys import targets_in
from audiotrain.config.overrides import Override, Overrides, as_overrides
from audiotrain.corpus import summary
from audiotrain.corpus.addresses import public_addresses
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.load import DEMO
from audiotrain.metrics import fidelity
from audiotrain.models.base import AudioLM
from audiotrain.nn.conditioners import Prompt
from audiotrain.training.build import Job, plan_job
from audiotrain.training.footprint import SAVING_MEMORY, DiskPlan, memory_of, nearest_existing
from audiotrain.training.host import cluster_shape, restore_global_state
from audiotrain.training.parts import plugins_of
from audiotrain.training.ranks import RANK_DIED
from audiotrain.training.raw_sources import check_may_label, unlabelled_sources
from audiotrain.training.sources import Sources
from audiotrain.training.trainer import make_loggers
from audiotrain.utils import console, registry
from audiotrain.utils.console import format_duration
from audiotrain.utils.cores import usable_cores
from audiotrain.utils.devices import APPLE_GPU, has_cuda, is_out_of_memory, unused_gpu
from audiotrain.utils.errors import UserError, first_line, listing, printable
from audiotrain.utils.files import StrPath, writing

Status = Literal["ok", "warning", "failed"]
STATUS_WIDTH = 9
NAME_WIDTH = 22
RESUMED_LOSS_TOLERANCE = {"cpu": 1e-5, "gpu": 2e-2}  # GPU kernels are not deterministic.
SURVIVED = "training goes on"  # Ends `console.log_errors`' warning about an error that did not stop training.
SURVIVED_FIX = "Run again with AUDIOTRAIN_TRACEBACKS=FILE to get its traceback, and fix the error there."
MEMORY_MARGIN = 1.2  # The heap keeps growing after the trial's few steps, and real samples are longer.
COMPILER_FIX = "Install a C++ compiler and Python's headers, or leave out compile=true."
LIBRARIES = ("torch", "lightning", "transformers", "hydra-core")
ROUND_TRIP_SECONDS = 10
END_OF_A_SENTENCE = re.compile(r"(?<=\.)\s(?![^(]*\))")  # Outside any brackets.
FRAMEWORKS = ("audiotrain", "torch", "lightning")  # A `_target_` may name these, but they are not the user's code.
LIBRARY_FOLDERS = ("stdlib", "purelib", "platlib")


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    name: str
    status: Status
    detail: str
    fix: str = ""
    traceback: str = ""  # Only for an unexpected exception.

    def __str__(self) -> str:
        status = "FAILED" if self.status == "failed" else self.status
        parts = [*self.detail.splitlines(), *self.fix.splitlines()]
        below = "\n" + " " * (STATUS_WIDTH + NAME_WIDTH)
        return f"{status:{STATUS_WIDTH}}{self.name:{NAME_WIDTH}}{below.join(map(printable, parts))}"


@dataclass(frozen=True)
class Estimate:
    """The time, memory and disk that the rest of the job will need."""

    steps: int
    seconds_per_step: float
    seconds_by_part: dict[str, float]
    memory_bytes: int  # For each process: the first rank's peak in the trial, plus a margin.
    gpu_memory_bytes: int | None
    checkpoint_bytes: int
    cache_bytes: int
    disk_bytes: int  # An upper bound for the checkpoints, plus the cache.

    @property
    def seconds(self) -> float:
        return sum(self.seconds_by_part.values())

    def __str__(self) -> str:
        parts = [f"{name} {format_duration(part)}" for name, part in self.seconds_by_part.items() if part >= 0.05]
        memory = f"about {console.size(self.memory_bytes)} for each process"
        if self.gpu_memory_bytes is not None:
            memory = f"{console.size(self.gpu_memory_bytes)} on each GPU, and {memory}"
        steps = f"{console.count(self.steps, 'step')} of {self.seconds_per_step:.3g} s"
        disk = f"{console.size(self.checkpoint_bytes)} a checkpoint, and {console.size(self.cache_bytes)} of cache"
        rows = {
            "Time": f"about {format_duration(self.seconds)}, for {steps}",
            "": ", ".join(parts),
            "Memory": memory,
            "Disk": f"up to {console.size(self.disk_bytes)}: {disk}",
        }
        return "\n".join(f"{title:{STATUS_WIDTH}}{text}" for title, text in rows.items() if text)


@dataclass
class Diagnosis:
    """What `audiotrain.doctor` returns. `estimate` is None unless the job could be tried."""

    versions: dict[str, str]
    devices: list[dict[str, Any]]
    checks: list[Finding] = field(default_factory=list)
    estimate: Estimate | None = None

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.checks if finding.status == "failed"]

    @property
    def ok(self) -> bool:
        return not self.failures

    def as_json(self) -> dict[str, Any]:
        content = {"ok": self.ok, **asdict(self)}
        if self.estimate:
            content["estimate"]["seconds"] = self.estimate.seconds
        return content

    def __str__(self) -> str:
        return "\n".join(map(str, [*self.checks, *filter(None, [self.estimate])]))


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

    The dataset defaults to the demo, and the solver then to `musicgen/mini`. Failures are reported, not raised.
    `on_finding` is called with the result of each check as soon as it is known.
    """
    examination = _Examination(on_finding)
    with restore_global_state(), suppress(_CannotContinue):
        examination.run(as_overrides(solver, dset, overrides), config_dir, config_name)
    return examination.diagnosis


class _CannotContinue(Exception):
    """A check has raised an error, which is already recorded as a finding."""


class _Examination:
    def __init__(self, on_finding: Callable[[Finding], None] | None) -> None:
        self.diagnosis = Diagnosis(_versions(), _devices())
        self._on_finding = on_finding
        self._warnings_seen = {unused_gpu()}  # The devices check reports this.
        self._memory = trial.PeakMemory()
        self._excerpt: Excerpt | None = None
        self._user_packages: set[str] = set()

    def run(self, overrides: list[str], config_dir: StrPath | None, config_name: str | None) -> None:
        versions = ", ".join(f"{name} {version}" for name, version in self.diagnosis.versions.items())
        self._add(Finding("versions", "ok", versions))
        with ExitStack() as stack:
            with self._checking("settings"):
                composition = _composition(overrides, config_dir, config_name)
                self._user_packages = {_package_of(path) for _, path in targets_in(composition.settings.as_dict())}
                # Next to the real run folder, so that the trial uses the same disk.
                parent = nearest_existing(Path(composition.settings.run_dir).expanduser().absolute().parent)
                with writing(parent):
                    scratch = tempfile.TemporaryDirectory(prefix=".audiotrain-doctor-", dir=parent)
                folder = Path(stack.enter_context(scratch))
            is_chosen = composition.settings.trainer.get("accelerator", "auto") != "auto"
            self._add(_describe_devices(self.diagnosis.devices, is_chosen))
            self._examine(self._with_transcripts(composition, folder), folder)

    def _examine(self, composition: Composition, folder: Path) -> None:
        real = self._read_data(composition, folder)
        run_dir = folder / "run"
        with self._memory.watching():
            job, disk = self._make_model(composition, real, run_dir)
            with self._checking("codec") as findings:
                encoding = trial.encoding_to_do(job)
                clips = job.corpus.part("valid") or job.corpus.part("train")
                if job.solver.token_codec:
                    findings.append(_codec_round_trip(job.solver.token_codec.to(job.trainer.device), clips[0]))
            first = self._train(job)
        gpu_memory = torch.cuda.max_memory_reserved(job.trainer.device) if job.trainer.device.type == "cuda" else None
        prompt = job.datamodule.examples[0].prompt if job.datamodule.examples else Prompt()
        generates, trains_codec = job.solver.language_model is not None, job.solver.trained_codec is not None
        dtype = getattr(torch, job.trainer.dtype)
        del job
        resumed = self._resume(composition, real, run_dir, first)
        self._estimate(real, first, resumed, encoding, disk, gpu_memory)
        if trains_codec:
            gc.collect()
            with self._checking("round trip") as findings:
                codec = load_codec(run_dir, step="last", plugins=plugins_of(real.config)).to(real.trainer.device)
                findings.append(_codec_round_trip(codec, clips[0], is_frozen=False))
        if not generates:
            return

        model = self._generate(run_dir, real, prompt)
        if real.trainer.device.type == "cuda":
            torch.set_float32_matmul_precision("high")  # As in training.
        for path in fast_paths(model, prompt, dtype, real.config.compile):
            with suppress(_CannotContinue), self._checking(path.name, path.fix) as findings:
                findings.append(_compare(path))

    def _with_transcripts(self, composition: Composition, folder: Path) -> Composition:
        """If training would transcribe the recordings first, do that for an excerpt, and return the config for it."""
        with self._checking("data"):
            data = Sources(composition.settings)
            sources = unlabelled_sources(data)
            run = RunFolder(Path(composition.settings.run_dir).expanduser())
            for source, labels in sources.items():
                check_may_label(data, source, labels, run.find_resume(None))
        if not sources:
            return composition
        with self._checking("labelling") as findings:
            self._excerpt = excerpt = trial.labelled_excerpt(composition.settings, sources, folder)
            total, tried = map(format_duration, (excerpt.all_seconds, excerpt.seconds))
            detail = f"{total} need to be cut and transcribed, so the job is tried on an excerpt of {tried}\n"
            detail += "the estimate leaves out fitting the codec and aligning"
            findings.append(Finding("labelling", "ok", detail))
        if composition.settings.datasource.minutes is None:
            composition = composition.for_audio(excerpt.all_seconds)
        overrides = {
            "datasource.train": excerpt.table,
            "cache.path": folder / "cache",
            "run_dir": folder / "new" if run.steps() else run.path,  # An excerpt cannot resume an existing run.
        }
        return composition.with_values(overrides)

    def _read_data(self, composition: Composition, folder: Path) -> Job:
        with self._checking("settings") as findings:
            real = plan_job(composition, trial_clips=trial.trial_clips)
            make_loggers(real.config, RunFolder(folder), step=0, is_rank_zero=False)  # Only to check their settings.
            steps = f"from step {real.step:,} to {real.trainer.max_steps:,}"
            findings.append(Finding("settings", "ok", f"the run {composition.settings.run_dir} would go {steps}"))
        with self._checking("data") as findings:
            real.check_data()
            corpus = real.corpus
            paths = [
                "the demo" if path == DEMO else public_addresses(path) for path in real.config.datasource.paths("train")
            ]
            source = "the excerpt" if self._excerpt else listing(paths)
            detail = f"{summary.size(corpus.part('train'))} to train on, from {source}"
            dropped = sum(problem.dropped for problem in corpus.problems)
            if dropped and not self._excerpt:
                fix = "`python -m audiotrain check` on the same data lists them, with a fix for each."
                findings.append(Finding("data", "warning", f"{detail}; {dropped:,} left out", fix))
            else:
                findings.append(Finding("data", "ok", detail))
        return real

    def _make_model(self, composition: Composition, real: Job, run_dir: Path) -> tuple[Job, DiskPlan]:
        with self._checking("model") as findings:
            job = build_trial(composition, real, run_dir)
            weights = sum(weight.numel() for weight in job.solver.trainable().values())
            tokens = f"the {job.solver.token_codec.kind} codec" if job.solver.token_codec else "raw audio"
            detail = f"{weights:,} trainable weights over {tokens}, on {job.trainer.describe()}"
            findings.append(Finding("model", "ok", detail))
        plan = real.plan_disk(job.footprint)
        with suppress(_CannotContinue), self._checking("disk") as findings:
            if real.config.checkpoint.check_disk:
                plan.check()
            findings.append(Finding("disk", "ok", plan.describe()))
        if plan.free < 2 * plan.checkpoint and not self.diagnosis.ok:  # The trial itself saves two checkpoints.
            raise _CannotContinue
        return job, plan

    def _train(self, job: Job) -> Outcome:
        with self._checking("training", COMPILER_FIX if job.config.compile else NO_FIX) as findings:
            outcome = trial.train(job)
            losses = [outcome.loss(step) for step in outcome.rows]
            if not all(map(math.isfinite, losses)):
                raise UserError("A loss is not finite. Try autocast=false, or a lower optim.lr.")
            rows = console.count(job.datamodule.batches.rows, "segment")
            found = ", as auto chose" if job.config.dataset.micro_batch_size == "auto" else ""
            detail = f"{LAST_STEP} steps with {rows} at once{found}; the loss is {losses[0]:.3f}, then {losses[-1]:.3f}"
            findings.append(Finding("training", "ok", detail))
        return outcome

    def _resume(self, composition: Composition, real: Job, run_dir: Path, first: Outcome) -> Outcome:
        gc.collect()  # Otherwise two models would be in memory at once.
        with self._checking("saving and resuming") as findings:
            resumed = trial.train(build_trial(composition, real, run_dir, resumes=True))
            before, after = first.loss(LAST_STEP), resumed.loss(LAST_STEP)
            tolerance = RESUMED_LOSS_TOLERANCE["cpu" if real.trainer.device.type == "cpu" else "gpu"]
            detail = f"from step {SAVED_STEP}, step {LAST_STEP} has a loss of {after:.5f}; without a stop, {before:.5f}"
            if abs(after - before) <= tolerance:
                findings.append(Finding("saving and resuming", "ok", detail))
            else:
                fix = "One of your own classes or callbacks may keep state that it does not save. Try without it."
                findings.append(Finding("saving and resuming", "failed", detail, fix))
        return resumed

    def _generate(self, run_dir: Path, real: Job, prompt: Prompt) -> AudioLM:
        gc.collect()
        with self._checking("generating") as findings:
            model = load(run_dir, device=str(real.trainer.device), plugins=plugins_of(real.config))
            began = time.perf_counter()
            sound = model.to_audio(model.sample_previews([prompt], trial.SAMPLE_SECONDS, seed=0)[0])
            if not np.isfinite(sound).all():
                raise UserError("The codec decodes to numbers that are not finite. Check its weights.")
            made = format_duration(sound.shape[-1] / model.sample_rate)
            findings.append(Finding("generating", "ok", f"{made} of sound in {time.perf_counter() - began:.2f} s"))
        return model

    def _estimate(
        self, real: Job, first: Outcome, resumed: Outcome, encoding: Encoding, disk: DiskPlan, gpu_memory: int | None
    ) -> None:
        if not trial.steps_left(real):
            detail = f"{real.folder.path} has had all its {real.step:,} steps"
            self._add(Finding("estimate", "warning", detail, "Raise optim.steps, or set run_dir to a new folder."))
        if "time/step" not in first.rows[LAST_STEP]:
            self._add(Finding("estimate", "warning", "steps are not timed", "Leave callbacks.timing as it is."))
            return
        scale = self._excerpt.scale if self._excerpt else 1
        parts = {"labelling": scale * self._excerpt.labelling_seconds} if self._excerpt else {}
        parts |= {"encoding": scale * encoding.seconds} | trial.seconds_by_part(real, first, resumed)
        cache_bytes = round(scale * encoding.bytes)
        every_minutes = real.config.checkpoint.every_minutes
        saves_by_the_clock = every_minutes and parts["steps"] > 60 * every_minutes
        checkpoints_bytes = disk.at_most if saves_by_the_clock else disk.by_steps
        self.diagnosis.estimate = Estimate(
            steps=trial.steps_left(real),
            seconds_per_step=trial.step_seconds(real, first),
            seconds_by_part=parts,
            memory_bytes=round(MEMORY_MARGIN * self._memory.bytes),
            gpu_memory_bytes=gpu_memory,
            checkpoint_bytes=disk.checkpoint,
            cache_bytes=cache_bytes,
            disk_bytes=checkpoints_bytes + cache_bytes,
        )

    @contextmanager
    def _checking(self, name: str, fix: str = NO_FIX) -> Iterator[list[Finding]]:
        """Yield a list to append findings to. Warnings and any error in the block also become findings."""
        findings: list[Finding] = []
        has_raised = False
        # Training's own output is dropped. Progress bars go to standard error, so they still show.
        with redirect_stdout(io.StringIO()), console.collect_warnings() as notes:
            try:
                yield findings
            except Exception as error:
                findings.append(_failure(name, error, fix, self._user_packages))
                has_raised = True
        for finding in findings:
            self._add(finding)
        for note in notes:
            if note in self._warnings_seen:
                continue
            self._warnings_seen.add(note)
            if SURVIVED in note:
                self._add(Finding("samples and logs", "failed", note, SURVIVED_FIX))
            else:
                self._add(Finding(name, "warning", note))
        if has_raised:
            raise _CannotContinue

    def _add(self, finding: Finding) -> None:
        self.diagnosis.checks.append(finding)
        if self._on_finding:
            self._on_finding(finding)


def _composition(overrides: list[str], config_dir: StrPath | None, config_name: str | None) -> Composition:
    if cluster_shape():
        raise UserError("Each of a launcher's processes would make a trial of its own. Run doctor as a single task.")
    composition = Composition(overrides, config_dir, config_name)
    if composition.settings.datasource.train:
        return composition
    names_a_solver = config_name or any(Override.parse(override).key == "solver" for override in overrides)
    defaults = ["dset=demo"] if names_a_solver else ["solver=musicgen/mini", "dset=demo"]
    return Composition([*defaults, *overrides], config_dir, config_name)


def _versions() -> dict[str, str]:
    found = {"audiotrain": __version__, "python": platform.python_version()}
    found |= {name: metadata.version(name) for name in LIBRARIES}
    if torch.version.cuda:
        found["cuda"] = torch.version.cuda
    return found | {"system": f"{platform.system()} {platform.machine()}"}


def _devices() -> list[dict[str, Any]]:
    """The CPU, and then each GPU that torch can use."""
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    cpu = {"device": "cpu", "name": name, "memory_bytes": memory_of(torch.device("cpu")), "cores": usable_cores()}
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count() if has_cuda() else 0)]
    return [cpu] + [
        {"device": str(gpu), "name": torch.cuda.get_device_name(gpu), "memory_bytes": memory_of(gpu)} for gpu in gpus
    ]


def _describe_devices(found: list[dict[str, Any]], is_chosen: bool) -> Finding:
    """An unused GPU is a failure, unless the user has chosen the device."""
    lines = [f"{one['device']}: {one['name']}, {console.size(one['memory_bytes'])}" for one in found]
    lines[0] += f", {console.count(found[0]['cores'], 'core')}"
    if len(found) == 1:
        lines[0] += ", and no GPU"
    reason = None if is_chosen else unused_gpu()
    if not reason:
        return Finding("devices", "ok", "\n".join(lines))
    fix = f"{reason[0].upper()}{reason[1:]}"
    if reason == APPLE_GPU:
        return Finding("devices", "warning", "\n".join(lines), fix)
    return Finding("devices", "failed", "\n".join(lines), f"{fix} To use the CPU, give trainer.accelerator=cpu.")


def _codec_round_trip(codec: Codec, clip: Clip, is_frozen: bool = True) -> Finding:
    """Encode and decode the start of a clip. A poor result is only a warning, since the codec is the user's choice.

    A codec that the trial has trained for a few steps is not expected to be any good yet.
    """
    sound = clip.read(fidelity.RATE, samples=round(min(clip.duration, ROUND_TRIP_SECONDS) * fidelity.RATE))
    tokens, restored = fidelity.round_trip(codec, sound)
    used = max(len(stream.unique()) for stream in tokens)
    distance = fidelity.stft_distance(sound, restored)
    detail = (
        f"{codec.bit_rate / 1000:.3g} kbit/s; {tokens.shape[1]:,} frames of one clip use up to {used} of "
        f"{codec.codebook_size} codes, and decode with an STFT distance of {distance:.2f}"
    )
    if not is_frozen:
        return Finding("round trip", "ok", f"the checkpoint of step {codec.origin['step']} loads as a codec\n{detail}")
    if codec.kind not in registry.BUILT_IN["codec"]:
        detail += "\nthe cache does not see edits to its code: after one, run `python -m audiotrain cache clear`"
    if (used == 1 or fidelity.is_silent(restored)) and not fidelity.is_silent(sound):
        return Finding("codec", "warning", detail, "The codec outputs one code or silence. Check its weights.")
    return Finding("codec", "ok", detail)


def _compare(path: FastPath) -> Finding:
    error = path.relative_error()
    if error <= path.tolerance:
        return Finding(path.name, "ok", f"within {error:.0e} of the plain version")
    detail = f"differs from the plain version by {error:.1e}, and rounding explains only {path.tolerance:.0e}"
    return Finding(path.name, "failed", detail, path.fix)


def _failure(name: str, error: Exception, fix: str, user_packages: set[str]) -> Finding:
    """Turn an error into a finding. `fix` applies unless the error has its own, or arose in the user's code."""
    location = _location_in_user_code(error, user_packages)
    if isinstance(error, UserError):  # Its first sentence is the cause, and the rest is the fix.
        cause, *advice = END_OF_A_SENTENCE.split(str(error), maxsplit=1)
        fix = " ".join([*advice, *filter(None, [location])])
        return Finding(name, "failed", cause, fix or "Fix that, and run doctor again.")
    if is_out_of_memory(error):
        fix = SAVING_MEMORY
    elif str(error) == RANK_DIED:
        fix = "Fix the error that it printed above, or try trainer.devices=1."
    elif location:
        fix = location
    cause = f"{type(error).__name__}: {first_line(error)}"
    return Finding(name, "failed", cause, fix, "".join(traceback.format_exception(error)))


def _location_in_user_code(error: BaseException, user_packages: set[str]) -> str | None:
    """A sentence that names the user's innermost line in the traceback of an error, or of what caused it."""
    deeper = _location_in_user_code(error.__cause__, user_packages) if error.__cause__ else None
    frames = [found for found in traceback.walk_tb(error.__traceback__) if _is_user_code(found[0], user_packages)]
    if deeper or not frames:
        return deeper
    frame, line = frames[-1]
    return f"Fix {frame.f_code.co_qualname}, at line {line} of {frame.f_code.co_filename}."


def _is_user_code(frame: FrameType, user_packages: set[str]) -> bool:
    """Whether a frame belongs to a package that the config names, to a plug-in, or to code that is not installed."""
    package = _package_of(frame.f_globals.get("__name__", ""))
    if package in FRAMEWORKS:
        return False
    plug_ins = {_package_of(cls.__module__) for classes in registry.REGISTERED.values() for cls in classes.values()}
    if package in plug_ins | user_packages:
        return True
    path = Path(frame.f_code.co_filename)
    return path.is_file() and not any(path.is_relative_to(sysconfig.get_path(name)) for name in LIBRARY_FOLDERS)


def _package_of(module: str) -> str:
    return module.partition(".")[0]
