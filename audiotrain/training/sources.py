"""`Sources`: from the `datasource` keys to a corpus. Every command that reads training data comes through here."""

import hashlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from audiotrain.checkpoints.folder import LABELS
from audiotrain.config.settings import Config
from audiotrain.corpus.addresses import is_address, public_addresses
from audiotrain.corpus.audit import Limits, read_record
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import Corpus, disk_cached
from audiotrain.corpus.load import load_corpus, local_paths_of
from audiotrain.corpus.reading import ReadOptions
from audiotrain.corpus.splits import hold_out_validation
from audiotrain.corpus.walking import LOG_ENDINGS, is_audio, list_folder, walk
from audiotrain.data.review import limits_of, review_corpus
from audiotrain.labelling.recordings import find_recordings
from audiotrain.utils import console
from audiotrain.utils.cache_store import cache_folder, key_of
from audiotrain.utils.destinations import LABELS_RECORD, LABELS_TABLE
from audiotrain.utils.errors import UserError, listing

KEY_OF_SPLIT = {"train": "train", "valid": "valid", "test": "evaluate"}
MAX_HASHED_BYTES = 1 << 26  # A larger file, such as a shard, is identified by its size and its time.


class Sources:
    """The data that a config names. The files are read on first use, and only once, so share one object for a start.

    Make a new object after the files have changed, as they do when a source is labelled. `borrowed` is as in
    `ReadOptions`.
    """

    def __init__(self, config: Config, borrowed: bool = False) -> None:
        self.settings = config
        self.cache = cache_folder(config.cache.path)
        self.limits: Limits = limits_of(config)
        self._borrowed = borrowed
        self._recordings: dict[str, list[Clip]] = {}

    def corpus(self, earlier: Sequence[Clip] = (), whole_clips: bool = False) -> Corpus:
        """The data as training takes it: audited, split, and then reviewed for the model family.

        `earlier` are the clips of a run that is resumed. They keep their order and their split, and new clips come
        last. With `whole_clips`, as for speech, no clip is divided for validation.
        """
        may_divide = not (whole_clips or self.limits.transcripts)
        corpus = hold_out_validation(self.audited, self.settings.datasource.valid_fraction, may_divide, earlier)
        if earlier:
            order = {identity_of(clip): position for position, clip in enumerate(earlier)}
            clips = sorted(corpus.clips, key=lambda clip: order.get(identity_of(clip), len(order)))
            corpus = replace(corpus, clips=clips)
        return review_corpus(self.settings, corpus)

    @cached_property
    def audited(self) -> Corpus:
        """The usable clips, with only the splits that the data itself gives."""
        if not self.settings.datasource.train:
            raise UserError("There is no data. Add dset=FOLDER for your own audio, or dset=demo to try things out.")
        corpus = self.read(self.by_split)
        notes = []
        for source, folder in self.labelled.items():
            notes.append(f"its transcripts are model-labelled. To correct them, edit {folder / LABELS_TABLE}")
            if (folder / LABELS_RECORD).is_file() and (new := self.not_yet_labelled(source, folder)):
                notes.append(f"not counted until training has transcribed them: {listing(clip.path for clip in new)}")
        return replace(corpus, notes=notes + corpus.notes)

    def read(self, by_split: Mapping[str, Sequence[str]], limits: Limits | None = None, **overrides: Any) -> Corpus:
        """Read and audit any sources by the `datasource` keys. `overrides` replace fields of the `ReadOptions`."""
        keys = self.settings.datasource
        options = ReadOptions(
            layout=keys.layout,
            columns=keys.columns,
            text_column=keys.text_column,
            encoding=keys.encoding,
            guess_files=keys.guess.files,
            guess_tables=keys.guess.tables,
            guess_splits=keys.guess.splits,
            guess_speakers=keys.guess.speakers,
            trim_silence=keys.trim_silence,
            language=self.settings.speech.language,
            borrowed=self._borrowed,
        )
        options = replace(options, **overrides)
        return load_corpus(by_split, self.cache, options, limits or self.limits, valid_fraction=0, indexed=True)

    @cached_property
    def by_split(self) -> dict[str, list[str]]:
        sources = {split: self.settings.datasource.paths(key) for split, key in KEY_OF_SPLIT.items()}
        return sources | {"train": self.with_label_tables(sources["train"])}

    # The files behind the data. They tell a change by the user from a change in how a release reads the same files.

    @cached_property
    def local_paths(self) -> list[str]:
        """The folders, tables and shards that the sources stand for. Nothing is downloaded."""
        sources = itertools.chain.from_iterable(self.by_split.values())
        return [path for source in sources for path in local_paths_of(source, self.cache)]

    @property
    def folders(self) -> list[str]:
        return list(dict.fromkeys(map(_folder_of, self.local_paths)))

    def files_digest(self, clips: Sequence[Clip]) -> str:
        """A hash of the names and content of `files_of` the sources. Audio counts by size: clips have its digest."""
        return _files_digest(clips, self.local_paths)

    # The labels that a run makes for recordings without transcripts. A label table belongs to the recordings that it
    # was made from, by their content. The name of its folder is only for people.

    @cached_property
    def label_folders(self) -> dict[str, Path]:
        """For each training source, where its labels are or would be. Empty unless the solver labels its data."""
        settings = self.settings
        if not (settings.task == "voice" and settings.datasource.label.use):
            return {}
        home = Path(settings.run_dir).expanduser() / LABELS
        tables = sorted(table.parent for table in home.glob(f"*/{LABELS_TABLE}"))
        folders: dict[str, Path] = {}
        for number, source in enumerate(settings.datasource.paths("train"), 1):
            path = public_addresses(source).rstrip("/") if is_address(source) else os.path.abspath(source)
            default = home / f"{f'{number}-' if number > 1 else ''}{os.path.basename(path)}"
            unclaimed = [folder for folder in tables if folder not in folders.values()]
            folders[source] = self._label_folder(source, default, unclaimed) if tables else default
        return folders

    @cached_property
    def labelled(self) -> dict[str, Path]:
        """The `label_folders` whose table has been written."""
        return {source: folder for source, folder in self.label_folders.items() if (folder / LABELS_TABLE).is_file()}

    def with_label_tables(self, sources: Sequence[str]) -> list[str]:
        """The sources, with each that the run has labelled replaced by the folder of its table."""
        return [str(self.labelled.get(source, source)) for source in sources]

    def recordings(self, source: str) -> list[Clip]:
        """Each usable audio file of a source, whole. A source that cannot be read has none."""
        if source not in self._recordings:
            try:
                with console.muted():
                    self._recordings[source] = find_recordings(source, self.cache)
            except UserError:
                self._recordings[source] = []
        return self._recordings[source]

    def not_yet_labelled(self, source: str, folder: Path) -> list[Clip]:
        """A source's recordings whose audio the labels in `folder` were not made from, under any name."""
        if not (folder / LABELS_RECORD).is_file():
            return self.recordings(source)
        record = read_record(folder)
        heard = {*record.digests.values(), *record.sounds.values()}
        return [clip for clip in self.recordings(source) if heard.isdisjoint((clip.digest.hex(), clip.recording.hex()))]

    def _label_folder(self, source: str, default: Path, tables: list[Path]) -> Path:
        """The folder of a table that has some of the source's recordings, or else a folder without a table."""
        paths = {clip.path for clip in self.recordings(source)}
        if not paths:
            return default
        for folder in sorted(tables, key=lambda folder: folder != default):
            if len(self.not_yet_labelled(source, folder)) < len(self.recordings(source)):
                return folder
            # By path too, so that a table keeps its corrections when its only recording is edited.
            table = load_corpus({"train": [str(folder)]}, self.cache, valid_fraction=0)
            if paths & {*(clip.path for clip in table.clips), *(problem.path for problem in table.problems)}:
                return folder
        numbered = (default.with_name(f"{default.name}-{number}") for number in itertools.count(2))
        return next(folder for folder in itertools.chain([default], numbered) if not (folder / LABELS_TABLE).exists())


def identity_of(clip: Clip) -> tuple[bytes, float, str]:
    """What makes a clip the same training example, whatever its file is called."""
    return clip.digest, clip.start, clip.text


def files_of(paths: Sequence[str], clips: Sequence[Clip]) -> Iterator[tuple[str, str]]:
    """The relative name and the path of each file under a source folder, beside a table or beside a clip."""
    listings = []
    for root in filter(os.path.isdir, paths):
        listings += [(folder, names, os.path.relpath(folder, root)) for folder, names in walk(root)]
    others = {*map(_folder_of, paths), *(os.path.dirname(clip.path) for clip in clips if not clip.member)}
    others -= {folder for folder, _, _ in listings}
    listings += [(folder, list_folder(folder)[0], ".") for folder in sorted(others) if os.path.isdir(folder)]
    for folder, names, relative_folder in listings:
        for name in names:
            path = os.path.join(folder, name)
            if not name.endswith(LOG_ENDINGS) and os.path.isfile(path):
                yield os.path.normpath(os.path.join(relative_folder, name)), path


@disk_cached
def _files_digest(clips: Sequence[Clip], paths: list[str]) -> str:
    named_files = [os.path.basename(path) for path in paths if not os.path.isdir(path)]
    return key_of(named_files, sorted((name, _content_id(path)) for name, path in files_of(paths, clips))).hex()


def _content_id(path: str) -> str:
    try:
        stat = os.stat(path)
        if is_audio(path):
            return str(stat.st_size)
        if stat.st_size > MAX_HASHED_BYTES:
            return f"{stat.st_size} {int(stat.st_mtime)}"
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:  # Another user's file, which no layout can open either.
        return ""


def _folder_of(path: str) -> str:
    return path if os.path.isdir(path) else os.path.dirname(path)
