"""A config as nested plain values, and its dotted keys."""

from typing import Any

Config = dict[str, Any]
TASK_OF_TEXT_ENCODER = {"transcript": "speech", "phones": "voice"}


def flatten(config: Config, prefix: str = "") -> Config:
    """Every value under its dotted key. A list is one value, and an empty section has none."""
    flat: Config = {}
    for name, value in config.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def set_key(config: Config, key: str, value: Any) -> None:
    """Set a dotted key in place, with any sections that it needs."""
    *sections, name = key.split(".")
    for section in sections:
        config = config.setdefault(section, {})
    config[name] = value


def remove_key(config: Config, key: str) -> None:
    *sections, name = key.split(".")
    for section in sections:
        config = config[section]
    del config[name]


def is_within(key: str, section: str) -> bool:
    """Whether a dotted key is `section` itself, or lies at any depth under it."""
    return key == section or key.startswith(f"{section}.")


def as_list(value: Any) -> list[Any]:
    """The items of a setting that may be null, one value or a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, list) else [value]


def task_of(config: Any) -> str:
    """The one place that tells the tasks apart. `config` is anything that reads by key."""
    return TASK_OF_TEXT_ENCODER.get(config["conditioners"]["description"]["model"], "music")


def is_speech(config: Any) -> bool:
    return task_of(config) != "music"


def total_steps(config: Any) -> int:
    optim = config["optim"]
    return optim["steps"] or optim["epochs"] * optim["updates_per_epoch"]
