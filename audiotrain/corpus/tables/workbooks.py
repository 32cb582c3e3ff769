"""An Excel workbook as the lines of a table with tabs, which is then read like any other."""

import datetime
import warnings
import zipfile
from typing import Any

from audiotrain.corpus.fields import FILE_FIELDS, field_name
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.tables.headerless import LINES_SAMPLED
from audiotrain.corpus.textfiles import MAX_BYTES, BadText
from audiotrain.corpus.walking import is_audio
from audiotrain.utils.errors import first_line

EXTENSIONS = (".xlsx", ".xlsm")
MAX_COLUMNS = 256  # A stray format can make a sheet claim all 16,384.


def workbook_lines(path: str, reading: Reading) -> list[str]:
    """Of its first visible sheet that lists files. A line's number is its row's."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                raise BadText(path, f"it unpacks past the limit of {MAX_BYTES:,} bytes. Save it as CSV UTF-8")
        with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):  # Of styles that it does not know.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {sheet.title: _lines_of(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    except (zipfile.BadZipFile, SyntaxError, LookupError, ValueError, TypeError, EOFError) as error:
        raise BadText(path, f"it is not a whole workbook ({first_line(error)}). Save it again") from error

    filled = [title for title, lines in sheets.items() if any(lines)]
    if not filled:
        return []
    chosen = next((title for title in filled if _names_files(sheets[title])), filled[0])
    if len(filled) > 1:
        reading.note(f"of the sheets in {path}, only {chosen} is read")
    return sheets[chosen]


def _names_files(lines: list[str]) -> bool:
    cells = (cell.strip('"') for line in lines[:LINES_SAMPLED] for cell in line.split("\t"))
    return any(is_audio(cell) or field_name(cell) in FILE_FIELDS for cell in cells)


def _lines_of(sheet: Any) -> list[str]:
    sheet.reset_dimensions()  # Some programs state them wrongly.
    rows = sheet.iter_rows(values_only=True)
    lines = ["\t".join(map(_cell, row[:MAX_COLUMNS])).rstrip("\t") for row in rows]
    tabs = max((line.count("\t") for line in lines), default=0)
    return [line and line + "\t" * (tabs - line.count("\t")) for line in lines]  # A column need not have a name.


def _cell(value: Any) -> str:
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "" if value is None else str(value).translate(dict.fromkeys(map(ord, "\t\r\n"), " "))
    return '"' + text.replace('"', '""') + '"' if text else ""
