"""The hidden record beside a label table: what `label` wrote, and which audio it heard.

Every read of the table checks the recordings against the record, so that no label is used for other audio.
"""

import os
from pathlib import Path

from pydantic import Field

from audiotrain.corpus.audio_info import AudioInfo
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.reading import Reading
from audiotrain.utils.destinations import LABELS_RECORD
from audiotrain.utils.errors import UserError, first_line
from audiotrain.utils.schemas import Schema

CHANGED = "changed since it was labelled"
LABEL_AGAIN = "its labels are for other audio. Run `label` again, which keeps your corrections"

Fields = dict[str, str]


class LabelRecord(Schema):
    written: list[Fields] = Field(default_factory=list)  # The model's rows, which the table may still hold.
    expected: list[Fields] = Field(default_factory=list)  # The rows that the table certainly held.
    removed: list[Fields] = Field(default_factory=list)  # The rows that the user deleted.
    absent: list[Fields] = Field(default_factory=list)  # The rows of recordings that are gone, until they come back.
    # Each of these has an entry for each recording, by its name in the table. Older records have only `digests`.
    digests: dict[str, str] = Field(default_factory=dict)  # A hash of the file's bytes.
    sounds: dict[str, str] = Field(default_factory=dict)  # A hash of its samples, which retagging does not change.
    envelopes: dict[str, str] = Field(default_factory=dict)  # Its loudness over time, to find rows after an edit.

    def identities(self, name: str) -> set[str]:
        """The hashes of a recording when it was labelled. It is unchanged if `identities_of` gives any of them."""
        return {known[name] for known in (self.digests, self.sounds) if name in known}


def read_record(folder: Path) -> LabelRecord:
    path = folder / LABELS_RECORD
    try:
        return LabelRecord.model_validate_json(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(
            f"{path} is damaged ({first_line(error)}), so your corrections cannot be told from the model's rows, and "
            "edited recordings are not noticed. The table still trains. To label again, choose a new folder."
        ) from error


def identities_of(clip: Clip, info: AudioInfo) -> set[str]:
    """A file's hashes. Its bytes count as well as its samples, since two machines may round an MP3 differently."""
    return {clip.digest.hex(), info.digest, sound_of(info)}


def sound_of(info: AudioInfo) -> str:
    """A hexadecimal digest of a file's samples and their rate."""
    return f"{info.sound}{info.rate:08x}"


def labelled_audio(table: str, reading: Reading) -> dict[str, set[str]]:
    """The `identities` of each recording that `label` heard, by its name in a table. Most tables have none."""
    folder = Path(table).parent
    if not os.path.isfile(folder / LABELS_RECORD):
        return {}
    try:
        record = read_record(folder)
    except UserError as error:
        reading.note(str(error))
        return {}
    return {name: record.identities(name) for name in record.digests}
