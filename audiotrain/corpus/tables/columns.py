"""Working out a table's separator and what its columns are, from its header or else from its values."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from audiotrain.corpus.aliases import usual_names
from audiotrain.corpus.clip import CAPTION_TAGS
from audiotrain.corpus.fields import FILE_FIELDS, KNOWN_FIELDS, TEXT_FIELDS, field_name
from audiotrain.corpus.tables import headerless
from audiotrain.corpus.tables.debris import unguarded
from audiotrain.corpus.tables.delimited import SEPARATORS, split_cells, written_with_quoting
from audiotrain.corpus.tables.file_column import file_column_of
from audiotrain.corpus.tables.headerless import LINES_SAMPLED, AudioTest
from audiotrain.corpus.walking import is_audio
from audiotrain.utils.errors import UserError, listing

HEADER_WORDS = {*KNOWN_FIELDS, *CAPTION_TAGS, "artist", "title", "album"}
OWNERS = ("artist", "album", "speaker")  # Groups of columns that describe something other than the clip.
SURE_SCORE = 2  # With two known names a line is a header, even if there is a file called text.wav.
HEADING = re.compile(r"([^\W\d][\w ()/:#-]{0,40})?")
EXCEL_SEPARATOR_LINE = re.compile(r'"?sep=(.)', re.IGNORECASE)


@dataclass(frozen=True)
class Shape:
    """All that is needed to read a table's rows."""

    separator: str
    names: list[str]
    file_column: int
    first: int  # The index of the first line of records.
    quoting: bool
    header: bool


def shape_of(path: str, lines: list[str], given: Sequence[str] | None, names_audio: AudioTest) -> Shape:
    """`given` overrides the columns' names. `names_audio` says whether a cell looks like an audio file."""
    top = _first_filled_line(path, lines)
    separators: Sequence[str] = SEPARATORS
    stated = EXCEL_SEPARATOR_LINE.match(lines[top])
    if stated:
        separators = [stated[1]]
        top += 1

    stacked = None if given else _stacked_header(lines, top, separators)
    if stacked:
        return stacked
    header = _find_header(lines, top, separators, names_audio)
    if header is None:
        return _shape_from_values(path, lines, top, separators, given, names_audio)
    index, separator = header
    return _shape_from_header(path, lines, index + 1, separator, given, names_audio)


def _first_filled_line(path: str, lines: list[str]) -> int:
    for index, line in enumerate(lines):
        if line.strip():
            return index
    raise UserError(f"{path} is empty. Fill it in, or remove it to use the audio files alone.")


def _stacked_header(lines: list[str], top: int, separators: Sequence[str]) -> Shape | None:
    """As pandas writes two levels of columns: a line of groups, a line of names, and the name of the rows' ids."""
    if len(lines) < top + 3:
        return None
    for separator in separators:
        groups, names, index = (list(map(field_name, split_cells(line, separator))) for line in lines[top : top + 3])
        has_two_levels = len(groups) == len(names) > 2 and all(groups[1:] + names[1:]) and not groups[0] + names[0]
        if has_two_levels and index[0] and not any(index[1:]):
            joined = map(_joined_name, groups[1:], names[1:])
            return Shape(separator, ["file", *joined], 0, top + 3, quoting=True, header=True)
    return None


def _joined_name(group: str, name: str) -> str:
    """An artist's name is `artist`, and a track's title is `title`. An album's tags are not the track's."""
    if group in OWNERS and name in ("name", "title"):
        return group
    describes_the_clip = name in (*TEXT_FIELDS, *CAPTION_TAGS, "title", "split") or usual_names((name,))
    return name if describes_the_clip and group not in OWNERS else f"{group}_{name}"


def _find_header(
    lines: list[str], top: int, separators: Sequence[str], names_audio: AudioTest
) -> tuple[int, str] | None:
    """The index and separator of the line most like a header, before the first record. Titles may stand above it."""
    best = None
    best_score = 0.0
    for index, line in enumerate(lines[top : top + LINES_SAMPLED], top):
        cells_by_separator = {separator: split_cells(line, separator) for separator in separators}
        for separator, cells in cells_by_separator.items():
            score = _header_score(cells)
            if score > best_score and (score >= SURE_SCORE or not any(names_audio(cell.strip()) for cell in cells)):
                best = (index, separator)
                best_score = score
        if best and best[0] == index and best_score >= SURE_SCORE:
            continue
        # Those with an extension first, since any other is looked for among all the files.
        all_cells = sorted((cell.strip() for cells in cells_by_separator.values() for cell in cells), key=_slowness)
        if any(map(names_audio, all_cells)):
            break
    return best


def _slowness(cell: str) -> tuple[bool, int]:
    return not is_audio(cell), len(cell)


def _header_score(cells: list[str]) -> float:
    """A point for each known name, and fractions to settle ties."""
    names = {field_name(cell) for cell in cells}
    score = float(len(names & HEADER_WORDS) + len(usual_names(tuple(sorted(names)))))
    if names.isdisjoint(FILE_FIELDS):
        # A row's caption may be one known word, so a header with no column of files must look like one throughout.
        is_like_header = len(cells) > 1 and all(HEADING.fullmatch(cell.strip()) for cell in cells)
        return min(score, 1.0) / 2 if is_like_header else 0.0
    if "file_name" in names:
        score += 0.5
    if len(cells) > 1:
        score += 0.25
    return score


def _shape_from_header(
    path: str, lines: list[str], first: int, separator: str, given: Sequence[str] | None, names_audio: AudioTest
) -> Shape:
    header = lines[first - 1]
    names = [field_name(cell) for cell in given or split_cells(header, separator)]
    for name, times in Counter(names).items():
        if name in HEADER_WORDS and times > 1:
            raise UserError(f"{path}, line {first}: two columns are named {name}. Rename or remove one.")
    # Common Voice never quotes, so there a sentence in quotes keeps them.
    quoting = "client_id" not in names or header.lstrip().startswith('"')

    stride = max((len(lines) - first) // LINES_SAMPLED, 1)
    rows = [split_cells(line, separator, quoting) for line in lines[first::stride]]
    if not _fill_every_column(rows, len(names)):
        while names and not names[-1]:
            names.pop()
    sample = {
        name: [unguarded(cells[column].strip()) for cells in rows if column < len(cells)]
        for column, name in enumerate(names)
    }
    file_column = names.index(file_column_of(path, sample, names_audio))
    return Shape(separator, names, file_column, first, quoting, header=True)


def _fill_every_column(rows: list[list[str]], width: int) -> bool:
    """Whether the rows are as wide as the header, as a spreadsheet saves them. Then an unnamed column is a column."""
    widths = [len(cells) for cells in rows if any(cells)]
    return max(widths, default=0) == width and widths.count(width) > len(widths) / 2


def _shape_from_values(
    path: str,
    lines: list[str],
    top: int,
    separators: Sequence[str],
    given: Sequence[str] | None,
    names_audio: AudioTest,
) -> Shape:
    separator, file_column = headerless.separator_and_file_column(path, lines, top, separators, names_audio)
    quoting = written_with_quoting(lines, separator, file_column)

    def cells_of(line: str) -> list[str]:
        return [cell.strip() for cell in split_cells(line, separator, quoting)]

    first = headerless.first_record(lines, top, cells_of, names_audio)
    if given:
        names = [field_name(name) for name in given]
        file_column = _file_column(path, names)
    else:
        names = headerless.column_names(path, lines, first, cells_of, file_column)
    return Shape(separator, names, file_column, first, quoting, header=False)


def _file_column(path: str, names: list[str]) -> int:
    for name in FILE_FIELDS:
        if name in names:
            return names.index(name)
    raise UserError(f"{path}: none of the columns {listing(names)} names the audio. Call that one file_name.")
