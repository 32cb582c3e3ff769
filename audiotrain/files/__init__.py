"""The one gate for writing. No other package creates, replaces, moves or deletes a file by itself.

A command first clears each path that the user named, with `destinations`, and then writes there with these.
"""

from audiotrain.files.operations import (
    StrPath,
    append_text,
    atomic,
    binary_stdout,
    copy,
    create,
    delete,
    link,
    make_folder,
    move,
    staged_folder,
    touch,
    write_at,
    write_bytes,
    write_text,
    writing,
)

__all__ = [
    "StrPath",
    "append_text",
    "atomic",
    "binary_stdout",
    "copy",
    "create",
    "delete",
    "link",
    "make_folder",
    "move",
    "staged_folder",
    "touch",
    "write_at",
    "write_bytes",
    "write_text",
    "writing",
]
