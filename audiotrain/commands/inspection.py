"""Looking at the config without training: `--cfg`, `--info`, and tab completion."""

import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from audiotrain.config import files
from audiotrain.config.compose import Composition, to_yaml
from audiotrain.config.keys import flatten
from audiotrain.config.settings import known_keys
from audiotrain.config.sweeps import plan_sweep
from audiotrain.utils import registry
from audiotrain.utils.errors import UserError, suggest

# The topics of `--info` that end with the config. Hydra's own version of it would lack the overridden keys.
BEFORE_THE_CONFIG = {
    "config": ["searchpath", "defaults-tree", "defaults"],
    "all": ["plugins", "searchpath", "defaults-tree", "defaults"],
}
# Hydra's own script knows only `python FILE.py`, and stops completing at the first path among the overrides.
INSTALL = """\
_audiotrain_complete() {
    local line=${COMP_LINE:0:COMP_POINT} words command
    read -ra words <<< "$line"
    if [[ ${words[0]} == *audiotrain ]]; then
        command=("${words[0]}")
    elif [[ ${words[1]} == -m && ${words[2]} == audiotrain ]]; then
        command=("${words[@]:0:3}")
    else
        return
    fi
    COMPREPLY=($(COMP_LINE=$line "${command[@]}" -sc query=bash 2>/dev/null))
    # Where = breaks words, bash replaces only what follows it.
    if [[ ${line##* } == *=* && $COMP_WORDBREAKS == *=* ]]; then
        COMPREPLY=("${COMPREPLY[@]#*=}")
    fi
}
complete -o nospace -o default -F _audiotrain_complete audiotrain python python3
"""
UNINSTALL = """\
complete -r audiotrain python python3
unset -f _audiotrain_complete
"""
FOLDER_FLAGS = ("--config-dir", "-cd", "--config-path", "-cp")
MORE_KEYS = ("trainer.accelerator", "trainer.devices", "hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir")
LAUNCHERS = ("basic", "joblib", "submitit_local", "submitit_slurm")


def config_description(args: Namespace) -> str:
    """What `--cfg` or `--info` prints."""
    if args.multirun:
        compositions = [job.composition for job in plan_sweep(args.overrides, args.config_dir, args.config_name).jobs]
    else:
        shows_hydra = args.cfg != "job"
        compositions = [Composition(args.overrides, args.config_dir, args.config_name, allow_sweep_keys=shows_hydra)]
    if args.cfg:
        separator = "---\n" if args.multirun else ""
        return "".join(separator + _config_text(composition, args.cfg, args.package) for composition in compositions)

    config = _config_text(compositions[0], "job", None)
    if args.info not in BEFORE_THE_CONFIG:
        return compositions[0].hydra_info(args.info)
    return "".join(map(compositions[0].hydra_info, BEFORE_THE_CONFIG[args.info])) + f"\nConfig\n******\n{config}"


def _config_text(composition: Composition, part: str, package: str | None) -> str:
    """`part` is job, hydra or all, and `package` is a dotted key within it."""
    config = {"hydra": composition.hydra_node()} if part in ("hydra", "all") else {}
    if part in ("job", "all"):
        config |= composition.settings.as_dict()
    if package is None or package == "_global_":
        return to_yaml(config)
    value: Any = config
    for name in package.split("."):
        if not isinstance(value, dict) or name not in value:
            hint = suggest(package, [*config, *flatten(config)])
            raise UserError(f"--package {package} is not a key of the config.{hint}")
        value = value[name]
    if isinstance(value, dict):
        return f"# @package {package}\n{to_yaml(value)}"
    return to_yaml(value).removesuffix("...\n")  # YAML ends a document that is a single value with these dots.


def shell_completion(request: Sequence[str], commands: Sequence[str]) -> str:
    """What to print for install=bash, uninstall=bash or query=bash. A query's line is in $COMP_LINE."""
    match list(request):
        case ["install=bash"]:
            return INSTALL
        case ["uninstall=bash"]:
            return UNINSTALL
        case ["query=bash"]:
            return "".join(f"{word}\n" for word in completions(os.environ.get("COMP_LINE", ""), commands))
    raise UserError('Tab completion is for bash. Turn it on with eval "$(audiotrain -sc install=bash)".')


def completions(line: str, commands: Sequence[str]) -> list[str]:
    """The words that the line's last one could become. With none, bash completes a file's name."""
    typed, _, word = line.rpartition(" ")
    arguments = typed.partition("audiotrain")[2].split()
    if arguments and arguments[0] in commands and arguments[0] != "train":
        return []
    if arguments and arguments[-1] in FOLDER_FLAGS:
        return []
    folders = files.config_folders(_config_dir(arguments))
    name = word.lstrip("+~")
    prefix = word.removesuffix(name)
    if "=" in name:
        group = name.partition("=")[0]
        candidates = [f"{group}={option}" for option in _options(group, folders)]
    else:
        groups = [path.name for folder in folders for path in folder.iterdir() if files.is_group(path.name, folders)]
        candidates = [f"{group}=" for group in [*groups, "hydra/launcher"]]
        candidates += [_next_part(key, name) for key in [*known_keys(), *MORE_KEYS]]
    if not arguments and not prefix:
        candidates += commands
    return sorted({prefix + candidate for candidate in candidates if candidate.startswith(name)})


def _config_dir(arguments: list[str]) -> str | None:
    for index, argument in enumerate(arguments):
        flag, _, value = argument.partition("=")
        if flag in FOLDER_FLAGS:
            return value if "=" in argument else arguments[index + 1]
    return None


def _options(group: str, folders: list[Path]) -> list[str]:
    if group == "hydra/launcher":
        return list(LAUNCHERS)
    options = files.options_of(group, folders) if group else []
    if group == "codec":
        options += registry.plug_in_kinds("codec")
    return options


def _next_part(key: str, typed: str) -> str:
    """A key as far as the end of the part that is being typed: `optim.` for `opt`, and `optim.lr=` for `optim.l`."""
    end = key.find(".", len(typed))
    return f"{key}=" if end < 0 else key[: end + 1]
