"""The `hydra.*` keys: the run's folder comes from them, and those that would do nothing here are refused."""

import filecmp
import functools
import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from audiotrain.config import CONF
from audiotrain.config.keys import Config, as_list, flatten, is_within
from audiotrain.config.loader import private_hydra
from audiotrain.config.overrides import Override
from audiotrain.corpus.addresses import public_addresses
from audiotrain.corpus.walking import is_audio, walk
from audiotrain.utils.errors import UserError, without_credentials

SWEEP_KEYS = ("hydra.sweep.dir", "hydra.sweep.subdir", "hydra.launcher", "hydra/launcher")
SUPPORTED_KEYS = ("hydra.run.dir", "hydra.job.name", "hydra.job.config", *SWEEP_KEYS)
FILLED_IN_BY_HYDRA = ("hydra.runtime", "hydra.overrides", "hydra.job.override_dirname", "hydra.job.config_name")
# These ask for what happens anyway: the working folder stays, and Hydra writes no files.
ALWAYS_SO = {"hydra.job.chdir": False, "hydra.output_subdir": None}
LONGEST_SLUG = 80
DEEPEST_NAME = 5
FILES_COMPARED = 20
USUAL_TABLE_NAMES = ("metadata", "data", "manifest", "train", "validated", "cuts", "wav")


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
    return style.item_sep.join(sorted(map(without_credentials, lines))).replace("=", style.kv_sep)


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
    """Named for the data. Where that name is another dataset's run, the data's parent folders join the name."""
    choices = composed.hydra.runtime.choices

    def folder_for(name: str) -> str:
        return os.path.join("runs", slug(f"{choices.get('solver')}-{name}"))

    dset = str(choices.get("dset")).removeprefix("audio/")
    if not dset_is_path and dset != "default":
        return folder_for(dset)
    sources = OmegaConf.select(composed, "datasource.train")
    paths = _paths_of(list(sources) if OmegaConf.is_list(sources) else sources)

    # A table's run went by the name of the table's folder in earlier releases.
    by_folder = folder_for("+".join((path.parent if path.is_file() else _named_part(path)).name for path in paths))
    if _trained_on(by_folder) == paths:
        return by_folder
    names = ["+".join("-".join(_named_part(path).parts[-depth:]) for path in paths) for depth in range(1, DEEPEST_NAME)]
    folders = [folder_for(name) for name in names]
    own = [folder for folder in folders if _trained_on(folder) == paths]
    free = [folder for folder in folders if not _is_other_data(_trained_on(folder), paths)]
    return (own or free or folders)[0]


def _paths_of(sources: Any) -> list[Path]:
    return [_absolute(public_addresses(str(source))) for source in as_list(sources or None)]


def _named_part(path: Path) -> Path:
    """A file goes by its own name, unless that says nothing of the data, as metadata.csv or a pattern does."""
    is_pattern = not os.path.exists(path) and re.search("[*{]", path.name)
    if not is_pattern and not os.path.isfile(path):
        return path
    stem = Path(path.name.removesuffix(".gz")).stem
    return path.parent if is_pattern or stem.lower() in USUAL_TABLE_NAMES else path.parent / stem


def _trained_on(run: str) -> list[Path]:
    """The training sources of the run in that folder, if there is one."""
    try:
        return _paths_of(yaml.safe_load(Path(run, "config.yaml").read_bytes())["datasource"]["train"])
    except (OSError, yaml.YAMLError, LookupError, TypeError):
        return []


def _is_other_data(earlier: list[Path], paths: list[Path]) -> bool:
    """Data that is gone from its earlier place may have moved, and data that holds its files is a copy."""
    pairs = zip(earlier, paths, strict=False)
    return any(os.path.exists(old) and os.path.exists(new) and not _holds_a_copy(old, new) for old, new in pairs)


def _holds_a_copy(first: Path, second: Path) -> bool:
    """Whether `second` has the audio of `first`. One shared file, such as a jingle, is not enough."""
    if first.is_file() or second.is_file():
        return filecmp.cmp(first, second, shallow=False)
    names = [os.path.relpath(path, first) for path in islice(_audio_under(first), FILES_COMPARED)]
    return filecmp.cmpfiles(first, second, names, shallow=False)[0] == names


def _audio_under(folder: Path) -> Iterator[str]:
    return (os.path.join(parent, name) for parent, names in walk(str(folder)) for name in names if is_audio(name))


def _absolute(path: Any) -> Path:
    return Path(os.path.abspath(os.path.expanduser(str(path))))


def _values(composed: DictConfig) -> Config:
    values: Any = OmegaConf.to_container(composed.hydra)
    return flatten(values, "hydra.")


@functools.cache
def _default_values() -> Config:
    with private_hydra([CONF]) as hydra:
        return _values(hydra.compose_config(None, [], RunMode.RUN))
