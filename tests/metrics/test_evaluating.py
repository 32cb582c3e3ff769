import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import make_songs, metrics
from lightning_utilities.core.imports import RequirementCache

import audiotrain
from audiotrain.corpus import demo
from audiotrain.metrics.music import perplexity
from audiotrain.nn.conditioners import Prompt


def test_perplexity_for_each_codebook_adds_up_to_the_loss(trained):
    model = audiotrain.load(trained)
    prompt = Prompt("a flute tune")
    tokens = model.to_tokens(demo.tune("flute", "D", 120, np.random.default_rng(0))[:32000])
    loss = model.lm.loss(tokens[None], model.context([prompt])).item() / tokens.numel()
    assert np.log(perplexity(model, [tokens], [prompt])).mean() == pytest.approx(loss, rel=1e-5)


def test_evaluate_scores_music_beside_real_audio_and_its_round_trip(cli, trained, clap_folder):
    shutil.copytree(trained, "run")
    found = json.loads(cli("evaluate", "run", "--dset", make_songs(Path("new"), 4), "--scorer", clap_folder, "--json"))
    assert (found["scorer"], found["clips"]) == (str(clap_folder), 4)
    for row in ("real", "codec", "model"):
        assert len(found[row]["perplexity"]) == 4
        assert found[row].keys() >= {"fad", "text_similarity", "copied"}
    assert found["real"]["most_copied"] == 1  # These are the training songs again.
    assert found["model"]["copied"] == 0
    assert "codec round trip" in cli("evaluate", "run", "--scorer", "none")
    cli("export", "run", "out")
    assert "`model/perplexity_1`" in Path("out/README.md").read_text()


@pytest.mark.slow
def test_a_model_that_has_learnt_its_song_by_heart_is_shown_to_copy(train, cli):
    Path("one").mkdir()
    audiotrain.audio.write("one/a.wav", demo.tune("piano", "D", 150, np.random.default_rng(0))[:48000], 32000)
    train("optim.steps=150", "optim.lr=2e-2", "cache.variants=1", "dataset.segment_duration=2", dset="one")
    printed = cli("evaluate", "run", "--dset", "one", "--scorer", "none")
    assert "trained on 1 file of these" in printed
    assert "Step 150, ema weights" in printed
    assert json.loads(Path("run/evaluations/given_step_000150_ema.json").read_text())["model"]["copied"] > 0.9
    cli("report", "run")  # One song leaves nothing to hold out, so this result is all that the report can show.
    assert "copied from training" in Path("run/report.html").read_text()
    cli("export", "run", "out")
    assert "model/copied" not in Path("out/README.md").read_text()


def test_what_cannot_be_measured_is_said_with_the_remedy(cli, trained, monkeypatch):
    cli("export", trained, "out")
    config = Path("out/config.json")
    config.write_text(config.read_text().replace('"window": 50', '"window": 150'))
    assert "--dset PATH" in cli("evaluate", "out", code=2)
    make_songs(Path("new")).joinpath("7.json").write_text('{"bpm": 120}')
    monkeypatch.setattr("audiotrain.metrics.evaluation.DEFAULT_CLAP", "./no-clap")
    printed = cli("evaluate", "out", "--dset", "new")
    for remedy in ("Key needs captions", "need the training audio", "openai/whisper-tiny"):
        assert remedy in printed
    assert "Cannot load the scorer" in cli("evaluate", "out", "--dset", "new", "--scorer", "./no-clap", code=2)


def test_a_run_evaluates_at_intervals_without_changing_its_weights(train):
    train(run="plain")
    train("evaluate.every_steps=2", "evaluate.scorer=none", "logger=csv")
    assert [step for step, _ in metrics("run", "evaluate/model/perplexity_1")] == [2, 4]
    assert metrics("run", "train/ce") == metrics("plain", "train/ce")
    assert "train/ce" in Path("run/csv/version_0/metrics.csv").read_text()


def test_a_run_without_a_cache_says_that_it_cannot_measure_copying(train, cli):
    train("evaluate.every_steps=4", "evaluate.scorer=none", "cache.use=false")
    assert metrics("run", "evaluate/model/perplexity_1")
    assert not metrics("run", "evaluate/model/copied")
    cli("report", "run")
    assert "Copying needs cache.use=true" in Path("run/report.html").read_text()


def test_a_logger_that_is_not_installed_is_named_before_training(train, monkeypatch):
    monkeypatch.setattr("lightning.pytorch.loggers.wandb._WANDB_AVAILABLE", RequirementCache("wandb_that_is_missing"))
    assert "pip install" in train("logger=wandb", code=2)


@pytest.mark.slow
def test_given_audio_is_read_with_overrides_or_else_with_the_runs_own_settings(cli, train, songs):
    for name in ("own.txt", "other.txt"):
        Path(name).write_text("".join(f"a tune|{songs}/{n}.wav|in C major\n" for n in range(8)))
    columns = "datasource.columns=[text,file,key]"
    train(columns, dset="own.txt")
    cli("export", "run", "export")
    given = ["--dset", "other.txt", "--scorer", "none", "--limit", "2"]
    assert "datasource.columns" in cli("evaluate", "export", *given, code=2)
    assert "perplexity" in cli("evaluate", "export", *given, columns)
    assert "perplexity" in cli("evaluate", "run", *given)
    assert "perplexity" in cli("evaluate", "run", *given, "--dset", songs)


@pytest.mark.parametrize(
    ("override", "advice"), [("optim.lr=1", "has no effect"), ("datasource.layout=table", "--dset")]
)
def test_an_override_that_would_change_nothing_is_refused(cli, trained, override, advice):
    assert advice in cli("evaluate", trained, override, code=2)
