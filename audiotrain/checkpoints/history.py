"""Logs that have one JSON record on each line, and what they say about validation loss."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from audiotrain.utils import console
from audiotrain.utils.errors import listing
from audiotrain.utils.files import append_text, write_text

VALIDATION_LOSS = "valid/ce"
# A tts/voice grows overconfident as it improves, so this judges it in the loss's place.
VALIDATION_ERROR = "valid/error"
VOICE_LOSS = "train/duration"  # Only a tts/voice logs it.
RESTART = "validation_restarts"  # Marks the first step whose validation audio differs from the earlier steps'.
CLEAR_DIFFERENCE = 0.02  # Nats per token. Validation losses that are closer count as level.

Record = dict[str, Any]


def holds_metrics(record: Record) -> bool:
    return all(type(value) in (int, float) and math.isfinite(value) for value in record.values())


def read_records(path: Path, is_sound: Callable[[Record], bool] = holds_metrics) -> Iterator[Record]:
    """The records in the order written, without any damaged line. A log that does not exist has none."""
    if not path.exists():
        return
    lines = path.read_bytes().splitlines(keepends=True)
    damaged = []
    for number, line in enumerate(lines, 1):
        record = _parsed(line)
        if record and is_sound(record):
            yield record
        elif line.strip() and line.endswith(b"\n"):  # A last line with no end is being written, or a kill tore it.
            damaged.append(str(number))
    if damaged:
        console.warn_once(f"{path} has damaged lines, which are passed over: {listing(damaged)}.")


def _parsed(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and type(record.get("step")) is int else None


def append_record(path: Path, record: Record) -> None:
    append_text(path, json.dumps(record) + "\n")


def truncate(path: Path, step: int, is_sound: Callable[[Record], bool] = holds_metrics) -> None:
    """Drop the records of later steps."""
    records = up_to(read_records(path, is_sound), step)
    write_text(path, "".join(json.dumps(record) + "\n" for record in records))


def up_to(records: Iterable[Record], step: int | None) -> list[Record]:
    """The records of `step` and earlier. None stands for all of them."""
    return [record for record in records if step is None or record["step"] <= step]


def by_step(records: Iterable[Record], name: str) -> dict[int, float]:
    """One metric, at each step that logged it."""
    return {record["step"]: record[name] for record in records if name in record}


def since_restart(records: Iterable[Record]) -> list[Record]:
    """The records whose validation losses can be compared: those since the validation audio last changed."""
    records = list(records)
    first_step = max(by_step(records, RESTART), default=0)
    return [record for record in records if record["step"] >= first_step]


def validation_losses(records: Iterable[Record]) -> dict[int, float]:
    """By step, the figures by which the best checkpoint is chosen. A voice of an earlier release logged none."""
    records = since_restart(records)
    return by_step(records, validation_metric(records))


def best_steps(records: list[Record], among: Collection[int]) -> set[int | None]:
    """The best of those steps for each validation set that a run has had."""
    ends = [step - 1 for step in by_step(records, RESTART)]
    return {best_step(validation_losses(up_to(records, end)), among) for end in (*ends, None)}


def validation_metric(records: Iterable[Record]) -> str:
    records = list(records)
    is_voice = any(VOICE_LOSS in record or VALIDATION_ERROR in record for record in records)
    return VALIDATION_ERROR if is_voice else loss_name(records, "valid")


def loss_name(records: Iterable[Record], stage: str) -> str:
    """The key of the "train" or "valid" loss: STAGE/ce for a language model, and STAGE/loss for any other solver."""
    logged = {name for record in records for name in record}
    return f"{stage}/loss" if f"{stage}/loss" in logged and f"{stage}/ce" not in logged else f"{stage}/ce"


def best_step(losses: dict[int, float], among: Collection[int]) -> int | None:
    """Which of the steps `among` has the lowest loss. The earliest wins a tie."""
    candidates = [step for step in losses if step in among]
    return min(candidates, key=losses.__getitem__, default=None)
