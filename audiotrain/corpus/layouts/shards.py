"""Tar and Parquet files that hold the audio itself."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.util import find_spec

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.layouts.base import Layout
from audiotrain.corpus.layouts.folder import split_named_by
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.shards.parquet import is_shard, read_parquet
from audiotrain.corpus.shards.tars import read_tar
from audiotrain.corpus.walking import Tree
from audiotrain.utils import console

TAR_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
ONE_OF_A_SET = re.compile(r"(.*)-\d+-of-(\d+)(?:-\w+)?\.\w+")


class Shards(Layout):
    kind = "shards"

    @staticmethod
    def manifests(folder: str, names: list[str]) -> list[str]:
        paths = (os.path.join(folder, name) for name in names if name.lower().endswith((*TAR_ENDINGS, ".parquet")))
        return [path for path in paths if path.lower().endswith(TAR_ENDINGS) or is_shard(path)]

    @staticmethod
    def read(path: str, reading: Reading) -> Iterator[Clip]:
        return read_parquet(path, reading) if path.lower().endswith(".parquet") else read_tar(path, reading)


def shards_in(tree: Tree, may_need_pyarrow: bool) -> list[str]:
    """Beside plain audio files, a Parquet file is no reason to ask for pyarrow."""
    endings = (*TAR_ENDINGS, ".parquet") if may_need_pyarrow or find_spec("pyarrow") else TAR_ENDINGS
    candidates = ((folder, [name for name in names if name.lower().endswith(endings)]) for folder, names in tree)
    return [path for folder, names in candidates for path in Shards.manifests(folder, names)]


def read_shards(paths: Sequence[str], root: str, reading: Reading) -> list[Clip]:
    """A shard's name, or a folder's below `root`, may say which split it is."""
    clips = []
    with console.progress("Listing shards", len(paths)) as advance:
        for path in paths:
            *folders, name = os.path.relpath(path, root).split(os.sep)
            words = re.findall("[a-z]+", name.lower())
            split = split_named_by([*words, *(folder.partition(".")[0] for folder in reversed(folders))], reading)
            for clip in Shards.read(path, reading):
                clip.split = clip.split or split
                clips.append(clip)
            advance(1)
    return clips


def note_incomplete_sets(paths: Sequence[str], reading: Reading) -> None:
    """As after a download that was stopped."""
    matches = filter(None, map(ONE_OF_A_SET.fullmatch, paths))
    for (start, total), present in Counter((match[1], int(match[2])) for match in matches).items():
        if present < total:
            reading.note(f"only {present:,} of the {total:,} shards {start}-* are here")
