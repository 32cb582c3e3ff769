"""A table with a row for each clip: Hugging Face's audiofolder, and the pipe tables of speech corpora."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from audiotrain.corpus import delimited
from audiotrain.corpus.clip import CAPTION_TAGS, Clip
from audiotrain.corpus.columns import shape_of
from audiotrain.corpus.fields import FILE_FIELDS, TEXT_FIELDS, clean, field_name
from audiotrain.corpus.finder import Finder, is_audio
from audiotrain.corpus.reading import Reading, cleaned
from audiotrain.errors import UserError, first_line, listing, suggest

NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "metadata.tsv", "metadata.txt", "metadata.csv.gz")
SPOKEN = {"|": "pipes", "\t": "tabs", ";": "semicolons", ",": "commas"}

Row = tuple[str, str, dict[str, str]]  # Its place in the table, the file it names, and its fields.


def manifests(folder: str, names: list[str]) -> list[str]:
    by_name = {name.lower(): name for name in names if name[0] in "mM"}
    return [os.path.join(folder, by_name[name]) for name in NAMES if name in by_name][:1]


def read(path: str, reading: Reading) -> Iterator[Clip]:
    finder = Finder(os.path.dirname(path))
    name = path.lower().removesuffix(".gz")
    if name.endswith(".parquet"):
        rows = _named_rows(path, _parquet_records(path), reading)
    elif name.endswith((".jsonl", ".json", ".ndjson")):
        rows = _named_rows(path, reading.records(path), reading)
    else:
        rows = _delimited_rows(path, finder, reading)
    for place, file, fields in rows:
        if (found := reading.find(finder, file, path, place)) and (clip := reading.clip(found, fields, path, place)):
            yield clip


def _delimited_rows(path: str, finder: Finder, reading: Reading) -> Iterator[Row]:
    def names_audio(cell: str) -> bool:
        if is_audio(cell):  # Unless the cell is a whole row that the wrong separator left in one piece.
            return not any(mark in cell for mark in delimited.SEPARATORS) or finder.finds(cell)
        return bool(cell) and finder.finds(cell)

    def names_file(line: str) -> bool:
        cells = [cell.strip(' "') for cell in line.split(shape.separator)]
        # A word of a caption may happen to be some file's id, so an id counts only in its own column.
        in_column = len(cells) > max(shape.file_column, 1)
        return any(map(is_audio, cells)) or (in_column and names_audio(cells[shape.file_column]))

    lines = reading.lines(path)
    shape = shape_of(path, lines, reading.options.columns, names_audio)
    names, width = shape.names, len(shape.names)
    _check_text_column(path, names, reading)
    if not shape.header:
        reading.note(
            f"no header; columns read as {'|'.join(names)}, between {SPOKEN.get(shape.separator, shape.separator)} "
            "(datasource.columns overrides)"
        )
    for number, cells in delimited.rows(lines, shape.first, shape.separator, shape.quoting, names_file):
        place = f"line {number}"
        if len(cells) > width:
            count = f"{place} has {len(cells)} cells where the table has {width} columns"
            if names[-1] not in TEXT_FIELDS or "raw" in names:
                reading.drop(path, "bad row", f"{count}; put quotes round text that holds a {shape.separator!r}")
                continue
            reading.warn(path, "extra cells", f"{count}; the rest is read as part of its {names[-1]}")
            cells[width - 1 :] = [shape.separator.join(cells[width - 1 :])]
        file = cells[shape.file_column].strip() if shape.file_column < len(cells) else ""
        if shape.header and not is_audio(file) and field_name(file) == names[shape.file_column]:
            continue  # The header again, where tables were joined.
        fields = dict(zip(names, map(clean, cells), strict=False))
        if "raw" in names and not shape.header:
            raw = fields.pop("raw", "")
            fields["text"] = fields.get("text") or raw
        fields.pop("", None)
        yield place, file, fields


def _named_rows(path: str, records: Iterable[tuple[str, dict[str, Any]]], reading: Reading) -> Iterator[Row]:
    seen: dict[str, str] = {}
    for place, record in records:
        # Cleaning would change a name with two spaces in it.
        files = {field_name(name): value for name, value in record.items() if isinstance(value, str | int)}
        file = next((str(files[name]).strip() for name in FILE_FIELDS if name in files), "")
        fields = cleaned(record)
        if "offset" in fields and "duration" in fields:  # NeMo's way to give a segment.
            raise UserError(f"{path}, {place}: give a segment as start and end, not as offset and duration.")
        seen |= fields
        yield place, file, fields
    _check_text_column(path, list(seen), reading)


def _parquet_records(path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(f"Reading {path} needs pyarrow. Install it: pip install pyarrow") from error
    try:
        records = (row for batch in pyarrow.parquet.ParquetFile(path).iter_batches() for row in batch.to_pylist())
        yield from ((f"row {number}", record) for number, record in enumerate(records, 1))
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a sound Parquet file ({first_line(error)}). Write it again.") from error


def _check_text_column(path: str, names: list[str], reading: Reading) -> None:
    wanted = reading.options.text_column
    if wanted and field_name(wanted) not in names:
        raise UserError(f"{path} has no column {wanted}.{suggest(wanted, names)} Its columns: {listing(names)}.")
    present = [name for name in TEXT_FIELDS if name in names]
    if not wanted and len(present) > 1:
        reading.note(f"text is from the column {present[0]}, not {present[1]} (datasource.text_column overrides)")
    if not wanted and not present and len(names) > 1 and not set(CAPTION_TAGS) & set(names):
        reading.note(f"no column is named text or caption (datasource.text_column picks one of {listing(names)})")
