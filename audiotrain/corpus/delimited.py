"""Splitting the lines of a delimited table into cells.

Python's csv module lets one stray quote swallow the lines after it, and transcripts are full of stray quotes.
Here a cell is quoted only if its quotes are well formed, and two lines that each name a file are never joined.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache

SEPARATORS = ("|", "\t", ";", ",")
MAX_LINES_IN_CELL = 200
# Excel keeps an id from becoming a number or a formula with a guard: ="007", or an apostrophe before -x1.
GUARDED = re.compile(r'="(.*)"|\'([-+=@].*|\d+)')
FORMULA_STARTS = ("-", "+", "=", "@")
GUARDS = tuple("'" + start for start in FORMULA_STARTS)
NEGATIVE_NUMBER = re.compile(r"-\d+([.,]\d+)?")


def split_cells(line: str, separator: str, quoting: bool = True) -> list[str]:
    """A line's cells. Without `quoting`, a quote is an ordinary character."""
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


def rows(
    lines: Sequence[str], first: int, separator: str, quoting: bool, names_file: Callable[[str], bool]
) -> Iterator[tuple[int, list[str]]]:
    """The line number and cells of each row in `lines[first:]`, without empty rows or trailing empty cells."""
    start = first
    while start < len(lines):
        end = _end_of_row(lines, start, separator, names_file) if quoting else start + 1
        cells = split_cells("\n".join(lines[start:end]), separator, quoting)
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield start + 1, cells
        start = end


def written_with_quoting(lines: Sequence[str], separator: str, file_column: int) -> bool:
    """True if a program quoted this table's cells. Otherwise, quotes around a cell are part of the transcript."""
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


def guarded(cell: str) -> str:
    """The cell, written so that no spreadsheet runs it as a formula."""
    is_formula = cell.startswith(FORMULA_STARTS) and not NEGATIVE_NUMBER.fullmatch(cell)
    return "'" + cell if is_formula else cell


def unguarded(cell: str) -> str:
    match = GUARDED.fullmatch(cell)
    return (match[1] or match[2] or "") if match else cell


def _end_of_row(lines: Sequence[str], start: int, separator: str, names_file: Callable[[str], bool]) -> int:
    """The index after a row's last line. A row spans lines only inside well-formed quotes."""
    if lines[start].count('"') % 2 == 0:
        return start + 1
    has_file = names_file(lines[start])
    for index in range(start + 1, min(start + MAX_LINES_IN_CELL, len(lines))):
        if names_file(lines[index]):
            if has_file:
                break
            has_file = True
        if lines[index].count('"') % 2:
            cells = _parse_cells("\n".join(lines[start : index + 1]), separator)
            if all(is_quoted for cell, is_quoted in cells if "\n" in cell):
                return index + 1
            break
    return start + 1


def _parse_cells(line: str, separator: str) -> Iterator[tuple[str, bool]]:
    """Each cell, and whether it was quoted."""
    for match in _cell_pattern(separator).finditer(line):
        quoted_cell, plain_cell, next_separator = match.groups()
        yield (plain_cell, False) if quoted_cell is None else (quoted_cell.replace('""', '"'), True)
        if not next_separator:
            return


@cache
def _cell_pattern(separator: str) -> re.Pattern[str]:
    separator = re.escape(separator)
    quoted_cell = r' *"((?:[^"]|"")*+)" *'
    plain_cell = rf"([^{separator}]*)"
    return re.compile(rf"(?:{quoted_cell}|{plain_cell})({separator}|\Z)")
