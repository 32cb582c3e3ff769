"""Sources at a URL. They are copied into the cache through fsspec, and then read like local files.

A file is fetched again only if the server says that it has changed, and an interrupted download resumes.
"""

import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, unquote

from audiotrain.corpus.addresses import public_addresses, with_ranges_expanded
from audiotrain.corpus.finder import Finder
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.tables import read_rows
from audiotrain.corpus.walking import is_audio
from audiotrain.utils import console
from audiotrain.utils.cache_store import key_of, locked
from audiotrain.utils.destinations import MIRROR_MARK
from audiotrain.utils.errors import UserError, first_line
from audiotrain.utils.files import append_text, delete, move, write_at, write_text

TABLE_ENDINGS = (".csv", ".tsv", ".jsonl", ".json", ".list", ".txt", ".xlsx")
# The query parameters that sign a URL for S3, Google Cloud Storage, CloudFront, Azure and most other servers.
SIGNING_PARAMETER = re.compile(
    r"x-(amz|goog)-.*|.*(token|sig|expires|access|key-pair|policy|auth).*|s[eprtv]|s[kp]r|sk(t|e|s|v|oid|tid)",
    re.IGNORECASE,
)
HUB_PAGE = re.compile(r"https://(?:huggingface\.co|hf\.co)/datasets/([^/]+/[^/?#]+)(?:/(?:tree|blob|resolve)/([^/]+))?")
VERSION_FIELDS = ("blob_id", "ETag", "etag", "md5Hash", "Last-Modified", "LastModified", "mtime", "modify", "created")
ATTEMPTS = 8  # Consecutive failures without any progress.
FIRST_WAIT_SECONDS = 0.05
SILENCE_SECONDS = 60
LARGEST_CHUNK = 1 << 24
SMALLEST_CHUNK = 1 << 12
MAX_DEPTH = 12  # An index page may link back to itself under ever longer names.
REFUSALS = (400, 401, 403, 404, 410)
ADVICE = "Check the address, and that you are logged in and allowed to read it. A signed address may have expired."
HUB_ADVICE = "If the dataset is gated or private, accept its terms on its page and log in with `hf auth login`."


class RemoteError(UserError):
    """The server cannot be reached, or keeps failing."""


class Refused(RemoteError):
    """The server answers, but will not give the file."""


class RemoteFile(NamedTuple):
    path: str  # fsspec's name for the file.
    name: str  # Relative to the source's folder. It comes from the server, and so is not trusted.
    size: int | None
    version: str


def fetch(address: str, cache: Path, reading: Reading) -> list[str]:
    """Bring the cache's copy of a URL up to date, and return the local paths to read."""
    server = Server(address)
    mirror = Mirror(server, mirrored_folder(address, cache).parent)
    with locked(mirror.home):
        try:
            paths = mirror.update(reading)
        except RemoteError as error:
            paths = [] if isinstance(error, Refused) else mirror.last_whole_copy()
            if not paths:
                raise
            console.warn_once(f"{server.address} cannot be reached, so the copy from last time is used.")
    reading.note(f"{server.address} is kept in {mirror.folder}")
    return paths


def mirrored_folder(address: str, cache: Path) -> Path:
    """Where a URL is copied to. A new token gives the same folder, but other query parameters may select other data."""
    query = parse_qsl(address.partition("?")[2], keep_blank_values=True)
    choices = [(name, value) for name, value in query if not SIGNING_PARAMETER.fullmatch(name)]
    return cache / "remote" / key_of(public_addresses(address), *choices).hex() / "files"


class Server:
    """Lists and reads files through fsspec, retrying on a connection that may drop at any moment."""

    def __init__(self, address: str) -> None:
        import fsspec

        self.address = public_addresses(address)  # For messages.
        self.is_http = address.lower().startswith(("http://", "https://")) and not HUB_PAGE.match(address)
        if page := HUB_PAGE.match(address):  # A dataset's page on the Hugging Face hub stands for its files.
            revision = f"@{page[2]}" if page[2] not in (None, "main") else ""
            address = f"hf://datasets/{page[1]}{revision}{unquote(address[page.end() :].partition('?')[0])}"
        try:
            options: dict[str, Any] = {}
            if self.is_http:
                import aiohttp

                timeout = aiohttp.ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
                options["client_kwargs"] = {"timeout": timeout, "trust_env": True}
                options["headers"] = {"Accept-Encoding": "identity"}
            self.files, self.path = fsspec.url_to_fs(address, skip_instance_cache=True, **options)
        except (ImportError, ValueError, OSError) as error:
            raise UserError(f"Cannot open {self.address}: {first_line(error)}.") from None

    def listing(self) -> tuple[list[RemoteFile], bool]:
        """The files that the address stands for, and whether it is a folder."""
        paths: list[str] = []
        for pattern in with_ranges_expanded(self.path):
            paths += sorted(self._retrying(self.files.glob, pattern)) if "*" in pattern else [pattern]
        if paths == [self.path]:
            info = self._retrying(self.files.info, self.path)
            if info["type"] == "directory" or info.get("mimetype") == "text/html":
                return sorted(self._files_under(self.path.rstrip("/") + "/")), True
        root = re.split(r"[{*?]", self.path)[0].rpartition("/")[0] + "/"
        return [self.file(path, root) for path in paths], False

    def file(self, path: str, root: str, info: dict[str, Any] | None = None) -> RemoteFile:
        info = info or self._retrying(self.files.info, path)
        version = next((str(info[field]) for field in VERSION_FIELDS if info.get(field)), "")
        name = path.removeprefix(root)
        return RemoteFile(path, unquote(name.partition("?")[0]) if self.is_http else name, info.get("size"), version)

    def chunks(self, file: RemoteFile, start: int) -> Iterator[tuple[int, bytes]]:
        """A file's bytes from `start` on, as offsets and chunks. Without range requests, they start again from 0."""
        chunk_size = LARGEST_CHUNK
        has_ranges = file.size is not None
        furthest = start
        failures = 0
        while True:
            try:
                for offset, chunk in self._ranges(file, start, chunk_size) if has_ranges else self._stream(file):
                    yield offset, chunk
                    start = offset + len(chunk)
                    failures = 0 if start > furthest else failures
                    furthest = max(furthest, start)
                return
            except Exception as error:  # Each fsspec file system raises its own types.
                if has_ranges and "range requests" in str(error):
                    has_ranges = False
                    continue
                # A connection that always drops during a large chunk may survive a small chunk.
                chunk_size = max(min(chunk_size, file.size or chunk_size) // 4, SMALLEST_CHUNK)
                failures += 1
                self._wait_or_raise(file.path, error, failures)

    def _ranges(self, file: RemoteFile, start: int, chunk_size: int) -> Iterator[tuple[int, bytes]]:
        assert file.size is not None
        options = {"size": file.size} if self.is_http else {}
        with self.files.open(file.path, "rb", cache_type="none", **options) as source:
            source.seek(start)
            while start < file.size:
                chunk = source.read(min(chunk_size, file.size - start))
                if not chunk:
                    raise OSError("it ends early")
                yield start, chunk
                start += len(chunk)

    def _stream(self, file: RemoteFile) -> Iterator[tuple[int, bytes]]:
        offset = 0
        with self.files.open(file.path, "rb", block_size=0) as source:
            for chunk in iter(lambda: source.read(LARGEST_CHUNK), b""):
                yield offset, chunk
                offset += len(chunk)
        if file.size not in (None, offset):
            raise OSError("it ends early")

    def _files_under(self, root: str, folder: str = "", depth: int = 0) -> Iterator[RemoteFile]:
        folder = folder or root
        for entry in self._retrying(self.files.ls, folder, detail=True):
            name = entry["name"].removeprefix(folder).rstrip("/")
            is_other_link = self.is_http and re.search("[?#:]", name)
            if not name or "/" in name or name in (".", "..", ".git") or is_other_link:
                continue
            if entry["type"] != "directory":
                yield self.file(entry["name"], root, None if self.is_http else entry)
            elif depth < MAX_DEPTH:
                yield from self._files_under(root, f"{folder}{name}/", depth + 1)

    def _retrying(self, request: Callable[..., Any], path: str, **options: Any) -> Any:
        failures = 0
        while True:
            try:
                return request(path, **options)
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
            advice = "The same command resumes the download."
            raise RemoteError(f"Cannot read {address} after {ATTEMPTS} tries ({first_line(cause)}). {advice}") from None
        time.sleep(FIRST_WAIT_SECONDS * 2**failures)


class Mirror:
    """The copy of one remote source in the cache."""

    def __init__(self, server: Server, home: Path) -> None:
        self.server = server
        self.home = home
        self.folder = home / "files"
        self._mark = home / MIRROR_MARK  # Lists the paths to read. The list is empty while the copy is partial.
        self._log = home / "fetched.log"  # A receipt for each file that has arrived.

    def last_whole_copy(self) -> list[str]:
        try:
            return [str(self.folder / name) for name in json.loads(self._mark.read_bytes())]
        except (OSError, ValueError):
            return []

    def update(self, reading: Reading) -> list[str]:
        if not self._mark.exists():
            write_text(self._mark, "[]")
        listed, is_folder = self.server.listing()
        files = []
        for file in listed:
            if _stays_inside(file.name):
                files.append(file)
            else:
                reading.drop(file.path, "bad name", "it would lie outside the folder, so it is not fetched")
        if not files:
            raise UserError(f"{self.server.address} lists no files. Name its files, as in .../{{000..009}}.tar")
        names = [""] if is_folder else [file.name for file in files]
        self._download(files)
        if len(files) == 1 and files[0].name.lower().endswith(TABLE_ENDINGS):
            named = self._files_named_by(files[0], reading)
            self._download(named)
            files += named

        wanted = {self.folder / file.name for file in files}
        for path in list(self.folder.rglob("*")):
            if path.is_file() and path not in wanted:
                delete(path)
        write_text(self._mark, json.dumps(names))
        return self.last_whole_copy()

    def _files_named_by(self, table: RemoteFile, reading: Reading) -> list[RemoteFile]:
        """Only the files in or below the table's own folder. Any other file is later reported as missing."""
        root = table.path.partition("?")[0].rpartition("/")[0] + "/"
        rows = read_rows(str(self.folder / table.name), Finder(str(self.folder)), reading.trial())
        names = {row.file.replace("\\", "/").removeprefix(root) for row in rows}
        files = []
        for name in sorted(name for name in names if is_audio(name) and _stays_inside(name) and "://" not in name):
            with suppress(Refused):
                files.append(self.server.file(root + (quote(name) if self.server.is_http else name), root))
        return files

    def _download(self, files: Sequence[RemoteFile]) -> None:
        arrived = set(self._log.read_text(encoding="utf-8").split()) if self._log.exists() else set()
        missing = [file for file in files if self._receipt(file) not in arrived]
        if not missing:
            return
        write_text(self._mark, "[]")
        total = sum(file.size or 0 for file in missing)
        free = shutil.disk_usage(self.home).free + sum(path.stat().st_size for path in self.home.glob("*.part"))
        if total > free:
            raise UserError(
                f"{self.server.address} needs {total / 1e9:,.1f} GB, and {self.home} has {free / 1e9:,.1f} GB free. "
                "Set cache.path to a larger disk, or give a part of it, such as a subfolder or .../train-0000*."
            )
        with console.progress(f"Fetching {total / 1e6:,.0f} MB", max(total, 1)) as advance:
            for file in missing:
                part = self.home / f"{key_of(file.name, file.size, file.version).hex()}.part"
                done = part.stat().st_size if part.exists() else 0
                write_at(part, done, b"")
                advance(done)
                for offset, chunk in self.server.chunks(file, done):
                    write_at(part, offset, chunk)
                    advance(offset + len(chunk) - done)
                    done = offset + len(chunk)
                delete(self.folder / file.name)
                move(part, self.folder / file.name)
                append_text(self._log, f"\n{self._receipt(file)}")
        for leftover in self.home.glob("*.part"):  # Partial downloads of versions that have since changed.
            delete(leftover)

    def _receipt(self, file: RemoteFile) -> str:
        """A hash that changes when the server's file or our copy does."""
        try:
            copy = os.stat(self.folder / file.name)
        except OSError:
            return ""
        return key_of(file.name, file.size, file.version, copy.st_size, copy.st_mtime_ns).hex()


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name.replace("\\", "/"))
    is_plain = bool(path.parts) and "\0" not in name and not os.path.splitdrive(name)[0]
    return is_plain and not path.is_absolute() and ".." not in path.parts
