"""The settings in which runs differ, and which of those make their losses incomparable."""

from collections.abc import Iterator, Sequence
from typing import Any

Config = dict[str, Any]

ABSENT = object()  # The value of a key that a run's config lacks.
INHERITED = "inherited"  # A stored config has this where the model that `init_from` names decides.
# Validation loss is per token of one codec, on certain excerpts of certain clips.
CODEC_KEYS = ("codec.", "compression_model_checkpoint", "sample_rate")
DATA_KEYS = ("datasource.", "dataset.segment_duration", "dataset.valid.")
NOT_DATA_KEYS = ("datasource.allow_change", "datasource.max_dropped", "datasource.generate", "datasource.evaluate")


def differing_settings(configs: Sequence[Config]) -> dict[str, list[Any]]:
    """Each dotted key that tells the runs apart, with every run's value. A key that a run lacks counts as null."""
    keys: dict[str, None] = {}
    for config in configs:
        keys |= dict.fromkeys(_dotted_keys(config))
    columns = {key: [_value(config, key) for config in configs] for key in keys}

    differing = {}
    for key, values in columns.items():
        shown = [None if value is ABSENT else value for value in values]
        if key == "run_dir" or _all_equal([value for value in shown if value != INHERITED]):
            continue
        is_section = any(isinstance(value, dict) for value in values)  # Its own keys say how it differs.
        if not is_section and not _adds_nothing(key, columns):
            differing[key] = shown
    return differing


def codec_keys(keys: Sequence[str]) -> list[str]:
    return [key for key in keys if key.startswith(CODEC_KEYS)]


def data_keys(keys: Sequence[str]) -> list[str]:
    return [key for key in keys if key.startswith(DATA_KEYS) and key not in NOT_DATA_KEYS]


def _dotted_keys(config: Config, prefix: str = "") -> Iterator[str]:
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _dotted_keys(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"


def _value(config: Config, key: str) -> Any:
    """A run's value for a dotted key. Every key within a section that is set to null is null."""
    value: Any = config
    for name in key.split("."):
        if value is None:
            return None
        if not isinstance(value, dict) or name not in value:
            return ABSENT
        value = value[name]
    if key.endswith("_target_") and str(value).startswith("audiotrain."):
        return _without_modules(value)
    return value


def _without_modules(target: str) -> str:
    """One of our classes by its name alone, since its module may differ between releases."""
    parts = target.split(".")
    while len(parts) > 1 and parts[0].islower():
        del parts[0]
    return f"audiotrain's {'.'.join(parts)}"


def _adds_nothing(key: str, columns: dict[str, list[Any]]) -> bool:
    """Whether this is an argument of a built-in callback that repeats another key, or that only some releases have."""
    if not key.startswith("callbacks."):
        return False
    callback = key.split(".")[1]
    targets = columns.get(f"callbacks.{callback}._target_", [])
    if not any(str(target).startswith("audiotrain's") for target in targets):
        return False

    runs = [run for run, value in enumerate(columns[key]) if value is not ABSENT]
    values = [columns[key][run] for run in runs]
    if _all_equal(values):
        return True
    others = [column for other, column in columns.items() if not other.startswith("callbacks.")]
    return any(values == [column[run] for run in runs] for column in others)


def _all_equal(values: Sequence[Any]) -> bool:
    return all(value == values[0] for value in values)
