"""A run keeps the defaults that it started with: the built-in files' values, to store and to compose against."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from audiotrain.config import CONF
from audiotrain.config.files import read_config, yaml_files
from audiotrain.config.keys import Config, flatten, remove_key, set_key
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import write_text

# For each built-in file, such as "solver/tts", its values by their dotted keys from the top of the config.
Defaults = dict[str, Config]

GLOBAL_PACKAGE = "# @package _global_\n"
# The interpolations that a stored default may have. Any other could make a `_target_` or read the environment.
INTERPOLATION = re.compile(r"\$\{([\w.]+|(by_start|by_minutes|by_passes|if_speech|within_run):[\w.,+-]+)\}")


def current_defaults() -> Defaults:
    """The values in the built-in files, as plain data. It holds no `_target_`, defaults list or callback."""
    return defaults_in(CONF)


def released_defaults() -> Defaults:
    """The same for the first release, whose checkpoints store none."""
    return json.loads(Path(__file__).with_name("released_defaults.json").read_text(encoding="utf-8"))


def defaults_in(conf: Path) -> Defaults:
    defaults = {}
    for path in yaml_files(conf):
        name = _name_of(path, conf)
        if not name.startswith("callbacks/"):
            values = flatten(_from_the_top(path, conf))
            defaults[name] = {key: value for key, value in values.items() if _is_default(key)}
    return defaults


def differ(stored: Defaults) -> bool:
    """Whether composing against these defaults could give any value other than today's."""
    current = current_defaults()
    return _restored(stored, current) != current


@contextmanager
def conf_folder(stored: Defaults | None) -> Iterator[Path]:
    """Yield the folder of built-in files, or where stored defaults differ, a copy of it that has their values."""
    if stored is None or not differ(stored):
        yield CONF
        return
    current = current_defaults()
    restored = _restored(stored, current)
    with tempfile.TemporaryDirectory(prefix="audiotrain-conf-") as folder:
        for path in yaml_files(CONF):
            name = _name_of(path, CONF)
            text = path.read_text(encoding="utf-8")
            if restored.get(name) != current.get(name):
                text = _rewritten(path, current[name], restored[name])
            write_text(Path(folder, f"{name}.yaml"), text)
        yield Path(folder)


def _name_of(path: Path, conf: Path) -> str:
    return path.relative_to(conf).with_suffix("").as_posix()


def _is_default(key: str) -> bool:
    return key != "defaults" and not key.endswith("._target_") and not key.startswith("hydra.")


def _from_the_top(path: Path, conf: Path) -> Config:
    """A file's content where Hydra puts it: at the top, or else under the name of its group."""
    content = read_config(path)
    if path.parent == conf or path.read_text(encoding="utf-8").startswith(GLOBAL_PACKAGE):
        return content
    return {path.parent.name: content}


def _restored(stored: Defaults, current: Defaults) -> Defaults:
    """Today's files with the stored values. Only a key that was added since keeps today's value."""
    restored = {}
    for name, values in current.items():
        if name not in stored:
            restored[name] = values
            continue
        keys_then = _keys_beside(name, stored)
        keys_now = _keys_beside(name, current)
        kept = {key: value for key, value in stored[name].items() if key in keys_now}
        added = {key: value for key, value in values.items() if key not in keys_then}
        restored[name] = kept | added
    return restored


def _keys_beside(name: str, defaults: Defaults) -> set[str]:
    """The keys of a file and of all that it can be composed with. One codec's keys say nothing of another's."""
    keys: set[str] = set()
    for other, values in defaults.items():
        is_another_codec = other != name and other.startswith("codec/") and name.startswith("codec/")
        if not is_another_codec:
            keys.update(values)
    return keys


def _rewritten(path: Path, current: Config, restored: Config) -> str:
    content = _from_the_top(path, CONF)
    for key in current.keys() - restored.keys():
        remove_key(content, key)
    for key, value in restored.items():
        if value != current.get(key) and not _is_harmless(value):
            raise UserError(f"The stored default of {key} is {value!r}, which audiotrain cannot have written.")
        set_key(content, key, value)
    return GLOBAL_PACKAGE + OmegaConf.to_yaml(content)


def _is_harmless(value: Any) -> bool:
    if isinstance(value, list):
        return all(_is_harmless(item) for item in value)
    if isinstance(value, str):
        if "${" not in value or INTERPOLATION.fullmatch(value):
            return True
        # One may be an argument of another, but no part of another's name.
        outer = re.sub(f"(?<=[:,]){INTERPOLATION.pattern}", "0", value)
        return outer != value and _is_harmless(outer)
    return not isinstance(value, dict)
