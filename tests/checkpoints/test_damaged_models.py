"""A damaged export or checkpoint either still works, or ends with exit code 2 and a line that names it."""

import copy
import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from helpers import RELEASE, checkpoint, train_command
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import audiotrain
from audiotrain.commands.main import main

GONE = object()
VALUES = st.sampled_from([GONE, None, -1, 0, 3, 10**6, 1.5, math.nan, True, "x", [], ["x"], {}, {"x": 1}])
TENSORS = st.sampled_from([torch.zeros(3), torch.tensor(math.nan)])
with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def damaged(content, data, values):
    """A copy with one value changed or gone, at any depth."""
    content = node = copy.deepcopy(content)
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        goes_deeper = isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 4))
        if not goes_deeper:
            break
        node = node[key]
    node[key] = data.draw(values)
    if node[key] is GONE:
        del node[key]
    return content


def generate(model):
    return ["generate", model, "--text", "abc", "--duration", "0.2", "--out", "a.wav"]


def assert_works_or_is_refused(arguments, capfd):
    code = main(arguments)
    assert code in (0, 2)
    assert ("Error: " in capfd.readouterr().err) == (code == 2)


@pytest.fixture
def export():
    return Path(shutil.copytree(RELEASE / "music_export", "model"))


@pytest.mark.parametrize("name", ["stereo_export", "prefix_export", "voice_export"])
@with_fixtures
@given(data=st.data())
def test_an_export_of_todays_format_with_any_damage_to_its_config(capfd, name, data):
    if not Path(name).exists():
        audiotrain.export(RELEASE.with_name("release_10f4733_families") / name, name)
        shutil.copy(Path(name, "config.json"), "whole.json")
    Path(name, "config.json").write_text(json.dumps(damaged(json.loads(Path("whole.json").read_text()), data, VALUES)))
    assert_works_or_is_refused(generate(name), capfd)


@pytest.mark.parametrize("name", ["music_export", "voice_export", "lora_export"])
@with_fixtures
@given(data=st.data())
def test_an_export_with_any_damage_to_its_config(capfd, name, data):
    for folder in {"music_export", name}:  # The first is the adapter's base.
        shutil.copytree(RELEASE / folder, folder, dirs_exist_ok=True)
    path = Path(name, "config.json")
    path.write_text(json.dumps(damaged(json.loads(path.read_text()), data, VALUES)))
    assert_works_or_is_refused(generate(name), capfd)


@pytest.mark.slow
@settings(with_fixtures, max_examples=30)
@given(data=st.data())
def test_a_checkpoint_with_any_damage(trained, songs, capfd, data):
    shutil.rmtree("run", ignore_errors=True)
    shutil.copytree(trained, "run")
    torch.save(damaged(checkpoint(trained), data, VALUES | TENSORS), "run/checkpoints/step_000006.ckpt")
    assert_works_or_is_refused(generate("run"), capfd)
    assert_works_or_is_refused(train_command(songs, "run", "optim.steps=7"), capfd)


@pytest.mark.parametrize(("value", "words"), [(10**6, "weights"), ("1", "num_layers"), (GONE, "num_layers")])
def test_a_size_that_the_weights_do_not_have_is_refused_with_the_files_name(cli, export, value, words):
    config = json.loads((export / "config.json").read_text())
    config["transformer"]["num_layers"] = value
    config["transformer"] = {name: size for name, size in config["transformer"].items() if size is not GONE}
    (export / "config.json").write_text(json.dumps(config))
    printed = cli(*generate(export), code=2)
    assert "model" in printed
    assert words in printed


def test_weights_that_hold_nan_are_refused_by_name(cli, export):
    weights = load_file(export / "model.safetensors")
    name = next(name for name in weights if name.startswith("lm."))
    weights[name] = weights[name] * math.nan
    save_file(weights, "damaged")
    shutil.move("damaged", export / "model.safetensors")
    assert name in cli(*generate(export), code=2)
