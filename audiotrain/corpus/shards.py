"""Reading shards, which hold the audio itself: WebDataset's tar files and Hugging Face's Parquet files."""

import json
import os
import re
import tarfile
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from audiotrain.audio.decoding import Member, import_pyarrow
from audiotrain.corpus import grouped
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import clean, clean_record, field_name
from audiotrain.corpus.reading import Reading, Row
from audiotrain.corpus.tables import check_text_column, clips_of_rows, tidied
from audiotrain.corpus.textfiles import GZIP_SIGNATURE, BadText, parse_json
from audiotrain.corpus.walking import HIDDEN_NAME, is_audio, stem_of
from audiotrain.utils import console
from audiotrain.utils.errors import first_line

TAR_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
NUMBERED_SHARD = re.compile(r"(.*)-\d+-of-(\d+)(?:-\w+)?\.\w+")
TEXT_ENDINGS = (".normalized.txt", ".transcript.txt", ".caption.txt", ".txt", ".text", ".lab", ".transcript")
MAX_SIDECAR_BYTES = 1 << 24
NEMO_MANIFEST = "tarred_audio_manifest.json"  # NeMo keeps the fields of all its shards' members in this file.
NOT_AUDIO_COLUMNS = ("image", "picture", "cover", "video", "midi")

RecordsByMember = dict[str, list[dict[str, Any]]]


def is_shard(path: str) -> bool:
    """True for a tar file, and for a Parquet file that holds audio or is too damaged to tell."""
    if not path.lower().endswith(".parquet"):
        return path.lower().endswith(TAR_ENDINGS)
    pyarrow = import_pyarrow(path)
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            has_decoded_audio = any(".array." in leaf for leaf in _leaf_columns(file))
            return has_decoded_audio or _audio_column(pyarrow, file) is not None
    except (pyarrow.ArrowException, OSError):
        return True


def read_shards(paths: Sequence[str], root: str, reading: Reading) -> list[Clip]:
    """The clips of some shards. A shard's name, or that of a folder below `root`, may give its split."""
    clips = []
    nemo_rows: dict[str, RecordsByMember] = {}  # By folder.
    with console.progress("Listing shards", len(paths)) as advance:
        for path in paths:
            *folders, name = os.path.relpath(path, root).split(os.sep)
            words = re.findall("[a-z]+", name.lower())
            split = reading.guess_split([*words, *(folder.partition(".")[0] for folder in reversed(folders))])
            if path.lower().endswith(".parquet"):
                shard_clips = _read_parquet(path, reading)
            else:
                folder = os.path.dirname(path)
                if folder not in nemo_rows:
                    manifest = os.path.join(folder, NEMO_MANIFEST)
                    records = (record for _, record in reading.records(manifest)) if os.path.isfile(manifest) else ()
                    nemo_rows[folder] = grouped(records, lambda record: str(record.get("audio_filepath")))
                shard_clips = list(_read_tar(path, nemo_rows[folder], reading))
            for clip in shard_clips:
                clip.split = clip.split or split
            clips += shard_clips
            advance(1)
    return clips


def note_missing_shards(paths: Sequence[str], reading: Reading) -> None:
    """A download that was stopped leaves only some of the shards named like `train-00001-of-00009`."""
    matches = filter(None, map(NUMBERED_SHARD.fullmatch, paths))
    for (start, total), present in Counter((match[1], int(match[2])) for match in matches).items():
        if present < total:
            reading.note(f"only {present:,} of the {total:,} shards {start}-* are here")


# Tar files. Members that share a stem are one clip's audio, fields and text.


def _read_tar(path: str, nemo_rows: RecordsByMember, reading: Reading) -> Iterator[Clip]:
    members: dict[str, Member] = {}
    sidecars: dict[str, bytes] = {}
    with open(path, "rb") as file:
        for entry in _intact_entries(path, file, reading):
            name = entry.name.removeprefix("./")
            if not entry.isreg() or entry.issparse() or HIDDEN_NAME.fullmatch(name.rpartition("/")[2]):
                continue
            if name in members:
                reading.warn(f"{path}::{name}", "duplicate", "two members have that name, and the later is read")
            if is_audio(name):
                members[name] = Member(path, name, entry.offset_data, entry.size)
            elif name.endswith((".json", *TEXT_ENDINGS)) and entry.size <= MAX_SIDECAR_BYTES:
                file.seek(entry.offset_data)
                sidecars[name] = file.read(entry.size)

    for member in members.values():
        try:
            fields = _sidecar_fields(member, sidecars, reading)
        except BadText as error:
            reading.warn(error.path, "bad sidecar", error.cause)
            fields = {}
        for row in map(clean_record, nemo_rows.get(member.name, [{}])):
            if clip := reading.clip(str(member), reading.with_standard_names(row | fields), path, member.name):
                clip.member = member
                yield clip


def _intact_entries(path: str, file: BinaryIO, reading: Reading) -> Iterator[tarfile.TarInfo]:
    """The entries before any damage, which is recorded as a problem."""
    if file.read(2) == GZIP_SIGNATURE or not path.lower().endswith(".tar"):
        reading.drop(path, "compressed shard", "it cannot be read in place. Make it a plain .tar, as gunzip does")
        return
    size = os.fstat(file.fileno()).st_size
    file.seek(0)
    count = 0
    try:
        with tarfile.TarFile(fileobj=file) as tar:
            for entry in tar:
                if entry.offset_data + entry.size > size:
                    break
                count += 1
                yield entry
            # tarfile takes a cut or a damaged header for the archive's end. The real end is a block of zeros.
            file.seek(tar.offset)
            is_intact = file.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)
    except tarfile.TarError:
        is_intact = False
    if not is_intact:
        reading.drop(path, "truncated", f"the shard breaks off after {count:,} whole members. Download it again")


def _sidecar_fields(member: Member, sidecars: dict[str, bytes], reading: Reading) -> dict[str, str]:
    folder, slash, name = member.name.rpartition("/")
    stems = (member.name, stem_of(member.name), folder + slash + name.partition(".")[0])

    def sidecar(endings: tuple[str, ...]) -> tuple[str, str]:
        """The display name and the text of the first sidecar that exists."""
        for candidate in (stem + ending for ending in endings for stem in stems):
            if candidate in sidecars:
                shown = f"{member.shard}::{candidate}"
                return shown, reading.text(shown, sidecars[candidate])
        return "", ""

    json_name, json_text = sidecar((".json",))
    record = parse_json(json_name, json_text) if json_name else {}
    if not isinstance(record, dict):
        raise BadText(json_name, "it is not a JSON object")
    _, text = sidecar(TEXT_ENDINGS)
    return clean_record(record) | ({"text": clean(text)} if text.strip() else {})


# Parquet files


def _read_parquet(path: str, reading: Reading) -> list[Clip]:
    pyarrow = import_pyarrow(path)
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            column = _audio_column(pyarrow, file)
            if column is None:
                reading.drop(path, "no audio", "no column holds audio files, and arrays of samples are not read")
                return []
            schema = file.schema_arrow
            columns = [field.name for field in schema if _can_be_a_tag(pyarrow.types, field.type)]
            check_text_column(path, [field_name(name) for name in columns], reading)
            if pyarrow.types.is_struct(schema.field(column).type):
                columns.append(f"{column}.path")
            records = [record for batch in file.iter_batches(columns=columns) for record in batch.to_pylist()]
            records += [{} for _ in range(len(records), file.metadata.num_rows)]  # If there is only audio.
    except (pyarrow.ArrowException, OSError) as error:
        reading.drop(path, "truncated", f"it is not a whole Parquet file ({first_line(error)}). Download it again")
        return []

    class_names = _class_names(schema.metadata or {})
    rows, members = [], {}
    for index, record in enumerate(records):
        original_name = clean((record.pop(column, None) or {}).get("path"))
        for name, names in class_names.items():
            if isinstance(record.get(name), int):
                record[name] = names.get(record[name], "")
        place = f"row {index + 1}"
        member = Member(path, f"{place}, {original_name}" if original_name else place, index, column=column)
        members[str(member)] = member
        fields = tidied(reading.with_standard_names(clean_record(record)), reading)
        rows.append((str(member), Row(place, str(member), fields)))
        record.clear()  # To save memory.
    clips = clips_of_rows(path, rows, reading)
    for clip in clips:
        clip.member = members[clip.path]
    return clips


def _leaf_columns(file: Any) -> list[str]:
    return [file.schema.column(number).path for number in range(file.metadata.num_columns)]


def _audio_column(pyarrow: Any, file: Any) -> str | None:
    """A column of bytes, or of Hugging Face's {bytes, path}, that is not null throughout."""
    leaves = _leaf_columns(file)
    candidates = []
    for field in file.schema_arrow:
        is_binary = pyarrow.types.is_binary(field.type) or pyarrow.types.is_large_binary(field.type)
        leaf = field.name if is_binary else f"{field.name}.bytes"
        if leaf in leaves and field.name.lower() not in NOT_AUDIO_COLUMNS:
            chunks = (file.metadata.row_group(group).column(leaves.index(leaf)) for group in range(file.num_row_groups))
            if any(not chunk.is_stats_set or chunk.statistics.null_count < chunk.num_values for chunk in chunks):
                candidates.append(field.name)
    return min(candidates, key=lambda name: "audio" not in name.lower(), default=None)


def _can_be_a_tag(types: Any, kind: Any) -> bool:
    """True for text, a number or a list of texts. Other columns may be large, and are not read."""
    if types.is_dictionary(kind):
        kind = kind.value_type
    if types.is_list(kind) or types.is_large_list(kind):
        return bool(types.is_string(kind.value_type) or types.is_large_string(kind.value_type))
    return bool(types.is_string(kind) or types.is_large_string(kind) or types.is_primitive(kind))


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    """Hugging Face stores a class label, such as a genre, as a number, and keeps the names in the metadata."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {name: dict(enumerate(feature["names"])) for name, feature in features.items() if "names" in feature}
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}
