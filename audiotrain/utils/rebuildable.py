"""Modules that remember their constructor's arguments, so that a stored model can build them again."""

import inspect
import math
from abc import ABCMeta
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from audiotrain.utils.errors import UserError
from audiotrain.utils.registry import is_core


@dataclass(frozen=True)
class _NotPlain:
    """Stands for an argument that JSON cannot hold, without keeping that argument alive."""

    description: str


class _RecordsArguments(ABCMeta):
    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        # Copied first, because the constructor may change them.
        argument_copies = [_plain_copy(value) for value in arguments]
        keyword_copies = {name: _plain_copy(value) for name, value in keywords.items()}
        module = super().__call__(*arguments, **keywords)
        module._recorded_call = (argument_copies, keyword_copies)
        module.built_class = vars(cls).get("stands_for", cls)
        module._after_init()
        return module

    @property
    def __signature__(cls) -> inspect.Signature:
        """The constructor's, where `inspect` would show that of `__call__`."""
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        without_self = list(signature.parameters.values())[1:]
        return signature.replace(parameters=without_self)


class Spec(NamedTuple):
    """A class and the plain values of its own arguments. Call it with the `supplied` arguments to build the module."""

    cls: type
    settings: dict[str, Any]

    def __call__(self, **supplied: Any) -> Any:
        try:
            inspect.signature(self.cls).bind(**supplied, **self.settings)
        except TypeError as error:
            raise UserError(
                f"{self.cls.__name__} cannot be built: {error}. Its constructor must take `*args, **kwargs` beside "
                "its own arguments, and pass them to `super().__init__`."
            ) from error
        return self.cls(**supplied, **self.settings)


class Rebuildable(nn.Module, metaclass=_RecordsArguments):
    """A part of a model that is stored as its kind, its `settings()` and its `state_dict()`."""

    kind: ClassVar[str]  # Its name in configs and stored models. `audiotrain.register` sets it.
    supplied: ClassVar[tuple[str, ...]] = ()  # The arguments that the model around it provides, which are not stored.
    built_class: type  # The class to store. It stays the same when FSDP replaces the module's class by a subclass.
    _recorded_call: tuple[list[Any], dict[str, Any]]

    def settings(self) -> dict[str, Any]:
        """Plain values from which `type(self)(**settings)` builds this module again, without its weights.

        By default they are the constructor's arguments. Those left at their defaults are included, so a stored model
        is not changed by a change of default.
        """
        arguments, keywords = self._recorded_call
        signature = inspect.signature(type(self))
        given = signature.bind(*arguments, **keywords).arguments
        settings = {}
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL and self.supplied:
                continue
            if parameter.kind is parameter.VAR_KEYWORD:
                settings.update(given.get(name, {}))
            elif name in given:
                settings[name] = given[name]
            elif not isinstance(_plain_copy(parameter.default), _NotPlain):
                settings[name] = parameter.default
        settings = {name: value for name, value in settings.items() if name not in self.supplied}
        check_settings(type(self), settings)
        return _plain_copy(settings)

    def spec(self) -> Spec:
        settings = self.settings()
        check_settings(self.built_class, settings)  # A subclass may have overridden `settings`.
        return Spec(self.built_class, settings)

    def overrides(self, *methods: str) -> bool:
        """Whether a user's class, or this instance, has replaced any of these methods."""
        owners = (base for base in type(self).__mro__[: type(self).__mro__.index(Rebuildable)] if not is_built_in(base))
        return any(not vars(owner).keys().isdisjoint(methods) for owner in (self, *owners))

    def _after_init(self) -> None:
        """Called once the outermost constructor has returned."""


def is_built_in(cls: type) -> bool:
    return is_core(cls.__module__)


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], assign: bool = False) -> None:
    """`load_state_dict`, with an error whose first line names a tensor that does not fit."""
    try:
        module.load_state_dict(weights, assign=assign)
    except RuntimeError as error:
        _, _, details = str(error).partition("\n")
        raise RuntimeError(details or error) from error


def check_settings(cls: type, settings: dict[str, Any]) -> None:
    """Refuse settings that a stored model could not hold."""
    if "kind" in settings:
        raise UserError(f"{cls.__name__} has a setting named kind, which stored models use for its name. Rename it.")
    for name, value in settings.items():
        copy = _plain_copy(value)
        if isinstance(copy, _NotPlain):
            raise UserError(
                f"{cls.__name__}'s setting {name} holds {copy.description}, which a stored model cannot keep. "
                "Its constructor must take only numbers, strings, booleans, None, and lists and dictionaries of those, "
                "or its settings() must return only those."
            )


def _plain_copy(value: Any) -> Any:
    """A deep copy as JSON would give it back, with lists for tuples, or else a `_NotPlain`."""
    if isinstance(value, _NotPlain):
        return value
    if isinstance(value, list | tuple):
        items = [_plain_copy(item) for item in value]
        faults = [item for item in items if isinstance(item, _NotPlain)]
        return faults[0] if faults else items
    if isinstance(value, dict):
        if any(type(key) is not str for key in value):
            return _NotPlain("a dictionary whose keys are not strings")
        values = _plain_copy(list(value.values()))
        return values if isinstance(values, _NotPlain) else dict(zip(value, values, strict=True))
    if type(value) is float and not math.isfinite(value):
        return _NotPlain(f"the number {value}")
    # By exact type: NumPy's float64 is a float too, and would make a checkpoint unloadable.
    if value is None or type(value) in (bool, int, float, str):
        return value
    return _NotPlain(f"a value of type {type(value).__name__}")
