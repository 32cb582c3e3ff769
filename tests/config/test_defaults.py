import json
import shutil

import pytest
from helpers import assert_same_weights

import audiotrain
from audiotrain.config import CONF, defaults, files
from audiotrain.config.compose import compose_settings
from audiotrain.utils.errors import UserError


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Change a built-in file, in a copy of conf/ that then stands in for it."""
    conf = shutil.copytree(CONF, tmp_path / "next_version")

    def replace(name, old, new):
        text = (conf / name).read_text()
        assert old in text
        (conf / name).write_text(text.replace(old, new))
        monkeypatch.setattr(defaults, "CONF", conf)
        monkeypatch.setattr(files, "CONF", conf)

    return replace


def test_todays_defaults_are_plain_data_that_name_no_class():
    stored = json.loads(json.dumps(defaults.current_defaults()))
    assert "audiotrain." not in str(stored)
    assert not defaults.differ(stored)
    with defaults.conf_folder(stored) as folder:
        assert folder == CONF


@pytest.mark.parametrize("stored", [defaults.current_defaults(), defaults.released_defaults()], ids=["now", "released"])
def test_a_run_keeps_the_defaults_that_it_started_with(edit, user_file, stored):
    user_file("solver/own", "# @package _global_\ndefaults: [musicgen/mini, _self_]\noptim: {max_skipped: 3}")
    arguments = (["solver=own", "seed=1"], "conf")
    before = compose_settings(*arguments, defaults=stored).as_dict()
    edit("config.yaml", "seed: 2036", "seed: 7")
    edit("config.yaml", "max_skipped: 10", "max_skipped: 20")
    edit("config.yaml", "${by_start:0.1,0.01}", "0.5")
    edit("codec/spectral.yaml", "hop: 640", "hop: 320")
    edit("solver/musicgen/mini.yaml", "cache: {variants: 3}", "speech: {length_jitter: 0.5}")
    today = compose_settings(*arguments)
    assert (today.codec["hop"], today.cache.variants, today.speech.length_jitter) == (320, 1, 0.5)
    assert defaults.differ(stored)
    assert compose_settings(*arguments, defaults=stored).as_dict() == before


def test_a_run_that_resumes_under_other_defaults_ends_as_if_they_had_not_changed(edit, train):
    train(run="unbroken")
    train("trainer.max_steps=2")
    edit("config.yaml", "max_norm: 1.0", "max_norm: 0.01")
    train("trainer.max_steps=3")
    train()  # Also from a checkpoint that the later version saved.
    assert_same_weights("unbroken", "run")
    train(run="new")
    assert audiotrain.Run("new").config["optim"]["max_norm"] == 0.01


def test_a_key_added_since_takes_todays_default(edit):
    edit("config.yaml", "patience: null", "patience: 5")
    assert compose_settings([], defaults=defaults.released_defaults()).optim.patience == 5


def test_stored_defaults_cannot_name_a_class():
    stored = defaults.current_defaults()
    stored["config"] |= {"seed": 5, "transformer_lm._target_": "this.Class"}
    assert compose_settings([], defaults=stored).transformer_lm.target.startswith("audiotrain.")
    stored["config"]["augment.transforms.gain.db"] = "${oc.create:{_target_:this.Class}}"
    with pytest.raises(UserError, match=r"stored default of augment\.transforms\.gain\.db"):
        compose_settings([], defaults=stored)
