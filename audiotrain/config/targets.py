"""Making objects from the `_target_` nodes of a config."""

import inspect
import logging
from typing import Any

from hydra.utils import get_object

from audiotrain.config.keys import Config
from audiotrain.errors import UserError, first_line, listing, suggest


def build(key: str, node: Any, **extra: Any) -> Any:
    """Call a node's `_target_` with its other keys.

    Hydra's `instantiate` would expand `${...}` in paths again, and bury our errors inside its own.
    """
    if not isinstance(node, dict) or "_target_" not in node:
        raise UserError(f"{key} needs a _target_, which names the class to make.")
    arguments = {name: value for name, value in node.items() if name != "_target_"} | extra
    logging.getLogger("hydra.utils").disabled = True  # It would log the error that is raised below.
    try:
        target = get_object(node["_target_"])
    except (ImportError, ValueError) as error:
        raise UserError(f"{key}._target_ cannot be imported: {first_line(error)}. Is its package installed?") from error
    signature = inspect.signature(target)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        keys = [f"{key}.{name}" for name in signature.parameters]
        unknown = next((f"{key}.{name}" for name in arguments if f"{key}.{name}" not in keys), None)
        cause = f"There is no key {unknown}.{suggest(unknown, keys)}" if unknown else f"{key}: {error}."
        raise UserError(f"{cause} {node['_target_']} takes {listing(signature.parameters)}.") from error
    try:
        return target(**arguments)
    except ModuleNotFoundError as error:
        raise UserError(f"{key} needs a package that is not installed: {first_line(error)}.") from error


def build_all(key: str, nodes: Config) -> list[Any]:
    """Build a section's entries in order. One that is null is left out."""
    return [build(f"{key}.{name}", node) for name, node in nodes.items() if node is not None]
