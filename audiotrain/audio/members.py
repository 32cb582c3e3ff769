"""Audio files that lie inside another file, and are read in place: a tar's members, and a Parquet file's cells."""

import os
import threading
from functools import lru_cache
from typing import Any, NamedTuple

from audiotrain.utils.errors import UserError, first_line
from audiotrain.utils.files import StrPath

ROW_GROUPS_KEPT = 3  # Reader threads work on neighbouring ones.
_parquet_lock = threading.Lock()  # So that threads which want one row group read it once.


class Member(NamedTuple):
    """Its bytes are found by `place`. Its `name` is only ever shown, since a shard may call a member anything."""

    shard: str
    name: str
    place: int  # In a tar, the offset of its first byte. In a Parquet file, its row.
    size: int = 0  # In a tar.
    column: str = ""  # In a Parquet file.

    def __str__(self) -> str:
        return f"{self.shard}::{self.name}"

    def read(self) -> bytes:
        """Raises OSError."""
        if self.column:
            return _parquet_cell(self)
        with open(self.shard, "rb") as file:
            file.seek(self.place)
            return file.read(self.size)


AudioRef = StrPath | Member  # Where a recording's bytes are.


def import_pyarrow(path: str) -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(f"Reading {path} needs pyarrow. Install it: pip install pyarrow") from error
    return pyarrow


def _parquet_cell(member: Member) -> bytes:
    pyarrow = import_pyarrow(member.shard)
    version = os.stat(member.shard).st_ctime_ns
    row = member.place
    try:
        with _parquet_lock:
            for group, rows in enumerate(_rows_in_groups(member.shard, version)):
                if row < rows:
                    cell = _row_group(member.shard, version, member.column, group)[row].as_py()
                    return (cell["bytes"] if isinstance(cell, dict) else cell) or b""
                row -= rows
    except pyarrow.ArrowException as error:
        raise OSError(first_line(error)) from error
    raise OSError("its row is gone")


@lru_cache(64)
def _rows_in_groups(path: str, version: int) -> list[int]:
    metadata = import_pyarrow(path).parquet.read_metadata(path)
    return [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]


@lru_cache(ROW_GROUPS_KEPT)
def _row_group(path: str, version: int, column: str, group: int) -> Any:
    """Parquet can be read by no less than this."""
    with import_pyarrow(path).parquet.ParquetFile(path) as file:
        return file.read_row_group(group, columns=[column], use_threads=False)[column]
