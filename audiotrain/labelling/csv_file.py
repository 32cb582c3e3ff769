"""Reading and writing a label table's CSV file, so that changing some cells leaves all other bytes as they were."""

import codecs
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from audiotrain.corpus import delimited
from audiotrain.corpus.audit import Fields
from audiotrain.corpus.delimited import GUARDS, guarded, shape_of, unguarded
from audiotrain.corpus.fields import TEXT_FIELDS, field_name
from audiotrain.corpus.textfiles import encoding_of, read_text
from audiotrain.corpus.walking import is_audio
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import write_bytes

FILE = "file_name"
ALWAYS_WRITTEN = (FILE, "text", "flag")
DECIMAL_COLUMNS = ("start", "end", "confidence", "lufs")
BYTE_ORDER_MARK = "\ufeff"
LINE_END = re.compile(r"(\r\r\n|\r\n|\r|\n)")


class Cell(str):
    """A value read from the file, which remembers its original spelling so that it is written back unchanged."""

    as_written: str
    line_end: str  # The line ending of the cell's row.


class CsvFile:
    """`rows` holds every row below the header, even empty ones. Unnamed or repeated columns are named `column N`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows: list[Fields] = []
        self.line_numbers: list[int] = []
        self._columns: list[str] = []
        self._head = ""  # The text up to the end of the header line.
        self._separator = ","
        self._line_end = "\n"
        self._ends_in_line_end = True
        self._encoding = "ascii"
        if path.exists() and path.stat().st_size:
            self._read()

    def write(self, rows: Sequence[Fields]) -> None:
        """Replace the rows. Columns that the file lacks are added after its own."""
        names = dict.fromkeys([FILE, *(name for row in rows for name in row), *ALWAYS_WRITTEN])
        is_new = not self._columns
        added = [
            name
            for name in names
            if name not in self._columns and ((is_new and name in ALWAYS_WRITTEN) or any(row.get(name) for row in rows))
        ]
        lines = [self._separator.join(added if is_new else [self._head, *added]) + self._line_end]
        has_decimal_commas = any("," in row.get(name, "") for row in self.rows for name in DECIMAL_COLUMNS)
        lines += [self._line(row, [*self._columns, *added], has_decimal_commas) for row in rows]
        if not self._ends_in_line_end:
            lines[-1] = lines[-1].rstrip("\r\n")
        text = "".join(lines)
        data = text.encode(self._encoding, "replace")
        if (
            data.decode(_exact_encoding(self.path, data), "replace") != text
        ):  # Use UTF-8, with the BOM that Excel needs.
            data = (BYTE_ORDER_MARK + text.removeprefix(BYTE_ORDER_MARK)).encode(errors="backslashreplace")
        write_bytes(self.path, data)

    def _read(self) -> None:
        plain_lines = read_text(str(self.path), None, on_guess=lambda _: None).split("\n")
        shape = shape_of(str(self.path), plain_lines, None, is_audio)
        if not shape.header:
            raise UserError(f"{self.path} has lost its header, the line that starts with {FILE}. Put that line back.")
        data = self.path.read_bytes()
        self._encoding = _exact_encoding(self.path, data)
        parts = LINE_END.split(data.decode(self._encoding))  # Lines and their ends, in turn.
        self._separator = shape.separator
        self._head = "".join(parts[: 2 * shape.first - 1])
        self._line_end = parts[1] if len(parts) > 1 else "\n"
        self._ends_in_line_end = not parts[-1]
        width = len(delimited.split_cells(plain_lines[shape.first - 1], shape.separator))
        header = [*shape.names, *[""] * width][:width]
        names = [name if name and name not in header[:at] else f"column {at + 1}" for at, name in enumerate(header)]
        names[shape.file_column] = FILE
        text_column = next((name for name in TEXT_FIELDS if name in names), None)
        self._columns = ["text" if name == text_column else name for name in names]

        def names_audio(line: str) -> bool:
            return any(is_audio(cell.strip(' "')) for cell in line.split(self._separator))

        filled = dict(delimited.rows(plain_lines, shape.first, shape.separator, True, names_audio))
        number = shape.first + 1
        while "".join(parts[2 * number - 2 : 2 * number]):
            last = number + "".join(filled.get(number, [])).count("\n")
            line_end = "".join(parts[2 * last - 1 : 2 * last]) or self._line_end
            self.rows.append(dict(self._cells("".join(parts[2 * number - 2 : 2 * last - 1]), line_end, number)))
            self.line_numbers.append(number)
            number = last + 1

    def _cells(self, row: str, line_end: str, number: int) -> Iterator[tuple[str, Cell]]:
        values = [value.strip() for value in delimited.split_cells(row, self._separator)]
        if any(values[len(self._columns) :]):
            raise UserError(
                f"{self.path}, line {number} has more cells than the header. Put quotes round text that holds a "
                f"{self._separator!r}, so that the row is not lost. Nothing was changed."
            )
        cells_as_written = delimited.cells_as_written(row, self._separator)
        for name, value, as_written in zip(self._columns, values, cells_as_written, strict=False):
            value = unguarded(value) if value.startswith(GUARDS) else value
            cell = Cell(value.replace("\\", "/") if name == FILE else value)
            cell.as_written = as_written
            cell.line_end = line_end
            yield name, cell

    def _line(self, row: Fields, columns: list[str], has_decimal_commas: bool) -> str:
        read_cells = [value for value in row.values() if isinstance(value, Cell)]
        width = len(columns)
        while read_cells and columns[width - 1] not in row:  # An existing row that lacks trailing cells stays that way.
            width -= 1
        cells = []
        for name in columns[:width]:
            value = row.get(name, "")
            if isinstance(value, Cell):
                cells.append(value.as_written)
                continue
            value = guarded(value.replace(".", ",") if has_decimal_commas and name in DECIMAL_COLUMNS else value)
            needs_quotes = any(character in value for character in (self._separator, '"', "\r", "\n"))
            cells.append('"' + value.replace('"', '""') + '"' if needs_quotes else value)
        return self._separator.join(cells) + (read_cells[0].line_end if read_cells else self._line_end)


def names_a_file(row: Fields) -> bool:
    """False for an empty row, and for a repeated header where two tables were concatenated."""
    return field_name(row.get(FILE, "")) not in ("", FILE)


def _exact_encoding(path: Path, data: bytes) -> str:
    """An encoding that decodes a byte-order mark as a character, so that re-encoding gives `data` exactly."""
    for mark, encoding in ((codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be")):
        if data.startswith(mark):
            return encoding
    return "ascii" if data.isascii() and b"\0" not in data else encoding_of(str(path), data)
