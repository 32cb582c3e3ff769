"""Text files as people save them: any usual encoding or line end, perhaps gzipped."""

import gzip
import os
import re
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

from audiotrain.utils import console
from audiotrain.utils.errors import UserError, first_line
from audiotrain.utils.files import StrPath

MAX_LINE = 1 << 22  # Characters.
MAX_BYTES = 1 << 31
MAX_EXPANSION = 200  # Real manifests grow 5 to 50 times when unpacked.
ALWAYS_ALLOWED_BYTES = 1 << 26

GZIP_SIGNATURE = b"\x1f\x8b"
SPREADSHEET_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # Zip, as in .xlsx and .ods, and the older .xls.
# What Windows saves text in. Without this list, chardet takes a few accents for some rare encoding.
ENCODINGS = [
    "utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255",
    "cp1256", "cp1257", "cp874", "cp932", "gb18030", "cp949", "big5",
]  # fmt: skip
NON_ASCII_WORD = re.compile(r"\w{0,20}[^\x00-\x7f]\w*")
MAX_EXAMPLE_CHARACTERS = 30
NOT_TEXT = "this is not a text file. Save it as CSV or plain text, in UTF-8"


class BadText(UserError):
    """A text file, or a line of one, that cannot be read."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(f"{path}: {cause}.")
        self.path = path
        self.cause = cause

    def __reduce__(self) -> tuple[Any, ...]:
        """So that it can pass from a sweep's worker to its parent."""
        return type(self), (self.path, self.cause), vars(self)


def read_text(path: str, encoding: str | None, on_guess: Callable[[str], None]) -> str:
    """A file's text with `\\n` line ends. `encoding` serves for files that are not Unicode; else one is guessed."""
    return text_of(path, _read_bytes(path), encoding, on_guess)


def text_of(path: str, data: bytes, encoding: str | None, on_guess: Callable[[str], None]) -> str:
    """As `read_text`, for a file's content."""
    text = _decode(path, data, encoding, on_guess)
    if "\0" in text:
        raise BadText(path, NOT_TEXT)
    text = text.replace("\ufeff", "")  # Joined files have byte-order marks in the middle.
    for line_end in ("\r\r\n", "\r\n", "\r"):
        text = text.replace(line_end, "\n")
    return text.rstrip("\x1a")  # DOS ends a file with Ctrl-Z.


def read_text_noting_guess(path: StrPath) -> str:
    """For a file that is no part of a corpus, such as prompts, a lexicon or a config."""

    def note_guess(guess: str) -> None:
        console.warn_once(f"{path} is {guess}. If that is wrong, save it as UTF-8.")

    return read_text(os.path.expanduser(path), None, note_guess)


def split_lines(path: str, text: str) -> list[str]:
    lines = text.split("\n")  # Not splitlines, which also breaks at characters that transcripts may hold.
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE:
            raise BadText(path, f"line {number} is over the limit of {MAX_LINE:,} characters. Put one record on a line")
    return lines


def _read_bytes(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > MAX_BYTES:
                raise BadText(path, f"it is over the limit of {MAX_BYTES:,} bytes. Split it into several sources")
            data = file.read()
            if data.startswith(GZIP_SIGNATURE):
                data = _unpack(path, file, size)
    except (OSError, EOFError, zlib.error) as error:
        raise BadText(path, f"it cannot be read ({first_line(error)})") from error
    if data.startswith(SPREADSHEET_SIGNATURES):
        raise BadText(path, "this is a spreadsheet or an archive, not text. Save it as CSV UTF-8, or unpack it")
    return data


def _unpack(path: str, file: BinaryIO, packed_size: int) -> bytes:
    limit = min(MAX_BYTES, max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * packed_size))
    file.seek(0)
    data = gzip.GzipFile(fileobj=file).read(limit + 1)
    if len(data) > limit:
        raise BadText(path, f"it unpacks past the limit of {limit:,} bytes. If it is sound, unpack it")
    return data


def encoding_of(path: str, data: bytes, given: str | None = None) -> str:
    """The encoding of a file's content. `given` serves only where the content is not Unicode."""
    if _is_utf8(data):
        return "utf-8"
    import chardet  # Slow to import, and rarely needed.

    detected = chardet.detect(data, max_bytes=len(data), include_encodings=ENCODINGS, compat_names=False)["encoding"]
    encoding = detected if _is_unicode(detected) else given or detected
    if not encoding:
        raise BadText(path, NOT_TEXT)
    return encoding


def _is_unicode(encoding: str | None) -> bool:
    return str(encoding).lower().startswith("utf")


def _decode(path: str, data: bytes, given: str | None, on_guess: Callable[[str], None]) -> str:
    encoding = encoding_of(path, data, given)
    is_unicode = _is_unicode(encoding)
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        other_fix = ", or correct datasource.encoding" if encoding == given else ""
        raise BadText(path, f"line {line} is not {encoding.upper()}. Save it as UTF-8{other_fix}") from error
    if not is_unicode:
        _refuse_mixture(path, data)
    if not (is_unicode or given):
        word = NON_ASCII_WORD.search(text)
        example = word[0][:MAX_EXAMPLE_CHARACTERS] if word else ""
        on_guess(f"not UTF-8; read as {encoding}, which gives {example!r}")
    return text


def _is_utf8(data: bytes) -> bool:
    return b"\0" not in data and data.decode(errors="ignore").encode() == data


def _refuse_mixture(path: str, data: bytes) -> None:
    """One line pasted from elsewhere would otherwise garble the accents of all the others."""
    is_utf8 = {number: _is_utf8(line) for number, line in enumerate(data.splitlines(), 1) if not line.isascii()}
    if sum(is_utf8.values()) > len(is_utf8) // 10:
        line = min(is_utf8, key=is_utf8.__getitem__)
        raise BadText(path, f"line {line} is not UTF-8, though other lines are. Retype that line and save as UTF-8")
