"""From a composed config to settings, or else to one error that names every key at fault."""

import difflib
import functools
import re
import typing
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from audiotrain.config.conflicts import conflicts
from audiotrain.config.files import GROUPS
from audiotrain.config.keys import Config, flatten, is_within
from audiotrain.config.sections import CODEC_ARGUMENTS, Section
from audiotrain.config.settings import Settings, is_built_in_codec
from audiotrain.config.values import REQUIREMENT
from audiotrain.utils import registry
from audiotrain.utils.errors import UserError

# These hold arguments of other classes, and are checked against their signatures.
OPEN_SECTIONS = ("model.", "losses.", "trainer.", "callbacks.", "loggers.", "augment.transforms.")
# How alike two names are, by difflib's ratio, when one is taken as a misspelling of the other.
NEAR_MISS = 0.8
NUMBER_OR_FLAG = re.compile(r"[-+]?\.?\d[\d._]*(e[-+]?\d+)?|true|false|yes|no|null", re.IGNORECASE)


def checked_settings(
    config: Config, named: Sequence[str], added: Sequence[str], file_with: Callable[[str], Path | None]
) -> Settings:
    """Refuse unknown keys and values that cannot work, all at once.

    `named` are the keys that the overrides name, and `added` those that are the user's own.
    `file_with` finds the user's file that sets a key.
    """
    faults = [_unknown(key, file_with(key)) for key in _unknown_keys(config, added)]
    try:
        settings = Settings.from_composed(config, named)
    except ValidationError as error:
        faults += _value_faults(error.errors(), file_with)
    else:
        faults = faults or list(conflicts(settings))
    if faults:
        raise UserError(*faults)
    return settings


@functools.cache
def known_keys() -> dict[str, Any]:
    """The type of each dotted key, apart from those in the open sections."""
    codec = {f"codec.{name}": annotation for name, annotation in CODEC_ARGUMENTS.items()}
    return dict(_typed_keys(Settings)) | codec | {"codec._target_": str, "trainer.max_steps": int | None}


def is_near_miss(key: str) -> bool:
    """Whether a new key is more likely a real one, misspelt or without its section."""
    known_paths = [known.split(".") for known in known_keys()]
    path = key.split(".")
    if any(known[1:] == path for known in known_paths):
        return True
    for depth, name in enumerate(path):
        siblings = {known[depth] for known in known_paths if known[:depth] == path[:depth] and len(known) > depth}
        if name not in siblings:
            return bool(difflib.get_close_matches(name, siblings, n=1, cutoff=NEAR_MISS))
    return False


def _typed_keys(section: type[Section], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, name in section.field_names().items():
        annotation = section.model_fields[name].annotation
        if typing.get_origin(annotation) is dict:
            continue
        if isinstance(annotation, type) and issubclass(annotation, Section):
            yield from _typed_keys(annotation, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", annotation


def _unknown_keys(config: Config, added: Sequence[str]) -> Iterator[str]:
    for key in flatten(config):
        if key in known_keys() or key.startswith(OPEN_SECTIONS) or key in added:
            continue
        if not _is_section(key) and not _belongs_to_plug_in(key, config):
            yield key


def _is_section(key: str) -> bool:
    return any(known.startswith(f"{key}.") for known in [*known_keys(), *OPEN_SECTIONS])


def _belongs_to_plug_in(key: str, config: Config) -> bool:
    if key.startswith("codec."):
        return not is_built_in_codec(config["codec"])
    if not key.startswith("conditioners.description."):
        section, name, *_ = [*key.split("."), ""]
        node = config["conditioners"][name] if section == "conditioners" else None
        return isinstance(node, dict) and "_target_" in node
    if (
        "_target_" in config["conditioners"]["description"]
        and key.split(".")[2] not in registry.BUILT_IN["text_encoder"]
    ):
        return True
    kinds = registry.plug_in_kinds("text_encoder")
    chosen = config["conditioners"]["description"].get("model")
    if chosen not in registry.kinds("text_encoder"):
        kinds.append(chosen)  # That it is not installed is the fault to report.
    return any(key.startswith(f"conditioners.description.{kind}.") for kind in kinds)


def _unknown(key: str, file: Path | None) -> str:
    where = f", which {file} sets" if file else ""
    if key == "dset":
        return f"dset is a group and not a key{where}. In a file, name your audio as datasource: {{train: PATH}}."
    if key in GROUPS:
        return f"{key} is a group and not a key{where}. In a file, choose it as defaults: [{key}: NAME]."
    advice = "" if file or is_near_miss(key) else f" To add a key of your own, write +{key}=VALUE."
    return f"There is no key {key}{where}. The nearest is {_nearest(key)}.{advice}"


def _nearest(key: str) -> str:
    name = key.rpartition(".")[2]
    namesakes = [known for known in known_keys() if known.rpartition(".")[2] == name or is_within(known, key)]
    candidates = namesakes or [*known_keys(), "trainer.devices"]
    return difflib.get_close_matches(key, candidates, n=1, cutoff=0)[0]


def _value_faults(errors: list[ErrorDetails], file_with: Callable[[str], Path | None]) -> list[str]:
    faults = [_wrong_value(error, file_with) for error in errors if error["type"] != "missing"]
    if faults:
        return faults
    # Keys go missing together and for one cause, so the first stands for all.
    key = _key_of(errors[0])
    return [f"{key} is not set. Start your solver's defaults list from a built-in one, and keep ~ off this key."]


def _wrong_value(error: ErrorDetails, file_with: Callable[[str], Path | None]) -> str:
    key = _key_of(error)
    value = "null" if error["input"] is None else error["input"]
    file = file_with(key)
    where = f" It is set in {file}." if file else ""
    if error["type"] != REQUIREMENT:
        return f"{key}={value} cannot work: it must be a section of keys, such as {_nearest(key)}.{where}"
    may_be_null = type(None) in typing.get_args(known_keys().get(key))
    or_null = ", or null" if may_be_null else ""
    return f"{key}={value} cannot work: it must be {error['msg']}{or_null}.{_quoting_advice(error)}{where}"


def _quoting_advice(error: ErrorDetails) -> str:
    """YAML and Hydra take a value's type from how it looks, so quotes may be all that is wrong."""
    value = error["input"]
    if error["msg"].startswith("text") and isinstance(value, bool):
        return " A bare no, yes, off or on is read as false or true: put quotes round it."
    if error["msg"].startswith("text") and isinstance(value, int | float):
        return " Put quotes round it, or it is read as a number."
    if isinstance(value, str) and NUMBER_OR_FLAG.fullmatch(value):
        return " Its quotes make it text: take them off."
    return ""


def _key_of(error: ErrorDetails) -> str:
    return ".".join(map(str, error["loc"]))
