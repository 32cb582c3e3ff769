"""Listing and reading files through fsspec, on a connection that may drop at any moment."""

import re
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from audiotrain.corpus.addresses import public_addresses, with_ranges_expanded
from audiotrain.utils.errors import UserError, first_line

HUB_PAGE = re.compile(r"https://(?:huggingface\.co|hf\.co)/datasets/([^/]+/[^/?#]+)(?:/(?:tree|blob|resolve)/([^/]+))?")
VERSION_FIELDS = ("blob_id", "ETag", "etag", "md5Hash", "Last-Modified", "LastModified", "mtime", "modify", "created")
ATTEMPTS = 8  # In a row, with no progress.
FIRST_WAIT_SECONDS = 0.05
SILENCE_SECONDS = 60
LARGEST_PIECE = 1 << 24
SMALLEST_PIECE = 1 << 12
MAX_DEPTH = 12  # An index page may link back to itself under ever longer names.
REFUSALS = (400, 401, 403, 404, 410)
ADVICE = "Check the address, and that you are logged in and allowed to read it. A signed address may have expired."
HUB_ADVICE = "If the dataset is gated or private, accept its terms on its page and log in with `hf auth login`."

Result = TypeVar("Result")


class RemoteError(UserError):
    """The server cannot be reached, or keeps failing."""


class Refused(RemoteError):
    """It answers, and will not give that file."""


class RemoteFile(NamedTuple):
    path: str  # As fsspec knows it.
    name: str  # Below the source's folder, as the server gives it.
    size: int | None
    version: str


class Server:
    def __init__(self, address: str) -> None:
        import fsspec

        self.address = public_addresses(address)  # For messages.
        self.is_http = address.lower().startswith(("http://", "https://")) and not HUB_PAGE.match(address)
        try:
            options = _http_options() if self.is_http else {}
            self.files, self.path = fsspec.url_to_fs(_for_fsspec(address), skip_instance_cache=True, **options)
        except (ImportError, ValueError, OSError) as error:
            raise UserError(f"Cannot open {self.address}: {first_line(error)}.") from None

    def listing(self) -> tuple[list[RemoteFile], bool]:
        """The files that the address stands for, and whether it is a folder."""
        paths = [path for pattern in with_ranges_expanded(self.path) for path in self._matches(pattern)]
        if paths == [self.path] and self._is_folder(self.path):
            root = self.path.rstrip("/") + "/"
            return sorted(self._files_under(root)), True
        root = re.split(r"[{*?]", self.path)[0].rpartition("/")[0] + "/"
        return [self.file(path, root) for path in paths], False

    def file(self, path: str, root: str, info: dict[str, Any] | None = None) -> RemoteFile:
        info = info or self._retrying(path, lambda: self.files.info(path))
        version = next((str(info[field]) for field in VERSION_FIELDS if info.get(field)), "")
        name = path.removeprefix(root)
        return RemoteFile(path, unquote(name.partition("?")[0]) if self.is_http else name, info.get("size"), version)

    def pieces(self, file: RemoteFile, start: int) -> Iterator[tuple[int, bytes]]:
        """Its bytes from `start` on, each piece with its offset. A server without ranges starts again from 0."""
        piece_size = LARGEST_PIECE
        has_ranges = file.size is not None
        furthest = start
        failures = 0
        while True:
            try:
                for offset, piece in self._ranges(file, start, piece_size) if has_ranges else self._stream(file):
                    yield offset, piece
                    start = offset + len(piece)
                    failures = 0 if start > furthest else failures
                    furthest = max(furthest, start)
                return
            except Exception as error:  # Each file system raises kinds of its own.
                if has_ranges and "range requests" in str(error):
                    has_ranges = False
                    continue
                # A connection that never lasts for a large piece may last for a small one.
                piece_size = max(min(piece_size, file.size or piece_size) // 4, SMALLEST_PIECE)
                failures += 1
                self._wait_or_raise(file.path, error, failures)

    def _ranges(self, file: RemoteFile, start: int, piece_size: int) -> Iterator[tuple[int, bytes]]:
        assert file.size is not None
        options = {"size": file.size} if self.is_http else {}
        with self.files.open(file.path, "rb", cache_type="none", **options) as source:
            source.seek(start)
            while start < file.size:
                piece = source.read(min(piece_size, file.size - start))
                if not piece:
                    raise OSError("it ends early")
                yield start, piece
                start += len(piece)

    def _stream(self, file: RemoteFile) -> Iterator[tuple[int, bytes]]:
        offset = 0
        with self.files.open(file.path, "rb", block_size=0) as source:
            for piece in iter(lambda: source.read(LARGEST_PIECE), b""):
                yield offset, piece
                offset += len(piece)
        if file.size not in (None, offset):
            raise OSError("it ends early")

    def _matches(self, pattern: str) -> list[str]:
        if "*" not in pattern:
            return [pattern]
        return sorted(self._retrying(pattern, lambda: self.files.glob(pattern)))

    def _is_folder(self, path: str) -> bool:
        info = self._retrying(path, lambda: self.files.info(path))
        return info["type"] == "directory" or info.get("mimetype") == "text/html"

    def _files_under(self, root: str, folder: str = "", depth: int = 0) -> Iterator[RemoteFile]:
        folder = folder or root
        for entry in self._retrying(folder, lambda: self.files.ls(folder, detail=True)):
            name = entry["name"].removeprefix(folder).rstrip("/")
            is_other_link = self.is_http and re.search("[?#:]", name)
            if not name or "/" in name or name in (".", "..", ".git") or is_other_link:
                continue
            if entry["type"] != "directory":
                yield self.file(entry["name"], root, None if self.is_http else entry)
            elif depth < MAX_DEPTH:
                yield from self._files_under(root, f"{folder}{name}/", depth + 1)

    def _retrying(self, path: str, request: Callable[[], Result]) -> Result:
        failures = 0
        while True:
            try:
                return request()
            except Exception as error:
                failures += 1
                self._wait_or_raise(path, error, failures)

    def _wait_or_raise(self, path: str, error: BaseException, failures: int) -> None:
        """The library's own error is not chained, since its text holds the address with its token."""
        address = public_addresses(self.files.unstrip_protocol(path))
        # Over HTTP, fsspec says "not found" whatever went wrong.
        cause = (error.__cause__ or error) if self.is_http else error
        status = getattr(cause, "status", None) or getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, FileNotFoundError | PermissionError) or status in REFUSALS:
            advice = HUB_ADVICE if address.startswith("hf://") else ADVICE
            raise Refused(f"Cannot find {address} ({first_line(cause)}). {advice}") from None
        if failures >= ATTEMPTS:
            advice = "The same command carries on from what has arrived."
            raise RemoteError(f"Cannot read {address} after {ATTEMPTS} tries ({first_line(cause)}). {advice}") from None
        time.sleep(FIRST_WAIT_SECONDS * 2**failures)


def _for_fsspec(address: str) -> str:
    """A dataset's page on the Hugging Face hub stands for its files."""
    page = HUB_PAGE.match(address)
    if not page:
        return address
    revision = f"@{page[2]}" if page[2] not in (None, "main") else ""
    return f"hf://datasets/{page[1]}{revision}{unquote(address[page.end() :].partition('?')[0])}"


def _http_options() -> dict[str, Any]:
    import aiohttp

    timeout = aiohttp.ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
    return {"client_kwargs": {"timeout": timeout, "trust_env": True}, "headers": {"Accept-Encoding": "identity"}}
