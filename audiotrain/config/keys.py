"""A config as nested plain values, and its dotted keys."""

from collections.abc import Iterator
from typing import Any

from audiotrain.utils.registry import is_core

ConfigData = dict[str, Any]
TARGET = "_target_"
INHERITED = "inherited"  # What a fine-tune's config shows for a key that the base model decides.


def flatten(config: ConfigData, prefix: str = "") -> ConfigData:
    """Every value under its dotted key. A list counts as one value, and an empty section is left out."""
    flat: ConfigData = {}
    for name, value in config.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def nested(flat: ConfigData) -> ConfigData:
    """The inverse of `flatten`."""
    config: ConfigData = {}
    for key, value in flat.items():
        set_key(config, key, value)
    return config


def set_key(config: ConfigData, key: str, value: Any) -> None:
    """Set a dotted key in place, adding any sections that it needs."""
    *sections, name = key.split(".")
    for section in sections:
        config = config.setdefault(section, {})
    config[name] = value


def remove_key(config: ConfigData, key: str) -> None:
    *sections, name = key.split(".")
    for section in sections:
        config = config[section]
    del config[name]


def is_within(key: str, *sections: str) -> bool:
    """Whether a dotted key is one of `sections`, or lies at any depth under one."""
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def has_target(node: Any) -> bool:
    """Whether this is a section that names a class. `_target_: null` names none."""
    return isinstance(node, dict) and node.get(TARGET) is not None


def targets_in(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """The dotted key and the `_target_` of every section that names a class, at any depth, lists included."""
    if has_target(node):
        yield key, str(node[TARGET])
    if isinstance(node, dict | list):
        for name, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield from targets_in(item, f"{key}.{name}" if key else str(name))


def is_our_target(path: Any) -> bool:
    return is_core(str(path))


def as_list(value: Any) -> list[Any]:
    """The items of a setting that may be null, one value or a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, list) else [value]
