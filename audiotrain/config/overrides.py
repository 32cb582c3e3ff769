"""Overrides as text, KEY=VALUE: reading them, and writing them from Python values."""

import itertools
import json
import numbers
import os
import pkgutil
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml
from hydra.core.override_parser.types import Quote, QuotedString

from audiotrain.config.keys import TARGET
from audiotrain.config.settings import Rule, rules_of
from audiotrain.utils.errors import UserError, shell_command
from audiotrain.utils.files import StrPath

# Unquoted, Hydra reads these as something other than text.
RESERVED_WORDS = ("null", "true", "false", "inf", "nan")


@dataclass(frozen=True)
class Override:
    """An override split into its parts. The prefix is Hydra's +, ++ or ~, or is empty."""

    prefix: str
    key: str
    value: str

    @classmethod
    def parse(cls, text: str) -> "Override":
        name, equals, value = text.partition("=")
        key = name.lstrip("+~")
        prefix = name.removesuffix(key)
        if not equals and (prefix != "~" or key.startswith("/")):
            if os.path.exists(os.path.expanduser(text)):
                raise UserError(
                    f"{text} is not of the form KEY=VALUE. For your audio, write dset={shell_command([text])}"
                )
            raise UserError(
                f"{text} is not of the form KEY=VALUE, such as optim.lr=3e-4. "
                "If it is the rest of a path with spaces, put quotes round that path."
            )
        return cls(prefix, key, value)

    def __str__(self) -> str:
        if self.prefix == "~" and not self.value:
            return f"~{self.key}"
        return f"{self.prefix}{self.key}={self.value}"


def is_text_key(key: str) -> bool:
    """Whether its value is a path or a prompt, which is taken as typed. Other values go through Hydra's grammar."""
    return Rule.AS_TYPED in rules_of(key)


def text_value(value: str) -> str | list[str] | None:
    """A path or a prompt exactly as typed, or a list of them in brackets."""
    if os.path.exists(value):
        return value
    if value in ("", "null"):
        return None
    ends = value[0] + value[-1]
    if ends in ('""', "''") and not _opens_again(value):  # Quoted for Hydra, out of habit.
        return value[1:-1]
    if ends == "[]" and not _opens_again(value):
        return _text_list(value)
    return value


def _opens_again(value: str) -> bool:
    """Whether the outer quotes or brackets are no pair, as in `[Verse] calm [Chorus]` or `"Hi," I said "Bye"`."""
    if value[0] != "[":
        return re.search(rf"\S{value[0]}\s.*\s{value[0]}\S", value[1:-1]) is not None
    unquoted = re.sub(r"""(?<=[\[,])\s*("(\\.|[^"\\])*"|'[^']*')""", "", value)
    depths = itertools.accumulate((mark == "[") - (mark == "]") for mark in unquoted[:-1])
    return 0 in depths


def _text_list(value: str) -> list[str]:
    has_quoted_items = re.search(r"""[\[,]\s*["']""", value)
    if not has_quoted_items:  # YAML would take a leading * or & as its own syntax.
        items = [item.strip() for item in value[1:-1].split(",")]
        return [item for item in items if item]
    try:
        return json.loads(value, parse_int=str, parse_float=str)  # Unlike YAML, it keeps every character.
    except ValueError:
        pass
    try:
        return yaml.load(value, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UserError(f'Cannot read the list {value}. Put quotes round each item: ["a, b","c"].') from error


def escaped(value: Any) -> Any:
    """A plain value with its text protected from OmegaConf, which expands `${...}` and reads ??? as a missing value."""
    if isinstance(value, dict):
        return {name: escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    if not isinstance(value, str):
        return value
    if value == "???":
        return '???${oc.select:_no_such_key_,""}'  # It has no escape, so an empty interpolation follows it.
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)


Overrides = Mapping[str, Any] | Sequence[str] | None  # Values by key, or "KEY=VALUE" strings.


def as_overrides(
    solver: str | None = None,
    dset: StrPath | Sequence[StrPath] | None = None,
    overrides: Overrides = None,
) -> list[str]:
    """The override strings that compose to exactly these values.

    `overrides` maps dotted keys, groups such as "model", or "+key" to values, and a nested dict sets each of its
    keys. A `_target_` may be the class itself. `${...}` in text is never expanded. `overrides` may instead be a
    sequence of "KEY=VALUE" strings, as on the command line.
    """
    groups = {"solver": solver, "dset": dset}
    chosen = {group: value for group, value in groups.items() if value is not None}
    written = list(_written(chosen))
    if isinstance(overrides, Mapping):
        return written + list(_written(overrides))
    if isinstance(overrides, str) or not all(isinstance(override, str) for override in overrides or ()):
        raise UserError(f'overrides must be a dict, or a list of "KEY=VALUE" strings, not {overrides!r}.')
    return written + list(overrides or ())


def _written(values: Mapping[str, Any], section: str = "") -> Iterator[str]:
    for name, value in values.items():
        key = f"{section}{name}"
        if key.startswith("~"):
            yield key
        elif isinstance(value, Mapping) and value and all(isinstance(inner, str) for inner in value):
            yield from _written(value, f"{key}.")
        elif key.lstrip("+") == "dset":
            yield f"{key}={_as_text(key, _not_a_config_name(value))}"
        elif is_text_key(key.lstrip("+")):
            yield f"{key}={_as_text(key, value)}"
        else:
            yield f"{key}={_in_hydra_grammar(key, value)}"


def _not_a_config_name(dset: Any) -> Any:
    """A Path drops its leading ./, which is all that tells the folder ./demo from the config named demo."""
    if isinstance(dset, list | tuple):
        return [_not_a_config_name(path) for path in dset]
    if isinstance(dset, os.PathLike) and os.fspath(dset) == "demo":
        return "./demo"
    return dset


def _as_text(key: str, value: Any) -> str:
    """What `text_value` reads back as `value`."""
    if value is None:
        return "" if os.path.exists("null") else "null"
    if isinstance(value, list | tuple):
        return json.dumps([_text_of(key, item) for item in value], ensure_ascii=False)
    text = _text_of(key, value)
    is_plain = text not in ("", "null") and text[0] not in "\"'[" and "," not in text
    if is_plain:
        return text
    return next(quoted for quoted in (f'"{text}"', f"'{text}'", text) if quoted == text or not _opens_again(quoted))


def _text_of(key: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise UserError(f"{key} takes text or a path, not {value!r}.")
    return os.fspath(value)


def _in_hydra_grammar(key: str, value: Any) -> str:
    if key.endswith(TARGET) and callable(value):
        return _quoted_if_needed(_import_path(key, value))
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, numbers.Real):
        return repr(float(value))
    if isinstance(value, str | os.PathLike):
        return _quoted_if_needed(os.fspath(value))
    if isinstance(value, list | tuple):
        items = [_in_hydra_grammar(key, item) for item in value]
        return "[" + ",".join(items) + "]"
    if isinstance(value, Mapping):
        items = [f"{name}:{_in_hydra_grammar(f'{key}.{name}', item)}" for name, item in value.items()]
        return "{" + ",".join(items) + "}"
    raise UserError(f"{key} cannot be {value!r}. A setting is a number, a bool, None, text, a path, a list or a dict.")


def _import_path(key: str, target: Any) -> str:
    """The config stores a class by its import path, from which other ranks and resumed runs import it again."""
    with suppress(ImportError, AttributeError, ValueError):
        path = f"{target.__module__}.{target.__qualname__}"
        if pkgutil.resolve_name(path) == target:
            return path
    raise UserError(
        f"{key} cannot be {target!r}, which has no import path. "
        "Give a class or function that is defined at the top level of a module, script or notebook."
    )


def _quoted_if_needed(text: str) -> str:
    is_word = re.fullmatch(r"[A-Za-z_][\w/.-]*", text, re.ASCII) and text.lower() not in RESERVED_WORDS
    return text if is_word else QuotedString(escaped(text), Quote.single).with_quotes()
