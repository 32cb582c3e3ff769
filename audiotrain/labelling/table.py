"""The table that `label` writes, which is also the user's to correct. This module imports no torch.

A record beside it holds the rows as they were written. A row that differs from all of those is the user's, and one
that is gone was removed by them. Labelling again keeps both kinds of change, and moves them along with their audio.
"""

import base64
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.signal import correlate

from audiotrain import audio
from audiotrain.corpus.audio_info import audio_info_of, stamp_of
from audiotrain.corpus.audit import Limits, audit
from audiotrain.corpus.clip import LABELLED_BY, Clip
from audiotrain.corpus.fields import BadField, clean, parse_number
from audiotrain.corpus.label_record import Fields, LabelRecord, identities_of, read_record, sound_of
from audiotrain.labelling.base import Row, Speaker, keep_speaker_names, once_each
from audiotrain.labelling.csv_file import FILE, Sheet, names_a_file
from audiotrain.utils import console
from audiotrain.utils.cache_store import cache_folder, locked
from audiotrain.utils.errors import UserError, listing
from audiotrain.utils.files import append_text, write_text
from audiotrain.utils.ours import LABELS_RECORD, LABELS_TABLE

NOT_CORRECTIONS = ("confidence", LABELLED_BY)
OVERLAP_SECONDS = 0.25  # Neighbours may share a little silence.
MAX_FOLDERS_UP = 2  # A recording that lies further away is unlikely to be moved along with the table.
UNPLACED_FILE = "unplaced_corrections.log"

Place = tuple[str, float, float]  # A row's file, start and end.


class Merge(NamedTuple):
    rows: list[Fields]  # All that the table now holds.
    corrected: int
    removed: int


class LabelTable:
    def __init__(self, folder: Path, cache: Path | None = None) -> None:
        self.folder = Path(os.path.abspath(folder))
        self.path = self.folder / LABELS_TABLE
        self._record_path = self.folder / LABELS_RECORD
        self._cache = cache or cache_folder()

    def claim(self, task: str | None = None) -> None:
        """Mark the folder as one of labels, and refuse at once a table that could not be kept."""
        rows = self.rows()
        is_speech = any(row.get("confidence") for row in rows)
        is_music = any(row.get("lufs") for row in rows)
        if task and is_speech != is_music and is_speech != (task == "speech"):
            raise UserError(f"{self.path} does not hold labels of {task}. Choose another folder, or another --task.")
        if not self._record_path.exists():
            if rows:
                console.warn(
                    f"{self._record_path} is gone, so every row of the table is kept as if you had corrected it."
                )
            self._write_record(LabelRecord())
        read_record(self.folder)

    def is_up_to_date(self, recordings: Sequence[Clip]) -> bool:
        """Whether all these audited recordings were labelled as they are, and no labelled one has gone or come back."""
        if not (self.path.exists() and self._record_path.exists()):
            return False
        record = read_record(self.folder)
        names = {os.path.abspath(self.folder / name): name for name in record.digests}
        for path, identities in self._identities(recordings).items():
            if identities.isdisjoint(record.identities(names.get(path, ""))):
                return False
        return self._gone(record.expected, record) == {row[FILE] for row in record.absent}

    def changed_recordings(self) -> set[str]:
        """The names of the recordings whose samples are not those that were labelled."""
        record = read_record(self.folder)
        names = {os.path.abspath(self.folder / name): name for name in record.digests}
        recordings, _ = audit([Clip(path) for path in names], Limits(), self._cache)
        found = self._identities(recordings)
        return {names[path] for path in found if found[path].isdisjoint(record.identities(names[path]))}

    def update(self, recordings: Sequence[Clip], rows: Sequence[Row]) -> Merge:
        """Put in the new rows of these recordings. Those of any other recording stay, as long as it exists."""
        with locked(self.folder, quietly=True):
            return self._update(recordings, rows)

    def rows(self) -> list[Fields]:
        """Every row, for `save`. Some may be empty: see `names_a_file`."""
        return self._read_sheet().rows

    def corrections_among(self, rows: Iterable[Fields]) -> list[bool]:
        """For each row, whether it differs from all that were written."""
        as_written = set(map(_meaning, read_record(self.folder).written))
        return [_meaning(row) not in as_written for row in rows]

    def save(self, rows: list[Fields], as_read: bytes) -> bytes | None:
        """Replace a table whose `stamp_of` is still `as_read`, and return its new stamp. Leave any other alone."""
        with locked(self.folder, quietly=True):
            if stamp_of(self.path) != as_read:
                return None
            Sheet(self.path).write(rows)
            return stamp_of(self.path)

    def _update(self, recordings: Sequence[Clip], rows: Sequence[Row]) -> Merge:
        sheet = self._read_sheet()  # Only now, since it may have been edited while the labels were made.
        record = read_record(self.folder)
        if not self.path.exists():  # The user wants to start again.
            record = LabelRecord()
        names = {recording.path: self._name_of(recording.path) for recording in recordings}
        identities = {names[path]: found for path, found in self._identities(recordings).items()}
        existing = list(filter(names_a_file, sheet.rows))
        in_table = {row[FILE] for row in existing}
        existing += [row for row in record.absent if row[FILE] not in in_table]
        self._follow_moves(existing, record, identities)

        as_written = set(map(_meaning, record.written))
        corrected = [row for row in existing if _meaning(row) not in as_written]
        untouched = [row for row in existing if _meaning(row) in as_written and row[FILE] not in identities]
        removed = record.removed + _apart_from(record.expected, existing)
        made = [{FILE: names[row.recording.path]} | row.fields for row in rows]
        final = self._record_with(record, recordings)
        changed = {
            name for name in identities.keys() & record.digests if identities[name].isdisjoint(record.identities(name))
        }
        corrected, unplaced = _follow_edits(corrected, made, changed, record, final)
        removed, forgotten = _follow_edits(removed, made, changed, record, final)
        self._report_unplaced(unplaced, forgotten)

        unmoved = [row for row in existing if _meaning(row) in as_written and row[FILE] not in changed]
        unnamed = [new for new, row in zip(made, rows, strict=True) if "speaker" in new and _is_unnamed(row)]
        keep_speaker_names(unnamed, _shared_seconds(unnamed, unmoved + corrected + removed))
        if not any(row.get("speaker") for row in existing):
            _name_speakers(corrected, made)
        earlier = {_place(row): row for row in existing if _meaning(row) in as_written}
        ours = untouched + [_updated(earlier, row) for row in _apart_from(made, corrected + removed)]
        merged = ours + corrected
        gone = self._gone(merged, final)
        present = _in_order([row for row in merged if row[FILE] not in gone], sheet.rows)
        final.written, final.expected, final.removed = ours, merged, removed
        final.absent = [row for row in merged if row[FILE] in gone]
        self._note_missing(present, gone & in_table)

        # A kill between these writes must make no row look corrected or removed, whichever table is there. An edited
        # recording still counts as edited, and loses its old envelope so that no row is moved twice.
        record.written, record.expected, record.removed = record.written + ours, [], removed
        record.absent = [row for row in existing if row[FILE] in gone or row[FILE] not in in_table]
        record.envelopes = {name: envelope for name, envelope in record.envelopes.items() if name not in changed}
        self._write_record(record)
        sheet.write(present)
        self._write_record(final)
        plain_rows = [{name: clean(value) for name, value in row.items()} for row in filter(names_a_file, present)]
        return Merge(plain_rows, len(corrected), len(removed))

    def _identities(self, recordings: Sequence[Clip]) -> dict[str, set[str]]:
        all_facts = audio_info_of([recording.ref for recording in recordings], self._cache)
        return {clip.path: identities_of(clip, facts) for clip, (_, facts) in zip(recordings, all_facts, strict=True)}

    def _record_with(self, record: LabelRecord, recordings: Sequence[Clip]) -> LabelRecord:
        """A record with no rows yet, which knows the audio that `record` does, and these recordings as they are."""

        new = LabelRecord(digests=dict(record.digests), sounds=dict(record.sounds), envelopes=dict(record.envelopes))
        all_facts = audio_info_of([recording.ref for recording in recordings], self._cache)
        envelopes = envelopes_of(recordings, self._cache)
        for recording, (_, facts), envelope in zip(recordings, all_facts, envelopes, strict=True):
            name = self._name_of(recording.path)
            new.digests[name], new.sounds[name], new.envelopes[name] = facts.digest, sound_of(facts), envelope
        return new

    def _gone(self, rows: Iterable[Fields], record: LabelRecord) -> set[str]:
        """The names of those rows' recordings that were labelled, and no longer exist."""
        return {name for name in {row[FILE] for row in rows} & record.digests.keys() if not self._exists(name)}

    def _exists(self, name: str) -> bool:
        return os.path.exists(self.folder / name)

    def _report_unplaced(self, corrected: list[Fields], removed: list[Fields]) -> None:
        if corrected:
            log = self.folder / UNPLACED_FILE
            append_text(log, "".join("\t".join(map(clean, row.values())) + "\n" for row in corrected))
            console.warn(
                f"the audio of {console.count(len(corrected), 'row')} that you corrected was cut or changed in "
                f"{listing(sorted({row[FILE] for row in corrected}))}. The table has the model's labels for what is "
                f"there, and your rows are saved in {log}."
            )
        for row in removed:
            console.warn(
                f"the audio of a row that you deleted was cut or changed in {row[FILE]}. If the row is back in the "
                f"table, delete it again: {row.get('text') or 'it had no text.'}"
            )

    def _note_missing(self, rows: list[Fields], gone: set[str]) -> None:
        if gone:
            console.warn(
                f"the rows of recordings that are gone have left the table: {listing(sorted(gone))}. If a recording "
                "comes back, `label` restores its rows with your corrections."
            )
        unknown = [name for name in {row[FILE] for row in filter(names_a_file, rows)} if not self._exists(name)]
        if unknown:
            console.warn(f"the table keeps your rows for recordings that are not there: {listing(sorted(unknown))}.")

    def _name_of(self, path: str) -> str:
        with suppress(ValueError):  # It is on another drive.
            relative = Path(os.path.relpath(path, self.folder))
            is_plain = self.folder.resolve() == self.folder  # Behind a link, .. leads elsewhere.
            if is_plain and relative.parts.count(os.pardir) <= MAX_FOLDERS_UP:
                return relative.as_posix()
        return path

    def _follow_moves(self, rows: list[Fields], record: LabelRecord, identities: dict[str, set[str]]) -> None:
        """Give each recording that has moved its new name, in `rows` and in `record`."""
        unchanged = {name for name, found in identities.items() if not found.isdisjoint(record.identities(name))}
        arrivals = {identity: name for name in identities.keys() - unchanged for identity in identities[name]}
        renamed: dict[str, str] = {}
        for name in sorted(record.digests.keys() - unchanged):
            new_name = next((arrivals[identity] for identity in record.identities(name) & arrivals.keys()), None)
            if not new_name or new_name in renamed.values():
                continue
            if name in identities or not self._exists(name) or (self.folder / name).samefile(self.folder / new_name):
                renamed[name] = new_name
        for name in set(renamed.values()) & record.digests.keys() - renamed.keys():  # Another took over its name.
            renamed[name] = f"{name} (replaced {record.digests[name][:8]})"

        for row in (*rows, *record.written, *record.expected, *record.removed):
            row[FILE] = renamed.get(row[FILE], row[FILE])
        record.digests, record.sounds, record.envelopes = (
            {renamed.get(name, name): value for name, value in known.items()}
            for known in (record.digests, record.sounds, record.envelopes)
        )

    def _read_sheet(self) -> Sheet:
        sheet = Sheet(self.path)
        for number, row in zip(sheet.line_numbers, sheet.rows, strict=True):
            try:
                if names_a_file(row):
                    span_of(row)
            except BadField as error:
                raise UserError(
                    f"{self.path}, line {number}: {error}. Mend that row, so that it is not lost. Nothing was changed."
                ) from error
        return sheet

    def _write_record(self, record: LabelRecord) -> None:
        write_text(self._record_path, json.dumps(vars(record)))


def _follow_edits(
    rows: list[Fields], made: list[Fields], changed: set[str], old: LabelRecord, new: LabelRecord
) -> tuple[list[Fields], list[Fields]]:
    """Move the rows of the `changed` recordings to where their audio is, in place. Returns those found, and the rest.

    An older record has no envelopes. There, a row is found only if the model has cut at the same times again.
    """

    places_made = set(map(_place, made))
    found: list[Fields] = []
    lost: list[Fields] = []
    for row in rows:
        name, start, end = place = _place(row)
        shift: float | None = 0.0
        if name in changed and name in old.envelopes:
            shift = shift_of(start, end, old.envelopes[name], new.envelopes[name])
        elif name in changed and place not in places_made:
            shift = None
        if shift:
            times = {"start": start, "end": end}
            row |= {column: f"{max(time + shift, 0):.2f}" for column, time in times.items() if row.get(column)}
        (lost if shift is None else found).append(row)
    return found, lost


def _is_unnamed(row: Row) -> bool:
    """Whether labelling chose the row's speaker, and no folder or sidecar did."""
    return not row.recording.speaker or row.fields["speaker"] != row.recording.speaker


def _shared_seconds(made: list[Fields], earlier: list[Fields]) -> Counter[tuple[str, Speaker]]:
    """How much audio each speaker of the new rows shares with each speaker of the earlier rows."""
    by_file = defaultdict(list)
    for row in earlier:
        by_file[row[FILE]].append((*span_of(row), Speaker(row.get("speaker", ""), row.get("flag", ""))))
    seconds: Counter[tuple[str, Speaker]] = Counter()
    for row in made:
        start, end = span_of(row)
        for first, stop, speaker in by_file[row[FILE]]:
            if first < end and start < stop:
                seconds[row["speaker"], speaker] += round(min(end, stop) - max(start, first))
    return +seconds


def _name_speakers(corrected: list[Fields], made: list[Fields]) -> None:
    """When a table first gets speakers, a corrected row takes the speaker of the model's row for the same audio."""
    named = [row for row in made if row.get("speaker")]
    for row in corrected:
        same_audio = (other for other in named if other[FILE] == row[FILE] and not _apart_from([other], [row]))
        if other := next(same_audio, None):
            row["speaker"] = other["speaker"]


def _updated(earlier: dict[Place, Fields], row: Fields) -> Fields:
    """A new row of the model's. If the table has one for the same audio, that one, with only what differs changed."""
    old = earlier.get(_place(row))
    if old is None:
        return row
    for name in dict.fromkeys([*old, *row]):
        if _value(old.get(name, "")) != _value(row.get(name, "")):
            old[name] = row.get(name, "")
    return old


def _in_order(rows: list[Fields], table: list[Fields]) -> list[Fields]:
    """By file and time, unless the user has sorted the `table` another way. Its empty rows keep their places."""
    wanted = set(map(id, rows))
    kept = [row for row in table if id(row) in wanted or not names_a_file(row)]
    in_table = set(map(id, kept))
    added = sorted((row for row in rows if id(row) not in in_table), key=_place)
    places = list(
        accumulate(kept, lambda last, row: _place(row) if names_a_file(row) else last, initial=("", 0.0, 0.0))
    )
    if places != sorted(places):
        return kept + added
    placed = zip([*places[1:], *map(_place, added)], kept + added, strict=True)
    return [row for _, row in sorted(placed, key=lambda pair: pair[0])]


def _place(row: Fields) -> Place:
    return row[FILE], *span_of(row)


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


ENVELOPE_RATE = 8000
FRAMES_PER_SECOND = 50
FRAME = ENVELOPE_RATE // FRAMES_PER_SECOND
FRAMES_IN_MEMORY = 3000
STEPS_PER_DECIBEL = 2  # A frame is stored as one byte, which counts these steps down from full scale.
SPARE_FRAMES = 50  # Silence is imagined beyond both ends, since a trim may take some of a stretch's own silence.
WHOLE_FILE_SECONDS = 10  # A stretch with no end is recognised by this much of its middle.
# Two stretches are the same audio if, in every window of this many frames, their envelopes differ by less than this
# many standard deviations. A word that is cut out is usually over the limit. Gain, noise and encoding are not.
WINDOW_FRAMES = 10
MAX_DIFFERENCE = 0.5


def envelopes_of(recordings: Sequence[Clip], cache: Path) -> list[str]:
    """Each recording's envelope, as text for the label record."""

    def work(missing: list[Clip]) -> Iterator[list[str]]:
        for recording in missing:
            pieces = audio.in_pieces(recording.stream(ENVELOPE_RATE), FRAMES_IN_MEMORY * FRAME)
            yield [base64.b64encode(b"".join(map(_levels, pieces))).decode()]

    return once_each(recordings, lambda recording: ("envelope", recording.digest), work, cache)


def shift_of(start: float, end: float, old_envelope: str, new_envelope: str) -> float | None:
    """How many seconds later a stretch of the old recording comes in the new one. None if it is not there whole."""
    old = _loudness(old_envelope)
    if end == np.inf:
        start = max(start, (start + len(old) / FRAMES_PER_SECOND - WHOLE_FILE_SECONDS) / 2)
        end = start + WHOLE_FILE_SECONDS
    first = round(start * FRAMES_PER_SECOND)
    stretch = old[first : round(end * FRAMES_PER_SECOND)]
    new = np.pad(_loudness(new_envelope), SPARE_FRAMES, "minimum")
    if not 0 < len(stretch) <= len(new) or not np.ptp(stretch):
        return None

    stretch = _standardised(stretch)
    window = np.full(len(stretch), 1 / len(stretch))
    variances = correlate(new**2, window, "valid") - correlate(new, window, "valid") ** 2
    correlations = correlate(new, stretch, "valid") / np.sqrt(variances.clip(1e-9))
    best = int(correlations.argmax())
    differences = (_standardised(new[best : best + len(stretch)]) - stretch) ** 2
    if uniform_filter1d(differences, WINDOW_FRAMES).max() > MAX_DIFFERENCE**2:
        return None
    return (best - SPARE_FRAMES - first) / FRAMES_PER_SECOND


def _levels(samples: np.ndarray) -> bytes:
    frames = np.pad(samples, (0, -len(samples) % FRAME)).reshape(-1, FRAME)
    decibels = 10 * np.log10(frames.var(1) + 1e-14)
    return (-STEPS_PER_DECIBEL * decibels).round().clip(0, 255).astype(np.uint8).tobytes()


def _loudness(envelope: str) -> np.ndarray:
    """The square root of the amplitude, smoothed so that it matters little where the frames begin."""
    decibels = np.frombuffer(base64.b64decode(envelope), np.uint8) / -STEPS_PER_DECIBEL
    return uniform_filter1d(10 ** (decibels / 40), 3)


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() + 1e-9)
