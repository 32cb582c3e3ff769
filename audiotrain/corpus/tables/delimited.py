"""Cutting the lines of a table into cells.

Python's csv module lets one stray quote swallow the lines after it, and transcripts are full of stray quotes.
Here a cell is quoted only if its quotes are well formed, and two lines that name files are never joined.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache

SEPARATORS = ("|", "\t", ";", ",")
MAX_LINES_IN_CELL = 200


def split_cells(line: str, separator: str, quoting: bool = True) -> list[str]:
    """A line's cells. Without `quoting`, a quote is a character like any other."""
    if quoting and '"' in line:
        return [cell for cell, _ in _parse_cells(line, separator)]
    return line.split(separator)


def cells_as_written(row: str, separator: str) -> list[str]:
    """A row's cells with their quotes and spaces, so that joining them gives the row again."""
    cells = []
    for match in _cell_pattern(separator).finditer(row):
        cells.append(row[match.start() : match.start(3)])
        if not match[3]:
            break
    return cells


def written_with_quoting(lines: Sequence[str], separator: str, file_column: int) -> bool:
    """Whether a program quoted this table's cells. If not, quotes round a cell are part of the transcript."""
    quotes_were_needed = False
    for line in lines:
        if '"' not in line:
            continue
        for column, (cell, is_quoted) in enumerate(_parse_cells(line, separator)):
            if is_quoted and column == file_column:
                return True
            if not is_quoted and '"' in cell and separator == "|":
                return False
            if is_quoted and (separator in cell or '"' in cell):
                quotes_were_needed = True
    return quotes_were_needed


def rows(
    lines: Sequence[str], first: int, separator: str, quoting: bool, names_file: Callable[[str], bool]
) -> Iterator[tuple[int, list[str]]]:
    """Line numbers and cells from `lines[first:]`, without empty rows or trailing empty cells."""
    start = first
    while start < len(lines):
        text = lines[start]
        end = start + 1
        if quoting and _has_odd_quotes(text):
            end = _end_of_row(lines, start, separator, names_file)
            text = "\n".join(lines[start:end])
        cells = split_cells(text, separator, quoting)
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield start + 1, cells
        start = end


def _end_of_row(lines: Sequence[str], start: int, separator: str, names_file: Callable[[str], bool]) -> int:
    """The index after the last line of a row whose first line leaves a quote open. A stray quote joins nothing."""
    has_file = names_file(lines[start])
    for index in range(start + 1, min(start + MAX_LINES_IN_CELL, len(lines))):
        if names_file(lines[index]):
            if has_file:
                break
            has_file = True
        if _has_odd_quotes(lines[index]):
            if _breaks_only_in_quotes(lines[start : index + 1], separator):
                return index + 1
            break
    return start + 1


def _has_odd_quotes(line: str) -> bool:
    return line.count('"') % 2 == 1


def _breaks_only_in_quotes(lines: Sequence[str], separator: str) -> bool:
    cells = _parse_cells("\n".join(lines), separator)
    return all(is_quoted for cell, is_quoted in cells if "\n" in cell)


def _parse_cells(line: str, separator: str) -> Iterator[tuple[str, bool]]:
    """Each cell, and whether it was quoted."""
    for match in _cell_pattern(separator).finditer(line):
        quoted_cell, plain_cell, next_separator = match.groups()
        if quoted_cell is None:
            yield plain_cell, False
        else:
            yield quoted_cell.replace('""', '"'), True
        if not next_separator:
            return


@cache
def _cell_pattern(separator: str) -> re.Pattern[str]:
    separator = re.escape(separator)
    quoted_cell = r' *"((?:[^"]|"")*+)" *'
    plain_cell = rf"([^{separator}]*)"
    return re.compile(rf"(?:{quoted_cell}|{plain_cell})({separator}|\Z)")
