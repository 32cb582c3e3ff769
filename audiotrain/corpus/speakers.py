"""Taking speakers from the folders that their recordings lie in."""

import os
import re
from collections.abc import Sequence
from itertools import takewhile

from audiotrain.corpus import roles
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import clean, split_of
from audiotrain.corpus.reading import Reading
from audiotrain.utils.errors import listing

NAMES_LISTED = 4
CONTAINER = re.compile(r"wavs?\d*|audios?|clips?|flac|mp3s?|data|dataset|recordings?|raw|sliced|output", re.IGNORECASE)
# One voice is often kept in such folders.
NOT_A_PERSON = re.compile(
    r"[\W\d_]*"
    r"|(.*[\W_])?(session|chapter|ch|book|part|day|take|batch|disc|disk|cd|set|vol|volume|episode|ep|week|lesson)"
    r"([\W_]*\d.*|[\W_]+(\w|one|two|three|four|five))"
    r"|(mon|tues|wednes|thurs|fri|satur|sun)day|old|new|extra|more|retakes|digits|letters|numbers|words|sentences"
    f"|{roles.MOOD.pattern}"
    r"|general|chat|news|dialogues?|questions|stories|phrases|commands"  # Topics.
    r"|\d+[-_]\d+([\W_].*)?"  # A range of prompts.
    r"|(?-i:[a-z]{2}[-_][A-Z]{2})",  # A language, such as en-US.
    re.IGNORECASE,
)


def speakers_from_folders(clips: Sequence[Clip], folders: Sequence[str], root: str | None, reading: Reading) -> None:
    """For speech that names no speaker. `folders` has each clip's: that of its manifest, or else of its audio.

    The clips of several sources have no `root`.
    """
    wanted = reading.options.guess.speakers
    is_needed = wanted or (wanted is None and reading.is_speech)
    if not is_needed or reading.options.first_rules or any(clip.speaker for clip in clips):
        return
    names = _first_names_that_differ({folder: _names_in(folder, root) for folder in set(folders)})
    speakers = sorted(set(names.values()) - {""})
    if not speakers:
        return

    shown = listing(speakers, NAMES_LISTED)
    is_clear = all(names.values()) and not any(map(NOT_A_PERSON.fullmatch, speakers))
    if not (wanted or is_clear):
        reading.note(f"the folders {shown} are read as one voice. If each is a speaker: datasource.guess.speakers=true")
        return
    for clip, folder in zip(clips, folders, strict=True):
        clip.speaker = names[folder]
    reading.note(f"speakers are taken from the folders {shown}. For one voice: datasource.guess.speakers=false")


def _names_in(folder: str, root: str | None) -> list[str]:
    """The folders on the way from the root that could be named after someone."""
    parts = (os.path.relpath(folder, root) if root else folder).split(os.sep)
    parts = [roles.DATE.sub("", part).strip(" _-") or part for part in parts]  # alice_2024-03-01 is Alice's.
    return [clean(part) for part in parts if part != os.curdir and not split_of(part) and not CONTAINER.fullmatch(part)]


def _first_names_that_differ(paths: dict[str, list[str]]) -> dict[str, str]:
    levels = zip(*paths.values(), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return {folder: parts[shared] if len(parts) > shared else "" for folder, parts in paths.items()}
