"""Write tests/stored/release_COMMIT from a checkout of that release, once. Never write an old one again.

PYTHONPATH=.:tests python tests/stored/make_release.py
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import os
import pkgutil
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import soundfile
import soxr
import torch
import yaml
from audiotrain.cli.main import COMMANDS, main
from helpers import ROOT, SMALL_CODEC, flatten, make_songs, make_speech, speech_command, train_command

import audiotrain

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("egs/**/README.md"))]
UNPROMISED = ("audiotrain.cli", "audiotrain.codec.seanet", "audiotrain.__main__")
PLACEHOLDERS = {"S": "1", "N": "1", "CLIPS": "1", "/shared/songs": "demo", "dset=/shared/songs": "dset=demo"}
SHARED = (*SMALL_CODEC, "optim.steps=6", "cache.path=cache", "valid.every_steps=2", "dataset.micro_batch_size=2")
RUNS = {
    "music": train_command("songs", "music", *SHARED, "augment.speeds=[0.9,1]"),
    "voice": speech_command("beeps", "voice", *SHARED, "speech.ctc_weight=1"),
    "lora": train_command("songs", "lora", *SHARED, "init_from=music_export", "lora.rank=2"),
}


def store_runs(out):
    """Three runs, stopped half way, with their data and cache; and what the release went on to make of them."""
    for path in make_songs(Path("songs"), 6).glob("*.wav"):
        samples, rate = soundfile.read(path)
        soundfile.write(path, soxr.resample(samples, rate, 8000), 8000)
    make_speech(Path("beeps"), 6)
    expected = {"weights": {}, "tokens": {}}
    for name, command in RUNS.items():
        assert main([*command, "trainer.max_steps=3"]) == 0
        assert main(["export", name, f"{name}_export", *(["--adapter"] if name == "lora" else [])]) == 0
        shutil.copytree(name, out / name, ignore=shutil.ignore_patterns(".lock"))
        assert main(command) == 0
        expected["weights"][name] = torch.load(f"{name}/checkpoints/step_000006.ckpt", weights_only=True)["ema"]
        expected["tokens"][name] = audiotrain.load(f"{name}_export").generate_tokens("abc", seed=0)
    for name in ("songs", "beeps", "cache", *(f"{name}_export" for name in RUNS)):
        shutil.copytree(name, out / name, ignore=shutil.ignore_patterns("audit", ".lock*"))
    torch.save(expected, out / "expected.pt")
    remove_this_machines_paths(out)


def remove_this_machines_paths(out):
    for path in out.rglob("*.json"):
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    for path in out.rglob("*.ckpt"):
        checkpoint = torch.load(path, weights_only=True)
        checkpoint["audiotrain"]["folder"] = "."
        if adapter := checkpoint["audiotrain"]["model"]["adapter"]:
            adapter["source"] = "music_export"
        torch.save(checkpoint, path)


def arguments_of(function):
    return [str(one.replace(annotation=one.empty, default=one.empty)) + "=" * (one.default is not one.empty)
            for one in inspect.signature(function).parameters.values()]  # fmt: skip


def python_interface():
    """Each public function, class, method and field, with its arguments. One with a default ends in "="."""
    found = {}
    names = [module.name for module in pkgutil.walk_packages(audiotrain.__path__, "audiotrain.")]
    for module_name in ["audiotrain", *(name for name in names if not name.startswith(UNPROMISED))]:
        for name, value in vars(importlib.import_module(module_name)).items():
            if name.startswith("_") or not callable(value) or getattr(value, "__module__", "") != module_name:
                continue
            if inspect.isclass(value):
                found |= {f"{module_name}:{name}{member}": arguments for member, arguments in members_of(value)}
            else:
                found[f"{module_name}:{name}"] = arguments_of(value)
    return found


def members_of(cls):
    own_constructor = "__init__" in vars(cls) or hasattr(cls, "_fields")
    yield "", arguments_of(cls) if own_constructor else None
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    for name in vars(cls):
        if name not in fields and (not name.startswith("_") or name == "__call__"):
            member = getattr(cls, name)
            yield f".{name}", arguments_of(member) if inspect.isroutine(member) else None


def flags_of(command):
    parsers = []

    def keep(parser, *arguments):
        parsers.append(parser)
        raise SystemExit

    ways = dict.fromkeys(("parse_args", "parse_intermixed_args", "parse_known_intermixed_args"), keep)
    with mock.patch.multiple(argparse.ArgumentParser, **ways), contextlib.suppress(SystemExit):
        main([command])
    actions = [action for action in parsers[0]._actions if action.option_strings]
    return {flag: list(action.choices or []) for action in actions for flag in action.option_strings}


def blocks(language):
    fences = [re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S) for page in PAGES]
    return [body for page in fences for kind, body in page if kind == language]


def documented_commands():
    for line in "".join(blocks("")).replace("\\\n", " ").splitlines():
        words = shlex.split(re.sub(r"(?<= )\[(--[^]]*|NAME \.\.\.)\]", r"\1", line), comments=True)
        if "audiotrain" in words:
            yield [PLACEHOLDERS.get(word, word) for word in words[words.index("audiotrain") + 1 :]]


def composed(arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*arguments, "--cfg", "job"]) == 0
    return flatten(next(yaml.safe_load_all(printed.getvalue())))


def configs():
    """The whole default config, and how each documented command, option and recipe differs from it."""
    for folder in ("my_songs", "more_songs", "my_recordings", "my_conf/solver"):
        Path(folder).mkdir(parents=True)
    Path("my_conf/solver/mine.yaml").write_text("".join(blocks("yaml")))
    Path("egs").symlink_to(ROOT / "egs")
    commands = [words for words in documented_commands() if words[0] not in COMMANDS]
    for group in ("solver", "model", "codec", "logger"):
        files = sorted(path.relative_to(ROOT / "conf" / group) for path in ROOT.glob(f"conf/{group}/**/*.yaml"))
        options = [
            path.with_suffix("").as_posix() for path in files if path.parts[0] != "lm" and path.stem != "default"
        ]
        commands += [[f"{group}={option}", "dset=demo"] for option in options]
    for path in sorted(ROOT.glob("egs/*/conf/solver/*.yaml")):
        commands.append(["--config-dir", f"egs/{path.stem}/conf", f"solver={path.stem}", "dset=demo"])
    default = composed(["dset=demo"])
    differences = {}
    for command in commands:
        config = composed(command)
        changed = {key: value for key, value in config.items() if key not in default or default[key] != value}
        differences[shlex.join(command)] = {"changed": changed, "absent": sorted(default.keys() - config.keys())}
    return {"default": default, "commands": differences, "my_conf/solver/mine.yaml": "".join(blocks("yaml"))}


def notebook_cells():
    cells = [cell for path in sorted(ROOT.glob("notebooks/*.ipynb")) for cell in json.loads(path.read_text())["cells"]]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def write_json(path, content):
    """An entry on each line."""
    lines = [f" {json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in content.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    commit = subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], cwd=ROOT, text=True).strip()
    out = Path(__file__).absolute().parent / f"release_{commit}"
    out.mkdir()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["HOME"] = folder
        store_runs(out)
        write_json(out / "runs.json", RUNS)
        write_json(out / "python.json", python_interface())
        write_json(out / "flags.json", {command: flags_of(command) for command in COMMANDS})
        write_json(out / "configs.json", configs())
        commands = [words for words in documented_commands() if words[0] in COMMANDS]
        write_json(out / "docs.json", {"commands": commands, "python": blocks("python"), "notebooks": notebook_cells()})
