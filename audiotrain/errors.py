"""The one error that reaches users without a traceback, and help with wording it."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A problem that the user can mend. The message names the thing, the cause and the fix."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known word, or nothing if none is near."""
    near = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {near[0]}?" if near else ""


def listing(names: Iterable[str], most: int = 12) -> str:
    """Names joined by commas, cut short where there are many."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for quoting inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(". ") if lines else type(error).__name__
