"""Checks on what callers give to `generate` and `stream`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from audiotrain.utils.errors import UserError, listing, suggest


def texts_of(text: str | Sequence[str]) -> list[str]:
    """One text or several, as a list."""
    if isinstance(text, str):
        return [text]
    if not text:
        raise UserError("The list of texts is empty. Give at least one.")
    return list(text)


def one_text(text: str) -> list[str]:
    """The text of a stream, as a list."""
    if not isinstance(text, str):
        raise UserError("stream takes one text. For several, call it for each, or use generate.")
    return [text]


def options_of(method: Callable[..., Any]) -> list[str]:
    """The names of a method's keyword-only parameters."""
    parameters = inspect.signature(method).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]


def refuse_unknown(options: Mapping[str, Any], method: Callable[..., Any], more: Sequence[str] = ()) -> None:
    """Raise if there are any `options`, which are those that `method` did not know. Its caller also knows `more`."""
    if not options:
        return
    name = next(iter(options))
    known = list(dict.fromkeys([*options_of(method), *more]))
    raise UserError(f"This model has no option {name}.{suggest(name, known)} Its options: {listing(known)}.")
