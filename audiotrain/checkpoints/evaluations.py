"""The results of `evaluate` that a run keeps."""

import json
import re
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, Field, model_validator

from audiotrain.checkpoints import names
from audiotrain.utils import console
from audiotrain.utils.errors import first_line
from audiotrain.utils.files import write_text
from audiotrain.utils.schemas import Schema

GIVEN_PREFIX = "given_"  # Marks an evaluation on audio or text that the user gave, which may not be held out.

Scores = dict[str, float | list[float]]


class _TextFile(Schema):
    name: str
    lines: int
    digest: str


class _Results(Schema):
    model_config = ConfigDict(allow_inf_nan=True)

    step: int
    weights: str
    clips: int
    split: str
    real: Scores
    codec: Scores
    model: Scores
    seconds: float = 0.0
    scorer: str = ""
    reference_clips: int | None = None
    text_file: _TextFile = _TextFile.model_construct()
    not_measured: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _is_a_whole_table(self) -> Self:
        for measure, value in self.model.items():
            for row in (self.real, self.codec):
                if measure not in row or _length(row[measure]) != _length(value):
                    raise ValueError(f"should have {measure} in every row")
        if self.scorer and self.reference_clips is None:
            raise ValueError("should have reference_clips")
        return self


def write_evaluation(folder: Path, results: dict[str, Any], given: bool) -> None:
    """A fuller evaluation of the same weights is not replaced, so a quick look changes no report or model card."""
    prefix = GIVEN_PREFIX if given else ""
    name = f"{prefix}{names.step_name(results['step'])}_{results['weights']}.json"
    for kept in read_evaluations(folder, given):
        if _subject(kept) == _subject(results) and _fullness(kept) > _fullness(results):
            size = f"{console.count(len(kept['model']), 'measure')} on {console.count(kept['clips'], 'clip')}"
            console.warn(f"the run keeps its fuller evaluation, of {size}. To replace it, delete {folder / name}.")
            return
    write_text(folder / name, json.dumps(results) + "\n")


def _subject(results: dict[str, Any]) -> tuple[object, ...]:
    return results["step"], results["weights"], results["split"], results.get("text_file", {}).get("name")


def _fullness(results: dict[str, Any]) -> tuple[int, ...]:
    return results.get("text_file", {}).get("lines", 0), results["clips"], len(results["model"])


def read_evaluations(folder: Path, given: bool) -> list[dict[str, Any]]:
    """Oldest step first. A damaged one is passed over, with a note."""
    prefix = GIVEN_PREFIX if given else ""
    paths = [path for path in sorted(folder.glob("*.json")) if re.fullmatch(rf"{prefix}step_\d+_\w+", path.stem)]
    evaluations = []
    for path in sorted(paths, key=names.step_of):
        try:
            results = json.loads(path.read_bytes())
            _Results.check(results)
        except (OSError, ValueError) as error:
            console.warn_once(
                f"{path} is damaged ({first_line(error)}), and is passed over. `evaluate` makes it again."
            )
        else:
            evaluations.append(results)
    return evaluations


def _length(value: float | list[float]) -> int | None:
    return len(value) if isinstance(value, list) else None
