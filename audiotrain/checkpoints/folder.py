"""A run's folder: its layout, lock, metrics, checkpoints and samples, and the checkpoint that training resumes from.

`RunFolder` is what the rest of the package uses. `Run` is the small, read-only view of it in the public API.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import yaml
from filelock import FileLock, Timeout

import audiotrain
from audiotrain import audio
from audiotrain.checkpoints import history
from audiotrain.checkpoints.clip_lists import CLIP_LISTS, clip_list_path
from audiotrain.checkpoints.history import METRICS_FILE, Record, step_name, step_of
from audiotrain.checkpoints.reading import (
    CHECKPOINTS,
    RUN_CONFIG_FILE,
    Checkpoint,
    CheckpointChoice,
    checkpoints_in,
    choose_step,
    newest_checkpoint,
    parse_which,
    select_checkpoint,
)
from audiotrain.corpus.addresses import public_addresses
from audiotrain.utils import console, files
from audiotrain.utils.destinations import AUDIO_COMMENT, RUN_FOLDERS, RUN_MARK, check_mounted, check_run_folder
from audiotrain.utils.errors import UserError, first_line, without_credentials
from audiotrain.utils.files import PARTIAL, StrPath, write_text, writing
from audiotrain.utils.registry import PlugIns
from audiotrain.utils.schemas import Schema

if TYPE_CHECKING:
    from audiotrain.models.base import AudioLM

BASE_FILE = "base.safetensors"  # The frozen weights of a LoRA, which its checkpoints leave out.
LABELS = "labels"  # The subfolder for what a run transcribes or captions by itself.
CLIP_DIGEST = re.compile("[0-9a-f]{16}")
REFERENCE_FILE = re.compile(rf"{CLIP_DIGEST.pattern}_(real|round_trip)\.wav")
ID_BYTES = 6
LOCK_WAIT_SECONDS = 6  # The loader workers of a killed run hold its lock for up to 5 seconds.


class _DataReport(Schema):
    overview: list[str]
    problems: list[str]


class RunCodec(Schema):
    """What a run's folder says of its codec, so that this can be known without torch or a checkpoint."""

    is_trained: bool = False  # Whether the run trains a codec, and no model that generates.
    fingerprint: str = ""  # Of the frozen codec that makes the run's tokens, if it has one.


class Resume(NamedTuple):
    """The checkpoint that training resumes from."""

    path: Path
    checkpoint: Checkpoint

    @property
    def step(self) -> int:
        return int(self.checkpoint["global_step"])


class RunFolder:
    """Reads and writes one run's folder, which need not exist yet."""

    def __init__(self, path: Path, sources: Sequence[str] = ()) -> None:
        """`sources` are the paths of the run's data, which a recipe may keep in a subfolder."""
        self.path = path
        self._sources = sources
        self.checkpoints = path / CHECKPOINTS
        self.clip_lists = path / CLIP_LISTS
        self.samples = Samples(path)
        self.tensorboard = path / "tensorboard"
        self.metrics = path / METRICS_FILE
        self.config_file = path / RUN_CONFIG_FILE
        self.problems = path / "problems.txt"
        self.trace = path / "trace.json"
        self.report = path / "report.html"
        self.base = path / BASE_FILE
        self._data_file = path / "data.json"
        self._codec_file = path / "codec.json"
        self._evaluations = path / "evaluations"
        self._locked = False

    @classmethod
    def existing(cls, path: Path) -> Self:
        """Open a run that the user has named. Raises if the path is not a run folder."""
        if not is_run(path):
            reason = f"it has no {RUN_CONFIG_FILE}" if path.exists() else "it does not exist"
            raise UserError(f"{path} is not a run folder: {reason}. Give one such as runs/musicgen-mini-demo.")
        return cls(path)

    @classmethod
    def of_checkpoint(cls, checkpoint_path: Path | str) -> Self | None:
        """The run that contains a checkpoint, or None if the path is not in a run's `checkpoints` folder."""
        path = Path(checkpoint_path)
        return cls(path.parent.parent) if path.suffix == ".ckpt" and path.parent.name == CHECKPOINTS else None

    def check_usable(self) -> None:
        """Raise if the folder holds the user's own files, or links to a disk that is not mounted."""
        check_run_folder(self.path, self._data_folders())
        for name in RUN_FOLDERS:
            check_mounted(self.path / name)
        # A disk that is not mounted may leave an empty folder in its place.
        if self.checkpoints.is_symlink() and not self.steps() and any(self.records()):
            raise UserError(
                f"{self.checkpoints} is a link to {os.readlink(self.checkpoints)}, which has no checkpoint, though "
                f"this run has trained. Mount its disk. To start again from step 0, remove {self.metrics}."
            )

    def _data_folders(self) -> list[str]:
        """The subfolders that hold the run's data, apart from any that it would write into."""
        root = self.path.resolve()
        sources = [Path(source).expanduser().resolve() for source in self._sources]
        tops = [source.relative_to(root).parts[0] for source in sources if root in source.parents]
        return [name for name in tops if (root / name).is_dir() and name not in RUN_FOLDERS]

    def claim(self) -> None:
        """Mark the folder as a run's. This comes before any other write, so a killed job leaves a usable folder."""
        check_run_folder(self.path, self._data_folders())
        if not (self.path / RUN_MARK).exists():
            write_text(self.path / RUN_MARK, "")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other jobs out of the folder during the block. Re-entrant for the same object."""
        if self._locked:
            yield
            return
        self.claim()
        with writing(self.path):
            lock = FileLock(self.path / ".lock")
            try:
                lock.acquire(timeout=LOCK_WAIT_SECONDS)
            except Timeout:
                raise UserError(
                    f"Another job is training in {self.path}. Wait for it, or set another run_dir."
                ) from None
        self._locked = True
        try:
            yield
        finally:
            self._locked = False
            lock.release()

    # Settings and data.

    def logger_id(self, renew: bool = False) -> str:
        """The run's ID in a logging service such as W&B. `renew` makes a new ID, for a restart from step 0."""
        path = self.path / ".id"
        if renew or not path.exists():
            write_text(path, secrets.token_hex(ID_BYTES))
        return path.read_text(encoding="utf-8").strip()

    def write_config(self, text: str) -> None:
        write_text(self.config_file, text)

    def read_config(self) -> dict[str, Any]:
        """The settings of the run's latest start, as nested plain values."""
        advice = "Give a run's folder, or resume the run, which writes this file again."
        try:
            config = yaml.safe_load(self.config_file.read_bytes())
        except (OSError, yaml.YAMLError) as error:
            raise UserError(f"Cannot read {self.config_file}: {first_line(error)}. {advice}") from error
        if not isinstance(config, dict):
            raise UserError(f"{self.config_file} does not hold a run's settings. {advice}")
        return public_addresses(config)  # Earlier releases stored credentials.

    def write_data_report(self, report: dict[str, Any]) -> None:
        write_text(self._data_file, json.dumps(report))

    def read_data_report(self) -> dict[str, Any] | None:
        if not self._data_file.exists():
            return None
        try:
            report = json.loads(self._data_file.read_bytes())
            _DataReport.check(report)
        except (OSError, ValueError) as error:
            console.warn_once(f"{self._data_file} is damaged ({first_line(error)}), and is skipped.")
            return None
        return {name: list(map(without_credentials, report[name])) for name in _DataReport.model_fields}

    def write_codec(self, codec: RunCodec) -> None:
        write_text(self._codec_file, codec.model_dump_json())

    def read_codec(self) -> RunCodec:
        """Runs of earlier releases have no such file."""
        try:
            return RunCodec.check(json.loads(self._codec_file.read_bytes()))
        except FileNotFoundError:
            pass
        except (OSError, ValueError) as error:
            console.warn_once(f"{self._codec_file} is damaged ({first_line(error)}), and is skipped.")
        return RunCodec()

    def write_clip_list(self, data_digest: str, content: bytes) -> None:
        files.write_bytes(clip_list_path(self.path, data_digest), content)

    def write_problems(self, lines: Iterable[str]) -> None:
        self.claim()
        write_text(self.problems, "\n".join(lines) + "\n")

    # Metrics.

    def log(self, record: dict[str, float]) -> None:
        history.append_record(self.metrics, record)

    def records(self) -> Iterator[Record]:
        return history.read_records(self.metrics)

    def validation_losses(self) -> dict[int, float]:
        return history.validation_losses(self.records())

    def restart_validation(self, step: int) -> None:
        """Record that the validation set changes after `step`. Rewinding to `step` removes the record."""
        self.log({"step": step + 1, history.RESTART: 1})

    def validations_since_best(self) -> int:
        """How many validations in a row have failed to lower the loss."""
        losses = list(self.validation_losses().values())
        return len(losses) - 1 - losses.index(min(losses)) if losses else 0

    # Checkpoints.

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"{step_name(step)}.ckpt"

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first."""
        return list(checkpoints_in(self.checkpoints))

    def best(self) -> int | None:
        """The step of the checkpoint with the lowest validation loss."""
        return history.best_step(self.validation_losses(), self.steps())

    def choose_step(self, which: CheckpointChoice) -> int:
        """The saved step that "best", "last" or a number stands for. Raises if there is none."""
        return choose_step(self.checkpoints, which)

    def prune(self, keep_last: int) -> None:
        """Delete all checkpoints but the newest `keep_last`, and the best for each validation set of the run."""
        saved = checkpoints_in(self.checkpoints)
        best = history.best_steps(list(self.records()), saved)
        for step in list(saved)[:-keep_last]:
            if step not in best:
                files.delete(saved[step])

    # Resuming.

    def find_resume(self, resume_from: str | None, which: CheckpointChoice = None) -> Resume | None:
        """The newest checkpoint, unless `resume_from` names a checkpoint that this run has not resumed from yet.

        If `resume_from` is a run, `which` picks one of its checkpoints.
        """
        found = newest_checkpoint(self.checkpoints)
        newest = Resume(*found) if found else None
        if not resume_from:
            return newest
        if newest:
            config = newest.checkpoint["audiotrain"]["config"]
            choices = {parse_which(config.get("from_checkpoint")), parse_which(which)}
            if config["resume_from"] == resume_from and (len(choices) == 1 or choices == {None, "last"}):
                return newest
        chosen = Resume(*select_checkpoint(Path(resume_from).expanduser(), which))
        is_own = any(chosen.path.resolve().is_relative_to(folder.resolve()) for folder in (self.path, self.checkpoints))
        if newest and not is_own:
            raise UserError(f"{self.path} holds another run than {resume_from}. Set run_dir to a new folder.")
        return chosen

    def rewind(self, step: int) -> None:
        """Return the folder to its state at `step`. Later checkpoints move to superseded/, and are never deleted."""
        # Delete what a killed job was writing. Other runs nested in this folder may be active, and are left alone.
        for folder in (self.path, *(self.path / name for name in RUN_FOLDERS), *self.samples.folder.glob("step_*")):
            for path in folder.glob(".*.partial"):
                if PARTIAL.fullmatch(path.name) and path.is_file():
                    files.delete(path)
        starts_again = step == 0 and any(self.records())
        if starts_again or max(self.steps(), default=0) > step:
            self._set_aside_after(step)
        self.samples.drop_references_after(step)
        history.truncate(self.metrics, step)

    def _set_aside_after(self, step: int) -> None:
        numbered = (self.path / "superseded" / str(number) for number in itertools.count(1))
        aside = next(folder for folder in numbered if not os.path.lexists(folder))
        if self.metrics.exists():
            files.copy(self.metrics, aside / self.metrics.name)
        saved = [
            *checkpoints_in(self.checkpoints).values(),
            *(self.samples.folder / step_name(sampled) for sampled in self.samples.steps()),
            *self._evaluations.glob("*step_[0-9]*"),
        ]
        for path in saved:
            if step_of(path) > step:
                files.move(path, aside / path.name)
        console.warn(f"what this run had saved after step {step} is now in {aside}.")

    # Evaluations.

    def write_evaluation(self, results: Record, given: bool = False) -> None:
        """Store the results of `evaluate`. `given` means that they are on the user's data, not the held-out clips."""
        history.write_evaluation(self._evaluations, results, given)

    def evaluations(self, given: bool = False) -> list[Record]:
        """The stored evaluations, oldest step first."""
        return history.read_evaluations(self._evaluations, given)

    def newest_evaluation(self, step: int | None = None) -> Record | None:
        """The newest evaluation up to `step`. One on the user's data is used only if none is on the held-out clips."""
        stored = history.up_to(self.evaluations(), step) or history.up_to(self.evaluations(given=True), step)
        return max(stored, key=lambda results: (results["step"], results["weights"] == "ema"), default=None)

    def scores(self, step: int | None, weights: str) -> dict[str, float]:
        """The scores of exactly these weights on the held-out clips, such as {"model/wer": 0.1}."""
        for results in self.evaluations():
            if results["step"] == step and results["weights"] == weights:
                return history.flat_scores(results)
        return {}


class Sample(NamedTuple):
    """The audio that the model generated for one prompt at one step."""

    step: int
    number: int
    prompt: str
    path: Path


class Reference(NamedTuple):
    """The files of a real clip and of its round trip through the codec."""

    real: Path
    round_trip: Path


class Samples:
    """The audio that a run generates during training, and the real clips that the prompts were taken from.

    samples/step_N/ holds NUMBER.wav and NUMBER.txt for each prompt. references/ holds each real clip once, named by
    its digest, and an index of which prompt number has used which clip since which step. The index keeps a sample
    beside the right clip when a resumed run has other prompts.
    """

    def __init__(self, run: Path) -> None:
        self.folder = run / "samples"
        self._references = run / "references"
        self._index = self._references / "index.jsonl"

    def write(self, step: int, number: int, prompt: str, samples: np.ndarray, rate: int) -> None:
        path = self.folder / step_name(step) / f"{number:04d}.wav"
        audio.write(path, samples, rate, comment=AUDIO_COMMENT, overwrite=True)
        write_text(path.with_suffix(".txt"), prompt + "\n")

    def steps(self) -> list[int]:
        """The steps that have samples, oldest first."""
        steps = []
        for folder in self.folder.glob("step_[0-9]*"):
            if folder.name == step_name(step_of(folder)):
                steps.append(step_of(folder))
            else:
                console.warn_once(f"{folder} was not written by the run, and is skipped.")
        return sorted(steps)

    def at(self, step: int) -> list[Sample]:
        samples = []
        for text_file in sorted(self.folder.glob(f"{step_name(step)}/*.txt")):
            if text_file.stem.isdecimal():
                prompt = text_file.read_text(encoding="utf-8", errors="replace").strip()
                samples.append(Sample(step, int(text_file.stem), prompt, text_file.with_suffix(".wav")))
        return samples

    def write_reference(
        self, step: int, number: int, real: np.ndarray, round_trip: np.ndarray | None, rate: int
    ) -> None:
        """Store the clip that a prompt was taken from. It also applies to later steps, until the prompt changes.

        A run that trains a codec stores no `round_trip`, since its samples are the round trips.
        """
        digest = hashlib.sha256(real.tobytes()).hexdigest()[:16]
        for path, samples in zip(self._reference_files(digest), (real, round_trip), strict=True):
            if samples is not None and not path.exists():
                audio.write(path, samples, rate, overwrite=True)
        history.append_record(self._index, {"step": step, "number": number, "clip": digest})

    def reference(self, sample: Sample) -> Reference | None:
        """The clip that a sample's prompt was taken from, or None if the user wrote the prompt."""
        entries = history.up_to(history.read_records(self._index, _is_index_entry), sample.step)
        entries = [entry for entry in entries if entry["number"] == sample.number]
        if not entries:
            return None
        latest = entries[-1]
        prompts_then = {other.number: other.prompt for other in self.at(latest["step"])}
        if prompts_then.get(sample.number) != sample.prompt:
            return None
        return self._reference_files(latest["clip"])

    def drop_references_after(self, step: int) -> None:
        """Delete the clips that only later steps use. A run that restarts may have another codec."""
        if not self._index.exists():
            return
        entries = history.truncate(self._index, step, _is_index_entry)
        in_use = {path for entry in entries for path in self._reference_files(entry["clip"])}
        for path in self._references.iterdir():
            if REFERENCE_FILE.fullmatch(path.name) and path not in in_use:
                files.delete(path)

    def _reference_files(self, digest: str) -> Reference:
        return Reference(self._references / f"{digest}_real.wav", self._references / f"{digest}_round_trip.wav")


def _is_index_entry(entry: Record) -> bool:
    return "number" in entry and CLIP_DIGEST.fullmatch(str(entry.get("clip"))) is not None


class Run(os.PathLike[str]):
    """A training run, finished or not. It can be used wherever a path can.

    Only the path is stored, so each property reads the folder again.
    """

    def __init__(self, path: StrPath, plugins: PlugIns = None) -> None:
        """`plugins` are the default for `load`. A run that `train` returns has those of its config."""
        self.path = Path(path).expanduser().absolute()
        self._plugins = plugins

    @property
    def step(self) -> int:
        """The step of the newest checkpoint, or 0 before the first."""
        return max(RunFolder.existing(self.path).steps(), default=0)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl, such as {"step": 200, "train/ce": 3.1, "valid/ce": 3.2}."""
        return list(RunFolder.existing(self.path).records())

    @property
    def config(self) -> dict[str, Any]:
        """The settings, as nested plain values."""
        return RunFolder.existing(self.path).read_config()

    def load(self, checkpoint: CheckpointChoice = None, **options: Any) -> AudioLM:
        """The model at "best", which is the default, "last" or a step. The options are those of `audiotrain.load`."""
        options.setdefault("plugins", self._plugins)
        return audiotrain.load(self.path, checkpoint=checkpoint, **options)

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        steps = RunFolder(self.path).steps()
        progress = f"at step {steps[-1]:,}" if steps else "with no checkpoint"
        return f"<Run {self.path}, {progress}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other.path == self.path

    def __hash__(self) -> int:
        return hash(self.path)


def is_run(path: Path) -> bool:
    return (path / RUN_CONFIG_FILE).is_file()


def runs_under(folder: Path) -> list[Path]:
    """The runs at any depth below a folder, such as a sweep's."""
    candidates = [metrics.parent for metrics in folder.rglob(METRICS_FILE)]
    return [path for path in candidates if path != folder and is_run(path)]


def find_base(checkpoint_path: Path) -> Path | None:
    """Find a LoRA's frozen weights: beside its checkpoint, or in the run folder one or two levels above."""
    for folder in checkpoint_path.absolute().parents[:3]:
        if (folder / BASE_FILE).is_file():
            return folder / BASE_FILE
    return None
