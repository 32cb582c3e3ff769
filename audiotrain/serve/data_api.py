"""/api/data, for the page's Data view: browsing any dataset, and correcting a table that `label` wrote."""

import os
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import Response

from audiotrain import audio
from audiotrain.audio import AudioRef
from audiotrain.audio.writing import encoded
from audiotrain.commands.check import audit
from audiotrain.corpus.audio_info import stamp_of
from audiotrain.corpus.audit import CHANGED, LABEL_AGAIN, Fields
from audiotrain.corpus.clip import Clip, Problem
from audiotrain.corpus.fields import BadField, clean, parse_number
from audiotrain.corpus.walking import is_audio
from audiotrain.labelling.csv_file import FILE, names_a_file
from audiotrain.labelling.table import LabelTable, span_of
from audiotrain.serve.options import MAX_CHARACTERS
from audiotrain.serve.protocol import APIError, get_or_404
from audiotrain.text.captions import caption
from audiotrain.utils.cache_store import key_of
from audiotrain.utils.destinations import LABELS_RECORD, LABELS_TABLE
from audiotrain.utils.errors import UserError, printable

SHOWN_FIELDS = ("speaker", "artist", "genre", "key", "bpm")
PLAYBACK_RATE = 32000
MAX_PLAYED_SECONDS = 60
CLIPS_PER_PAGE = 25
MAX_CLIPS_PER_PAGE = 200


@dataclass(slots=True)
class Entry:
    """A line of the Data view: a clip, or a problem that belongs to no single clip."""

    id: str
    name: str
    source: AudioRef | None  # None for a problem with a table.
    text: str = ""
    start: float = 0.0
    seconds: float | None = None
    details: str = ""
    confidence: float | None = None
    problems: list[str] = field(default_factory=list)
    left_out: bool = False
    corrected: bool = False
    revision: str = ""  # Changes with the row, so that an edit of an outdated row can be refused.

    def review_order(self) -> tuple[bool, float, bool]:
        """A sort key that puts the clips that most need checking first."""
        return self.corrected, 1.0 if self.confidence is None else self.confidence, not self.problems

    def as_json(self) -> dict[str, Any]:
        shown = {name: getattr(self, name) for name in self.__slots__ if name != "source"}
        problems = [printable(problem) for problem in self.problems]
        return shown | {"name": printable(self.name), "problems": problems, "has_audio": self.source is not None}


class Dataset:
    """A read-only dataset. It is read in the background, since the first check of a large corpus takes minutes."""

    is_editable = False

    def __init__(self, path: Path, solver: str | None = None) -> None:
        self.path = path
        self.failure = ""
        self.is_ready = False
        self._solver = solver
        self._entries: dict[str, Entry] = {}
        self._lock = threading.RLock()
        threading.Thread(target=self._open, daemon=True).start()

    def search(self, words: str, only_problems: bool) -> list[Entry]:
        """The entries that have every word in their text, name, details or problems."""
        with self._lock:
            self._refresh()
            found = [entry for entry in self._entries.values() if entry.problems or not only_problems]
        wanted = clean(words).casefold().split()
        if not wanted:
            return found
        texts = (" ".join([entry.text, entry.name, entry.details, *entry.problems]).casefold() for entry in found)
        return [entry for entry, text in zip(found, texts, strict=True) if all(word in text for word in wanted)]

    def entry(self, id: str) -> Entry:
        if id not in self._entries:
            raise APIError(404, "That clip is no longer in the table. Reload the page.")
        return self._entries[id]

    def edit(self, id: str, revision: str, text: str | None, left_out: bool | None) -> Entry:
        raise APIError(403, "Only a table that `label` wrote can be changed here. Edit this one in its own program.")

    def _open(self) -> None:
        try:
            self._refresh()
        except Exception as error:
            self.failure = str(error)
            if not isinstance(error, UserError):
                raise
        finally:
            self.is_ready = True

    def _refresh(self) -> None:
        if not self.is_ready:
            self._set_entries(self._audited())

    def _set_entries(self, entries: list[Entry]) -> None:
        self._entries = {entry.id: entry for entry in sorted(entries, key=Entry.review_order)}

    def _audited(self) -> list[Entry]:
        corpus = audit(self.path, self._solver, whole_clips=True)
        notes = defaultdict(list)
        for problem in corpus.problems:
            if not problem.dropped:
                notes[problem.path].append(_describe_problem(problem))
        clips_of_file = Counter(clip.path for clip in corpus.clips)
        entries = []
        for number, clip in enumerate(corpus.clips):
            # A problem names only its file, so a file with several clips has its problems listed apart.
            problems = notes.pop(clip.path, []) if clips_of_file[clip.path] == 1 else []
            entries.append(self._entry_of_clip(str(number), clip, problems))
        apart = [(problem.path, [_describe_problem(problem)], True) for problem in corpus.problems if problem.dropped]
        apart += [(path, problems, False) for path, problems in notes.items()]
        for path, problems, is_dropped in apart:
            source = path if is_audio(path) and os.path.isfile(path) else None
            entries.append(
                Entry(str(len(entries)), self._name_of(path), source, problems=problems, left_out=is_dropped)
            )
        return entries

    def _entry_of_clip(self, id: str, clip: Clip, problems: list[str]) -> Entry:
        details = " · ".join(filter(None, [clip.speaker, clip.label("artist"), clip.split]))
        confidence = _number(clip.tags.get("confidence", ""))
        text = caption(clip.text, clip.tags)
        return Entry(
            id, self._name_of(clip.path), clip.ref, text, clip.start, clip.duration, details, confidence, problems
        )

    def _name_of(self, path: str) -> str:
        folder = self.path if self.path.is_dir() else self.path.parent
        return path.removeprefix(os.path.join(os.path.abspath(folder), ""))


class LabelledDataset(Dataset):
    """A table that `label` wrote. It is read again whenever another program has changed it or a recording."""

    is_editable = True

    def __init__(self, folder: Path) -> None:
        self._table = LabelTable(folder)
        self._stamp = b""
        self._audio_stamps: dict[str, bytes] = {}  # By each recording's name. Empty for a missing recording.
        self._changed: set[str] = set()  # The recordings that were edited after they were labelled.
        self._rows: dict[str, Fields] = {}  # In the table's order, with those left out since the server started.
        self._left_out: set[str] = set()
        super().__init__(folder)

    def edit(self, id: str, revision: str, text: str | None, left_out: bool | None) -> Entry:
        with self._lock:
            self._refresh()
            entry = self.entry(id)
            if revision != entry.revision:
                raise APIError(409, f"Someone else has changed this clip, which now reads: {entry.text}", "conflict")
            row = self._rows[id]
            if row[FILE] in self._changed:
                raise APIError(409, f"{row[FILE]} has {CHANGED}: {LABEL_AGAIN}.", "conflict")
            if text is not None and clean(text) != entry.text:
                row = row | {"text": clean(text)}
            if row.get("confidence") and not row.get("text") and not left_out:
                raise APIError(400, "A clip of speech needs its words. To drop it, leave it out.", param="text")
            is_left_out = entry.left_out if left_out is None else left_out
            gone = self._left_out - {id} | ({id} if is_left_out else set())
            rows = self._rows | {id: row}
            stamp = self._table.save([row for other, row in rows.items() if other not in gone], self._stamp)
            if stamp is None:
                raise APIError(409, "Another program has just changed the table. Save again.", "conflict")
            is_corrected = entry.corrected or row != self._rows[id]
            self._stamp, self._rows, self._left_out = stamp, rows, gone
            self._entries[id] = self._entry_of_row(id, is_corrected)
            return self._entries[id]

    def _refresh(self) -> None:
        stamp = stamp_of(self._table.path)
        if stamp == self._stamp and self._audio_stamps == self._stamps_of(self._audio_stamps):
            return
        rows = self._table.rows()
        self._audio_stamps = self._stamps_of({row[FILE] for row in rows if names_a_file(row)})
        self._changed = self._table.changed_recordings()
        seen: Counter[str] = Counter()
        self._rows = {}
        for row in rows:
            span_key = key_of(row[FILE], span_of(row)).hex() if names_a_file(row) else ""
            seen[span_key] += 1
            self._rows[f"{span_key}-{seen[span_key]}"] = row
        self._left_out = set()
        corrections = zip(self._rows.items(), self._table.corrections_among(rows), strict=True)
        self._set_entries(
            [self._entry_of_row(id, corrected) for (id, row), corrected in corrections if names_a_file(row)]
        )
        self._stamp = stamp
        self.failure = ""

    def _stamps_of(self, names: Iterable[str]) -> dict[str, bytes]:
        return {name: stamp_of(self._table.folder / name) for name in names}

    def _entry_of_row(self, id: str, is_corrected: bool) -> Entry:
        row = self._rows[id]
        start, end = span_of(row)
        problems = [row["flag"]] if row.get("flag") else []
        if not self._audio_stamps[row[FILE]]:
            problems.append("the recording is missing")
        if row[FILE] in self._changed:
            problems.append(f"{CHANGED}: {LABEL_AGAIN}")
        is_left_out = id in self._left_out
        return Entry(
            id,
            row[FILE],
            os.path.join(self._table.folder, row[FILE]),
            clean(row.get("text", "")),
            start,
            seconds=end - start if row.get("end") else None,
            details=" · ".join(row[name] for name in SHOWN_FIELDS if row.get(name)),
            confidence=_number(row.get("confidence", "")),
            problems=problems,
            left_out=is_left_out,
            corrected=is_corrected,
            revision=key_of(sorted(item for item in row.items() if item[1]), is_left_out).hex(),
        )


def open_dataset(path: Path, solver: str | None) -> Dataset:
    folder = path.parent if path.name == LABELS_TABLE else path
    if (folder / LABELS_RECORD).is_file() and (folder / LABELS_TABLE).is_file():
        return LabelledDataset(folder)
    return Dataset(path, solver)


def _describe_problem(problem: Problem) -> str:
    return f"{problem.reason}: {problem.detail}" if problem.detail else problem.reason


def _number(text: str) -> float | None:
    try:
        return parse_number("confidence", text) if text else None
    except BadField:
        return None


# The routes


class Edit(BaseModel):
    model_config = ConfigDict(extra="forbid")

    revision: str = Field(description="Of the clip as it was shown. If it has changed since, the answer is 409.")
    text: str | None = Field(None, max_length=MAX_CHARACTERS)
    left_out: bool | None = None


def data_routes(datasets: Mapping[str, Dataset]) -> APIRouter:
    router = APIRouter(prefix="/api/data/{name}/clips")

    @router.get("")
    def list_clips(
        name: str,
        search: Annotated[str, Query(max_length=200)] = "",
        problems: bool = False,
        offset: Annotated[int, Query(ge=0)] = 0,
        limit: Annotated[int, Query(ge=1, le=MAX_CLIPS_PER_PAGE)] = CLIPS_PER_PAGE,
    ) -> dict[str, Any]:
        dataset = get_or_404("dataset", name, datasets)
        if not dataset.is_ready:
            return {"ready": False}
        found = dataset.search(search, problems)
        clips = [entry.as_json() for entry in found[offset : offset + limit]]
        failure = "\n".join(map(printable, dataset.failure.splitlines()))
        return {"ready": True, "failure": failure, "editable": dataset.is_editable, "total": len(found), "clips": clips}

    @router.get("/{id}")
    def get_clip(name: str, id: str) -> dict[str, Any]:
        return get_or_404("dataset", name, datasets).entry(id).as_json()

    @router.patch("/{id}")
    def edit_clip(name: str, id: str, edit: Edit) -> dict[str, Any]:
        return get_or_404("dataset", name, datasets).edit(id, edit.revision, edit.text, edit.left_out).as_json()

    @router.get("/{id}/audio")
    def get_audio(name: str, id: str) -> Response:
        entry = get_or_404("dataset", name, datasets).entry(id)
        if entry.source is None:
            raise APIError(404, "This entry has no audio.")
        seconds = min(entry.seconds or MAX_PLAYED_SECONDS, MAX_PLAYED_SECONDS)
        samples = audio.read(entry.source, PLAYBACK_RATE, entry.start, round(seconds * PLAYBACK_RATE), channels=2)
        return Response(encoded(audio.within_full_scale(samples), PLAYBACK_RATE, "wav"), media_type="audio/wav")

    return router
