"""Keeping users' text as text, in a terminal, a shell's command line or Markdown, and keeping local paths private."""

import os
import re
import shlex
from collections.abc import Collection, Iterable
from typing import Any

# Controls, line separators, the marks that reverse a line's direction, and the stand-ins for undecodable bytes.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
MARKDOWN_PUNCTUATION = re.compile(r"[\\`*_\[\]()#|~!$@]|:(?=//)|(?<=www)\.")
HTML_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
# A folder's name may hold spaces, but not the punctuation that ends a clause, nor the start of the next path.
FOLDER_NAME = r"""(?:(?![:;,.] | ['"(]?(?:/|[A-Za-z]:\\))[^/\\\n])+"""
# The folders of an absolute path, on any system. An address's path and the server's own routes are not matched.
LOCAL_FOLDERS = re.compile(
    rf"""(?:^|(?<=[\s'"`(\[=,])|(?<=file://))(?:/(?!v1/audio/|openapi\.json|\s)|~/|[A-Za-z]:[\\/]|\\\\)"""
    rf"(?:{FOLDER_NAME}[/\\]+)+"
)


def printable(text: str) -> str:
    r"""One line that cannot steer a terminal: a newline shows as \n, and an escape as \x1b."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def without_local_paths(value: Any, except_keys: Collection[str] = ()) -> Any:
    """A copy of a string or of JSON-like data, in which every absolute path is cut down to its last name."""
    if isinstance(value, str):
        return LOCAL_FOLDERS.sub("", value)
    if isinstance(value, list):
        return [without_local_paths(item, except_keys) for item in value]
    if isinstance(value, dict):
        return {
            without_local_paths(key): item if key in except_keys else without_local_paths(item, except_keys)
            for key, item in value.items()
        }
    return value


def is_utf8(path: str | os.PathLike[str]) -> bool:
    """Compiled libraries take no other name for a file."""
    return not re.search("[\ud800-\udfff]", os.fspath(path))


def shell_command(words: Iterable[str]) -> str:
    """A line that can be printed, and then pasted into a shell."""
    return " ".join(_shell_word(word) for word in words)


def as_argument(path: str | os.PathLike[str]) -> str:
    """A path that a command will not take for an option."""
    text = os.fspath(path)
    return f"./{text}" if text.startswith("-") else text


def as_option(flag: str, value: str) -> list[str]:
    """A flag and its value, which may start with a dash."""
    return [f"{flag}={value}"] if value.startswith("-") else [flag, value]


def markdown(text: str) -> str:
    """Text that shows as it is: with no markup, link or HTML."""
    return MARKDOWN_PUNCTUATION.sub(r"\\\g<0>", printable(text)).translate(HTML_ENTITIES)


def markdown_code(text: str) -> str:
    """A code span. Text that could end one, or pass for HTML in a careless renderer, is escaped in its place."""
    if re.search("[`<]", text):
        return markdown(text)
    return f"`{printable(text)}`"


def python_string(text: str) -> str:
    """A literal in double quotes, which is also safe in a block of Markdown."""
    escaped = printable(text.replace("\\", "\\\\")).replace('"', '\\"')
    return '"' + escaped.replace("<", r"\x3c").replace("`", r"\x60") + '"'


def _shell_word(word: str) -> str:
    if not UNPRINTABLE.search(word):
        return shlex.quote(word)
    # Only the quotes of $'...' can spell out a byte.
    escaped = word.replace("\\", "\\\\").replace("'", "\\'")
    return "$'" + UNPRINTABLE.sub(lambda match: _as_bytes(match[0]), escaped) + "'"


def _as_bytes(character: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in character.encode(errors="surrogateescape"))
