"""JSON and JSON Lines, with errors that name the line."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from audiotrain.corpus.textfiles import BadText, split_lines
from audiotrain.utils.errors import first_line

MAX_NESTING = 64
STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?')
BRACKET = re.compile(r"[\[\]{}]")
ONE_DOCUMENT = re.compile(r"\s*(\[|\{ *\n)")  # An array, or an indented object.

PlacedRecord = tuple[str, dict[str, Any]]  # Where it is, such as "line 3", and what it holds.


def parse_json(path: str, text: str, line: int = 1) -> Any:
    """Parse JSON that begins on `line` of a file."""
    could_nest_too_deep = text.count("[") + text.count("{") > MAX_NESTING
    if could_nest_too_deep and _nests_too_deep(text):
        raise BadText(path, f"line {line} starts JSON nested past the limit of {MAX_NESTING} levels")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise BadText(path, f"line {line + error.lineno - 1} is not valid JSON ({error.msg})") from error
    except ValueError as error:
        raise BadText(path, f"line {line} is not valid JSON ({first_line(error)})") from error


def json_records(path: str, text: str, on_bad: Callable[[str], None]) -> Iterator[PlacedRecord]:
    """Objects with their place, from JSON Lines or one JSON array. A bad line goes to `on_bad`."""
    values = _document_values(path, text) if ONE_DOCUMENT.match(text) else _line_values(path, text, on_bad)
    for place, value in values:
        if isinstance(value, dict):
            yield place, value
        else:
            on_bad(f"{place} is not a JSON object")


def _document_values(path: str, text: str) -> Iterator[tuple[str, Any]]:
    document = parse_json(path, text)
    values = document if isinstance(document, list) else [document]
    for number, value in enumerate(values, 1):
        yield f"record {number}", value


def _line_values(path: str, text: str, on_bad: Callable[[str], None]) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(split_lines(path, text), 1):
        line = line.strip().removesuffix(",")
        if not line:
            continue
        try:
            yield f"line {number}", parse_json(path, line, number)
        except BadText as error:
            on_bad(error.cause)


def _nests_too_deep(text: str) -> bool:
    depth = 0
    for bracket in BRACKET.finditer(STRING.sub("", text)):
        depth += 1 if bracket[0] in "[{" else -1
        if depth > MAX_NESTING:
            return True
    return False
