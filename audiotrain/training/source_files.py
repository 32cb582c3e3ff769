"""The files that a run's data is read from, however a release reads them. They tell a user's change from ours."""

import hashlib
import os
from collections.abc import Iterator, Sequence

from audiotrain.config.settings import Settings
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import LOG_ENDINGS, disk_cached
from audiotrain.corpus.load import local_paths_of
from audiotrain.corpus.walking import is_audio, list_folder, walk
from audiotrain.training.sources import paths_by_split
from audiotrain.utils.cache_store import cache_folder, key_of

LARGEST_HASHED = 1 << 26  # Bytes. A larger file, such as a shard, counts by its size and its time.


def source_paths(settings: Settings) -> list[str]:
    """The folders, tables and shards that the sources stand for. Nothing is downloaded."""
    cache = cache_folder(settings.cache.path)
    sources = [source for sources in paths_by_split(settings).values() for source in sources]
    return [path for source in sources for path in local_paths_of(source, cache)]


def source_folders(settings: Settings) -> list[str]:
    return list(dict.fromkeys(map(_folder_of, source_paths(settings))))


def files_digest(settings: Settings, clips: Sequence[Clip]) -> str:
    """Of the names and content of the files in and beside the sources. Audio counts by size: clips have its digest."""
    return _files_digest(clips, source_paths(settings))


@disk_cached
def _files_digest(clips: Sequence[Clip], paths: list[str]) -> str:
    chosen_files = [os.path.basename(path) for path in paths if not os.path.isdir(path)]
    files = sorted((name, _content_of(path)) for name, path in files_of(paths, clips))
    return key_of(chosen_files, files).hex()


def files_of(paths: Sequence[str], clips: Sequence[Clip]) -> Iterator[tuple[str, str]]:
    """The name below its source, and the path, of each file in a source's folder, beside a table or beside a clip."""
    seen = set()
    for root in filter(os.path.isdir, paths):
        for folder, names in walk(root):
            seen.add(folder)
            yield from _named(folder, names, os.path.relpath(folder, root))
    others = {*map(_folder_of, paths), *(os.path.dirname(clip.path) for clip in clips if not clip.member)}
    for folder in filter(os.path.isdir, sorted(others - seen)):
        yield from _named(folder, list_folder(folder)[0], ".")


def _named(folder: str, names: list[str], below_source: str) -> Iterator[tuple[str, str]]:
    for name in names:
        path = os.path.join(folder, name)
        if not name.endswith(LOG_ENDINGS) and os.path.isfile(path):
            yield os.path.normpath(os.path.join(below_source, name)), path


def _folder_of(path: str) -> str:
    return path if os.path.isdir(path) else os.path.dirname(path)


def _content_of(path: str) -> str:
    try:
        status = os.stat(path)
        if is_audio(path):
            return str(status.st_size)
        if status.st_size > LARGEST_HASHED:
            return f"{status.st_size} {int(status.st_mtime)}"
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:  # Someone else's file, which no reader can open either.
        return ""
