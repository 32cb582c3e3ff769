"""Telling from its values alone how a table with no header is laid out. `top` is the index of its first line."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher

from audiotrain.corpus import roles
from audiotrain.corpus.fields import SPLITS
from audiotrain.corpus.tables.delimited import split_cells
from audiotrain.utils.errors import UserError

LINES_SAMPLED = 200  # From the top, for the header or the separator.
ROWS_SAMPLED = 1000  # From all over, for the columns.
CHARACTERS_COMPARED = 200
MIN_SIMILARITY = 0.6  # Of a transcript to its normalised form.
MAX_NAME_CHARACTERS = 64
LANGUAGE_CODE = re.compile(r"[A-Za-z]{2,3}([-_][A-Za-z]{2,4})?")
MAX_LANGUAGES = 8
# Only these are told from short names such as Bo and Al.
COMMON_LANGUAGE = re.compile(r"(ar|cs|de|en|es|fr|hi|it|ja|jp|ko|nl|pl|pt|ru|sv|tr|zh)([-_][a-z]{2})?", re.IGNORECASE)

AudioTest = Callable[[str], bool]  # Whether a cell looks like an audio file.
Splitter = Callable[[str], list[str]]  # From a line to its cells.


class NoFileColumn(UserError):
    """`cells` holds a value of each column that could have named a file, for finding a near match."""

    def __init__(self, message: str, cells: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.cells = cells


def separator_and_file_column(
    path: str, lines: list[str], top: int, separators: Sequence[str], names_audio: AudioTest
) -> tuple[str, int]:
    """The pair under which the most lines name an audio file."""
    sample = [line for line in lines[top : top + LINES_SAMPLED] if line.strip(" \t|;,")]
    votes = {separator: _audio_files_by_column(sample, separator, names_audio) for separator in separators}
    separator = max(separators, key=lambda separator: max(votes[separator].values(), default=0))
    by_column = votes[separator]
    if by_column:
        leftmost_best = max(sorted(by_column), key=lambda column: by_column[column])
        return separator, leftmost_best
    if sum(separator in line for line in sample) > len(sample) / 2:
        return separator, 0  # No audio is here, and each row will be reported as missing.
    raise NoFileColumn(
        f"{path}, line {top + 1}: this is neither a header with a file_name column, nor a row such as "
        "file|text that names an audio file. Add a header, or check that the audio lies beside the table.",
        re.split(r"[|\t;,]", lines[top])[:1],
    )


def first_record(lines: list[str], top: int, cells_of: Splitter, names_audio: AudioTest) -> int:
    """The index of the first line that is not a title: one with two filled cells, or with an audio file."""
    for index in range(top, len(lines)):
        filled_cells = [cell for cell in cells_of(lines[index]) if cell]
        if len(filled_cells) >= 2 or any(names_audio(cell) for cell in filled_cells):
            return index
    return top


def column_names(path: str, lines: list[str], top: int, cells_of: Splitter, file_column: int) -> list[str]:
    """Such as file, speaker and text. Where the values leave it open, the user is asked to name them."""
    stride = max(1, len(lines) // ROWS_SAMPLED)
    sample = [cells_of(line) for line in lines[top::stride]]
    rows = [cells for cells in sample if any(cells)]
    width = max(_usual_width(rows), file_column + 1, 2)
    other_columns = [column_of(rows, index) for index in range(width) if index != file_column]
    names = _checked_roles(other_columns)
    if not names:
        raise UserError(
            f"{path}, line {top + 1}: there is no header, and the values do not show what the {width} columns are. "
            "Name them in order, such as datasource.columns=[file,speaker,text] or [file,raw,text]. "
            "A column with any other name becomes a tag."
        )
    names.insert(file_column, "file")
    return names


def _audio_files_by_column(lines: list[str], separator: str, names_audio: AudioTest) -> Counter[int]:
    counts: Counter[int] = Counter()
    for line in lines:
        if separator not in line:
            continue
        for column, cell in enumerate(split_cells(line, separator)):
            if names_audio(cell.strip()):
                counts[column] += 1
    return counts


def _usual_width(rows: list[list[str]]) -> int:
    """The most columns that a quarter of the rows fill. LJSpeech-style tables often fill the last for only some."""
    widths = Counter(_filled_width(cells) for cells in rows)
    usual_widths = [width for width, times in widths.items() if times >= len(rows) / 4]
    return max(usual_widths, default=0)


def _filled_width(cells: list[str]) -> int:
    return max(position for position, cell in enumerate(cells, 1) if cell)


def column_of(rows: list[list[str]], index: int) -> list[str]:
    return [cells[index] if index < len(cells) else "" for cells in rows]


def _checked_roles(columns: list[list[str]]) -> list[str]:
    """As `_roles`, with each guess checked against its column's values."""
    longest = max(columns, key=lambda values: sum(character.isalpha() for value in values for character in value))
    measures = [index for index, values in enumerate(columns) if roles.are_measures(values, longest)]
    if len(measures) > 1 or len(measures) == len(columns):  # Two numbers may be a start and an end.
        return []
    others = [values for index, values in enumerate(columns) if index not in measures]
    names = [_checked_role(name, values) for name, values in zip(_roles(others), others, strict=False)]
    if not names or not all(names):
        return []
    for index in measures:
        names.insert(index, "number")
    return names


def _checked_role(name: str, values: list[str]) -> str:
    """The guessed name of a column, or a name that fits its values better, or nothing if its values rule that out."""
    if name == "text" and not roles.are_text(values):
        return ""
    if name != "speaker":
        return name
    if all(value.lower() in SPLITS for value in values):
        return "split"
    for tag, pattern in {"language": COMMON_LANGUAGE, "date": roles.DATE, "style": roles.MOOD}.items():
        if all(map(pattern.fullmatch, values)):
            return tag
    are_ids = roles.never_repeat(values) and not roles.are_text(values)
    return name if roles.may_be_speakers(values) and not are_ids else ""


def _roles(columns: list[list[str]]) -> list[str]:
    """Names for the columns beside the file's, or none if their values leave it open."""
    if len(columns) == 1:
        return ["text"]
    if len(columns) == 3 and _are_languages(columns[1]):  # GPT-SoVITS and Bert-VITS2.
        return ["speaker", "language", "text"]
    if len(columns) == 3 and _say_the_same(*columns[:2]) and _are_like_names(columns[2]):
        return ["raw", "text", "speaker"]
    if len(columns) != 2:
        return []
    left, right = columns
    if _say_the_same(left, right):
        return ["raw", "text"]
    for suggests_speakers in (_are_like_names, _are_repeated):
        left_is_speaker = suggests_speakers(left)
        if left_is_speaker != suggests_speakers(right):
            return ["speaker", "text"] if left_is_speaker else ["text", "speaker"]
    return []


def _say_the_same(left: list[str], right: list[str]) -> bool:
    """Whether two columns are alike in at least half of the rows that fill both."""
    pairs = [pair for pair in zip(left, right, strict=True) if all(pair)]
    alike = sum(_are_alike(*pair) for pair in pairs)
    return alike >= len(pairs) / 2


def _are_alike(left: str, right: str) -> bool:
    left = left[:CHARACTERS_COMPARED].lower()
    right = right[:CHARACTERS_COMPARED].lower()
    return left == right or SequenceMatcher(None, left, right).ratio() > MIN_SIMILARITY


def _are_like_names(values: list[str]) -> bool:
    for value in values:
        is_long = len(value.split()) > roles.MAX_NAME_WORDS or len(value) > MAX_NAME_CHARACTERS
        if is_long or value.endswith(roles.SENTENCE_ENDS):
            return False
    return True


def _are_languages(values: list[str]) -> bool:
    return all(LANGUAGE_CODE.fullmatch(value) for value in values) and len(set(map(str.lower, values))) <= MAX_LANGUAGES


def _are_repeated(values: list[str]) -> bool:
    return len(set(values)) <= len(values) / 2
