"""What is worked out from a large corpus is kept with its index, so that a start makes no pass over its clips."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

from audiotrain.corpus.index.arrays import Mapped, packed
from audiotrain.utils.cache_store import Store, key_of
from audiotrain.utils.garbage_collection import collecting

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

DESCRIPTION_BYTES = 128


def disk_cached(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function of some clips, or of a corpus, that returns an array or what JSON gives back unchanged.

    It must depend on nothing but its arguments, and the others among those must be told apart by their `repr`. With
    clips in a plain list it is simply called.
    """
    return _kept(function, _encoded, lambda store, key, content: _decoded(content))


def disk_cached_texts(function: Callable[Arguments, Iterable[str]]) -> Callable[Arguments, Sequence[str]]:
    """As `disk_cached`, for a text of each clip. The result is mapped too, and can be remembered of in its turn."""

    @functools.wraps(function)
    def listed(*arguments: Arguments.args, **options: Arguments.kwargs) -> Sequence[str]:
        return list(function(*arguments, **options))

    return _kept(listed, packed, lambda store, key, content: Mapped(store.folder, key, str, key, opened=content))


def _kept(
    function: Callable[Arguments, Result],
    encode: Callable[[Any], bytes | bytearray],
    decode: Callable[[Store, bytes, memoryview], Any],
) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def wrapper(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        parts = list(_parts([*arguments, *options.values()]))
        mapped = next((part for part in parts if isinstance(part, Mapped)), None)
        if mapped is None:
            return function(*arguments, **options)
        identities = [part.identity if isinstance(part, Mapped) else part for part in parts]
        key = key_of(function.__module__, function.__qualname__, identities, list(options))
        store = Store(mapped.folder)
        content = store.get(key)
        if content is None:
            mapped.hold()
            with collecting(False):  # It would go through all the clips again and again.
                content = store.put(key, encode(function(*arguments, **options)))
        return cast(Result, decode(store, key, content))

    return wrapper


def _parts(arguments: Iterable[Any]) -> Iterator[Any]:
    for argument in arguments:
        yield from getattr(argument, "remembered_by", [argument])


def _encoded(result: Any) -> bytes:
    """Its values, and then a line of JSON that describes them. An array comes first, so that it is aligned."""
    if isinstance(result, np.ndarray):
        values = result.tobytes()
        description = {"dtype": result.dtype.str, "shape": result.shape}
    else:
        values = json.dumps(result).encode()
        description = {}
    return values + json.dumps(description).encode().ljust(DESCRIPTION_BYTES)


def _decoded(content: memoryview) -> Any:
    values = content[:-DESCRIPTION_BYTES]
    description = json.loads(bytes(content[-DESCRIPTION_BYTES:]))
    if not description:
        return json.loads(bytes(values))
    return np.frombuffer(values, description["dtype"]).reshape(description["shape"])
