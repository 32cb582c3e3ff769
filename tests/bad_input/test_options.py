"""Whatever is typed either works, or ends with exit code 2 and a line that names it."""

import shutil
from pathlib import Path

import pytest
from helpers import flatten, train_command
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from audiotrain.commands.main import main
from audiotrain.config.compose import compose_settings

KEYS = sorted(flatten(compose_settings(train_command("demo", "run")).as_dict()))
VALUES = ["null", "nan", "-inf", "-1", "0", "1.5", "5.0", "true", "x", "''", "[]", "[x]", "[nan]", "{a:1}", "${x}"]
# These name a model on the hub, or ask for several processes.
LEFT_OUT = ("init_from", "continue_from", "trainer.devices", "trainer.num_nodes", "dataset.num_workers")
SECTIONS = sorted({key.rpartition(".")[0] for key in KEYS} - {""})


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(key=st.sampled_from([key for key in KEYS + SECTIONS if key not in LEFT_OUT]), value=st.sampled_from(VALUES))
def test_any_value_of_any_key_trains_or_is_refused(songs, capfd, key, value):
    shutil.rmtree("run", ignore_errors=True)
    code = main(train_command(songs, "run", "optim.steps=1", f"{key}={value}"))
    assert code in (0, 2)
    assert ("Error: " in capfd.readouterr().err) == (code == 2)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("augment.transforms.gain.db=nan", "augment.transforms.gain.db"),
        ("augment.transforms.gain.p=2", "it must be a number from 0 to 1"),
        ("augment.transforms.gain.dB=3", "Did you mean augment.transforms.gain.db"),
        ("callbacks.ema.updates=0", "callbacks.ema.updates=0 cannot work: it must be a whole number from 1 up"),
        ("trainer.device=2", "trainer.devices"),
        ("trainer.devices=0", "trainer"),
        ("trainer.accumulate_grad_batches=2", "dataset.micro_batch_size"),
        ("trainer.precision=64", "conflicts"),
        ("transformer_lm.num_layers=1000000000", "memory"),
    ],
)
def test_a_value_that_cannot_work_is_named(train, override, words):
    assert words in train(override, code=2)
    assert not Path("run/config.yaml").exists()


def test_a_value_with_an_obvious_meaning_has_it(train, cli):
    train("callbacks.schedule=null", "generate.lm.top_k=5.0")
    cli("generate", "run", "--duration", "0.2", "--out", "a.wav")


@pytest.mark.parametrize("flag", ["--duration=1e9", "--duration=nan", "--guidance=inf", "--temperature=nan"])
def test_a_flag_that_cannot_work_is_named(cli, trained, flag):
    assert flag[2:].partition("=")[0] in cli("generate", trained, flag, "--out", "a.wav", code=2)


def test_a_loudness_that_is_no_number_is_named(trained, capfd):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", str(trained), "--loudness=nan", "--out", "a.wav"])
    assert "--loudness: give a number" in capfd.readouterr().err
