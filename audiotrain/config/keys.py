"""A composed config, as nested plain values, and the questions that many commands ask of it."""

from typing import Any

Config = dict[str, Any]


def flatten(config: Config, prefix: str = "") -> Config:
    flat: Config = {}
    for name, value in config.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat


def set_key(config: Config, key: str, value: Any) -> None:
    *parents, leaf = key.split(".")
    for parent in parents:
        config = config[parent]
    config[leaf] = value


def is_speech(config: Config) -> bool:
    return config["conditioners"]["description"]["model"] == "transcript"


def total_steps(config: Config) -> int:
    return config["optim"]["steps"] or config["optim"]["epochs"] * config["optim"]["updates_per_epoch"]
