"""From settings to a model's codec and text encoder: ours, or a plug-in's."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from audiotrain.codec.base import Codec, check_codec, check_sizes
from audiotrain.config import targets
from audiotrain.config.settings import Settings
from audiotrain.nn.conditioners.text_encoder import TextEncoder
from audiotrain.utils import registry
from audiotrain.utils.errors import UserError


def make_codec(settings: Settings) -> Codec:
    """The codec that `codec.kind` or `codec._target_` names, not yet fitted."""
    options = dict(settings.codec)
    if "kind" in options:
        cls = registry.lookup("codec", options.pop("kind"))
        codec = _create("codec", cls, cls.create, Codec.create, options)
    else:
        codec = targets.build("codec", options)
    if not isinstance(codec, Codec):
        raise UserError(f"codec._target_ makes a {type(codec).__name__}, which is no audiotrain.Codec.")
    registry.kind_of("codec", type(codec))  # Refuses one that a stored model could not name.
    check_sizes(codec)
    if not codec.needs_fitting:
        check_if_plug_in(codec)
    return codec


def check_if_plug_in(codec: Codec) -> None:
    """Ours are held to the contract by tests, and need not be tried at every start."""
    if codec.kind not in registry.BUILT_IN["codec"]:
        check_codec(codec)


def make_text_encoder(settings: Settings, texts: Iterable[str]) -> TextEncoder:
    """The encoder that `conditioners.description.model` names, for these training texts."""
    name = settings.conditioners.description.model
    assert name is not None
    key = f"conditioners.description.{name}"
    options = dict(settings.text_encoder_options())
    options.pop("word_dropout", None)  # The batches apply it.
    if "_target_" in options:
        encoder = targets.build(key, options, captions=texts)
    else:
        cls = registry.lookup("text_encoder", name)
        encoder = _create(key, cls, cls.for_captions, TextEncoder.for_captions, options, texts)
    registry.kind_of("text_encoder", type(encoder))  # Refuses one that a stored model could not name.
    return encoder


def kind_named_by(group: str, node: dict[str, Any]) -> str | None:
    """The kind that a node of today's config stands for, without building it. None if it does not tell."""
    if "kind" in node:
        registry.lookup(group, node["kind"])
        return node["kind"]
    if "_target_" not in node:
        return None
    target = targets.resolve(group, node["_target_"])
    owner = getattr(target, "__self__", target)  # A class method's class.
    return registry.kind_of(group, owner) if isinstance(owner, type) else None


def _create(key: str, cls: type, factory: Any, default_factory: Any, options: dict[str, Any], *arguments: Any) -> Any:
    """Call a plug-in's class method. Unless it overrides the default one, the options are its constructor's."""
    call = partial(factory, *arguments)
    takes_the_options = cls if factory.__func__ is default_factory.__func__ else call
    targets.check_arguments(key, cls.__name__, takes_the_options, options)
    return call(**options)
