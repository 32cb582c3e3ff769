"""The copy of a remote source in the cache. A file is fetched again only if the server says that it has changed."""

import json
import os
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qsl, quote

from audiotrain.corpus.addresses import public_addresses
from audiotrain.corpus.finder import Finder
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.remote.server import Refused, RemoteError, RemoteFile, Server
from audiotrain.corpus.tables.rows import read_rows
from audiotrain.corpus.walking import is_audio
from audiotrain.utils import console
from audiotrain.utils.cache_store import key_of, locked
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import append_text, delete, move, write_at, write_text
from audiotrain.utils.ours import MIRROR_MARK

TABLE_ENDINGS = (".csv", ".tsv", ".jsonl", ".json", ".list", ".txt", ".xlsx")
# Those of S3, Google Cloud Storage, CloudFront, Azure and most other servers.
SIGNING_PARAMETER = re.compile(
    r"x-(amz|goog)-.*|.*(token|sig|expires|access|key-pair|policy|auth).*|s[eprtv]|s[kp]r|sk(t|e|s|v|oid|tid)",
    re.IGNORECASE,
)


def fetch(address: str, cache: Path, reading: Reading) -> list[str]:
    """The local paths to read in place of an address."""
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
    """A new token gives the same folder. Any other part of the query string may choose other data, so it counts."""
    query = parse_qsl(address.partition("?")[2], keep_blank_values=True)
    choices = [(name, value) for name, value in query if not SIGNING_PARAMETER.fullmatch(name)]
    return cache / "remote" / key_of(public_addresses(address), *choices).hex() / "files"


class Mirror:
    def __init__(self, server: Server, home: Path) -> None:
        self.server = server
        self.home = home
        self.folder = home / "files"
        self._mark = home / MIRROR_MARK  # The paths to read, while the copy is whole.
        self._log = home / "fetched.log"  # A line for each file that has arrived, with its version.

    def last_whole_copy(self) -> list[str]:
        try:
            return [str(self.folder / name) for name in json.loads(self._mark.read_bytes())]
        except (OSError, ValueError):
            return []

    def update(self, reading: Reading) -> list[str]:
        if not self._mark.exists():
            write_text(self._mark, "[]")
        listed, is_folder = self.server.listing()
        files = self._with_safe_names(listed, reading)
        if not files:
            raise UserError(f"{self.server.address} lists no files. Give those that it has, as in .../{{000..009}}.tar")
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

    def _with_safe_names(self, files: Sequence[RemoteFile], reading: Reading) -> list[RemoteFile]:
        for file in files:
            if not _stays_inside(file.name):
                reading.drop(file.path, "bad name", "it would lie outside the folder, so it is not fetched")
        return [file for file in files if _stays_inside(file.name)]

    def _files_named_by(self, table: RemoteFile, reading: Reading) -> list[RemoteFile]:
        """Only those in the table's own folder or below it. Any other is then reported as missing."""
        root = table.path.partition("?")[0].rpartition("/")[0] + "/"
        rows = read_rows(str(self.folder / table.name), Finder(str(self.folder)), reading.scratch())
        names = {name.replace("\\", "/").removeprefix(root) for _, name, _ in rows}
        files = []
        for name in sorted(name for name in names if is_audio(name) and _stays_inside(name) and "://" not in name):
            try:
                files.append(self.server.file(root + (quote(name) if self.server.is_http else name), root))
            except Refused:
                continue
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
                self._download_one(file, advance)
        for leftover in self.home.glob("*.part"):  # Of versions that have since changed.
            delete(leftover)

    def _download_one(self, file: RemoteFile, advance: Callable[[int], None]) -> None:
        part = self.home / f"{key_of(file.name, file.size, file.version).hex()}.part"
        done = part.stat().st_size if part.exists() else 0
        write_at(part, done, b"")
        advance(done)
        for offset, piece in self.server.pieces(file, done):
            write_at(part, offset, piece)
            advance(offset + len(piece) - done)
            done = offset + len(piece)
        delete(self.folder / file.name)
        move(part, self.folder / file.name)
        append_text(self._log, f"\n{self._receipt(file)}")

    def _receipt(self, file: RemoteFile) -> str:
        """It changes with the server's file, and with our copy of it."""
        try:
            copy = os.stat(self.folder / file.name)
        except OSError:
            return ""
        return key_of(file.name, file.size, file.version, copy.st_size, copy.st_mtime_ns).hex()


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name.replace("\\", "/"))
    is_plain = bool(path.parts) and "\0" not in name and not os.path.splitdrive(name)[0]
    return is_plain and not path.is_absolute() and ".." not in path.parts
