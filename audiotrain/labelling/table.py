"""The table that `label` writes, which is also the user's to correct.

A record beside it holds the rows as they were written. A row that differs from all of those is the user's, and one
that is gone was removed by them. Labelling again leaves both as they are.
"""

import csv
import io
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from audiotrain import console
from audiotrain.cache_store import locked
from audiotrain.corpus.clip import LABELLED_BY, Clip
from audiotrain.corpus.facts import stamp_of
from audiotrain.corpus.fields import BadField, clean, parse_number
from audiotrain.corpus.finder import Finder
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.tables.debris import guarded
from audiotrain.corpus.tables.rows import read_rows
from audiotrain.errors import UserError, first_line, listing
from audiotrain.files import write_text
from audiotrain.files.ours import LABELS_RECORD, LABELS_TABLE
from audiotrain.labelling.rows import Row
from audiotrain.schemas import Schema

FILE = "file_name"
ALWAYS_WRITTEN = (FILE, "text", "flag")
NOT_CORRECTIONS = ("confidence", LABELLED_BY)
OVERLAP_SECONDS = 0.25  # Neighbours may share a little silence.
MAX_FOLDERS_UP = 2  # A recording that lies further away is unlikely to be moved along with the table.

Fields = dict[str, str]


class _Record(Schema):
    written: list[Fields]  # The rows that the table may hold as they were made.
    expected: list[Fields]  # Those that it surely held.
    removed: list[Fields]
    digests: dict[str, str]  # Of each file's content, by its name in the table.


class Merge(NamedTuple):
    rows: list[Fields]  # All that the table now holds.
    corrected: int
    removed: int


class LabelTable:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / LABELS_TABLE
        self._record_path = folder / LABELS_RECORD

    def claim(self, task: str) -> None:
        """Mark the folder as one of labels, and refuse at once a table that could not be kept."""
        rows = self._read_table()
        is_speech = any(row.get("confidence") for row in rows)
        is_music = any(row.get("lufs") for row in rows)
        if is_speech != is_music and is_speech != (task == "speech"):
            raise UserError(f"{self.path} does not hold labels of {task}. Choose another folder, or another --task.")
        if not self._record_path.exists():
            if rows:
                console.note(
                    f"{self._record_path} is gone, so every row of the table is kept as if you had corrected it."
                )
            self._write_record(_Record(written=[], expected=[], removed=[], digests={}))
        self._read_record()

    def update(self, recordings: Sequence[Clip], rows: Sequence[Row]) -> Merge:
        """Put in the new rows of these recordings. Those of any other stay."""
        with locked(self.folder, quietly=True):
            return self._update(recordings, rows)

    def rows(self) -> list[Fields]:
        return self._read_table()

    def corrections_among(self, rows: Iterable[Fields]) -> list[bool]:
        """For each row, whether it differs from all that were written."""
        as_written = set(map(_meaning, self._read_record().written))
        return [_meaning(row) not in as_written for row in rows]

    def save(self, rows: list[Fields], as_read: bytes) -> bytes | None:
        """Replace a table whose `stamp_of` is still `as_read`, and return its new stamp. Leave any other alone."""
        with locked(self.folder, quietly=True):
            if stamp_of(self.path) != as_read:
                return None
            self._write_table(rows)
            return stamp_of(self.path)

    def _update(self, recordings: Sequence[Clip], rows: Sequence[Row]) -> Merge:
        record = self._read_record()
        existing = self._read_table()  # Only now, since it may have been edited while the labels were made.
        names = {recording.path: self._name_of(recording.path) for recording in recordings}
        digests = {names[recording.path]: recording.digest.hex() for recording in recordings}
        self._follow_moves([*existing, *record.written, *record.expected, *record.removed], record.digests, digests)

        as_written = set(map(_meaning, record.written))
        corrected = [row for row in existing if _meaning(row) not in as_written]
        untouched = [row for row in existing if _meaning(row) in as_written and row[FILE] not in digests]
        # Without the whole table, the user wants to start again.
        removed = record.removed + _apart_from(record.expected, existing) if self.path.exists() else []
        made = [{FILE: names[row.recording.path]} | row.fields for row in rows]
        ours = untouched + _apart_from(made, corrected + removed)

        merged = sorted(ours + corrected, key=lambda row: (row[FILE], span_of(row)))
        changed = {name for name, digest in digests.items() if record.digests.get(name, digest) != digest}
        self._note_doubts(merged, corrected, changed)
        digests = record.digests | digests
        # A kill between these writes must make no row look corrected or removed, whichever table is there.
        self._write_record(_Record(written=record.written + ours, expected=[], removed=removed, digests=digests))
        self._write_table(merged)
        self._write_record(_Record(written=ours, expected=merged, removed=removed, digests=digests))
        return Merge(merged, len(corrected), len(removed))

    def _note_doubts(self, rows: list[Fields], corrected: list[Fields], changed: set[str]) -> None:
        for name in sorted(changed):
            starts = [row["start"] for row in corrected if row[FILE] == name and row.get("start")]
            if starts:
                console.note(
                    f"{name} has changed since it was labelled. If its timing has, mend your corrected rows, "
                    f"which start at {listing(starts)} s. Or delete the table, to start again."
                )
        gone = [name for name in dict.fromkeys(row[FILE] for row in rows) if not (self.folder / name).exists()]
        if gone:
            console.note(f"the table keeps rows for recordings that are not there: {listing(gone)}.")

    def _name_of(self, path: str) -> str:
        with suppress(ValueError):  # It is on another drive.
            relative = Path(os.path.relpath(path, self.folder))
            is_plain = self.folder.resolve() == self.folder  # Behind a link, .. leads elsewhere.
            if is_plain and relative.parts.count(os.pardir) <= MAX_FOLDERS_UP:
                return relative.as_posix()
        return path

    def _follow_moves(self, rows: Iterable[Fields], old: dict[str, str], new: dict[str, str]) -> None:
        """Rename the files that are now known by another name, in place."""
        name_of_digest = {digest: name for name, digest in new.items()}
        renamed = {}
        for name, digest in old.items():
            new_name = name_of_digest.get(digest)
            if new_name and name not in new and _is_gone_or_same(self.folder / name, self.folder / new_name):
                renamed[name] = new_name
        for row in rows:
            row[FILE] = renamed.get(row[FILE], row[FILE])

    def _read_table(self) -> list[Fields]:
        if not self.path.exists() or not self.path.stat().st_size:
            return []
        reading = Reading()
        rows = list(read_rows(str(self.path), Finder(str(self.folder)), reading))
        faults = [problem.detail for problem in reading.problems if problem.dropped]
        for place, _, fields in rows:
            try:
                span_of(fields)
            except BadField as error:
                faults.append(f"{place}: {error}")
        if faults:
            raise UserError(f"{self.path}, {faults[0]}. Mend that row, so that it is not lost. Nothing was changed.")
        return [fields | {FILE: file.replace("\\", "/")} for _, file, fields in rows]

    def _write_table(self, rows: list[Fields]) -> None:
        write_text(self.path, _as_csv(rows))

    def _read_record(self) -> _Record:
        try:
            return _Record.model_validate_json(self._record_path.read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(
                f"{self._record_path} is damaged ({first_line(error)}), so your corrections cannot be told from the "
                "model's rows. The table still trains. To label again, choose a new folder."
            ) from error

    def _write_record(self, record: _Record) -> None:
        write_text(self._record_path, json.dumps(record.model_dump()))


def _as_csv(rows: list[Fields]) -> str:
    names = dict.fromkeys([FILE, *(name for row in rows for name in row), *ALWAYS_WRITTEN])
    columns = [name for name in names if name in ALWAYS_WRITTEN or any(row.get(name) for row in rows)]
    lines = io.StringIO()
    writer = csv.writer(lines, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([guarded(row.get(name, "")) for name in columns] for row in rows)
    text = lines.getvalue()
    return text if text.isascii() else "\ufeff" + text  # Excel needs the mark to read UTF-8.


def _is_gone_or_same(old: Path, new: Path) -> bool:
    return not old.exists() or old.samefile(new)


def _meaning(row: Fields) -> frozenset[tuple[str, str | float]]:
    """What stays the same when a spreadsheet only opens a row and saves it."""
    return frozenset((name, _value(value)) for name, value in row.items() if value and name not in NOT_CORRECTIONS)


def _value(cell: str) -> str | float:
    try:
        return round(float(cell.replace(",", ".")), 2) if any(map(str.isdigit, cell)) else clean(cell)
    except ValueError:
        return clean(cell)


def span_of(row: Fields) -> tuple[float, float]:
    start = parse_number("start", row.get("start") or "0")
    end = parse_number("end", row["end"]) if row.get("end") else float("inf")
    return start, end


def _apart_from(rows: Iterable[Fields], others: Iterable[Fields]) -> list[Fields]:
    """The rows that share no audio with any of the others."""
    taken = defaultdict(list)
    for other in others:
        taken[other[FILE]].append(span_of(other))

    def is_apart(row: Fields) -> bool:
        start, end = span_of(row)
        return all(min(end, stop) - max(start, first) <= OVERLAP_SECONDS for first, stop in taken[row[FILE]])

    return list(filter(is_apart, rows))
