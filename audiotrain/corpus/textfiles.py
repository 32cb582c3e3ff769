"""Text files as people save them: any usual encoding or line end, perhaps gzipped."""

import codecs
import gzip
import os
import re
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

from audiotrain.corpus.code_pages import guess_code_page
from audiotrain.errors import UserError, first_line

MAX_LINE = 1 << 22  # Characters.
MAX_BYTES = 1 << 31
MAX_EXPANSION = 200  # Real manifests grow 5 to 50 times when unpacked.
ALWAYS_ALLOWED_BYTES = 1 << 26

GZIP_SIGNATURE = b"\x1f\x8b"
SPREADSHEET_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # Zip, as in .xlsx and .ods, and the older .xls.
# UTF-32's come first, since one of them begins with one of UTF-16's.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
BYTES_SAMPLED = 4096
LINES_SAMPLED = 2000
NON_ASCII_WORD = re.compile(r"\w*[^\x00-\x7f]\w*")
MAX_EXAMPLE_CHARACTERS = 30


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
    text = _decode(path, _read_bytes(path), encoding, on_guess)
    if "\0" in text:
        raise BadText(path, "this is not a text file. Save it as CSV or plain text, in UTF-8")
    text = text.replace("\ufeff", "")  # Joined files have byte-order marks in the middle.
    for line_end in ("\r\r\n", "\r\n", "\r"):
        text = text.replace(line_end, "\n")
    return text.rstrip("\x1a")  # DOS ends a file with Ctrl-Z.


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


def _decode(path: str, data: bytes, encoding: str | None, on_guess: Callable[[str], None]) -> str:
    wide_encoding = _wide_encoding(data)
    try:
        return data.decode(wide_encoding or "utf-8")
    except UnicodeDecodeError as error:
        bad_line = data.count(b"\n", 0, error.start) + 1
        if wide_encoding:
            raise BadText(path, f"line {bad_line} is not valid text. Save the file as CSV or text, in UTF-8") from error
    return _decode_code_page(path, data, bad_line, encoding, on_guess)


def _wide_encoding(data: bytes) -> str | None:
    """UTF-16 or UTF-32, where a byte-order mark or many zero bytes show it."""
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    sample = data[:BYTES_SAMPLED]
    if sample.count(0) <= len(sample) // 10:
        return None
    zeros_come_second = sample[1::2].count(0) > sample[::2].count(0)
    return "utf-16-le" if zeros_come_second else "utf-16-be"


def _decode_code_page(
    path: str, data: bytes, bad_line: int, encoding: str | None, on_guess: Callable[[str], None]
) -> str:
    """The text of a file whose line `bad_line` is the first that is not UTF-8."""
    non_ascii_lines = [line for line in re.split(rb"[\r\n]", data) if not line.isascii()]
    # A code page is almost never valid UTF-8 by chance, so many valid lines mean a mixture.
    utf8_lines = sum("\ufffd" not in line.decode(errors="replace") for line in non_ascii_lines)
    if utf8_lines > len(non_ascii_lines) // 10:
        raise BadText(path, f"line {bad_line} is not UTF-8, though other lines are. Retype that line and save as UTF-8")

    code_page = encoding or guess_code_page(b"\n".join(non_ascii_lines[:LINES_SAMPLED]))
    try:
        text = data.decode(code_page)
    except UnicodeDecodeError as error:
        raise BadText(path, f"line {bad_line} is neither UTF-8 nor {code_page}. Set datasource.encoding") from error
    if not encoding:
        word = NON_ASCII_WORD.search(text)
        example = word[0][:MAX_EXAMPLE_CHARACTERS] if word else ""
        on_guess(f"not UTF-8; read as {code_page}, which gives {example!r} on line {bad_line}")
    return text
