"""The labels that a run makes for itself, of recordings that came with no transcripts."""

import os
from pathlib import Path

from audiotrain.config.settings import Settings
from audiotrain.corpus.addresses import is_address
from audiotrain.files.ours import LABELS_TABLE
from audiotrain.runs.names import LABELS
from audiotrain.tasks import TASKS


def labels_folders(settings: Settings) -> dict[str, Path]:
    """For each training source, where its labels are or would be. There are none unless the solver makes them."""
    if not (TASKS[settings.task].labels_its_data and settings.datasource.label.use):
        return {}
    sources = settings.datasource.paths("train")
    folders = {}
    for number, source in enumerate(sources, 1):
        name = os.path.basename(source.rstrip("/") if is_address(source) else os.path.abspath(source))
        folders[source] = Path(settings.run_dir).expanduser() / LABELS / (f"{number}-{name}" if number > 1 else name)
    return folders


def labelled_sources(settings: Settings) -> dict[str, Path]:
    """Those of `labels_folders` whose table has been written."""
    return {source: folder for source, folder in labels_folders(settings).items() if (folder / LABELS_TABLE).is_file()}
