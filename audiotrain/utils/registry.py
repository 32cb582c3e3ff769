"""Replaceable parts by their kinds: the built-in ones, and those that users add.

A stored model names each part by a kind, and opening it never imports anything that the file chooses. The kind of a
registered class is its registered name, so the class can move. Any other class has the kind `module:QualifiedName`,
which is only compared with the classes that the caller has passed as plug-ins.
"""

import importlib
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any, TypeVar

from audiotrain.utils.errors import UserError, first_line, listing, suggest

# By path, because most commands need few of these, and torch is slow to import.
BASE_CLASSES = {
    "codec": "audiotrain.codec.base:Codec",
    "text_encoder": "audiotrain.nn.text_encoders:TextEncoder",
    "conditioner": "audiotrain.nn.conditioners:FrameConditioner",
    "model": "audiotrain.nn:LanguageModel",
    "block": "audiotrain.nn:Block",
    "attention": "audiotrain.nn:Attention",
    "layout": "audiotrain.corpus.layouts:Layout",
    "metric": "audiotrain.metrics.base:Metric",
}
BUILT_IN: dict[str, dict[str, str]] = {
    "codec": {
        "dac": "audiotrain.codec.pretrained:Dac",
        "encodec": "audiotrain.codec.pretrained:Encodec",
        "encodec_24khz": "audiotrain.codec.pretrained:PackagedEncodec",
        "mimi": "audiotrain.codec.pretrained:Mimi",
        "mini": "audiotrain.codec.mini:Mini",
        "spectral": "audiotrain.codec.spectral:Spectral",
        "vocoder": "audiotrain.codec.vocoder:Vocoder",
    },
    "text_encoder": {
        "builtin": "audiotrain.nn.text_encoders:BuiltinEncoder",
        "phones": "audiotrain.nn.phones:PhoneEncoder",
        "subwords": "audiotrain.nn.text_encoders:SubwordEmbedding",
        "t5": "audiotrain.nn.text_encoders:T5Encoder",
        "transcript": "audiotrain.nn.text_encoders:TranscriptEncoder",
    },
    "conditioner": {"beat_grid": "audiotrain.models.beat_grid:BeatGrid", "melody": "audiotrain.models.melody:Melody"},
    "model": {"magnet": "audiotrain.plugins.magnet.model:Magnet"},
    "block": {},
    "attention": {},
    "metric": {},
    # In the order that they are tried.
    "layout": {
        "audiocraft": "audiotrain.corpus.layouts:AudioCraft",
        "kaldi": "audiotrain.corpus.layouts:Kaldi",
        "lhotse": "audiotrain.corpus.layouts:Lhotse",
        "commonvoice": "audiotrain.corpus.layouts:CommonVoice",
        "shards": "audiotrain.corpus.layouts:Shards",
        "table": "audiotrain.corpus.layouts:Table",
        "vctk": "audiotrain.corpus.layouts:Vctk",
        "folder": "audiotrain.corpus.layouts:Folder",
    },
}
# What `register` was given in this process, by group and kind.
REGISTERED: dict[str, dict[str, type]] = {group: {} for group in BASE_CLASSES}

# The classes of the plug-ins that the current call was given.
_PROVIDED: ContextVar[tuple[type, ...]] = ContextVar("provided", default=())

Class = TypeVar("Class", bound=type)
PlugIn = ModuleType | type | str  # A string is a module's name.
PlugIns = PlugIn | Sequence[PlugIn] | None


def register(group: str, kind: str) -> Callable[[Class], Class]:
    """A decorator that adds a class to a group under the name `kind`, which configs and stored models then use.

    `group` is codec, text_encoder, conditioner, model, block, attention, layout or metric. An installed package can
    declare the entry point `audiotrain.GROUP` instead. A kind that is registered again is replaced, so a notebook's
    cell can run twice.
    """
    if group not in BASE_CLASSES:
        raise UserError(f"There is no group {group}.{suggest(group, BASE_CLASSES)} Groups: {listing(BASE_CLASSES)}.")
    # A kind becomes a config key, and a part of a folder's name in the cache.
    if not isinstance(kind, str) or not re.fullmatch(r"[A-Za-z][\w-]*", kind):
        raise UserError(f"{kind!r} cannot name a {_noun(group)}. Use a letter, and then letters, digits, _ or -.")
    if kind in BUILT_IN[group]:
        raise UserError(f"The {_noun(group)} {kind} is built in. Register yours under another name.")

    def add(cls: Class) -> Class:
        base = pkgutil.resolve_name(BASE_CLASSES[group])
        if not (isinstance(cls, type) and issubclass(cls, base)):
            raise UserError(f"The {_noun(group)} {kind} must be a subclass of {public_name_of(base)}, not {cls!r}.")
        missing = sorted(getattr(cls, "__abstractmethods__", ()))
        if missing:
            raise UserError(f"The {_noun(group)} {kind} is not complete. Give {cls.__name__}: {listing(missing)}.")
        own_kind = vars(cls).get("kind", kind)
        if own_kind != kind:
            raise UserError(f"{cls.__name__} is already the {_noun(group)} {own_kind}. Register a subclass as {kind}.")
        cls.kind = kind  # type: ignore[attr-defined]
        REGISTERED[group][kind] = cls
        return cls

    return add


@contextmanager
def providing(plugins: PlugIns) -> Iterator[None]:
    """Within the block, `lookup` also finds these classes, and those of these modules and their imported submodules."""
    listed: Any = plugins if isinstance(plugins, list | tuple | set) else [plugins] * (plugins is not None)
    classes = [cls for plugin in listed for cls in _classes_of(plugin)]
    token = _PROVIDED.set((*_PROVIDED.get(), *classes))
    try:
        yield
    finally:
        _PROVIDED.reset(token)


def import_plugin(name: str) -> ModuleType:
    """Import a module that the user has named. It may also lie in the working folder."""
    name = name.removesuffix(".py")
    top = name.partition(".")[0]
    if os.getcwd() not in sys.path and (os.path.isfile(f"{top}.py") or os.path.isdir(top)):
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except Exception as error:  # Importing runs the user's code.
        raise UserError(
            f"The plug-in {name} cannot be imported: {first_line(error)}. Give the name of a module that is installed "
            "or lies in the working folder, such as mylab for mylab.py."
        ) from error


def lookup(group: str, kind: str) -> Any:
    """The class of a kind. If a package declares it, this is when that package is imported."""
    if kind in BUILT_IN[group]:
        return pkgutil.resolve_name(BUILT_IN[group][kind])
    if ":" in kind:
        return _provided_class(group, kind)
    for cls in _PROVIDED.get():  # The class of a package that is not installed has no entry point to be found by.
        if vars(cls).get("kind") == kind and issubclass(cls, pkgutil.resolve_name(BASE_CLASSES[group])):
            return cls
    if kind not in REGISTERED[group]:
        _load_entry_point(group, kind)
    return REGISTERED[group][kind]


def kinds(group: str) -> list[str]:
    """Every kind that `lookup` finds, ours first. Nothing is imported."""
    return [*BUILT_IN[group], *plug_in_kinds(group)]


def plug_in_kinds(group: str) -> list[str]:
    added = {*REGISTERED[group], *_entry_points(group).names}
    return sorted(added - BUILT_IN[group].keys())


def kind_of(group: str, cls: type) -> str:
    """The kind to store for a class. A subclass does not inherit its base's kind, or it would load as that base."""
    for built_in_kind, path in BUILT_IN[group].items():
        if path == _path_of(cls):
            return built_in_kind
    kind = vars(cls).get("kind")
    if kind in plug_in_kinds(group) and _path_of(lookup(group, str(kind))) == _path_of(cls):
        return str(kind)
    for entry_point in _entry_points(group):
        if entry_point.value == _path_of(cls):
            return lookup(group, entry_point.name).kind
    if group == "codec":  # Its kind also names its folder in the cache.
        raise UserError(
            f"The codec {cls.__name__} is not registered, so a stored model could not name it. "
            'Put @audiotrain.register("codec", "NAME") above its class.'
        )
    return _path_of(cls)


def is_core(path: str) -> bool:
    """Whether a module or a class's path is audiotrain's own. The plug-ins that ship with it count as a user's."""
    return path.startswith("audiotrain.") and not path.startswith("audiotrain.plugins.")


def display_name(kind_or_class: str | type) -> str:
    """A kind or a class as a user would write it, such as mylab.Gated."""
    return (kind_or_class if isinstance(kind_or_class, str) else _path_of(kind_or_class)).replace(":", ".")


def public_name_of(base: type) -> str:
    """The name under which a base class is documented."""
    is_in_nn = f"audiotrain.nn:{base.__name__}" in BASE_CLASSES.values()
    return f"audiotrain.nn.{base.__name__}" if is_in_nn else f"audiotrain.{base.__name__}"


def _classes_of(plugin: PlugIn) -> list[type]:
    if isinstance(plugin, str):
        plugin = import_plugin(plugin)
    if isinstance(plugin, type):
        return [plugin]
    if not isinstance(plugin, ModuleType):
        raise UserError(f"plugins must be modules, their names or classes, not a {type(plugin).__name__}.")
    submodules = [module for name, module in list(sys.modules.items()) if name.startswith(f"{plugin.__name__}.")]
    members = [member for module in (plugin, *submodules) for member in getattr(module, "__dict__", {}).values()]
    classes = [member for member in members if isinstance(member, type)]
    return classes + [inner for cls in classes for inner in vars(cls).values() if isinstance(inner, type)]


def _provided_class(group: str, kind: str) -> type:
    """The provided or registered class with this path. Failing that, the only one with this name, which has moved."""
    module, _, name = kind.partition(":")
    base = pkgutil.resolve_name(BASE_CLASSES[group])
    at_hand = dict.fromkeys([*reversed(_PROVIDED.get()), *REGISTERED[group].values()])
    namesakes = [
        cls for cls in at_hand if issubclass(cls, base) and cls.__qualname__ == name and not is_core(cls.__module__)
    ]
    exact = [cls for cls in namesakes if cls.__module__ == module]
    if exact or len(namesakes) == 1:
        return (exact or namesakes)[0]
    if module == "__main__":
        fix = f"It was defined in a script or a notebook. Pass plugins=[{name}], or put it in a module for --plugin."
    else:
        fix = f"If you trust that code, add --plugin {module}, or in Python plugins=[{module}]."
    raise UserError(f"It needs the {_noun(group)} class {display_name(kind)}, which is never imported unasked. {fix}")


def _load_entry_point(group: str, kind: str) -> None:
    declared = _entry_points(group)
    if kind not in declared.names:
        raise UserError(
            f"The {_noun(group)} {kind} is not installed.{suggest(str(kind), kinds(group))} Install the package that "
            f"provides it, or import the code that registers it, as --plugin MODULE does. "
            f"Installed: {listing(kinds(group)) or 'none'}."
        )
    try:
        cls = declared[kind].load()
    except Exception as error:  # Importing runs another package's code.
        raise UserError(
            f"The {_noun(group)} {kind} cannot be imported from {declared[kind].value}: {first_line(error)}. "
            "Fix or uninstall its package."
        ) from error
    register(group, kind)(cls)


def _entry_points(group: str) -> Any:
    from importlib.metadata import entry_points  # It would add a fifth to the time of `--help`.

    return entry_points(group=f"audiotrain.{group}")


def _path_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _noun(group: str) -> str:
    return group.replace("_", " ")
