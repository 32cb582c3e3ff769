"""The one way to a model's scores, during a run and after it."""

from audiotrain.metrics.base import Evaluation, metrics_for
from audiotrain.models.base import AudioLM
from audiotrain.tasks import TASKS
from audiotrain.tasks.base import EvaluationData, Judges


def evaluate_model(model: AudioLM, data: EvaluationData, judges: Judges, limit: int, seed: int) -> Evaluation:
    """The caller adds which `step` and `weights` the model holds."""
    metrics = metrics_for(model.makes, judges.metrics)
    scores = TASKS[model.task].measure(model, data, judges, metrics, limit, seed)
    return Evaluation(scores, split=data.split)
