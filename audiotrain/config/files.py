"""The config files: the built-in ones, those under `--config-dir`, and the primary one that `--config-name` names."""

import difflib
import enum
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from audiotrain import migrate
from audiotrain.config import CONF
from audiotrain.config.keys import TARGET, ConfigData, flatten, remove_key
from audiotrain.config.overrides import escaped
from audiotrain.config.settings import INHERITED, keys_from_base
from audiotrain.corpus.addresses import is_address, local_paths
from audiotrain.corpus.textfiles import read_text_noting_guess
from audiotrain.utils import console, registry
from audiotrain.utils.errors import UserError, first_line, listing, suggest
from audiotrain.utils.files import StrPath

ROOT = "config"  # The built-in primary config.
DEFAULTS = "defaults"  # The folder of the files that the root config includes. It is not a group to choose from.
# An option of these groups is merged on top of the solver, just before the file that chose it. See `config.layers`.
OVERLAY_GROUPS = ("optim", "schedule", "conditioner")
GROUPS = ("solver", "dset", "model", "codec", "logger", *OVERLAY_GROUPS)
MODEL_SCALE = "model/lm/model_scale"  # AudioCraft's name for the `model` group.
AUDIOCRAFT_FILES = ("config.yaml", "solver/default.yaml", "solver/musicgen/default.yaml", "conditioner/none.yaml")
# A run's config.yaml has every key, and so these too. A file written by hand has a defaults list, or few keys.
KEYS_OF_A_RUN = {"run_dir", "callbacks", "codec", "transformer_lm", "classifier_free_guidance", "deadlock"}


class Origin(enum.Enum):
    """Who wrote a part of the config."""

    BUILT_IN = enum.auto()
    USER = enum.auto()
    RUN = enum.auto()  # An earlier run, as its config.yaml.
    AUDIOCRAFT = enum.auto()  # The translation of AudioCraft's config folder.


def yaml_files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.rglob("*.yaml")) if not path.name.startswith(".")]


def parse_config(path: Path, text: str) -> DictConfig | ListConfig:
    """Parse with OmegaConf, which reads 3e-4 as a number where YAML reads text. Errors name the file."""
    try:
        content = yaml.compose(text, yaml.BaseLoader)
        if isinstance(content, yaml.ScalarNode) and content.value:
            raise UserError(f"{path} holds no keys. Write each as `key: value`, with a space after the colon.")
        return OmegaConf.create(text)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path} is not valid YAML at line {line}: {error.problem}. Correct that line.") from error
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read as a config: {first_line(error)}. Correct that value.") from error


def read_config(path: Path) -> Any:
    """A file's plain values, with `${...}` as written."""
    return OmegaConf.to_container(parse_config(path, read_text_noting_guess(path)))


# Folders, groups and options


def audiocraft_folder(config_dir: StrPath | None) -> Path | None:
    """The folder, if it is AudioCraft's own. Its files have the same names as ours, so it is composed separately."""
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
    for built_in in yaml_files(CONF):
        twin = folder / built_in.relative_to(CONF)
        if twin.parent == folder or twin.parent.name in OVERLAY_GROUPS:  # There, the user's file is the one used.
            continue
        if twin.exists() and twin.read_bytes() != built_in.read_bytes():
            raise UserError(f"{twin} has the name of a built-in config, which Hydra would use in its place. Rename it.")
    return [CONF, folder]


def is_group(name: str, folders: list[Path]) -> bool:
    group = name.partition("@")[0]
    return group != DEFAULTS and any((folder / group).is_dir() and yaml_files(folder / group) for folder in folders)


def options_of(group: str, folders: list[Path]) -> list[str]:
    options = []
    for folder in folders:
        root = folder / group
        options += [path.relative_to(root).with_suffix("").as_posix() for path in yaml_files(root)]
    return list(dict.fromkeys(options))


def check_option(group: str, value: str, folders: list[Path]) -> None:
    options = options_of(group, folders)
    if value.removesuffix(".yaml") in options:
        return
    absence = f"There is no {group} {value}."
    if group == "codec":
        plug_ins = registry.plug_in_kinds("codec")
        if value in plug_ins:
            return
        if value == "mini" or os.path.exists(os.path.expanduser(value)):
            raise UserError(
                f"codec={value} cannot work: codec= takes a kind that needs no training. For a trained codec, such as "
                "a run of solver=compression/mini, write compression_model_checkpoint=PATH."
            )
        options += plug_ins
        absence = f"There is no codec {value}: no config file has that name, and that kind is not installed."
    shown = [option for option in options if not re.search(r"^(lm|encodec)/|/default$", option)]
    hint = " Add --multirun to try several." if "," in value else suggest(value, shown)
    raise UserError(f"{absence}{hint} Options: {', '.join(shown)}.")


def check_dset_path(path: str, folders: list[Path]) -> None:
    expanded = os.path.expanduser(path)
    if path == "demo" or is_address(path) or any(map(os.path.exists, local_paths(path))):
        return
    candidates = options_of("dset", folders)
    parent = os.path.dirname(expanded)
    if os.path.isdir(parent or "."):
        # Compare the last parts first, or a long parent path would make all its entries look alike.
        alike = difflib.get_close_matches(os.path.basename(expanded), os.listdir(parent or "."))
        candidates += [os.path.join(parent, name) for name in alike]
    hint = suggest(path, candidates)
    raise UserError(f"dset={path} does not exist, as a path or as a config.{hint} Give a folder of audio.")


# The primary config


class Primary(NamedTuple):
    """A file as Hydra should see it: with a defaults list that starts from the built-in root config."""

    path: Path
    content: ConfigData
    origin: Origin = Origin.USER
    demanded: tuple[str, ...] = ()  # For a run's config: the keys that the run demanded of its base model.
    removed: tuple[str, ...] = ()  # For a run's config: the built-in entries that the run took out with ~.


def read_primary(config_name: str | None, folders: list[Path]) -> Primary | None:
    """The file of that name in the user's config folder, or else in the working folder. None for the built-in one."""
    has_user_folder = len(folders) > 1
    if config_name is None or (config_name == ROOT and not has_user_folder):
        return None
    folder = folders[-1] if has_user_folder else Path.cwd()
    path = folder / Path(config_name.removesuffix(".yaml") + ".yaml").expanduser()
    if not path.is_file():
        names = [file.stem for file in sorted(folder.glob("*.yaml"))]
        raise UserError(
            f"--config-name {config_name}: there is no file {path}.{suggest(config_name, names)} "
            f"Give its folder with --config-dir. {folder} has: {listing(names) or 'no YAML file'}."
        )
    content = read_config(path)
    if not isinstance(content, dict):
        raise UserError(f"{path} is a list. A config holds keys and their values.")
    if "defaults" not in content and content.keys() >= KEYS_OF_A_RUN:
        return _from_run(path, content)
    return Primary(path, content | {"defaults": _on_top_of_root(content.get("defaults", []), folder)})


def _on_top_of_root(defaults_list: list[Any], folder: Path) -> list[Any]:
    """The user's list with the root config first. A choice from one of the root's groups must then override it."""
    included = [] if _includes_root(defaults_list, folder) else [ROOT]
    choices = []
    for entry in defaults_list:
        group = next(iter(entry)) if isinstance(entry, dict) else ""
        if group.startswith("override "):
            choices.append(entry)
        elif group.lstrip("/") in GROUPS:
            choices.append({f"override {group}": entry[group]})
        else:
            included.append(entry)
    if "_self_" not in included:
        included.append("_self_")
    return included + choices


def _includes_root(defaults_list: list[Any], folder: Path) -> bool:
    for entry in defaults_list:
        if not isinstance(entry, str):
            continue
        name = entry.lstrip("/").removesuffix(".yaml")
        if name == ROOT:
            return True
        path = folder / f"{name}.yaml"
        if path.is_file() and _includes_root(read_config(path).get("defaults", []), folder):
            return True
    return False


def _from_run(path: Path, stored: ConfigData) -> Primary:
    """A run's config.yaml holds resolved values. Those that are copies of other keys become interpolations again.

    So an override of `optim.max_norm` still reaches the callback that reads it.
    """
    built_in = {"callbacks": read_config(CONF / "callbacks/default.yaml")}
    for file in yaml_files(CONF / DEFAULTS):
        built_in |= read_config(file)
    config = migrate.upgrade_run_config(stored, built_in["callbacks"])
    values = flatten(config)
    interpolations = flatten(built_in) | {"codec.checkpoint": "${compression_model_checkpoint}"}
    content = escaped(config)
    for key, value in values.items():
        source = str(interpolations.get(key)).removeprefix("${").removesuffix("}")
        is_copy = source in values and values[source] == value
        if value == INHERITED or is_copy:
            remove_key(content, key)
    content["defaults"] = [ROOT, "_self_", {"override codec": _codec_option(config["codec"])}]
    transforms = [f"augment.transforms.{name}" for name in built_in["augment"]["transforms"]]
    removed = [key for key in transforms if key not in values and f"{key}.{TARGET}" not in values]
    return Primary(path, content, Origin.RUN, tuple(keys_from_base(config)), tuple(removed))


def _codec_option(codec: ConfigData) -> str | None:
    """The built-in file that a run's codec came from, if any."""
    if codec.get(TARGET) == INHERITED:  # Only the names of its other keys are left to tell by.
        return "spectral" if "hop" in codec else "encodec_32khz"
    for path in yaml_files(CONF / "codec"):
        if codec.get(TARGET) in flatten(read_config(path)).values():
            return path.stem
    return None
