"""`load_corpus`: from the paths that a user gives to an audited corpus. It detects each path's layout and reads it."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

from audiotrain import migrate
from audiotrain.corpus import demo, remote, walking
from audiotrain.corpus.addresses import is_address, local_paths
from audiotrain.corpus.audit import BY_FILE, Limits, audit_clips
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import Corpus, Index
from audiotrain.corpus.fields import split_of
from audiotrain.corpus.folders import read_audio_files, speakers_from_folders
from audiotrain.corpus.layouts import Folder, Layout, PlugIn, Shards, Table
from audiotrain.corpus.reading import Reading, ReadOptions
from audiotrain.corpus.shards import TAR_ENDINGS, is_shard, note_missing_shards, read_shards
from audiotrain.corpus.splits import hold_out_validation, settle_given_splits
from audiotrain.corpus.summary import notes_on_unread
from audiotrain.corpus.tables import read_table, refuse_conflicts
from audiotrain.corpus.walking import Tree, audio_in, first_bytes, is_audio, list_folder, stem_of, survey, walk
from audiotrain.utils import destinations, registry
from audiotrain.utils.errors import UserError, listing, suggest
from audiotrain.utils.importing import collecting

DEMO = "//demo"
WITHOUT_MANIFESTS = (Folder.kind, Shards.kind)
# The built-in layouts that have manifests, in the order that they are tried.
LAYOUTS: dict[str, Layout] = {
    kind: registry.lookup("layout", kind)() for kind in registry.BUILT_IN["layout"] if kind not in WITHOUT_MANIFESTS
}
KNOWN_BY_FILE_NAME = ("audiocraft", "kaldi", "lhotse")


@collecting(False)  # There may be a million clips, and they hold no reference cycles.
def load_corpus(
    sources: Mapping[str, Sequence[str]],
    cache: Path,
    options: ReadOptions = ReadOptions(),
    limits: Limits = Limits(),
    valid_fraction: float = 0.05,
    indexed: bool = False,
) -> Corpus:
    """Read, audit and split the sources, which are listed under "train", and perhaps under "valid" and "test".

    With `indexed`, a large corpus is mapped from its index, and is read again only when one of its files has changed.
    """
    reading = Reading(options, is_speech=limits.transcripts or options.whole_files)
    paths = {
        split: [remote.fetch(one, cache, reading) if is_address(one) else local_paths_of(one, cache) for one in given]
        for split, given in sources.items()
    }
    index = Index(cache, paths, options, limits) if indexed else None
    corpus = index.open() if index else None
    if corpus is None:
        corpus = _read_and_audit(paths, limits, cache, reading)
        if index:
            all_paths = [path for given in paths.values() for source in given for path in source]
            corpus = index.store(corpus, all_paths, reading.folders, reading.uses_working_folder)
    return hold_out_validation(corpus, valid_fraction)


def local_paths_of(source: str, cache: Path) -> list[str]:
    """Where a source's files are on this machine. A URL stands for its copy in the cache, which may be stale."""
    if source == DEMO:
        return [str(demo.ensure(cache))]
    return [str(remote.mirrored_folder(source, cache))] if is_address(source) else local_paths(source)


def _read_and_audit(paths: Mapping[str, list[list[str]]], limits: Limits, cache: Path, reading: Reading) -> Corpus:
    """`paths` has, for each split and each of its sources, the absolute paths that the source stands for."""
    layouts: dict[str, str] = {}  # By path.
    clips: list[Clip] = []
    for split, sources in paths.items():
        for index, source in enumerate(sources):
            # AudioCraft's examples give one folder for every split. Its problems are reported once.
            is_repeat = all(path in layouts for path in source)
            if is_repeat and split == "test":
                continue
            listed = []
            for path in source:
                is_from_pattern = len(source) > 1
                if is_from_pattern and is_audio(path) and destinations.is_generated_audio(path):
                    reading.unread[path] = walking.GENERATED
                    continue
                layouts[path], path_clips = read_layout(path, reading.trial() if is_repeat else reading)
                listed += path_clips
            listed.sort(key=BY_FILE)  # Each source by itself, so that moving a source does not reorder the clips.
            wanted = _clips_for_split(split, listed, has_valid_source=bool(paths.get("valid")))
            if len(wanted) < len(listed):
                reading.unread |= {clip.path: walking.OTHER_SPLIT for clip in listed}
            for clip in wanted:
                clip.source = index
            clips += wanted
        if split == "train" and len(sources) > 1 and not any(clip.member for clip in clips):
            speakers_from_folders(clips, [os.path.dirname(clip.path) for clip in clips], None, reading)
    if reading.options.first_release:
        clips.sort(key=BY_FILE)

    if reading.unread:  # A file that one source skips may be listed by another.
        known = {clip.path for clip in clips} | {problem.path for problem in reading.problems if problem.dropped}
        reading.unread = {path: reason for path, reason in reading.unread.items() if path not in known}
    clips = audit_clips(clips, limits, cache, reading)
    notes = [*reading.notes.values(), *notes_on_unread(reading.unread), *settle_given_splits(clips)]
    layout = " + ".join(dict.fromkeys(layouts.values()))
    return Corpus(layout, clips, reading.problems, notes, unread=list(reading.unread.items()))


def _clips_for_split(split: str, clips: list[Clip], has_valid_source: bool) -> list[Clip]:
    """The clips that a source adds when it is given for `split`, though it may have splits of its own."""
    if split != "train":
        clips = [clip for clip in clips if clip.split == split] or clips
        for clip in clips:
            clip.split = split
    elif has_valid_source:
        clips = [clip for clip in clips if clip.split != "valid"] or clips
        for clip in clips:
            if clip.split != "test":
                clip.split = "train"
    return clips


# Detecting the layout of one path


def read_layout(path: str, reading: Reading) -> tuple[str, list[Clip]]:
    """The kind of layout at an absolute path, and its clips as the manifests describe them, before the audit."""
    forced = reading.options.layout
    layouts: dict[str, Layout] = {}
    if forced is None:
        layouts = {kind: PlugIn(kind) for kind in registry.plug_in_kinds("layout")} | LAYOUTS
    elif forced not in WITHOUT_MANIFESTS:
        layouts = {forced: LAYOUTS.get(forced) or PlugIn(forced)}
    try:
        return _read_folder(path, layouts, reading) if os.path.isdir(path) else _read_file(path, layouts, reading)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from error


def _read_file(path: str, layouts: dict[str, Layout], reading: Reading) -> tuple[str, list[Clip]]:
    folder, name = os.path.split(path)
    if not os.path.exists(path):
        hint = suggest(name, os.listdir(folder) if os.path.isdir(folder) else [])
        raise UserError(f"{path} does not exist.{hint} Give a folder of audio, or a table that lists some.")
    if is_audio(path):
        return Folder.kind, list(Folder().read(path, reading))
    if path.lower().endswith((".srt", ".vtt", ".textgrid")):
        raise UserError(f"{path} is timed text. Give the recording that it lies beside, or their folder.")

    def claims(kind: str) -> bool:
        if isinstance(layouts[kind], PlugIn):
            return path in layouts[kind].manifests(folder, list_folder(folder)[0])
        return kind in KNOWN_BY_FILE_NAME and bool(layouts[kind].manifests(folder, [name.lower()]))

    kind = reading.options.layout or next(filter(claims, layouts), "")
    kind = kind or (Shards.kind if is_shard(path) else Table.kind)  # A table may have any name.
    if kind == Shards.kind:
        return kind, Shards().read(path, reading)
    if kind == Folder.kind:
        raise UserError(f"datasource.layout={kind} needs a folder, and {path} is a file.")
    clips = list(layouts[kind].read(path, reading))
    # The manifest's own folder may be a home folder, so only the folders that it takes audio from are listed.
    folders = filter(os.path.isdir, sorted({os.path.dirname(clip.path) for clip in clips}))
    _count_unlisted([(folder, list_folder(folder)[0]) for folder in folders], clips, reading)
    return kind, clips


def _read_folder(root: str, layouts: dict[str, Layout], reading: Reading) -> tuple[str, list[Clip]]:
    """Read the shards or the manifests under a folder. If it has neither, read its audio files."""
    tree, unread = survey(root)
    reading.unread |= unread
    if reading.options.first_release:
        tree = migrate.first_release_tree(tree, root, is_audio)
    manifests = _find_manifests(tree, layouts)
    in_shards = None if reading.options.first_release else _clips_in_shards(tree, root, manifests, reading)
    if in_shards is not None:
        return Shards.kind, in_shards
    if not manifests:
        return _read_without_manifests(tree, root, reading)

    clips_by_manifest = {}
    for path, kind in manifests.items():
        clips_by_manifest[path] = list(layouts[kind].read(path, reading))
        if kind == Table.kind:
            refuse_conflicts(path, clips_by_manifest[path], reading)
    if [os.path.dirname(path) for path in manifests] != [root]:
        reading.note(f"read {_names_below(root, list(manifests))}")
    clips = _joined(clips_by_manifest, tree, root, reading)
    kinds = list(dict.fromkeys(manifests.values()))
    if kinds == [Table.kind]:  # The other layouts come with many files that they do not need.
        _note_unread_tables([path for path in _possible_tables(tree) if path not in manifests], root, reading)
    return " + ".join(kinds), clips


def _find_manifests(tree: Tree, layouts: dict[str, Layout]) -> dict[str, str]:
    """The layout of each manifest, by path. The first layout to claim a folder also gets its subfolders."""
    manifests: dict[str, str] = {}
    claimed = None  # In a tree, a folder's subfolders come straight after it.
    for folder, names in tree:
        if claimed and folder.startswith(claimed):
            continue
        for kind, layout in layouts.items():
            if paths := layout.manifests(folder, names):
                manifests |= dict.fromkeys(paths, kind)
                claimed = os.path.join(folder, "")
                break
    return manifests


def _clips_in_shards(tree: Tree, root: str, manifests: dict[str, str], reading: Reading) -> list[Clip] | None:
    """None unless the shards are the corpus. An archive beside as many loose audio files is only their backup."""
    loose_files = sum(1 for _ in audio_in(tree)) if reading.options.layout is None else 0
    has_other_layout = any(kind != Table.kind for kind in manifests.values()) or (loose_files and manifests)
    if has_other_layout or reading.options.layout not in (None, Shards.kind):
        return None
    # A Parquet file beside loose audio is no reason to ask the user to install pyarrow.
    endings = TAR_ENDINGS if loose_files and not find_spec("pyarrow") else (*TAR_ENDINGS, ".parquet")
    files = (os.path.join(folder, name) for folder, names in tree for name in names if name.lower().endswith(endings))
    shards = list(filter(is_shard, files))
    if not shards:
        return None
    trial = reading.trial()
    note_missing_shards(shards, trial)
    clips = read_shards(shards, root, trial)
    if loose_files and len(clips) <= loose_files:
        names = _names_below(root, shards)
        reading.note(f"not read: {names}. datasource.layout=shards reads the audio in those, and no other")
        return None
    _count_unlisted(tree, [], reading)
    reading.adopt(trial)
    return clips


def _joined(
    clips_by_manifest: dict[str, list[Clip]], tree: Tree, root: str, reading: Reading, any_word: bool = False
) -> list[Clip]:
    """The clips of all the manifests, with the splits and speakers that the manifests' names and folders give."""
    clips: list[Clip] = []
    folders: list[str] = []
    for path, listed in clips_by_manifest.items():
        *parents, name = os.path.relpath(path, root).split(os.sep)
        split = reading.guess_split([name if any_word else name.partition(".")[0]], any_word)
        split = split or reading.guess_split(parent.partition(".")[0] for parent in reversed(parents))
        for clip in listed:
            clip.split = clip.split or split
        clips += listed
        folders += [os.path.dirname(path)] * len(listed)
    if reading.options.guess_speakers and len(set(folders)) == 1:
        folders = [os.path.dirname(clip.path) for clip in clips]
    speakers_from_folders(clips, folders, root, reading)
    _count_unlisted(tree, clips, reading)
    return clips


def _count_unlisted(tree: Tree, clips: list[Clip], reading: Reading) -> None:
    listed = {clip.path for clip in clips}
    for path in audio_in(tree):
        if path not in listed:
            reading.unread.setdefault(path, walking.UNLISTED)


def _names_below(root: str, paths: Sequence[str], most: int = 8) -> str:
    return listing([os.path.relpath(path, root) for path in paths], most)


# Folders without a standard manifest. A table of another name, such as `train_list.txt`, may still describe them.

TABLE_EXTENSIONS = (".csv", ".tsv", ".list", ".jsonl", ".parquet", ".xlsx", ".ods")
# Most .txt and .json files are not tables, so only these names are tried.
TEXT_TABLE = re.compile(
    r".*(list|manifest|metadata|transcri|caption|train|val|dev|test|label|prompts).*\.(txt|json)|.*\.data"
)
LIBRI_TABLE = re.compile(r"\d+[-_]\d+\.")  # LibriTTS has one in each chapter, and it adds nothing to the sidecars.
TEXT_EXTENSIONS = ("", ".txt", ".text", ".json", ".xml", ".yaml", ".yml", ".dat", ".lst", ".trn", ".stm", ".mlf")
BYTES_SEARCHED = 1 << 16
TABLES_EXPLAINED = 4


def _read_without_manifests(tree: Tree, root: str, reading: Reading) -> tuple[str, list[Clip]]:
    options = reading.options
    # A model's own output is not training data, unless a standard manifest lists it.
    generated = {path: walking.GENERATED for path in audio_in(tree) if destinations.is_generated_audio(path)}
    reading.unread |= generated
    tree = [(folder, [name for name in names if os.path.join(folder, name) not in generated]) for folder, names in tree]
    from_sidecars = reading.trial()
    clips = list(read_audio_files(tree, root, from_sidecars))
    lacks_captions = sum(clip.captioned for clip in clips) < len(clips) / 2

    tables = list(_possible_tables(tree))
    trials: dict[str, Reading] = defaultdict(reading.trial)
    errors: dict[str, UserError] = {}

    @lru_cache(None)
    def try_table(path: str) -> list[Clip]:
        # The table's file names start at the nearest folder above it that holds audio, which `filelists/` does not.
        folder = os.path.dirname(path)
        while len(folder) > len(root) and not any(audio_in(walk(folder))):
            folder = os.path.dirname(folder)
        try:
            return read_table(path, trials[path], folder)
        except UserError as error:
            errors[path] = error
            return []

    if lacks_captions and options.guess_tables and options.layout in (None, Table.kind) and not options.first_release:
        chosen = _tables_describing(tree, {path: try_table(path) for path in _shallowest(tables)})
        if chosen:
            names = _names_below(root, list(chosen))
            reading.note(f"read {names}, whose rows name this audio (datasource.guess.tables=false turns that off)")
            for path in chosen:
                reading.adopt(trials[path])
            clips = _joined(chosen, tree, root, reading, any_word=True)
            _note_unread_tables([path for path in tables if path not in chosen], root, reading)
            return Table.kind, clips
    if options.layout not in (None, Folder.kind):
        raise UserError(f"{root} holds nothing in the {options.layout} layout. Leave out datasource.layout.")

    reading.adopt(from_sidecars)
    speakers_from_folders(clips, [os.path.dirname(clip.path) for clip in clips], root, reading)
    if lacks_captions and not options.layout:
        tables += [path for path in _texts_naming_audio(tree) if path not in tables]
        for path in _shallowest(tables, TABLES_EXPLAINED):
            listed = try_table(path)
            if path in errors:
                if (options.columns or options.text_column) and not options.borrowed:
                    raise errors[path]  # The user clearly meant a table to be read.
                reading.note(str(errors[path]))
            elif missing := next((problem for problem in trials[path].problems if problem.reason == "missing"), None):
                reading.note(f"{os.path.basename(missing.path)} is missing: {missing.detail}")
            elif listed and not any(clip.captioned for clip in listed):
                fix = "datasource.text_column picks a column"
                reading.note(f"the rows of {path} name this audio, but hold no text ({fix})")
    _note_unread_tables(tables, root, reading)
    return Folder.kind, clips


def _possible_tables(tree: Tree) -> Iterator[str]:
    for folder, names in tree:
        if "metrics.jsonl" in names and destinations.is_run(folder):
            continue
        audio_stems = {name.partition(".")[0] for name in names if is_audio(name)}
        for name in names:
            lower, stem = name.lower().removesuffix(".gz"), name.partition(".")[0]
            is_sidecar = stem in audio_stems or stem.rpartition("_")[0] in audio_stems
            is_table = lower.endswith(TABLE_EXTENSIONS) and not LIBRI_TABLE.match(name)
            if is_table or (not is_sidecar and TEXT_TABLE.fullmatch(lower)):
                yield os.path.join(folder, name)


def _tables_describing(tree: Tree, clips_by_table: dict[str, list[Clip]]) -> dict[str, list[Clip]]:
    """The tables that together caption at least half of the audio, and no file twice. There may be none."""
    captioned = {path: {clip.path for clip in clips if clip.captioned} for path, clips in clips_by_table.items()}
    tables = sorted(filter(captioned.get, captioned))
    split_tables = [path for path in tables if split_of(os.path.basename(path), any_word=True)]
    audio_files = sum(1 for _ in audio_in(tree))
    for chosen in (tables, split_tables):  # A list of everything may lie beside the lists of the splits.
        files = [file for path in chosen for file in captioned[path]]
        if len(set(files)) == len(files) >= audio_files / 2:
            return {path: clips_by_table[path] for path in chosen}
    return {}


def _texts_naming_audio(tree: Tree) -> list[str]:
    """Text files of any format that mention several of the audio files, and so may hold their captions."""
    stems = {stem_of(os.path.basename(path)) for path in audio_in(tree)}
    paths = [
        os.path.join(folder, name)
        for folder, names in tree
        for name in names
        if os.path.splitext(name)[1].lower() in TEXT_EXTENSIONS and name.partition(".")[0] not in stems
    ]
    ids = {stem for stem in stems if not stem.isalpha()}  # A plain word may occur in any text.
    starts = {path: first_bytes(path, BYTES_SEARCHED).decode(errors="replace") for path in _shallowest(paths)}
    return [path for path, text in starts.items() if len(ids.intersection(re.findall(r"[\w-]+", text))) > 1]


def _note_unread_tables(paths: Sequence[str], root: str, reading: Reading) -> None:
    if paths:
        names = _names_below(root, paths, TABLES_EXPLAINED)
        reading.note(f"not read: {names}. To use one as the table of clips, give its path as dset")


def _shallowest(paths: Sequence[str], most: int = 24) -> list[str]:
    return sorted(paths, key=lambda path: path.count(os.sep))[:most]
