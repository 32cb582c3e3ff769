"""What `dset` may be besides a plain path: a URL, or a pattern. The config imports this, so it stays light."""

import glob
import os
import re
from typing import Any

from audiotrain.utils.errors import without_credentials

ADDRESS = re.compile(r"[a-z][a-z\d+]+://", re.IGNORECASE)
NUMBER_RANGE = re.compile(r"\{(\d{1,6})\.\.(\d{1,6})\}")


def is_address(source: str) -> bool:
    return ADDRESS.match(source) is not None


def public_addresses(value: Any) -> Any:
    """A copy of nested plain values in which every URL has lost its user, password and query string."""
    if isinstance(value, dict):
        return {name: public_addresses(item) for name, item in value.items()}
    if isinstance(value, list):
        return [public_addresses(item) for item in value]
    if isinstance(value, str) and is_address(value):
        return without_credentials(value.partition("?")[0])
    return value


def with_ranges_expanded(pattern: str) -> list[str]:
    """The names that a WebDataset pattern such as `shard-{000..002}.tar` stands for."""
    match = NUMBER_RANGE.search(pattern)
    if not match:
        return [pattern]
    numbers = (str(number).zfill(len(match[1])) for number in range(int(match[1]), int(match[2]) + 1))
    endings = with_ranges_expanded(pattern[match.end() :])
    return [pattern[: match.start()] + number + ending for number in numbers for ending in endings]


def local_paths(source: str) -> list[str]:
    """The absolute paths that a path or a pattern stands for. They need not exist."""
    path = os.path.abspath(os.path.expanduser(source))
    if os.path.lexists(path):
        return [path]
    paths = []
    for pattern in with_ranges_expanded(path):
        paths += (sorted(glob.glob(pattern, recursive=True)) if "*" in pattern else []) or [pattern]
    return paths
