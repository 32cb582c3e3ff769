"""What a run has measured: its metrics log, with one JSON record on each line, and its stored evaluations."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, Field, model_validator

from audiotrain.utils import console
from audiotrain.utils.errors import first_line, listing
from audiotrain.utils.files import append_text, write_text
from audiotrain.utils.schemas import Schema

METRICS_FILE = "metrics.jsonl"
VALIDATION_LOSS = "valid/ce"
# A tts/voice model grows overconfident as it improves, so its checkpoints are ranked by this metric, not by the loss.
VALIDATION_ERROR = "valid/error"
MONITORED = (VALIDATION_ERROR, VALIDATION_LOSS, "valid/loss")  # The first of these that a run logs picks its best step.
VOICE_LOSS = "train/duration"  # Only a tts/voice run logs this.
RESTART = "validation_restarts"  # Logged at the first step after the validation set has changed.
CLEAR_DIFFERENCE = 0.02  # In nats per token. A smaller difference in validation loss is treated as noise.
# The rows of an evaluation, with their titles. A codec's evaluation has no "model".
ROWS = {"real": "real audio", "codec": "codec round trip", "model": "model"}
GIVEN_PREFIX = "given_"  # Marks an evaluation on audio or text that the user gave, which may not be held out.

Record = dict[str, Any]  # A line of a log, or an evaluation. Each has an integer "step".
Scores = dict[str, float | list[float]]  # A list has one value for each codebook.


def step_name(step: int) -> str:
    return f"step_{step:06d}"


def step_of(path: Path) -> int:
    """The step in the name of a checkpoint, an evaluation or a folder of samples."""
    return int(re.findall(r"step_(\d+)", path.name)[0])


# Logs.


def holds_metrics(record: Record) -> bool:
    return all(type(value) in (int, float) and math.isfinite(value) for value in record.values())


def read_records(path: Path, is_valid: Callable[[Record], bool] = holds_metrics) -> Iterator[Record]:
    """Yield a log's records in order, skipping damaged lines with a warning. A missing log is empty."""
    if not path.exists():
        return
    damaged = []
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True), 1):
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if isinstance(record, dict) and type(record.get("step")) is int and is_valid(record):
            yield record
        elif line.strip() and line.endswith(b"\n"):  # An unfinished last line is being written, or was cut by a kill.
            damaged.append(str(number))
    if damaged:
        console.warn_once(f"{path} has damaged lines, which are skipped: {listing(damaged)}.")


def append_record(path: Path, record: Record) -> None:
    append_text(path, json.dumps(record) + "\n")


def truncate(path: Path, step: int, is_valid: Callable[[Record], bool] = holds_metrics) -> list[Record]:
    """Drop a log's records after `step`, and return the remaining ones."""
    records = up_to(read_records(path, is_valid), step)
    write_text(path, "".join(json.dumps(record) + "\n" for record in records))
    return records


def up_to(records: Iterable[Record], step: int | None) -> list[Record]:
    """The records of `step` and earlier, or all records if `step` is None."""
    return [record for record in records if step is None or record["step"] <= step]


def by_step(records: Iterable[Record], name: str) -> dict[int, float]:
    """The values of one metric, by the step at which each was logged."""
    return {record["step"]: record[name] for record in records if name in record}


# Choosing the best checkpoint.


def since_restart(records: Iterable[Record]) -> list[Record]:
    """The records since the validation set last changed. Only their validation losses are comparable."""
    records = list(records)
    first_step = max(by_step(records, RESTART), default=0)
    return [record for record in records if record["step"] >= first_step]


def loss_name(records: Iterable[Record], stage: str) -> str:
    """The key of the "train" or "valid" loss: STAGE/ce for a language model, and STAGE/loss for any other solver."""
    logged = {name for record in records for name in record}
    return f"{stage}/loss" if f"{stage}/loss" in logged and f"{stage}/ce" not in logged else f"{stage}/ce"


def validation_metric(records: Iterable[Record]) -> str:
    """The key of the metric that ranks a run's checkpoints. Lower is better."""
    records = list(records)
    is_voice = any(record.keys() >= {VOICE_LOSS, "train/ce"} or VALIDATION_ERROR in record for record in records)
    return VALIDATION_ERROR if is_voice else loss_name(records, "valid")


def validation_losses(records: Iterable[Record]) -> dict[int, float]:
    """`validation_metric` by step, on the current validation set. Voice runs of earlier releases did not log it."""
    records = since_restart(records)
    return by_step(records, validation_metric(records))


def best_step(losses: dict[int, float], among: Collection[int]) -> int | None:
    """Which of the steps `among` has the lowest loss. The earliest wins a tie."""
    candidates = [step for step in losses if step in among]
    return min(candidates, key=losses.__getitem__, default=None)


def best_steps(records: list[Record], among: Collection[int]) -> set[int | None]:
    """The best of the steps `among`, for each validation set that the run has had."""
    ends = [step - 1 for step in by_step(records, RESTART)]
    return {best_step(validation_losses(up_to(records, end)), among) for end in (*ends, None)}


# Evaluations: the results of `evaluate`, in one JSON file for each step and kind of weights.


class _TextFile(Schema):
    name: str
    lines: int
    digest: str


class _Evaluation(Schema):
    model_config = ConfigDict(allow_inf_nan=True)

    step: int
    weights: str
    clips: int
    split: str
    real: Scores
    codec: Scores
    model: Scores = Field(default_factory=dict)
    seconds: float = 0.0
    scorer: str = ""
    reference_clips: int | None = None
    text_file: _TextFile = _TextFile.model_construct()
    not_measured: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        for measure, value in self.model.items():
            for row in (self.real, self.codec):
                if measure not in row or _length(row[measure]) != _length(value):
                    raise ValueError(f"should have {measure} in every row")
        if self.scorer and self.reference_clips is None:
            raise ValueError("should have reference_clips")
        return self


def _length(value: float | list[float]) -> int | None:
    return len(value) if isinstance(value, list) else None


def judged_row(results: Record) -> str:
    """The row that an evaluation is about. The other rows are its baselines."""
    return "model" if "model" in results else "codec"


def write_evaluation(folder: Path, results: Record, given: bool) -> None:
    """Store results, unless a fuller evaluation of the same weights exists. Reports and model cards show that one."""
    prefix = GIVEN_PREFIX if given else ""
    path = folder / f"{prefix}{step_name(results['step'])}_{results['weights']}.json"
    for stored in read_evaluations(folder, given):
        if _subject(stored) == _subject(results) and _coverage(stored) > _coverage(results):
            measures = console.count(len(stored[judged_row(stored)]), "measure")
            size = f"{measures} on {console.count(stored['clips'], 'clip')}"
            console.warn(f"the run keeps its fuller evaluation, of {size}. To replace it, delete {path}.")
            return
    write_text(path, json.dumps(results) + "\n")


def _subject(results: Record) -> tuple[object, ...]:
    return results["step"], results["weights"], results["split"], results.get("text_file", {}).get("name")


def _coverage(results: Record) -> tuple[int, ...]:
    return results.get("text_file", {}).get("lines", 0), results["clips"], len(results[judged_row(results)])


def read_evaluations(folder: Path, given: bool) -> list[Record]:
    """The stored evaluations, oldest step first. A damaged file is skipped with a warning."""
    prefix = GIVEN_PREFIX if given else ""
    paths = [path for path in sorted(folder.glob("*.json")) if re.fullmatch(rf"{prefix}step_\d+_\w+", path.stem)]
    evaluations = []
    for path in sorted(paths, key=step_of):
        try:
            results = json.loads(path.read_bytes())
            _Evaluation.check(results)
        except (OSError, ValueError) as error:
            console.warn_once(f"{path} is damaged ({first_line(error)}), and is skipped. Run `evaluate` again.")
        else:
            evaluations.append(results)
    return evaluations


def flat_scores(results: Record) -> dict[str, float]:
    """An evaluation as logs and model cards hold it, such as {"model/wer": 0.1, "real/perplexity_1": 20}."""
    scores: dict[str, float] = {}
    for row in ROWS:
        for measure, value in results.get(row, {}).items():
            if isinstance(value, list):
                scores |= {f"{row}/{measure}_{codebook}": score for codebook, score in enumerate(value, 1)}
            else:
                scores[f"{row}/{measure}"] = value
    return scores
