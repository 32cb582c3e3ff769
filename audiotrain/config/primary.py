"""`--config-name`: a user's file as the primary config, on top of the built-in one."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from audiotrain.config import CONF
from audiotrain.config.files import GROUPS, read_config, yaml_files
from audiotrain.config.inherited import INHERITED, demanded
from audiotrain.config.keys import Config, flatten, remove_key
from audiotrain.config.overrides import escaped
from audiotrain.utils.errors import UserError, listing, suggest

BUILT_IN = "config"
# A run's config.yaml has every key, and so these too. A file written by hand has a defaults list, or few keys.
KEYS_OF_A_RUN = {"run_dir", "callbacks", "codec", "transformer_lm", "classifier_free_guidance", "deadlock"}


@dataclass(frozen=True)
class Primary:
    """A user's file as Hydra should see it, with a defaults list that starts from the built-in config."""

    path: Path
    content: Config
    is_from_run: bool = False
    demanded_keys: list[str] = field(default_factory=list)  # What that run asked of its base model.


def read_primary(config_name: str | None, folders: list[Path]) -> Primary | None:
    """The file of that name in the user's folder, or without one in the working folder. None is the built-in."""
    has_user_folder = len(folders) > 1
    if config_name is None or (config_name == BUILT_IN and not has_user_folder):
        return None
    folder = folders[-1] if has_user_folder else Path.cwd()
    path = folder / Path(config_name.removesuffix(".yaml") + ".yaml").expanduser()
    if not path.is_file():
        names = [file.stem for file in sorted(folder.glob("*.yaml"))]
        raise UserError(
            f"--config-name {config_name}: there is no file {path}.{suggest(config_name, names)} "
            f"Give its folder with --config-dir. That one has: {listing(names) or 'no YAML file'}."
        )
    content = read_config(path)
    if not isinstance(content, dict):
        raise UserError(f"{path} is a list. A config holds keys and their values.")
    if "defaults" not in content and content.keys() >= KEYS_OF_A_RUN:
        return Primary(path, _from_run(content), is_from_run=True, demanded_keys=list(demanded(content)))
    return Primary(path, content | {"defaults": _defaults_list(content.get("defaults", []), folder)})


def _defaults_list(entries: list[Any], folder: Path) -> list[Any]:
    """The user's list with the built-in config first. A choice from one of its groups then has to override it."""
    included = [] if _reaches_built_in(entries, folder) else [BUILT_IN]
    choices = []
    for entry in entries:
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


def _reaches_built_in(entries: list[Any], folder: Path) -> bool:
    for entry in entries:
        if not isinstance(entry, str):
            continue
        name = entry.lstrip("/").removesuffix(".yaml")
        if name == BUILT_IN:
            return True
        path = folder / f"{name}.yaml"
        if path.is_file() and _reaches_built_in(read_config(path).get("defaults", []), folder):
            return True
    return False


def _from_run(config: Config) -> Config:
    """A run's config, less the copies in it, so that overriding `optim.lr` reaches the callback that reads it."""
    codec_option = _codec_option(config["codec"])
    built_in = flatten(read_config(CONF / "config.yaml"))
    built_in |= flatten(read_config(CONF / "callbacks/default.yaml"), "callbacks.")
    built_in["codec.checkpoint"] = "${compression_model_checkpoint}"

    config = config | {"callbacks": _callbacks_today(config["callbacks"])}
    values = flatten(config)
    content = escaped(config)
    for key, value in values.items():
        source = str(built_in.get(key)).removeprefix("${").removesuffix("}")
        is_copy = source in values and values[source] == value
        if value == INHERITED or is_copy:
            remove_key(content, key)
    return content | {"defaults": [BUILT_IN, "_self_", {"override codec": codec_option}]}


def _callbacks_today(callbacks: Config) -> Config:
    """A run's callbacks. Ours may have changed since, so they keep only the arguments that today's also have."""
    todays = read_config(CONF / "callbacks/default.yaml")
    kept = {}
    for name, node in callbacks.items():
        is_generated = isinstance(node, dict) and str(node.get("_target_")).startswith("audiotrain.")
        if not is_generated:
            kept[name] = node
        elif name in todays:
            kept[name] = {key: value for key, value in node.items() if key in todays[name] and key != "_target_"}
    return kept


def _codec_option(codec: Config) -> str | None:
    """The built-in file that a run's codec came from, if any did."""
    if codec.get("_target_") == INHERITED:
        return "spectral" if "hop" in codec else "encodec_32khz"
    for path in yaml_files(CONF / "codec"):
        if codec.get("_target_") in flatten(read_config(path)).values():
            return path.stem
    return None
