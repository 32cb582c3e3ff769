"""The rows of a table in any format, each with the file that it names and its cleaned fields."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from audiotrain.corpus.clip import CAPTION_TAGS
from audiotrain.corpus.fields import FILE_FIELDS, TEXT_FIELDS, clean, clean_record, field_name
from audiotrain.corpus.finder import Finder, is_audio
from audiotrain.corpus.json_files import PlacedRecord
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.tables import delimited
from audiotrain.corpus.tables.columns import Shape, shape_of
from audiotrain.errors import UserError, first_line, listing, suggest

SEPARATOR_NAMES = {"|": "pipes", "\t": "tabs", ";": "semicolons", ",": "commas"}

Row = tuple[str, str, dict[str, str]]  # Its place in the table, the file it names, and its fields.


def read_rows(path: str, finder: Finder, reading: Reading) -> Iterator[Row]:
    """The format is told by the extension. Any but those of Parquet and JSON means delimited text."""
    name = path.lower().removesuffix(".gz")
    if name.endswith(".parquet"):
        return _record_rows(path, _parquet_records(path), reading)
    if name.endswith((".jsonl", ".json", ".ndjson")):
        return _record_rows(path, reading.records(path), reading)
    return _delimited_rows(path, finder, reading)


def _delimited_rows(path: str, finder: Finder, reading: Reading) -> Iterator[Row]:
    lines = reading.lines(path)
    shape = shape_of(path, lines, reading.options.columns, partial(_names_audio, finder))
    _check_text_column(path, shape.names, reading)
    if not shape.header:
        columns = "|".join(shape.names)
        separators = SEPARATOR_NAMES.get(shape.separator, shape.separator)
        reading.note(f"no header; columns read as {columns}, between {separators} (datasource.columns overrides)")

    has_raw_text = "raw" in shape.names and not shape.header
    names_file = partial(_line_names_file, finder, shape)
    for number, cells in delimited.rows(lines, shape.first, shape.separator, shape.quoting, names_file):
        place = f"line {number}"
        if len(cells) > len(shape.names):
            cells = _join_extra_cells(cells, shape, reading, path, place)
            if not cells:
                continue
        file = cells[shape.file_column].strip() if shape.file_column < len(cells) else ""
        if shape.header and not is_audio(file) and field_name(file) == shape.names[shape.file_column]:
            continue  # The header again, where tables were joined.

        fields = dict(zip(shape.names, map(clean, cells), strict=False))
        fields.pop("", None)  # A column with no name.
        if has_raw_text:
            raw_text = fields.pop("raw", "")
            fields["text"] = fields.get("text") or raw_text
        yield place, file, fields


def _names_audio(finder: Finder, cell: str) -> bool:
    if not cell:
        return False
    # An extension proves nothing where the cell is a whole row that the wrong separator left in one piece.
    if is_audio(cell) and not any(separator in cell for separator in delimited.SEPARATORS):
        return True
    return finder.finds(cell)


def _line_names_file(finder: Finder, shape: Shape, line: str) -> bool:
    cells = [cell.strip(' "') for cell in line.split(shape.separator)]
    if any(is_audio(cell) for cell in cells):
        return True
    # A word of a caption may happen to be some file's id, so an id counts only in its own column.
    has_file_column = len(cells) > max(shape.file_column, 1)
    return has_file_column and _names_audio(finder, cells[shape.file_column])


def _join_extra_cells(cells: list[str], shape: Shape, reading: Reading, path: str, place: str) -> list[str]:
    """Give a row's surplus cells to its last column, if that is text. Otherwise drop the row, and return no cells."""
    width = len(shape.names)
    last_name = shape.names[-1]
    surplus = f"{place} has {len(cells)} cells where the table has {width} columns"
    if last_name not in TEXT_FIELDS or "raw" in shape.names:
        reading.drop(path, "bad row", f"{surplus}; put quotes round text that holds a {shape.separator!r}")
        return []
    reading.warn(path, "extra cells", f"{surplus}; the rest is read as part of its {last_name}")
    text = shape.separator.join(cells[width - 1 :])
    return [*cells[: width - 1], text]


def _record_rows(path: str, records: Iterable[PlacedRecord], reading: Reading) -> Iterator[Row]:
    fields_seen: dict[str, str] = {}
    for place, record in records:
        fields = clean_record(record)
        if "offset" in fields and "duration" in fields:  # NeMo's way to give a segment.
            raise UserError(f"{path}, {place}: give a segment as start and end, not as offset and duration.")
        fields_seen |= fields
        yield place, _file_named_by(record), fields
    _check_text_column(path, list(fields_seen), reading)


def _file_named_by(record: dict[str, Any]) -> str:
    """From the record as it is, since cleaning would change a name with two spaces in it."""
    candidates = {field_name(name): value for name, value in record.items() if isinstance(value, str | int)}
    for name in FILE_FIELDS:
        if name in candidates:
            return str(candidates[name]).strip()
    return ""


def _parquet_records(path: str) -> Iterator[PlacedRecord]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(f"Reading {path} needs pyarrow. Install it: pip install pyarrow") from error
    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches()
        records = chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, record in enumerate(records, 1):
            yield f"row {number}", record
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a sound Parquet file ({first_line(error)}). Write it again.") from error


def _check_text_column(path: str, names: list[str], reading: Reading) -> None:
    """Refuse a text column that the table lacks. If none was asked for, say so where the choice is not plain."""
    wanted = reading.options.text_column
    if wanted:
        if field_name(wanted) not in names:
            raise UserError(f"{path} has no column {wanted}.{suggest(wanted, names)} Its columns: {listing(names)}.")
        return
    text_columns = [name for name in TEXT_FIELDS if name in names]
    has_caption_tags = any(name in CAPTION_TAGS for name in names)
    if len(text_columns) > 1:
        chosen, passed_over = text_columns[:2]
        reading.note(f"text is from the column {chosen}, not {passed_over} (datasource.text_column overrides)")
    elif not text_columns and not has_caption_tags and len(names) > 1:
        reading.note(f"no column is named text or caption (datasource.text_column picks one of {listing(names)})")
