import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from helpers import checkpoint, metrics

from audiotrain.config import CONF
from audiotrain.config.checks import known_keys
from audiotrain.config.compose import compose_settings
from audiotrain.config.keys import flatten
from audiotrain.config.overrides import is_text_key
from audiotrain.utils.errors import UserError

ODD_NAMES = ["a,b", "it's", "#1 = (live) [2020] & more!", "歌曲", "${HOME}", "a\\${b}", "1e3", "true", "null"]


def solver_file(text, name="mine"):
    Path("conf/solver").mkdir(parents=True, exist_ok=True)
    Path(f"conf/solver/{name}.yaml").write_text("# @package _global_\ndefaults: [musicgen, _self_]\n" + text)


@pytest.mark.slow
@pytest.mark.parametrize("command", [[], ["generate"], ["export"], ["check"], ["prepare"], ["cache"]], ids=str)
def test_help_loads_no_heavy_library(command):
    done = with_import_times(*command, "--help")
    assert done.returncode == 0
    assert "usage: python -m audiotrain" in done.stdout
    assert not any(name in done.stderr for name in ("torch", "hydra", "numpy", "pydantic"))


@pytest.mark.slow
def test_a_typo_is_refused_without_torch():
    done = with_import_times("optim.lrr=1")
    assert done.returncode == 2
    assert "torch" not in done.stderr


def with_import_times(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "audiotrain", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_cfg_job_prints_the_composed_config(cli):
    config = yaml.safe_load(cli("solver=musicgen", "--cfg", "job", "dset=demo", "model=medium", "optim.steps=1e3"))
    assert (config["transformer_lm"]["dim"], config["optim"]["steps"]) == (1536, 1000)
    assert config["codec"]["checkpoint"] == "facebook/encodec_32khz"
    assert config["run_dir"] == "runs/musicgen-demo"
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("solver", "key"),
    [
        ("musicgen/mini", "model/lm/model_scale"),
        ("musicgen/musicgen_base_32khz", "model/lm/model_scale"),
        ("musicgen/musicgen_base_32khz", "model"),
    ],
)
def test_every_solver_takes_a_size_under_either_name(solver, key):
    size = compose_settings([f"solver={solver}", f"{key}=large"]).transformer_lm
    assert (size["dim"], size["num_layers"], size["num_heads"]) == (2048, 48, 32)


def test_every_typed_key_has_a_default_in_some_file():
    keys = set(flatten(compose_settings([]).as_dict()))
    for path in CONF.glob("codec/*"):
        content = yaml.safe_load(path.read_text())
        keys.update(flatten(content.get("codec", content), "codec."))
    assert {key for key in known_keys() if not key.endswith("_target_")} - keys == {"trainer.max_steps"}


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("solver=musicgen/mni", "Did you mean musicgen/mini"),
        ("dset=demoo", "Did you mean demo"),
        ("model=huge", "Options: "),
        ("optim=3", "Options: adamw, dadam, muon, sgd"),
        ("~schedule", "schedule=NAME"),
        ("optim.lr=1,2", "Add --multirun"),
        ("optim.lr=é", "Put quotes round"),
        ("optim.lr=${nothing}", "at optim.lr"),
    ],
)
def test_an_override_that_cannot_be_composed_is_explained(cli, override, advice):
    assert advice in cli(override, code=2)


def test_an_unknown_key_in_a_file_is_refused_and_the_file_named():
    solver_file("optim: {ema: {decy: 0.9}}")
    with pytest.raises(
        UserError, match=r"optim\.ema\.decy, which .*mine\.yaml sets\. The nearest is optim\.ema\.decay"
    ):
        compose_settings(["solver=mine"], "conf")


def refused_keys(*overrides):
    with pytest.raises(UserError) as refused:
        compose_settings(["solver=musicgen/mini", *overrides])
    return [re.match(r"[\w.]+", line)[0] for line in str(refused.value).splitlines()]


@pytest.mark.parametrize(
    "overrides",
    [
        "dataset.batch_size=0 optim.lr=-1 optim.steps=0 optim.optimizer=sgd optim.adam.betas=[0.9] optim.ema.decay=1",
        "dataset.batch_size=2.5 optim.lr=fast autocast_dtype=int8 channels=3 generate.lm.top_p=2 seed=1.5",
        "optim.lr=nan dataset.segment_duration=0 datasource.encoding=nope codec.mels=1e9 cache.variants=1e9",
        "callbacks.schedule=5 model.attention=3 losses.ce.weight=heavy codebooks_pattern.modeling=unroll",
    ],
)
def test_every_value_of_the_wrong_type_or_range_is_named(overrides):
    assert sorted(refused_keys(*overrides.split())) == sorted(item.partition("=")[0] for item in overrides.split())


def test_values_that_cannot_work_together_are_named():
    overrides = ["optim.lr=1", "transformer_lm.num_heads=5", "lora.rank=4", "codec.hop=641", "datasource.weights=[1,2]"]
    assert refused_keys(*overrides, "codec=spectral", "compression_model_checkpoint=x") == [
        *("transformer_lm.dim", "lora.rank", "optim.lr"),
        *("compression_model_checkpoint", "codec.hop", "datasource.weights"),
    ]
    assert refused_keys("optim.optimizer=dadam") == ["dadam"]


def test_paths_arrive_unchanged():
    keys = [key for key in known_keys() if is_text_key(key) and key.startswith(("datasource.", "evaluate."))]
    texts = dict(zip([key for key in keys if key != "datasource.columns"], ODD_NAMES, strict=False))
    for name in ODD_NAMES:
        Path(name).mkdir()
    name = ODD_NAMES[4]
    overrides = [f"{key}={text}" for key, text in texts.items()]
    config = flatten(
        compose_settings([*overrides, f"run_dir=out/{name}", f"compression_model_checkpoint={name}"]).as_dict()
    )
    assert [config[key] for key in texts] == ODD_NAMES
    assert (config["run_dir"], config["codec.checkpoint"]) == (f"out/{name}", name)


def test_a_run_with_odd_paths_and_prompts_trains_and_resumes(train, songs):
    name = "~it's, #1 = ${x} 歌"
    prompt = "calm, it's #1 歌 ${x}"
    options = {"dset": shutil.copytree(songs, Path(name).absolute()), "run": Path(f"{name} run").absolute()}
    train(f"generate.prompts={prompt}", "generate.every_steps=4", "logging.log_tensorboard=true", **options)
    assert (options["run"] / "samples/step_000004/0000.txt").read_text() == prompt + "\n"
    assert "resuming from step 4" in train("optim.steps=5", **options)


def test_a_users_config_is_found_and_one_that_would_lose_to_a_builtin_is_refused():
    solver_file("optim: {lr: 5e-5}")
    assert compose_settings(["solver=mine"], str(Path("conf").rename("my conf, v2")))["optim"]["lr"] == 5e-5
    solver_file("", name="musicgen")
    with pytest.raises(UserError, match="name of a built-in"):
        compose_settings([], "conf")


def test_broken_yaml_is_named_with_its_line():
    solver_file("optim: {lr: [\n")
    with pytest.raises(UserError, match=r"mine\.yaml is not valid YAML at line 4"):
        compose_settings(["solver=mine"], "conf")


def test_audiocrafts_own_files_train_unedited(cli, data, encodec_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(data / "layouts/audiocraft")
    printed = cli(
        *("--config-dir", data.parent / "audiocraft-config", "solver=musicgen/my_solver", "dset=audio/my_songs"),
        *(f"compression_model_checkpoint={encodec_folder}", "conditioners.description.t5.name=t5-small", "model=tiny"),
        *(f"run_dir={tmp_path}/run", "optim.updates_per_epoch=1", "dataset.segment_duration=1"),
    )
    assert printed.count("float16 needs a GPU") == printed.count("optim.ema.device=cuda needs a GPU") == 1
    assert "captions and tags (genre, instrument, moods, keywords)" in printed
    assert metrics(tmp_path / "run", "lr") == [(5, 5 / 2000)]
    assert "d" in checkpoint(tmp_path / "run")["optimizer_states"][0]["param_groups"][0]
