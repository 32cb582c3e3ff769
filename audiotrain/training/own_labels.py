"""The labels that a run makes for itself, of recordings that came with no transcripts.

A table belongs to the recordings that it was made from. The name of its folder is only for people.
"""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from audiotrain.checkpoints.names import LABELS
from audiotrain.config.settings import Settings
from audiotrain.corpus.addresses import is_address, public_addresses
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.label_record import read_record
from audiotrain.corpus.load import load_corpus
from audiotrain.labelling.recordings import find_recordings
from audiotrain.tasks import TASKS
from audiotrain.utils import console
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.errors import UserError
from audiotrain.utils.ours import LABELS_RECORD, LABELS_TABLE


def labels_folders(settings: Settings) -> dict[str, Path]:
    """For each training source, where its labels are or would be. There are none unless the solver makes them."""
    if not (TASKS[settings.task].labels_its_data and settings.datasource.label.use):
        return {}
    home = Path(settings.run_dir).expanduser() / LABELS
    tables = sorted(table.parent for table in home.glob(f"*/{LABELS_TABLE}"))
    folders: dict[str, Path] = {}
    for number, source in enumerate(settings.datasource.paths("train"), 1):
        name = os.path.basename(public_addresses(source).rstrip("/") if is_address(source) else os.path.abspath(source))
        usual = home / (f"{number}-{name}" if number > 1 else name)
        unclaimed = [folder for folder in tables if folder not in folders.values()]
        folders[source] = _folder_for(source, usual, unclaimed, settings) if tables else usual
    return folders


def labelled_sources(settings: Settings) -> dict[str, Path]:
    """Those of `labels_folders` whose table has been written."""
    return {source: folder for source, folder in labels_folders(settings).items() if (folder / LABELS_TABLE).is_file()}


def recordings_of(source: str, settings: Settings) -> list[Clip]:
    """Each sound audio file of a source, whole. A source that cannot be read has none."""
    try:
        with console.muted():
            return find_recordings(source, cache_folder(settings.cache.path))
    except UserError:
        return []


def unheard(recordings: Sequence[Clip], folder: Path) -> list[Clip]:
    """The recordings whose audio the labels in a folder were not made from, under any name."""
    if not (folder / LABELS_RECORD).is_file():
        return list(recordings)
    record = read_record(folder)
    heard = {*record.digests.values(), *record.sounds.values()}
    return [clip for clip in recordings if heard.isdisjoint((clip.digest.hex(), clip.recording.hex()))]


def _folder_for(source: str, usual: Path, tables: list[Path], settings: Settings) -> Path:
    """The table that has some of the source's recordings, or else a folder that holds no table."""
    recordings = recordings_of(source, settings)
    if not recordings:
        return usual
    for folder in sorted(tables, key=lambda folder: folder != usual):
        if len(unheard(recordings, folder)) < len(recordings) or _lists_any(folder, recordings, settings):
            return folder
    numbered = (usual.with_name(f"{usual.name}-{number}") for number in itertools.count(2))
    return next(folder for folder in itertools.chain([usual], numbered) if not (folder / LABELS_TABLE).exists())


def _lists_any(folder: Path, recordings: Sequence[Clip], settings: Settings) -> bool:
    """By path, so that a table keeps its corrections when its only recording is edited."""
    table = load_corpus({"train": [str(folder)]}, cache_folder(settings.cache.path), valid_fraction=0)
    listed = {clip.path for clip in table.clips} | {problem.path for problem in table.problems}
    return any(recording.path in listed for recording in recordings)
