"""Parsing the command line, and --checkpoint in every command that takes a run."""

import json
from pathlib import Path

import pytest
from helpers import checkpoint

import audiotrain
from audiotrain.commands.arguments import parse
from audiotrain.commands.main import COMMANDS
from audiotrain.serve.options import ServerOptions
from audiotrain.serve.registry import ModelRegistry


@pytest.mark.parametrize("command", [[], ["train"], ["doctor"], ["check", "songs"], ["prepare", "songs", "out"]])
def test_overrides_may_stand_on_both_sides_of_an_option(command):
    _, args = parse([*command, "seed=1", "--config-dir", "mine", "optim.lr=2"], COMMANDS)
    assert (args.overrides, args.config_dir) == (["seed=1", "optim.lr=2"], "mine")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["genrate", "run"], "Did you mean generate?"),
        (["dset=demo", "--optim.lr=1"], "without dashes: optim.lr=VALUE"),
        (["generate", "run", "--text", "a", "--text", "b", "--out", "a.wav"], "more than once"),
        (["generate", "run", "--label", "Ana", "--out", "a.wav"], "--label artist=Ana"),
    ],
)
def test_a_mistaken_command_is_explained(cli, arguments, message):
    assert message in cli(*arguments, code=2)


def test_serve_passes_its_options_on_and_takes_its_key_from_the_environment(cli, monkeypatch):
    calls = []
    monkeypatch.setattr("audiotrain.serve.server.serve", lambda *arguments: calls.append(arguments))
    monkeypatch.setenv("AUDIOTRAIN_API_KEY", "secret")
    cli("serve", "one", "--port", 0, "two", "--allow-host", "proxy", "--precision", "int8")
    ((sources, options, loading, _),) = calls
    assert (sources, loading["precision"]) == (["one", "two"], "int8")
    assert options == ServerOptions(port=0, api_key="secret", allowed_hosts=("proxy",))


@pytest.fixture
def overfitted(train):
    """A run with steps 2 and 4, of which 2 is clearly the better."""
    train("checkpoint.every_steps=2", "valid.every_steps=2")
    rows = audiotrain.Run("run").metrics
    rows[-1]["valid/ce"] += 1
    Path("run/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize(("choice", "step"), [("last", 4), pytest.param("2", 2, marks=pytest.mark.slow)])
def test_every_command_takes_the_chosen_checkpoint(cli, train, overfitted, choice, step):
    chosen = ("--checkpoint", choice)
    assert f"of step {step}" in cli("export", "run", "export", *chosen)
    assert json.loads(cli("evaluate", "run", "--scorer", "none", "--json", *chosen))["step"] == step
    assert json.loads(cli("compare", "run", "--json", *chosen))["runs"][0]["metrics"]["step"] == step
    assert f"weights of step {step}" in train("init_from=run", *chosen, run="tuned")
    assert f"resuming from step {step}" in train("resume_from=run", "optim.steps=5", *chosen, run="branch")
    assert checkpoint("branch")["global_step"] == 5

    for name, model in (("chosen.wav", ("run", *chosen)), ("exported.wav", ("export",))):
        assert "Note" not in cli("generate", *model, "--text", "a flute", "--seed", "0", "--out", name)
    assert Path("chosen.wav").read_bytes() == Path("exported.wav").read_bytes()


def test_the_default_is_the_best_with_a_line_on_how_to_take_the_last(cli, overfitted):
    printed = cli("export", "run", "export")
    assert "weights of step 2" in printed
    assert printed.count("--checkpoint last") == 1
    assert ModelRegistry(["run"], {}).model("run", "music").origin["step"] == 2
