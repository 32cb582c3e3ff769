"""The `hydra.*` keys: the run's folder comes from them, and those that would do nothing here are refused."""

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from audiotrain.config import CONF
from audiotrain.config.keys import Config, as_list, flatten, is_within
from audiotrain.config.loader import private_hydra
from audiotrain.config.overrides import Override
from audiotrain.corpus.addresses import is_address
from audiotrain.errors import UserError

SWEEP_KEYS = ("hydra.sweep.dir", "hydra.sweep.subdir", "hydra.launcher", "hydra/launcher")
SUPPORTED_KEYS = ("hydra.run.dir", "hydra.job.name", "hydra.job.config", *SWEEP_KEYS)
FILLED_IN_BY_HYDRA = ("hydra.runtime", "hydra.overrides", "hydra.job.override_dirname", "hydra.job.config_name")
# These ask for what happens anyway: the working folder stays, and Hydra writes no files.
ALWAYS_SO = {"hydra.job.chdir": False, "hydra.output_subdir": None}
LONGEST_SLUG = 80


def is_hydra_key(key: str) -> bool:
    return key.startswith(("hydra.", "hydra/"))


def is_sweep_key(key: str) -> bool:
    return any(is_within(key, section) for section in SWEEP_KEYS)


def refuse_unsupported(composed: DictConfig) -> None:
    """Wherever it was set, a key that differs from Hydra's default must be one that has an effect."""
    defaults = _default_values()
    for key, value in _values(composed).items():
        if value == defaults.get(key) or (key, value) in ALWAYS_SO.items():
            continue
        if not any(is_within(key, section) for section in SUPPORTED_KEYS + FILLED_IN_BY_HYDRA):
            raise UserError(
                f"{key} would have no effect in audiotrain, so take it out. These work: hydra.run.dir, "
                "hydra.job.name and hydra.job.config, and with --multirun hydra.sweep.dir, hydra.sweep.subdir and "
                "hydra/launcher. For more config files use --config-dir."
            )


def override_dirname(composed: DictConfig, overrides: Sequence[Override]) -> str:
    """`${hydra.job.override_dirname}` from the overrides as typed. Hydra itself saw only some, and rewritten."""
    style = composed.hydra.job.config.override_dirname
    lines = [str(item) for item in overrides if item.key not in style.exclude_keys and not is_hydra_key(item.key)]
    return style.item_sep.join(sorted(lines)).replace("=", style.kv_sep)


def run_folder(composed: DictConfig, dset_is_path: bool) -> Any:
    """run_dir, hydra.run.dir, or else a folder named for the solver and the data."""
    ours = composed.get("run_dir")
    hydras = composed.hydra.run.dir
    if ours and hydras and not same_folder(ours, hydras):
        raise UserError(f"run_dir={ours} and hydra.run.dir={hydras} name different folders. Set only one of them.")
    return ours or hydras or _default_folder(composed, dset_is_path)


def same_folder(first: Any, second: Any) -> bool:
    return _absolute(first) == _absolute(second)


def slug(text: str) -> str:
    """Text made fit for a folder's name."""
    return re.sub(r"[^\w.+-]+", "-", text).strip("-.")[:LONGEST_SLUG]


def _default_folder(composed: DictConfig, dset_is_path: bool) -> str:
    choices = composed.hydra.runtime.choices
    dset = str(choices.get("dset")).removeprefix("audio/")
    if dset_is_path or dset == "default":
        sources = OmegaConf.select(composed, "datasource.train")
        if OmegaConf.is_list(sources):
            sources = list(sources)
        dset = "+".join(_source_name(source) for source in as_list(sources or None))
    return os.path.join("runs", slug(f"{choices.get('solver')}-{dset}"))


def _source_name(source: Any) -> str:
    path = _absolute(str(source).partition("?")[0] if is_address(str(source)) else source)
    is_pattern = not os.path.exists(path) and re.search("[*{]", path.name)
    return path.parent.name if os.path.isfile(path) or is_pattern else path.name


def _absolute(path: Any) -> Path:
    return Path(os.path.abspath(os.path.expanduser(str(path))))


def _values(composed: DictConfig) -> Config:
    values: Any = OmegaConf.to_container(composed.hydra)
    return flatten(values, "hydra.")


@functools.cache
def _default_values() -> Config:
    with private_hydra([CONF]) as hydra:
        return _values(hydra.compose_config(None, [], RunMode.RUN))
