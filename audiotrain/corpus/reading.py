"""What every layout's reader works with: the options, and a place to record what goes wrong."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from audiotrain.corpus import textfiles
from audiotrain.corpus.clip import Clip, Problem
from audiotrain.corpus.fields import BadField, clean, clip_from, field_name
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
    options: ReadOptions = field(default_factory=ReadOptions)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def drop(self, path: str, reason: str, detail: str) -> None:
        self.problems.append(Problem(path, reason, detail))

    def warn(self, path: str, reason: str, detail: str) -> None:
        self.problems.append(Problem(path, reason, detail, dropped=False))

    def note(self, line: str) -> None:
        if line not in self.notes:
            self.notes.append(line)

    def text(self, path: str) -> str:
        def guessed(how: str) -> None:
            self.warn(path, "encoding guessed", f"{how}. If that is wrong, set datasource.encoding")

        return textfiles.read_text(path, self.options.encoding, guessed)

    def lines(self, path: str) -> list[str]:
        return textfiles.split_lines(path, self.text(path))

    def records(self, path: str) -> Iterator[tuple[str, dict[str, Any]]]:
        return textfiles.json_records(path, self.text(path), lambda cause: self.drop(path, "bad row", cause))

    def find(self, finder: Finder, name: str, table: str, place: str) -> str | None:
        """The file that `place` in `table` names, or None once the problem is recorded."""
        if not name:
            self.drop(table, "bad row", f"{place} names no audio file")
            return None
        try:
            return finder.find(name)
        except NotFound as missing:
            self.drop(missing.tried, "missing", f"{place} of {table.rpartition('/')[2]} names it; {missing}")
            return None

    def clip(self, path: str, fields: Mapping[str, str], table: str, place: str) -> Clip | None:
        """The clip that a row describes, or None once the problem is recorded."""
        text_field = self.options.text_column and field_name(self.options.text_column)
        try:
            return clip_from(path, fields, text_field)
        except BadField as error:
            self.drop(table, "bad row", f"{place}: {error}")
            return None


def cleaned(record: Mapping[str, Any]) -> dict[str, str]:
    return {field_name(name): clean(value) for name, value in record.items()}
