"""`--cfg`, `--package` and `--info`: a composed config, and how it came about, as text."""

import contextlib
import io
import logging
from collections.abc import Sequence
from typing import Any

from audiotrain.config.compose import Composition, composing, to_yaml
from audiotrain.config.keys import Config, flatten
from audiotrain.config.settings import Settings
from audiotrain.utils.errors import UserError, suggest
from audiotrain.utils.files import StrPath

# The topics of `--info` that end with the config. Hydra's own would lack the paths, which go round its grammar.
BEFORE_THE_CONFIG = {
    "config": ["searchpath", "defaults-tree", "defaults"],
    "all": ["plugins", "searchpath", "defaults-tree", "defaults"],
}


def config_text(
    overrides: Sequence[str],
    config_dir: StrPath | None,
    config_name: str | None,
    part: str = "job",
    package: str | None = None,
) -> str:
    with composing(overrides, config_dir, config_name) as composition:
        if part == "job":
            composition.refuse_sweep_keys()
        return part_as_yaml(composition.settings(), composition.hydra_node(), part, package)


def part_as_yaml(settings: Settings, hydra: Config, part: str, package: str | None) -> str:
    """`part` is job, hydra or all, and `package` is a dotted key within it."""
    config: Config = {}
    if part in ("hydra", "all"):
        config["hydra"] = hydra
    if part in ("job", "all"):
        config |= settings.as_dict()
    if package in (None, "_global_"):
        return to_yaml(config)
    value = _selected(config, str(package))
    if isinstance(value, dict):
        return f"# @package {package}\n{to_yaml(value)}"
    return to_yaml(value).removesuffix("...\n")  # YAML ends a document that is one value with these dots.


def info_text(overrides: Sequence[str], config_dir: StrPath | None, config_name: str | None, topic: str) -> str:
    with composing(overrides, config_dir, config_name) as composition:
        settings = composition.settings()
        if topic not in BEFORE_THE_CONFIG:
            return _hydras_info(composition, topic)
        parts = [_hydras_info(composition, part) for part in BEFORE_THE_CONFIG[topic]]
    return "".join(parts) + "\nConfig\n******\n" + to_yaml(settings.as_dict())


def _selected(config: Config, package: str) -> Any:
    value: Any = config
    for name in package.split("."):
        if not isinstance(value, dict) or name not in value:
            hint = suggest(package, [*config, *flatten(config)])
            raise UserError(f"--package {package} is no key of the config.{hint}")
        value = value[name]
    return value


def _hydras_info(composition: Composition, topic: str) -> str:
    """Hydra prints it through a handler that it leaves on the root logger, along with the level DEBUG."""
    root = logging.getLogger()
    handlers = root.handlers
    level = root.level
    root.handlers = []
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            composition.hydra.show_info(topic, composition.config_name, composition.hydra_overrides)
    finally:
        root.handlers = handlers
        root.setLevel(level)
    return printed.getvalue()
