"""Loss curves as coordinates for an SVG, and what they say in words."""

import math
from typing import Any, NamedTuple

import numpy as np

from audiotrain.checkpoints import history
from audiotrain.checkpoints.history import CLEAR_DIFFERENCE

WIDTH = 800
HEIGHT = 260
MAX_TICK_GAPS = 7
MIN_STEP_RANGE = 5
MIN_LOSS_RANGE = 0.01

# Smoothing averages this many points into one, as far as that leaves a number of points within these bounds.
POINTS_PER_AVERAGE = 4
MIN_POINTS = 30
MAX_POINTS = 200

TREND_POINTS = 10  # Training loss is noisy, so its level is the mean of this many.

Curve = list[tuple[int, float]]  # Steps and their values.


class Chart(NamedTuple):
    """In the SVG's coordinates: each curve's points, and each tick's position and label."""

    lines: dict[str, list[tuple[float, float]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def curve(records: list[dict[str, Any]], name: str) -> Curve:
    return [(record["step"], record[name]) for record in records if name in record]


def smoothed(points: Curve) -> Curve:
    """The means of neighbouring points."""
    wanted = int(np.clip(len(points) // POINTS_PER_AVERAGE, MIN_POINTS, MAX_POINTS))
    groups = np.array_split(np.array(points), min(wanted, len(points)))
    return [(int(group[:, 0].mean()), float(group[:, 1].mean())) for group in groups]


def chart(curves: dict[str, Curve]) -> Chart:
    """Curves on shared axes. At least one of them must have a point."""
    all_points = [point for points in curves.values() for point in points]
    steps, losses = zip(*all_points, strict=True)
    step_ticks = _ticks(0, max(*steps, MIN_STEP_RANGE))
    loss_ticks = _ticks(min(losses), max(*losses, min(losses) + MIN_LOSS_RANGE))

    def x(step: float) -> float:
        return round(WIDTH * step / step_ticks[-1], 1)

    def y(loss: float) -> float:
        return round(HEIGHT * (loss_ticks[-1] - loss) / (loss_ticks[-1] - loss_ticks[0]), 1)

    lines = {}
    for name, points in curves.items():
        lines[name] = [(x(step), y(loss)) for step, loss in points]
    return Chart(
        lines,
        x_ticks=[(x(tick), f"{tick:,.0f}") for tick in step_ticks],
        y_ticks=[(y(tick), f"{tick:g}") for tick in loss_ticks],
    )


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers at even gaps, which enclose the range."""
    span = high - low
    power_of_ten = 10 ** math.floor(math.log10(span / 5))
    round_gaps = [power_of_ten * factor for factor in (1, 2, 5, 10)]
    gap = min(gap for gap in round_gaps if span / gap <= MAX_TICK_GAPS)
    multiples = range(math.floor(low / gap), math.ceil(high / gap) + 1)
    return [round(multiple * gap, 9) for multiple in multiples]


def verdict_on(records: list[history.Record]) -> tuple[str, bool]:
    """How a run is going, by the figures that choose its best checkpoint."""
    is_voice = history.validation_metric(records) == history.VALIDATION_ERROR
    valid = list(history.validation_losses(records).items())
    return verdict(curve(records, history.TRAINING_LOSS), valid, "validation error" if is_voice else "validation loss")


def verdict(train: Curve, valid: Curve, measure: str = "validation loss") -> tuple[str, bool]:
    """How the run is going, in words, and whether that is cause for worry."""
    if len(valid) < 2:
        return "There are too few validation results to say whether this run is overfitting.", False
    best_step, best = min(valid, key=lambda point: point[1])
    last_step, last = valid[-1]
    if last <= best + CLEAR_DIFFERENCE:
        _, previous = valid[-2]
        trend = "is still falling" if last < previous - CLEAR_DIFFERENCE / 2 else "has levelled off"
        return f"No sign of overfitting: {measure} {trend}, at {last:.3f}.", False

    rise = f"{measure} was lowest at step {best_step:,} ({best:.3f}) and is {last:.3f} at step {last_step:,}"
    if _has_risen_since(train, best_step):
        return f"This run is getting worse: {rise}, and training loss has risen. Lower optim.lr.", True
    advice = "Add data, or set optim.patience to stop such a run early."
    return f"This run is overfitting: {rise}. {advice}", True


def _has_risen_since(train: Curve, since: int) -> bool:
    earlier = [loss for step, loss in train if step <= since][-TREND_POINTS:]
    if not earlier:
        return False
    latest = [loss for _, loss in train[-len(earlier) :]]
    return bool(np.mean(latest) > np.mean(earlier))
