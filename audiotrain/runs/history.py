"""Logs that have one JSON record on each line, and what they say about validation loss."""

import json
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from audiotrain.files import write_text, writing

TRAINING_LOSS = "train/ce"
VALIDATION_LOSS = "valid/ce"
CLEAR_DIFFERENCE = 0.02  # Nats per token. Validation losses that are closer count as level.

Record = dict[str, Any]


def read_records(path: Path) -> Iterator[Record]:
    """The records in the order written. A log that does not exist has none."""
    if not path.exists():
        return
    for line in path.read_text().splitlines():
        try:
            yield json.loads(line)
        except ValueError:
            continue  # A kill can tear the last line.


def append_record(path: Path, record: Record) -> None:
    with writing(path), open(path, "a") as file:
        file.write(json.dumps(record) + "\n")


def truncate(path: Path, step: int) -> None:
    """Drop the records of later steps."""
    records = up_to(read_records(path), step)
    write_text(path, "".join(json.dumps(record) + "\n" for record in records))


def up_to(records: Iterable[Record], step: int | None) -> list[Record]:
    """The records of `step` and earlier. None stands for all of them."""
    return [record for record in records if step is None or record["step"] <= step]


def by_step(records: Iterable[Record], name: str) -> dict[int, float]:
    """One metric, at each step that logged it."""
    return {record["step"]: record[name] for record in records if name in record}


def best_step(losses: dict[int, float], among: Collection[int]) -> int | None:
    """Which of the steps `among` has the lowest loss. The earliest wins a tie."""
    candidates = [step for step in losses if step in among]
    return min(candidates, key=losses.__getitem__, default=None)
