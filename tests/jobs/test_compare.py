import json
from pathlib import Path

import pytest
import yaml
from helpers import RELEASE

from audiotrain import UserError
from audiotrain.checkpoints.folder import RunFolder
from audiotrain.checkpoints.run import Run
from audiotrain.commands.compare import compare

RELEASED = RunFolder(RELEASE / "music")


def make_run(name, changes=None, losses=(3.0, 2.0, 2.5)):
    """The release's music run under other settings, with a checkpoint and a validation loss every ten steps."""
    config = RELEASED.read_config() | {"run_dir": name}
    for key, value in (changes or {}).items():
        *sections, leaf = key.split(".")
        node = config
        for section in sections:
            node = node.setdefault(section, {})
        node[leaf] = value
    run = RunFolder(Path(name))
    run.write_config(yaml.safe_dump(config, sort_keys=False))
    run.write_data_report(RELEASED.read_data_report())
    run.rewind(0)
    run.checkpoints.mkdir()
    for number, loss in enumerate(losses, 1):
        run.log({"step": 10 * number, "train/ce": loss - 1, "valid/ce": loss, "time/step": number / 10})
        run.checkpoint(10 * number).touch()
    return run


def evaluation(step, clips=4, **scores):
    facts = {"step": step, "weights": "ema", "split": "validation", "clips": clips, "seconds": 1}
    return facts | {"real": scores, "codec": scores, "model": scores}


def test_the_settings_that_differ_are_printed_beside_the_metrics(cli):
    make_run("a")
    make_run("b", {"optim.lr": 0.1, "callbacks.schedule.lr": 0.1}, losses=(4.0, 3.5))
    assert cli("compare", "a", "b").splitlines() == [
        "run  optim.lr  step  train loss  valid loss  best valid  best step  s/step",
        "a       0.006    30       1.500       2.500       2.000         20     0.2",
        "b         0.1    20       2.500       3.500       3.500         20    0.15",
    ]
    first, second = json.loads(cli("compare", "a", "--json", "b"))["runs"]
    assert first["metrics"]["best_valid_loss"] == 2
    assert second["settings"] == {"optim.lr": 0.1}


def test_what_only_another_release_changes_is_left_out():
    later_release = {
        "optim.patience": None,
        "callbacks.added": {"_target_": "audiotrain.training.callbacks.added.Added", "every_steps": 5},
        "codec._target_": "audiotrain.moved.Spectral",
    }
    comparison = compare(RELEASED.path, make_run("later", later_release).path)
    assert comparison.runs[0].settings == {}
    assert comparison.warnings == []


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"optim.patience": 3}, "optim.patience"),
        ({"callbacks.schedule.lr": 0.5}, "callbacks.schedule.lr"),
        ({"callbacks.watchdog": None}, "callbacks.watchdog._target_"),
        ({"callbacks.mine": {"_target_": "my.Callback"}}, "callbacks.mine._target_"),
    ],
)
def test_a_new_key_or_a_callback_that_is_set_directly_is_shown(changes, key):
    assert key in compare(make_run("a").path, make_run("b", changes).path).runs[0].settings


def test_perplexity_is_that_of_the_real_audio_and_not_of_the_models_own_samples():
    make_run("a").keep_evaluation(
        evaluation(30, perplexity=[3], copied=0.1) | {"real": {"perplexity": [10], "copied": 0}}
    )
    assert compare("a").runs[0].scores == {"perplexity_1": 10, "copied": 0.1}


def test_a_sweeps_folder_stands_for_its_runs_in_numeric_order_within_the_page():
    widths = range(8, 168, 8)
    for width in widths:
        run = make_run(f"sweep/transformer_lm.dim-{width}", {"transformer_lm.dim": width})
        run.keep_evaluation(evaluation(30, perplexity=[9, 8, 7, 6], brightness=width))
    comparison = compare("sweep")
    assert [run.name for run in comparison.runs] == [f"transformer_lm.dim-{width}" for width in widths]
    assert comparison.runs[0].scores["brightness"] == 8
    assert "perplexity_4" in str(comparison)
    assert max(map(len, str(comparison).splitlines())) <= 120
    assert compare([Run(run.path) for run in comparison.runs]) == comparison


def test_a_run_with_a_sweep_inside_brings_it_along_only_when_given_alone():
    for name in ("run", "run/lr-1", "other"):
        make_run(name)
    assert [run.name for run in compare("run").runs] == ["run", "run/lr-1"]
    assert [run.name for run in compare("run", "other", "./run").runs] == ["run", "other"]


def test_a_checkpoint_shows_each_run_as_of_its_step():
    make_run("a").keep_evaluation(evaluation(30, key=0.5))
    make_run("just_started", losses=())
    comparison = compare("a", "just_started", checkpoint="best")
    best, unstarted = comparison.runs
    assert (best.metrics["step"], best.metrics["valid_loss"], best.scores) == (20, 2, {})
    assert set(unstarted.metrics.values()) == {None}
    assert "just_started has no checkpoint yet" in str(comparison)
    assert compare("a", "just_started").warnings == []
    with pytest.raises(UserError, match="saved step: 10, 20, 30"):
        compare("a", "just_started", checkpoint=15)


def test_losses_and_scores_that_are_not_comparable_get_a_warning():
    make_run("a").keep_evaluation(evaluation(30, key=0.5))
    make_run("codec", {"codec.codebooks": 8})
    make_run("path", {"datasource.train": "elsewhere"})
    make_run("files").write_data_report({"overview": ["Clips 7"], "problems": []})
    make_run("judge").keep_evaluation(evaluation(30, clips=9, key=0.5))
    expected = {
        "codec": "different codecs (codec.codebooks)",
        "path": "differ in datasource.train",
        "files": "different data",
        "judge": "made in different ways",
    }
    for name, words in expected.items():
        (warning,) = compare("a", name).warnings
        assert words in warning


def test_what_a_fine_tune_inherits_is_not_taken_for_a_difference():
    comparison = compare(RELEASE / "music", RELEASE / "lora")
    assert comparison.runs[1].settings["init_from"] == "music_export"
    assert "inherited" not in comparison.runs[1].settings.values()
    (warning,) = comparison.warnings
    assert "init_from decides a run's codec" in warning


def test_released_runs_that_differ_in_much_get_a_column_each():
    lines = str(compare(RELEASE / "music", RELEASE / "voice")).splitlines()
    assert lines[0].split() == ["run", "music", "voice"]
    assert any("different data" in line for line in lines)


def test_what_is_no_run_is_refused(cli):
    Path("empty").mkdir()
    assert "empty is not a run folder" in cli("compare", RELEASED.path, "empty", code=2)
    assert "does not exist" in cli("compare", "nowhere", code=2)
    assert "best, last or a step" in cli("compare", RELEASED.path, "--checkpoint", "first", code=2)
    with pytest.raises(UserError, match="nothing to compare"):
        compare([])
