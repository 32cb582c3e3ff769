import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import hydra
import pytest
import yaml
from helpers import SMALLEST
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra

from audiotrain.commands.inspection import completions
from audiotrain.config.compose import compose_settings
from audiotrain.utils.errors import UserError


def test_composing_leaves_a_callers_own_hydra_as_it_was(user_file, monkeypatch):
    monkeypatch.setattr(ConfigStore.instance(), "repo", dict(ConfigStore.instance().repo))
    ConfigStore.instance().store("config", {"theirs": 1})
    user_file("app", "size: 3")
    with hydra.initialize_config_dir(str(Path("conf").absolute()), version_base="1.2", job_name="theirs"):
        theirs = GlobalHydra.instance().hydra
        assert compose_settings(["seed=1"]).seed == 1
        assert GlobalHydra.instance().hydra is theirs
        config = hydra.compose("app", return_hydra_config=True)
    assert (config.size, config.hydra.job.name, config.hydra.runtime.version_base) == (3, "theirs", "1.2")
    assert not GlobalHydra.instance().is_initialized()


def test_hydra_run_dir_is_where_a_run_with_a_key_of_its_own_trains(cli, songs):
    cli(*SMALLEST, f"dset={songs}", "+tag=a", "hydra.run.dir=out/${now:%Y}/${tag}_${optim.lr}")
    folder = Path("out", time.strftime("%Y"), "a_0.006")
    assert yaml.safe_load((folder / "config.yaml").read_text())["tag"] == "a"
    assert "resuming from step 4" in cli("--config-dir", folder, "--config-name", "config", "optim.steps=5")


def test_hydra_keys_in_a_file_work_or_are_refused(user_file):
    user_file("good", "hydra: {run: {dir: 'x/${hydra:runtime.choices.solver}'}, job: {chdir: false}}")
    assert compose_settings([], "conf", "good").run_dir == "x/musicgen"
    with pytest.raises(UserError, match="different folders"):
        compose_settings(["run_dir=y"], "conf", "good")
    user_file("bad", "hydra: {job: {chdir: true}}")
    with pytest.raises(UserError, match=r"hydra\.job\.chdir would have no effect"):
        compose_settings([], "conf", "bad")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hydra.verbose=true"], "no effect"),
        (["hydra/job_logging=disabled"], "no effect"),
        (["hydra.nope=1"], "hydra.nope"),
        (["hydra/launcher=joblib"], "Add --multirun"),
        (["hydra/launcher=ray", "-m"], "pip install hydra-joblib-launcher"),
        (["~seed"], "seed"),
        (["-cn", "nope"], "there is no file"),
        (["--checkpoint", "best"], "Add resume_from=RUN"),
        (["--cfg", "job", "-p", "optin"], "Did you mean optim"),
    ],
)
def test_what_would_be_ignored_is_refused(cli, arguments, message):
    assert message in cli(*arguments, code=2)


def test_plus_adds_keys_and_groups_and_tilde_takes_them_out(user_file):
    user_file("experiment/fast", "# @package _global_\noptim: {steps: 7}")
    overrides = ["+experiment=fast", "+lr=0.01", "optim.lr=${lr}", "optim.adam.betas.1=0.5"]
    settings = compose_settings([*overrides, "~augment.transforms.gain"], "conf")
    assert (settings.optim.steps, settings.optim.lr, settings.optim.adam.betas) == (7, 0.01, [0.9, 0.5])
    assert "gain" not in settings.augment.transforms


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("full", "defaults: [config, _self_, {override solver: tts}]\nseed: 5"),
        ("chooses", "defaults: [{solver: tts}]\nseed: 5"),
        ("config", "seed: 5\nconditioners: {description: {model: transcript}}"),
    ],
)
def test_a_primary_config_need_not_start_from_the_built_in_one(user_file, name, text):
    user_file(name, text)
    settings = compose_settings(["optim.steps=3"], "conf", name)
    assert (settings.seed, settings.task, settings.total_steps) == (5, "speech", 3)


@pytest.mark.parametrize(
    "overrides",
    [
        ["codec=dac_44khz", "optim=sgd", "~augment.transforms.gain"],
        ["solver=tts/mini", "init_from=${x}", "codec.hop=320"],
    ],
)
def test_a_runs_own_config_composes_to_itself_and_takes_overrides(cli, user_file, overrides):
    printed = cli(*overrides, "dset=demo", "--cfg", "job")
    user_file("config", printed)
    assert yaml.safe_load(cli("-cp", "conf", "--cfg", "job")) == yaml.safe_load(printed)
    changed = compose_settings(["optim.lr=0.02"], "conf", "config")
    assert changed.callbacks["schedule"]["lr"] == 0.02
    assert "would change nothing" in cli("-cp", "conf", "model=tiny", code=2)


def test_cfg_prints_the_part_that_is_asked_for(cli):
    assert yaml.safe_load(cli("dset=demo", "--cfg", "hydra"))["hydra"]["run"]["dir"] == "runs/musicgen-demo"
    assert cli("--cfg", "all", "--package", "lora") == "# @package lora\nrank: 0\nalpha: null\nbase_dtype: auto\n"
    assert cli("resume_from=x", "--checkpoint", "300", "--cfg", "job", "-p", "from_checkpoint") == "300\n"


@pytest.mark.parametrize(
    ("topic", "expected"),
    [
        pytest.param([], "JoblibLauncher", marks=pytest.mark.slow),
        pytest.param(["config"], "train: songs, mine", marks=pytest.mark.slow),
        (["defaults"], "| solver/tts "),
        pytest.param(["defaults-tree"], "solver: tts:", marks=pytest.mark.slow),
        pytest.param(["plugins"], "BashCompletion", marks=pytest.mark.slow),
        pytest.param(["searchpath"], "file://", marks=pytest.mark.slow),
    ],
)
def test_info_shows_how_the_config_is_composed(cli, topic, expected):
    Path("songs, mine").mkdir()
    root = logging.getLogger()
    before = (root.level, list(root.handlers))
    assert expected in cli("solver=tts", "dset=songs, mine", "--info", *topic)
    assert (root.level, root.handlers) == before


def test_completion_offers_commands_groups_options_and_keys(user_file):
    user_file("experiment/fast", "{}")
    assert completions("audiotrain ge", ["generate"]) == ["generate", "generate."]
    assert completions("audiotrain dset=~/a,b optim.ema.d", []) == ["optim.ema.decay=", "optim.ema.device="]
    assert completions("audiotrain -cd conf +experiment=", []) == ["+experiment=fast"]
    assert completions("audiotrain generate ", ["generate"]) == []


@pytest.mark.slow
def test_bash_completes_the_script_and_the_module():
    script = """
        eval "$(audiotrain -sc install=bash)"
        function=$(complete -p audiotrain | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        COMP_WORDBREAKS=' ='
        for COMP_LINE in "audiotrain solver=tt" "python -m audiotrain optim.l" "python other.py optim.l"; do
            COMP_POINT=${#COMP_LINE} COMPREPLY=()
            $function
            echo "${COMPREPLY[*]}"
        done
    """
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=environment)
    assert done.stdout.splitlines() == ["tts tts/mini tts/voice", "optim.lr=", ""], done.stderr


@pytest.mark.parametrize(("line", "fix"), [("dset: songs", "{train: PATH}"), ("optim: muon", "[optim: NAME]")])
def test_a_group_set_as_a_key_in_a_file_is_told_how_to_be_chosen(cli, line, fix):
    Path("mine.yaml").write_text(line)
    assert fix in cli("--config-name", "mine", "--cfg", "job", code=2)
