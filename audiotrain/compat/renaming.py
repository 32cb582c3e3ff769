"""Old names for arguments and attributes."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any


def warn(old: str, new: str) -> None:
    """Point at the line that used the old name, two calls above this one."""
    warnings.warn(f"{old} is deprecated. Use {new}.", DeprecationWarning, stacklevel=3)


def accept_old_arguments(module: Any, name: str, renamed: Mapping[str, str]) -> None:
    """`name` is a function, a class or `Class.method`."""
    class_name, _, attribute = name.rpartition(".")
    owner = getattr(module, class_name) if class_name else module
    if isinstance(getattr(owner, attribute), type):
        owner = getattr(owner, attribute)
        attribute = "__new__" if issubclass(owner, tuple) else "__init__"
    member = vars(owner)[attribute]
    path = f"{module.__name__}.{name}"
    if isinstance(member, classmethod | staticmethod):
        setattr(owner, attribute, type(member)(_translating(member.__func__, path, renamed)))
    else:
        setattr(owner, attribute, _translating(member, path, renamed))


def _translating(function: Callable[..., Any], path: str, renamed: Mapping[str, str]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        for old, new in renamed.items():
            if old in keywords:
                warn(f"{path}({old}=...)", f"{new}=...")
                keywords[new] = keywords.pop(old)
        return function(*arguments, **keywords)

    call.renamed_arguments = renamed  # type: ignore[attr-defined]
    return call


def add_old_attribute(owner: type, old: str, new: str) -> None:
    setattr(owner, old, _OldAttribute(f"{owner.__module__}.{owner.__name__}.{old}", new))


class _OldAttribute:
    def __init__(self, path: str, new: str) -> None:
        self.path = path
        self.new = new

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None and not hasattr(owner, self.new):
            return self  # Only instances have it.
        warn(self.path, self.new)
        return getattr(owner if instance is None else instance, self.new)

    def __set__(self, instance: Any, value: Any) -> None:
        warn(self.path, self.new)
        setattr(instance, self.new, value)
