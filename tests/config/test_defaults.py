"""A config is composed once, and a run keeps the defaults that it started with."""

import json
import shutil

import pytest
from helpers import assert_same_weights, small
from hydra._internal.config_loader_impl import ConfigLoaderImpl

import audiotrain
from audiotrain import migrate
from audiotrain.config import CONF, files
from audiotrain.config.compose import Composition
from audiotrain.utils.errors import UserError


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Change a built-in file, in a copy of conf/ that then stands in for it."""
    conf = shutil.copytree(CONF, tmp_path / "next_version")

    def replace(name, old, new):
        text = (conf / name).read_text()
        assert old in text
        (conf / name).write_text(text.replace(old, new))
        monkeypatch.setattr(files, "CONF", conf)

    return replace


@pytest.fixture
def compositions(monkeypatch):
    """The names of the configs that Hydra has composed."""
    names = []
    load = ConfigLoaderImpl.load_configuration

    def counted(loader, config_name, **options):
        names.append(config_name)
        return load(loader, config_name, **options)

    monkeypatch.setattr(ConfigLoaderImpl, "load_configuration", counted)
    return names


def test_a_run_that_resumes_under_other_defaults_ends_as_if_they_had_not_changed(edit, train, songs, compositions):
    train(run="unbroken")
    train("trainer.max_steps=2")
    edit("defaults/optim.yaml", "max_norm: 1.0", "max_norm: 0.01")
    train("trainer.max_steps=3")
    train()  # Also from a checkpoint that the later version saved.
    assert_same_weights("unbroken", "run")
    assert audiotrain.build(**small(songs, "new")).config.optim.max_norm == 0.01
    assert len(compositions) == 5


def test_keys_that_choose_a_codec_or_a_size_need_no_second_composition(compositions):
    overrides = ["solver=tts", "model/lm/model_scale=tiny", "codec.kind=spectral", "hydra.job.name=x"]
    settings = Composition(overrides).settings
    assert (settings.transformer_lm.dim, settings.codec["hop"]) == (256, 640)
    assert Composition(["compression_model_checkpoint=//pretrained/dac_24khz"]).settings.codec["codebooks"] == 32
    assert len(compositions) == 2


def test_computed_defaults_follow_values_that_are_set_later():
    composition = Composition(["solver=musicgen/mini", "dset=demo"])
    measured = composition.with_values({"datasource.minutes": 2})
    shorter = measured.with_values({"optim.steps": 40})
    plans = [
        (item.settings.total_steps, item.settings.schedule.cosine.warmup) for item in (shorter, measured, composition)
    ]
    assert plans == [(40, 10), (110, 27), (600, 30)]


@pytest.mark.parametrize("release", ["this", "first"])
def test_stored_defaults_replace_todays_and_the_users_values_still_win(edit, user_file, release):
    user_file("solver/own", "# @package _global_\ndefaults: [musicgen/mini, _self_]\noptim: {max_skipped: 3}")
    arguments = (["solver=own", "seed=1"], "conf")
    then = Composition(*arguments)
    stored = json.loads(json.dumps(then.defaults)) if release == "this" else migrate.stored_defaults({})
    assert "audiotrain." not in str(stored)
    edit("config.yaml", "seed: 2036", "seed: 7")
    edit("defaults/optim.yaml", "max_skipped: 10", "max_skipped: 20")
    edit("defaults/optim.yaml", "${by_start:0.1,0.01}", "0.5")
    edit("codec/spectral.yaml", "hop: 640", "hop: 320")
    edit("solver/musicgen/mini.yaml", "cache: {variants: 3}", "speech: {length_jitter: 0.5}")
    edit("solver/musicgen/mini.yaml", "/optim: muon", "/optim: adamw")
    now = Composition(*arguments)
    today = now.settings
    assert (today.codec["hop"], today.cache.variants, today.speech.length_jitter) == (320, 1, 0.5)
    assert now.with_defaults(stored).settings.as_dict() == then.with_defaults(stored).settings.as_dict()
    assert now.with_defaults(stored).settings.optim.optimizer == "muon"


def test_a_key_added_since_takes_todays_default_and_a_typed_group_wins_over_the_stored_choice(edit):
    edit("defaults/optim.yaml", "patience: null", "patience: 5")
    optim = Composition(["solver=tts", "optim=adamw"]).with_defaults(migrate.stored_defaults({})).settings.optim
    assert (optim.patience, optim.optimizer) == (5, "adamw")


def test_stored_defaults_can_neither_name_a_class_nor_read_the_environment():
    composition = Composition([])
    stored = composition.defaults
    stored["config"] |= {"seed": 5, "optim._target_": "this.Class", "callbacks.planted.x": 1}
    settings = composition.with_defaults(stored).settings
    assert (settings.seed, settings.optim.target, "planted" in settings.callbacks) == (5, None, False)
    for value in ("${oc.create:{_target_:this.Class}}", "${oc.env:HOME}", {"_target_": "this.Class"}):
        stored["config"]["augment.transforms.gain.db"] = value
        with pytest.raises(UserError, match=r"stored default of augment\.transforms\.gain\.db"):
            composition.with_defaults(stored)
