"""Cutting the lines of a table into cells.

Python's csv module lets one stray quote swallow the lines after it, and transcripts are full of stray quotes.
Here a cell is quoted only if its quotes are well formed, and two lines that name files are never joined.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache

SEPARATORS = ("|", "\t", ";", ",")
MAX_LINES_IN_CELL = 200


@cache
def _cell_pattern(separator: str) -> re.Pattern[str]:
    mark = re.escape(separator)
    return re.compile(rf'(?: *"((?:[^"]|"")*+)" *|([^{mark}]*))({mark}|\Z)')


def _cells(line: str, separator: str) -> Iterator[tuple[str, bool]]:
    """Each cell, and whether it was quoted."""
    for match in _cell_pattern(separator).finditer(line):
        yield (match[2], False) if match[1] is None else (match[1].replace('""', '"'), True)
        if not match[3]:
            return


def cut(line: str, separator: str, quoting: bool = True) -> list[str]:
    if quoting and '"' in line:
        return [cell for cell, _ in _cells(line, separator)]
    return line.split(separator)


def written_with_quoting(lines: Sequence[str], separator: str, file_column: int) -> bool:
    """Whether a program quoted this table's cells. If not, quotes round a cell are part of the transcript."""
    needed = False
    for line in (line for line in lines if '"' in line):
        for column, (cell, quoted) in enumerate(_cells(line, separator)):
            if quoted and column == file_column:
                return True
            if not quoted and '"' in cell and separator == "|":
                return False
            needed |= quoted and (separator in cell or '"' in cell)
    return needed


def rows(
    lines: Sequence[str], first: int, separator: str, quoting: bool, names_file: Callable[[str], bool]
) -> Iterator[tuple[int, list[str]]]:
    """Line numbers and cells from `lines[first:]`, without empty rows or trailing empty cells."""
    at = first
    while at < len(lines):
        line, number = lines[at], at + 1
        if quoting and line.count('"') % 2:
            files = int(names_file(line))
            for end in range(at + 1, min(at + MAX_LINES_IN_CELL, len(lines))):
                if (files := files + names_file(lines[end])) > 1:
                    break
                if lines[end].count('"') % 2:
                    joined = "\n".join(lines[at : end + 1])
                    if all(quoted or "\n" not in cell for cell, quoted in _cells(joined, separator)):
                        line, at = joined, end
                    break
        at += 1
        cells = cut(line, separator, quoting)
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield number, cells
