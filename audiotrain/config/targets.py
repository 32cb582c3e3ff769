"""The `_target_` nodes of a config: importing their classes, checking their arguments, and making the objects."""

import functools
import importlib.machinery
import importlib.util
import inspect
import os
import pkgutil
import sys
import typing
from collections.abc import Callable, Collection
from typing import Any

from pydantic import TypeAdapter, ValidationError

from audiotrain import migrate
from audiotrain.config.keys import TARGET, ConfigData, has_target, is_our_target, targets_in
from audiotrain.config.settings import INHERITED, Config
from audiotrain.config.values import Requirement
from audiotrain.utils import console, registry
from audiotrain.utils.errors import UserError, first_line, listing, suggest


def build(key: str, node: Any, *positional: Any, **extra: Any) -> Any:
    """Call a node's `_target_` with `positional`, the node's other keys, and `extra`.

    An argument with a `_target_` is built first. With `_partial_: true`, as in Hydra, the call is left for later.
    Hydra's own `instantiate` would expand `${...}` in paths again, and bury our errors inside its own.
    """
    if not has_target(node):
        raise UserError(f"{key} needs a _target_, which names the class to make.")
    target = functools.partial(resolve(key, node[TARGET]), *positional)
    arguments = {name: _built(f"{key}.{name}", value) for name, value in node.items() if name != TARGET} | extra
    if arguments.pop("_partial_", False):
        return functools.partial(target, **arguments)
    check_arguments(key, node[TARGET], target, arguments)
    arguments = _checked_values(key, target, arguments)
    try:
        return target(**arguments)
    except ModuleNotFoundError as error:
        raise UserError(f"{key} needs a package that is not installed: {first_line(error)}.") from error
    except Exception as error:
        # Lightning's error is known by its name, because only `training` imports Lightning.
        if not isinstance(error, ValueError | TypeError) and type(error).__name__ != "MisconfigurationException":
            raise
        raise UserError(f"{key} has settings that {node[TARGET]} refuses: {first_line(error)}.") from error


def build_all(key: str, nodes: ConfigData) -> list[Any]:
    """Build a section's entries in order. An entry that is null is left out."""
    return [build(f"{key}.{name}", node) for name, node in nodes.items() if node is not None]


def _built(key: str, value: Any) -> Any:
    if has_target(value):
        return build(key, value)
    if isinstance(value, dict):
        return {name: _built(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list):
        return [_built(f"{key}.{index}", item) for index, item in enumerate(value)]
    return value


def resolve(key: str, path: Any) -> Callable[..., Any]:
    """Import the class or function that `key._target_` names. It may be in a module in the working folder."""
    try:
        _find_in_working_folder(str(path))
        target = pkgutil.resolve_name(migrate.current_target(str(path)))
    except (ImportError, AttributeError, ValueError) as error:
        if isinstance(error, AttributeError) and inspect.ismodule(error.obj) and str(path).endswith(f".{error.name}"):
            nearest = suggest(str(error.name), dir(error.obj))
            raise UserError(f"{key}._target_ cannot be imported from {path}: {first_line(error)}.{nearest}") from error
        raise UserError(
            f"{key}._target_ cannot be imported from {path}: {first_line(error)}. "
            "Write it as module.Class, with the module installed or in the working folder."
        ) from error
    if not callable(target):
        raise UserError(f"{key}._target_={path} is neither a class nor a function.")
    return target


def _find_in_working_folder(path: str) -> None:
    """`python -m audiotrain` has the working folder on the import path, and the `audiotrain` script does not."""
    module = path.replace(":", ".").partition(".")[0]
    if module in sys.modules or importlib.util.find_spec(module):
        return
    if importlib.machinery.PathFinder.find_spec(module, [os.getcwd()]):
        sys.path.append(os.getcwd())


def check_importable(settings: Config) -> None:
    """Import every class that the run will use, so that a wrong `_target_` fails before any data is read."""
    config = settings.as_dict()
    for kind in settings.conditioners.description.unchosen_encoders():
        del config["conditioners"]["description"][kind]
    if is_our_target(config["codec"].get(TARGET)):  # It may need an extra, which the codec explains better.
        del config["codec"]
    for key, path in targets_in(config):
        if path != INHERITED:
            resolve(key, path)


def class_named_by(key: str, path: str) -> Any:
    """What a `_target_` names. A class method stands for its class."""
    target = resolve(key, path)
    return target.__self__ if inspect.ismethod(target) else target


def class_and_arguments(key: str, node: ConfigData, *bases: type) -> tuple[Any, ConfigData]:
    """The class that a node names, which must be a complete subclass of one of `bases`, and the node's other keys."""
    cls = class_named_by(key, node[TARGET])
    if not (isinstance(cls, type) and issubclass(cls, bases)):
        names = " or ".join(map(registry.public_name_of, bases))
        raise UserError(f"{key}._target_={node[TARGET]} cannot work: it must be a subclass of {names}.")
    missing = sorted(getattr(cls, "__abstractmethods__", ()))
    if missing:
        raise UserError(f"{key}._target_={node[TARGET]} is not complete. Give {cls.__name__}: {listing(missing)}.")
    _check_overrides(cls, next(base for base in bases if issubclass(cls, base)))
    return cls, {name: value for name, value in node.items() if name != TARGET}


def _check_overrides(cls: type, base: type) -> None:
    """Refuse a constructor that skips its base class's, and warn of a method that looks like a misspelt override."""
    own_classes = [owner for owner in cls.__mro__ if issubclass(owner, base) and not is_our_target(owner.__module__)]
    methods = [
        (owner, name, inspect.unwrap(method).__code__)
        for owner in own_classes
        for name, method in vars(owner).items()
        if inspect.isfunction(method)
    ]
    used = {name for _, _, code in methods for name in code.co_names}
    overridable = [name for name, method in vars(base).items() if inspect.isfunction(method) and name[0] != "_"]
    for owner, name, code in methods:
        if name == "__init__" and "__init__" not in code.co_names:
            raise UserError(f"{owner.__name__}.__init__ must call super().__init__() before it sets any attribute.")
        nearest = suggest(name, [other for other in overridable if getattr(cls, other) is getattr(base, other)])
        if nearest and name[0] != "_" and name not in used and not hasattr(base, name):
            console.warn_once(f"{owner.__name__}.{name} overrides no method, so audiotrain never calls it.{nearest}")


def kind_named_by(group: str, node: ConfigData) -> str | None:
    """The kind that a node of today's config stands for, without building it. None if the node does not tell."""
    if "kind" in node:
        registry.lookup(group, node["kind"])
        return node["kind"]
    if TARGET not in node:
        return None
    cls = class_named_by(group, node[TARGET])
    return registry.kind_of(group, cls) if isinstance(cls, type) else None


# Arguments


def check_arguments(key: str, path: str, target: Callable[..., Any], arguments: ConfigData) -> None:
    """Refuse arguments that do not fit the signature of `target`, which the message calls `path`."""
    signature = _signature(target)
    if signature is None:
        return
    try:
        signature.bind(**arguments)
    except TypeError as error:
        _refuse_unknown(key, arguments, path, signature.parameters)
        raise UserError(f"{key}: {error}. {path} takes {listing(signature.parameters) or 'no arguments'}.") from error


def check_names(key: str, cls: type, arguments: ConfigData, also: Collection[str] = ()) -> None:
    """Hold a node's keys to the named parameters of a constructor, and of those that its `**kwargs` lead to.

    `also` names the keys that audiotrain itself reads beside them.
    """
    parameters: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__:
        if "__init__" not in vars(base) or base is object:
            continue
        own = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
        for parameter in own:
            is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if is_named and parameter.name not in getattr(cls, "supplied", ()):
                parameters.setdefault(parameter.name, parameter)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in own):
            break

    _refuse_unknown(key, arguments, cls.__name__, [*parameters, *also])
    for name in inspect.signature(cls).parameters.keys() & parameters.keys() - arguments.keys():
        if parameters[name].default is inspect.Parameter.empty:
            raise UserError(f"{key}.{name} is not set, and the constructor of {cls.__name__} has no default for it.")


def _refuse_unknown(key: str, arguments: ConfigData, callee: str, parameters: Collection[str]) -> None:
    for name in arguments:
        if name not in parameters:
            nearest = suggest(name, parameters).replace("mean ", f"mean {key}.")
            takes = listing(parameters) or "no arguments of its own"
            raise UserError(f"There is no key {key}.{name}.{nearest} {callee} takes {takes}.")


def _signature(target: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(target)
    except ValueError:  # Many classes written in C have none. They check their arguments when called.
        return None


def _checked_values(key: str, target: Callable[..., Any], arguments: ConfigData) -> ConfigData:
    """Check the arguments that are annotated with a type from `config.values`. Other annotations are not enforced."""
    signature = _signature(target)
    checked = dict(arguments)
    for name, parameter in signature.parameters.items() if signature else ():
        if name not in arguments or not _has_requirement(parameter.annotation):
            continue
        adapter: TypeAdapter[Any] = TypeAdapter(parameter.annotation, config={"strict": True, "allow_inf_nan": False})
        try:
            checked[name] = adapter.validate_python(arguments[name])
        except ValidationError as error:
            value = "null" if arguments[name] is None else arguments[name]
            raise UserError(f"{key}.{name}={value} cannot work: it must be {error.errors()[0]['msg']}.") from None
    return checked


def _has_requirement(annotation: Any) -> bool:
    return isinstance(annotation, Requirement) or any(map(_has_requirement, typing.get_args(annotation)))
