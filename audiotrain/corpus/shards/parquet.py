"""Parquet files with the audio inside, as Hugging Face publishes datasets."""

import json
from collections.abc import Iterator
from typing import Any

from audiotrain.audio import Member
from audiotrain.audio.members import import_pyarrow
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import clean, clean_record, field_name
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.tables.rows import check_text_column, tidied, with_one_text_column
from audiotrain.utils.errors import first_line

NOT_AUDIO = ("image", "picture", "cover", "video", "midi")


def is_shard(path: str) -> bool:
    """Whether it holds audio, and does not just name some. One that is too damaged to tell counts."""
    pyarrow = import_pyarrow(path)
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            return _audio_column(pyarrow, file) is not None or _has_decoded_audio(file)
    except (pyarrow.ArrowException, OSError):
        return True


def read_parquet(path: str, reading: Reading) -> Iterator[Clip]:
    pyarrow = import_pyarrow(path)
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield from with_one_text_column(path, _rows(pyarrow, file, path, reading), reading)
    except (pyarrow.ArrowException, OSError) as error:
        reading.drop(path, "truncated", f"it is not a whole Parquet file ({first_line(error)}). Download it again")


def _rows(pyarrow: Any, file: Any, path: str, reading: Reading) -> Iterator[tuple[Clip, dict[str, str]]]:
    column = _audio_column(pyarrow, file)
    if column is None:
        reading.drop(path, "no audio", "no column holds audio files, and arrays of samples are not read")
        return
    schema = file.schema_arrow
    columns = [field.name for field in schema if _is_plain(pyarrow.types, field.type)]
    check_text_column(path, [field_name(name) for name in columns], reading)
    if pyarrow.types.is_struct(schema.field(column).type):
        columns.append(f"{column}.path")
    class_names = _class_names(schema.metadata or {})

    records = (record for batch in file.iter_batches(columns=columns) for record in batch.to_pylist())
    for row in range(file.metadata.num_rows):
        record: dict[str, Any] = next(records, {})
        original_name = clean((record.pop(column, None) or {}).get("path"))
        for name, names in class_names.items():
            if isinstance(record.get(name), int):
                record[name] = names.get(record[name], "")
        place = f"row {row + 1}"
        member = Member(path, f"{place}, {original_name}" if original_name else place, row, column=column)
        fields = tidied(reading.with_usual_names(clean_record(record)), reading)
        clip = reading.clip(str(member), fields, path, place)
        if clip:
            clip.member = member
            yield clip, fields


def _audio_column(pyarrow: Any, file: Any) -> str | None:
    """One of bytes, or of Hugging Face's {bytes, path}, that is not empty throughout."""
    leaves = [file.schema.column(number).path for number in range(file.metadata.num_columns)]
    candidates = []
    for field in file.schema_arrow:
        is_binary = pyarrow.types.is_binary(field.type) or pyarrow.types.is_large_binary(field.type)
        leaf = field.name if is_binary else f"{field.name}.bytes"
        if leaf in leaves and field.name.lower() not in NOT_AUDIO and _has_values(file.metadata, leaves.index(leaf)):
            candidates.append(field.name)
    return min(candidates, key=lambda name: "audio" not in name.lower(), default=None)


def _has_decoded_audio(file: Any) -> bool:
    return any(".array." in file.schema.column(number).path for number in range(file.metadata.num_columns))


def _has_values(metadata: Any, column: int) -> bool:
    for group in range(metadata.num_row_groups):
        chunk = metadata.row_group(group).column(column)
        if not chunk.is_stats_set or chunk.statistics.null_count < chunk.num_values:
            return True
    return False


def _is_plain(types: Any, kind: Any) -> bool:
    """Text, a number or a list of texts. Anything else may be large, and makes no tag."""
    if types.is_dictionary(kind):
        kind = kind.value_type
    if types.is_list(kind) or types.is_large_list(kind):
        return bool(types.is_string(kind.value_type) or types.is_large_string(kind.value_type))
    return bool(types.is_string(kind) or types.is_large_string(kind) or types.is_primitive(kind))


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    """Hugging Face stores a class, such as a genre, as a number, and the names apart."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {name: dict(enumerate(feature["names"])) for name, feature in features.items() if "names" in feature}
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}
