"""Loss curves as coordinates for an SVG, and what they say in words."""

import math
from typing import Any, NamedTuple

import numpy as np

WIDTH, HEIGHT = 800, 260
MOST_POINTS = 200
OVERFIT_NATS = 0.02

Curve = list[tuple[int, float]]


class Chart(NamedTuple):
    lines: dict[str, list[tuple[float, float]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def curve(records: list[dict[str, Any]], name: str) -> Curve:
    return [(record["step"], record[name]) for record in records if name in record]


def smoothed(points: Curve) -> Curve:
    groups = np.array_split(np.array(points), min(len(points), max(min(len(points) // 4, MOST_POINTS), 30)))
    return [(int(group[:, 0].mean()), float(group[:, 1].mean())) for group in groups]


def chart(curves: dict[str, Curve]) -> Chart:
    steps, values = zip(*(point for points in curves.values() for point in points), strict=True)
    xs, ys = _ticks(0, max(*steps, 5)), _ticks(min(values), max(*values, min(values) + 0.01))

    def x(step: float) -> float:
        return round(WIDTH * step / xs[-1], 1)

    def y(value: float) -> float:
        return round(HEIGHT * (ys[-1] - value) / (ys[-1] - ys[0]), 1)

    lines = {name: [(x(step), y(value)) for step, value in points] for name, points in curves.items()}
    return Chart(lines, [(x(tick), f"{tick:,.0f}") for tick in xs], [(y(tick), f"{tick:g}") for tick in ys])


def _ticks(low: float, high: float) -> list[float]:
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 7)
    return [round(n * gap, 9) for n in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def verdict(train: Curve, valid: Curve) -> tuple[str, bool]:
    """Whether the run is overfitting: in words, and as a flag."""
    if len(valid) < 2:
        return "There are too few validation results to say whether this run is overfitting.", False
    (best_step, best), (last_step, last) = min(valid, key=lambda point: point[1]), valid[-1]
    if last <= best + OVERFIT_NATS:
        trend = "is still falling" if last < valid[-2][1] - OVERFIT_NATS / 2 else "has levelled off"
        return f"No sign of overfitting: validation loss {trend}, at {last:.3f}.", False
    rise = f"validation loss was lowest at step {best_step:,} ({best:.3f}) and is {last:.3f} at step {last_step:,}"
    then = [value for step, value in train if step <= best_step][-10:]
    if then and np.mean([value for _, value in train[-len(then) :]]) > np.mean(then):
        return f"This run is getting worse: {rise}, and training loss has risen. Lower optim.lr.", True
    return f"This run is overfitting: {rise}. Use the checkpoint nearest that step, add data, or train less.", True
