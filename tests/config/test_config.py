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
from audiotrain.utils.errors import UserError

ODD_NAMES = ["a,b", "it's", "#1 = (live) [2020] & more!", "歌曲", "${HOME}", "a\\${b}", "1e3", "true", "null"]


def solver_file(text, name="mine"):
    Path("conf/solver").mkdir(parents=True, exist_ok=True)
    Path(f"conf/solver/{name}.yaml").write_text("# @package _global_\ndefaults: [musicgen, _self_]\n" + text)


def test_help_loads_no_heavy_library():
    for command in ([], ["generate"], ["export"], ["check"], ["prepare"], ["cache"]):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "audiotrain", *command, "--help"], capture_output=True, text=True
        )
        assert done.returncode == 0
        assert "usage: python -m audiotrain" in done.stdout
        assert not any(name in done.stderr for name in ("torch", "hydra", "numpy", "pydantic"))


def test_cfg_job_prints_the_composed_config(cli):
    config = yaml.safe_load(cli("solver=musicgen", "--cfg", "job", "dset=demo", "model=medium", "optim.steps=1e3"))
    assert (config["transformer_lm"]["dim"], config["optim"]["steps"]) == (1536, 1000)
    assert config["codec"]["checkpoint"] == "facebook/encodec_32khz"
    assert config["run_dir"] == "runs/musicgen-demo"
    assert not Path("runs").exists()


@pytest.mark.parametrize("solver", ["musicgen", "musicgen/mini", "musicgen/musicgen_base_32khz"])
@pytest.mark.parametrize("key", ["model", "model/lm/model_scale"])
def test_every_solver_takes_a_size_under_either_name(solver, key):
    size = compose_settings([f"solver={solver}", f"{key}=large"]).transformer_lm
    assert (size["dim"], size["num_layers"], size["num_heads"]) == (2048, 48, 32)


def test_every_typed_key_is_in_some_config():
    keys = set()
    for codec in CONF.glob("codec/*"):
        keys.update(flatten(compose_settings([f"codec={codec.stem}"]).as_dict()))
    assert set(known_keys()) - keys == {"trainer.max_steps"}


@pytest.mark.parametrize(
    ("override", "nearest"),
    [
        ("optim.lrr=1e-3", "optim.lr"),
        ("+dataset.batchsize=2", "dataset.batch_size"),
        ("batch_size=2", "dataset.batch_size"),
        ("solver=musicgen/mni", "musicgen/mini"),
        ("dset=demoo", "demo"),
        ("trainer.device=2", "trainer.devices"),
        ("augment.transforms.gain.dB=3", "augment.transforms.gain.db"),
        ("trainer.accumulate_grad_batches=2", "dataset.micro_batch_size"),
    ],
)
def test_an_unknown_key_is_refused_with_the_nearest_real_one(train, override, nearest):
    assert nearest in train(override, code=2)
    assert not Path("run").exists()


def test_an_unknown_key_in_a_file_is_refused_and_the_file_named():
    solver_file("optim: {ema: {decy: 0.9}}")
    with pytest.raises(
        UserError, match=r"optim\.ema\.decy, which .*mine\.yaml sets\. The nearest is optim\.ema\.decay"
    ):
        compose_settings(["solver=mine"], "conf")


@pytest.mark.parametrize(
    "override",
    [
        "dataset.batch_size=0",
        "dataset.batch_size=2.5",
        "optim.lr=-1",
        "optim.lr=fast",
        "optim.lr=nan",
        "optim.lr=1",
        "optim.steps=0",
        "optim.optimizer=sgd",
        "optim.optimizer=dadam",
        "optim.adam.betas=[0.9]",
        "optim.ema.decay=1",
        "transformer_lm.num_heads=5",
        "autocast_dtype=int8",
        "channels=3",
        "generate.lm.top_p=2",
        "lora.rank=4",
        "codec.hop=641",
        "dataset.segment_duration=0",
        "compression_model_checkpoint=x",
        "datasource.weights=[1,2]",
        "datasource.encoding=nope",
        "augment.transforms.gain.p=2",
        "optim=3",
        "optim.lr=1,2",
        "optim.lr=é",
        "optim.lr=${nothing}",
        "trainer.devices=0",
        "trainer.precision=64",
        "model=huge",
    ],
)
def test_a_value_that_cannot_work_is_refused_before_anything_loads(train, override):
    printed = train(override, code=2)
    assert override.partition("=")[0].partition(".")[0] in printed or "dadam" in printed
    assert not Path("run").exists()


def test_a_conflicting_trainer_precision_is_refused(train):
    assert "conflicts" in train("autocast_dtype=bfloat16", "trainer.precision=16-mixed", code=2)


@pytest.mark.parametrize("name", ODD_NAMES)
def test_paths_arrive_unchanged(name):
    Path(name).mkdir()
    config = compose_settings([f"dset={name}", f"run_dir=out/{name}", f"compression_model_checkpoint={name}"])
    assert config["datasource"]["train"] == config["codec"]["checkpoint"] == name
    assert config["run_dir"] == f"out/{name}"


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
