"""`UserError`, and helpers that make user-supplied text safe to show in a message.

File names, captions and URLs can hold anything. The helpers escape them for a terminal, a shell or Markdown, and
remove credentials and local paths.
"""

import difflib
import os
import re
import shlex
from collections.abc import Collection, Iterable
from typing import Any

MAX_QUOTED_CHARACTERS = 200
# These accept one slash after the scheme, which is what remains of a URL that has been joined to a folder's path.
ADDRESS_USER = re.compile(r"(\b[a-z][a-z\d+]+:/+)[^/?\s]+@", re.IGNORECASE)
QUERY = r"""\?[^\s"]*[^\s"'.,:)\]]"""
ADDRESS_QUERY = re.compile(rf"(\b[a-z][a-z\d+]+:/[^?\n]*){QUERY}", re.IGNORECASE)
QUERY_WITHOUT_SCHEME = re.compile(rf"(\.[\w:]+/[^?\s]*)(?=\?[\w-]+=){QUERY}")  # As in example.org/a.tar?sig=TOKEN.


class UserError(Exception):
    """A problem that the user can fix, shown without a traceback. The message names the input, the cause and the fix.

    Each argument is one line of the message, so a newline in a file name cannot fake another line. Credentials in
    URLs are removed.
    """

    def __init__(self, *lines: object) -> None:
        super().__init__(*(without_credentials(line) if isinstance(line, str) else line for line in lines))

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))


def without_credentials(text: str) -> str:
    """Remove the user name, password and query string from every URL in the text. Access tokens are passed there."""
    if "/" not in text:
        return text
    for pattern in (ADDRESS_QUERY, QUERY_WITHOUT_SCHEME, ADDRESS_USER):
        text = pattern.sub(r"\1", text)
    return text


def suggest(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the closest known word, or "" if no word is close."""
    names = list(known)
    nearest = [name for name in names if name != word and name.lower() == word.lower()]
    nearest = nearest or difflib.get_close_matches(word, names, n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def listing(names: Iterable[str], most: int = 12) -> str:
    """Join at most `most` names with commas, and count the rest: "a, b and 3 more"."""
    names = list(names)
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def first_line(error: BaseException) -> str:
    """The first line of an exception's message, shortened for quoting in a `UserError`."""
    lines = without_credentials(str(error)).strip().splitlines()
    if not lines:
        return type(error).__name__
    return lines[0][:MAX_QUOTED_CHARACTERS].rstrip(". ")


# Control characters, line separators, bidirectional overrides, and the surrogates that stand for undecodable bytes.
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
    r"""Escape control characters, so that the text is one line that cannot control a terminal: \n, \x1b and so on."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def without_local_paths(value: Any, except_keys: Collection[str] = ()) -> Any:
    """Copy a string or JSON-like data, reducing every absolute path in it to its base name."""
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
    """Whether a path is valid UTF-8. Compiled libraries cannot open any other path."""
    return not re.search("[\ud800-\udfff]", os.fspath(path))


def shell_command(words: Iterable[str]) -> str:
    """Join words into a printable command line that can be pasted into a shell."""
    return " ".join(_shell_word(word) for word in words)


def as_argument(path: str | os.PathLike[str]) -> str:
    """Prefix "./" to a path that starts with a dash, so that it is not parsed as an option."""
    text = os.fspath(path)
    return f"./{text}" if text.startswith("-") else text


def as_option(flag: str, value: str) -> list[str]:
    """A flag and its value, which may start with a dash."""
    return [f"{flag}={value}"] if value.startswith("-") else [flag, value]


def markdown(text: str) -> str:
    """Escape text so that Markdown renders it literally, with no markup, link or HTML."""
    return MARKDOWN_PUNCTUATION.sub(r"\\\g<0>", printable(text)).translate(HTML_ENTITIES)


def markdown_code(text: str) -> str:
    """Wrap text in backticks. Text that could end the code span, or be rendered as HTML, is escaped instead."""
    if re.search("[`<]", text):
        return markdown(text)
    return f"`{printable(text)}`"


def python_string(text: str) -> str:
    """A Python string literal in double quotes, which is also safe inside a Markdown code block."""
    escaped = printable(text.replace("\\", "\\\\")).replace('"', '\\"')
    return '"' + escaped.replace("<", r"\x3c").replace("`", r"\x60") + '"'


def _shell_word(word: str) -> str:
    if not UNPRINTABLE.search(word):
        return shlex.quote(word)
    # Only $'...' quoting can express arbitrary bytes.
    escaped = word.replace("\\", "\\\\").replace("'", "\\'")

    def as_bytes(match: re.Match[str]) -> str:
        return "".join(f"\\x{byte:02x}" for byte in match[0].encode(errors="surrogateescape"))

    return f"$'{UNPRINTABLE.sub(as_bytes, escaped)}'"
