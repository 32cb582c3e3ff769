import json
import random

import numpy as np
import pytest
import torch
from helpers import RELEASE, corpus_at
from transformers.utils import logging

import audiotrain
from audiotrain import UserError
from audiotrain.checkpoints.history import flat_scores
from audiotrain.metrics import music, speech
from audiotrain.metrics.base import Evaluation, Metric, metrics_for, plug_in_scores
from audiotrain.metrics.music import Scorer
from audiotrain.utils import registry

CPU = torch.device("cpu")
ROWS = ("real", "codec", "model")


@pytest.fixture(autouse=True)
def no_metric_stays_registered(monkeypatch):
    monkeypatch.setitem(registry.REGISTERED, "metric", {})


def add_metric(kind, measure=lambda sounds, texts, rate: 1.0, **attributes):
    metric_class = type(kind, (Metric,), {"__call__": staticmethod(measure), **attributes})
    return audiotrain.register("metric", kind)(metric_class)


def careless_peak(sounds, texts, rate):
    """It draws from every global generator, and overwrites the audio."""
    assert len(sounds) == len(texts) > 0
    assert rate == 8000
    random.random()
    np.random.random()
    torch.rand(1)
    peak = max(abs(sound).max() for sound in sounds)
    sounds[0][:] = np.nan
    return peak


def global_state():
    generators = (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2])
    return generators, torch.get_rng_state().tolist(), logging.get_verbosity(), logging.is_progress_bar_enabled()


def judge_music(metrics, clap_folder):
    model = audiotrain.load(RELEASE / "music_export")
    clips = corpus_at(RELEASE / "songs").clips
    return lambda: music.evaluate(model, clips, clips, None, Scorer(str(clap_folder), CPU), 2, 0, metrics)


def judge_speech(metrics, clap_folder):
    model = audiotrain.load(RELEASE / "voice_export")
    clips = corpus_at(RELEASE / "beeps").clips

    def judge():
        asr = speech.EvaluationASR("openai/whisper-tiny", "en", CPU)
        return speech.evaluate(model, clips, asr, 1, 0, metrics)

    return judge


@pytest.mark.parametrize(
    ("task", "prepare"), [("music", judge_music), pytest.param("speech", judge_speech, marks=pytest.mark.slow)]
)
def test_a_metric_scores_all_three_rows_and_global_state_is_left_alone(task, prepare, clap_folder):
    add_metric("peak", careless_peak)
    add_metric("peak_again", careless_peak)
    judge = prepare(metrics_for(task, None), clap_folder)
    before = global_state()
    results = json.loads(json.dumps(judge()))
    assert global_state() == before
    assert len({results[row]["peak"] for row in ROWS}) == 3
    assert all(results[row]["peak"] == results[row]["peak_again"] for row in ROWS)
    assert "model/peak" in flat_scores(results)


def test_metrics_are_chosen_by_name_or_by_task():
    add_metric("any_task")
    add_metric("pitch", tasks=("speech",))
    assert [metric.kind for metric in metrics_for("music", None)] == ["any_task"]
    assert [metric.kind for metric in metrics_for("speech", ["pitch"])] == ["pitch"]
    assert metrics_for("speech", []) == []
    with pytest.raises(UserError, match="pitch judges speech, and this is a music model"):
        metrics_for("music", ["pitch"])
    with pytest.raises(UserError, match="The metric loudness is not installed"):
        metrics_for("music", ["loudness"])


@pytest.mark.parametrize("kind", ["wer", "perplexity_2"])
def test_a_metric_cannot_take_the_name_of_a_built_in_measure(kind):
    add_metric(kind)
    with pytest.raises(UserError, match="name of a built-in measure"):
        metrics_for("music", None)


@pytest.mark.parametrize("result", [float("nan"), np.inf, None, "1", [1.0], {"a": 1}, np.ones(2), 1j])
def test_a_result_that_is_no_finite_number_is_refused(result):
    metric = add_metric("odd", lambda *_: result)()
    with pytest.raises(UserError, match=r"The metric odd gave .* for the real audio"):
        plug_in_scores([metric], {"real": []}, [], 8000)


def test_stored_results_print_as_a_table_without_the_plug_in():
    scores = {"uninstalled": 1.23456, "wer": 0.25}
    facts = {"asr": "whisper", "clips": 2, "split": "test", "step": 1500, "weights": "ema", "not_measured": ["Why."]}
    assert str(Evaluation(facts | dict.fromkeys(ROWS, scores))).splitlines() == [
        "Step 1,500, ema weights: 2 test clips, transcribed by whisper",
        "                                  real audio  codec round trip             model",
        "word errors (WER)                      25.0%             25.0%             25.0%",
        "uninstalled                            1.235             1.235             1.235",
        "Not measured. Why.",
    ]
