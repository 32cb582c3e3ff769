"""The flags, config keys, commands and examples of release 88bb2c5."""

import json
import pkgutil
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from helpers import RELEASE, ROOT, SMALLEST, checkpoint, flatten

import audiotrain
from audiotrain import migrate
from audiotrain.commands.arguments import parse
from audiotrain.commands.main import COMMANDS, main

FLAGS, CONFIGS, DOCS = (json.loads((RELEASE / f"{name}.json").read_text()) for name in ("flags", "configs", "docs"))


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_and_choice_is_still_offered(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    shown = capsys.readouterr().out.replace(",", " ").replace("{", " ").replace("}", " ").split()
    for flag, choices in FLAGS[command].items():
        assert flag in shown or flag == "--resolve"  # It is hidden.
        assert set(choices) <= set(shown)


@pytest.mark.parametrize("words", DOCS["commands"], ids=shlex.join)
def test_every_documented_command_still_parses(words):
    parse(words, COMMANDS)


@pytest.mark.slow
@pytest.mark.parametrize("command", CONFIGS["commands"])
def test_every_config_key_keeps_its_value(cli, command, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    for folder in ("my_songs", "more_songs", "my_recordings", "my_conf/solver"):
        Path(folder).mkdir(parents=True)
    Path("my_conf/solver/mine.yaml").write_text(CONFIGS["my_conf/solver/mine.yaml"])
    Path("egs").symlink_to(ROOT / "egs")
    config = flatten(next(yaml.safe_load_all(cli(*shlex.split(command), "--cfg", "job", "--resolve"))))
    difference = CONFIGS["commands"][command]
    for key, released in (CONFIGS["default"] | difference["changed"]).items():
        if key in difference["absent"] or released == "laion/larger_clap_music":  # Its scores were wrong.
            continue
        if key.startswith(("transformer_lm.", "conditioners.")) and key.endswith("._target_"):
            continue  # These classes are now chosen by their kinds.
        if (key, released, config[key]) == ("dataset.micro_batch_size", 1, "auto"):  # It changes only memory.
            continue
        if key.endswith("._target_") and config[key] != released:
            assert pkgutil.resolve_name(config[key]) == pkgutil.resolve_name(migrate.current_target(released)), key
        else:
            assert config[key] == released, key


@pytest.mark.slow
def test_the_documented_python_runs(cli, trained):
    shutil.copytree(trained, "runs/musicgen-mini-demo")
    cli("export", "runs/musicgen-mini-demo", "my_model")
    names = {}
    for example in DOCS["python"]:
        exec(example, names)
    assert len(names["samples"]) == 10 * names["model"].sample_rate


@pytest.mark.slow
def test_the_notebooks_code_runs(cli, songs, monkeypatch):
    monkeypatch.setattr(audiotrain, "run", cli)  # The same commands, without starting Python for each.
    names = {}
    for cell in DOCS["notebooks"]:
        exec(cell, names)
        names |= {"DATA": str(songs), "SETTINGS": SMALLEST}
    assert "LoRA of rank 8" in Path("tuned/README.md").read_text()
    assert Path("runs/notebook/report.html").exists()


@pytest.mark.parametrize(
    ("release", "name"),
    [("88bb2c5", "music"), ("88bb2c5", "lora"), ("10f4733_families", "prefix")],
)
def test_a_released_runs_own_config_continues_it(cli, release, name):
    stored = ROOT / f"tests/stored/release_{release}"
    shutil.copytree(stored, ".", dirs_exist_ok=True)
    printed = cli("--config-path", name, "trainer.max_steps=6")
    assert [line.split()[1] for line in printed.splitlines() if " changed " in line] == ["trainer.max_steps:"]
    differences = audiotrain.compare(stored / name, name).runs[0].settings
    assert not [key for key in differences if key.endswith("_target_")]
    expected = torch.load(stored / "expected.pt", weights_only=True)["weights"][name]
    torch.testing.assert_close(checkpoint(name, 6)["ema"], expected, atol=2e-4, rtol=0)
