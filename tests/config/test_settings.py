import pickle
import sys
from fractions import Fraction

import pytest

from audiotrain.codec.spectral import Spectral
from audiotrain.config import targets
from audiotrain.config.compose import compose_settings
from audiotrain.config.keys import flatten, targets_in
from audiotrain.config.settings import Config
from audiotrain.utils import registry
from audiotrain.utils.errors import UserError


@pytest.fixture
def plug_ins(monkeypatch):
    """Composing looks only at the kinds' names."""
    monkeypatch.setitem(registry.REGISTERED["codec"], "mine", Spectral)
    monkeypatch.setitem(registry.REGISTERED["text_encoder"], "letters", object)


def test_a_class_that_is_named_inside_a_list_is_found():
    config = {"optim": {"_target_": None}, "schedule": {"_target_": "a.B", "schedulers": [{"_target_": "__main__.C"}]}}
    assert dict(targets_in(config)) == {"schedule": "a.B", "schedule.schedulers.0": "__main__.C"}


def test_settings_read_as_attributes_and_by_key_and_survive_pickling():
    settings = compose_settings(["solver=tts/mini", "optim.steps=1e3", "augment.speeds=[1,1.0]"])
    assert settings.optim.lr == settings["optim"]["lr"] == 6e-3
    assert (settings.task, repr(settings.total_steps)) == ("speech", "1000")
    assert repr(settings.augment.speeds) == "[1, 1.0]"
    assert list(settings.augment.transforms["gain"]) == ["_target_", "p", "db"]
    assert settings.text_encoder_options()["dim"] == 128
    assert pickle.loads(pickle.dumps(settings)).as_dict() == settings.as_dict()


def test_every_fault_is_named_at_once():
    with pytest.raises(UserError) as refused:
        compose_settings(["optim.lrr=1", "optim.steps=0", "codec.hop=1", "lora=3"])
    assert sorted(str(refused.value).splitlines()) == [
        "There is no key optim.lrr. The nearest is optim.lr.",
        "codec.hop=1 cannot work: it must be a whole number from 2 up.",
        "lora=3 cannot work: it must be a section of keys, such as lora.rank.",
        "optim.steps=0 cannot work: it must be a whole number from 1 up, or null.",
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["optim.patience=2", "valid.every_steps=0"], "Set valid.every_steps above 0"),
        (["from_checkpoint=newest", "init_from=x"], "best, last or a step"),
        (["evaluate.metrics=[nope]"], "The metric nope is not installed"),
        (["conditioners.description.model=bultin"], "encoder bultin is not installed. Did you mean builtin"),
        (["codec=nope"], "kind is not installed. Options: .*vocoder, mine"),
        (["codec=spectral", "codec.kind=mine"], "name different codecs"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused_with_advice(plug_ins, overrides, message):
    with pytest.raises(UserError, match=message):
        compose_settings(overrides)


def test_what_init_from_decides_is_inherited_unless_it_is_named():
    settings = compose_settings(["solver=musicgen/mini", "init_from=x", "codec.hop=320"])
    assert settings.transformer_lm.dim == 128
    assert settings.as_dict()["transformer_lm"]["dim"] == "inherited"
    assert settings.demanded() == {"codec.hop": 320}
    stored = Config.from_stored(settings.as_dict())
    assert stored.as_dict() == settings.as_dict()
    assert isinstance(stored.transformer_lm.dim, int)


def test_a_stored_config_takes_defaults_for_new_keys_and_imports_nothing():
    stored = compose_settings(["optim.lr=1e-3"]).as_dict()
    del stored["optim"]["patience"], stored["from_checkpoint"]
    stored["codec"] = {"_target_": "this.Codec", "hop": "long"}
    settings = Config.from_stored(stored)
    assert (settings.optim.lr, settings.optim.patience, settings.codec) == (1e-3, None, stored["codec"])
    assert "this" not in sys.modules


def test_a_plug_in_codec_is_chosen_by_its_kind_and_takes_keys_of_its_own(plug_ins, user_file):
    expected = {"kind": "mine", "hop": 1}
    assert compose_settings(["solver=musicgen/mini", "codec=mine", "codec.hop=1"]).codec == expected
    user_file("solver/own", "# @package _global_\ndefaults: [musicgen/mini, _self_]\ncodec: {kind: mine, hop: 1}")
    settings = compose_settings(["solver=own", "init_from=x"], "conf")
    assert settings.codec == expected
    assert settings.demanded() == flatten(expected, "codec.")
    assert compose_settings(["codec._target_=my.Codec", "codec.bits=3"]).codec["bits"] == 3
    assert compose_settings(["codec.kind=spectral"]).codec == compose_settings(["codec=spectral"]).codec


def test_a_plug_in_text_encoder_takes_keys_of_its_own(plug_ins):
    chosen = {"conditioners.description.model": "letters", "conditioners.description.letters.case": "upper"}
    settings = compose_settings([f"{key}={value}" for key, value in chosen.items()] + ["init_from=x"])
    assert settings.text_encoder_options() == {"case": "upper"}
    assert settings.demanded() == chosen


def test_a_targets_arguments_are_built_first():
    half = {"_target_": "fractions.Fraction", "numerator": 1, "denominator": 2}
    built = targets.build("x", {"_target_": "argparse.Namespace", "one": half, "several": [half]})
    assert targets.build("x", half | {"_partial_": True})() == Fraction(1, 2)
    assert (built.one, built.several) == (Fraction(1, 2), [Fraction(1, 2)])


def test_a_constructors_refusal_names_the_key():
    node = {"_target_": "lightning.pytorch.callbacks.EarlyStopping", "monitor": "loss", "mode": "up"}
    with pytest.raises(UserError, match=r"callbacks\.stop has settings .* refuses: `mode` can be"):
        targets.build_all("callbacks", {"stop": node})
