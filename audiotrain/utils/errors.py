"""The one error that reaches users without a traceback, and help with wording it."""

import difflib
import re
from collections.abc import Iterable

MAX_QUOTED_CHARACTERS = 200
# An address in a table's row has a single slash after its scheme, once it has been joined to the table's folder.
ADDRESS_USER = re.compile(r"(\b[a-z][a-z\d+]+:/+)[^/?\s]+@", re.IGNORECASE)
QUERY = r"""\?[^\s"]*[^\s"'.,:)\]]"""
ADDRESS_QUERY = re.compile(rf"(\b[a-z][a-z\d+]+:/[^?\n]*){QUERY}", re.IGNORECASE)
QUERY_WITHOUT_SCHEME = re.compile(rf"(\.[\w:]+/[^?\s]*)(?=\?[\w-]+=){QUERY}")  # As in example.org/a.tar?sig=TOKEN.


class UserError(Exception):
    """A problem that the user can mend. The message names the thing, the cause and the fix.

    Each argument is one line, so that a newline in a file's name cannot pass for the start of another. No line
    keeps the credentials of an address.
    """

    def __init__(self, *lines: object) -> None:
        super().__init__(*(without_credentials(line) if isinstance(line, str) else line for line in lines))

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))


def without_credentials(text: str) -> str:
    """The text without the user, the password and the query string of any address in it, since tokens go there."""
    if "/" not in text:
        return text
    for pattern in (ADDRESS_QUERY, QUERY_WITHOUT_SCHEME, ADDRESS_USER):
        text = pattern.sub(r"\1", text)
    return text


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known word, with a space before it, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    if not nearest:
        return ""
    return f" Did you mean {nearest[0]}?"


def listing(names: Iterable[str], most: int = 12) -> str:
    """Names joined by commas. Those past the first `most` are only counted."""
    names = list(names)
    shown = ", ".join(names[:most])
    if len(names) <= most:
        return shown
    return f"{shown} and {len(names) - most} more"


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for quoting inside one of ours."""
    lines = without_credentials(str(error)).strip().splitlines()
    if not lines:
        return type(error).__name__
    return lines[0][:MAX_QUOTED_CHARACTERS].rstrip(". ")
