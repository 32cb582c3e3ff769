"""Reading a table with a row for each clip: delimited text, JSON, Parquet or an Excel workbook.

`read_table` parses the file into rows of named fields, finds each row's audio, and makes the clips.
"""

import ast
import datetime
import os
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice, zip_longest
from typing import Any

from audiotrain.audio.decoding import import_pyarrow
from audiotrain.corpus import delimited
from audiotrain.corpus.audit import labelled_audio
from audiotrain.corpus.clip import CAPTION_TAGS, LABELLED_BY, Clip
from audiotrain.corpus.delimited import (
    GUARDS,
    LINES_SAMPLED,
    NoFileColumn,
    Shape,
    column_of,
    file_column_of,
    shape_of,
    unguarded,
)
from audiotrain.corpus.fields import (
    FILE_FIELDS,
    MIN_ROWS_FOR_A_PATTERN,
    SPEAKER_FIELDS,
    TEXT_FIELDS,
    TRANSCRIPT_FIELDS,
    are_measures,
    are_swapped,
    clean,
    clean_record,
    field_name,
    first_value,
    may_be_speakers,
    may_be_text,
)
from audiotrain.corpus.finder import Finder
from audiotrain.corpus.reading import Reading, Row
from audiotrain.corpus.textfiles import MAX_BYTES, BadText, PlacedRecord
from audiotrain.corpus.walking import IN_A_BAD_ROW, is_audio
from audiotrain.utils.errors import UserError, first_line, listing, suggest

UNREADABLE_SPREADSHEETS = ("metadata.xls", "metadata.ods", "metadata.numbers")
SAVED_BY_SPREADSHEETS = ("metadata.xlsx", "metadata.tsv", "metadata.txt", *UNREADABLE_SPREADSHEETS)
MAX_SHEET_COLUMNS = 256  # A stray cell format can make a sheet claim all 16,384.
SEPARATOR_NAMES = {"|": "pipes", "\t": "tabs", ";": "semicolons", ",": "commas"}
FESTIVAL_PROMPT = re.compile(r'\(\s*(\S+)\s+"(.*)"\s*\)')  # As in CMU ARCTIC: ( arctic_a0001 "Some text." )

LIST_FIELDS = ("keywords", "genre", "moods", "instrument")
PYTHON_LIST = re.compile(r"""\[(?:(?:'[^'\\]*'|"[^"\\]*")(?:, ?)?)*\]""")
NUMBER_LIST = re.compile(r"\[[\d, ]*\]")
JAMENDO_PREFIXES = {"genre": "genre", "instrument": "instrument", "mood/theme": "moods", "mood": "moods"}

TableRow = Row[dict[str, str]]


def read_table(path: str, reading: Reading, folder: str | None = None) -> list[Clip]:
    """The clips of a table. Its file names start at `folder`, which by default is the table's own."""
    finder = Finder(folder or os.path.dirname(path))
    rows = read_rows(path, finder, reading)
    found = list(reading.find_files(finder, path, rows))
    if len(found) < len(rows) and LABELLED_BY in rows[0].content:
        reading.note("if the recordings or their labels have moved, `label` updates the paths, and keeps corrections")
    labelled = labelled_audio(path, reading)
    for audio_path, row in found:
        if row.file in labelled:
            reading.labelled.setdefault(audio_path, []).append(labelled[row.file])
    return clips_of_rows(path, found, reading)


def read_rows(path: str, finder: Finder, reading: Reading) -> list[TableRow]:
    """Parse a table. The extension gives the format, and any unknown extension means delimited text."""
    name = path.lower().removesuffix(".gz")
    try:
        if name.endswith(".parquet"):
            return _record_rows(path, _parquet_records(path), finder, reading)
        if name.endswith((".jsonl", ".json", ".ndjson")):
            return _record_rows(path, reading.records(path), finder, reading)
        lines = _workbook_lines(path, reading) if name.endswith((".xlsx", ".xlsm")) else reading.lines(path)
        if FESTIVAL_PROMPT.fullmatch(next(filter(str.strip, lines), "").strip()):
            return list(_festival_rows(path, lines, reading))
        return list(_delimited_rows(path, lines, finder, reading))
    except NoFileColumn as error:
        for cell in filter(None, error.cells):
            if file := finder.near_match(cell):
                raise UserError(f"{error} The nearest match is {cell!r} for {file}: make such names agree.") from error
        raise


def clips_of_rows(path: str, rows: Sequence[tuple[str, TableRow]], reading: Reading) -> list[Clip]:
    """A clip for each pair of an audio path and its row. The rows are emptied, to save memory.

    One column gives the text of every clip, so an empty cell is never filled from another column.
    """
    examples = {}  # For each column that may hold the text, a value that is not empty, if there is one.
    for name in filter(None, (reading.text_column, *TEXT_FIELDS)):
        values = [row.content[name] for _, row in rows if name in row.content]
        if any(values) or (values and name in TEXT_FIELDS):
            examples[name] = next(filter(None, values), "")
    column = reading.text_field(examples)

    clips = []
    for audio_path, row in rows:
        if clip := reading.clip(audio_path, row.content, path, row.place, column):
            clips.append(clip)
        row.content.clear()

    example = examples.get(column)
    if column == reading.text_column:
        if clips and not (example and may_be_text([clip.text for clip in clips[:LINES_SAMPLED]])):
            content = f"holds values such as {example!r}" if example else "is empty"
            raise UserError(
                f"{path}: datasource.text_column={column} names a column that {content}. Choose a column of text."
            )
    elif example and (other := next((name for name in TEXT_FIELDS if examples.get(name) and name != column), None)):
        reading.note(f"text is from the column {column}, not {other} (datasource.text_column overrides)")
    elif reading.is_speech and column not in TRANSCRIPT_FIELDS:
        reading.note(f"the column {column} is read as the words that are spoken (datasource.text_column overrides)")
    return clips


def check_text_column(path: str, names: list[str], reading: Reading) -> None:
    """Refuse a `datasource.text_column` that the table lacks. If the table has no text at all, say so."""
    wanted = reading.options.text_column
    if wanted and reading.text_column in names:
        return
    if wanted and not reading.options.borrowed:
        raise UserError(f"{path} has no column {wanted}.{suggest(wanted, names)} Its columns: {listing(names)}.")
    if set(names).isdisjoint((*TEXT_FIELDS, *CAPTION_TAGS)) and len(names) > 1:
        reading.note(f"no column is named text or caption (datasource.text_column picks one of {listing(names)})")


def tidied(fields: dict[str, str], reading: Reading) -> dict[str, str]:
    """Undo what spreadsheets and scripts do to a row's cells."""
    if reading.options.first_release:
        return fields
    if LABELLED_BY in fields:  # `label` guards the cells that look like formulas.
        fields = {name: unguarded(value) if value.startswith(GUARDS) else value for name, value in fields.items()}
    if fields.get("language", "").isupper():
        fields["language"] = fields["language"].lower()
    for name in LIST_FIELDS:
        if name in fields and PYTHON_LIST.fullmatch(fields[name]):  # pandas writes ['rock', 'pop'].
            fields[name] = clean(ast.literal_eval(fields[name]))
    if "---" in fields.get("keywords", ""):  # MTG-Jamendo writes genre---rock.
        for tag in re.split("[,;]", fields.pop("keywords")):
            prefix, _, value = tag.strip().rpartition("---")
            name = JAMENDO_PREFIXES.get(prefix, "keywords")
            fields[name] = clean([fields.get(name), value])
    return fields


def refuse_conflicts(path: str, clips: Sequence[Clip], reading: Reading) -> None:
    """Stop if a spreadsheet saved a table beside `path` that disagrees with it, since that may hold corrections.

    A workbook counts whatever its age, because copying changes dates and `label` rewrites the CSV.
    """
    folder, own_name = os.path.split(path)
    for name in sorted(name for name in os.listdir(folder) if name.lower() in SAVED_BY_SPREADSHEETS):
        other = os.path.join(folder, name)
        if name == own_name or not os.path.isfile(other):
            continue
        if not name.lower().endswith(".xlsx") and os.path.getmtime(other) <= os.path.getmtime(path):
            continue
        if name.lower() in UNREADABLE_SPREADSHEETS:
            raise UserError(
                f"{other} was saved after {own_name}, and its format cannot be read. "
                f"Save it as {own_name} to use its changes, or move it out of the folder."
            )
        try:
            other_clips = read_table(other, reading.trial())
        except UserError:
            continue  # It is not a table of this audio. A note lists it among the tables that are not read.
        differences = set(map(_comparable_labels, clips)) ^ set(map(_comparable_labels, other_clips))
        if other_clips and differences:
            raise UserError(
                f"{path} and {name} disagree, such as on {os.path.basename(min(differences)[0])}. "
                "Keep the table that is right and move the other out of the folder, or give its path as dset."
            )


def _comparable_labels(clip: Clip) -> tuple[str, ...]:
    """Ignores what a spreadsheet changes merely by saving, such as a number's digits or a leading zero."""
    numbers = (f"{number:.3f}" for number in (clip.start, clip.end or 0, clip.weight))
    tags = (clip.tags.get(name, "") for name in (*CAPTION_TAGS, "artist", "description", "language"))
    return clip.path, clip.text, clip.speaker.lstrip("0"), clip.split, *numbers, *tags


def _note_file_column(name: str, reading: Reading) -> None:
    if name not in FILE_FIELDS:
        reading.note(f"rows are joined to the audio by the column {name} (to choose another, call it file_name)")


# Delimited text


def _delimited_rows(path: str, lines: list[str], finder: Finder, reading: Reading) -> Iterator[TableRow]:
    given = reading.options.columns
    if given and reading.options.borrowed:  # They were set for other data, and this table may have its own.
        with suppress(UserError):  # The table cannot be read without the given names.
            own = shape_of(path, lines, None, finder.names_audio)
            if len(own.names) != len(given) or (own.header and not set(own.names).isdisjoint(TEXT_FIELDS)):
                given = None
    shape = shape_of(path, lines, given, finder.names_audio)

    def names_file(line: str) -> bool:
        cells = [cell.strip(' "') for cell in line.split(shape.separator)]
        # A word of a caption may happen to be some file's id, so an id counts only in its own column.
        has_file_column = len(cells) > max(shape.file_column, 1)
        return any(map(is_audio, cells)) or (has_file_column and finder.names_audio(cells[shape.file_column]))

    rows = delimited.rows(lines, shape.first, shape.separator, shape.quoting, names_file)
    first_rows = list(islice(rows, LINES_SAMPLED))
    sample = [[unguarded(cell.strip()) for cell in cells] for _, cells in first_rows]
    if given and (contradiction := _contradiction(shape, sample, finder)):
        raise UserError(f"{path}: datasource.columns=[{','.join(given)}] does not fit: {contradiction}.")
    shape = replace(shape, names=_standard_names(path, shape, sample, reading))
    check_text_column(path, shape.names, reading)
    if not shape.header:
        columns = "|".join(shape.names)
        separators = SEPARATOR_NAMES.get(shape.separator, shape.separator)
        reading.note(f"no header; columns read as {columns}, between {separators} (datasource.columns overrides)")
    _note_file_column(shape.names[shape.file_column], reading)

    has_raw_text = "raw" in shape.names and not shape.header
    last = len(shape.names) - 1
    for number, cells in chain(first_rows, rows):
        place = f"line {number}"
        file = unguarded(cells[shape.file_column].strip()) if shape.file_column < len(cells) else ""
        if len(cells) > len(shape.names):  # The extra cells belong to the last column, if that holds tags or text.
            too_many = f"{place} has {len(cells)} cells where the table has {last + 1} columns"
            if shape.names[last] in LIST_FIELDS and not reading.options.first_release:
                cells[last:] = [clean(cells[last:])]
            elif shape.names[last] in TEXT_FIELDS and "raw" not in shape.names:
                reading.warn(path, "extra cells", f"{too_many}; the rest is read as part of its {shape.names[last]}")
                cells[last:] = [shape.separator.join(cells[last:])]
            else:
                reading.drop(path, "bad row", f"{too_many}; put quotes round text that holds a {shape.separator!r}")
                if file and (match := finder.match(file)):  # Otherwise the file would be reported as not listed.
                    reading.unread[match.path] = IN_A_BAD_ROW
                continue
        if shape.header and not is_audio(file) and field_name(file) == shape.names[shape.file_column]:
            continue  # The header again, where two tables were concatenated.

        fields = dict(zip_longest(shape.names, map(clean, cells), fillvalue=""))
        fields.pop("", None)  # A column with no name.
        if has_raw_text:
            raw_text = fields.pop("raw", "")
            fields["text"] = fields.get("text") or raw_text
        yield Row(place, file, tidied(fields, reading))


def _contradiction(shape: Shape, rows: list[list[str]], finder: Finder) -> str:
    """How a table's values rule out the column names that the user gave, or an empty string."""
    widths = {len(cells) for cells in rows}
    # Extra cells may be a list of tags or, in a few rows, text with an unquoted comma.
    is_pattern = shape.separator in "|\t" or len(rows) >= MIN_ROWS_FOR_A_PATTERN
    if len(widths) == 1 and max(widths) > len(shape.names) and is_pattern and shape.names[-1] not in LIST_FIELDS:
        return f"every row has {max(widths)} columns. Name each. A column with any other name becomes a tag"
    text_column = next((shape.names.index(name) for name in TEXT_FIELDS if name in shape.names), None)
    texts = [""] * len(rows) if text_column is None else column_of(rows, text_column)
    for index, name in enumerate(shape.names):
        values = column_of(rows, index)
        if index == shape.file_column:
            fits = not rows or any(map(finder.names_audio, values)) or not any(map(finder.names_audio, rows[0]))
        elif name in SPEAKER_FIELDS:
            fits = may_be_speakers(values) and not are_measures(values, texts)
        else:
            fits = name not in TEXT_FIELDS or may_be_text(values)
        if not fits:
            example = next(filter(None, values), "")
            return f"column {index + 1}, named {name}, holds values such as {example!r}. Name the columns in order"
    return ""


def _standard_names(path: str, shape: Shape, rows: list[list[str]], reading: Reading) -> list[str]:
    """The column names with aliases resolved. Refuses a header that has the text and the speaker swapped."""
    columns = {name: column_of(rows, index) for index, name in enumerate(shape.names)}
    text, speaker = (next(filter(columns.get, names), "") for names in (TEXT_FIELDS, SPEAKER_FIELDS))
    if text and speaker and are_swapped(columns[text], columns[speaker]):
        raise UserError(
            f"{path}: the column {speaker} holds sentences, such as {columns[speaker][0]!r}, and the column {text} "
            f"holds names, such as {columns[text][0]!r}. Swap the two names in the header."
        )
    names = list(shape.names)
    for index, name in enumerate(names):  # Cells such as [17, 103] point into another table, and describe nothing.
        cells = list(filter(None, columns[name])) if name in LIST_FIELDS else []
        if any(map(str.isdigit, "".join(cells))) and all(map(NUMBER_LIST.fullmatch, cells)):
            names[index] = f"{name}_ids"
    sample = {name: column_of(rows, index) for index, name in enumerate(names) if index != shape.file_column}
    aliases = reading.aliases(sample)
    return [aliases.get(name, name) for name in names]


def _festival_rows(path: str, lines: list[str], reading: Reading) -> Iterator[TableRow]:
    for number, line in enumerate(lines, 1):
        if prompt := FESTIVAL_PROMPT.fullmatch(line.strip()):
            yield Row(f"line {number}", prompt[1], {"text": clean(re.sub(r"\\(.)", r"\1", prompt[2]))})
        elif line.strip():
            reading.drop(path, "bad row", f'line {number} is not like the others: ( name "text" )')


# Excel workbooks


def _workbook_lines(path: str, reading: Reading) -> list[str]:
    """The first visible sheet that lists files, as tab-separated lines. Line numbers are the sheet's row numbers."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                raise BadText(path, f"it unpacks past the limit of {MAX_BYTES:,} bytes. Save it as CSV UTF-8")
        with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):  # openpyxl warns of unknown styles.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {sheet.title: _sheet_lines(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    except (zipfile.BadZipFile, SyntaxError, LookupError, ValueError, TypeError, EOFError) as error:
        raise BadText(path, f"it is not a whole workbook ({first_line(error)}). Save it again") from error

    def lists_files(title: str) -> bool:
        cells = (cell.strip('"') for line in sheets[title][:LINES_SAMPLED] for cell in line.split("\t"))
        return any(is_audio(cell) or field_name(cell) in FILE_FIELDS for cell in cells)

    filled = [title for title, lines in sheets.items() if any(lines)]
    if not filled:
        return []
    chosen = next(filter(lists_files, filled), filled[0])
    if len(filled) > 1:
        reading.note(f"of the sheets in {path}, only {chosen} is read")
    return sheets[chosen]


def _sheet_lines(sheet: Any) -> list[str]:
    sheet.reset_dimensions()  # Some programs state them wrongly.
    rows = sheet.iter_rows(values_only=True)
    lines = ["\t".join(map(_quoted_cell, row[:MAX_SHEET_COLUMNS])).rstrip("\t") for row in rows]
    tabs = max((line.count("\t") for line in lines), default=0)
    return [line and line + "\t" * (tabs - line.count("\t")) for line in lines]  # Padded, for columns with no name.


def _quoted_cell(value: Any) -> str:
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "" if value is None else re.sub(r"[\t\r\n]", " ", str(value))
    return '"' + text.replace('"', '""') + '"' if text else ""


# JSON and Parquet


def _record_rows(path: str, records: Iterable[PlacedRecord], finder: Finder, reading: Reading) -> list[TableRow]:
    records = iter(records)
    first_records = list(islice(records, LINES_SAMPLED))
    if not first_records:
        return []
    file_cells: dict[str, list[str]] = defaultdict(list)  # These two have the first values of each field.
    sample: dict[str, list[str]] = defaultdict(list)
    for _, record in first_records:
        for columns, values in ((file_cells, _file_cells(record)), (sample, clean_record(record))):
            for name, value in values.items():
                columns[name].append(value)
    file_field = file_column_of(path, file_cells, finder.names_audio)
    _note_file_column(file_field, reading)

    rows = []
    names_by_keys: dict[tuple[str, ...], list[str]] = {}  # Records may have different keys, and so different aliases.
    for place, record in chain(first_records, records):
        fields = clean_record(record)
        keys = tuple(fields)
        if keys not in names_by_keys:
            aliases = reading.aliases({name: sample[name] for name in keys})
            names_by_keys[keys] = [aliases.get(name, name) for name in keys]
        fields = dict(zip(names_by_keys[keys], fields.values(), strict=True))
        rows.append(Row(place, first_value(_file_cells(record), (file_field, *FILE_FIELDS)), tidied(fields, reading)))
    check_text_column(path, list(dict.fromkeys(chain.from_iterable(names_by_keys.values()))), reading)
    return rows


def _file_cells(record: dict[str, Any]) -> dict[str, str]:
    """The values that could name a file. They are not cleaned, since that would change a name with two spaces."""
    cells = {}
    for name, value in record.items():
        if isinstance(value, dict):  # Hugging Face's {"path": ..., "bytes": null}.
            value = value.get("path")
        if isinstance(value, str | int):
            cells[field_name(name)] = str(value).strip()
    return cells


def _parquet_records(path: str) -> Iterator[PlacedRecord]:
    pyarrow = import_pyarrow(path)
    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches()
        for number, record in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield f"row {number}", record
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a valid Parquet file ({first_line(error)}). Write it again.") from error
