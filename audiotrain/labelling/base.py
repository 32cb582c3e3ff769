"""What labelling gives: rows for a table, their speakers' names, and the stretches that it left out."""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from audiotrain.corpus.audio_info import stamp_of
from audiotrain.corpus.clip import LABELLED_BY, MODEL_LABELLED, Clip
from audiotrain.utils.cache_store import Store, key_of

MAIN_SPEAKER = "main"
SECOND_SPEAKER = "second speaker"  # The flag of every other speaker's rows.


class Row(NamedTuple):
    recording: Clip
    fields: dict[str, str]  # Every column but the file's.


class LeftOut(NamedTuple):
    path: str
    start: float
    end: float
    reason: str
    heard: str = ""  # What the recogniser made of it, if anything.


def model_labelled(maker: str) -> dict[str, str]:
    """The field by which a table, and then a model card, say where the labels came from."""
    return {LABELLED_BY: f"{MODEL_LABELLED} by {maker}"}


class Speaker(NamedTuple):
    name: str
    flag: str


def other_speaker_names() -> Iterator[str]:
    return itertools.chain(["other"], (f"other {number}" for number in itertools.count(2)))


def keep_speaker_names(rows: list[dict[str, str]], shared_seconds: Counter[tuple[str, Speaker]]) -> None:
    """Give each voice in these new rows the name that the table has for it, even if another voice now speaks most.

    `shared_seconds` is by a speaker of the new rows and a speaker of the table.
    """
    voices = dict.fromkeys(row["speaker"] for row in rows)
    kept: dict[str, Speaker] = {}
    taken = set()
    for (voice, speaker), _ in shared_seconds.most_common():
        name = speaker.name or (MAIN_SPEAKER if voice else "")  # A table of one voice names no speaker.
        if voice not in kept and name not in taken:
            kept[voice] = speaker._replace(name=name)
            taken.add(name)
    if not kept:
        return
    taken |= {speaker.name for _, speaker in shared_seconds}
    free_names = (name for name in other_speaker_names() if name not in taken)
    kept |= {voice: Speaker(next(free_names), SECOND_SPEAKER) for voice in voices if voice not in kept}
    for row in rows:
        speaker = kept[row["speaker"]]
        row["speaker"], row["flag"] = speaker.name, speaker.flag if speaker.flag == SECOND_SPEAKER else ""


METHOD = 2  # Raise it when labelling changes any result.

Item = TypeVar("Item")


def identity_of_model(name: str) -> object:
    """Its hub name, or the state of its folder, whose weights may be trained further."""
    folder = Path(name).expanduser().absolute()
    return [stamp_of(file) for file in sorted(folder.iterdir())] if folder.is_dir() else name


def once_each(
    items: Sequence[Item],
    identity: Callable[[Item], object],
    work: Callable[[list[Item]], Iterator[list[Any]]],
    cache: Path,
) -> list[Any]:
    """Each item's result, as plain data. `work` gets the items that have none yet, and yields theirs in batches."""
    store = Store(cache / "labels")
    keys = [key_of(METHOD, identity(item)) for item in items]
    places = store.locate(keys)
    results = {key: bytes(store.read(place)) for key, place in zip(keys, places, strict=True) if place["shard"] >= 0}

    missing = {key: item for key, item in zip(keys, items, strict=True) if key not in results}
    if missing:
        waiting = iter(missing)
        with store.appending() as put:
            for batch in work(list(missing.values())):
                entries = {next(waiting): json.dumps(result).encode() for result in batch}
                put(entries)
                results |= entries
    return [json.loads(results[key]) for key in keys]
