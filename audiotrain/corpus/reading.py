"""What every layout's reader works with: the options, and a place to record what goes wrong."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from audiotrain.corpus import json_files, textfiles
from audiotrain.corpus.clip import Clip, Problem
from audiotrain.corpus.fields import BadField, clip_from, field_name
from audiotrain.corpus.finder import Finder, NotFound


@dataclass(frozen=True)
class ReadOptions:
    """The `datasource` keys that override what is recognised from the files."""

    layout: str | None = None
    columns: Sequence[str] | None = None
    text_column: str | None = None
    encoding: str | None = None


@dataclass
class Reading:
    """One reading of a corpus. It opens text files for a layout, and gathers the problems and notes for the user.

    A `reason` is a short fixed phrase to count by, such as "bad row". A `place` is where in a file, such as "line 3".
    """

    options: ReadOptions = field(default_factory=ReadOptions)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def drop(self, path: str, reason: str, detail: str) -> None:
        """Record a problem that costs a clip."""
        self.problems.append(Problem(os.fspath(path), reason, detail))

    def warn(self, path: str, reason: str, detail: str) -> None:
        """Record a problem that costs no clip."""
        self.problems.append(Problem(os.fspath(path), reason, detail, dropped=False))

    def note(self, line: str) -> None:
        """Tell the user of a choice that was made, once however often it is made."""
        if line not in self.notes:
            self.notes.append(line)

    def text(self, path: str) -> str:
        """A file's text, in any usual encoding, and perhaps gzipped."""

        def warn_of_guess(guess: str) -> None:
            self.warn(path, "encoding guessed", f"{guess}. If that is wrong, set datasource.encoding")

        return textfiles.read_text(path, self.options.encoding, warn_of_guess)

    def lines(self, path: str) -> list[str]:
        """A file's lines without their ends, empty ones included."""
        return textfiles.split_lines(path, self.text(path))

    def records(self, path: str) -> Iterator[json_files.PlacedRecord]:
        """The objects of a JSON or JSON Lines file, with their places. Anything else in it is a bad row."""

        def drop_row(cause: str) -> None:
            self.drop(path, "bad row", cause)

        return json_files.json_records(path, self.text(path), drop_row)

    def find(self, finder: Finder, name: str, table: str, place: str) -> str | None:
        """The file that `place` in `table` names, or None once the problem is recorded."""
        if not name:
            self.drop(table, "bad row", f"{place} names no audio file")
            return None
        try:
            return finder.find(name)
        except NotFound as error:
            self.drop(error.tried, "missing", f"{place} of {os.path.basename(table)} names it; {error}")
            return None

    def clip(self, path: str, fields: Mapping[str, str], table: str, place: str) -> Clip | None:
        """The clip that a row describes, or None once the problem is recorded."""
        text_column = self.options.text_column
        text_field = field_name(text_column) if text_column else None
        try:
            return clip_from(path, fields, text_field)
        except BadField as error:
            self.drop(table, "bad row", f"{place}: {error}")
            return None
