"""The rows of a table in any format, each with the file that it names and its cleaned fields."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice, zip_longest
from typing import Any

from audiotrain.audio.members import import_pyarrow
from audiotrain.corpus import roles
from audiotrain.corpus.clip import CAPTION_TAGS, LABELLED_BY, Clip
from audiotrain.corpus.fields import (
    FILE_FIELDS,
    SPEAKER_FIELDS,
    TEXT_FIELDS,
    TRANSCRIPT_FIELDS,
    clean,
    clean_record,
    field_name,
    first_value,
)
from audiotrain.corpus.finder import Finder
from audiotrain.corpus.json_files import PlacedRecord
from audiotrain.corpus.reading import IN_A_BAD_ROW, Reading
from audiotrain.corpus.tables import delimited, workbooks
from audiotrain.corpus.tables.columns import Shape, shape_of
from audiotrain.corpus.tables.debris import GUARDS, LIST_FIELDS, are_lists_of_ids, unguarded, with_plain_lists
from audiotrain.corpus.tables.file_column import file_column_of
from audiotrain.corpus.tables.headerless import LINES_SAMPLED, AudioTest, NoFileColumn, column_of
from audiotrain.corpus.walking import is_audio
from audiotrain.utils.errors import UserError, first_line, listing, suggest

SEPARATOR_NAMES = {"|": "pipes", "\t": "tabs", ";": "semicolons", ",": "commas"}
FESTIVAL_PROMPT = re.compile(r'\(\s*(\S+)\s+"(.*)"\s*\)')  # As in CMU ARCTIC: ( arctic_a0001 "Some text." )

Row = tuple[str, str, dict[str, str]]  # Its place in the table, the file it names, and its fields.


def read_rows(path: str, finder: Finder, reading: Reading) -> Iterator[Row]:
    """The format is told by the extension. Any but those of Parquet, JSON and Excel means delimited text."""
    name = path.lower().removesuffix(".gz")
    try:
        if name.endswith(".parquet"):
            yield from _record_rows(path, _parquet_records(path), finder, reading)
        elif name.endswith((".jsonl", ".json", ".ndjson")):
            yield from _record_rows(path, reading.records(path), finder, reading)
        else:
            yield from _delimited_rows(path, finder, reading)
    except NoFileColumn as error:
        for cell in filter(None, error.cells):
            file = finder.near_match(cell)
            if file:
                raise UserError(f"{error} The nearest match is {cell!r} for {file}: make such names agree.") from error
        raise


def _delimited_rows(path: str, finder: Finder, reading: Reading) -> Iterator[Row]:
    lines = (
        workbooks.workbook_lines(path, reading) if path.lower().endswith(workbooks.EXTENSIONS) else reading.lines(path)
    )
    if FESTIVAL_PROMPT.fullmatch(next(filter(str.strip, lines), "").strip()):
        yield from _festival_rows(path, lines, reading)
        return
    shape = _shape(path, lines, finder, reading)
    check_text_column(path, shape.names, reading)
    if not shape.header:
        columns = "|".join(shape.names)
        separators = SEPARATOR_NAMES.get(shape.separator, shape.separator)
        reading.note(f"no header; columns read as {columns}, between {separators} (datasource.columns overrides)")
    _note_file_column(shape.names[shape.file_column], reading)

    has_raw_text = "raw" in shape.names and not shape.header
    names_file = partial(_line_names_file, finder, shape)
    for number, cells in delimited.rows(lines, shape.first, shape.separator, shape.quoting, names_file):
        place = f"line {number}"
        if len(cells) > len(shape.names):
            joined = _join_extra_cells(cells, shape, reading, path, place)
            if not joined:
                _count_as_in_a_bad_row(cells[shape.file_column], finder, reading)
                continue
            cells = joined
        file = unguarded(cells[shape.file_column].strip()) if shape.file_column < len(cells) else ""
        if shape.header and not is_audio(file) and field_name(file) == shape.names[shape.file_column]:
            continue  # The header again, where tables were joined.

        fields = dict(zip_longest(shape.names, map(clean, cells), fillvalue=""))
        fields.pop("", None)  # A column with no name.
        if has_raw_text:
            raw_text = fields.pop("raw", "")
            fields["text"] = fields.get("text") or raw_text
        yield place, file, tidied(fields, reading)


def _festival_rows(path: str, lines: list[str], reading: Reading) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        prompt = FESTIVAL_PROMPT.fullmatch(line.strip())
        if prompt:
            yield f"line {number}", prompt[1], {"text": clean(re.sub(r"\\(.)", r"\1", prompt[2]))}
        elif line.strip():
            reading.drop(path, "bad row", f'line {number} is not like the others: ( name "text" )')


def _shape(path: str, lines: list[str], finder: Finder, reading: Reading) -> Shape:
    names_audio = partial(_names_audio, finder)
    given = reading.options.columns
    if given and reading.options.borrowed:
        with suppress(UserError):  # It cannot be read without them.
            own = shape_of(path, lines, None, names_audio)
            if len(own.names) != len(given) or (own.header and not set(own.names).isdisjoint(TEXT_FIELDS)):
                given = None
    shape = shape_of(path, lines, given, names_audio)
    names_file = partial(_line_names_file, finder, shape)
    rows = delimited.rows(lines, shape.first, shape.separator, shape.quoting, names_file)
    first_rows = [[unguarded(cell.strip()) for cell in cells] for _, cells in islice(rows, LINES_SAMPLED)]
    columns = [column_of(first_rows, index) for index in range(len(shape.names))]
    if given and (contradiction := _contradiction(shape, first_rows, columns, names_audio)):
        raise UserError(f"{path}: datasource.columns=[{','.join(given)}] does not fit: {contradiction}.")
    _check_text_and_speaker(path, dict(zip(shape.names, columns, strict=True)))

    names = [
        f"{name}_ids" if name in LIST_FIELDS and are_lists_of_ids(values) else name
        for name, values in zip(shape.names, columns, strict=True)
    ]
    renamed = reading.usual_names(
        {name: columns[index] for index, name in enumerate(names) if index != shape.file_column}
    )
    return replace(shape, names=[renamed.get(name, name) for name in names])


def _check_text_and_speaker(path: str, columns: dict[str, list[str]]) -> None:
    """Refuse a header that has the two the wrong way round."""
    text, speaker = (next(filter(columns.get, names), "") for names in (TEXT_FIELDS, SPEAKER_FIELDS))
    if text and speaker and roles.are_swapped(columns[text], columns[speaker]):
        raise UserError(
            f"{path}: the column {speaker} holds sentences, such as {columns[speaker][0]!r}, and the column {text} "
            f"holds names, such as {columns[text][0]!r}. Swap the two names in the header."
        )


def _contradiction(shape: Shape, rows: list[list[str]], columns: list[list[str]], names_audio: AudioTest) -> str:
    """How a table's values rule out the names that the user gave its columns, or nothing."""
    widths = {len(cells) for cells in rows}
    # Surplus cells may be a list of tags, or in a few rows text with an unquoted comma.
    is_pattern = shape.separator in "|\t" or len(rows) >= roles.MIN_ROWS_FOR_A_PATTERN
    if len(widths) == 1 and max(widths) > len(shape.names) and is_pattern and shape.names[-1] not in LIST_FIELDS:
        return f"every row has {max(widths)} columns. Name each. A column with any other name becomes a tag"
    texts = next((columns[shape.names.index(name)] for name in TEXT_FIELDS if name in shape.names), [""] * len(rows))
    for index, (name, values) in enumerate(zip(shape.names, columns, strict=True)):
        if index == shape.file_column:
            fits = not rows or any(map(names_audio, values)) or not any(map(names_audio, rows[0]))
        elif name in SPEAKER_FIELDS:
            fits = roles.may_be_speakers(values) and not roles.are_measures(values, texts)
        else:
            fits = name not in TEXT_FIELDS or roles.may_be_text(values)
        if not fits:
            example = next(filter(None, values), "")
            return (
                f"column {index + 1}, named {name}, holds values such as {example!r}. Name the columns in their order"
            )
    return ""


def tidied(fields: dict[str, str], reading: Reading) -> dict[str, str]:
    if reading.options.first_rules:
        return fields
    if LABELLED_BY in fields:  # `label` guards its cells.
        fields = {name: unguarded(value) if value.startswith(GUARDS) else value for name, value in fields.items()}
    if fields.get("language", "").isupper():
        fields["language"] = fields["language"].lower()
    return with_plain_lists(fields)


def _note_file_column(name: str, reading: Reading) -> None:
    if name not in FILE_FIELDS:
        reading.note(f"rows are joined to the audio by the column {name} (to choose another, call it file_name)")


def _names_audio(finder: Finder, cell: str) -> bool:
    cell = unguarded(cell)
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
    """Give a row's surplus cells to its last column, if that is text or tags. Otherwise drop the row: no cells."""
    width = len(shape.names)
    last_name = shape.names[-1]
    if last_name in LIST_FIELDS and not reading.options.first_rules:
        return [*cells[: width - 1], clean(cells[width - 1 :])]
    surplus = f"{place} has {len(cells)} cells where the table has {width} columns"
    if last_name not in TEXT_FIELDS or "raw" in shape.names:
        reading.drop(path, "bad row", f"{surplus}; put quotes round text that holds a {shape.separator!r}")
        return []
    reading.warn(path, "extra cells", f"{surplus}; the rest is read as part of its {last_name}")
    text = shape.separator.join(cells[width - 1 :])
    return [*cells[: width - 1], text]


def _count_as_in_a_bad_row(cell: str, finder: Finder, reading: Reading) -> None:
    """The file that it names would otherwise be told of as not listed."""
    name = unguarded(cell.strip())
    file = finder.nearest(name) if name else None
    if file:
        reading.unread[file] = IN_A_BAD_ROW


def _record_rows(path: str, records: Iterable[PlacedRecord], finder: Finder, reading: Reading) -> Iterator[Row]:
    records = iter(records)
    first_records = list(islice(records, LINES_SAMPLED))
    if not first_records:
        return
    sample = defaultdict(list)
    for _, record in first_records:
        for name, value in _possible_files(record).items():
            sample[name].append(value)
    file_field = file_column_of(path, sample, partial(_names_audio, finder))
    _note_file_column(file_field, reading)

    values = defaultdict(list)
    for _, record in first_records:
        for name, value in clean_record(record).items():
            values[name].append(value)

    fields_seen: dict[str, str] = {}
    renamed_by_names: dict[tuple[str, ...], dict[str, str]] = {}
    for place, record in chain(first_records, records):
        fields = clean_record(record)
        names = tuple(fields)
        if names not in renamed_by_names:
            renamed_by_names[names] = reading.usual_names({name: values[name] for name in names})
        fields = {renamed_by_names[names].get(name, name): value for name, value in fields.items()}
        fields_seen |= fields
        yield place, first_value(_possible_files(record), (file_field, *FILE_FIELDS)), tidied(fields, reading)
    check_text_column(path, list(fields_seen), reading)


def _possible_files(record: dict[str, Any]) -> dict[str, str]:
    """From the record as it is, since cleaning would change a name with two spaces in it."""
    files = {}
    for name, value in record.items():
        if isinstance(value, dict):  # Hugging Face's {"path": ..., "bytes": null}.
            value = value.get("path")
        if isinstance(value, str | int):
            files[field_name(name)] = str(value).strip()
    return files


def _parquet_records(path: str) -> Iterator[PlacedRecord]:
    pyarrow = import_pyarrow(path)
    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches()
        records = chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, record in enumerate(records, 1):
            yield f"row {number}", record
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a sound Parquet file ({first_line(error)}). Write it again.") from error


def check_text_column(path: str, names: list[str], reading: Reading) -> None:
    """Refuse a text column that the table lacks. If none was asked for and none is found, say so."""
    wanted = reading.options.text_column
    if wanted and field_name(wanted) in names:
        return
    if wanted and not reading.options.borrowed:
        raise UserError(f"{path} has no column {wanted}.{suggest(wanted, names)} Its columns: {listing(names)}.")
    if set(names).isdisjoint((*TEXT_FIELDS, *CAPTION_TAGS)) and len(names) > 1:
        reading.note(f"no column is named text or caption (datasource.text_column picks one of {listing(names)})")


def with_one_text_column(path: str, rows: Iterable[tuple[Clip, dict[str, str]]], reading: Reading) -> list[Clip]:
    """The clips of a table's rows, whose text all comes from one column. An empty cell is not filled from another."""
    clips = []
    sources = []
    filled: dict[str, str] = {}  # A value from each column that has any.
    for clip, fields in rows:
        clips.append(clip)
        sources.append(reading.text_field(fields))
        filled |= {name: fields[name] for name in (sources[-1], *TEXT_FIELDS) if fields.get(name)}
    chosen = reading.text_field({name: filled[name] for name in set(sources) if name in filled})
    for clip, source in zip(clips, sources, strict=True):
        if source != chosen:
            if source == "description":
                clip.tags = {**clip.tags, "description": clip.text}
            clip.text = ""

    if chosen != field_name(reading.options.text_column or ""):
        passed_over = [name for name in TEXT_FIELDS if name in filled and name != chosen]
        if passed_over and chosen in filled:
            reading.note(f"text is from the column {chosen}, not {passed_over[0]} (datasource.text_column overrides)")
        elif reading.is_speech and chosen not in TRANSCRIPT_FIELDS:
            reading.note(f"the column {chosen} is read as the words that are spoken (datasource.text_column overrides)")
    elif clips and not (chosen in filled and roles.may_be_text([clip.text for clip in clips[:LINES_SAMPLED]])):
        content = f"holds values such as {filled[chosen]!r}" if chosen in filled else "is empty"
        raise UserError(
            f"{path}: datasource.text_column={chosen} names a column that {content}. Choose a column of text."
        )
    return clips
