"""The result of `compare`: each run's settings and metrics, their means over seeds, and the tables that show them."""

import json
import math
import os
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from string import digits
from typing import Any, Self

import numpy as np
from rich.cells import cell_len

from audiotrain.checkpoints.history import ROWS
from audiotrain.metrics.base import MEASURES, Evaluation, Measure, measures_among, method
from audiotrain.utils.console import count
from audiotrain.utils.errors import printable

PAGE_WIDTH = 120
GAP = "  "
METRICS = {
    "step": Measure("step", ","),
    "train_loss": Measure("train loss", ".3f"),
    "valid_loss": Measure("valid loss", ".3f"),
    "best_valid_loss": Measure("best valid", ".3f"),
    "best_step": Measure("best step", ","),
    "step_seconds": Measure("s/step", ".3g"),
    "evaluated_step": Measure("evaluated at", ","),
}

STEP_METRICS = ("step", "best_step", "evaluated_step")  # A group's table shows their range, not their mean.
SMALL_LOSS = 0.1  # Below this, three decimals would hide the differences.
CONFIDENCE = 0.95
LEGEND = (
    "Means over seeds, ± the half-width of the 95% confidence interval of the mean (Student's t). One seed gives no "
    "interval. The seed does not change the validation data, so the interval covers only the randomness of training."
)

Grid = list[list[str]]


@dataclass(frozen=True)
class ComparedRun:
    """One run. `settings` has the keys that differ between the runs, and `scores` the newest evaluation.

    `metrics` has the keys of METRICS, with None for what the run has not logged, and any other `valid/NAME` it logs.
    """

    name: str
    path: str
    settings: dict[str, Any]
    metrics: dict[str, float | None]
    scores: dict[str, float]


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds, with the two-sided 95% Student-t confidence interval of that mean. One seed has none."""

    mean: float
    interval: tuple[float, float] | None
    values: list[float]  # In the order of the group's runs.

    @classmethod
    def of(cls, values: list[Any]) -> Self | None:
        """None unless every run has a value, since a mean of some of the seeds would mislead."""
        if None in values:
            return None
        mean = sum(values) / len(values)
        if len(values) == 1 or not math.isfinite(mean):
            return cls(mean, None, values)
        from scipy.special import stdtrit  # SciPy is slow to import.

        standard_error = np.std(values, ddof=1) / math.sqrt(len(values))
        half_width = float(stdtrit(len(values) - 1, (1 + CONFIDENCE) / 2) * standard_error)
        return cls(mean, (mean - half_width, mean + half_width), values)


@dataclass(frozen=True)
class SeedGroup:
    """Runs that differ only in their seed. `metrics` and `scores` have the same keys as a run's."""

    name: str
    runs: list[str]  # The names of its runs.
    seeds: list[int]
    settings: dict[str, Any]
    metrics: dict[str, Estimate | None]
    scores: dict[str, Estimate | None]

    @classmethod
    def of(cls, runs: list[ComparedRun], seeds: list[int], settings: dict[str, Any], with_scores: bool) -> Self:
        names = [run.name for run in runs]
        metrics = _estimates([run.metrics for run in runs])
        scores = _estimates([run.scores for run in runs]) if with_scores else {}
        return cls(_name_pattern(names), names, seeds, settings, metrics, scores)


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `audiotrain.compare` returns. Every run is in one of `groups`, perhaps alone.

    It prints as a table of the runs, then a table of the groups if any has several seeds, and then the warnings.
    """

    runs: list[ComparedRun]
    warnings: list[str]
    groups: list[SeedGroup]

    def to_dict(self) -> dict[str, Any]:
        """Plain values that JSON can hold."""
        return asdict(self)

    def __str__(self) -> str:
        measures = self._measures()
        blocks = _tables(_grid("run", self.runs, measures))
        if any(len(group.runs) > 1 for group in self.groups):
            grid = _grid("group", self.groups, measures)
            grid.insert(1, ["seeds", *(str(len(group.seeds)) for group in self.groups)])
            blocks += [*_tables(grid), textwrap.fill(LEGEND, PAGE_WIDTH)]
        for warning in self.warnings:
            blocks.append(textwrap.fill(f"Warning: {printable(warning)}", PAGE_WIDTH, break_long_words=False))
        return "\n\n".join(blocks)

    __repr__ = __str__  # For notebooks.

    def _measures(self) -> dict[str, Measure]:
        """The title and format of every metric and score, in the order shown."""
        measures = dict(METRICS)
        for run in self.runs:
            measures |= {name: Measure(name) for name in run.metrics if name not in METRICS}
            for name in ("train_loss", "valid_loss", "best_valid_loss"):
                if abs(run.metrics[name] or SMALL_LOSS) < SMALL_LOSS:
                    measures[name] = Measure(METRICS[name].title, ".3g")
        for run in self.runs:
            measures |= {name: MEASURES.get(name, Measure(name))._replace(title=name) for name in run.scores}
        return measures


class CodecComparison(dict[str, Evaluation]):
    """What `audiotrain.compare` returns for codecs: each one's evaluation, by name. It prints as one table."""

    def to_dict(self) -> dict[str, Any]:
        """Plain values that JSON can hold."""
        return dict(self)

    def __str__(self) -> str:
        first = next(iter(self.values()))
        columns = [(name, results["codec"]) for name, results in self.items()]
        if first["real"]:
            columns.insert(0, (ROWS["real"], first["real"]))
        grid = [["codec", *(name for name, _ in columns)]]
        for name, (title, number_format) in measures_among([key for _, row in columns for key in row]).items():
            grid.append([title, *(_measure_text(row.get(name), name, number_format) for _, row in columns)])

        notes = [
            f"{name} was fitted on other audio, in {count(results['fitted_clips'], 'clip')}."
            for name, results in self.items()
            if "fitted_clips" in results
        ]
        notes += dict.fromkeys(f"Not measured. {why}" for results in self.values() for why in results["not_measured"])
        heading = method({key: value for key, value in first.items() if key != "fitted_clips"})
        blocks = [printable(heading), *_tables(grid), "\n".join(map(printable, notes))]
        return "\n\n".join(filter(None, blocks))

    __repr__ = __str__  # For notebooks.


def _estimates(results: Sequence[dict[str, Any]]) -> dict[str, Estimate | None]:
    names = dict.fromkeys(name for result in results for name in result)
    return {name: Estimate.of([result.get(name) for result in results]) for name in names}


def _name_pattern(names: list[str]) -> str:
    """A short name for several runs, such as "seed-*_lr-0.1"."""
    common_start = os.path.commonprefix  # Characters are wanted here, and not whole folders.
    prefix = common_start(names).rstrip(digits)
    suffix = common_start([name.removeprefix(prefix)[::-1] for name in names])[::-1].lstrip(digits)
    return f"{prefix}*{suffix}" if len(names) > 1 and (prefix or suffix) else ",".join(names)


def _grid(heading: str, columns: Sequence[ComparedRun | SeedGroup], measures: dict[str, Measure]) -> Grid:
    """A row for each setting and each measure that has a value, and a column for each run or group."""
    grid = [[heading, *(column.name for column in columns)]]
    grid += [[key, *(_setting_text(column.settings[key]) for column in columns)] for key in columns[0].settings]
    for name, (title, number_format) in measures.items():
        values = [column.scores.get(name, column.metrics.get(name)) for column in columns]
        if any(value is not None for value in values):
            grid.append([title, *(_measure_text(value, name, number_format) for value in values)])
    return grid


def _setting_text(value: Any) -> str:
    """A value as it would be typed in an override."""
    if isinstance(value, str) and value.isprintable():
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


def _measure_text(value: Estimate | float | None, name: str, number_format: str) -> str:
    if not isinstance(value, Estimate):
        return "-" if value is None else format(value, number_format)
    if name in STEP_METRICS:
        return "-".join(format(step, number_format) for step in sorted({min(value.values), max(value.values)}))
    mean = format(value.mean, number_format)
    return f"{mean} ± {value.interval[1] - value.mean:{number_format}}" if value.interval else mean


def _tables(grid: Grid) -> list[str]:
    """A grid as text, in as many tables as it takes to fit the page. Each table repeats the first column."""
    grid = [[printable(cell) for cell in row] for row in grid]
    # Prefer a line for each run, unless that is too wide for the page and a column for each run is narrower.
    line_per_run, column_per_run = _padded(grid), _padded(list(map(list, zip(*grid, strict=True))))
    fits = _width(line_per_run) <= max(PAGE_WIDTH, _width(column_per_run))
    titles, *columns = line_per_run if fits else column_per_run
    tables = [[titles, columns[0]]]
    for column in columns[1:]:
        if _width([*tables[-1], column]) > PAGE_WIDTH:
            tables.append([titles])
        tables[-1].append(column)
    return ["\n".join(GAP.join(line).rstrip() for line in zip(*table, strict=True)) for table in tables]


def _padded(columns: Grid) -> Grid:
    """Pad each column's cells to one width: the first column to the left, and the others to the right."""
    padded = []
    for number, column in enumerate(columns):
        width = max(map(cell_len, column))
        spaces = {cell: " " * (width - cell_len(cell)) for cell in column}
        padded.append([spaces[cell] + cell if number else cell + spaces[cell] for cell in column])
    return padded


def _width(padded_columns: Grid) -> int:
    return cell_len(GAP.join(column[0] for column in padded_columns))
