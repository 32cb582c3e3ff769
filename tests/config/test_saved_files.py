"""A config as people save it is read, or the file and the cause are named."""

import pytest

from audiotrain.config.compose import compose_settings
from audiotrain.utils.errors import UserError

SOLVER = (
    "# @package _global_\ndefaults: [musicgen/mini, _self_]\noptim: {lr: 1e-3}\ngenerate: {prompts: [très calme]}\n"
)


def composed():
    return compose_settings(["solver=mine"], "conf")


@pytest.mark.parametrize(
    ("encoding", "start"), [("utf-8", "---\n"), ("utf-8-sig", "# My solver\n\n"), ("utf-16", "%YAML 1.1\n---\n")]
)
def test_a_group_file_saved_any_way_gives_the_same_settings(user_file, encoding, start):
    user_file("solver/mine", "").write_text(start + SOLVER, encoding=encoding, newline="\r\n")
    settings = composed()
    assert (settings.optim.lr, settings.generate.prompts) == (1e-3, ["très calme"])


def test_a_primary_config_may_be_utf_16(user_file):
    user_file("mine", "").write_text("---\noptim: {lr: 1e-3}", encoding="utf-16")
    assert compose_settings([], "conf", "mine").optim.lr == 1e-3


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('seed: "3"', "Its quotes make it text"),
        ("speech: {language: no}", "put quotes round it"),
        ("speech:\n\tlanguage: de", "line 6"),
        ("optim: {steps: 5}", "duplicate key"),
        ("seed: !!python/name:os.getpid", "line 5"),
    ],
)
def test_a_fault_is_named_with_its_file_and_cause(user_file, line, cause):
    user_file("solver/mine", SOLVER + line)
    with pytest.raises(UserError, match=cause) as error:
        composed()
    assert "conf/solver/mine.yaml" in str(error.value)


def test_a_file_of_overrides_is_no_config(user_file):
    user_file("mine", "optim.lr=1e-3")
    with pytest.raises(UserError, match=r"mine\.yaml holds no keys"):
        compose_settings([], "conf", "mine")
