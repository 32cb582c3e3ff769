"""Codecs, text encoders, layouts and metrics by their kinds: ours, and those that plug-ins add.

What is stored names a kind and never an import path. So code can move, and opening a file imports nothing
that the file chooses.
"""

import pkgutil
import re
from collections.abc import Callable
from typing import Any, TypeVar

from audiotrain.utils.errors import UserError, first_line, listing, suggest

# By path, because most commands need few of these, and torch is slow to import.
BASE_CLASSES = {
    "codec": "audiotrain.codec.base:Codec",
    "text_encoder": "audiotrain.nn.conditioners.text_encoder:TextEncoder",
    "layout": "audiotrain.corpus.layouts:Layout",
    "metric": "audiotrain.metrics.base:Metric",
}
BUILT_IN: dict[str, dict[str, str]] = {
    "codec": {
        "dac": "audiotrain.codec.dac:Dac",
        "encodec": "audiotrain.codec.encodec:Encodec",
        "encodec_24khz": "audiotrain.codec.encodec_package:PackagedEncodec",
        "mimi": "audiotrain.codec.mimi:Mimi",
        "spectral": "audiotrain.codec.spectral:Spectral",
        "vocoder": "audiotrain.codec.vocoder:Vocoder",
    },
    "text_encoder": {
        "builtin": "audiotrain.nn.conditioners.trained:BuiltinEncoder",
        "phones": "audiotrain.nn.conditioners.phones:PhoneEncoder",
        "subwords": "audiotrain.nn.conditioners.described:SubwordEmbedding",
        "t5": "audiotrain.nn.conditioners.t5:T5Encoder",
        "transcript": "audiotrain.nn.conditioners.trained:TranscriptEncoder",
    },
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

Class = TypeVar("Class", bound=type)


def register(group: str, kind: str) -> Callable[[Class], Class]:
    """A decorator that adds a class to a group under the name `kind`, which configs and stored models then use.

    `group` is codec, text_encoder, layout or metric. An installed package can declare the entry point
    `audiotrain.GROUP` instead. A kind that is registered again is replaced, so a notebook's cell can run twice.
    """
    if group not in BASE_CLASSES:
        raise UserError(f"There is no group {group}.{suggest(group, BASE_CLASSES)} Groups: {listing(BASE_CLASSES)}.")
    # A kind becomes a config key, and a part of a folder's name in the cache.
    if not isinstance(kind, str) or not re.fullmatch(r"[A-Za-z][\w-]*", kind):
        raise UserError(f"{kind!r} cannot name a {_noun(group)}. Use a letter, and then letters, digits, _ or -.")
    if kind in BUILT_IN[group]:
        raise UserError(f"The {_noun(group)} {kind} is built in. Register yours under another name.")

    def add(cls: Class) -> Class:
        _check_class(group, kind, cls)
        cls.kind = kind  # type: ignore[attr-defined]
        REGISTERED[group][kind] = cls
        return cls

    return add


def lookup(group: str, kind: str) -> Any:
    """The class of a kind. If a package declares it, this is when that package is imported."""
    if kind in BUILT_IN[group]:
        return pkgutil.resolve_name(BUILT_IN[group][kind])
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
    """The kind to store for a class. A subclass that only inherits one is refused: it would load as its base."""
    kind = vars(cls).get("kind")
    if kind in kinds(group) and _path_of(lookup(group, kind)) == _path_of(cls):
        return kind
    for entry_point in _entry_points(group):
        if entry_point.value == _path_of(cls):
            return lookup(group, entry_point.name).kind
    raise UserError(
        f"The {_noun(group)} {cls.__name__} is not registered, so a stored model could not name it. "
        f'Put @audiotrain.register("{group}", "NAME") above its class.'
    )


def _check_class(group: str, kind: str, cls: Any) -> None:
    base = pkgutil.resolve_name(BASE_CLASSES[group])
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise UserError(f"The {_noun(group)} {kind} must be a subclass of audiotrain.{base.__name__}, not {cls!r}.")
    missing = sorted(getattr(cls, "__abstractmethods__", ()))
    if missing:
        raise UserError(f"The {_noun(group)} {kind} is not complete. Give {cls.__name__}: {listing(missing)}.")
    own_kind = vars(cls).get("kind", kind)
    if own_kind != kind:
        raise UserError(f"{cls.__name__} is already the {_noun(group)} {own_kind}. Register a subclass as {kind}.")


def _load_entry_point(group: str, kind: str) -> None:
    declared = _entry_points(group)
    if kind not in declared.names:
        raise UserError(
            f"The {_noun(group)} {kind} is not installed.{suggest(str(kind), kinds(group))} Install the package that "
            f"provides it, or import the code that registers it. Installed: {listing(kinds(group)) or 'none'}."
        )
    try:
        cls = declared[kind].load()
    except Exception as error:  # Importing runs another package's code.
        raise UserError(
            f"The {_noun(group)} {kind} cannot be imported from {declared[kind].value}: {first_line(error)}. "
            "Mend or uninstall its package."
        ) from error
    register(group, kind)(cls)


def _entry_points(group: str) -> Any:
    from importlib.metadata import entry_points  # It would add a fifth to the time of `--help`.

    return entry_points(group=f"audiotrain.{group}")


def _path_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _noun(group: str) -> str:
    return group.replace("_", " ")
