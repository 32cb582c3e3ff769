"""Text and JSON files as people save them: any usual encoding or line end, perhaps gzipped."""

import codecs
import gzip
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from audiotrain.errors import UserError, first_line

MAX_LINE = 1 << 22  # Characters.
MAX_NESTING = 64
MAX_BYTES = 1 << 31
MAX_EXPANSION = 200  # Real manifests grow 5 to 50 times when unpacked.
ALWAYS_ALLOWED_BYTES = 1 << 26

MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
CODE_PAGES = [*(f"cp{page}" for page in range(1250, 1258)), "cp874", "cp932", "gb18030", "cp949", "big5"]
WESTERN_ALPHABETS = ("àâæçéèêëîïôœùûüÿ", "áéíñóúü¿¡", "äöüßé", "áàâãçéêíóôõú", "àèéìòù", "åäöæøé")
JSON_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?')


class BadText(UserError):
    """A text file, or a line of one, that cannot be read."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(f"{path}: {cause}.")
        self.cause = cause


def read_text(path: str, encoding: str | None, on_guess: Callable[[str], None]) -> str:
    """A file's text with `\\n` line ends. `encoding` serves for files that are not Unicode; else one is guessed."""
    text = _decode(path, _read_bytes(path), encoding, on_guess)
    if "\0" in text:
        raise BadText(path, "this is not a text file. Save it as CSV or plain text, in UTF-8")
    # Joined files have byte-order marks in the middle, and DOS ends a file with Ctrl-Z.
    return text.replace("\ufeff", "").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def split_lines(path: str, text: str) -> list[str]:
    lines = text.split("\n")  # Not splitlines, which also breaks at characters that transcripts may hold.
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE:
            raise BadText(path, f"line {number} is over the limit of {MAX_LINE:,} characters. Put one record on a line")
    return lines


def parse_json(path: str, text: str, line: int = 1) -> Any:
    """Parse JSON that begins on `line` of a file."""
    if text.count("[") + text.count("{") > MAX_NESTING:
        depth = 0
        for bracket in re.finditer(r"[\[\]{}]", JSON_STRING.sub("", text)):
            depth += 1 if bracket[0] in "[{" else -1
            if depth > MAX_NESTING:
                raise BadText(path, f"line {line} starts JSON nested past the limit of {MAX_NESTING} levels")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise BadText(path, f"line {line + error.lineno - 1} is not valid JSON ({error.msg})") from error
    except ValueError as error:
        raise BadText(path, f"line {line} is not valid JSON ({first_line(error)})") from error


def json_records(path: str, text: str, on_bad: Callable[[str], None]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Objects with their place, from JSON Lines or one JSON array. A bad line goes to `on_bad`."""

    def values() -> Iterator[tuple[str, Any]]:
        if re.match(r"\s*(\[|\{ *\n)", text):  # One document, perhaps indented.
            document = parse_json(path, text)
            for number, value in enumerate(document if isinstance(document, list) else [document], 1):
                yield f"record {number}", value
            return
        for number, line in enumerate(split_lines(path, text), 1):
            if line := line.strip().removesuffix(","):
                try:
                    yield f"line {number}", parse_json(path, line, number)
                except BadText as error:
                    on_bad(error.cause)

    for place, value in values():
        if isinstance(value, dict):
            yield place, value
        else:
            on_bad(f"{place} is not a JSON object")


def _read_bytes(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > MAX_BYTES:
                raise BadText(path, f"it is over the limit of {MAX_BYTES:,} bytes. Split it into several sources")
            data = file.read()
            if data[:2] == b"\x1f\x8b":
                limit = min(MAX_BYTES, max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * size))
                file.seek(0)
                data = gzip.GzipFile(fileobj=file).read(limit + 1)
                if len(data) > limit:
                    raise BadText(path, f"it unpacks past the limit of {limit:,} bytes. If it is sound, unpack it")
    except (OSError, EOFError, zlib.error) as error:
        raise BadText(path, f"it cannot be read ({first_line(error)})") from error
    if data[:4] in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise BadText(path, "this is a spreadsheet or an archive, not text. Save it as CSV UTF-8, or unpack it")
    return data


def _decode(path: str, data: bytes, encoding: str | None, on_guess: Callable[[str], None]) -> str:
    wide = next((name for mark, name in MARKS.items() if data.startswith(mark)), None)
    head = data[:4096]
    if not wide and head.count(0) > len(head) // 10:
        wide = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    try:
        return data.decode(wide or "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        if wide:
            raise BadText(path, f"line {line} is not valid text. Save the file as CSV or text, in UTF-8") from error
    lines = [part for part in re.split(rb"[\r\n]", data) if not part.isascii()]
    # A code page is almost never valid UTF-8 by chance, so many valid lines mean a mixture.
    if sum("\ufffd" not in part.decode(errors="replace") for part in lines) > len(lines) // 10:
        raise BadText(path, f"line {line} is not UTF-8, though other lines are. Retype that line and save as UTF-8")
    page = encoding or _guess(b"\n".join(lines[:2000]))
    try:
        text = data.decode(page)
    except UnicodeDecodeError as error:
        raise BadText(path, f"line {line} is neither UTF-8 nor {page}. Set datasource.encoding") from error
    if not encoding:
        example = re.search(r"\w*[^\x00-\x7f]\w*", text)
        on_guess(f"not UTF-8; read as {page}, which gives {example[0][:30] if example else ''!r} on line {line}")
    return text


def _guess(sample: bytes) -> str:
    # Statistics mislead on a few accents. Those that all belong to one Western alphabet are taken as such.
    western = sample.decode("cp1252", errors="replace").lower()
    letters = set(re.sub(r"[\x00-\x7f‘’“”„–—…«»€£°©®™•\xa0]", "", western))
    if not re.search(rb"[\xc0-\xff]{3}", sample) and any(letters <= set(known) for known in WESTERN_ALPHABETS):
        return "cp1252"
    import chardet  # Slow to import, and rarely needed.

    return codecs.lookup(chardet.detect(sample, include_encodings=CODE_PAGES)["encoding"] or "cp1252").name
