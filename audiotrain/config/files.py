"""The config files that there are: the built-in ones, and those under `--config-dir`."""

import difflib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from audiotrain.config import CONF
from audiotrain.config.keys import flatten
from audiotrain.config.yaml_source import parse_config
from audiotrain.corpus.addresses import is_address, local_paths
from audiotrain.corpus.textfiles import read_text_noting_guess
from audiotrain.utils import console, registry
from audiotrain.utils.errors import UserError, suggest
from audiotrain.utils.files import StrPath

GROUPS = ("solver", "dset", "model", "codec", "logger")
MODEL_SCALE = "model/lm/model_scale"  # AudioCraft's name for `model`.
AUDIOCRAFT_FILES = ("config.yaml", "solver/default.yaml", "solver/musicgen/default.yaml", "conditioner/none.yaml")


def yaml_files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.rglob("*.yaml")) if not path.name.startswith(".")]


def read_config(path: Path) -> Any:
    """A file's plain values, with `${...}` as written."""
    return OmegaConf.to_container(parse_config(path, read_text_noting_guess(path)))


def audiocraft_folder(config_dir: StrPath | None) -> Path | None:
    """The folder, if it is AudioCraft's own. Its files have the names of ours, so it is composed apart."""
    if not config_dir:
        return None
    folder = Path(config_dir).expanduser().absolute()
    return folder if all((folder / name).is_file() for name in AUDIOCRAFT_FILES) else None


def config_folders(config_dir: StrPath | None) -> list[Path]:
    """Where Hydra looks: the built-in folder, and then the user's."""
    if not config_dir or audiocraft_folder(config_dir):
        return [CONF]
    folder = Path(config_dir).expanduser().absolute()
    if not folder.is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder.")
    if audiocraft_folder(folder / "config"):
        console.warn_once(f"AudioCraft's configs are not used. For those, give --config-dir {folder / 'config'}.")
    for builtin in yaml_files(CONF):
        twin = folder / builtin.relative_to(CONF)
        if twin.exists() and twin.parent != folder and twin.read_bytes() != builtin.read_bytes():
            raise UserError(f"{twin} has the name of a built-in config, which Hydra would use in its place. Rename it.")
    return [CONF, folder]


def is_group(name: str, folders: list[Path]) -> bool:
    group = name.partition("@")[0]
    return any((folder / group).is_dir() and yaml_files(folder / group) for folder in folders)


def options_of(group: str, folders: list[Path]) -> list[str]:
    options = []
    for folder in folders:
        root = folder / group
        options += [path.relative_to(root).with_suffix("").as_posix() for path in yaml_files(root)]
    return options


def check_option(group: str, value: str, folders: list[Path]) -> None:
    options = options_of(group, folders)
    if value.removesuffix(".yaml") in options:
        return
    absence = f"There is no {group} {value}."
    if group == "codec":
        plug_ins = registry.plug_in_kinds("codec")
        if value in plug_ins:
            return
        options += plug_ins
        absence = f"There is no codec {value}: no config file has that name, and that kind is not installed."
    shown = [option for option in options if not option.startswith("lm/") and not option.endswith("/default")]
    hint = " Add --multirun to try several." if "," in value else suggest(value, shown)
    raise UserError(f"{absence}{hint} Options: {', '.join(shown)}.")


def check_dset_path(path: str, folders: list[Path]) -> None:
    expanded = os.path.expanduser(path)
    if path == "demo" or is_address(path) or any(map(os.path.exists, local_paths(path))):
        return
    candidates = options_of("dset", folders)
    parent = os.path.dirname(expanded)
    if os.path.isdir(parent or "."):
        # By name first, or a long parent would make all that it holds look alike.
        alike = difflib.get_close_matches(os.path.basename(expanded), os.listdir(parent or "."))
        candidates += [os.path.join(parent, name) for name in alike]
    hint = suggest(path, candidates)
    raise UserError(f"dset={path} does not exist, as a path or as a config.{hint} Give a folder of audio.")


def file_with(key: str, paths: Iterable[Path]) -> Path | None:
    """The first of these config files that sets a key."""
    for path in paths:
        content = read_config(path)
        # A file's keys start at its package, which may be any section.
        if isinstance(content, dict) and any(f".{key}".endswith(f".{name}") for name in flatten(content)):
            return path
    return None
