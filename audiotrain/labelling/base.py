"""What the speech and music labellers share: their result types, speaker names, and a cache for slow results."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from audiotrain.corpus.audio_info import stamp_of
from audiotrain.corpus.clip import LABELLED_BY, MODEL_LABELLED, Clip
from audiotrain.utils import console
from audiotrain.utils.cache_store import Store, key_of

MAIN_SPEAKER = "main"
SECOND_SPEAKER = "second speaker"  # The `flag` of the rows of every speaker but the main one.


class Row(NamedTuple):
    """A new row for the label table."""

    recording: Clip
    fields: dict[str, str]  # Every column except the file name.


class LeftOut(NamedTuple):
    """A part of a recording that got no row, in seconds."""

    path: str
    start: float
    end: float
    reason: str
    transcript: str = ""  # What the ASR model transcribed there, if anything.


def model_labelled(maker: str) -> dict[str, str]:
    """The column that tells a table's reader, and later the model card, which model made the labels."""
    return {LABELLED_BY: f"{MODEL_LABELLED} by {maker}"}


def other_speaker_names() -> Iterator[str]:
    return itertools.chain(["other"], (f"other {number}" for number in itertools.count(2)))


METHOD = 2  # Part of every cache key. Increment it when a change to labelling alters any result.

Item = TypeVar("Item")


def model_key(name: str) -> object:
    """Identifies a model in cache keys: its hub name, or the stamps of its files, which more training changes."""
    folder = Path(name).expanduser().absolute()
    return [stamp_of(file) for file in sorted(folder.iterdir())] if folder.is_dir() else name


def cached_map(
    items: Sequence[Item],
    key: Callable[[Item], object],
    compute: Callable[[list[Item]], Iterable[Any]],
    cache: Path,
) -> list[Any]:
    """Each item's result, as JSON data. `compute` gets the items that are not cached, and yields a result for each.

    Every result is stored as soon as it is yielded, so a job that is killed resumes where it stopped.
    """
    store = Store(cache / "labels")
    keys = [key_of(METHOD, key(item)) for item in items]
    found = zip(keys, store.locate(keys), strict=True)
    results = {name: bytes(store.read(location)) for name, location in found if location["shard"] >= 0}
    missing = {name: item for name, item in zip(keys, items, strict=True) if name not in results}
    if missing:
        with store.appending() as put:
            for name, result in zip(missing, compute(list(missing.values())), strict=True):
                results[name] = json.dumps(result).encode()
                put({name: results[name]})
    return [json.loads(results[name]) for name in keys]


def map_recordings(
    function: Callable[[Clip, Callable[[float], None]], Any], clips: Sequence[Clip], key: tuple, title: str, cache: Path
) -> list[Any]:
    """A cached `function(recording, advance)` for each recording. `advance` takes the seconds just processed."""

    def compute(missing: list[Clip]) -> Iterator[Any]:
        with console.progress(title, sum(clip.duration for clip in missing)) as advance:
            yield from (function(clip, advance) for clip in missing)

    return cached_map(clips, lambda clip: (*key, clip.recording), compute, cache)
