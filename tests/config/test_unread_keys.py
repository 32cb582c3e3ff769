"""A key that nothing reads, or a class that does not exist, is an error."""

import sys
from collections import OrderedDict
from pathlib import Path

import pytest

from audiotrain.config import targets
from audiotrain.config.compose import compose_settings
from audiotrain.config.overrides import as_overrides
from audiotrain.utils.errors import UserError

SOLVER = "# @package _global_\ndefaults: [musicgen/mini, _self_]\n"


def faults(*arguments):
    with pytest.raises(UserError) as refused:
        compose_settings(*arguments)
    return str(refused.value).splitlines()


def test_every_key_that_nothing_reads_is_refused_with_its_fix():
    expected = {
        "+foo=1": "beside the _target_ of the class that takes it",
        "++my.tag=a": "${my.tag}",
        "+empty={}": "no key empty",
        "+batch_size=1": "The nearest is dataset.batch_size.",
        "+solver.x=1": "solver._target_",
        "+dataset._target_=my.Dataset": "no key dataset._target_",
        "+model.depth=3": "model._target_",
        "model.attention.start=1": "model.attention._target_",
        "+conditioners.x.y=1": "conditioners.x._target_",
        "+optim.momentum=0.9": "optim._target_",
        "+schedule.gamma=0.9": "schedule._target_",
        "+losses.z.scale=1": "a section with a _target_",
        "+callbacks.mine.every=1": "a section with a _target_",
    }
    lines = faults(list(expected))
    assert len(lines) == len(expected)
    for override, words in expected.items():
        section = override.lstrip("+").partition("=")[0].split(".")[:2]
        assert any(words in line and ".".join(section) in line for line in lines), override


def test_a_target_takes_only_the_keys_beside_it():
    overrides = ["model._target_=a.B", "model.attention.start=1", "optim._target_=a.C", "optim.ema.decy=0.9"]
    assert [line.split()[4] for line in faults(overrides)] == ["model.attention.start.", "optim.ema.decy."]


def test_an_unread_key_in_a_file_or_from_python_is_refused(user_file):
    user_file("solver/mine", SOLVER + "note: 1")
    in_file, from_python = faults(as_overrides("mine", overrides={"+optim.note": 1}), "conf")[::-1]
    assert "no key note, which " in in_file
    assert "solver/mine.yaml" in in_file
    assert "no key optim.note." in from_python


@pytest.mark.parametrize("plus", ["", "+"])
def test_every_seam_takes_a_class_and_its_arguments(plus):
    seams = ["solver", "model", "model.block", "model.attention", "losses.z", "conditioners.loud", "optim", "schedule"]
    overrides = [f"{plus}{seam}.{setting}" for seam in seams for setting in ("_target_=my.Class", "size=3")]
    settings = compose_settings([*overrides, "solver=musicgen/mini", "model=tiny"])
    node = {"_target_": "my.Class", "size": 3}
    assert settings.solver == settings.losses["z"] == settings.optim.node() == settings.schedule.node() == node
    assert settings.model == node | {"block": node, "attention": node}
    assert (settings.conditioners["loud"], settings.transformer_lm.dim) == (node, 256)
    assert (settings.optim.optimizer, settings.schedule.lr_scheduler) == (None, None)


def test_a_key_that_an_interpolation_reads_is_fine(user_file):
    own_keys = """
        rate: 0.01
        optim: {lr: "${rate}", max_norm: "${oc.select:clip,1.0}"}
        sizes: {a: 2, b: 4}
        dataset: {batch_size: "${sizes.${which}}", seconds: 3, segment_duration: "${.seconds}"}
        mine: {x: 1, y: [2]}
        solver: {_target_: my.Solver, options: "${mine}"}
        hydra: {run: {dir: "out/${tag}"}}
    """
    user_file("solver/mine", SOLVER + own_keys.replace("\n        ", "\n"))
    # The file still reads `rate` where a later value replaces optim.lr.
    settings = compose_settings(["solver=mine", "clip=2", "+which=b", "++tag=t", "optim.lr=0.5"], "conf")
    assert (settings.optim.max_norm, settings.dataset.batch_size, settings.dataset.segment_duration) == (2, 4, 3)
    assert (settings.solver["options"], settings.run_dir, settings["rate"]) == ({"x": 1, "y": [2]}, "out/t", 0.01)


def test_typed_settings_of_what_is_not_chosen_are_refused():
    unread = [
        "optim.adam.eps=1e-6",
        "optim.optimizer=adamw",
        "schedule.cosine.warmup=3",
        "conditioners.description.t5.name=x",
    ]
    lines = faults([*unread, "solver=musicgen/mini", "optim._target_=torch.optim.SGD", "schedule=constant"])
    assert [line.split()[0] for line in lines] == [override.partition("=")[0] for override in unread]
    assert all("would have no effect" in line for line in lines)


def test_a_file_may_hold_settings_for_a_choice_that_the_command_line_replaces(user_file):
    user_file("solver/mine", SOLVER + "optim: {adam: {eps: 1e-6}}\nschedule: {cosine: {warmup: 3}}")
    assert compose_settings(["solver=mine", "optim=sgd", "schedule=one_cycle"], "conf").optim["momentum"] == 0.9
    user_file("solver/mine", SOLVER + "optim: {_target_: torch.optim.SGD, adam: {eps: 1e-6}}")
    assert "mine.yaml sets, would have no effect" in faults(["solver=mine"], "conf")[0]


def test_from_python_a_target_may_be_the_class_itself():
    class Local:
        pass

    settings = compose_settings(as_overrides(overrides={"model": "tiny", "model.attention._target_": OrderedDict}))
    assert (settings.transformer_lm.dim, settings.model["attention"]) == (256, {"_target_": "collections.OrderedDict"})
    with pytest.raises(UserError, match="top level"):
        as_overrides(overrides={"solver": {"_target_": Local}})


@pytest.mark.parametrize("key", ["solver", "losses.z", "optim"])
def test_a_class_that_does_not_exist_is_refused_before_the_data_is_read(cli, key):
    Path("no_audio").mkdir()
    assert f"{key}._target_ cannot be imported" in cli("dset=no_audio", f"+{key}._target_=no_such_lab.X", code=2)


def test_a_module_in_the_working_folder_is_found_without_python_m(monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    Path("lab_in_working_folder.py").write_text("class Thing: pass")
    assert targets.resolve("solver", "lab_in_working_folder.Thing").__name__ == "Thing"
