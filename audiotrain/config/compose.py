"""From the command line to a checked config of plain values, through Hydra's compose API.

Not `@hydra.main`: that would put paths through Hydra's grammar, and give each rank a folder of its own.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from audiotrain.config import CONF
from audiotrain.config.files import GROUPS, check_option, file_with, options_of, user_folder
from audiotrain.config.inherited import mark_inherited
from audiotrain.config.keys import Config, is_speech
from audiotrain.config.rules import TEXT_KEYS, check
from audiotrain.errors import UserError, first_line, suggest

MODEL_SCALE = "model/lm/model_scale"  # AudioCraft's name for `model`.


def _if_speech(speech: Any, music: Any, *, _root_: Any) -> Any:
    return speech if is_speech(_root_) else music


def _by_start(scratch: Any, finetune: Any, lora: Any = None, *, _root_: Any) -> Any:
    if not _root_["init_from"]:
        return scratch
    return lora if lora is not None and _root_["lora"]["rank"] else finetune


# Defaults that depend on other keys. A value in a file or on the command line replaces one as it would any other.
OmegaConf.register_new_resolver("if_speech", _if_speech, replace=True)
OmegaConf.register_new_resolver("by_start", _by_start, replace=True)


def compose_config(overrides: Sequence[str], config_dir: str | None = None) -> Config:
    folders = [CONF, *([user_folder(config_dir)] if config_dir else [])]
    for_hydra: list[str] = []
    texts: dict[str, Any] = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        name = key.lstrip("+")
        if not equals and not key.startswith("~"):
            example = f"dset={override}" if os.path.exists(override) else "optim.lr=3e-4"
            raise UserError(f"{override} is not of the form KEY=VALUE, such as {example}.")
        if name == "dset" and value not in options_of("dset", folders):
            texts["datasource.train"] = _dset_paths(value, folders)
            for_hydra.append("dset=audio/default")
        elif name in TEXT_KEYS:
            texts[name] = text_value(value)
        elif name in (*GROUPS, MODEL_SCALE):
            check_option(name, value, folders)
            for_hydra.append(f"{name}={value}")
        elif key.startswith("~") or any((folder / name.partition("@")[0]).is_dir() for folder in folders):
            for_hydra.append(override)
        else:
            for_hydra.append(f"++{name}={value}")  # Unknown keys are refused later, along with those from files.
    try:
        composed = _compose(for_hydra, folders)
        choices = composed.hydra.runtime.choices
        with open_dict(composed):
            del composed["hydra"]
            for key, text in texts.items():
                OmegaConf.update(composed, key, _escaped(text), merge=False)
        config: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except OverrideParseException as error:
        advice = "Put quotes round a value with special characters: \"key='value'\"."
        raise UserError(f"Cannot read {error.override.lstrip('+')}. {advice}") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        raise UserError(_explain(error)) from error
    check(config, lambda key: file_with(key, folders[1:]))
    if config["init_from"]:
        mark_inherited(config, overrides)
    config["run_dir"] = config["run_dir"] or _default_run_dir(choices, config, "datasource.train" in texts)
    return config


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def text_value(value: str) -> str | list[str] | None:
    """A path or a prompt exactly as typed, or a list of them in brackets."""
    if os.path.exists(value):
        return value
    if value in ("", "null"):
        return None
    if value[0] + value[-1] in ('""', "''"):  # Quoted for Hydra, out of habit.
        return value[1:-1]
    if value[0] + value[-1] == "[]":
        if not re.search(r"""[\[,]\s*["']""", value):  # YAML would take a leading * or & for its own.
            return [item.strip() for item in value[1:-1].split(",") if item.strip()]
        try:
            return yaml.load(value, yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise UserError(f'Cannot read the list {value}. Put quotes round each item: ["a, b","c"].') from error
    return value


def slug(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", text).strip("-.")[:80]


def _compose(overrides: list[str], folders: list[Path]) -> DictConfig:
    search = [QuotedString(f"file://{folder}", Quote.single).with_quotes() for folder in folders[1:]]
    overrides = [f"hydra.searchpath=[{','.join(search)}]", *overrides]
    with initialize_config_dir(str(CONF), version_base=None):
        try:
            return compose("config", overrides, return_hydra_config=True)
        except HydraException as error:
            if f"Could not override '{MODEL_SCALE}'" not in str(error):
                raise
            # Only solvers written for AudioCraft have that group.
            return compose("config", [o.replace(MODEL_SCALE, "model") for o in overrides], return_hydra_config=True)


def _explain(error: Exception) -> str:
    if isinstance(error, yaml.YAMLError):
        return "A config file is not valid YAML: " + " ".join(str(error).split())
    if isinstance(error, MissingConfigException):
        return f"{first_line(error)}. Add that file under --config-dir, or take it out of the defaults list."
    if "Ambiguous value" in str(error):
        return f"{first_line(error).replace('++', '')}. Add --multirun to try each value, or write a list as [a,b]."
    key = getattr(error, "full_key", None)
    cause = error.__cause__ or error.__context__
    detail = f" ({first_line(cause)})" if cause and isinstance(error, HydraException) else ""
    return f"The config cannot be composed{f' at {key}' if key else ''}: {first_line(error).replace('++', '')}{detail}."


def _escaped(text: Any) -> Any:
    """Keep OmegaConf from expanding `${...}`."""
    if isinstance(text, list):
        return [_escaped(item) for item in text]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text) if isinstance(text, str) else text


def _dset_paths(value: str, folders: list[Path]) -> list[str] | str:
    paths = text_value(value) or ""
    for path in [paths] if isinstance(paths, str) else paths:
        if path != "demo" and not os.path.exists(os.path.expanduser(str(path))):
            above = os.path.dirname(os.path.expanduser(str(path)))
            near = (
                [os.path.join(above, name) for name in os.listdir(above or ".")] if os.path.isdir(above or ".") else []
            )
            hint = suggest(str(path), options_of("dset", folders) + near)
            raise UserError(f"dset={path} does not exist, as a path or as a config.{hint} Give a folder of audio.")
    return paths if isinstance(paths, str) else ["//demo" if path == "demo" else path for path in paths]


def _default_run_dir(choices: Any, config: Config, dset_is_path: bool) -> str:
    dset = str(choices["dset"]).removeprefix("audio/")
    if dset_is_path or dset == "default":
        given = config["datasource"]["train"] or []
        paths = [Path(os.path.abspath(os.path.expanduser(p))) for p in ([given] if isinstance(given, str) else given)]
        dset = "+".join(path.parent.name if path.is_file() else path.name for path in paths)
    return os.path.join("runs", slug(f"{choices['solver']}-{dset}"))
