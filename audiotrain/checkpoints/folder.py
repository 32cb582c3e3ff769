"""A run's folder, and where in it training carries on."""

import itertools
import json
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import yaml
from filelock import FileLock, Timeout

from audiotrain.checkpoints import history, names
from audiotrain.checkpoints.clip_lists import clip_list_path
from audiotrain.checkpoints.evaluations import read_evaluations, write_evaluation
from audiotrain.checkpoints.names import BASE_FILE
from audiotrain.checkpoints.reading import (
    Checkpoint,
    Which,
    checkpoints_in,
    choose_step,
    newest_checkpoint,
    parse_which,
    select_checkpoint,
)
from audiotrain.checkpoints.samples import ReferenceFiles, SampleFiles
from audiotrain.checkpoints.scores import flat_scores
from audiotrain.corpus.addresses import public_addresses
from audiotrain.utils import console, files
from audiotrain.utils.destinations import check_mounted, check_run_folder
from audiotrain.utils.errors import UserError, first_line, without_credentials
from audiotrain.utils.files import PARTIAL, write_text, writing
from audiotrain.utils.ours import RUN_FOLDERS, RUN_MARK
from audiotrain.utils.schemas import Schema

ID_BYTES = 6
LOCK_WAIT_SECONDS = 6  # A killed run's loader workers hold its lock for up to 5.


class _DataReport(Schema):
    overview: list[str]
    problems: list[str]


class Resume(NamedTuple):
    """The checkpoint that training carries on from."""

    path: Path
    checkpoint: Checkpoint

    @property
    def step(self) -> int:
        return int(self.checkpoint["global_step"])


class RunFolder:
    """All that is read from or written to one run's folder, which need not exist yet."""

    def __init__(self, path: Path, sources: Sequence[str] = ()) -> None:
        """`sources` are the paths of the run's data, which a recipe may keep in a subfolder."""
        self.path = path
        self._sources = sources
        self.checkpoints = path / names.CHECKPOINTS
        self.samples = path / names.SAMPLES
        self.tensorboard = path / names.TENSORBOARD
        self.metrics = path / names.METRICS_FILE
        self.config_file = path / names.CONFIG_FILE
        self.problems = path / names.PROBLEMS_FILE
        self.trace = path / names.TRACE_FILE
        self.report = path / names.REPORT_FILE
        self.base = path / BASE_FILE
        self.sample_files = SampleFiles(self.samples)
        self.references = ReferenceFiles(path / names.REFERENCES, self.sample_files)
        self._data_file = path / names.DATA_FILE
        self._evaluations = path / names.EVALUATIONS
        self._locked = False

    @classmethod
    def existing(cls, path: Path) -> Self:
        """A folder that the user names as a run. Raises if it is none."""
        if not is_run(path):
            reason = f"it has no {names.CONFIG_FILE}" if path.exists() else "it does not exist"
            raise UserError(f"{path} is not a run folder: {reason}. Give one such as runs/musicgen-mini-demo.")
        return cls(path)

    @classmethod
    def holding(cls, checkpoint_path: Path | str) -> Self | None:
        """The run that a checkpoint lies in. None for one that lies elsewhere, and for any other model."""
        path = Path(checkpoint_path)
        if path.suffix == ".ckpt" and path.parent.name == names.CHECKPOINTS:
            return cls(path.parent.parent)
        return None

    def check_usable(self) -> None:
        """Refuse a folder that holds a user's own files, or a run whose checkpoints are out of reach."""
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
        """Comes before all other writing, so that the folder is known as a run's whenever the job ends."""
        check_run_folder(self.path, self._data_folders())
        if not (self.path / RUN_MARK).exists():
            write_text(self.path / RUN_MARK, "")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other jobs out. An object that holds its folder may enter again."""
        if self._locked:
            yield
            return
        lock = self._acquire_lock()
        self._locked = True
        try:
            yield
        finally:
            self._locked = False
            lock.release()

    def _acquire_lock(self) -> Any:
        self.claim()
        with writing(self.path):
            lock = FileLock(self.path / names.LOCK_FILE)
            try:
                lock.acquire(timeout=LOCK_WAIT_SECONDS)
            except Timeout:
                raise UserError(
                    f"Another job is training in {self.path}. Wait for it, or set another run_dir."
                ) from None
        return lock

    # Settings and data.

    def identity(self, anew: bool = False) -> str:
        """A name for this run in a logging service. A run that starts again from step 0 takes one `anew`."""
        path = self.path / names.ID_FILE
        if anew or not path.exists():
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
            console.warn_once(f"{self._data_file} is damaged ({first_line(error)}), and is passed over.")
            return None
        return {name: list(map(without_credentials, report[name])) for name in _DataReport.model_fields}

    def write_clip_list(self, data_digest: str, content: bytes) -> None:
        files.write_bytes(clip_list_path(self.path, data_digest), content)

    def write_problems(self, lines: Iterable[str]) -> None:
        self.claim()
        write_text(self.problems, "\n".join(lines) + "\n")

    # Metrics.

    def log(self, record: dict[str, float]) -> None:
        history.append_record(self.metrics, record)

    def records(self) -> Iterator[history.Record]:
        return history.read_records(self.metrics)

    def validation_losses(self) -> dict[int, float]:
        return history.validation_losses(self.records())

    def restart_validation(self, step: int) -> None:
        """Steps after this one are compared only with each other. A run that goes back to this step loses the mark."""
        self.log({"step": step + 1, history.RESTART: 1})

    def validations_since_best(self) -> int:
        """How many validations in a row have failed to lower the loss."""
        losses = list(self.validation_losses().values())
        if not losses:
            return 0
        return len(losses) - 1 - losses.index(min(losses))

    # Checkpoints.

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"{names.step_name(step)}.ckpt"

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first."""
        return list(checkpoints_in(self.checkpoints))

    def best(self) -> int | None:
        """The step of the checkpoint with the lowest validation loss."""
        return history.best_step(self.validation_losses(), self.steps())

    def choose_step(self, which: Which) -> int:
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

    def find_resume(self, resume_from: str | None, which: Which = None) -> Resume | None:
        """The newest checkpoint, unless `resume_from` names one that this run has not already gone on from.

        Where `resume_from` is a run, `which` picks one of its checkpoints.
        """
        found = newest_checkpoint(self.checkpoints)
        newest = Resume(*found) if found else None
        if not resume_from:
            return newest
        if newest and _went_on_from(newest, resume_from, which):
            return newest
        chosen = Resume(*select_checkpoint(Path(resume_from).expanduser(), which))
        if newest and not self._holds(chosen.path):
            raise UserError(f"{self.path} holds another run than {resume_from}. Set run_dir to a new folder.")
        return chosen

    def _holds(self, path: Path) -> bool:
        return any(path.resolve().is_relative_to(folder.resolve()) for folder in (self.path, self.checkpoints))

    def rewind(self, step: int) -> None:
        """Make the folder end at `step`. Later checkpoints are set aside, never deleted."""
        self._delete_partial_files()
        starts_again = step == 0 and any(self.records())
        if starts_again or max(self.steps(), default=0) > step:
            self._set_aside_after(step)
        self.references.rewind(step)
        history.truncate(self.metrics, step)

    def _delete_partial_files(self) -> None:
        """What a killed job was writing. Runs that lie inside this one's folder may be writing theirs now."""
        folders = [self.path, *(self.path / name for name in RUN_FOLDERS), *self.samples.glob("step_*")]
        for folder in folders:
            for path in folder.glob(".*.partial"):
                if PARTIAL.fullmatch(path.name) and path.is_file():
                    files.delete(path)

    def _set_aside_after(self, step: int) -> None:
        numbered = (self.path / names.SUPERSEDED / str(number) for number in itertools.count(1))
        aside = next(folder for folder in numbered if not os.path.lexists(folder))
        if self.metrics.exists():
            files.copy(self.metrics, aside / self.metrics.name)
        saved = [
            *checkpoints_in(self.checkpoints).values(),
            *(self.samples / names.step_name(sampled) for sampled in self.sample_files.steps()),
            *self._evaluations.glob("*step_[0-9]*"),
        ]
        for path in saved:
            if names.step_of(path) > step:
                files.move(path, aside / path.name)
        console.warn(f"what this run had saved after step {step} is now in {aside}.")

    # Evaluations.

    def keep_evaluation(self, results: dict[str, Any], given: bool = False) -> None:
        """Store results under their step and weights. `given` ones are not on the run's held-out clips and texts."""
        write_evaluation(self._evaluations, results, given)

    def evaluations(self, given: bool = False) -> list[dict[str, Any]]:
        """The kept results, oldest step first."""
        return read_evaluations(self._evaluations, given)

    def newest_evaluation(self, step: int | None = None) -> dict[str, Any] | None:
        """The one to show for the run as of `step`: on given audio only if there is none on its held-out audio."""
        kept = history.up_to(self.evaluations(), step) or history.up_to(self.evaluations(given=True), step)
        return max(kept, key=lambda results: (results["step"], results["weights"] == "ema"), default=None)

    def scores(self, step: int | None, weights: str) -> dict[str, float]:
        """What was measured of exactly these weights on held-out audio, such as {"model/wer": 0.1}."""
        for results in self.evaluations():
            if results["step"] == step and results["weights"] == weights:
                return flat_scores(results)
        return {}

    # Audio. `sample_files` and `references` read it back.

    def write_sample(self, step: int, number: int, prompt_text: str, samples: np.ndarray, rate: int) -> None:
        self.sample_files.write(step, number, prompt_text, samples, rate)

    def write_reference(self, step: int, number: int, real: np.ndarray, round_trip: np.ndarray, rate: int) -> None:
        """Keep the clip behind the prompt of a sample of this step. It holds at later steps until the prompt changes.

        Giving the same clip again writes no more audio.
        """
        self.references.write(step, number, real, round_trip, rate)


def is_run(path: Path) -> bool:
    return (path / names.CONFIG_FILE).is_file()


def runs_under(folder: Path) -> list[Path]:
    """The runs at any depth below a folder, such as a sweep's."""
    candidates = [metrics.parent for metrics in folder.rglob(names.METRICS_FILE)]
    return [path for path in candidates if path != folder and is_run(path)]


def find_base(checkpoint_path: Path) -> Path | None:
    """A LoRA's frozen weights: beside its checkpoint, or in the run that holds it or has set it aside."""
    for folder in checkpoint_path.absolute().parents[:3]:
        if (folder / BASE_FILE).is_file():
            return folder / BASE_FILE
    return None


def _went_on_from(newest: Resume, resume_from: str, which: Which) -> bool:
    """Whether the run that saved `newest` was itself started with this `resume_from` and `which`."""
    config = newest.checkpoint["audiotrain"]["config"]
    if config["resume_from"] != resume_from:
        return False
    choices = {parse_which(config.get("from_checkpoint")), parse_which(which)}
    return len(choices) == 1 or choices == {None, "last"}
