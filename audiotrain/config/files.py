"""The config files that there are: the built-in ones, and those under `--config-dir`."""

from collections.abc import Iterator
from pathlib import Path

import yaml

from audiotrain.config import CONF
from audiotrain.config.keys import flatten
from audiotrain.errors import UserError, suggest

GROUPS = ("solver", "dset", "model", "codec", "logger")


def _yaml_files(folder: Path) -> Iterator[Path]:
    return (path for path in sorted(folder.rglob("*.yaml")) if not path.name.startswith("."))


def user_folder(config_dir: str) -> Path:
    folder = Path(config_dir).expanduser().absolute()
    if not folder.is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder.")
    for builtin in _yaml_files(CONF):
        twin = folder / builtin.relative_to(CONF)
        if twin.exists() and twin.parent != folder and twin.read_bytes() != builtin.read_bytes():
            raise UserError(f"{twin} has the name of a built-in config, which Hydra would use in its place. Rename it.")
    return folder


def options_of(group: str, folders: list[Path]) -> list[str]:
    roots = [folder / group for folder in folders]
    return [path.relative_to(root).with_suffix("").as_posix() for root in roots for path in _yaml_files(root)]


def check_option(group: str, value: str, folders: list[Path]) -> None:
    options = options_of(group, folders)
    if value.removesuffix(".yaml") not in options:
        shown = [option for option in options if not option.startswith("lm/") and not option.endswith("/default")]
        sweep = " Add --multirun to try several." if "," in value else ""
        raise UserError(f"There is no {group} {value}.{sweep or suggest(value, shown)} Options: {', '.join(shown)}.")


def file_with(key: str, folders: list[Path]) -> Path | None:
    """The user's config file that sets a key."""
    for path in (path for folder in folders for group in GROUPS for path in _yaml_files(folder / group)):
        try:
            content = yaml.safe_load(path.read_bytes())
        except yaml.YAMLError:
            continue  # Not one that this config uses, or composing would have failed.
        if isinstance(content, dict) and any(f".{key}".endswith(f".{name}") for name in flatten(content)):
            return path
    return None
