"""Making objects from the `_target_` nodes of a config."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from audiotrain import migrate
from audiotrain.config.keys import Config
from audiotrain.utils.errors import UserError, first_line, listing, suggest


def build(key: str, node: Any, **extra: Any) -> Any:
    """Call a node's `_target_` with its other keys and `extra`. An argument with a `_target_` is built first.

    Hydra's `instantiate` would expand `${...}` in paths again, and bury our errors inside its own.
    """
    if not _is_node(node):
        raise UserError(f"{key} needs a _target_, which names the class to make.")
    target = resolve(key, node["_target_"])
    arguments = {name: _argument(f"{key}.{name}", value) for name, value in node.items() if name != "_target_"}
    arguments |= extra
    check_arguments(key, node["_target_"], target, arguments)
    try:
        return target(**arguments)
    except ModuleNotFoundError as error:
        raise UserError(f"{key} needs a package that is not installed: {first_line(error)}.") from error
    except Exception as error:
        if not _is_about_arguments(error):
            raise
        raise UserError(f"{key} has settings that {node['_target_']} refuses: {first_line(error)}.") from error


def build_all(key: str, nodes: Config) -> list[Any]:
    """Build a section's entries in order. One that is null is left out."""
    return [build(f"{key}.{name}", node) for name, node in nodes.items() if node is not None]


def _is_node(value: Any) -> bool:
    return isinstance(value, dict) and "_target_" in value


def _argument(key: str, value: Any) -> Any:
    if _is_node(value):
        return build(key, value)
    if isinstance(value, dict):
        return {name: _argument(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list):
        return [_argument(f"{key}.{index}", item) for index, item in enumerate(value)]
    return value


def resolve(key: str, path: Any) -> Callable[..., Any]:
    try:
        target = pkgutil.resolve_name(migrate.current_target(str(path)))
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"{key}._target_ cannot be imported from {path}: {first_line(error)}. Is its package installed?"
        ) from error
    if not callable(target):
        raise UserError(f"{key}._target_={path} is neither a class nor a function.")
    return target


def check_arguments(key: str, path: str, target: Callable[..., Any], arguments: Config) -> None:
    try:
        signature = inspect.signature(target)
    except ValueError:  # Many classes written in C have none. They check their arguments when called.
        return
    try:
        signature.bind(**arguments)
    except TypeError as error:
        known = [f"{key}.{name}" for name in signature.parameters]
        unknown = [f"{key}.{name}" for name in arguments if name not in signature.parameters]
        cause = f"There is no key {unknown[0]}.{suggest(unknown[0], known)}" if unknown else f"{key}: {error}."
        raise UserError(f"{cause} {path} takes {listing(signature.parameters)}.") from error


def _is_about_arguments(error: Exception) -> bool:
    # Lightning's error is known by its name, because only `training` imports Lightning.
    return isinstance(error, ValueError | TypeError) or type(error).__name__ == "MisconfigurationException"
