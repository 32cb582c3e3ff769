"""What every layout's reader works with: the options, and a place to record what goes wrong."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from audiotrain.corpus import aliases, json_files, textfiles
from audiotrain.corpus.clip import Clip, Problem
from audiotrain.corpus.fields import BadField, clip_from, field_name, text_fields_among
from audiotrain.corpus.finder import Finder, NotFound, Way

IN_A_BAD_ROW = "in a bad row"


@dataclass(frozen=True)
class Guesses:
    """`datasource.guess`: which guesses may be made. Each one that is made is said."""

    files: bool = True
    tables: bool = True
    splits: bool = True
    speakers: bool | None = None  # None guesses only where it is plain.


@dataclass(frozen=True)
class ReadOptions:
    """The `datasource` keys that override what is recognised from the files."""

    layout: str | None = None
    columns: Sequence[str] | None = None
    text_column: str | None = None
    encoding: str | None = None
    guess: Guesses = Guesses()
    trim_silence: bool = True
    borrowed: bool = False  # `columns` and `text_column` are those of other data, and hold only where they fit.
    first_rules: bool = False  # Read as the first release did, so that a run which it started keeps its clips.
    language: str | None = None  # The one that is spoken, for choosing among subtitles.
    whole_files: bool = False  # For labelling: timed text cuts no file, and folders may name speakers.


@dataclass
class Reading:
    """One reading of a corpus. It opens text files for a layout, and gathers the problems and notes for the user.

    A `reason` is a short fixed phrase to count by, such as "bad row". A `place` is where in a file, such as "line 3".
    """

    options: ReadOptions = field(default_factory=ReadOptions)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_speech: bool = False
    unread: dict[str, str] = field(default_factory=dict)  # Why each audio file gave no clip, if it gave none.
    folders: set[str] = field(default_factory=set)  # Those that a text was read from.
    working_folder_counts: bool = False  # Whether a path may have started there.
    rows_by_member: dict[str, dict[str, list[dict[str, str]]]] = field(default_factory=dict)  # Of shards, by manifest.
    labelled: dict[str, list[set[str]]] = field(default_factory=dict)  # By path, the audio that `label` heard.
    segment_sidecars: set[str] = field(default_factory=set)  # JSON sidecars whose segments cut their recording.
    _topics_noted: set[str] = field(default_factory=set)

    def scratch(self) -> "Reading":
        """For a reading that the user is not told of."""
        return Reading(self.options, is_speech=self.is_speech)

    def drop(self, path: str, reason: str, detail: str) -> None:
        """Record a problem that costs a clip."""
        self.problems.append(Problem(os.fspath(path), reason, detail))

    def warn(self, path: str, reason: str, detail: str) -> None:
        """Record a problem that costs no clip."""
        self.problems.append(Problem(os.fspath(path), reason, detail, dropped=False))

    def note(self, line: str, topic: str | None = None) -> None:
        """Tell the user of a choice that was made, once however often it is made. A `topic` gets only its first."""
        if (topic or line) not in self._topics_noted:
            self._topics_noted.add(topic or line)
            self.notes.append(line)

    def text(self, path: str) -> str:
        """A file's text, in any usual encoding, and perhaps gzipped."""
        self.folders.add(os.path.dirname(path))
        return textfiles.read_text(path, self.options.encoding, partial(self._warn_of_guess, path))

    def decoded(self, path: str, data: bytes) -> str:
        """As `text`, for the content of a file that lies inside another."""
        return textfiles.text_of(path, data, self.options.encoding, partial(self._warn_of_guess, path))

    def _warn_of_guess(self, path: str, guess: str) -> None:
        self.warn(path, "encoding guessed", f"{guess}. If that is wrong, set datasource.encoding")

    def lines(self, path: str) -> list[str]:
        """A file's lines without their ends, empty ones included."""
        return textfiles.split_lines(path, self.text(path))

    def records(self, path: str) -> Iterator[json_files.PlacedRecord]:
        """The objects of a JSON or JSON Lines file, with their places. Anything else in it is a bad row."""

        def drop_row(cause: str) -> None:
            self.drop(path, "bad row", cause)

        return json_files.json_records(path, self.text(path), drop_row)

    def finder(self, folder: str, all_names: Callable[[], Iterable[str]], from_project_root: bool = False) -> Finder:
        """For a manifest whose paths start at `folder`. `all_names` reads every file name in it."""
        self.folders.add(folder)
        self.working_folder_counts |= from_project_root
        return Finder(folder, from_project_root, None if self.options.first_rules else all_names)

    def find(self, finder: Finder, name: str, table: str, place: str) -> str | None:
        """The file that `place` in `table` names, or None once the problem is recorded."""
        if not name:
            self.drop(table, "bad row", f"{place} names no audio file")
            return None
        row = f"{place} of {os.path.basename(table)}"
        try:
            path, way = finder.match(name)
        except NotFound as error:
            self.drop(error.tried, "missing", f"{row} names it; {error}")
            return None
        if way is Way.IN_PLACE:
            return path
        if not self.options.guess.files:
            self.drop(finder.tried(name), "missing", f"{row} names it; the nearest file is {path}")
            return None
        self.note(
            f"files that are not where a row says are found by name, such as {name} at {path} "
            "(datasource.guess.files=false turns that off)",
            topic="guessed files",
        )
        return path

    def clip(self, path: str, fields: Mapping[str, str], table: str, place: str) -> Clip | None:
        """The clip that a row describes, or None once the problem is recorded."""
        try:
            return self.described(path, fields)
        except BadField as error:
            self.drop(table, "bad row", f"{place}: {error}")
            self.unread[path] = IN_A_BAD_ROW
            return None

    def described(self, path: str, fields: Mapping[str, str]) -> Clip:
        """As `clip`, but it raises `BadField`."""
        return clip_from(path, fields, self.text_field(fields), self.options.first_rules)

    def text_field(self, fields: Mapping[str, str]) -> str:
        """The field that holds a record's text: `datasource.text_column`, or else the best that has a value."""
        chosen = field_name(self.options.text_column or "")
        if chosen and (chosen in fields or not self.options.borrowed):
            return chosen
        return next((name for name in text_fields_among(fields, self.is_speech) if fields[name]), "text")

    def usual_names(self, sample: Mapping[str, Sequence[str]]) -> dict[str, str]:
        """The usual name for each field that goes by another. `sample` holds some values of each field."""
        if self.options.first_rules:
            return {}
        chosen = field_name(self.options.text_column or "")
        renamed = aliases.plausible_aliases(sample, self.is_speech)
        renamed.pop(chosen, None)
        for alias, usual in renamed.items():
            if usual != "text":
                self.note(f"the field {alias} is read as the {usual}")
            elif not chosen:
                self.note(f"the field {alias} is read as the text (datasource.text_column overrides)")
        return renamed

    def with_usual_names(self, fields: dict[str, str]) -> dict[str, str]:
        renamed = self.usual_names({name: [value] for name, value in fields.items()})
        return {renamed.get(name, name): value for name, value in fields.items()} if renamed else fields
