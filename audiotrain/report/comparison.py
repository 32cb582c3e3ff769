"""Runs side by side: the settings that differ and the metrics, as data and as a table of text."""

import json
import textwrap
from dataclasses import asdict, dataclass
from typing import Any

from rich.cells import cell_len

from audiotrain.metrics.base import MEASURES, Measure
from audiotrain.utils.escaping import printable

PAGE_WIDTH = 120
GAP = "  "
NO_VALUE = "-"
METRICS = {
    "step": Measure("step", ","),
    "train_loss": Measure("train loss", ".3f"),
    "valid_loss": Measure("valid loss", ".3f"),
    "best_valid_loss": Measure("best valid", ".3f"),
    "best_step": Measure("best step", ","),
    "step_seconds": Measure("s/step", ".3g"),
    "evaluated_step": Measure("evaluated at", ","),
}

Grid = list[list[str]]


@dataclass(frozen=True)
class ComparedRun:
    """`metrics` has the keys of METRICS, and `scores` the model's measures in the newest kept evaluation.

    A metric that the run has not logged is None.
    """

    name: str
    path: str
    settings: dict[str, Any]
    metrics: dict[str, float | None]
    scores: dict[str, float]


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `audiotrain.compare` returns. It prints as a table, followed by its warnings."""

    runs: list[ComparedRun]
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Plain values, fit for JSON."""
        return asdict(self)

    def __str__(self) -> str:
        grid = [[printable(cell) for cell in row] for row in self._grid()]
        blocks = [_aligned(block) for block in _split_to_fit(_oriented(grid))]
        for warning in self.warnings:
            blocks.append(textwrap.fill(f"Warning: {printable(warning)}", PAGE_WIDTH, break_long_words=False))
        return "\n\n".join(blocks)

    __repr__ = __str__  # For notebooks.

    def _grid(self) -> Grid:
        """A row for each setting and metric, and a column for each run."""
        grid = [["run", *(run.name for run in self.runs)]]
        for key in self.runs[0].settings:
            grid.append([key, *(_setting_text(run.settings[key]) for run in self.runs)])
        for name, measure in METRICS.items():
            values = [run.metrics[name] for run in self.runs]
            if any(value is not None for value in values):
                grid.append([measure.title, *(_number_text(value, measure) for value in values)])

        score_names: dict[str, float] = {}
        for run in self.runs:
            score_names |= run.scores
        for name in score_names:
            measure = MEASURES.get(name, Measure(name))
            grid.append([name, *(_number_text(run.scores.get(name), measure) for run in self.runs)])
        return grid


def _setting_text(value: Any) -> str:
    """As one would type it."""
    if isinstance(value, str) and value.isprintable():
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


def _number_text(value: float | None, measure: Measure) -> str:
    return NO_VALUE if value is None else format(value, measure.number_format)


def _oriented(run_per_column: Grid) -> Grid:
    """A line for each run, unless that is too wide for the page and a column for each run is narrower."""
    run_per_line = [list(column) for column in zip(*run_per_column, strict=True)]
    if _width(run_per_line) <= max(PAGE_WIDTH, _width(run_per_column)):
        return run_per_line
    return run_per_column


def _split_to_fit(grid: Grid) -> list[Grid]:
    """The columns in groups that fit the page. Each group starts with the first column, which names the rows."""

    def block(start: int, end: int) -> Grid:
        return [[row[0], *row[start:end]] for row in grid]

    blocks = []
    start = 1
    for column in range(2, len(grid[0])):
        if _width(block(start, column + 1)) > PAGE_WIDTH:
            blocks.append(block(start, column))
            start = column
    return [*blocks, block(start, len(grid[0]))]


def _column_widths(grid: Grid) -> list[int]:
    return [max(map(cell_len, column)) for column in zip(*grid, strict=True)]


def _width(grid: Grid) -> int:
    widths = _column_widths(grid)
    return sum(widths) + len(GAP) * (len(widths) - 1)


def _aligned(grid: Grid) -> str:
    """The first column to the left, and the others to the right."""
    title_width, *widths = _column_widths(grid)
    lines = []
    for title, *cells in grid:
        line = title + " " * (title_width - cell_len(title))
        for cell, width in zip(cells, widths, strict=True):
            line += GAP + " " * (width - cell_len(cell)) + cell
        lines.append(line.rstrip())
    return "\n".join(lines)
