"""Working out a table's separator and what its columns are, from its header or else from its values."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from audiotrain.corpus.clip import CAPTION_TAGS
from audiotrain.corpus.delimited import SEPARATORS, cut, written_with_quoting
from audiotrain.corpus.fields import FILE_FIELDS, KNOWN_FIELDS, field_name
from audiotrain.errors import UserError, listing

LINES_SAMPLED = 200
HEADER_WORDS = {*KNOWN_FIELDS, *CAPTION_TAGS, "artist", "title", "album"}
SET_COLUMNS = "Name them in order, such as datasource.columns=[file,speaker,text] or [file,raw,text]"


@dataclass(frozen=True)
class Shape:
    separator: str
    names: list[str]
    file_column: int
    first: int  # The index of the first line of records.
    quoting: bool
    header: bool


def shape_of(path: str, lines: list[str], given: Sequence[str] | None, names_audio: Callable[[str], bool]) -> Shape:
    """`given` overrides the columns' names. `names_audio` says whether a cell looks like an audio file."""
    top = next((at for at, line in enumerate(lines) if line.strip()), None)
    if top is None:
        raise UserError(f"{path} is empty. Fill it in, or remove it to use the audio files alone.")
    separators: Sequence[str] = SEPARATORS
    if stated := re.match(r'"?sep=(.)', lines[top], re.IGNORECASE):
        separators, top = [stated[1]], top + 1
    if found := _header(lines, top, separators, names_audio):
        at, separator = found
        names = [field_name(cell) for cell in given or cut(lines[at], separator)]
        while not names[-1]:
            names.pop()
        twice = [name for name, times in Counter(names).items() if name in HEADER_WORDS and times > 1]
        if twice:
            raise UserError(f"{path}, line {at + 1}: two columns are named {twice[0]}. Rename or remove one.")
        # Common Voice never quotes, so there a sentence in quotes keeps them.
        quoting = "client_id" not in names or lines[at].lstrip().startswith('"')
        return Shape(separator, names, _file_column(path, names), at + 1, quoting, header=True)
    return _from_values(path, lines, top, separators, given, names_audio)


def _header(
    lines: list[str], top: int, separators: Sequence[str], names_audio: Callable[[str], bool]
) -> tuple[int, str] | None:
    """The line most like a header among those before the first record. Titles may stand above it."""
    best, most = None, 0.0
    for at in range(top, min(top + LINES_SAMPLED, len(lines))):
        splits = {separator: cut(lines[at], separator) for separator in separators}
        if any(names_audio(cell.strip()) for cells in splits.values() for cell in cells[:1]):
            break
        for separator, cells in splits.items():
            names = {field_name(cell) for cell in cells}
            known = len(names & HEADER_WORDS) + 0.5 * ("file_name" in names) + 0.25 * (len(cells) > 1)
            if names.intersection(FILE_FIELDS) and known > most and not any(map(names_audio, cells)):
                best, most = (at, separator), known
    return best


def _file_column(path: str, names: list[str]) -> int:
    for name in FILE_FIELDS:
        if name in names:
            return names.index(name)
    raise UserError(f"{path}: none of the columns {listing(names)} names the audio. Call that one file_name.")


def _from_values(
    path: str,
    lines: list[str],
    top: int,
    separators: Sequence[str],
    given: Sequence[str] | None,
    names_audio: Callable[[str], bool],
) -> Shape:
    sample = [line for line in lines[top : top + LINES_SAMPLED] if line.strip(" \t|;,")]

    def audio_by_column(separator: str) -> Counter[int]:
        split = (cut(line, separator) for line in sample if separator in line)
        return Counter(at for cells in split for at, cell in enumerate(cells) if names_audio(cell.strip()))

    votes = {separator: audio_by_column(separator) for separator in separators}
    separator = max(separators, key=lambda mark: max(votes[mark].values(), default=0))
    if votes[separator]:
        column = max(sorted(votes[separator]), key=votes[separator].__getitem__)
    elif sum(separator in line for line in sample) > len(sample) / 2:
        column = 0  # No audio is here, and each row will be reported as missing.
    else:
        raise UserError(
            f"{path}, line {top + 1}: this is neither a header with a file_name column, nor a row such as "
            "file|text that names an audio file. Add a header, or check that the audio lies beside the table."
        )
    quoting = written_with_quoting(lines, separator, column)

    def cells_of(line: str) -> list[str]:
        return [cell.strip() for cell in cut(line, separator, quoting)]

    def is_title(cells: list[str]) -> bool:
        return sum(map(bool, cells)) < 2 and not any(map(names_audio, cells))

    top = next((at for at in range(top, len(lines)) if not is_title(cells_of(lines[at]))), top)
    if given:
        names = [field_name(name) for name in given]
        return Shape(separator, names, _file_column(path, names), top, quoting, header=False)
    spread = lines[top :: max(1, len(lines) // (5 * LINES_SAMPLED))]
    table = [cells for cells in map(cells_of, spread) if any(cells)]
    widths = Counter(max(at for at, cell in enumerate(cells) if cell) + 1 for cells in table)
    # LJSpeech-style tables often fill the last column for only some rows.
    width = max(column + 1, 2, *(width for width, times in widths.items() if times >= len(table) / 4))
    others = [[cells[at] if at < len(cells) else "" for cells in table] for at in range(width) if at != column]
    names = _roles(others)
    if not names:
        raise UserError(
            f"{path}, line {top + 1}: there is no header, and the values do not show what the "
            f"{width} columns are. {SET_COLUMNS}."
        )
    names.insert(column, "file")
    return Shape(separator, names, column, top, quoting, header=False)


def _roles(columns: list[list[str]]) -> list[str]:
    """Names for the columns beside the file's, or none if their values leave it open."""
    if len(columns) != 2:
        return ["text"] if len(columns) == 1 else []
    pairs = [(a[:200].lower(), b[:200].lower()) for a, b in zip(*columns, strict=True) if a and b]
    if not pairs or sum(a == b or SequenceMatcher(None, a, b).ratio() > 0.6 for a, b in pairs) >= len(pairs) / 2:
        return ["raw", "text"]
    short = [all(len(v.split()) <= 3 and len(v) <= 64 and v[-1:] not in set(".!?。！？।") for v in c) for c in columns]
    repeated = [len(set(column)) <= len(column) / 2 for column in columns]
    speaker = repeated if short[0] == short[1] else short
    if sum(speaker) != 1:
        return []
    return ["speaker", "text"] if speaker[0] else ["text", "speaker"]
