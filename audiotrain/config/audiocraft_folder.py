"""AudioCraft's whole config folder as `--config-dir`: it is composed as AudioCraft would, and then translated."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationToMissingValueError, MissingMandatoryValue

from audiotrain.config import files
from audiotrain.config.audiocraft_keys import translated
from audiotrain.config.checks import known_keys
from audiotrain.config.keys import Config, set_key
from audiotrain.config.loader import private_hydra
from audiotrain.config.overrides import TEXT_KEYS, Override, escaped
from audiotrain.config.primary import BUILT_IN, Primary
from audiotrain.utils import console


class Translation(NamedTuple):
    primary: Primary
    taken: list[Override]  # Those that only AudioCraft's config knows, and that `primary` already reflects.
    choices: dict[str, str]  # Its solver and dset, which name the run.


def translate(folder: Path, overrides: Sequence[Override]) -> Translation:
    """With one of our solvers, only the dset is taken from the folder."""
    choices = [item for item in overrides if item.value.removesuffix(".yaml") in files.options_of(item.key, [folder])]
    has_solver = any(item.key == "solver" for item in choices)
    if not has_solver:
        choices = [item for item in choices if item.key == "dset"]
    defaults = _compose(folder, choices)
    values = [item for item in overrides if has_solver and _is_theirs(item, defaults)]
    theirs = _compose(folder, [*choices, *values])

    flat = dict(_leaves(theirs.datasource, "datasource."))
    if has_solver:
        flat = translated(dict(_leaves(theirs)))
        console.warn_once("AudioCraft's settings for Dora, SLURM, logging and its metrics have no effect here.")
    content: Config = {"defaults": [BUILT_IN, "_self_"]}
    for key, value in flat.items():
        set_key(content, key, escaped(value))
    taken = [*choices, *(item for item in values if item.key not in known_keys())]
    names = {item.key: item.value for item in choices if item.key in ("solver", "dset")}
    return Translation(Primary(folder / "config.yaml", content), taken, names)


def _compose(folder: Path, overrides: Sequence[Override]) -> DictConfig:
    with private_hydra([folder], has_built_in=False) as hydra:
        config = hydra.compose_config("config", [str(override) for override in overrides], RunMode.RUN)
    OmegaConf.set_struct(config, False)
    for name in ("hydra", "dora"):  # The latter reads the environment of Meta's cluster.
        config.pop(name, None)
    return config


def _is_theirs(override: Override, config: DictConfig) -> bool:
    """Paths go round Hydra's grammar, so they are left to our own composition."""
    if override.key in TEXT_KEYS or override.key in files.GROUPS:
        return False
    section, _, name = override.key.rpartition(".")
    node = OmegaConf.select(config, section) if section else config
    return isinstance(node, DictConfig) and name in list(node)


def _leaves(node: DictConfig, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Resolved, and without the values that are still to be given."""
    for name in map(str, node):
        try:
            value = node[name]
        except (MissingMandatoryValue, InterpolationToMissingValueError):
            continue
        if isinstance(value, DictConfig):
            yield from _leaves(value, f"{prefix}{name}.")
        elif OmegaConf.is_list(value):
            yield f"{prefix}{name}", OmegaConf.to_container(value, resolve=True)
        else:
            yield f"{prefix}{name}", value
