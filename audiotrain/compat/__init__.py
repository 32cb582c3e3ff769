"""Keeps the names of earlier releases working, from the one table in `moved.toml`.

The table is applied as each module is imported, so today's code holds no trace of an old name.
"""

import importlib
import pkgutil
import sys
import tomllib
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from audiotrain.compat.renaming import accept_old_arguments, add_old_attribute, warn

TABLE: dict[str, dict[str, Any]] = tomllib.loads(Path(__file__).with_name("moved.toml").read_text(encoding="utf-8"))


def install() -> None:
    sys.meta_path.insert(0, _Finder())


def _rows(section: str, module: str) -> dict[str, Any]:
    """The rows of one section that are about a module, by their names within it."""
    prefix = f"{module}:"
    return {path.removeprefix(prefix): row for path, row in TABLE[section].items() if path.startswith(prefix)}


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith("audiotrain."):
            return None
        if name in TABLE["modules"]:
            is_package = any(other.startswith(f"{name}.") for other in TABLE["modules"])
            return ModuleSpec(name, _MovedModuleLoader(), is_package=is_package)  # type: ignore[arg-type]
        if not any(_rows(section, name) for section in ("names", "arguments", "attributes")):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _ChangedModuleLoader(name, spec.origin)
        return spec


class _MovedModuleLoader:
    """Makes a module that is gone, empty but for the way to its names."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        warn(module.__name__, TABLE["modules"][module.__name__])
        vars(module)["__getattr__"] = partial(_find_moved_name, module.__name__)


class _ChangedModuleLoader(SourceFileLoader):
    """Loads one of today's modules, and then gives it its old names back."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = partial(_find_moved_name, self.name)
        for name, renamed in _rows("arguments", self.name).items():
            accept_old_arguments(module, name, renamed)
        for name, renamed in _rows("attributes", self.name).items():
            for old, new in renamed.items():
                add_old_attribute(getattr(module, name), old, new)


def _find_moved_name(module: str, name: str) -> Any:
    """A module's `__getattr__`, which Python calls for the names that it lacks."""
    places = _rows("names", module)
    successor = TABLE["modules"].get(module)
    if successor:
        public = [one for one in vars(importlib.import_module(successor)) if not one.startswith("_")]
        places = {one: f"{successor}:{one}" for one in public} | places
        if name == "__all__":
            return list(places)
    if name not in places:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    warn(f"{module}.{name}", places[name].replace(":", "."))
    return pkgutil.resolve_name(places[name])
