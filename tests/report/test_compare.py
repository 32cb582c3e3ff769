import json
import re
import statistics
from pathlib import Path

import pytest
import yaml
from helpers import RELEASE

from audiotrain import UserError
from audiotrain.checkpoints.folder import Run, RunFolder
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
    make_run("a").write_evaluation(
        evaluation(30, perplexity=[3], copied=0.1) | {"real": {"perplexity": [10], "copied": 0}}
    )
    assert compare("a").runs[0].scores == {"perplexity_1": 10, "copied": 0.1}


def test_a_sweeps_folder_stands_for_its_runs_in_numeric_order_within_the_page():
    widths = range(8, 168, 8)
    for width in widths:
        run = make_run(f"sweep/transformer_lm.dim-{width}", {"transformer_lm.dim": width})
        run.write_evaluation(evaluation(30, perplexity=[9, 8, 7, 6], brightness=width))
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
    make_run("a").write_evaluation(evaluation(30, key=0.5))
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
    make_run("a").write_evaluation(evaluation(30, key=0.5))
    make_run("codec", {"codec.codebooks": 8})
    make_run("path", {"datasource.train": "elsewhere"})
    make_run("files").write_data_report({"overview": ["Clips 7"], "problems": []})
    make_run("judge").write_evaluation(evaluation(30, clips=9, key=0.5))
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


def make_seeds(folder, final_losses, changes=None):
    return [
        make_run(f"{folder}/seed-{seed}", {"seed": seed, "callbacks.samples.seed": seed} | (changes or {}), (3.0, loss))
        for seed, loss in enumerate(final_losses, 1)
    ]


def members(comparison):
    return sorted(group.runs for group in comparison.groups)


def test_runs_that_differ_only_in_seed_are_averaged_with_a_student_t_interval(cli):
    make_seeds("sweep/slow", [2.0, 2.1, 2.5])
    make_seeds("sweep/fast", [1.0], {"optim.lr": 0.1, "callbacks.schedule.lr": 0.1})
    comparison = compare("sweep")
    fast, slow = comparison.groups
    assert (slow.name, slow.seeds, slow.settings) == ("slow/seed-*", [1, 2, 3], {"optim.lr": 0.006})
    assert slow.metrics["valid_loss"].mean == pytest.approx(2.2)
    half_width = 4.302653 * statistics.stdev([2.0, 2.1, 2.5]) / 3**0.5  # From a table of t, at 2 degrees of freedom.
    assert slow.metrics["valid_loss"].interval == pytest.approx((2.2 - half_width, 2.2 + half_width))
    assert (fast.metrics["valid_loss"].mean, fast.metrics["valid_loss"].interval) == (1, None)
    assert [run.metrics["valid_loss"] for run in comparison.runs] == [1.0, 2.0, 2.1, 2.5]
    assert comparison.warnings == []

    runs, groups, legend = cli("compare", "sweep").strip().split("\n\n")
    assert len(runs.splitlines()) == 5
    assert groups.splitlines() == [
        "group        seeds  optim.lr  step     train loss     valid loss     best valid  best step    s/step",
        "fast/seed-1      1       0.1    20          0.000          1.000          1.000         20      0.15",
        "slow/seed-*      3     0.006    20  1.200 ± 0.657  2.200 ± 0.657  2.200 ± 0.657         20  0.15 ± 0",
    ]
    assert "95% confidence interval of the mean (Student's t)" in legend
    stored = json.loads(cli("compare", "sweep", "--json"))["groups"][1]
    assert stored["metrics"]["valid_loss"]["interval"] == list(slow.metrics["valid_loss"].interval)


def test_keys_that_follow_the_seed_or_the_folder_do_not_split_a_group():
    for seed in (1, 2):
        follows = {"model.attention.seed": seed, "lab.log": f"run{seed}/log", "loggers.wandb.name": f"try {seed}"}
        make_run(f"run{seed}", {"seed": seed} | follows)
    make_run("plain", {"seed": 3})
    assert members(compare("run1", "run2", "plain")) == [["plain"], ["run1", "run2"]]


@pytest.mark.parametrize("key", ["transformer_lm.num_layers", "datasource.weights"])
def test_a_setting_that_happens_to_equal_the_seed_splits_a_group(key):
    for seed in (1, 2):
        make_run(f"run{seed}", {"seed": seed, key: {"songs.csv": seed} if "weights" in key else seed})
    assert members(compare("run1", "run2")) == [["run1"], ["run2"]]


def test_a_repeated_seed_counts_once():
    make_seeds("sweep", [2.0, 2.2])
    make_run("sweep/seed-2-again", {"seed": 2, "callbacks.samples.seed": 2}, (3.0, 2.2))
    comparison = compare("sweep")
    assert members(comparison) == [["seed-1", "seed-2"], ["seed-2-again"]]
    assert "not an independent run" in comparison.warnings[0]


def test_seeds_on_different_data_are_not_averaged():
    for run, digest in zip(make_seeds("sweep", [2.0, 2.2, 2.4]), "aab", strict=True):
        run.write_clip_list(digest * 16, b"")
    comparison = compare("sweep")
    assert members(comparison) == [["seed-1", "seed-2"], ["seed-3"]]
    assert "different data are not averaged: seed-1, seed-2 / seed-3" in comparison.warnings[-1]


def test_seeds_that_stopped_at_different_steps_are_averaged_only_where_that_is_meant():
    make_seeds("sweep", [2.0, 2.2])
    make_run("sweep/seed-3", {"seed": 3, "callbacks.samples.seed": 3}, (2.7,))
    comparison = compare("sweep")
    assert members(comparison) == [["seed-1", "seed-2"], ["seed-3"]]
    assert "not averaged: seed-1, seed-2 at 20 / seed-3 at 10" in comparison.warnings[0]

    at_step = compare("sweep", checkpoint=10)
    assert (at_step.groups[0].metrics["valid_loss"].mean, at_step.warnings) == (pytest.approx(2.9), [])
    assert members(compare("sweep", checkpoint=20)) == [["seed-1", "seed-2"], ["seed-3"]]
    at_best = compare("sweep", checkpoint="best")
    assert at_best.groups[0].seeds == [1, 2, 3]
    assert "although they stopped at different steps" in at_best.warnings[0]
    assert "10-20" in str(at_best)

    for seed in (1, 2):
        make_run(f"patient/{seed}", {"seed": seed, "optim.patience": 2}, (3.0, 2.0)[:seed])
    assert "although they stopped" in compare("patient").warnings[0]


def test_scores_are_averaged_only_when_every_seed_was_evaluated_in_the_same_way():
    first, second = make_seeds("sweep", [2.0, 2.2])
    first.write_evaluation(evaluation(20, key=0.5))
    assert compare("sweep").groups[0].scores == {}
    assert "scores of seed-1, seed-2 are not averaged" in compare("sweep").warnings[0]
    second.write_evaluation(evaluation(20, key=0.7))
    assert compare("sweep").groups[0].scores["key"].mean == pytest.approx(0.6)
    second.write_evaluation(evaluation(20, clips=9, key=0.7))
    assert compare("sweep").groups[0].scores == {}


def test_a_researchers_own_classes_and_losses_are_listed_as_differences():
    make_run("base", {"optim._target_": "torch.optim.AdamW", "model.attention._target_": "audiotrain.nn.Attention"})
    own = {"optim._target_": "torch.optim.SGD", "model.attention._target_": "lab.Gated"}
    run = make_run("own", own | {"losses.z": {"_target_": "lab.ZLoss", "weight": 0.1}})
    run.log({"step": 30, "train/ce": 1.0, "train/z": 80.0})
    base, changed = compare("base", "own").runs
    assert changed.settings == own | {"losses.z._target_": "lab.ZLoss", "losses.z.weight": 0.1}
    assert base.settings["model.attention._target_"] == "audiotrain's Attention"
    assert changed.metrics["train_loss"] == 1


def test_a_solver_that_is_no_language_model_shows_its_own_validation_metrics():
    run = make_run("masked", losses=())
    for step, loss in ((10, 0.00042), (20, 0.00051)):
        run.log({"step": step, "train/loss": 0.5, "valid/loss": loss, "valid/accuracy": step / 100})
    header, row = (re.split(r"  +", line) for line in str(compare("masked")).splitlines())
    assert dict(zip(header, row, strict=True)) == {
        "run": "masked",
        "step": "20",
        "train loss": "0.500",
        "valid loss": "0.00051",
        "best valid": "0.00042",
        "best step": "10",
        "valid/accuracy": "0.2",
    }
    assert "different metrics (valid/ce, valid/loss)" in compare("masked", make_run("lm").path).warnings[0]
