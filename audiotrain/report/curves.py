"""Loss curves as SVG coordinates, and a verdict on whether the run is overfitting."""

import math
from typing import NamedTuple

import numpy as np

from audiotrain.checkpoints import history

WIDTH = 800
HEIGHT = 260
MAX_TICK_GAPS = 7
MIN_STEP_RANGE = 5
MIN_LOSS_RANGE = 0.01

# Smoothing averages this many points into one, as long as the number of points stays within the bounds.
POINTS_PER_AVERAGE = 4
MIN_POINTS = 30
MAX_POINTS = 200

CLEAR_SHARE = 0.01  # A loss that is not in nats has no known scale, so a clear difference is this share of it.
TREND_POINTS = 10  # Training loss is noisy, so its level is the mean of this many.

Curve = list[tuple[int, float]]  # (step, value) pairs.


class Chart(NamedTuple):
    """In the SVG's coordinates: each curve's points, and each tick's position and label."""

    lines: dict[str, list[tuple[float, float]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def loss_curves(records: list[history.Record]) -> tuple[Curve, Curve]:
    """A run's training loss and validation loss."""
    train, valid = (history.by_step(records, history.loss_name(records, stage)) for stage in ("train", "valid"))
    return list(train.items()), list(valid.items())


def _smoothed(points: Curve) -> Curve:
    """The means of neighbouring points."""
    wanted = int(np.clip(len(points) // POINTS_PER_AVERAGE, MIN_POINTS, MAX_POINTS))
    groups = np.array_split(np.array(points), min(wanted, len(points)))
    return [(int(group[:, 0].mean()), float(group[:, 1].mean())) for group in groups]


def chart(train: Curve, valid: Curve) -> Chart | None:
    """Both curves on shared axes, with the training loss smoothed. None if neither has a point."""
    if not train and not valid:
        return None
    curves = {"training": _smoothed(train) if train else [], "validation": valid}
    steps, losses = zip(*curves["training"], *valid, strict=True)
    step_ticks = _ticks(0, max(*steps, MIN_STEP_RANGE))
    min_range = MIN_LOSS_RANGE * min(max(map(abs, losses)) or 1, 1)
    loss_ticks = _ticks(min(losses), max(*losses, min(losses) + min_range))

    def x(step: float) -> float:
        return round(WIDTH * step / step_ticks[-1], 1)

    def y(loss: float) -> float:
        return round(HEIGHT * (loss_ticks[-1] - loss) / (loss_ticks[-1] - loss_ticks[0]), 1)

    return Chart(
        lines={name: [(x(step), y(loss)) for step, loss in points] for name, points in curves.items()},
        x_ticks=[(x(tick), f"{tick:,.0f}") for tick in step_ticks],
        y_ticks=[(y(tick), f"{tick:g}") for tick in loss_ticks],
    )


def _ticks(low: float, high: float) -> list[float]:
    """Evenly spaced round numbers that enclose the range."""
    span = high - low
    power_of_ten = 10 ** math.floor(math.log10(span / 5))
    round_gaps = [power_of_ten * factor for factor in (1, 2, 5, 10)]
    gap = min(gap for gap in round_gaps if span / gap <= MAX_TICK_GAPS)
    multiples = range(math.floor(low / gap), math.ceil(high / gap) + 1)
    return [float(f"{multiple * gap:.9g}") for multiple in multiples]


def verdict_on(records: list[history.Record]) -> tuple[str, bool]:
    """A sentence on whether a run is overfitting, and whether it is bad news. It uses the best checkpoint's metric."""
    valid = list(history.validation_losses(records).items())
    if len(valid) < 2:
        return "There are too few validation results to say whether this run is overfitting.", False
    best_step, best = min(valid, key=lambda point: point[1])
    (_, previous), (last_step, last) = valid[-2:]
    metric = history.validation_metric(records)
    name = "validation error" if metric == history.VALIDATION_ERROR else "validation loss"
    margin, shown = (CLEAR_SHARE * abs(best), ".4g") if metric == "valid/loss" else (history.CLEAR_DIFFERENCE, ".3f")
    if last <= best + margin:
        trend = "is still falling" if last < previous - margin / 2 else "has levelled off"
        return f"No sign of overfitting: {name} {trend}, at {last:{shown}}.", False

    rise = f"{name} was lowest at step {best_step:,} ({best:{shown}}) and is {last:{shown}} at step {last_step:,}"
    train, _ = loss_curves(records)
    if _has_risen_since(train, best_step):
        return f"This run is getting worse: {rise}, and training loss has risen. Lower optim.lr.", True
    return f"This run is overfitting: {rise}. Add data, or set optim.patience to stop such a run early.", True


def _has_risen_since(train: Curve, since: int) -> bool:
    earlier = [loss for step, loss in train if step <= since][-TREND_POINTS:]
    if not earlier:
        return False
    latest = [loss for _, loss in train[-len(earlier) :]]
    return bool(np.mean(latest) > np.mean(earlier))
