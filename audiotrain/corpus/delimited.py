"""Splitting the lines of a delimited table into cells, and detecting its separator and columns.

Python's csv module lets one stray quote swallow the lines after it, and transcripts are full of stray quotes.
Here a cell is quoted only if its quotes are well formed, and two lines that each name a file are never joined.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cache

from audiotrain.corpus import fields
from audiotrain.corpus.clip import CAPTION_TAGS
from audiotrain.corpus.fields import FILE_FIELDS, SPEAKER_FIELDS, TEXT_FIELDS, aliases_among, field_name
from audiotrain.corpus.walking import is_audio
from audiotrain.utils.errors import UserError, listing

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


# Detecting the separator and the columns: from the header if there is one, or else from the values

LINES_SAMPLED = 200  # From the top, to find the header or the separator.
ROWS_SAMPLED = 1000  # From the whole table, to name columns by their values.
EXCEL_SEPARATOR_LINE = re.compile(r'"?sep=(.)', re.IGNORECASE)

HEADER_WORDS = {*fields.KNOWN_FIELDS, *CAPTION_TAGS, "artist", "title", "album"}
SURE_HEADER_SCORE = 2  # With two known names a line is a header, even if there is a file called text.wav.
HEADING = re.compile(r"([^\W\d][\w ()/:#-]{0,40})?")
OWNER_GROUPS = ("artist", "album", "speaker")  # In a two-level header, these do not describe the clip itself.
NEVER_FILES = {*TEXT_FIELDS, *SPEAKER_FIELDS, "", "start", "end", "duration", "weight", "bpm", "index", "unnamed_0"}

CHARACTERS_COMPARED = 200
MIN_SIMILARITY = 0.6  # Of a transcript to its normalised form.
MAX_NAME_CHARACTERS = 64
MAX_LANGUAGES = 8
LANGUAGE_CODE = re.compile(r"[A-Za-z]{2,3}([-_][A-Za-z]{2,4})?")
# Only these codes can be told from short names such as Bo and Al.
COMMON_LANGUAGE = re.compile(r"(ar|cs|de|en|es|fr|hi|it|ja|jp|ko|nl|pl|pt|ru|sv|tr|zh)([-_][a-z]{2})?", re.IGNORECASE)

AudioTest = Callable[[str], bool]  # True if a cell looks like the name of an audio file.


class NoFileColumn(UserError):
    """`cells` has a value from each column that could have named a file, for finding a near match."""

    def __init__(self, message: str, cells: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.cells = cells


@dataclass(frozen=True)
class Shape:
    """Everything needed to read a delimited table's rows."""

    separator: str
    names: list[str]
    file_column: int
    first: int  # The index of the first line of data.
    quoting: bool
    header: bool


def shape_of(path: str, lines: list[str], given: Sequence[str] | None, names_audio: AudioTest) -> Shape:
    """Detect the shape of a table. `given` overrides the names of its columns."""
    top = next((index for index, line in enumerate(lines) if line.strip()), None)
    if top is None:
        raise UserError(f"{path} is empty. Fill it in, or remove it to use the audio files alone.")
    separators: Sequence[str] = SEPARATORS
    if stated := EXCEL_SEPARATOR_LINE.match(lines[top]):
        separators = [stated[1]]
        top += 1

    if not given and (shape := _two_level_header(lines, top, separators)):
        return shape
    if header := _find_header(lines, top, separators, names_audio):
        return _shape_from_header(path, lines, *header, given, names_audio)
    return _shape_from_values(path, lines, top, separators, given, names_audio)


def file_column_of(path: str, sample: Mapping[str, Sequence[str]], names_audio: AudioTest) -> str:
    """The name of the column that names the audio. `sample` has some cells of each column."""
    named = next((name for name in FILE_FIELDS if name in sample), None)
    if named not in (None, "id") and any(map(names_audio, sample[named])):  # An id may be only a row number.
        return named

    def score(cells: Sequence[str]) -> int:
        """A number may match a file by chance, so it counts least."""
        return sum(1 + is_audio(cell) + (not cell.isdecimal()) for cell in set(cells) if names_audio(cell))

    scores = {name: score(cells) for name, cells in sample.items() if name not in NEVER_FILES}
    top_score = max(scores.values(), default=0)
    best = [name for name in scores if scores[name] == top_score]
    if named in best:
        return named
    if not top_score:
        message = (
            f"{path}: none of the columns {listing(sample)} names an audio file that lies beside it. "
            "Call the column of files file_name."
        )
        raise NoFileColumn(message, [sample[name][0] for name in scores if sample[name]])
    if any(sample[name] != sample[best[0]] for name in best):
        raise UserError(f"{path}: {' and '.join(best)} could each name the audio. Call the right one file_name.")
    return best[0]


def column_of(rows: list[list[str]], index: int) -> list[str]:
    return [cells[index] if index < len(cells) else "" for cells in rows]


# Tables with a header


def _two_level_header(lines: list[str], top: int, separators: Sequence[str]) -> Shape | None:
    """pandas writes two levels of columns as a line of groups, a line of names, and a line naming the index."""
    if len(lines) < top + 3:
        return None
    for separator in separators:
        groups, names, index = (list(map(field_name, split_cells(line, separator))) for line in lines[top : top + 3])
        has_two_levels = len(groups) == len(names) > 2 and all(groups[1:] + names[1:]) and not groups[0] + names[0]
        if has_two_levels and index[0] and not any(index[1:]):
            joined = ["file"]
            # An artist's name is `artist` and a track's title is `title`, but an album's tags are `album_keywords`.
            for group, name in zip(groups[1:], names[1:], strict=True):
                if group in OWNER_GROUPS:
                    joined.append(group if name in ("name", "title") else f"{group}_{name}")
                else:
                    is_known = name in (*TEXT_FIELDS, *CAPTION_TAGS, "title", "split") or aliases_among((name,))
                    joined.append(name if is_known else f"{group}_{name}")
            return Shape(separator, joined, 0, top + 3, quoting=True, header=True)
    return None


def _find_header(
    lines: list[str], top: int, separators: Sequence[str], names_audio: AudioTest
) -> tuple[int, str] | None:
    """The index and separator of the line most like a header, above the first row of data. Titles may precede it."""
    best = None
    best_score = 0.0
    for index, line in enumerate(lines[top : top + LINES_SAMPLED], top):
        cells_by_separator = {sep: [cell.strip() for cell in split_cells(line, sep)] for sep in separators}
        for separator, cells in cells_by_separator.items():
            score = _header_score(cells)
            if score > best_score and (score >= SURE_HEADER_SCORE or not any(map(names_audio, cells))):
                best = (index, separator)
                best_score = score
        if best and best[0] == index and best_score >= SURE_HEADER_SCORE:
            continue
        # Cells with an audio extension go first, since testing any other cell searches the folder.
        all_cells = [cell for cells in cells_by_separator.values() for cell in cells]
        if any(map(names_audio, sorted(all_cells, key=lambda cell: (not is_audio(cell), len(cell))))):
            break
    return best


def _header_score(cells: list[str]) -> float:
    """A point for each known name, and fractions to break ties."""
    names = set(map(field_name, cells))
    score = len(names & HEADER_WORDS) + len(aliases_among(tuple(sorted(names))))
    if names.isdisjoint(FILE_FIELDS):
        # A row's caption may be one known word, so a header with no file column must look like a header throughout.
        return min(score, 1) / 2 if len(cells) > 1 and all(map(HEADING.fullmatch, cells)) else 0.0
    return score + 0.5 * ("file_name" in names) + 0.25 * (len(cells) > 1)


def _shape_from_header(
    path: str, lines: list[str], header: int, separator: str, given: Sequence[str] | None, names_audio: AudioTest
) -> Shape:
    first = header + 1
    names = [field_name(cell) for cell in given or split_cells(lines[header], separator)]
    for name, times in Counter(names).items():
        if name in HEADER_WORDS and times > 1:
            raise UserError(f"{path}, line {first}: two columns are named {name}. Rename or remove one.")
    # Common Voice never quotes its cells, so a sentence in quotes keeps them there.
    quoting = "client_id" not in names or lines[header].lstrip().startswith('"')

    stride = max((len(lines) - first) // LINES_SAMPLED, 1)
    rows = [split_cells(line, separator, quoting) for line in lines[first::stride]]
    # A spreadsheet makes most rows as wide as the header. Only then are unnamed last columns real columns.
    widths = [len(cells) for cells in rows if any(cells)]
    if max(widths, default=0) != len(names) or widths.count(len(names)) <= len(widths) / 2:
        while names and not names[-1]:
            names.pop()
    sample = {
        name: [unguarded(cells[column].strip()) for cells in rows if column < len(cells)]
        for column, name in enumerate(names)
    }
    return Shape(separator, names, names.index(file_column_of(path, sample, names_audio)), first, quoting, header=True)


# Tables without a header


def _shape_from_values(
    path: str,
    lines: list[str],
    top: int,
    separators: Sequence[str],
    given: Sequence[str] | None,
    names_audio: AudioTest,
) -> Shape:
    separator, file_column = _separator_and_file_column(path, lines, top, separators, names_audio)
    quoting = written_with_quoting(lines, separator, file_column)

    def cells_of(line: str) -> list[str]:
        return [cell.strip() for cell in split_cells(line, separator, quoting)]

    def is_title(line: str) -> bool:
        filled = list(filter(None, cells_of(line)))
        return len(filled) < 2 and not any(map(names_audio, filled))

    first = next((index for index in range(top, len(lines)) if not is_title(lines[index])), top)
    if given:
        names = [field_name(name) for name in given]
        file_field = next((name for name in FILE_FIELDS if name in names), None)
        if not file_field:
            raise UserError(f"{path}: none of the columns {listing(names)} names the audio. Call that one file_name.")
        return Shape(separator, names, names.index(file_field), first, quoting, header=False)

    rows = list(filter(any, map(cells_of, lines[first :: max(1, len(lines) // ROWS_SAMPLED)])))
    # The width is the most columns that a quarter of the rows fill. LJSpeech-style tables often leave the last empty.
    widths = Counter(max(number for number, cell in enumerate(cells, 1) if cell) for cells in rows)
    width = max(*(filled for filled, times in widths.items() if times >= len(rows) / 4), file_column + 1, 2)
    names = _names_from_values([column_of(rows, index) for index in range(width) if index != file_column])
    if not names:
        raise UserError(
            f"{path}, line {first + 1}: there is no header, and the values do not show what the {width} columns are. "
            "Name them in order, such as datasource.columns=[file,speaker,text] or [file,raw,text]. "
            "A column with any other name becomes a tag."
        )
    names.insert(file_column, "file")
    return Shape(separator, names, file_column, first, quoting, header=False)


def _separator_and_file_column(
    path: str, lines: list[str], top: int, separators: Sequence[str], names_audio: AudioTest
) -> tuple[str, int]:
    """The pair under which the most lines name an audio file. A tie goes to the earlier separator and column."""
    sample = [line for line in lines[top : top + LINES_SAMPLED] if line.strip(" \t|;,")]
    votes = Counter(
        (rank, column)
        for rank, separator in enumerate(separators)
        for line in sample
        if separator in line
        for column, cell in enumerate(split_cells(line, separator))
        if names_audio(cell.strip())
    )
    if votes:
        rank, column = max(sorted(votes), key=votes.__getitem__)
        return separators[rank], column
    if sum(separators[0] in line for line in sample) > len(sample) / 2:
        return separators[0], 0  # None of the audio is here, and each row will be reported as missing.
    raise NoFileColumn(
        f"{path}, line {top + 1}: this is neither a header with a file_name column, nor a row such as "
        "file|text that names an audio file. Add a header, or check that the audio lies beside the table.",
        re.split(r"[|\t;,]", lines[top])[:1],
    )


def _names_from_values(columns: list[list[str]]) -> list[str]:
    """Names for the columns other than the file's. The list is empty if their values leave any doubt."""
    wordiest = max(columns, key=lambda values: sum(character.isalpha() for value in values for character in value))
    measures = [index for index, values in enumerate(columns) if fields.are_measures(values, wordiest)]
    if len(measures) > 1 or len(measures) == len(columns):  # Two numbers may be a start and an end.
        return []
    others = [values for index, values in enumerate(columns) if index not in measures]
    names = [_checked_name(name, values) for name, values in zip(_likely_names(others), others, strict=False)]
    if not names or not all(names):
        return []
    for index in measures:
        names.insert(index, "number")
    return names


def _likely_names(columns: list[list[str]]) -> list[str]:
    match columns:
        case [_]:
            return ["text"]
        case [_, mid, _] if all(map(LANGUAGE_CODE.fullmatch, mid)) and len(set(map(str.lower, mid))) <= MAX_LANGUAGES:
            return ["speaker", "language", "text"]  # GPT-SoVITS and Bert-VITS2.
        case [left, middle, right] if _say_the_same(left, middle) and _are_like_names(right):
            return ["raw", "text", "speaker"]
        case [left, right] if _say_the_same(left, right):
            return ["raw", "text"]
        case [left, right]:
            for suggests_speakers in (_are_like_names, lambda values: len(set(values)) <= len(values) / 2):
                if suggests_speakers(left) != suggests_speakers(right):
                    return ["speaker", "text"] if suggests_speakers(left) else ["text", "speaker"]
    return []


def _checked_name(name: str, values: list[str]) -> str:
    """The guessed name, or one that fits the values better. It is empty if the values rule the guess out."""
    if name != "speaker":
        return name if name != "text" or fields.are_text(values) else ""
    if all(value.lower() in fields.SPLITS for value in values):
        return "split"
    for tag, pattern in {"language": COMMON_LANGUAGE, "date": fields.DATE, "style": fields.MOOD}.items():
        if all(map(pattern.fullmatch, values)):
            return tag
    are_row_ids = len(set(values)) == len(values) >= fields.MIN_ROWS_FOR_A_PATTERN and not fields.are_text(values)
    return name if fields.may_be_speakers(values) and not are_row_ids else ""


def _say_the_same(left: list[str], right: list[str]) -> bool:
    """True if two columns are similar in at least half of the rows that fill both."""
    shortened = ([text[:CHARACTERS_COMPARED].lower() for text in pair] for pair in zip(left, right, strict=True))
    similar = [a == b or SequenceMatcher(None, a, b).ratio() > MIN_SIMILARITY for a, b in shortened if a and b]
    return sum(similar) >= len(similar) / 2


def _are_like_names(values: list[str]) -> bool:
    short = all(len(value.split()) <= fields.MAX_NAME_WORDS and len(value) <= MAX_NAME_CHARACTERS for value in values)
    return short and not any(value.endswith(fields.SENTENCE_ENDS) for value in values)
