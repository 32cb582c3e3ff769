"""The folder that `record` writes: a dataset of WAV files with JSON sidecars, its settings, and the consent.

A take is named by a hash of its sentence, and its sidecar is written before its audio. So the folder is a valid
dataset at every moment, a retake is one atomic rename, and two servers need no lock.
"""

import json
import os
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import soundfile

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.folders import add_json_sidecar
from audiotrain.corpus.load import LAYOUTS
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.textfiles import parse_json, read_text_noting_guess
from audiotrain.corpus.walking import walk
from audiotrain.serve.takes import Take
from audiotrain.utils import console, files
from audiotrain.utils.cache_store import key_of
from audiotrain.utils.destinations import check_new_folder, names_in, visible_names
from audiotrain.utils.errors import UserError
from audiotrain.utils.schemas import Schema

SETTINGS_FILE = "record-settings.json"
CONSENT_FILE = "consent.json"
SKIPPED_FILE = ".skipped"  # A line for each skip, with the sentence's id.
TAKE_FILE = re.compile(r"take_([0-9a-f]{12})\.wav")
CONSENT = (
    "I am the person who will be recorded. I agree that these recordings are used to train a synthetic voice that "
    "sounds like me. I understand that anyone who has that voice can make it say anything."
)

Stored = TypeVar("Stored", bound=Schema)


class Settings(Schema):
    format: Literal[1] = 1
    language: str
    sentences: list[str] | None  # None for the built-in sentences.


class Consent(Schema):
    speaker: str
    statement: str
    time: str


class SavedTake(NamedTuple):
    id: str
    text: str  # The sidecar's, which the user may have corrected.
    seconds: float


def id_of(sentence: str) -> str:
    return key_of(sentence).hex()[:12]


class RecordingFolder:
    """Nothing is kept in memory, so edits by the user or by another server are always seen."""

    def __init__(self, path: str) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        if not os.path.isfile(self.path / SETTINGS_FILE):
            if visible_names(self.path):
                raise UserError(
                    f"{self.path} has files that `record` did not make. Record into a new folder. To add to a dataset, "
                    "then train on both with 'dset=[OLD,NEW]' datasource.guess.speakers=false."
                )
            check_new_folder(self.path)
            return
        for folder, names in walk(str(self.path)):
            for table in (table for layout in LAYOUTS.values() for table in layout.manifests(folder, names)):
                raise UserError(
                    f"Training would read only the clips in {table}, and no new take. "
                    "Move that file away, or record into a new folder."
                )

    def settings(self) -> Settings | None:
        return self._read(SETTINGS_FILE, Settings)

    def save_settings(self, settings: Settings) -> None:
        self._write(SETTINGS_FILE, settings.model_dump())

    def consent(self) -> Consent | None:
        return self._read(CONSENT_FILE, Consent)

    def save_consent(self, speaker: str) -> None:
        time = datetime.now(UTC).isoformat(timespec="seconds")
        self._write(CONSENT_FILE, Consent(speaker=speaker, statement=CONSENT, time=time).model_dump())

    def skipped(self) -> list[str]:
        path = self.path / SKIPPED_FILE
        return read_text_noting_guess(path).split() if path.exists() else []

    def skip(self, id: str) -> None:
        files.append_text(self.path / SKIPPED_FILE, f"{id}\n")

    def audio_path(self, id: str) -> Path:
        return self.path / f"take_{id}.wav"

    def takes(self) -> dict[str, SavedTake]:
        """The takes that would train, by id, the newest first."""
        takes = {}
        times = {}
        for match in filter(None, map(TAKE_FILE.fullmatch, names_in(self.path))):
            id = match[1]
            try:
                times[id] = self.audio_path(id).stat().st_mtime_ns
                with open(self.audio_path(id), "rb") as file:
                    takes[id] = SavedTake(id, self._transcript(id), soundfile.info(file).duration)
            except (OSError, soundfile.LibsndfileError):
                console.warn_once(f"{self.audio_path(id)} cannot be read, so its sentence will be offered again.")
        for id in [id for id, take in takes.items() if not take.text]:
            console.warn_once(
                f"{self._sidecar(id)} is missing, is not valid JSON or has no text. Repair it, or retake."
            )
            del takes[id]
        return {id: takes[id] for id in sorted(takes, key=times.__getitem__, reverse=True)}

    def save_take(self, id: str, take: Take, text: str, language: str) -> None:
        """Save or replace a take. A sidecar that already has this text is left as the user has edited it."""
        if self._transcript(id) != text:
            self._write(self._sidecar(id).name, {"text": text, "language": language})
        files.write_bytes(self.audio_path(id), take.wav())

    def _sidecar(self, id: str) -> Path:
        return self.audio_path(id).with_suffix(".json")

    def _transcript(self, id: str) -> str:
        clip = Clip(str(self.audio_path(id)), "")
        add_json_sidecar(clip, str(self._sidecar(id)), Reading(is_speech=True))
        return clip.text

    def _read(self, name: str, schema: type[Stored]) -> Stored | None:
        path = self.path / name
        if not path.exists():
            return None
        try:
            return schema.check(parse_json(str(path), read_text_noting_guess(path)))
        except ValueError as error:
            raise UserError(
                f"{path} is damaged, or from a newer audiotrain: {error}. Repair it, or record into a new folder."
            ) from error

    def _write(self, name: str, content: dict[str, Any]) -> None:
        files.write_text(self.path / name, json.dumps(content, ensure_ascii=False, indent=2) + "\n")
