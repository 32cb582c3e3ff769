"""Measures that plug-ins add to an evaluation."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from audiotrain.metrics.results import MEASURES
from audiotrain.utils import registry
from audiotrain.utils.errors import UserError, listing

# A plug-in may be older than these built-in measures, and takes their place.
REPLACEABLE = ("mos", "speaker_similarity", "melody", "other_melody")


class Metric(ABC):
    """One number for a set of clips, which an evaluation shows beside its built-in measures.

    Register a subclass with `@audiotrain.register("metric", KIND)`, or declare it in the entry point group
    `audiotrain.metric`. It is made with no arguments, and then called three times: on real held-out audio, on that
    audio's round trip through the codec, and on what the model makes of the same texts. The results are stored
    under KIND, and can be read where the plug-in is not installed.

        @audiotrain.register("metric", "peak")
        class Peak(audiotrain.Metric):
            def __call__(self, sounds, texts, sample_rate):
                return max(abs(sound).max() for sound in sounds)
    """

    kind: ClassVar[str]  # Registering sets it.
    tasks: ClassVar[Sequence[str]] = ("music", "speech")  # The models that it can judge.

    @abstractmethod
    def __call__(self, sounds: list[np.ndarray], texts: list[str], sample_rate: int) -> float:
        """A finite number for all the clips together.

        `sounds` are mono float32 samples, of lengths that may differ. `texts` has the caption or the transcript of
        each, which is "" for a clip that has none.
        """


def metrics_for(task: str, kinds: Sequence[str] | None) -> list[Metric]:
    """The metrics that `kinds` names or, for None, every installed one that suits the task."""
    names = registry.kinds("metric") if kinds is None else dict.fromkeys(kinds)
    metrics = []
    for kind in names:
        metric_class = registry.lookup("metric", kind)
        tasks = _tasks_of(metric_class)
        if task in tasks:
            _check_kind(kind)
            metrics.append(metric_class())
        elif kinds is not None:
            raise UserError(f"The metric {kind} judges {listing(tasks)}, and this is a {task} model. Leave it out.")
    return metrics


def plug_in_scores(
    metrics: Sequence[Metric], sounds: Mapping[str, Sequence[np.ndarray]], texts: Sequence[str], sample_rate: int
) -> dict[str, dict[str, float]]:
    """For each row of `sounds`, every metric's score under its kind."""
    scores: dict[str, dict[str, float]] = {row: {} for row in sounds}
    for metric in metrics:
        kind = registry.kind_of("metric", type(metric))
        _check_kind(kind)
        for row, clips in sounds.items():
            copies = [clip.copy() for clip in clips]  # One metric must not change what the next one hears.
            result = metric(copies, list(texts), sample_rate)
            scores[row][kind] = _finite_number(result, kind, row)
    return scores


def _tasks_of(metric_class: type[Metric]) -> Sequence[str]:
    if isinstance(metric_class.tasks, str):
        return [metric_class.tasks]
    return metric_class.tasks


def _check_kind(kind: str) -> None:
    if kind in REPLACEABLE:
        return
    # Flat scores name each codebook's perplexity with its number.
    if kind in MEASURES or re.fullmatch(r"perplexity_\d+", kind):
        raise UserError(f"The metric {kind} has the name of a built-in measure. Register it under another name.")


def _finite_number(result: Any, kind: str, row: str) -> float:
    """A Python float from any scalar, such as NumPy's or torch's."""
    is_scalar = hasattr(result, "__float__") and getattr(result, "ndim", 0) == 0 and not isinstance(result, str)
    if is_scalar and math.isfinite(result):
        return float(result)
    raise UserError(
        f"The metric {kind} gave {result!r:.60} for the {row} audio. Make its __call__ return one finite number."
    )
