"""Whether anything that a corpus was read from has changed, by the file system's word alone."""

import hashlib
import os
from array import array
from collections.abc import Iterable
from stat import S_ISDIR
from typing import NamedTuple

from audiotrain.corpus.clip import Corpus
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.walking import walk
from audiotrain.utils import ours

# These change all the time, beside the data, and are never read.
LOG_ENDINGS = (".log", ".out", ".err", ".DS_Store")
UNREACHABLE = (-1, 0, 0)
SUBFOLDER = (-2, 0, 0)
SECOND = 10**9  # In nanoseconds, as times are here.
# A change may be dated up to this much before it happened: a tick of the clock, or FAT's two seconds.
TICK = SECOND // 50
COARSE_TICK = 2 * SECOND


class Fingerprint(NamedTuple):
    digest: str
    last_change: int

    def is_older_than(self, moment: int) -> bool:
        """Whether it is sure that nothing has changed since that time."""
        return self.last_change + (TICK if self.last_change % SECOND else COARSE_TICK) < moment


def folders_behind(corpus: Corpus, paths: Iterable[str], reading: Reading) -> list[str]:
    """Every folder in which a change could make these sources read otherwise."""
    lacks_files = any(problem.reason == "missing" for problem in corpus.problems)
    folders = set(reading.folders)
    for path in paths:
        root = path if os.path.isdir(path) else os.path.dirname(path)
        folders.add(root)
        if root == path or lacks_files:  # A row's file is looked for in all the folders below its table.
            folders.update(folder for folder, names in walk(root) if not _is_run(folder, names))
    folders.update(os.path.dirname(clip.member.shard if clip.member else clip.path) for clip in corpus.clips)
    folders.update(os.path.dirname(problem.path.partition("::")[0]) for problem in corpus.problems)
    return sorted(folders)


def fingerprint_of(folders: Iterable[str]) -> Fingerprint:
    """Of their entries' names, sizes and times. The change time counts because no program can set that back."""
    digest = hashlib.blake2b(digest_size=16)
    last_change = 0
    for folder in folders:
        names = [name for name in ours.names_in(folder) if not name.endswith(LOG_ENDINGS)]
        numbers = array("q", _numbers(folder, names))
        digest.update(os.fsencode("\0".join([folder, *names, ""])))
        digest.update(numbers)
        last_change = max(last_change, max(numbers[2::3], default=0))
    return Fingerprint(digest.hexdigest(), last_change)


def last_listing_change(folders: Iterable[str]) -> int:
    """When a file was last added to one of them, or removed."""
    return max((os.stat(folder).st_ctime_ns for folder in folders if os.path.isdir(folder)), default=0)


def _numbers(folder: str, names: list[str]) -> list[int]:
    """Three for each name. A subfolder's own times say nothing, since it is looked into if it matters."""
    prefix = os.path.join(folder, "")
    numbers: list[int] = []
    for name in names:
        try:
            status = os.stat(prefix + name)
        except OSError:
            numbers += UNREACHABLE
        else:
            numbers += (
                SUBFOLDER if S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            )
    return numbers


def _is_run(folder: str, names: list[str]) -> bool:
    return (ours.RUN_MARK in names or "metrics.jsonl" in names) and ours.is_run(folder)
