"""`evaluate_model`, through which both training and the `evaluate` command score a model."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from audiotrain.corpus.clip import Clip
from audiotrain.labelling.embeddings import DEFAULT_CLAP, Scorer
from audiotrain.metrics import music, speech
from audiotrain.metrics.base import Evaluation, metrics_for
from audiotrain.models.base import AudioLM
from audiotrain.models.tts import TTSModel
from audiotrain.utils.errors import UserError

DEFAULT_ASR = "openai/whisper-base"


class EvaluationData(NamedTuple):
    held_out: Sequence[Clip]
    split: str  # The held-out clips' split: test, validation or given.
    trained_on: Sequence[Clip]
    training_tokens: Iterable[np.ndarray] | None  # [K, T] for each variant of each training clip. None without a cache.
    text_file: speech.TextFile | None = None  # For speech: what the model says, in place of the held-out texts.


class Judges(NamedTuple):
    """The pretrained models and plug-ins that score audio. None selects the default."""

    scorer: str | None = None
    asr: str | None = None
    metrics: Sequence[str] | None = None


def evaluate_model(model: AudioLM, data: EvaluationData, judges: Judges, limit: int, seed: int) -> Evaluation:
    """Scores for the rows real, codec and model, on at most `limit` clips. The caller adds `step` and `weights`."""
    metrics = metrics_for(model.makes, judges.metrics)
    if isinstance(model, TTSModel):
        asr = speech.EvaluationASR(judges.asr or DEFAULT_ASR, model.speaking.language, model.device)
        scores = speech.evaluate(model, data.held_out, asr, limit, seed, metrics, data.trained_on, data.text_file)
        return Evaluation(scores, split=data.split)

    scorer = None
    not_measured = []
    try:
        if judges.scorer != "none":
            scorer = Scorer(judges.scorer or DEFAULT_CLAP, model.device)
    except UserError as error:
        if judges.scorer:
            raise
        not_measured.append(f"Distance and similarity need a scorer. {error}")
    scores = music.evaluate(model, data.held_out, data.trained_on, data.training_tokens, scorer, limit, seed, metrics)
    scores["not_measured"] += not_measured
    return Evaluation(scores, split=data.split)
