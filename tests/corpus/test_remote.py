import base64
import gzip
import json
import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
from helpers import SMALLEST, corpus_at, finish, launch, tone, wav_bytes, write_tar

import audiotrain
from audiotrain.corpus import remote
from audiotrain.utils.errors import UserError


class Handler(SimpleHTTPRequestHandler):
    """A folder with index pages and ranges. The server's attributes say how badly it behaves."""

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.server.requests += 1
        if self.server.drops_every and self.server.requests % self.server.drops_every == 0:
            return
        path = Path(self.translate_path(self.path))
        if not path.is_file():
            super().do_GET()
            return
        content = path.read_bytes()
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and self.server.has_ranges:
            content = content[int(wanted[1]) : int(wanted[2] or len(content)) + 1]
        self.send_response(206 if wanted and self.server.has_ranges else 200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        sent = content[: min(self.server.cuts_after, max(self.server.budget, 0))]
        self.server.budget -= len(sent)
        self.server.sent += len(sent)
        self.wfile.write(sent)


class HubHandler(Handler):
    """As much of the Hugging Face hub's interface as listing and reading one dataset takes."""

    def translate_path(self, path):
        return super().translate_path(path.replace("/datasets/lab/tones/resolve/main", ""))

    def do_GET(self):
        if not self.path.startswith("/api/"):
            super().do_GET()
            return
        folder = re.match(r"/api/datasets/lab/tones/tree/main/?([^?]*)", self.path)
        self.answer([entry(path) for path in Path("site", folder[1]).iterdir()] if folder else {"id": "lab/tones"})

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.answer([entry(path) for path in Path("site").rglob("*")])

    def answer(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


def entry(path):
    kind = "directory" if path.is_dir() else "file"
    return {"type": kind, "path": path.relative_to("site").as_posix(), "size": path.stat().st_size, "oid": "0"}


@pytest.fixture
def site(request, monkeypatch, tmp_path):
    monkeypatch.setattr(remote, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setenv("AUDIOTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for shard in range(2):
        files = {f"{number}.wav": wav_bytes(3 * shard + number) for number in range(3)}
        write_tar(f"site/my shards/{shard:02d}.tar", files)
    handler = getattr(request, "param", Handler)
    server = ThreadingHTTPServer(("127.0.0.1", 0), lambda *arguments: handler(*arguments, directory=tmp_path / "site"))
    vars(server).update(requests=0, sent=0, drops_every=0, cuts_after=10**9, budget=10**9, has_ranges=True)
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def digests(source):
    return [clip.digest for clip in corpus_at(source).clips]


@pytest.mark.parametrize("path", ["", "/my%20shards/", "/my shards/{00..01}.tar", "/my%20shards/*.tar"])
def test_an_address_gives_the_clips_of_its_files_though_connections_drop(site, path):
    site.drops_every = 4
    site.cuts_after = 20_000
    assert digests(site.url + path) == digests("site")


@pytest.mark.slow
def test_a_second_run_reads_nothing_and_a_changed_shard_alone_is_read_again(site, train):
    train("optim.steps=1", dset=site.url)
    site.sent = 0
    train("optim.steps=2", dset=site.url)
    assert site.sent == 0

    write_tar("site/my shards/01.tar", {"new.wav": wav_bytes(9)})
    assert "The data has changed" in train("optim.steps=3", dset=site.url, code=2)
    assert site.sent == Path("site/my shards/01.tar").stat().st_size
    Path("site/my shards/00.tar").unlink()
    assert len(digests(site.url)) == 1


def test_a_download_that_fails_is_named_and_then_carries_on(site):
    address = f"{site.url}/my%20shards/00.tar"
    site.cuts_after = 20_000
    site.budget = 55_000
    with pytest.raises(UserError, match=r"00\.tar after 8 tries.*resumes the download"):
        corpus_at(address)
    site.cuts_after = site.budget = 10**9
    site.sent = 0
    assert digests(address) == digests("site/my shards/00.tar")
    assert site.sent < Path("site/my shards/00.tar").stat().st_size


def test_a_server_without_ranges_is_read_from_the_start(site, monkeypatch):
    monkeypatch.setattr(remote, "LARGEST_CHUNK", 10_000)
    site.has_ranges = False
    assert digests(site.url) == digests("site")


def test_the_last_copy_serves_while_the_server_is_down(site, capsys):
    online = digests(site.url)
    site.shutdown()
    site.server_close()
    assert digests(site.url) == online
    assert "the copy from last time" in capsys.readouterr().err


def test_a_table_brings_the_files_below_it_and_no_others(site):
    tone("site/table/audio/a b.wav")
    tone("site/secret.wav")
    Path("site/table/list.csv").write_text("file_name,text\naudio/a b.wav,Here\n../secret.wav,Not\ngone.wav,Gone\n")
    corpus = corpus_at(f"{site.url}/table/list.csv")
    assert [clip.text for clip in corpus.clips] == ["Here"]
    assert [problem.reason for problem in corpus.problems] == ["missing"] * 2


def test_a_listed_name_cannot_leave_the_cache(site, tmp_path):
    Path("site/index.html").write_text('<a href="%2e%2e%2f%2e%2e%2f%2e%2e%2f%2e%2e%2f%2e%2e%2fout.wav">x</a>')
    tone("site/out.wav")
    with pytest.raises(UserError, match="lists no files"):
        corpus_at(site.url)
    assert list(tmp_path.rglob("out.wav")) == [tmp_path / "site/out.wav"]


def test_a_wrong_address_is_refused_at_once(site):
    with pytest.raises(UserError, match=r"Cannot find .*nothing\.tar"):
        corpus_at(f"{site.url}/nothing.tar")
    assert site.requests == 1


class SignedHandler(Handler):
    """Serves only those who show the server's token, in the query string or as the user or password."""

    def is_refused(self):
        login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        if self.server.token in self.path + login:
            return False
        self.send_error(403)
        return True

    def do_GET(self):
        if not self.is_refused():
            super().do_GET()

    def do_HEAD(self):
        if not self.is_refused():
            super().do_HEAD()


def stored_bytes(folder):
    """The names and content of all files, unpacked."""
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    contents = [gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes() for path in files]
    return b"".join([*map(bytes, files), *contents])


@pytest.mark.slow
@pytest.mark.parametrize("site", [SignedHandler], indirect=True)
@pytest.mark.parametrize(
    "form",
    [
        "http://{host}/my shards/00.tar?X-Amz-Signature={token}&X-Amz-Expires=60",
        "http://{token}@{host}/my%20shards/00.tar",
        "http://me:{token}@{host}/my%20shards/00.tar",
    ],
)
def test_a_token_is_never_stored_or_shown_and_a_run_resumes_with_a_new_one(site, cli, form):
    def address(token):
        return form.format(host=site.url.removeprefix("http://"), token=token)

    site.token = "SECRET1"
    printed = cli(*SMALLEST, f"dset={address('SECRET1')}", "logging.log_tensorboard=true", "logger=csv")
    printed += cli(*SMALLEST, f"dset={address('SECRET1')}", "--cfg", "all")
    printed += cli(*SMALLEST, f"dset={address('SECRET1')},demo", "--multirun", "--cfg", "all")
    printed += cli("check", address("SECRET1"), "--json")

    site.token = "SECRET2"
    site.sent = 0
    printed += cli("check", address("SECRET1"), code=2)
    expired = cli(*SMALLEST, f"dset={address('SECRET1')}", "optim.steps=5")
    renewed = cli(*SMALLEST, f"dset={address('SECRET2')}", "optim.steps=6")
    assert "resuming from step 4" in expired
    assert "resuming from step 5" in renewed
    assert "datasource.train" not in renewed
    assert site.sent == 0

    (run,) = Path("runs").iterdir()
    printed += cli("report", run) + cli("export", run, "exported")
    assert "SECRET" not in printed + expired + renewed
    assert b"SECRET" not in stored_bytes(".")


def test_addresses_that_differ_in_their_query_do_not_share_a_copy(site):
    folders = {Path(corpus_at(f"{site.url}/my%20shards/00.tar?id={n}").clips[0].path).parent for n in (1, 2)}
    assert len(folders) == 2


def test_a_signed_address_in_a_table_is_not_shown(cli):
    tone("set/a.wav")
    Path("set/metadata.csv").write_text(
        "file_name,text\na.wav,One\nhttps://me:SECRET@example.invalid/b.wav?sig=SECRET,Two\n"
    )
    printed = cli("check", "set") + cli("check", "set", "--json")
    assert "b.wav" in printed
    assert "SECRET" not in printed


class GatedHandler(HubHandler):
    def do_GET(self):
        if "/resolve/" not in self.path:
            super().do_GET()
            return
        self.server.requests += 1
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.mark.slow
@pytest.mark.parametrize("site", [GatedHandler], indirect=True)
def test_a_gated_dataset_is_told_at_once_with_the_way_to_log_in(site, monkeypatch):
    Path("site/my shards").rename("site/data")
    monkeypatch.setenv("HF_ENDPOINT", site.url)
    assert "hf auth login" in finish(launch("check", "hf://datasets/lab/tones"), code=2)
    assert site.requests == 1


def test_any_of_fsspecs_file_systems_serves_and_the_copy_can_be_cleared(site, cli):
    fsspec.filesystem("memory").pipe({"/songs/a.wav": wav_bytes(0), "/songs/a.txt": b"A tone"})
    assert [clip.text for clip in audiotrain.check("memory://songs").clips] == ["A tone"]
    cli("cache", "clear", "remote")
    assert not list(Path("cache").rglob("a.wav"))


@pytest.mark.slow
@pytest.mark.parametrize("site", [HubHandler], indirect=True)
@pytest.mark.parametrize("address", ["hf://datasets/lab/tones", "https://huggingface.co/datasets/lab/tones/tree/main"])
def test_a_hugging_face_dataset_is_read_by_its_address(site, address, monkeypatch):
    Path("site/my shards").rename("site/data")
    monkeypatch.setenv("HF_ENDPOINT", site.url)  # The hub's client reads it when it is imported.
    assert "6 usable" in finish(launch("check", address))
    site.sent = 0
    assert "6 usable" in finish(launch("check", address))
    assert site.sent == 0


def test_an_address_that_was_typed_without_its_scheme_shows_no_token(cli):
    assert "SECRET" not in cli("check", "127.0.0.1:9/songs.tar?sig=SECRET", code=2)
